//! Recognises the usual reasons why two tensors differ.
//!
//! A guess about layout is a lazy rearrangement of one side. It is tried on a sample first, and
//! named only if it then explains the whole tensor.

use std::collections::BTreeMap;

use serde::Serialize;

use super::allowance::Allowance;
use super::difference::{Difference, Pair, sum_pairs};
use super::view::{Weights, index_of};
use crate::config::Config;
use crate::error::{Result, some_of};
use crate::tensor::{DType, Region, Tensor};

/// The elements of a sample.
const SAMPLE: usize = 256;
/// A guess whose sample lies further off, by [`distance`], is not worth reading whole.
const NEAR: f64 = 0.1;
/// Larger numbers of heads, or sizes of one, are not those of a real model.
const LARGEST_SIZE: usize = 1 << 20;

#[derive(Debug, Serialize)]
pub struct Cause {
    pub kind: Kind,
    pub message: String,
}

/// `docs/verify.md` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    FlippedBit,
    Local,
    Swapped,
    Misplaced,
    Renamed,
    Transposed,
    Reshaped,
    HalvesSwapped,
    QkvOrder,
    GateUpOrder,
    RopeOrder,
    Reordered,
    OffByOne,
    Rounded,
    Scaled,
    Zeros,
    NotFinite,
    Padded,
    NotMerged,
}

fn cause(kind: Kind, message: impl Into<String>) -> Option<Cause> {
    Some(Cause { kind, message: message.into() })
}

/// Query heads, key and value heads, and their size.
#[derive(Clone, Copy)]
pub struct Heads {
    query: usize,
    groups: usize,
    size: usize,
}

impl Heads {
    pub fn of(config: &Config) -> Option<Self> {
        let size = |key| config.size(key).ok().flatten().filter(|size| (1..=LARGEST_SIZE).contains(size));
        let query = size("num_attention_heads")?;
        let groups = size("num_key_value_heads").unwrap_or(query);
        let size = size("head_dim").or_else(|| Some(size("hidden_size")? / query))?.max(1);
        Some(Self { query, groups, size })
    }
}

/// Looks for what turned tensors of `a` into those of `b`.
pub struct Detective<'a> {
    a: &'a Weights,
    b: &'a Weights,
    heads: Option<Heads>,
    /// The order-free checksum of each tensor that differs.
    imbalances: BTreeMap<&'a str, u64>,
    /// Samples of the tensors of `a`, by shape, read when first needed.
    samples: BTreeMap<Vec<usize>, Vec<(&'a str, Vec<f32>)>>,
}

