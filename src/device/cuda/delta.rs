//! The gated delta rule, with a decay for each head or for each channel of a key.

use super::Cuda;
use super::compiler::KernelFile;
use super::kernel::LaunchShape;
use crate::device::{ChannelDeltaRule, DeltaRule, Device, Matrix};
use crate::error::Result;

/// A real floor is never positive.
const NO_FLOOR: f32 = 1.0;

impl Cuda {
    /// `channels` is the floor of a rule whose `alpha` and `dt_bias` go by channel, or `NO_FLOOR`.
    pub(super) fn delta(
        &self,
        qkv: &Matrix,
        gates: &Matrix,
        rule: &DeltaRule,
        channels: Option<f32>,
        length: usize,
    ) -> Result<Matrix> {
        let DeltaRule { key_heads, value_heads, key_size, value_size, .. } = *rule;
        let out = self.matrix(qkv.rows, value_heads * value_size)?;
        let (a_log, dt_bias) = (self.floats(&rule.a_log)?, self.floats(&rule.dt_bias)?);
        // A block has 16 columns of a head's state, and room for 16 of the kernel's `Token`s.
        let blocks = [qkv.rows / length * value_heads, value_size.div_ceil(16)];
        let (padded, floor) = (key_size.next_multiple_of(8), channels.unwrap_or(NO_FLOOR));
        let shared_bytes = 16 * 4 * (2 * padded + 17 + channels.map_or(1, |_| padded));
        let macros = [("KEY_SIZE", key_size), ("BY_CHANNEL", channels.is_some().into())];
        self.module(KernelFile::DELTA_RULE, macros)?.launch(
            "delta_rule",
            LaunchShape { blocks, threads: 128, shared_bytes },
            &[qkv, gates, &out, &key_heads, &value_heads, &value_size, &length, &a_log, &dt_bias, &floor],
        )?;
        Ok(out)
    }

    pub(super) fn channel_delta(
        &self,
        qkv: &Matrix,
        alpha: &Matrix,
        beta: &Matrix,
        rule: &ChannelDeltaRule,
        length: usize,
    ) -> Result<Matrix> {
        let ChannelDeltaRule { heads, size, a_log, dt_bias, floor } = rule.clone();
        let rule = DeltaRule {
            key_heads: heads,
            value_heads: heads,
            key_size: size,
            value_size: size,
            a_log,
            dt_bias,
        };
        let columns: Vec<u32> = (0..(beta.columns + alpha.columns) as u32).collect();
        self.delta(
            qkv,
            &self.pick_columns(beta, Some(alpha), &columns)?,
            &rule,
            Some(floor.unwrap_or(NO_FLOOR)),
            length,
        )
    }
}
