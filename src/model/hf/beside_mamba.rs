//! Hugging Face checkpoints whose layers have a module `mamba` beside `self_attn`.

use serde_json::{Value, json};

use super::Reader;
use crate::device::{StateSizes, StateSpace};
use crate::error::{Result, ensure};
use crate::model::blocks::Mamba;
use crate::model::layer::Layer;
use crate::model::layer::beside_mamba::{Factors, Parts};
use crate::model::weights::Scope;

const LIMITS: &str = "time_step_limit";

impl Reader<'_> {
    pub(super) fn layer_with_mamba(&self, scope: &Scope, index: usize) -> Result<Layer> {
        let norm = |name| scope.norm(name, self.hidden, self.norms);
        Factors(&self.config.settings).layer(Parts {
            first_norm: norm("input_layernorm.weight")?,
            mamba: self.mamba_beside_attention(&scope.at("mamba"))?,
            attention: self.grouped_attention(&scope.at("self_attn"), index, None)?,
            second_norm: norm("pre_ff_layernorm.weight")?,
            mlp: self.mlp(&scope.at("feed_forward"), self.hidden, None)?,
        })
    }

    fn mamba_beside_attention(&self, scope: &Scope) -> Result<Mamba> {
        let settings = &self.config.settings;
        settings.allow("hidden_act", &[json!("silu"), json!("swish")])?;
        let (heads, groups) =
            (settings.required_size("mamba_n_heads")?, settings.required_size("mamba_n_groups")?);
        let inner = match settings.size("mamba_d_ssm")? {
            Some(inner) => inner,
            None => settings.required_size("mamba_expand")? * self.hidden,
        };
        ensure!(
            inner.is_multiple_of(heads) && heads.is_multiple_of(groups),
            "config.json: a width of {inner} does not form {heads} Mamba heads in {groups} groups"
        );
        settings.allow("mamba_d_head", &[json!("auto"), json!(inner / heads)])?;
        let state_size = settings.required_size("mamba_d_state")?;
        let sizes = StateSizes { heads, head_size: inner / heads, groups, state_size };
        let (taps, has_norm) = (settings.required_size("mamba_d_conv")?, settings.is_set("mamba_rms_norm")?);
        let least_step = self.least_step()?;
        Ok(Mamba {
            input: scope.linear("in_proj", sizes.inputs(), self.hidden)?,
            space: StateSpace {
                sizes,
                taps: scope.tensor("conv1d.weight", &[sizes.convolved(), taps])?,
                taps_bias: scope.optional("conv1d.bias", &[sizes.convolved()])?,
                a_log: scope.tensor("A_log", &[heads])?,
                dt_bias: scope.tensor("dt_bias", &[heads])?,
                least_step,
                skip: scope.tensor("D", &[heads])?,
                norm_scale: has_norm.then(|| scope.tensor("norm.weight", &[inner])).transpose()?,
                norm_before_gate: settings.is_set("mamba_norm_before_gate")?,
                epsilon: self.norms.epsilon,
            },
            has_floor: least_step > 0.0,
            output: scope.linear("out_proj", self.hidden, inner)?,
        })
    }

    /// The first of two limits. The pass has no second, so that must be infinite, which is no JSON number.
    fn least_step(&self) -> Result<f32> {
        let settings = &self.config.settings;
        let Some(limits) = settings.read(LIMITS, "a list", Value::as_array)? else { return Ok(0.0) };
        match limits.as_slice() {
            [Value::Number(least), most] if most.as_f64().is_none_or(|most| most >= f32::MAX.into()) => {
                Ok(least.as_f64().unwrap_or(0.0).clamp(0.0, f32::MAX.into()) as f32)
            }
            _ => settings.refuse(LIMITS),
        }
    }
}
