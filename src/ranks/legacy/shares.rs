//! Sorts what the ranks' files hold by parameter, expert and tensor rank. It needs no mapping.

use std::collections::BTreeMap;

use super::names::{InLayer, expert_of};
use crate::error::{AddContext, Error, Result};
use crate::format::legacy::{ParallelSizes, Position, Ranks, StateDict};
use crate::ranks::shares::agreed;
use crate::tensor::Tensor;

/// What one file holds of a parameter.
#[derive(Clone)]
pub struct Share {
    pub at: Position,
    /// Counted within the rank.
    pub expert: Option<usize>,
    pub tensor: Tensor,
}

/// By name, with the layers numbered through.
pub type Shares = BTreeMap<String, Vec<Share>>;

/// Virtual stage `v` of pipeline stage `p` follows that of `p - 1`, and has as many layers as its
/// keys show. So uneven stages need no arguments.
pub fn renumbered(ranks: &Ranks) -> Shares {
    let mut blocks = BTreeMap::<(usize, usize), Vec<(Position, &StateDict)>>::new();
    for rank in &ranks.ranks {
        for (virtual_stage, chunk) in rank.chunks.iter().enumerate() {
            blocks.entry((virtual_stage, rank.position.pp)).or_default().push((rank.position, chunk));
        }
    }
    // `next` counts the decoder layers and the MTP layers that earlier blocks hold.
    let (mut shares, mut next) = (Shares::new(), [0, 0]);
    for block in blocks.into_values() {
        let first = next;
        for (at, chunk) in block {
            for (name, tensor) in &chunk.tensors {
                let name = InLayer::parse(name).map_or(name.clone(), |layer| {
                    let kind = usize::from(layer.is_mtp);
                    next[kind] = next[kind].max(first[kind] + layer.index + 1);
                    layer.numbered(first[kind] + layer.index)
                });
                let (name, expert) = expert_of(&name).map_or((name, None), |(key, index)| (key, Some(index)));
                shares.entry(name).or_default().push(Share { at, expert, tensor: tensor.clone() });
            }
        }
    }
    shares
}

/// The shares of each expert. Expert rank 0 holds the first experts, and every rank as many.
pub fn by_expert(grid: ParallelSizes, held: Vec<Share>) -> Vec<Vec<Share>> {
    let per_rank = held.iter().filter_map(|share| share.expert).max().map_or(1, |last| last + 1);
    let mut experts = vec![Vec::new(); per_rank * grid.ep];
    for share in held {
        experts[share.at.ep * per_rank + share.expert.unwrap_or(0)].push(share);
    }
    experts
}

/// The share of each of the `ways` ranks that cut a tensor.
pub fn of_each_rank(grid: ParallelSizes, ways: usize, name: &str, held: &[Share]) -> Result<Vec<Tensor>> {
    let share = |rank: usize| {
        let copies: Vec<Share> = held.iter().filter(|share| share.at.tp % ways == rank).cloned().collect();
        copy_of(grid, name, &copies).with_context(|| format!("the share of tensor rank {rank}"))
    };
    (0..ways).map(share).collect()
}

pub fn copy_of(grid: ParallelSizes, name: &str, copies: &[Share]) -> Result<Tensor> {
    let named = copies.iter().map(|share| (grid.folder(share.at), share.tensor.clone()));
    agreed(name, named.collect()).map_err(Error::into_damaged)
}
