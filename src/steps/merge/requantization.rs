//! How much of an adapter's change is left after the weights are rounded, or quantized again.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::Report;
use crate::checkpoint::{Checkpoint, Tensors, module_of};
use crate::error::Result;
use crate::lora::Adapted;
use crate::open::Model;
use crate::option::DTYPE;
use crate::quant;
use crate::tensor::{DType, Region, Tensor};

/// About this many values are measured, from at most this many tensors.
const SAMPLED_VALUES: usize = 8 << 20;
const SAMPLED_TENSORS: usize = 61;
/// Below this share of an adapter's change, or above this error, there is a warning.
const ENOUGH_SURVIVED: f64 = 0.9;
const TOLERATED_ERROR: f64 = 1.0;

/// Every merge is rounded, so that is measured on a small sample, and only a gross loss is reported.
const ROUNDED_VALUES: usize = 256 << 10;
const ROUNDED_TENSORS: usize = 4;
const ENOUGH_AFTER_ROUNDING: f64 = 0.5;

/// The change that was written, against the one that the adapter asks for.
#[derive(Debug, Serialize)]
pub struct Requantization {
    /// The written change's projection on the wanted one: 1 is all of it, 0 none.
    pub survived: f64,
    /// The norm of their difference, over that of the wanted change.
    pub relative_error: f64,
    pub values_measured: usize,
    pub values_changed: usize,
}

/// Measures `written`, the quantized form of `model`. There is nothing to say if no quantized weight changed.
pub fn requantization(
    model: &Model,
    report: &Report,
    written: &Checkpoint,
) -> Result<Option<Requantization>> {
    let Some(quantization) = model.quantization.as_ref().filter(|_| !report.exact.is_empty()) else {
        return Ok(None);
    };
    let names = Vec::from_iter(spread(report.exact.keys().collect(), SAMPLED_TENSORS));
    // A weight's parts lie in its module.
    let modules: BTreeSet<&str> = names.iter().map(|name| module_of(name)).collect();
    let parts = written.tensors.iter().filter(|(name, _)| modules.contains(module_of(name)));
    let tensors = parts.map(|(name, part)| (name.clone(), part.clone())).collect();
    let after =
        quant::dequantize(Checkpoint { tensors, ..written.clone() }, Some(DType::F32))?.checkpoint.tensors;
    let mut changes = Vec::new();
    for name in names {
        let weight = &quantization.weights[name];
        let wanted = [weight.values.clone(), report.exact[name].clone()];
        changes.push(Change { wanted, written: [weight.decode(DType::F32)?, after[name].clone()] });
    }
    measure(&changes, SAMPLED_VALUES, report.exact.values().map(Tensor::elements).sum())
}

/// The warning, if most of the change to the `changed` tensors is smaller than a step of their dtype.
pub fn lost_in_rounding<'a>(
    adapted: &Adapted,
    changed: impl Iterator<Item = &'a String>,
    written: &Tensors,
) -> Result<Option<String>> {
    let is_rounded = |tensor: &Tensor| {
        matches!(tensor.dtype(), DType::BF16 | DType::F16)
            && tensor.shape().len() >= 2
            && tensor.elements() > 0
    };
    let mut changes = Vec::new();
    for name in spread(changed.filter(|name| is_rounded(&written[*name])).collect(), ROUNDED_TENSORS) {
        let (before, after) = (adapted.original(name), written[name].clone());
        let wanted = [before.clone(), adapted.sum(name, DType::F32)?];
        changes.push(Change { wanted, written: [before.cast(after.dtype())?, after] });
    }
    let survived = measure(&changes, ROUNDED_VALUES, 0)?.map(|measured| measured.survived);
    Ok(survived.filter(|&share| share < ENOUGH_AFTER_ROUNDING).map(|share| {
        format!(
            "in a sample, only {:.0}% of the adapter's change survives rounding to {}; to keep it, give \
             {DTYPE} f32, or serve the adapter unmerged",
            100.0 * share,
            changes[0].written[1].dtype()
        )
    }))
}

/// At most `most` names, about evenly spaced. An exact stride could pick `q_proj` of every layer and no other.
fn spread(names: Vec<&String>, most: usize) -> impl Iterator<Item = &String> {
    let (all, count) = (names.len(), names.len().min(most));
    (0..count).map(move |index| names[index * all / count + index % (all / count)])
}

/// A tensor before and after a merge: exactly, and as it is stored.
struct Change {
    wanted: [Tensor; 2],
    written: [Tensor; 2],
}

/// On about `values` values in all. There is nothing to say if none of them should change.
fn measure(changes: &[Change], values: usize, values_changed: usize) -> Result<Option<Requantization>> {
    let (mut wanted_square, mut overlap, mut error_square, mut values_measured) = (0.0, 0.0, 0.0, 0);
    for Change { wanted, written } in changes {
        if wanted[0].shape() != wanted[1].shape() {
            continue;
        }
        let region = leading_rows(wanted[0].shape(), values / changes.len());
        let difference = |[from, to]: &[Tensor; 2]| -> Result<Vec<f64>> {
            let (from, to) = (from.crop(&region)?.to_f32()?, to.crop(&region)?.to_f32()?);
            Ok(from.iter().zip(to).map(|(from, to)| f64::from(to - from)).collect())
        };
        for (wanted, written) in difference(wanted)?.into_iter().zip(difference(written)?) {
            wanted_square += wanted * wanted;
            overlap += wanted * written;
            error_square += (written - wanted).powi(2);
        }
        values_measured += region.elements();
    }
    Ok((wanted_square > 0.0).then(|| Requantization {
        survived: overlap / wanted_square,
        relative_error: (error_square / wanted_square).sqrt(),
        values_measured,
        values_changed,
    }))
}

/// The first whole rows of a tensor that make about `values` values.
fn leading_rows(shape: &[usize], values: usize) -> Region {
    let (mut region, last) = (Region::whole(shape), shape.len() - 1);
    let mut rows = values / shape[last].max(1);
    for axis in (0..last).rev() {
        region.shape[axis] = rows.max(1).min(shape[axis]);
        rows /= shape[axis].max(1);
    }
    region
}

impl Requantization {
    pub fn warning(&self) -> Option<String> {
        (self.survived < ENOUGH_SURVIVED || self.relative_error > TOLERATED_ERROR).then(|| {
            "the adapter's change is small beside the base's quantization steps; to keep it, run \
             `zoo dequantize` on the base first, or serve the adapter unmerged"
                .into()
        })
    }
}

impl fmt::Display for Requantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.1}% of the adapter's change survived quantizing, with an error of {:.2} times its size",
            100.0 * self.survived,
            self.relative_error
        )?;
        if self.values_measured < self.values_changed {
            write!(f, " (measured on {} of {} values)", self.values_measured, self.values_changed)?;
        }
        Ok(())
    }
}
