//! KDA: a Gated DeltaNet whose state decays at a rate of its own in each channel.

use super::Projection;
use crate::config::Settings;
use crate::device::{Activation, ChannelDeltaRule, Matrix, Norm};
use crate::error::Result;
use crate::model::pass::Pass;
use crate::tensor::Tensor;

pub struct ChannelDeltaNet {
    /// Gives `query + key + value`.
    pub qkv: Projection,
    /// Gives a value for each head.
    pub beta: Projection,
    /// The input of the decay, and that of the output gate.
    pub alpha: Factored,
    pub gate: Factored,
    pub taps: Tensor,
    pub rule: ChannelDeltaRule,
    /// Of one head.
    pub norm: Norm,
    pub output: Projection,
}

/// A linear layer, which may pass through a low rank first.
pub struct Factored {
    pub down: Option<Projection>,
    pub up: Projection,
}

/// A setting for [`ChannelDeltaRule::floor`].
pub(in crate::model) fn read_floor(settings: &Settings, key: &str) -> Result<Option<f32>> {
    let floor =
        settings.read(key, "a number, not above 0", |value| value.as_f64().filter(|floor| *floor <= 0.0))?;
    Ok(floor.map(|floor| floor as f32))
}

impl ChannelDeltaNet {
    /// For [`crate::model::Network::settings`].
    pub(in crate::model) fn settings(&self) -> [(&'static str, String); 2] {
        let floor = self.rule.floor.map_or("none".into(), |floor| floor.to_string());
        [("linear_num_heads", self.rule.heads.to_string()), ("linear_lower_bound", floor)]
    }
}

impl Pass<'_> {
    pub(in crate::model) fn channel_delta_net(&self, block: &ChannelDeltaNet, x: &Matrix) -> Result<Matrix> {
        let device = self.device;
        let qkv = device.convolve(&self.project(&block.qkv, x)?, &block.taps, self.length)?;
        let beta = self.project(&block.beta, x)?;
        let alpha = self.factored(&block.alpha, x)?;
        let recalled = device.channel_delta_rule(&qkv, &alpha, &beta, &block.rule, self.length)?;
        let mut mixed = device.norm(&recalled, &block.norm)?;
        device.gate(&mut mixed, &self.factored(&block.gate, x)?, Activation::Sigmoid)?;
        self.project(&block.output, &mixed)
    }

    fn factored(&self, linear: &Factored, x: &Matrix) -> Result<Matrix> {
        let narrow = linear.down.as_ref().map(|down| self.project(down, x)).transpose()?;
        self.project(&linear.up, narrow.as_ref().unwrap_or(x))
    }
}
