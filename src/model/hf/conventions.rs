//! What the Hugging Face pass knows of a model type, apart from any mapping.
//!
//! Its *conventions* are what its code in transformers fixes, and its *defaults* are what
//! transformers assumes where config.json is silent. Both are data files beside this one.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::gated_attention::WeightlessNorms;
use super::head_sizes::HeadsByKind;
use crate::config::{Config, Object, Settings, text_config};
use crate::error::Result;
use crate::model::blocks::query_scale::QueryScale;

static CONVENTIONS: LazyLock<BTreeMap<String, Conventions>> =
    LazyLock::new(|| serde_saphyr::from_str(include_str!("conventions.yaml")).expect("a valid table"));
static DEFAULTS: LazyLock<BTreeMap<String, Object>> =
    LazyLock::new(|| serde_saphyr::from_str(include_str!("defaults.yaml")).expect("a valid table"));

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Conventions {
    /// Whether these come from the mapping's flags, for a model type that is new to zoo.
    #[serde(skip)]
    pub inferred: bool,
    /// For a model type that transformers lacks: the one whose config class it uses.
    defaults_of: Option<String>,
    /// Settings that its code does not read, with the values that it computes.
    fixed: Object,
    /// Lists that some of its configs have for other programs, and that the pass takes only if all are 0.
    pub refused: Vec<String>,
    /// For a model type that only wraps a text model: the types that this may have, the usual one first.
    /// The defaults and conventions are then that type's, but for `windows` if it is given here.
    text_types: Vec<String>,
    pub zero_centred_norms: bool,
    /// The norm after the last layer is not zero-centred, though the others are.
    pub plain_last_norm: bool,
    pub weightless_norms: WeightlessNorms,
    /// Layers with RoPE attend within chunks, and the queries of the others grow with their position.
    pub chunks: bool,
    /// The config lists settings layer by layer, as `layer_lists.rs` describes.
    pub layer_lists: bool,
    /// A chosen expert's sigmoid score multiplies its input.
    pub weighted_expert_inputs: bool,
    pub heads_by_kind: HeadsByKind,
    /// Settings that are refused for other model types, and that this one computes or does not read.
    pub own_settings: Vec<String>,
    /// Its layers are [scaled ones](crate::model::layer::scaled_layers), and the last never has a window.
    pub scaled_layers: bool,
    /// `gelu` is an old name of GELU's tanh approximation.
    pub gelu_is_tanh: bool,
    /// Attention has no positions, whatever the config says of RoPE.
    pub no_rope: bool,
    /// If the model has a sliding window, the layers without it have no RoPE.
    pub rope_only_with_window: bool,
    pub interleaved_rope: bool,
    pub interleaved_indexer: bool,
    /// Embeddings are multiplied by the root of their width.
    pub scaled_embedding: bool,
    /// It has `embedding_multiplier`, `attention_multiplier`, `residual_multiplier` and `logits_scaling`.
    pub multipliers: bool,
    /// The experts' activation is clamped and offset, with gate and up interleaved where they are fused.
    pub clamped_experts: bool,
    /// Fused experts have gate before up, even if they are clamped.
    pub gate_before_up: bool,
    /// Gate and up are clamped by `swiglu_limit`, in MLPs and experts.
    pub clamped_mlps: bool,
    /// Attention is a window and pooled runs of tokens, and the first routers go by a table.
    pub compressed_attention: bool,
    /// Each layer has Mamba-2 beside attention, and the factors of `beside_mamba.rs` count.
    pub beside_mamba: bool,
    /// The norms within latent attention have the epsilon of the others.
    pub usual_latent_norms: bool,
    /// MLPs and experts have no gate, and their activation is `mlp_hidden_act`.
    pub ungated_mlps: bool,
    /// `norm_topk_prob` is true where neither the config nor its defaults have it.
    #[serde(skip)]
    pub usually_normalised_router: bool,
    /// `norm_topk_prob` is not read.
    pub always_normalised_router: bool,
    /// The key of `rope_parameters` that says how strongly queries are scaled by their position.
    pub query_scale_key: Option<String>,
    /// That scale, for a model type that is new to zoo.
    #[serde(skip)]
    pub flagged_query_scale: Option<QueryScale>,
    /// `yarn` is an old name of LongRoPE.
    pub yarn_is_long: bool,
    pub windows: Windows,
    /// Configs give a window's size even where there is none: only `use_sliding_window` turns it on.
    pub windows_are_opt_in: bool,
    /// An MTP layer always has RoPE, and the window of `mtp_sliding_windows` or `mtp_layer_types`.
    pub mtp_has_own_window: bool,
    /// An MTP layer has the settings of the decoder layer with its number, and not those of the last.
    pub mtp_like_first_layers: bool,
}

/// Which layers have the sliding window, unless `layer_types` says.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Windows {
    #[default]
    Never,
    /// Every layer, whatever `layer_types` says.
    Always,
    /// Every layer.
    Listed,
    /// From `max_window_layers` on.
    Late,
    /// Every other layer, until `max_window_layers`.
    Alternate,
    /// All but every fourth, counted back from the last.
    FromLast,
    /// Those without RoPE, if `use_sliding_window` is on.
    WithoutRope,
    /// All but the last of every `sliding_window_pattern`.
    Periodic,
    /// All but the last of every `sliding_window_pattern`, and with a RoPE base of their own.
    Local,
    /// Those of `hybrid_layer_pattern`, or else all but the first and every sixth. MTP layers have it too.
    Inner,
}

