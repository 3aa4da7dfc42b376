//! How much of an adapter's change is left after the weights are quantized again.

use std::fmt;

use serde::Serialize;

use super::Report;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::ops::open::Model;
use crate::quant;
use crate::tensor::{DType, Region, Tensor};

/// About this many values are measured, from at most this many tensors.
const SAMPLED_VALUES: usize = 8 << 20;
const SAMPLED_TENSORS: usize = 61;
/// Below this share of an adapter's change, or above this error, there is a warning.
const ENOUGH_SURVIVED: f64 = 0.9;
const TOLERATED_ERROR: f64 = 1.0;

/// The change that was written, against the one that the adapter asks for.
#[derive(Debug, Serialize)]
pub struct Survival {
    /// The written change's projection on the wanted one: 1 is all of it, 0 none.
    pub survived: f64,
    /// The norm of their difference, over that of the wanted change.
    pub relative_error: f64,
    pub values_measured: usize,
    pub values_changed: usize,
}

/// Measures `written`, the quantized form of `model`. There is nothing to say if no quantized weight changed.
pub fn survival(model: &Model, report: &Report, written: &Checkpoint) -> Result<Option<Survival>> {
    let Some(quantization) = model.quantization.as_ref().filter(|_| !report.exact.is_empty()) else {
        return Ok(None);
    };
    let after = quant::dequantize(written.clone(), Some(DType::F32))?.checkpoint.tensors;
    let (all, count) = (report.exact.len(), report.exact.len().min(SAMPLED_TENSORS));
    let (mut wanted_square, mut overlap, mut error_square, mut values_measured) = (0.0, 0.0, 0.0, 0);
    // Evenly spaced, and shifted so that the choice does not fall on one projection of every layer.
    let names: Vec<&String> = report.exact.keys().collect();
    for name in (0..count).map(|index| names[index * all / count + index % (all / count)]) {
        let weight = &quantization.weights[name];
        if weight.values.shape() != report.exact[name].shape() {
            continue;
        }
        let region = leading_rows(weight.values.shape(), SAMPLED_VALUES / count);
        let change = |from: &Tensor, to: &Tensor| -> Result<Vec<f64>> {
            let (from, to) = (from.crop(&region)?.to_f32()?, to.crop(&region)?.to_f32()?);
            Ok(from.iter().zip(to).map(|(from, to)| f64::from(to - from)).collect())
        };
        let wanted = change(&weight.values, &report.exact[name])?;
        for (wanted, written) in wanted.into_iter().zip(change(&weight.decode(DType::F32)?, &after[name])?) {
            wanted_square += wanted * wanted;
            overlap += wanted * written;
            error_square += (written - wanted).powi(2);
        }
        values_measured += region.elements();
    }
    Ok((wanted_square > 0.0).then(|| Survival {
        survived: overlap / wanted_square,
        relative_error: (error_square / wanted_square).sqrt(),
        values_measured,
        values_changed: report.exact.values().map(|tensor| tensor.elements()).sum(),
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

impl Survival {
    pub(super) fn warning(&self) -> Option<String> {
        (self.survived < ENOUGH_SURVIVED || self.relative_error > TOLERATED_ERROR).then(|| {
            "the adapter's change is small beside the base's quantization steps; to keep it, run \
             `zoo dequantize` on the base first, or serve the adapter unmerged"
                .into()
        })
    }
}

impl fmt::Display for Survival {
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
