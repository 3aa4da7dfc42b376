//! A value that enters each residual stream as far as the stream matches its key, computed on the host.

use rayon::prelude::*;

use super::scalar::sigmoid;

/// The least magnitude whose root is taken.
const FLOOR: f32 = 1e-6;

/// `keys` and `queries` have `count` streams for each row of `values`, all `size` wide.
pub fn compute(mut keys: Vec<f32>, queries: &[f32], values: &[f32], [count, size]: [usize; 2]) -> Vec<f32> {
    let streams = keys.par_chunks_mut(size).zip(queries.par_chunks(size));
    streams.enumerate().for_each(|(stream, (key, query))| {
        let score = key.iter().zip(query).map(|(key, query)| key * query).sum::<f32>() / (size as f32).sqrt();
        // `signum` keeps a NaN, but gives 1 for a zero.
        let root = if score == 0.0 { 0.0 } else { score.signum() * score.abs().max(FLOOR).sqrt() };
        let gate = sigmoid(root);
        key.iter_mut().zip(&values[stream / count * size..]).for_each(|(out, value)| *out = gate * value);
    });
    keys
}
