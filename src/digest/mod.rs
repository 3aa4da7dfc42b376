//! `zoo digest`: digests of a model's values, which do not depend on how it is stored.
//!
//! Each tensor gets a [`hash`], and a forward pass a [`fingerprint`]. A [`list`] saves them, and
//! [`check`] compares a checkpoint with one.

mod check;
mod fingerprint;
mod hash;
pub(crate) mod list;
mod request;
mod sample;

use std::collections::{BTreeMap, BTreeSet};

pub use self::check::{Change, Comparison};
use self::fingerprint::Fingerprint;
pub use self::fingerprint::TOLERANCE;
use self::hash::Hash;
use self::list::{Entry, List, Share};
pub use self::request::{Digest, DigestCheck, DigestList};
use crate::device::Device;
use crate::engine::Part;
use crate::error::{Error, Result, ensure};
use crate::format::hf;
use crate::forward;
use crate::open::{self, Model};
use crate::option::{LOGITS, STORED};
use crate::tensor::{DType, Tensor};
use crate::verify::tiles::{defer_checks, failed_checks};
use crate::verify::view::{self, ComparedWeight, Weights};

#[derive(Default)]
struct Digests {
    list: List,
    /// The tensors that other parts digest.
    elsewhere: BTreeSet<String>,
    /// Such as failed CRCs. The list is then of the damaged values, and good only for naming them.
    damage: Vec<Error>,
    notes: Vec<String>,
    warnings: Vec<String>,
}

impl Digests {
    /// `device` runs the forward pass, if its fingerprint is wanted.
    fn of(options: &Digest, device: Option<&dyn Device>) -> Result<Self> {
        let (source, open) = (&options.source.path, options.source.options()?);
        let located = open::locate(source, open.download)?;
        let needs_model = !options.stored || device.is_some();
        let model = needs_model.then(|| located.open(&open)).transpose()?;
        let mut notes = Vec::new();
        let weights: Weights = match &model {
            Some(model) if !options.stored => {
                if let Err(error) = &model.mapped {
                    notes.push(format!("{error}; tensors count as they are named"));
                }
                with_wide_indices(view::weights(model), model.mapped.is_ok())?
            }
            _ => {
                let plain =
                    |(name, tensor): (&String, _)| (name.clone(), ComparedWeight::plain(name, tensor));
                view::stored(&located)?.iter().map(plain).collect()
            }
        };
        ensure!(!weights.is_empty(), "{} holds no tensors", source.display());

        let ours = view::share(&[&weights], options.part);
        let tensors = || ours.iter().map(|&name| &weights[name].tensor);
        defer_checks(tensors());
        let list = List::new(entries(&weights, &ours)?, options.stored, share(&weights, options)?);
        let elsewhere = weights.keys().filter(|name| ours.binary_search(&name.as_str()).is_err()).cloned();
        let mut warnings: Vec<String> = model.iter().flat_map(|model| model.warnings.clone()).collect();
        if !options.stored && hf::is_pipeline(&located.folder) {
            warnings.push(format!(
                "this covers only the pipeline's transformer; {STORED} covers the weights of every component"
            ));
        }
        let mut digests =
            Self { list, elsewhere: elsewhere.collect(), damage: failed_checks(tensors()), notes, warnings };
        if let Some((model, device)) = model.as_ref().zip(device) {
            digests.add_fingerprint(model, device)?;
        }
        Ok(digests)
    }

    fn add_fingerprint(&mut self, model: &Model, device: &dyn Device) -> Result<()> {
        ensure!(!model.checkpoint.config.is_diffusers(), "a diffusion model gives no logits"; "leave {LOGITS} out");
        let fingerprint = forward::network(model).and_then(|mut network| {
            // One list must serve for every format.
            network.side_with_megatron();
            self.notes.extend(network.notes());
            Fingerprint::of(&network, device)
        });
        self.notes.extend(device.take_notes());
        match fingerprint {
            Err(error) if error.is_damage() => self.damage.push(error),
            fingerprint => self.list.logits = Some(fingerprint?),
        }
        Ok(())
    }
}

/// Trainers keep a mapped table of indices as I32, and Hugging Face as I64.
fn with_wide_indices(mut weights: Weights, is_mapped: bool) -> Result<Weights> {
    for weight in weights.values_mut().filter(|weight| is_mapped && weight.tensor.dtype().is_index()) {
        weight.tensor = weight.tensor.cast_indices(DType::I64)?;
    }
    Ok(weights)
}

/// A copy, such as a tied head, is listed only if it differs from its original.
fn entries(weights: &Weights, names: &[&str]) -> Result<BTreeMap<String, Entry>> {
    let original = |name: &str| weights[name].copy_of.as_ref().and_then(|of| weights.get_key_value(of));
    let is_clone = |name: &str| original(name).is_some_and(|(_, of)| of.tensor.is(&weights[name].tensor));
    let read: Vec<&str> = names.iter().copied().filter(|name| !is_clone(name)).collect();
    let tensors: Vec<&Tensor> = read.iter().map(|&name| &weights[name].tensor).collect();
    let digests: BTreeMap<&str, Hash> = read.into_iter().zip(hash::tensors(&tensors)?).collect();

    let mut entries = BTreeMap::new();
    for (&name, &digest) in &digests {
        if original(name).is_none_or(|(of, _)| digests.get(of.as_str()) != Some(&digest)) {
            entries.insert(name.to_owned(), Entry { digest, shape: weights[name].tensor.shape().to_vec() });
        }
    }
    Ok(entries)
}

fn share(weights: &Weights, options: &Digest) -> Result<Option<Share>> {
    let Some(Part { index, count }) = options.part.filter(|part| part.count > 1) else { return Ok(None) };
    let shapes: Vec<_> = weights.iter().map(|(name, weight)| (name, weight.tensor.shape())).collect();
    let plan = Hash::of_text(&format!("{} {shapes:?} {}", options.stored, sample::sample(weights)?));
    Ok(Some(Share { index, count, plan }))
}
