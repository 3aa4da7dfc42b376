//! An indexer that chooses whole pools of neighbouring keys, computed on the host.

use rayon::prelude::*;

use super::cpu::product::{View, multiply};
use super::cpu::vector;
use crate::error::Result;
use crate::tensor::Tensor;

/// A sequence is cut into pools of `size` tokens. A pool's key is a mean of its tokens' keys, weighted in each
/// channel by the softmax of `gate + position_bias` over the pool.
///
/// A query scores the pools that are complete at its own position, as [`super::Device::select_keys`] scores
/// keys. It sees the tokens of the best `keep` of them, and all tokens after the last complete one.
#[derive(Clone, Debug)]
pub struct KeyPools {
    pub size: usize,
    /// [size, the size of a key].
    pub position_bias: Tensor,
    pub keep: usize,
}

impl KeyPools {
    /// Each input has a row for each token. The result has rows of `length`.
    pub(super) fn select(
        &self,
        [queries, keys, gates, weights]: [&[f32]; 4],
        length: usize,
    ) -> Result<Vec<f32>> {
        let (bias, width) = (self.position_bias.to_f32()?, self.position_bias.shape()[1]);
        let heads = queries.len() / keys.len();
        let mut marks = vec![0.0; keys.len() / width * length];
        marks.par_chunks_mut(length * length).enumerate().for_each(|(sequence, marks)| {
            let own = sequence * length * width..(sequence + 1) * length * width;
            let pooled = pool(&keys[own.clone()], &gates[own], &bias, width);
            marks.par_chunks_mut(length).enumerate().for_each(|(position, marks)| {
                let (token, complete) = (sequence * length + position, (position + 1) / self.size);
                marks[complete * self.size..position + 1].fill(1.0);
                if complete <= self.keep {
                    marks[..complete * self.size].fill(1.0);
                    return;
                }
                let query = &queries[token * heads * width..][..heads * width];
                let total = scores(query, &pooled[..complete * width], &weights[token * heads..][..heads]);
                for pool in vector::best(&total, self.keep) {
                    marks[pool * self.size..][..self.size].fill(1.0);
                }
            });
        });
        Ok(marks)
    }
}

/// The key of each complete pool of one sequence. A pool has as many values as `bias`.
fn pool(keys: &[f32], gates: &[f32], bias: &[f32], width: usize) -> Vec<f32> {
    let pools = keys.par_chunks_exact(bias.len()).zip(gates.par_chunks_exact(bias.len()));
    let means = pools.flat_map_iter(|(keys, gates)| {
        (0..width).map(move |channel| {
            let places = (channel..bias.len()).step_by(width);
            let largest = places.clone().map(|at| gates[at] + bias[at]).fold(f32::NEG_INFINITY, f32::max);
            let share = |at: usize| (gates[at] + bias[at] - largest).exp();
            places.clone().map(|at| share(at) * keys[at]).sum::<f32>() / places.map(share).sum::<f32>()
        })
    });
    means.collect()
}

/// What one token's query heads make of each pool.
fn scores(query: &[f32], pooled: &[f32], weights: &[f32]) -> Vec<f32> {
    let (heads, width) = (weights.len(), query.len() / weights.len());
    let pools = pooled.len() / width;
    let mut products = vec![0.0; pools * heads];
    let query = View::new(query, [heads, width], width).transposed();
    multiply(&mut products, heads, View::new(pooled, [pools, width], width), query);
    let total = |row: &[f32]| {
        row.iter().zip(weights).fold(0.0, |sum, (product, weight)| sum + weight * product.max(0.0))
    };
    products.chunks(heads).map(total).collect()
}
