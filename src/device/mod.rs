//! The arithmetic of a forward pass, on the CPU or a GPU.
//!
//! Activations are [`Matrix`] values that live on a [`Device`], one row per token. The rows are
//! sequences of one `length`, end to end. Weights are lazy [`Tensor`]s of any float type, which the
//! device reads when it needs them or, given a [`Device::schedule`], ahead of that. Callers check
//! shapes; a device may rely on them.
//!
//! [`cpu`] and [`cuda`] implement the common operations. Each of the others has a default that computes
//! on the host, in a file beside this one, so a device needs a kernel for it only to be fast.

mod channel_delta;
mod choice;
mod compressed;
pub mod cpu;
pub mod cuda;
mod key_blocks;
mod key_pools;
mod keyed_gate;
mod modulation;
mod operands;
mod router;
mod scalar;
mod state_space;
mod streams;

use std::ops::Range;

use rayon::prelude::*;

pub use self::channel_delta::ChannelDeltaRule;
pub use self::choice::{DeviceChoice, Precision, open};
pub use self::compressed::{Entries, RunPooling, WindowAttention};
use self::compressed::{HostEntries, QuerySizes};
pub use self::cpu::Cpu;
pub use self::key_blocks::{BlockChoice, BlockScore};
pub use self::key_pools::KeyPools;
pub use self::modulation::Modulation;
pub use self::operands::{
    Activation, Attention, DeltaRule, Glu, HeadLayout, Heads, Linear, Matrix, Norm, Rope, Storage,
};
pub use self::router::{Groups, Router, Score};
pub use self::state_space::{StateSizes, StateSpace};
pub use self::streams::StreamWeights;
use crate::error::Result;
use crate::tensor::Tensor;

/// A place to compute. Operations may return before their work is done; `download` waits.
pub trait Device {
    /// For people: `CPU`, `NVIDIA H100 80GB HBM3`.
    fn name(&self) -> String;

    fn precision(&self) -> Precision;

    /// What the user should be told, since the last call.
    fn take_notes(&self) -> Vec<String> {
        Vec::new()
    }

    /// Announces the [`Linear::weight`]s that come next, in order, in place of any earlier list.
    /// They are known by [`Tensor::is`]. Some may be skipped (experts that no token reaches), and
    /// one that was not announced must work too. Smaller tensors are never announced.
    fn schedule(&self, _weights: Vec<Tensor>) {}

    /// From now on, keeps every tensor that it has read, so that later passes upload nothing.
    fn keep_weights(&self) {}

    /// Waits until all work is done.
    fn finish(&self) -> Result<()> {
        Ok(())
    }

    fn upload(&self, values: &[f32], columns: usize) -> Result<Matrix>;

    fn download(&self, x: &Matrix, out: &mut [f32]) -> Result<()>;

    /// A matrix's values on the host. An operation whose default starts here runs on every device
    /// before it has a kernel, as [`Device::choose_experts`] does.
    fn values(&self, x: &Matrix) -> Result<Vec<f32>> {
        let mut values = vec![0.0; x.rows * x.columns];
        self.download(x, &mut values)?;
        Ok(values)
    }

    /// `x · weightᵀ + bias`.
    fn linear(&self, x: &Matrix, linear: &Linear) -> Result<Matrix> {
        self.grouped_linear(x, &[(x.rows, linear)])
    }

    /// Each linear layer on its own number of rows, which follow one another and are never zero.
    /// The layers have one shape. Together they may be larger than the device's memory.
    fn grouped_linear(&self, x: &Matrix, groups: &[(usize, &Linear)]) -> Result<Matrix>;

    /// Normalises each run of `norm.scale.elements()` columns.
    fn norm(&self, x: &Matrix, norm: &Norm) -> Result<Matrix>;