impl<'a> Detective<'a> {
    pub fn new([a, b]: [&'a Weights; 2], heads: Option<Heads>, imbalances: BTreeMap<&'a str, u64>) -> Self {
        Self { a, b, heads, imbalances, samples: BTreeMap::new() }
    }

    /// For a tensor that one side lacks, or has in another shape.
    pub fn explain_unpaired(&mut self, name: &str) -> Option<Cause> {
        match (self.a.contains_key(name), self.b.contains_key(name)) {
            (true, true) => self.explain_shape(name),
            (false, true) => cause(Kind::Renamed, format!("holds A's {}", self.source_of(name)?)),
            _ => None,
        }
    }

    fn explain_shape(&self, name: &str) -> Option<Cause> {
        let (a, b) = (&self.a[name].tensor, &self.b[name].tensor);
        if self.holds(name, transposed(a), b) {
            return cause(Kind::Transposed, "transposed");
        }
        if self.holds(name, a.reshape(b.shape().to_vec()), b) {
            return cause(Kind::Reshaped, "the same values under another shape");
        }
        let rows = *a.shape().first()?.min(b.shape().first()?);
        let padded = self.holds(name, a.slice(0, 0..rows), &b.slice(0, 0..rows).ok()?);
        let message = format!("the first {rows} rows agree: the rest is padding, or a resized vocabulary");
        cause(Kind::Padded, message).filter(|_| padded)
    }

    pub fn explain_values(&mut self, name: &str, pair: &Pair, difference: &Difference) -> Option<Cause> {
        let (a, b) = (&self.a[name].tensor, &self.b[name].tensor);
        let first = difference.first?;
        if difference.bits == 1 {
            let element = index_of(a, first.index);
            return cause(Kind::FlippedBit, format!("one flipped bit, in element {element:?}"));
        }
        if difference.non_finite != [0, 0] {
            return cause(Kind::NotFinite, "NaN or infinity");
        }
        if let Allowance::Merged(base) = &pair.allowance
            && self.holds(name, Ok(base.clone()), b)
        {
            return cause(Kind::NotMerged, "still the base's: the adapter was not merged into it");
        }
        if let Some(other) = self.source_of(name) {
            let back = self.b.get(other).is_some_and(|held| self.holds(other, Ok(a.clone()), &held.tensor));
            return match back {
                true => cause(Kind::Swapped, format!("swapped with {other}")),
                false => cause(Kind::Misplaced, format!("holds A's {other}")),
            };
        }
        self.qkv_order(name)
            .or_else(|| self.gate_up_order(name))
            .or_else(|| self.own_order(name))
            .or_else(|| arithmetic(a, pair, difference))
            .or_else(|| self.rounding(name))
            .or_else(|| self.any_order(name))
            .or_else(|| local(a, difference))
    }

    /// The other tensor of `a` whose values `b` holds under this name.
    fn source_of(&mut self, name: &str) -> Option<&'a str> {
        let (a, held) = (self.a, &self.b[name].tensor);
        let ours = sample(held)?;
        let alike = self.samples.entry(held.shape().to_vec()).or_insert_with(|| {
            let alike = a.iter().filter(|(_, weight)| weight.tensor.shape() == held.shape());
            alike.filter_map(|(name, weight)| Some((name.as_str(), sample(&weight.tensor)?))).collect()
        });
        let others = alike.iter().filter(|(other, _)| *other != name);
        let nearest = others.map(|(other, theirs)| (distance(theirs, &ours), *other));
        let (_, other) = nearest.min_by(|x, y| x.0.total_cmp(&y.0))?;
        self.holds(name, Ok(a[other].tensor.clone()), held).then_some(other)
    }

    fn qkv_order(&self, name: &str) -> Option<Cause> {
        let Heads { query, groups, size } = self.heads?;
        let flat = |side| joined(side, name, &["q_proj", "k_proj", "v_proj"], "qkv_proj");
        let by_group = |flat: &Tensor| {
            let queries = flat.shape().first()?.checked_sub(2 * groups * size)?;
            interleaved(flat, &[queries, groups * size, groups * size], groups).ok()
        };
        let message = format!(
            "QKV not interleaved: one side has Q, K and V end to end where {groups} groups of {} query heads, \
             a key head and a value head belong",
            query / groups
        );
        let (a, b) = (flat(self.a)?, flat(self.b)?);
        cause(Kind::QkvOrder, message).filter(|_| self.either_way(name, &a, &b, by_group))
    }

    fn gate_up_order(&self, name: &str) -> Option<Cause> {
        let flat = |side| joined(side, name, &["gate_proj", "up_proj"], "gate_up_proj");
        let (a, b) = (flat(self.a)?, flat(self.b)?);
        let half = a.shape().first()? / 2;
        let by_rank =
            |ranks| self.either_way(name, &a, &b, |flat| interleaved(flat, &[half, half], ranks).ok());
        let ranks = [2, 4, 8, 16, half].into_iter().find(|&ranks| by_rank(ranks))?;
        let message = format!("gate and up alternate in {ranks} pieces, as when ranks are joined end to end");
        cause(Kind::GateUpOrder, message)
    }

    fn own_order(&self, name: &str) -> Option<Cause> {
        let (a, b) = (&self.a[name].tensor, &self.b[name].tensor);
        if self.either_way(name, a, b, |x| transposed(x).ok()?.reshape(x.shape().to_vec()).ok()) {
            return cause(Kind::Transposed, "transposed");
        }
        for (axis, word) in [(0, "rows"), (1, "columns")] {
            let Some(&len) = a.shape().get(axis) else { break };
            let halves = [len / 2..len, 0..len / 2].map(|half| a.slice(axis, half)).into_iter();
            let swapped = halves.collect::<Result<_>>().and_then(|halves| Tensor::concat(halves, axis));
            if self.holds(name, swapped, b) {
                return cause(Kind::HalvesSwapped, format!("the two halves of its {word} are swapped"));
            }
        }
        let size = self.heads?.size;
        let paired = |x: &Tensor| {
            let heads = x.shape().first()? / size;
            let split = x.reshape(vec![heads, 2, size / 2, x.elements().checked_div(heads * size)?]).ok()?;
            split.permute(&[0, 2, 1, 3]).ok()?.reshape(x.shape().to_vec()).ok()
        };
        let message = "each head's rows are permuted between RoPE's halves and its interleaved pairs";
        cause(Kind::RopeOrder, message).filter(|_| self.either_way(name, a, b, paired))
    }

