//! Compares every weight of two models, each within what its storage allows.

use std::collections::BTreeMap;

use super::Verify;
use super::allowance::{Allowance, Fit};
use super::causes::{Detective, Heads};
use super::difference::{Difference, Element, Pair, measure};
use super::findings::{Comparison, Errors, Example, Finding, Place};
use super::view::{ComparedWeight, Weights, index_of};
use crate::checkpoint::Tensors;
use crate::context::{Task, progress};
use crate::error::Result;
use crate::forward::TensorType;
use crate::quant::is_open_bound;

/// Causes are sought for this many tensors, as each may cost another read of it.
const MOST_DIAGNOSED: usize = 256;

pub struct WeightCheck<'a> {
    pub sides: [&'a Weights; 2],
    /// The names to compare, each on one side at least.
    pub names: Vec<&'a str>,
    /// Where side A is the exact result of a merge: the tensors that it changed, as they were.
    pub bases: &'a Tensors,
    pub heads: Option<Heads>,
    pub options: &'a Verify,
    /// Whether integer codes were calibrated, if the checkpoint says.
    pub calibrated: Option<bool>,
}

/// A pair after it was read.
struct Measured<'a> {
    name: &'a str,
    pair: Pair,
    /// Whether B is the original.
    reversed: bool,
    difference: Difference,
    fit: Fit,
}

impl<'a> WeightCheck<'a> {
    pub fn run(&self) -> Result<Comparison> {
        let (paired, unpaired): (Vec<&str>, Vec<&str>) =
            self.names.iter().partition(|name| self.is_paired(name));
        let mut measured = self.measure(&paired)?;
        refuse_outliers(&mut measured, self.calibrated);
        let mut comparison = Comparison {
            compared: self.names.len(),
            equal: measured.iter().filter(|one| one.fit == Fit::Identical).count(),
            non_finite: [0, 1].map(|side| non_finite_tensors(&measured, side)),
            ..Comparison::default()
        };
        measured.retain(|one| one.fit != Fit::Identical);
        measured.sort_by_cached_key(|one| self.order(one.name));

        let imbalances = measured.iter().map(|one| (one.name, one.difference.imbalance)).collect();
        let mut detective = Detective::new(self.sides, self.heads, imbalances);
        for one in &measured {
            self.judge(one, &mut detective, &mut comparison);
        }
        for (index, name) in unpaired.into_iter().enumerate() {
            let cause = if index < MOST_DIAGNOSED { detective.explain_unpaired(name) } else { None };
            comparison.differing.push(Finding { cause, ..self.finding(name, None) });
        }
        comparison.differing.sort_by_cached_key(|finding| self.order(&finding.name));
        comparison.tolerated.sort_by(|x, y| y.relative_error().total_cmp(&x.relative_error()));
        if comparison.tolerances.is_empty() {
            comparison.tolerances.insert(Allowance::Exact.describe());
        }
        comparison.layers = comparison.by_layer(&self.names, |name| self.place(name));
        Ok(comparison)
    }

    /// Whether both sides have the tensor, in one shape.
    fn is_paired(&self, name: &str) -> bool {
        let [ours, theirs] = self.sides.map(|side| side.get(name).map(|weight| weight.tensor.shape()));
        ours.is_some() && ours == theirs
    }