    /// A LayerNorm without weights, times 1 plus each row's `scales`.
    fn modulated_norm(&self, x: &Matrix, scales: Modulation, epsilon: f32) -> Result<Matrix> {
        let mut values = self.values(x)?;
        scales.normalise(&mut values, &self.values(scales.table)?, epsilon);
        self.upload(&values, x.columns)
    }

    /// `x += tanh(gates) * change`.
    fn add_gated(&self, x: &mut Matrix, change: &Matrix, gates: Modulation) -> Result<()> {
        let mut values = self.values(x)?;
        gates.add_gated(&mut values, &self.values(change)?, &self.values(gates.table)?);
        *x = self.upload(&values, x.columns)?;
        Ok(())
    }

    /// `x += y`.
    fn add(&self, x: &mut Matrix, y: &Matrix) -> Result<()>;

    fn activate(&self, x: &Matrix, activation: Activation) -> Result<Matrix> {
        let mut out = self.upload(&vec![1.0; x.rows * x.columns], x.columns)?;
        self.gate(&mut out, x, activation)?;
        Ok(out)
    }

    /// Holds each value within the bounds. A NaN stays.
    fn clamp(&self, x: &Matrix, [least, most]: [f32; 2]) -> Result<Matrix> {
        let mut values = self.values(x)?;
        // `f32::clamp` would panic on bounds in the wrong order.
        for value in values.iter_mut().filter(|value| !value.is_nan()) {
            *value = value.max(least).min(most);
        }
        self.upload(&values, x.columns)
    }

    /// `x *= activation(gate)`, where `gate` has the columns of `x` or only one.
    fn gate(&self, x: &mut Matrix, gate: &Matrix, activation: Activation) -> Result<()>;

    /// `activation(min(gate, limit)) * (clamp(up, ±limit) + offset)` of rows `gate + up`.
    fn glu(&self, x: &Matrix, glu: Glu) -> Result<Matrix>;

    /// `min(silu(gate), limit) * clamp(up, ±limit)` of rows `gate + up`.
    fn clamped_swiglu(&self, x: &Matrix, limit: f32) -> Result<Matrix> {
        let (values, width) = (self.values(x)?, x.columns / 2);
        let mut out = vec![0.0; x.rows * width];
        out.par_chunks_mut(width).zip(values.par_chunks(x.columns)).for_each(|(out, row)| {
            for ((out, gate), up) in out.iter_mut().zip(row).zip(&row[width..]) {
                *out = scalar::silu(*gate).clamp(f32::NEG_INFINITY, limit) * up.clamp(-limit, limit);
            }
        });
        self.upload(&out, width)
    }

    /// `max(x, 0)²`.
    fn squared_relu(&self, x: &Matrix) -> Result<Matrix> {
        let mut values = self.values(x)?;
        // Unlike `max`, `clamp` keeps a NaN.
        let square = |value: &mut f32| *value = value.clamp(0.0, f32::INFINITY).powi(2);
        values.par_chunks_mut(x.columns).for_each(|row| row.iter_mut().for_each(square));
        self.upload(&values, x.columns)
    }

    /// Multiplies each column by its factor.
    fn scale_columns(&self, x: &mut Matrix, factors: &[f32]) -> Result<()> {
        let mut values = self.values(x)?;
        let scale =
            |row: &mut [f32]| row.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
        values.par_chunks_mut(x.columns).for_each(scale);
        *x = self.upload(&values, x.columns)?;
        Ok(())
    }

    /// The given columns of one or two matrices side by side.
    fn pick_columns(&self, x: &Matrix, beside: Option<&Matrix>, columns: &[u32]) -> Result<Matrix>;

    /// Each row's `top_k` experts, best first and the earlier on a tie, and their weights. Even
    /// logits that are NaN give experts that exist.
    fn choose_experts(&self, logits: &Matrix, router: &Router) -> Result<(Vec<u32>, Vec<f32>)> {
        router.choose_all(&self.values(logits)?)
    }

    fn pick_rows(&self, x: &Matrix, rows: &[u32]) -> Result<Matrix>;

