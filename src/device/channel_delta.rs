//! The delta rule with a decay for each channel of a key (KDA), computed on the host.

use rayon::prelude::*;

use super::cpu::delta::step;
use super::scalar::{sigmoid, softplus};
use crate::error::Result;
use crate::tensor::Tensor;

/// As [`super::DeltaRule`], but row `i` of a head's state is multiplied by its own `exp(g[i])`.
///
/// With `a = alpha + dt_bias`, `g` is `-exp(a_log) * softplus(a)`, or `floor * sigmoid(exp(a_log) * a)` if
/// there is a floor. Queries, keys and values have the same heads.
#[derive(Clone, Debug)]
pub struct ChannelDeltaRule {
    pub heads: usize,
    pub size: usize,
    /// [heads].
    pub a_log: Tensor,
    /// [heads * size].
    pub dt_bias: Tensor,
    pub floor: Option<f32>,
}

impl ChannelDeltaRule {
    /// The width of all heads together.
    pub fn width(&self) -> usize {
        self.heads * self.size
    }

    pub(super) fn compute(
        &self,
        qkv: &[f32],
        alpha: &[f32],
        beta: &[f32],
        length: usize,
    ) -> Result<Vec<f32>> {
        let (heads, size, width) = (self.heads, self.size, self.width());
        let (a_log, dt_bias) = (self.a_log.to_f32()?, self.dt_bias.to_f32()?);
        let mut by_head = vec![0.0; alpha.len()];
        by_head.par_chunks_mut(length * size).enumerate().for_each(|(index, out)| {
            let (sequence, head) = (index / heads, index % heads);
            let (rate, biases) = (a_log[head].exp(), &dt_bias[head * size..]);
            let (mut state, mut decays) = (vec![0.0; size * size], vec![0.0; size]);
            for (out, token) in out.chunks_mut(size).zip(sequence * length..) {
                let inputs = alpha[token * width + head * size..].iter().zip(biases);
                decays
                    .iter_mut()
                    .zip(inputs)
                    .for_each(|(decay, (alpha, bias))| *decay = self.decay(rate, alpha + bias));
                let parts = [0, 1, 2].map(|part| &qkv[(3 * token + part) * width + head * size..][..size]);
                step(&mut state, parts, &decays, sigmoid(beta[token * heads + head]), out);
            }
        });
        let mut out = vec![0.0; by_head.len()];
        out.par_chunks_mut(size).enumerate().for_each(|(index, out)| {
            let (row, head) = (index / heads, index % heads);
            let run = row / length * heads + head;
            out.copy_from_slice(&by_head[(run * length + row % length) * size..][..size]);
        });
        Ok(out)
    }

    fn decay(&self, rate: f32, input: f32) -> f32 {
        self.floor.map_or_else(|| -rate * softplus(input), |floor| floor * sigmoid(rate * input)).exp()
    }
}
