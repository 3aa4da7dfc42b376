//! A hash of a sample of a model's values, which every part computes. It keeps the parts of two
//! fine-tunes of one model, whose shapes are the same, from being joined.

use std::collections::BTreeMap;
use std::ops::Range;

use rayon::prelude::*;

use super::hash::Hash;
use crate::error::{AddContext, Result};
use crate::tensor::Tensor;
use crate::verify::read;
use crate::verify::tiles::defer_checks;
use crate::verify::view::Weights;

/// A model of up to this many elements is read whole.
const SMALL_MODEL: usize = 1 << 25;
/// Of a larger one, this many tensors of each kind are read, such as the `q_proj` of so many layers.
const OF_EACH_KIND: usize = 8;
/// Elements in one read.
const WINDOW: usize = 1 << 16;

/// The same for the same model in any format, as its digests are.
pub fn sample(weights: &Weights) -> Result<Hash> {
    let originals = weights.iter().filter(|(_, weight)| weight.copy_of.is_none());
    let tensors: Vec<(&String, &Tensor)> = originals.map(|(name, weight)| (name, &weight.tensor)).collect();
    // Damage is for the part that digests the tensor to report.
    defer_checks(tensors.iter().map(|(_, tensor)| *tensor));
    let digest = |(name, tensor, elements): &Window| {
        Ok(Hash::of_block(tensor.dtype(), &read(tensor, elements).context(name)?).to_string())
    };
    let digests: Vec<String> = windows(tensors).par_iter().map(digest).collect::<Result<_>>()?;
    Ok(Hash::of_text(&digests.concat()))
}

/// Some elements of a named tensor.
type Window<'a> = (&'a String, &'a Tensor, Range<usize>);

fn windows<'a>(tensors: Vec<(&'a String, &'a Tensor)>) -> Vec<Window<'a>> {
    let window = |(name, tensor): (&'a String, &'a Tensor), start: usize| {
        (name, tensor, start..tensor.elements().min(start + WINDOW))
    };
    if tensors.iter().map(|(_, tensor)| tensor.elements()).sum::<usize>() <= SMALL_MODEL {
        let all = |named: (&'a String, &'a Tensor)| {
            (0..named.1.elements()).step_by(WINDOW).map(move |start| window(named, start))
        };
        return tensors.into_iter().flat_map(all).collect();
    }
    let mut kinds = BTreeMap::<String, Vec<_>>::new();
    for named in tensors {
        kinds.entry(named.0.replace(char::is_numeric, "")).or_default().push(named);
    }
    let spread = |kind: Vec<_>| {
        let step = kind.len().div_ceil(OF_EACH_KIND);
        kind.into_iter().step_by(step)
    };
    kinds.into_values().flat_map(spread).map(|named| window(named, 0)).collect()
}
