//! Mamba-2's state-space block between its two linear layers, computed on the host.

use rayon::prelude::*;

use super::scalar::{silu, softplus};
use crate::error::Result;
use crate::tensor::{Tensor, vectorized};

#[derive(Clone, Copy, Debug)]
pub struct StateSizes {
    pub heads: usize,
    pub head_size: usize,
    /// Consecutive heads form a group, which shares `B`, `C` and the mean of the norm.
    pub groups: usize,
    pub state_size: usize,
}

impl StateSizes {
    /// The width of all heads together.
    pub fn inner(&self) -> usize {
        self.heads * self.head_size
    }

    /// The parts of an input row, with their widths. The convolution takes the middle three.
    pub fn parts(&self) -> [(&'static str, usize); 5] {
        let shared = self.groups * self.state_size;
        [("z", self.inner()), ("x", self.inner()), ("B", shared), ("C", shared), ("dt", self.heads)]
    }

    pub fn convolved(&self) -> usize {
        self.inner() + 2 * self.groups * self.state_size
    }

    pub fn inputs(&self) -> usize {
        self.inner() + self.convolved() + self.heads
    }
}

/// `x`, `B` and `C` pass through a causal convolution and SiLU. Then for each head, from a zero state
/// `S` [state_size, head_size], token by token, with `step = max(softplus(dt + dt_bias), least_step)`:
/// `S = exp(-exp(a_log) * step) * S + step * B ⊗ x`; `y = C·S + skip * x`.
/// The result is the RMSNorm of `y * silu(z)` within each group, unless the last fields say otherwise.
#[derive(Clone, Debug)]
pub struct StateSpace {
    pub sizes: StateSizes,
    /// [convolved, width], whose last entry meets the current token.
    pub taps: Tensor,
    pub taps_bias: Option<Tensor>,
    pub a_log: Tensor,
    pub dt_bias: Tensor,
    pub least_step: f32,
    pub skip: Tensor,
    /// [inner]. Without it there is no norm.
    pub norm_scale: Option<Tensor>,
    /// Whether the norm takes `y` alone, and `silu(z)` multiplies its result.
    pub norm_before_gate: bool,
    pub epsilon: f32,
}

impl StateSpace {
    /// From rows of [`StateSizes::inputs`] to rows of [`StateSizes::inner`], in sequences of `length`.
    pub(super) fn compute(&self, rows: &[f32], length: usize) -> Result<Vec<f32>> {
        let StateSizes { heads, head_size, groups, .. } = self.sizes;
        let by_head = self.scan(rows, length)?;
        let scale = self.norm_scale.as_ref().map_or(Ok(Vec::new()), Tensor::to_f32)?;
        let (inner, inputs) = (self.sizes.inner(), self.sizes.inputs());
        let mut out = vec![0.0; by_head.len()];
        out.par_chunks_mut(inner).enumerate().for_each(|(row, out)| {
            for (head, out) in out.chunks_mut(head_size).enumerate() {
                let run = row / length * heads + head;
                out.copy_from_slice(&by_head[(run * length + row % length) * head_size..][..head_size]);
            }
            let gate = |out: &mut [f32]| {
                out.iter_mut().zip(&rows[row * inputs..]).for_each(|(value, gate)| *value *= silu(*gate));
            };
            if !self.norm_before_gate {
                gate(out);
            }
            for (group, scale) in out.chunks_mut(inner / groups).zip(scale.chunks(inner / groups)) {
                let mean = group.iter().map(|value| value * value).sum::<f32>() / group.len() as f32;
                let unit = 1.0 / (mean + self.epsilon).sqrt();
                group.iter_mut().zip(scale).for_each(|(value, scale)| *value *= unit * scale);
            }
            if self.norm_before_gate {
                gate(out);
            }
        });
        Ok(out)
    }

    /// Rows of `x + B + C`.
    fn convolve(&self, rows: &[f32], length: usize) -> Result<Vec<f32>> {
        let (first, width, inputs) = (self.sizes.inner(), self.sizes.convolved(), self.sizes.inputs());
        let by_age = self.taps.permute(&[1, 0])?.to_f32()?;
        let bias = self.taps_bias.as_ref().map_or_else(|| Ok(vec![0.0; width]), Tensor::to_f32)?;
        let mut out = bias.repeat(rows.len() / inputs);
        out.par_chunks_mut(width).enumerate().for_each(|(row, out)| {
            for (age, taps) in by_age.chunks(width).rev().enumerate().take(row % length + 1) {
                let earlier = &rows[(row - age) * inputs + first..];
                out.iter_mut().zip(taps).zip(earlier).for_each(|((sum, tap), value)| *sum += tap * value);
            }
            out.iter_mut().for_each(|value| *value = silu(*value));
        });
        Ok(out)
    }

    /// `y` as [sequences, heads, length, head_size].
    fn scan(&self, rows: &[f32], length: usize) -> Result<Vec<f32>> {
        let StateSizes { heads, head_size, groups, state_size } = self.sizes;
        let (inner, width, inputs) = (self.sizes.inner(), self.sizes.convolved(), self.sizes.inputs());
        let (a_log, dt_bias, skip) = (self.a_log.to_f32()?, self.dt_bias.to_f32()?, self.skip.to_f32()?);
        let convolved = self.convolve(rows, length)?;
        let mut by_head = vec![0.0; rows.len() / inputs * inner];
        by_head.par_chunks_mut(length * head_size).enumerate().for_each(|(index, out)| {
            let (sequence, head) = (index / heads, index % heads);
            let group = head / (heads / groups);
            let mut state = vec![0.0; state_size * head_size];
            for (out, token) in out.chunks_mut(head_size).zip(sequence * length..) {
                let row = &convolved[token * width..];
                let x = &row[head * head_size..][..head_size];
                let b = &row[inner + group * state_size..][..state_size];
                let c = &row[inner + (groups + group) * state_size..][..state_size];
                let dt = rows[token * inputs + inner + width + head] + dt_bias[head];
                // Unlike `max`, `clamp` keeps a NaN.
                let step = softplus(dt).clamp(self.least_step, f32::INFINITY);
                out.iter_mut().zip(x).for_each(|(out, x)| *out = skip[head] * x);
                advance(&mut state, [x, b, c], (-a_log[head].exp() * step).exp(), step, out);
            }
        });
        Ok(by_head)
    }
}

/// One token of one head. Adds `C·S` to `out`.
fn advance(state: &mut [f32], token: [&[f32]; 3], decay: f32, step: f32, out: &mut [f32]) {
    vectorized(
        #[inline(always)]
        move || {
            let [x, b, c] = token;
            for ((row, b), c) in state.chunks_mut(x.len()).zip(b).zip(c) {
                for ((entry, x), out) in row.iter_mut().zip(x).zip(out.iter_mut()) {
                    *entry = decay * *entry + step * b * x;
                    *out += c * *entry;
                }
            }
        },
    )
}