    /// Values that went through a narrower type on one side.
    fn rounding(&self, name: &str) -> Option<Cause> {
        let (a, b) = (&self.a[name].tensor, &self.b[name].tensor);
        let plus = |x: &Tensor, dtype, amount| x.map(dtype, move |x| x.iter_mut().for_each(|x| *x += amount));
        for (wide, narrow, side) in [(a, b, "B"), (b, a, "A")] {
            let is = |guess: Result<Tensor>| guess.is_ok_and(|x| fits(x, narrow.clone(), Allowance::Exact));
            let is_rounded_to = |&dtype: &DType| dtype != wide.dtype() && is(wide.cast(dtype));
            if let Some(dtype) = [DType::BF16, DType::F16].into_iter().find(is_rounded_to) {
                let remark = if self.a[name].keeps_precision { ", which changes the routing" } else { "" };
                return cause(Kind::Rounded, format!("was rounded to {dtype} in {side}{remark}"));
            }
            if is(plus(wide, DType::BF16, -1.0).and_then(|x| plus(&x, narrow.dtype(), 1.0))) {
                return cause(
                    Kind::Rounded,
                    format!("was stored minus 1 in bfloat16 in {side}, which rounded it"),
                );
            }
        }
        None
    }

    /// Values that are all there, in this tensor or among those of its module.
    fn any_order(&self, name: &str) -> Option<Cause> {
        if self.imbalances.get(name) == Some(&0) {
            return cause(Kind::Reordered, "the same values in another order");
        }
        let module = &name[..=name.rmatch_indices('.').nth(1)?.0];
        let siblings = || self.imbalances.iter().filter(|(other, _)| other.starts_with(module));
        let others =
            siblings().map(|(other, _)| &other[module.len()..]).filter(|other| !name.ends_with(other));
        let balanced = siblings().fold(0u64, |sum, (_, imbalance)| sum.wrapping_add(*imbalance)) == 0;
        cause(Kind::Reordered, format!("values were exchanged with {}", some_of(others))).filter(|_| balanced)
    }

    /// Whether `change` turns one side into the other, in either direction.
    fn either_way(
        &self,
        name: &str,
        a: &Tensor,
        b: &Tensor,
        change: impl Fn(&Tensor) -> Option<Tensor>,
    ) -> bool {
        change(a).is_some_and(|changed| self.holds(name, Ok(changed), b))
            || change(b).is_some_and(|changed| self.holds(name, Ok(a.clone()), &changed))
    }

    /// Whether a guess is what `b` holds, as nearly as the types of the tensor `name` allow.
    fn holds(&self, name: &str, guess: Result<Tensor>, b: &Tensor) -> bool {
        let Ok(guess) = guess else { return false };
        let grid = |side: &Weights| side.get(name)?.grid();
        match (grid(self.a), grid(self.b)) {
            (None, Some(grid)) => fits(guess, b.clone(), Allowance::Quantized(grid)),
            (Some(grid), None) => fits(b.clone(), guess, Allowance::Quantized(grid)),
            _ => fits(guess, b.clone(), Allowance::Rounded),
        }
    }
}

fn fits(original: Tensor, derived: Tensor, allowance: Allowance) -> bool {
    // Where training moved every value a little, each guess is near, and must still not cost a read.
    let sample_fits = || {
        let pair =
            Pair { original: sampled(&original)?, derived: sampled(&derived)?, allowance: allowance.clone() };
        let is_near = distance(&pair.original.to_f32().ok()?, &pair.derived.to_f32().ok()?) < NEAR;
        Some(is_near && !pair.refutes().ok()?)
    };
    original.shape() == derived.shape()
        && sample_fits() == Some(true)
        && Pair { original, derived, allowance }.fits().unwrap_or(false)
}