    /// Row `t` is the sum of `weights[i] * x[rows[i]]` over the `t`-th run of `each` indices `i`.
    fn mix_rows(&self, x: &Matrix, rows: &[u32], weights: &[f32], each: usize) -> Result<Matrix>;

    /// Takes the heads out of one packed projection; normalises, then rotates, queries and keys.
    fn pack_heads(&self, x: &Matrix, layout: &HeadLayout, rope: &Rope, length: usize) -> Result<Heads>;

    /// Gives rows of `query heads * value_size`. Consecutive query heads share a key head.
    fn attend(&self, heads: &Heads, attention: &Attention) -> Result<Matrix>;

    /// The sparse-attention indexer, on heads with one key and no value. Key `s` scores
    /// `Σ_h weights[t, h] * relu(query[t, h] · key[s])` for query `t >= s`. Returns rows of `length`:
    /// 1 at the best `keep` keys (the earlier on a tie), and 0 elsewhere.
    fn select_keys(&self, heads: &Heads, weights: &Matrix, keep: usize) -> Result<Matrix>;

    /// The same rows from a block indexer, whose queries and one key `layout` finds in `x`.
    fn choose_blocks(
        &self,
        x: &Matrix,
        layout: &HeadLayout,
        rope: &Rope,
        choice: &BlockChoice,
        length: usize,
    ) -> Result<Matrix> {
        self.upload(&choice.compute(self.values(x)?, x.columns, layout, rope, length)?, length)
    }

    /// `keys` and `queries` are streams of the width of `values`. For each stream, with
    /// `s = key · query / sqrt(width)`: `sigmoid(sign(s) * sqrt(max(|s|, 1e-6))) * value`.
    fn gate_by_keys(&self, keys: &Matrix, queries: &Matrix, values: &Matrix) -> Result<Matrix> {
        let sizes = [keys.columns / values.columns, values.columns];
        let gated =
            keyed_gate::compute(self.values(keys)?, &self.values(queries)?, &self.values(values)?, sizes);
        self.upload(&gated, keys.columns)
    }

    /// Turns each head of `size` where it stands. A sequence has as many rows as the table.
    fn rotate(&self, x: &mut Matrix, size: usize, rope: &Rope) -> Result<()> {
        let mut values = self.values(x)?;
        compressed::rotate_heads(&mut values, x.columns, size, rope)?;
        *x = self.upload(&values, x.columns)?;
        Ok(())
    }

    /// From rows `values + scores` to entries, of which a sequence has at least one.
    fn pool_runs(&self, x: &Matrix, pooling: &RunPooling, length: usize) -> Result<Matrix> {
        self.upload(&pooling.compute(&self.values(x)?, length)?, pooling.size)
    }

    /// As [`Device::select_keys`], among the entries that a query sees. Returns rows of `length / ratio`.
    fn select_entries(
        &self,
        queries: &Matrix,
        weights: &Matrix,
        entries: Entries,
        keep: usize,
        length: usize,
    ) -> Result<Matrix> {
        let sizes = QuerySizes { heads: weights.columns, size: entries.keys.columns, length };
        let (queries, keys, weights) =
            (self.values(queries)?, self.values(entries.keys)?, self.values(weights)?);
        let marks = compressed::select([&queries, &keys, &weights], sizes, entries.ratio, keep);
        self.upload(&marks, length / entries.ratio)
    }

    /// Each token has one key, which is also its value. The result has the shape of `queries`.
    fn attend_window(
        &self,
        queries: &Matrix,
        keys: &Matrix,
        attention: &WindowAttention,
        length: usize,
    ) -> Result<Matrix> {
        let sizes = QuerySizes { heads: queries.columns / keys.columns, size: keys.columns, length };
        let on_host = |Entries { keys, ratio, selected }| -> Result<_> {
            let selected = selected.map(|marks| self.values(marks)).transpose()?;
            Ok(HostEntries { keys: self.values(keys)?, ratio, selected })
        };
        let entries = attention.entries.map(on_host).transpose()?;
        let mixed = attention.compute([&self.values(queries)?, &self.values(keys)?], sizes, entries)?;
        self.upload(&mixed, queries.columns)
    }

