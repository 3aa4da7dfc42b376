//! The arithmetic of several residual streams, computed on the host.
//!
//! A token's streams lie end to end in one row. Its weights are a row of another matrix.

use rayon::prelude::*;

use super::cpu::vector::add_scaled;
use super::scalar::sigmoid;
use crate::error::Result;
use crate::tensor::Tensor;

/// Turns a token's logits into the weights of its streams.
///
/// The logits are divided by the root mean square of all the streams together. They come in parts, and each
/// part is multiplied by its entry of `scales`. Then `bias` is added. The parts become:
/// 1. `count` weights to read by: `sigmoid + epsilon`;
/// 2. `count` weights to write by: `2 * sigmoid`;
/// 3. a square by which the streams mix: the softmax of each row plus `epsilon`, then `iterations` of
///    Sinkhorn-Knopp. Each divides the rows, and then the columns, by their sums plus `epsilon`. The first
///    leaves the rows alone.
#[derive(Clone, Debug)]
pub struct StreamWeights {
    pub count: usize,
    /// [3], or [1] if there is only the first part.
    pub scales: Tensor,
    /// One for each logit.
    pub bias: Tensor,
    /// The root mean square is `sqrt(mean + under_root) + beside_root`.
    pub under_root: f32,
    pub beside_root: f32,
    pub epsilon: f32,
    pub iterations: usize,
}

impl StreamWeights {
    /// `streams` has rows of `width`. The result has the shape of `logits`.
    pub(super) fn compute(&self, streams: &[f32], width: usize, mut logits: Vec<f32>) -> Result<Vec<f32>> {
        let (count, scales, bias) = (self.count, self.scales.to_f32()?, self.bias.to_f32()?);
        logits.par_chunks_mut(bias.len()).zip(streams.par_chunks(width)).for_each(|(row, streams)| {
            // Sums of short runs round less than one long sum.
            let squares = streams.chunks(128).map(|run| run.iter().map(|value| value * value).sum::<f32>());
            let root = (squares.sum::<f32>() / width as f32 + self.under_root).sqrt() + self.beside_root;
            for (index, (value, bias)) in row.iter_mut().zip(&bias).enumerate() {
                let part = (index / count).min(2);
                let logit = *value / root * scales[part] + bias;
                *value = match part {
                    0 => sigmoid(logit) + self.epsilon,
                    1 => 2.0 * sigmoid(logit),
                    _ => logit,
                };
            }
            if let Some(square) = row.get_mut(2 * count..).filter(|square| !square.is_empty()) {
                self.balance(square);
            }
        });
        Ok(logits)
    }

    /// Brings a square of logits near to one whose rows and columns all sum to 1.
    fn balance(&self, square: &mut [f32]) {
        let (count, epsilon) = (self.count, self.epsilon);
        for row in square.chunks_mut(count) {
            let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            row.iter_mut().for_each(|value| *value = (*value - largest).exp());
            let sum: f32 = row.iter().sum();
            row.iter_mut().for_each(|value| *value = *value / sum + epsilon);
        }
        for iteration in 0..self.iterations {
            if iteration > 0 {
                for row in square.chunks_mut(count) {
                    let sum = row.iter().sum::<f32>() + epsilon;
                    row.iter_mut().for_each(|value| *value /= sum);
                }
            }
            for column in 0..count {
                let sum = square[column..].iter().step_by(count).sum::<f32>() + epsilon;
                square[column..].iter_mut().step_by(count).for_each(|value| *value /= sum);
            }
        }
    }
}

/// See [`super::Device::read_streams`]. Each of the `count` streams is `size` wide.
pub(super) fn read(streams: &[f32], weights: &[f32], count: usize, size: usize) -> Vec<f32> {
    let mut out = vec![0.0; streams.len() / count];
    let tokens = streams.par_chunks(count * size).zip(weights.par_chunks(count));
    out.par_chunks_mut(size).zip(tokens).for_each(|(out, (streams, weights))| {
        streams.chunks(size).zip(weights).for_each(|(stream, &weight)| add_scaled(out, weight, stream));
    });
    out
}

/// See [`super::Device::write_streams`].
pub(super) fn write(
    streams: &[f32],
    change: &[f32],
    gains: &[f32],
    mixing: Option<&[f32]>,
    [count, size]: [usize; 2],
) -> Vec<f32> {
    let mut out = vec![0.0; streams.len()];
    out.par_chunks_mut(size).enumerate().for_each(|(index, out)| {
        let (token, to) = (index / count, index % count);
        for from in token * count..(token + 1) * count {
            let stream = &streams[from * size..][..size];
            match mixing {
                Some(mixing) => add_scaled(out, mixing[from * count + to], stream),
                None if from == index => out.copy_from_slice(stream),
                None => {}
            }
        }
        add_scaled(out, gains[index], &change[token * size..][..size]);
    });
    out
}