    fn measure(&self, names: &[&'a str]) -> Result<Vec<Measured<'a>>> {
        let (pairs, reversed): (Vec<Pair>, Vec<bool>) = names.iter().map(|name| self.pair(name)).unzip();
        let mut differences = measure(&pairs, &progress(Task::Reading))?;
        self.share_ranges(names, &mut differences);
        let all = names.iter().zip(reversed).zip(pairs.into_iter().zip(differences));
        let measured = all.map(|((&name, reversed), (pair, difference))| {
            let fit = pair.allowance.fit(&difference);
            Measured { name, pair, reversed, difference, fit }
        });
        Ok(measured.collect())
    }

    /// Files a pair that is not identical under the tolerated or the differing.
    fn judge(&self, one: &Measured, detective: &mut Detective, comparison: &mut Comparison) {
        let (bound, holds) = match (one.fit, self.options.weight_tolerance) {
            (Fit::Calibrated, _) => (Fit::describe_calibrated(), true),
            (Fit::Beyond, Some(most)) => {
                (format!("relative error up to {most:e}"), one.difference.relative_error() <= most)
            }
            (fit, _) => (one.pair.allowance.describe(), fit != Fit::Beyond),
        };
        comparison.tolerances.insert(bound);
        let mut finding = self.finding(one.name, Some(one));
        if holds {
            comparison.tolerated.push(finding);
            return;
        }
        if comparison.differing.len() < MOST_DIAGNOSED {
            finding.cause = detective.explain_values(one.name, &one.pair, &one.difference);
        }
        comparison.differing.push(finding);
    }

    fn place(&self, name: &str) -> Place {
        let weight = self.sides.iter().find_map(|side| side.get(name));
        Place::of(name, weight.map(|weight| weight.section).unwrap_or_default())
    }

    /// A key that follows the forward pass, and puts `experts.2` before `experts.10`.
    fn order(&self, name: &str) -> (Place, Vec<u8>) {
        // Bytes that sort as a list of `(number, word)` would, in a tenth of the memory.
        let mut key = Vec::new();
        for word in name.split('.') {
            let number = word.parse::<u64>().ok();
            key.push(u8::from(number.is_some()));
            key.extend(number.iter().flat_map(|number| number.to_be_bytes()));
            key.extend(word.bytes().chain([0]));
        }
        (self.place(name), key)
    }

    /// Matrices that engines fuse may share one scale, which the largest value among them sets.
    fn share_ranges(&self, names: &[&str], differences: &mut [Difference]) {
        let has_one_scale = |name: &str| {
            self.sides.iter().any(|side| side[name].quantized.as_ref().is_some_and(|one| one.has_one_scale))
        };
        let mut by_module = BTreeMap::<&str, Vec<&mut f32>>::new();
        for (name, difference) in names.iter().zip(differences).filter(|(name, _)| has_one_scale(name)) {
            let module = name.rsplitn(3, '.').last().unwrap_or(name);
            by_module.entry(module).or_default().push(&mut difference.excess.largest_original);
        }
        for ranges in by_module.into_values() {
            let largest = ranges.iter().map(|range| **range).fold(0.0, f32::max);
            ranges.into_iter().for_each(|range| *range = largest);
        }
    }

    /// The pair with its original first, and whether that is B.
    fn pair(&self, name: &str) -> (Pair, bool) {
        let [a, b] = self.sides.map(|side| &side[name]);
        let (allowance, reversed) = match (a.grid(), b.grid(), self.bases.get(name)) {
            _ if self.options.exact => (Allowance::Exact, false),
            (_, Some(grid), Some(_)) => (Allowance::Quantized(grid), false),
            (_, None, Some(base)) => (Allowance::Merged(base.clone()), false),
            (Some(_), Some(_), _) if a.quantized == b.quantized => (Allowance::Exact, false),
            (Some(ours), Some(theirs), _) if ours.bits() < theirs.bits() => {
                (Allowance::Quantized(ours), true)
            }
            (_, Some(grid), _) => (Allowance::Quantized(grid), false),
            (Some(grid), None, _) => (Allowance::Quantized(grid), true),
            _ if may_be_rounded(a, b) => (Allowance::Rounded, false),
            _ => (Allowance::Exact, false),
        };
        let [original, derived] = if reversed { [b, a] } else { [a, b] }.map(|weight| weight.tensor.clone());
        (Pair { original, derived, allowance }, reversed)
    }

    fn finding(&self, name: &str, measured: Option<&Measured>) -> Finding {
        let [a, b] = self.sides.map(|side| side.get(name).map(|weight| TensorType::of(&weight.tensor)));
        let errors = measured.map(|Measured { pair, reversed, difference, .. }| {
            let example = |Element { index, original, derived }| {
                let [a, b] = if *reversed { [derived, original] } else { [original, derived] };
                Example { index: index_of(&pair.original, index), a, b }
            };
            Errors {
                elements: pair.original.elements(),
                differing_elements: difference.differing,
                relative_error: difference.relative_error(),
                max_abs_error: difference.largest_error,
                example: difference.excess.worst.or(difference.first).map(example),
            }
        });
        Finding { name: name.into(), a, b, errors, cause: None }
    }
}

fn may_be_rounded(a: &ComparedWeight, b: &ComparedWeight) -> bool {
    let (ours, theirs) = (a.tensor.dtype(), b.tensor.dtype());
    ours != theirs && ours.is_float() && theirs.is_float() && !a.keeps_precision
}

fn non_finite_tensors(measured: &[Measured], side: usize) -> BTreeMap<String, usize> {
    let damaged = |one: &Measured| {
        let place = side ^ usize::from(one.reversed);
        let (count, tensor) =
            (one.difference.non_finite[place], [&one.pair.original, &one.pair.derived][place]);
        (count > 0 && !is_open_bound(one.name, tensor)).then(|| (one.name.to_owned(), count))
    };
    measured.iter().filter_map(damaged).collect()
}

/// Rounding, quantizing and calibrating touch a whole model. So where all other tensors are equal, one
/// that is "within a step" was damaged.
fn refuse_outliers(measured: &mut [Measured], calibrated: Option<bool>) {
    let quantized = || measured.iter().filter(|one| matches!(one.pair.allowance, Allowance::Quantized(_)));
    // Where three in four are equal, one side is the other dequantized, and all must be.
    let dequantized =
        quantized().filter(|one| one.fit == Fit::Identical).count() * 4 >= quantized().count() * 3;
    // Calibration moves more than one code in a hundred off the nearest.
    let off_throughout = |one: &&Measured| {
        one.fit == Fit::Calibrated && one.difference.excess.count * 100 > one.pair.original.elements()
    };
    // Even where only one expert had enough tokens, it has three matrices.
    let calibrated =
        calibrated.unwrap_or(quantized().filter(off_throughout).count() >= quantized().count().clamp(1, 3));
    for one in measured.iter_mut().filter(|one| one.fit != Fit::Identical) {
        // A wide tensor that is one bit away from the narrow one was widened from it, and then damaged.
        let wide = [&one.pair.original, &one.pair.derived].iter().any(|tensor| tensor.dtype().size() > 2);
        let lone_bit = one.difference.bits == 1 && one.pair.original.elements() > 1;
        match one.pair.allowance {
            Allowance::Quantized(_) if dequantized => {
                (one.pair.allowance, one.fit) = (Allowance::Exact, Fit::Beyond)
            }
            Allowance::Rounded if wide && lone_bit => one.fit = Fit::Beyond,
            _ if one.fit == Fit::Calibrated && !calibrated => one.fit = Fit::Beyond,
            _ => {}
        }
    }
}
