//! Limits that clamp a gated MLP after its activation, and that vary by layer.

use serde_json::Value;

use super::Nonlinearity;
use crate::config::Settings;
use crate::device::{Activation, Glu};
use crate::error::Result;
use crate::model::layer::Block;

const SWIGLU: Glu = Glu { activation: Activation::Silu, limit: f32::INFINITY, offset: 0.0 };

impl Block {
    /// The keys name two lists with an item for each layer: for routed experts, and for any other MLP.
    /// An item that is 0, null or absent sets no limit.
    pub(in crate::model) fn limit_after_activation(
        &mut self,
        settings: &Settings,
        [routed, other]: [&str; 2],
        layer: usize,
    ) -> Result<()> {
        let item = |list: &Value| match list.as_array()?.get(layer).unwrap_or_default() {
            Value::Null => Some(0.0),
            limit => limit.as_f64().filter(|limit| *limit >= 0.0),
        };
        let clamp = |nonlinearity: &mut Nonlinearity, key| -> Result<()> {
            let limit = settings.read(key, "a list of numbers, not below 0", item)?.unwrap_or(0.0) as f32;
            match *nonlinearity {
                _ if limit == 0.0 => {}
                Nonlinearity::Gated(glu) if glu == SWIGLU => {
                    *nonlinearity = Nonlinearity::ClampedSwiglu(limit)
                }
                _ => return settings.refuse(key),
            }
            Ok(())
        };
        match self {
            Self::Mlp(mlp) => clamp(&mut mlp.nonlinearity, other),
            Self::Moe(moe) => {
                clamp(&mut moe.nonlinearity, routed)?;
                moe.shared.iter_mut().try_for_each(|shared| clamp(&mut shared.nonlinearity, other))
            }
            _ => Ok(()),
        }
    }
}
