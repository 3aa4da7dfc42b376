//! KDA in Hugging Face checkpoints, under the releases' names or those that transformers has in memory.

use super::Reader;
use crate::config::Settings;
use crate::device::ChannelDeltaRule;
use crate::error::Result;
use crate::model::blocks::channel_delta::{ChannelDeltaNet, Factored, read_floor};
use crate::model::blocks::{Projection, stack_rows};
use crate::model::weights::Scope;

const QKV: [&str; 3] = ["q", "k", "v"];

impl Reader<'_> {
    pub(super) fn channel_delta_net(&self, scope: &Scope) -> Result<ChannelDeltaNet> {
        let (settings, hidden) = (&self.config.settings, self.hidden);
        settings.allow("hidden_act", &["silu".into(), "swish".into()])?;
        // The releases have these three in one object, which counts before transformers' own keys.
        let size_of = |inner: &str, own: &str| match settings.size(&format!("linear_attn_config.{inner}"))? {
            Some(size) => Ok(size),
            None => settings.required_size(own),
        };
        let heads = size_of("num_heads", "linear_num_heads")?;
        let size = size_of("head_dim", "linear_head_dim")?;
        let taps = size_of("short_conv_kernel_size", "linear_conv_kernel_dim")?;
        let width = heads * size;

        let qkv = QKV.iter().map(|part| scope.linear(&format!("{part}_proj"), width, hidden));
        let taps = if scope.has("conv1d.weight") {
            scope.tensor("conv1d.weight", &[3 * width, taps])?
        } else {
            let parts = QKV.iter().map(|part| scope.tensor(&format!("{part}_conv1d.weight"), &[width, taps]));
            stack_rows(parts.collect::<Result<_>>()?)?
        };
        let factored = |scope: &Scope, letter: &str| -> Result<Factored> {
            let down = scope.linear(&format!("{letter}_a_proj"), size, hidden)?;
            Ok(Factored { down: Some(down), up: scope.linear(&format!("{letter}_b_proj"), width, size)? })
        };
        let forget = scope.any(&["forget_gate"]).unwrap_or_else(|| scope.clone());
        Ok(ChannelDeltaNet {
            qkv: Projection::packed(&qkv.collect::<Result<Vec<_>>>()?)?,
            beta: scope.linear("b_proj", heads, hidden)?,
            alpha: factored(&forget, "f")?,
            gate: factored(scope, "g")?,
            taps,
            rule: ChannelDeltaRule {
                heads,
                size,
                a_log: forget.tensor("A_log", &[heads])?,
                dt_bias: forget.tensor("dt_bias", &[width])?,
                floor: decay_floor(settings)?,
            },
            norm: scope.norm("o_norm.weight", size, self.norms)?,
            output: scope.linear("o_proj", hidden, width)?,
        })
    }
}

/// A config that has the releases' object gets a floor of -5 for none, unless it turns `safe_gate` off.
fn decay_floor(settings: &Settings) -> Result<Option<f32>> {
    let Some(object) = settings.read("linear_attn_config", "an object", |value| value.as_object())? else {
        return read_floor(settings, "linear_lower_bound");
    };
    let key = if object.contains_key("gate_lower_bound") {
        "linear_attn_config.gate_lower_bound"
    } else {
        "linear_lower_bound"
    };
    let is_safe = settings.flag("linear_attn_config.safe_gate")?.unwrap_or(true);
    Ok(read_floor(settings, key)?.or(is_safe.then_some(-5.0)))
}
