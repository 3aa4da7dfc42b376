//! Layer specs: the functions with which a trainer puts modules of its own into Megatron's layers.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use crate::config::{Object, Settings};
use crate::error::Result;
use crate::model::hf::DeltaInputs;

/// In the file's order.
static SPECS: LazyLock<Vec<(String, Spec)>> = LazyLock::new(|| {
    let table: Object = serde_saphyr::from_str(include_str!("specs.yaml")).expect("a valid table");
    let entry = |(name, spec)| (name, serde_json::from_value(spec).expect("a valid spec"));
    table.into_iter().map(entry).collect()
});

/// What a spec builds. The default is Megatron-Core's own layers.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    /// transformers' Gated DeltaNet, in the layers that config.json names.
    pub delta_net: Option<DeltaInputs>,
    /// An indexer on the attention module itself, with the sizes of config.json.
    pub indexer: Option<IndexerHeads>,
    /// Compressed attention, hash routers and hyper-connections, by the arguments that start with `dsv4_`.
    pub compressed: bool,
    /// `q_norm` and `k_norm`, across all heads.
    pub wide_norms: bool,
    /// Whether it obeys `--post-self-attn-layernorm` and `--post-mlp-layernorm`.
    pub post_norms: bool,
    /// Whether the trainer stores `eh_proj` with its halves swapped.
    pub hidden_first: bool,
    /// Whether it builds a vision tower beside the language model.
    pub multimodal: bool,
}

/// Where the heads of a spec's indexer have their rotated part.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IndexerHeads {
    RotatedLast,
    /// Last if config.json has `indexer_rope_interleave`, and else first.
    RotatedLastIfInterleaved,
}

impl Spec {
    /// The words after `--spec`, unless the run has Megatron-Core's own layers.
    pub fn name(args: &Settings) -> Result<Option<String>> {
        let words = |value: &Value| match value {
            Value::Array(words) => {
                Some(words.iter().map(Value::as_str).collect::<Option<Vec<_>>>()?.join(" "))
            }
            word => word.as_str().map(str::to_owned),
        };
        Ok(args.read("spec", "a module and a function", words)?.filter(|name| name != "local"))
    }

    pub fn find(name: &str) -> Option<Self> {
        SPECS.iter().find(|(known, _)| known == name).map(|(_, spec)| *spec)
    }

    /// Megatron-Core's layers, and then every listed spec.
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::default()].into_iter().chain(SPECS.iter().map(|(_, spec)| *spec))
    }
}
