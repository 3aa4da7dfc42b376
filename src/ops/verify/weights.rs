//! Compares every weight of two models, each within what its storage allows.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::allowance::{Allowance, Fit};
use super::causes::{Cause, Detective, Heads};
use super::difference::{Difference, Element, Pair, measure};
use super::layers::{LayerError, Place, by_layer};
use super::view::{Weight, Weights, index_of};
use crate::checkpoint::Tensors;
use crate::engine::Progress;
use crate::error::Result;
use crate::tensor::DType;

/// Causes are sought for this many tensors, as each may cost another read of it.
const MOST_DIAGNOSED: usize = 256;

/// What may differ beyond what the types explain.
#[derive(Clone, Copy)]
pub enum Leeway {
    /// Not even rounding or quantization.
    Exact,
    Usual,
    /// Also any tensor whose relative error is at most this.
    Relative(f64),
}

#[derive(Debug, Default, Serialize)]
pub struct Comparison {
    pub compared: usize,
    pub identical: usize,
    /// The bounds that were applied.
    pub tolerances: BTreeSet<String>,
    /// Out of bounds, or on one side only. In the order of the layers.
    pub differing: Vec<Finding>,
    /// Not identical, but within bounds. The largest error comes first.
    pub tolerated: Vec<Finding>,
    pub layers: Vec<LayerError>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub name: String,
    pub a: Option<Form>,
    pub b: Option<Form>,
    #[serde(flatten)]
    pub errors: Option<Errors>,
    pub cause: Option<Cause>,
}

#[derive(Debug, Serialize)]
pub struct Form {
    pub dtype: &'static str,
    pub shape: Vec<usize>,
}

#[derive(Debug, Serialize)]
pub struct Errors {
    pub elements: usize,
    pub differing_elements: usize,
    /// The norm of the difference over that of the original.
    pub relative_error: f64,
    pub max_abs_error: f32,
    /// The element furthest out of bounds or, where there are none, the first that differs.
    pub example: Option<Example>,
}

#[derive(Debug, Serialize)]
pub struct Example {
    pub index: Vec<usize>,
    pub a: f32,
    pub b: f32,
}

pub struct Job<'a> {
    pub sides: [&'a Weights; 2],
    /// The names to compare, each on one side at least.
    pub names: Vec<&'a str>,
    /// Where side A is the exact result of a merge: the tensors that it changed, as they were.
    pub bases: &'a Tensors,
    pub heads: Option<Heads>,
    pub leeway: Leeway,
    /// Whether integer codes were calibrated, if the checkpoint says.
    pub calibrated: Option<bool>,
}

/// For each side, the tensors that hold NaN or infinity, and how many such values.
pub type NonFinite = [Vec<(String, usize)>; 2];

/// A pair after it was read.
struct Measured<'a> {
    name: &'a str,
    pair: Pair,
    /// Whether B is the original.
    reversed: bool,
    difference: Difference,
    fit: Fit,
}