    /// As [`Device::select_keys`], by pools of keys. `gates` has the shape of `keys`.
    fn select_pools(
        &self,
        queries: &Matrix,
        keys: &Matrix,
        gates: &Matrix,
        weights: &Matrix,
        pools: &KeyPools,
        length: usize,
    ) -> Result<Matrix> {
        let (queries, weights) = (self.values(queries)?, self.values(weights)?);
        let (keys, gates) = (self.values(keys)?, self.values(gates)?);
        self.upload(&pools.select([&queries, &keys, &gates, &weights], length)?, length)
    }

    /// SiLU of a causal convolution of each column with its row of `taps` [columns, width], whose
    /// last entry meets the current token.
    fn convolve(&self, x: &Matrix, taps: &Tensor, length: usize) -> Result<Matrix>;

    /// The gated delta rule on rows `query + key + value` and `beta + alpha`, all head by head.
    /// Returns rows of `value_heads * value_size`.
    fn delta_rule(&self, qkv: &Matrix, gates: &Matrix, rule: &DeltaRule, length: usize) -> Result<Matrix>;

    /// KDA on rows `query + key + value`. `alpha` has the columns of one of them, and `beta` one for each head.
    fn channel_delta_rule(
        &self,
        qkv: &Matrix,
        alpha: &Matrix,
        beta: &Matrix,
        rule: &ChannelDeltaRule,
        length: usize,
    ) -> Result<Matrix> {
        let (qkv, alpha, beta) = (self.values(qkv)?, self.values(alpha)?, self.values(beta)?);
        self.upload(&rule.compute(&qkv, &alpha, &beta, length)?, rule.width())
    }

    /// Mamba-2 on rows `z + x + B + C + dt`. Returns rows of `heads * head_size`.
    fn state_space(&self, x: &Matrix, space: &StateSpace, length: usize) -> Result<Matrix> {
        self.upload(&space.compute(&self.values(x)?, length)?, space.sizes.inner())
    }

    /// The weights of each token's residual streams `x`, in the shape of their `logits`.
    fn stream_weights(&self, x: &Matrix, logits: &Matrix, weights: &StreamWeights) -> Result<Matrix> {
        self.upload(&weights.compute(&self.values(x)?, x.columns, self.values(logits)?)?, logits.columns)
    }

    /// `Σ_i weights[i] * x[i]` in each row, where `x` has a stream for each column of `weights`.
    fn read_streams(&self, x: &Matrix, weights: &Matrix) -> Result<Matrix> {
        let (count, size) = (weights.columns, x.columns / weights.columns);
        self.upload(&streams::read(&self.values(x)?, &self.values(weights)?, count, size), size)
    }

    /// In each row, stream `j` of `x` becomes `gains[j] * change + Σ_i mixing[i, j] * x[i]`.
    /// Without `mixing`, the sum is `x[j]`.
    fn write_streams(
        &self,
        x: &mut Matrix,
        change: &Matrix,
        gains: &Matrix,
        mixing: Option<&Matrix>,
    ) -> Result<()> {
        let sizes = [gains.columns, change.columns];
        let mixing = mixing.map(|mixing| self.values(mixing)).transpose()?;
        let (old, change, gains) = (self.values(x)?, self.values(change)?, self.values(gains)?);
        *x = self.upload(&streams::write(&old, &change, &gains, mixing.as_deref(), sizes), x.columns)?;
        Ok(())
    }

    /// `sum += xᵀ · x` over some rows, where `sum` is [columns, columns].
    fn add_gram(&self, x: &Matrix, rows: Range<usize>, sum: &mut [f32]) -> Result<()>;
}
