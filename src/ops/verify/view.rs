//! The tensors of a checkpoint as they are compared and digested, whatever its format.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::allowance::Grid;
use crate::checkpoint::Tensors;
use crate::error::Result;
use crate::format::hf::{self, Need};
use crate::format::legacy::{Position, Rank};
use crate::format::{Format, dcp, legacy, paddle, torch_dist};
use crate::mapping::{Role, Section, Side};
use crate::ops::open::{self, Model};
use crate::quant::{Code, QuantizedWeight};
use crate::tensor::Tensor;

pub type Weights = BTreeMap<String, Weight>;

#[derive(Clone)]
pub struct Weight {
    pub tensor: Tensor,
    pub section: Section,
    /// Its name in the checkpoint, or that of the fused tensor that holds it.
    pub stored_as: String,
    /// The tensor that it should repeat, as a tied head does the embedding.
    pub copy_of: Option<String>,
    /// Rounding it changes the model, not just its precision.
    pub keeps_precision: bool,
    pub grid: Option<Grid>,
    pub has_one_scale: bool,
    /// The form of its quantization, in words.
    pub scheme: Option<String>,
}

impl Weight {
    pub fn plain(name: &str, tensor: &Tensor) -> Self {
        Self {
            tensor: tensor.clone(),
            section: Section::Language,
            stored_as: name.into(),
            copy_of: None,
            keeps_precision: name.ends_with("e_score_correction_bias"),
            grid: None,
            has_one_scale: false,
            scheme: None,
        }
    }
}

/// The model's weights under the family's usual names, with experts one by one. Tensors that do
/// not fit the config keep the names that they have: [`Model::check`] says what is wrong.
pub fn weights(model: &Model) -> Weights {
    let tensors = &model.checkpoint.tensors;
    let layout = model.mapped.as_ref().map(|mapped| &mapped.layout).ok();
    let kinds = layout.map(|layout| layout.kinds()).unwrap_or_default();
    let by_rule: HashMap<usize, &String> = (tensors.keys())
        .filter_map(|name| Some((kinds.get(name).filter(|kind| !kind.is_copy)?.rule, name)))
        .collect();
    let ignored = |name: &str| layout.and_then(|layout| layout.ignores(name));
    let as_stored = |(name, tensor): (&String, &Tensor)| {
        let mut aliases = layout.iter().flat_map(|layout| &layout.aliases);
        let copy_of =
            aliases.find(|alias| alias.side == Side::Hf && alias.name == *name).map(|alias| alias.of.clone());
        (name.clone(), open::Weight { tensor: tensor.clone(), kind: kinds.get(name).copied(), copy_of })
    };
    let mut all = (model.weights()).unwrap_or_else(|_| {
        tensors.iter().filter(|(name, _)| ignored(name).is_none()).map(as_stored).collect()
    });
    // MTP layers that no trainer has are weights all the same; buffers such as `inv_freq` are not.
    let unmapped = |(name, _): &(&String, &Tensor)| ignored(name).is_some_and(|of| of != Section::Language);
    all.extend(tensors.iter().filter(unmapped).map(as_stored));

    let describe = |(name, open::Weight { tensor, kind, copy_of }): (String, open::Weight)| {
        let holder = kind.filter(|kind| !kind.is_copy && !tensors.contains_key(&name));
        let stored_as = holder.and_then(|kind| by_rule.get(&kind.rule).copied()).unwrap_or(&name);
        let quantized = model.quantization.as_ref().and_then(|all| all.weights.get(stored_as));
        let plain = Weight::plain(stored_as, &tensor);
        let weight = Weight {
            section: kind.map(|kind| kind.section).or_else(|| ignored(&name)).unwrap_or_default(),
            copy_of,
            keeps_precision: kind.map_or(plain.keeps_precision, |kind| kind.role == Role::RouterBias),
            grid: quantized.map(|quantized| grid(quantized, &tensor)),
            has_one_scale: quantized
                .is_some_and(|one| one.block().iter().product::<usize>() >= tensor.elements()),
            scheme: quantized.map(|quantized| format!("{} {:?}", quantized.describe(), quantized.block())),
            ..plain
        };
        (name, weight)
    };
    all.into_iter().map(describe).collect()
}

fn grid(weight: &QuantizedWeight, seen_as: &Tensor) -> Grid {
    let [_, columns] = weight.block();
    match weight.code() {
        Code::E4M3 => Grid::Fp8,
        // Stacked experts may be seen transposed, and their groups then run down the columns.
        Code::E2M1 => Grid::Fp4 { group: (seen_as.shape().len() == 2).then_some(columns) },
        // Without a scheme its groups are reordered, and only the row is known to hold each.
        Code::Int4 => Grid::Integer { bits: 4, group: weight.scheme.map_or(usize::MAX, |_| columns) },
        Code::Int8 | Code::PackedInt8 => Grid::Integer { bits: 8, group: columns },
    }
}

/// A checkpoint's tensors as its files hold them, which needs no config. Legacy ranks stay apart.
pub fn stored(source: &Path, need: Need) -> Result<(Format, Tensors)> {
    let open::Located { folder, format, dir, .. } = open::locate(source, need)?;
    let of_rank = |Rank { position: Position { tp, pp, ep }, chunks }| {
        chunks.into_iter().enumerate().flat_map(move |(chunk, state)| {
            let rank = format!("tp{tp}.pp{pp}.ep{ep}.chunk{chunk}");
            state.tensors.into_iter().map(move |(key, tensor)| (format!("{rank}/{key}"), tensor))
        })
    };
    let tensors = match format {
        Format::HuggingFace => hf::read(&folder)?.tensors,
        Format::TorchDist => torch_dist::read(&dir)?.tensors,
        Format::Dcp => dcp::read_model(&dir)?.tensors,
        Format::Paddle => paddle::read(&dir)?.saved.tensors,
        Format::Legacy => legacy::read(&dir)?.ranks.into_iter().flat_map(of_rank).collect(),
    };
    Ok((format, tensors))
}

/// The place of an element on each axis, from its number in row-major order.
pub fn index_of(tensor: &Tensor, element: usize) -> Vec<usize> {
    let steps = crate::tensor::strides(tensor.shape());
    steps.iter().zip(tensor.shape()).map(|(step, len)| element / step % len).collect()
}
