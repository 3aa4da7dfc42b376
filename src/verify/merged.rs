//! A base with LoRA adapters: the exact merge that B should round, and the pass that needs no merge.

use std::collections::BTreeSet;

use super::report::Report;
use super::view::{self, Weights};
use crate::checkpoint::Tensors;
use crate::error::Result;
use crate::forward;
use crate::job::Lora;
use crate::model::diffusion::Transformer;
use crate::model::tower::Tower;
use crate::model::{Factors, Network};
use crate::open::{Model, OpenOptions};
use crate::steps::merge;
use crate::tensor::DType;

pub struct Merge {
    /// The base, with the tensors that adapters replace whole.
    base: Model,
    factors: Factors,
    of_tower: Factors,
    changed: BTreeSet<String>,
}

impl Merge {
    /// Turns `model` from the base into the merge, with the changed tensors in f32.
    pub fn new(model: &mut Model, loras: &[Lora], open: &OpenOptions, report: &mut Report) -> Result<Self> {
        let adapters = merge::read_adapters(&Lora::pairs(loras), model, open)?;
        let (base, [factors, of_tower]) = merge::unmerged(model, &adapters)?;
        let merge::Report { changed, warnings, .. } =
            merge::merge_adapters(model, &adapters, Some(DType::F32))?;
        warnings.into_iter().for_each(|warning| report.unproved("the adapter", warning));
        Ok(Self { base, factors, of_tower, changed })
    }

    /// For each of the merge's weights that an adapter changed, what the change was added to.
    pub fn bases(&self, merged: &Weights) -> Tensors {
        let before = view::weights(&self.base);
        let base = |(name, weight): (&String, &view::ComparedWeight)| {
            let original = weight.copy_of.as_ref().filter(|of| merged.contains_key(*of)).unwrap_or(name);
            let base = before.get(original).filter(|base| base.tensor.shape() == weight.tensor.shape());
            (name.clone(), base.unwrap_or(weight).tensor.clone())
        };
        merged.iter().filter(|(_, weight)| self.changed.contains(&weight.stored_as)).map(base).collect()
    }

    pub fn unmerged(&self) -> Result<Network> {
        let mut network = forward::hf_network(&self.base)?;
        network.adapt(&self.factors)?;
        Ok(network)
    }

    pub fn unmerged_tower(&self) -> Result<Option<Tower>> {
        let mut tower = forward::hf_tower(&self.base)?;
        tower.iter_mut().try_for_each(|tower| tower.adapt(&self.of_tower))?;
        Ok(tower)
    }

    pub fn unmerged_transformer(&self) -> Result<Transformer> {
        let mut transformer = forward::diffusers_transformer(&self.base)?;
        transformer.adapt(&self.factors)?;
        Ok(transformer)
    }
}
