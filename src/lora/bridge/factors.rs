//! Moves the factors of a fused Megatron weight to where its rows and columns go.

use std::collections::BTreeMap;

use crate::error::{Result, ensure};
use crate::mapping::Slot;
use crate::tensor::{Factor, Lattice, Step, Tensor};

/// One adapter, with an axis for the experts first if its module has them.
pub struct Factors {
    pub a: Tensor,
    pub b: Tensor,
    pub magnitude: Option<Tensor>,
    pub scale: f64,
}

/// The rows of `B` for each stored part of a weight. Bridge does not take them apart when it saves, so
/// they lie as in memory: all parts of the first rank, then of the second.
pub fn parts_by_rank(b: &Tensor, axis: usize, rows: &[usize], tp: usize) -> Result<Vec<Tensor>> {
    if rows.len() == 1 {
        return Ok(vec![b.clone()]);
    }
    ensure!(rows.iter().all(|len| len % tp == 0), "{rows:?} rows cannot be shared by {tp} ranks");
    let per_rank = rows.iter().sum::<usize>() / tp;
    let part = |index: usize| {
        let start = rows[..index].iter().sum::<usize>() / tp;
        let of_rank =
            |rank| b.slice(axis, rank * per_rank + start..rank * per_rank + start + rows[index] / tp);
        Tensor::concat((0..tp).map(of_rank).collect::<Result<_>>()?, axis)
    };
    (0..rows.len()).map(part).collect()
}

/// Bridge saves every `B` on `linear_fc1` as if each rank held a gate half and an up half, even the `B`
/// of the gate alone.
pub fn without_swiglu_order(b: &Tensor, axis: usize, tp: usize) -> Result<Tensor> {
    if tp == 1 {
        return Ok(b.clone());
    }
    let leading = b.shape()[..axis].iter().product();
    let halves = b.reshape(vec![leading, 2, tp, b.elements() / (2 * tp * leading)])?;
    halves.permute(&[0, 2, 1, 3])?.reshape(b.shape().to_vec())
}

/// A factor for one Hugging Face tensor, `[experts,] outputs, rank` or `[experts,] rank, inputs`.
/// `kept` is the axis that the factor shares with the sharded weight, whose moves `lattices` are.
pub fn carry(sources: &[Tensor], lattices: &[(usize, Lattice)], slot: &Slot, kept: usize) -> Result<Tensor> {
    let whole = slot.whole_shape();
    let last = sources[0].shape().len() - 1;
    let rank_axis = if kept == last { last - 1 } else { last };
    let moves = || lattices.iter().flat_map(|(_, lattice)| &lattice.factors);
    let is_transposed = moves().any(|factor| factor.from.axis == last && factor.to.axis + 1 == last);
    let upright = |axis: usize| if is_transposed && axis + 1 >= last { 2 * last - 1 - axis } else { axis };
    ensure!(
        whole.len() == last + 1 && moves().all(|factor| upright(factor.to.axis) == factor.from.axis),
        "the mapping mixes the rows and columns of {}, so its change is not of low rank",
        slot.name(0)
    );
    let rank = sources[0].shape()[rank_axis];
    let mut pieces = BTreeMap::new();
    for (source, lattice) in lattices {
        let (mut from, mut to) =
            (lattice.from.clone(), Vec::from_iter((0..=last).map(|axis| lattice.to[upright(axis)])));
        (from[rank_axis], to[rank_axis]) = (0, 0);
        let shared = lattice.factors.iter().filter(|factor| factor.from.axis != rank_axis);
        let mut factors: Vec<Factor> = shared
            .map(|factor| Factor { to: Step { axis: factor.from.axis, ..factor.to }, ..*factor })
            .collect();
        let along_rank = Step { axis: rank_axis, by: 1 };
        factors.push(Factor { len: rank, from: along_rank, to: along_rank });
        // Parts that differ only on the other axis move this factor alike.
        pieces.entry(to.clone()).or_insert((sources[*source].clone(), Lattice { from, to, factors }));
    }
    let shape = (0..=last).map(|axis| if axis == rank_axis { rank } else { whole[upright(axis)] });
    Tensor::gather(shape.collect(), pieces.into_values().collect())
}

pub fn by_name(slot: &Slot, factors: Factors) -> Result<Vec<(String, Factors)>> {
    if !slot.is_indexed() {
        return Ok(vec![(slot.name(0), factors)]);
    }
    let Factors { a, b, scale, .. } = factors;
    let one = |(index, name)| {
        Ok((name, Factors { a: a.select(0, index)?, b: b.select(0, index)?, magnitude: None, scale }))
    };
    slot.names().enumerate().map(one).collect()
}

/// One adapter for projections that the base stores one above the other.
pub fn block_diagonal(parts: &[Factors]) -> Result<Factors> {
    let band = |(row, ours): (usize, &Factors)| {
        let block = |(column, theirs): (usize, &Factors)| match row == column {
            true => ours.b.clone(),
            false => Tensor::zeros(ours.b.dtype(), vec![ours.b.shape()[0], theirs.b.shape()[1]]),
        };
        Tensor::concat(parts.iter().enumerate().map(block).collect(), 1)
    };
    ensure!(parts.iter().all(|part| part.scale == parts[0].scale), "its adapters differ in rank");
    let a = Tensor::concat(parts.iter().map(|part| part.a.clone()).collect(), 0)?;
    let b = Tensor::concat(parts.iter().enumerate().map(band).collect::<Result<_>>()?, 0)?;
    Ok(Factors { a, b, magnitude: None, scale: parts[0].scale })
}