impl Job<'_> {
    pub fn run(&self, progress: &Progress) -> Result<(Comparison, NonFinite)> {
        let [a, b] = self.sides;
        let (mut pairs, mut places, mut unpaired) = (Vec::new(), Vec::new(), Vec::new());
        for &name in &self.names {
            match (a.get(name), b.get(name)) {
                (Some(ours), Some(theirs)) if ours.tensor.shape() == theirs.tensor.shape() => {
                    let (pair, reversed) = self.pair(name, ours, theirs);
                    pairs.push(pair);
                    places.push((name, reversed));
                }
                _ => unpaired.push(name),
            }
        }
        let mut differences = measure(&pairs, progress)?;
        self.share_ranges(places.iter().map(|place| place.0).zip(&mut differences).collect());
        let read = pairs.into_iter().zip(differences).zip(places);
        let mut measured: Vec<Measured> = read
            .map(|((pair, difference), (name, reversed))| {
                let fit = pair.allowance.fit(&difference);
                Measured { name, pair, reversed, difference, fit }
            })
            .collect();
        refuse_outliers(&mut measured, self.calibrated);
        measured.sort_by_cached_key(|one| self.order(one.name));

        let mut comparison = Comparison { compared: self.names.len(), ..Comparison::default() };
        let differing = measured.iter().filter(|one| one.fit != Fit::Identical);
        let imbalances: BTreeMap<_, _> = differing.map(|one| (one.name, one.difference.imbalance)).collect();
        let mut detective = Detective::new(self.sides, self.heads, imbalances);
        let mut non_finite = [Vec::new(), Vec::new()];
        for one in &measured {
            for (side, &count) in
                one.difference.non_finite.iter().enumerate().filter(|(_, count)| **count > 0)
            {
                non_finite[side ^ usize::from(one.reversed)].push((one.name.to_owned(), count));
            }
            let tolerance = match (one.fit, self.leeway) {
                (Fit::Identical, _) => {
                    comparison.identical += 1;
                    continue;
                }
                (Fit::Within, _) => Ok(one.pair.allowance.describe()),
                (Fit::Calibrated, _) => Ok(Fit::describe_calibrated()),
                (Fit::Beyond, Leeway::Relative(most)) => {
                    let bound = format!("relative error up to {most:e}");
                    if one.difference.relative_error() <= most { Ok(bound) } else { Err(bound) }
                }
                (Fit::Beyond, _) => Err(one.pair.allowance.describe()),
            };
            let mut finding = self.finding(one.name, Some(one));
            if tolerance.is_err() && comparison.differing.len() < MOST_DIAGNOSED {
                finding.cause = detective.explain_values(one.name, &one.pair, &one.difference);
            }
            if tolerance.is_ok() { &mut comparison.tolerated } else { &mut comparison.differing }
                .push(finding);
            comparison.tolerances.insert(tolerance.unwrap_or_else(|bound| bound));
        }
        for (count, name) in unpaired.into_iter().enumerate() {
            let cause = match (a.contains_key(name), b.contains_key(name)) {
                _ if count >= MOST_DIAGNOSED => None,
                (true, true) => detective.explain_shape(name),
                (false, true) => detective.explain_surplus(name),
                _ => None,
            };
            comparison.differing.push(Finding { cause, ..self.finding(name, None) });
        }
        comparison.differing.sort_by_cached_key(|finding| self.order(&finding.name));
        let error = |finding: &Finding| finding.errors.as_ref().map_or(0.0, |errors| errors.relative_error);
        comparison.tolerated.sort_by(|x, y| error(y).total_cmp(&error(x)));
        if comparison.tolerances.is_empty() {
            comparison.tolerances.insert(Allowance::Exact.describe());
        }
        comparison.layers = by_layer(&comparison, &self.names, |name| self.place(name));
        Ok((comparison, non_finite))
    }

    fn place(&self, name: &str) -> Place {
        let weight = self.sides.iter().find_map(|side| side.get(name));
        Place::of(name, weight.map(|weight| weight.section).unwrap_or_default())
    }

    /// A key that follows the forward pass, and puts `experts.2` before `experts.10`.
    fn order(&self, name: &str) -> (Place, Vec<(Option<u64>, String)>) {
        (self.place(name), name.split('.').map(|word| (word.parse().ok(), word.to_owned())).collect())
    }

    /// Matrices that engines fuse may share one scale, which the largest value among them sets.
    fn share_ranges(&self, mut differences: Vec<(&str, &mut Difference)>) {
        let has_one_scale = |name: &str| self.sides.iter().any(|side| side[name].has_one_scale);
        let module = |name: &str| name.rsplitn(3, '.').last().unwrap_or(name).to_owned();
        differences.retain(|(name, _)| has_one_scale(name));
        let mut largest = BTreeMap::<String, f32>::new();
        for (name, difference) in &differences {
            let known = largest.entry(module(name)).or_default();
            *known = known.max(difference.excess.largest_original);
        }
        for (name, difference) in differences {
            difference.excess.largest_original = largest[&module(name)];
        }
    }

    /// The pair with its original first, and whether that is B.
    fn pair(&self, name: &str, a: &Weight, b: &Weight) -> (Pair, bool) {
        let dtypes = [a.tensor.dtype(), b.tensor.dtype()];
        let (allowance, reversed) = match (a.grid, b.grid, self.bases.get(name)) {
            _ if matches!(self.leeway, Leeway::Exact) => (Allowance::Exact, false),
            (_, Some(grid), Some(_)) => (Allowance::Quantized(grid), false),
            (_, None, Some(base)) => (Allowance::Merged(base.clone()), false),
            (Some(_), Some(_), _) if a.scheme == b.scheme => (Allowance::Exact, false),
            (Some(ours), Some(theirs), _) if ours.bits() < theirs.bits() => {
                (Allowance::Quantized(ours), true)
            }
            (_, Some(grid), _) => (Allowance::Quantized(grid), false),
            (Some(grid), None, _) => (Allowance::Quantized(grid), true),
            _ if dtypes[0] == dtypes[1] || a.keeps_precision || !dtypes.into_iter().all(DType::is_float) => {
                (Allowance::Exact, false)
            }
            _ => (Allowance::Rounded, false),
        };
        let [original, derived] = if reversed { [b, a] } else { [a, b] }.map(|weight| weight.tensor.clone());
        (Pair { original, derived, allowance }, reversed)
    }

    fn finding(&self, name: &str, measured: Option<&Measured>) -> Finding {
        let [a, b] = self.sides.map(|side| {
            let tensor = &side.get(name)?.tensor;
            Some(Form { dtype: tensor.dtype().torch_name(), shape: tensor.shape().to_vec() })
        });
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
                example: difference.excess.worst.map(|worst| worst.0).or(difference.first).map(example),
            }
        });
        Finding { name: name.into(), a, b, errors, cause: None }
    }
}

/// Rounding, quantizing and calibrating touch a whole model. What only looks like them is a fault.
fn refuse_outliers(measured: &mut [Measured], calibrated: Option<bool>) {
    let quantized = |one: &Measured| matches!(one.pair.allowance, Allowance::Quantized(_));
    let count = |fit: Option<Fit>| {
        measured.iter().filter(|one| quantized(one) && fit.is_none_or(|fit| one.fit == fit)).count()
    };
    let dequantized = count(Some(Fit::Identical)) * 4 >= count(None) * 3;
    let off_throughout = |one: &&Measured| {
        one.fit == Fit::Calibrated && one.difference.excess.count * 100 > one.pair.original.elements()
    };
    // Even where only one expert had enough tokens, it has three matrices.
    let calibrated =
        calibrated.unwrap_or(measured.iter().filter(off_throughout).count() >= count(None).clamp(1, 3));
    for one in measured.iter_mut().filter(|one| one.fit != Fit::Identical) {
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