pub fn record(model_type: &str) -> Option<(&'static String, &'static Conventions)> {
    CONVENTIONS.get_key_value(model_type.trim_end_matches("_text"))
}

/// The config with transformers' defaults in place of the mapping's, if its model type is known.
pub fn with_own_defaults(config: &Config) -> Result<Config> {
    let Some(own) = record(config.model_type()?) else { return Ok(config.clone()) };
    let (name, conventions) = own.1.text_type(config)?.and_then(record).unwrap_or(own);
    let config =
        conventions.fixed.iter().fold(config.clone(), |all, (key, value)| all.set(key, value.clone()));
    let defaults = DEFAULTS.get(conventions.defaults_of.as_ref().unwrap_or(name));
    let config = defaults.map_or_else(|| config.clone(), |defaults| config.with_defaults(defaults.clone()));
    if conventions.layer_lists { super::layer_lists::by_kind(&config) } else { Ok(config) }
}

impl Conventions {
    /// For a model type that is not listed, the mapping's Megatron `flags` say the same things.
    pub fn of(model_type: &str, flags: &Settings) -> Result<Self> {
        record(model_type).map_or_else(|| Self::from_flags(flags), |(_, known)| Ok(known.clone()))
    }

    /// None unless the model type only wraps a text model.
    fn text_type<'a>(&'a self, config: &'a Config) -> Result<Option<&'a str>> {
        let Some(usual) = self.text_types.first() else { return Ok(None) };
        let text = Settings::new("config.json: text_config", text_config(config.json()));
        text.allow(
            "model_type",
            &self.text_types.iter().map(|name| name.as_str().into()).collect::<Vec<_>>(),
        )?;
        Ok(Some(text.text("model_type")?.unwrap_or(usual)))
    }

    pub fn of_text_model(self, config: &Config) -> Result<Self> {
        let Some((_, text)) = self.text_type(config)?.and_then(record) else { return Ok(self) };
        let windows = if self.windows == Windows::Never { text.windows } else { self.windows };
        Ok(Self { windows, ..text.clone() })
    }

    fn from_flags(flags: &Settings) -> Result<Self> {
        let scaled_layers = flags.get("zoo_global_kv_channels").is_some();
        Ok(Self {
            inferred: true,
            scaled_layers,
            heads_by_kind: if scaled_layers { HeadsByKind::GlobalKeys } else { HeadsByKind::Alike },
            always_normalised_router: scaled_layers,
            beside_mamba: flags.is_set("zoo_mamba_beside_attention")?,
            zero_centred_norms: flags.is_set("layernorm_zero_centered_gamma|apply_layernorm_1p")?,
            no_rope: flags.text("position_embedding_type")? == Some("none"),
            rope_only_with_window: flags.get("no_rope_freq").is_some() && flags.get("window_size").is_some(),
            mtp_has_own_window: flags.get("zoo_dense_mtp_windows").is_some(),
            ungated_mlps: flags.is_set("squared_relu")?,
            interleaved_rope: flags.is_set("rotary_interleaved")?,
            interleaved_indexer: flags.is_set("dsa_indexer_rope_interleaved")?,
            clamped_experts: flags.is_set("quick_geglu")?,
            clamped_mlps: flags.is_set("swiglu")? && flags.get("activation_func_clamp_value").is_some(),
            compressed_attention: matches!(
                flags.text("experimental_attention_variant")?,
                Some("dsv4" | "dsv4_hybrid")
            ),
            usually_normalised_router: !flags.is_set("moe_router_pre_softmax")?
                || flags.text("moe_router_score_function")? == Some("sigmoid"),
            flagged_query_scale: QueryScale::of_flags(flags)?,
            scaled_embedding: flags.is_set("zoo_scale_embedding")?,
            multipliers: flags.is_set("use_mup")?,
            windows: match flags.get("window_size") {
                None => Windows::Never,
                Some(_) if scaled_layers || flags.is_set("zoo_post_layernorms")? => Windows::Local,
                Some(_) => Windows::Late,
            },
            ..Self::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mapping::Library;

    #[test]
    fn every_built_in_family_has_conventions_and_defaults() {
        for family in Library::default().families().unwrap() {
            for model_type in family.model_types() {
                let bare = Config::parse(format!(r#"{{"model_type": "{model_type}"}}"#).as_bytes()).unwrap();
                let filled = with_own_defaults(&bare).unwrap();
                let no_rope = record(model_type).is_some_and(|(_, known)| known.no_rope);
                let no_rope = no_rope || record(model_type).is_some_and(|(_, known)| known.layer_lists);
                let key = if no_rope { "hidden_size" } else { "rope_parameters.rope_theta" };
                assert!(filled.get(key).is_some(), "{model_type}");
            }
        }
    }
}
