//! Moves the factors of a fused Megatron weight to where its rows and columns go.

use std::collections::BTreeMap;

use crate::error::{Result, ensure};
use crate::mapping::{Mark, Parallelism, Segment, Slot};
use crate::tensor::{Factor, Lattice, Step, Tensor};

/// One adapter, with an axis for the experts first if its module has them.
pub struct Factors {
    pub a: Tensor,
    pub b: Tensor,
    pub magnitude: Option<Tensor>,
    pub scale: f64,
}

impl Factors {
    pub fn rank(&self) -> usize {
        self.b.shape()[self.b.shape().len() - 1]
    }
}

/// Adapters by the name of the Hugging Face weight.
pub type Named = BTreeMap<String, Factors>;

/// How some of one stored part of a weight goes to a Hugging Face tensor.
pub struct Move {
    pub part: usize,
    pub lattice: Lattice,
}

/// The rows of `B` for each stored part of a weight. Bridge does not take them apart when it saves, so
/// they lie as in memory: all parts of the first rank, then of the second.
pub fn parts_by_rank(b: &Tensor, axis: usize, rows: &[usize], tp: usize) -> Result<Vec<Tensor>> {
    if rows.len() == 1 {
        return Ok(vec![b.clone()]);
    }
    ensure!(rows.iter().all(|len| len % tp == 0), "{rows:?} rows cannot be shared by {tp} ranks");
    let sizes = Parallelism { tp, ..Parallelism::default() };
    let (mut parts, mut start) = (vec![Vec::new(); rows.len()], 0);
    for rank in 0..tp {
        for (pieces, &len) in parts.iter_mut().zip(rows) {
            let held = sizes.cut(&Segment { len, mark: Some(Mark::Tp), grouped: false }, rank, "B")?;
            pieces.push(b.slice(axis, start..start + held.len())?);
            start += held.len();
        }
    }
    parts.into_iter().map(|pieces| Tensor::concat(pieces, axis)).collect()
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
/// `parts` holds it for each stored part of the weight, with which it shares the axis `kept`.
pub fn carry(parts: &[Tensor], moves: &[Move], slot: &Slot, kept: usize) -> Result<Tensor> {
    let (whole, last) = (slot.whole_shape(), parts[0].shape().len() - 1);
    let rank_axis = if kept == last { last - 1 } else { last };
    let steps = || moves.iter().flat_map(|one| &one.lattice.factors);
    // A factor stays `[out, in]` even where the Hugging Face tensor is `[in, out]`.
    let is_transposed = steps().any(|step| step.from.axis == last && step.to.axis + 1 == last);
    let upright = |axis: usize| match axis {
        _ if is_transposed && axis == last => last - 1,
        _ if is_transposed && axis == last - 1 => last,
        _ => axis,
    };
    ensure!(
        whole.len() == last + 1 && steps().all(|step| upright(step.to.axis) == step.from.axis),
        "the mapping mixes the rows and columns of {}, so its change is not of low rank",
        slot.name(0)
    );
    let (rank, along_rank) = (parts[0].shape()[rank_axis], Step { axis: rank_axis, by: 1 });
    let mut pieces = BTreeMap::new();
    for Move { part, lattice } in moves {
        let mut from = lattice.from.clone();
        let mut to: Vec<usize> = (0..=last).map(|axis| lattice.to[upright(axis)]).collect();
        (from[rank_axis], to[rank_axis]) = (0, 0);
        let shared = lattice.factors.iter().filter(|step| step.from.axis != rank_axis);
        let shared = shared.map(|step| Factor { to: Step { axis: step.from.axis, ..step.to }, ..*step });
        let factors = shared.chain([Factor { len: rank, from: along_rank, to: along_rank }]).collect();
        // Parts that differ only on the other axis move this factor alike.
        pieces.entry(to.clone()).or_insert((parts[*part].clone(), Lattice { from, to, factors }));
    }
    let shape = (0..=last).map(|axis| if axis == rank_axis { rank } else { whole[upright(axis)] });
    Tensor::gather(shape.collect(), pieces.into_values().collect())
}

/// The adapter of each tensor of a slot: of one, or of every expert.
pub fn by_name(slot: &Slot, factors: Factors) -> Result<Named> {
    if !slot.is_indexed() {
        return Ok(Named::from([(slot.name(0), factors)]));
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
