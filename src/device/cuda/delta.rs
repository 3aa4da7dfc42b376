//! The gated delta rule, with a decay for each head or for each channel of a key.

use super::Cuda;
use super::compiler::KernelFile;
use super::kernel::LaunchShape;
use crate::device::{ChannelDeltaRule, DeltaRule, Device, Matrix};
use crate::error::Result;

/// What the kernel takes for a decay without a floor. A real floor is never positive.
const NO_FLOOR: f32 = 1.0;

/// What `alpha` and `dt_bias` go by.
#[derive(Clone, Copy)]
pub(super) enum Decay {
    ByHead,
    ByChannel { floor: Option<f32> },
}

impl Cuda {
    pub(super) fn delta(
        &self,
        qkv: &Matrix,
        gates: &Matrix,
        rule: &DeltaRule,
        decay: Decay,
        length: usize,
    ) -> Result<Matrix> {
        let DeltaRule { key_heads, value_heads, key_size, value_size, .. } = *rule;
        let out = self.matrix(qkv.rows, value_heads * value_size)?;
        let (a_log, dt_bias) = (self.floats(&rule.a_log)?, self.floats(&rule.dt_bias)?);
        // A block has 16 columns of a head's state, and room for 16 of the kernel's `Token`s.
        let blocks = [qkv.rows / length * value_heads, value_size.div_ceil(16)];
        let padded = key_size.next_multiple_of(8);
        let (decays, floor) = match decay {
            Decay::ByHead => (1, NO_FLOOR),
            Decay::ByChannel { floor } => (padded, floor.unwrap_or(NO_FLOOR)),
        };
        let shared_bytes = 16 * 4 * (2 * padded + 17 + decays);
        let macros =
            [("KEY_SIZE", key_size), ("BY_CHANNEL", matches!(decay, Decay::ByChannel { .. }).into())];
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
            Decay::ByChannel { floor },
            length,
        )
    }
}
