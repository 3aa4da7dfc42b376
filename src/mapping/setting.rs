//! The choices under which a family is expanded.

use std::collections::BTreeMap;

use super::parallel::Parallelism;
use super::terms::{Framework, Head, LayerKeys};

/// What a layout depends on besides the config.
#[derive(Clone, Debug, Default)]
pub struct Setting {
    pub framework: Framework,
    /// If absent, as the mapping's `per_layer_keys` says.
    pub layer_keys: Option<LayerKeys>,
    pub mtp_layers: usize,
    /// Whether the sharded side is the multimodal model. The tower's rules are there either way.
    pub vision: bool,
    pub parallelism: Parallelism,
    /// Which value each `variant` has. The first, if absent.
    pub variants: BTreeMap<String, usize>,
    /// If absent, as the config's class says.
    pub head: Option<Head>,
    /// Whether the Hugging Face names lack the backbone's prefix: `layers.0` for `model.layers.0`.
    pub bare: bool,
}
