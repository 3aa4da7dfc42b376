//! The choices under which a family is expanded.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::layout::LayerKeys;
use super::parallel::Parallelism;

/// Whose layout the sharded side is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    #[default]
    Megatron,
    Slime,
    Paddle,
    /// Only read.
    Torchtitan,
}

impl Target {
    pub const ALL: [Self; 4] = [Self::Megatron, Self::Slime, Self::Paddle, Self::Torchtitan];

    pub fn name(self) -> &'static str {
        match self {
            Self::Megatron => "megatron",
            Self::Slime => "slime",
            Self::Paddle => "paddle",
            Self::Torchtitan => "torchtitan",
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What a layout depends on besides the config.
#[derive(Clone, Debug, Default)]
pub struct Setting {
    pub target: Target,
    /// If absent, as the mapping's `per_layer_keys` says.
    pub layer_keys: Option<LayerKeys>,
    pub mtp_layers: usize,
    /// Whether the sharded side is the multimodal model. The tower's rules are there either way.
    pub vision: bool,
    pub parallelism: Parallelism,
    /// Which value each `variant` has. The first, if absent.
    pub variants: BTreeMap<String, usize>,
}
