//! Queries that grow with their position, so that attention stays sharp in a long context.

use std::fmt;

use super::{GroupedAttention, spans, starts};
use crate::config::Settings;
use crate::device::Matrix;
use crate::error::{Result, ensure};
use crate::model::pass::Pass;

/// The query at position `p`, counted from 0, is multiplied by `1 + strength * ln(1 + (p + offset) / period)`.
/// The division rounds down, so the factor rises in steps.
#[derive(Clone, Copy)]
pub struct QueryScale {
    pub strength: f64,
    pub period: usize,
    pub offset: usize,
}

impl QueryScale {
    /// From the keys that hold its strength and its period. At a strength of 0 there is none.
    pub fn read(settings: &Settings, [strength, period]: [&str; 2], offset: usize) -> Result<Option<Self>> {
        let Some(strength) = settings.number(strength)?.filter(|strength| *strength > 0.0) else {
            return Ok(None);
        };
        Ok(Some(Self { strength, period: settings.required_size(period)?, offset }))
    }

    pub fn of_flags(flags: &Settings) -> Result<Option<Self>> {
        Self::read(flags, ["zoo_query_scale_strength", "zoo_query_scale_period"], 0)
    }

    fn at(self, position: usize) -> f32 {
        let steps = position.saturating_add(self.offset) / self.period;
        (1.0 + self.strength * (steps as f64).ln_1p()) as f32
    }
}

impl fmt::Display for QueryScale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { strength, period, offset } = self;
        write!(f, "{strength} * ln(1 + (position + {offset}) // {period})")
    }
}

impl Pass<'_> {
    /// `qkv` with its queries scaled. RoPE is linear, so it may come before or after.
    pub(in crate::model) fn scale_queries(&self, block: &GroupedAttention, qkv: Matrix) -> Result<Matrix> {
        let Some(scale) = block.query_scale else { return Ok(qkv) };
        ensure!(
            block.layout.norms.is_none() && block.wide_norms.is_none(),
            "the forward pass cannot scale normalised queries by their position"
        );
        if scale.at(self.length.saturating_sub(1)) == 1.0 {
            return Ok(qkv);
        }
        let factors: Vec<f32> = (0..qkv.rows).map(|row| scale.at(row % self.length)).collect();
        let scaled = self.device.mix_rows(&qkv, &starts(0, qkv.rows, 1), &factors, 1)?;
        let mut columns = starts(0, qkv.columns, 1);
        for column in spans(&block.layout.queries, block.layout.key_size) {
            columns[column as usize] += qkv.columns as u32;
        }
        self.device.pick_columns(&qkv, Some(&scaled), &columns)
    }
}