/// A constant that was added, or a constant factor. `a` is side A's tensor of the pair.
fn arithmetic(a: &Tensor, pair: &Pair, difference: &Difference) -> Option<Cause> {
    let (count, errors) = (a.elements() as f64, difference.error_squares);
    let [original, derived] = if pair.original.is(a) { ["A", "B"] } else { ["B", "A"] };
    let mean = difference.shift / count;
    let variance = errors / count - mean * mean;
    if (mean.abs() - 1.0).abs() < 0.01 && variance < 1e-3 {
        let sign = if mean > 0.0 { "plus" } else { "minus" };
        let shift = format!("off by 1: {derived} is {original} {sign} 1");
        return cause(Kind::OffByOne, format!("{shift}, as between a plain and a zero-centred norm"));
    }
    if difference.original_squares == 0.0 {
        return cause(Kind::Zeros, format!("all zeros in {original}"));
    }
    // The share of the error that is left once the best factor is taken out.
    let unexplained = 1.0 - difference.stretch.powi(2) / difference.original_squares / errors;
    let slope = difference.slope();
    if slope.abs() < 1e-5 && unexplained.abs() < 1e-5 {
        return cause(Kind::Zeros, format!("all zeros in {derived}"));
    }
    let throughout = a.elements() > 1 && difference.differing * 2 > a.elements();
    cause(Kind::Scaled, format!("scaled: {derived} is about {slope:.4} times {original}"))
        .filter(|_| throughout && unexplained < 0.1)
}

/// A difference that leaves most of the tensor alone.
fn local(tensor: &Tensor, difference: &Difference) -> Option<Cause> {
    let (first, last) = (index_of(tensor, difference.first?.index), index_of(tensor, difference.last));
    match difference.differing {
        1 => cause(Kind::Local, format!("only element {first:?} differs")),
        few if few * 4 <= tensor.elements() => {
            cause(Kind::Local, format!("differs only from {first:?} to {last:?}"))
        }
        _ => None,
    }
}

fn sample(tensor: &Tensor) -> Option<Vec<f32>> {
    sampled(tensor)?.to_f32().ok()
}

/// A little of one row. It is not the first, which many wrong orders leave in place.
fn sampled(tensor: &Tensor) -> Option<Tensor> {
    let shape = tensor.shape();
    let place = |(axis, &len): (usize, &usize)| match axis + 1 == shape.len() {
        true => 0..len.min(SAMPLE),
        false => len * 3 / 7..len * 3 / 7 + 1,
    };
    tensor.crop(&Region::from_ranges(shape.iter().enumerate().map(place))).ok()
}

/// The squared distance over the squared size.
fn distance(x: &[f32], y: &[f32]) -> f64 {
    sum_pairs(x, y, |x, y| (x - y) * (x - y)) / sum_pairs(x, y, |x, _| x * x).max(f64::MIN_POSITIVE)
}

fn transposed(tensor: &Tensor) -> Result<Tensor> {
    tensor.permute(&[1, 0])
}

/// The tensors that are named like `name` but for one of `parts`, end to end, or else the `whole`.
fn joined(side: &Weights, name: &str, parts: &[&str], whole: &str) -> Option<Tensor> {
    if name.split('.').any(|word| word == whole) {
        return Some(side.get(name)?.tensor.clone());
    }
    let own = parts.iter().find(|part| name.split('.').any(|word| word == **part))?;
    let parts = parts.iter().map(|part| Some(side.get(&name.replace(own, part))?.tensor.clone()));
    Tensor::concat(parts.collect::<Option<_>>()?, 0).ok()
}

/// Parts of these many rows, each cut into `pieces`, with their first pieces first.
fn interleaved(flat: &Tensor, parts: &[usize], pieces: usize) -> Result<Tensor> {
    let row: usize = flat.shape()[1..].iter().product();
    let mut start = 0;
    let cut = |&rows: &usize| {
        start += rows;
        flat.slice(0, start - rows..start)?.reshape(vec![pieces, rows / pieces.max(1), row])
    };
    Tensor::concat(parts.iter().map(cut).collect::<Result<_>>()?, 1)?.reshape(flat.shape().to_vec())
}
