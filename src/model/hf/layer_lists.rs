//! Configs that list RoPE and the limits of the activation layer by layer, on into the MTP layers.
//!
//! transformers turns the lists into settings for each kind of layer as it loads such a config, and so
//! does [`by_kind`].

use serde_json::{Value, json};

use super::Reader;
use crate::config::{Config, Object, Settings};
use crate::error::{Result, ensure};
use crate::model::layer::Block;

/// The releases' keys, and those that the pass reads.
const RENAMED: [(&str, &str); 3] = [
    ("num_attention_groups", "num_key_value_heads"),
    ("moe_top_k", "num_experts_per_tok"),
    ("moe_router_scaling_factor", "routed_scaling_factor"),
];
const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";
/// More MTP layers than any model has.
const MOST_MTP_LAYERS: usize = 64;

/// The config in the usual keys. Its `layer_types` has an item for each MTP layer too.
pub fn by_kind(config: &Config) -> Result<Config> {
    let settings = config.reader();
    let layers = settings.required_size("num_hidden_layers")?;
    let list = |key| settings.read(key, "a list", Value::as_array).map(|list| list.cloned());
    let mut kinds = list("layer_types")?.unwrap_or_else(|| vec![FULL.into(); layers]);
    ensure!(kinds.len() >= layers, "config.json: layer_types lists fewer than the {layers} layers");
    if kinds.len() == layers {
        kinds.extend(list("mtp_layer_types")?.unwrap_or_default());
    }
    let mut changes =
        Object::from_iter([("rope_parameters".into(), rope_by_kind(&settings, &kinds)?.into())]);
    kinds.resize(layers + MOST_MTP_LAYERS, FULL.into());
    changes.insert("layer_types".into(), kinds.into());
    for key in ["rope_scaling", "rope_theta"] {
        changes.insert(key.into(), Value::Null);
    }
    for (theirs, ours) in RENAMED {
        changes.extend(settings.get(theirs).map(|value| (ours.into(), value.clone())));
    }
    Ok(changes.into_iter().fold(config.clone(), |config, (key, value)| config.set(&key, value)))
}

fn rope_by_kind(settings: &Settings, kinds: &[Value]) -> Result<Object> {
    let mut stated = settings.get("rope_parameters").and_then(Value::as_object).cloned().unwrap_or_default();
    if stated.contains_key(FULL) || stated.contains_key(SLIDING) {
        stated.retain(|key, _| key == FULL || key == SLIDING);
        return Ok(stated);
    }
    if stated.get("rope_type").is_some_and(|kind| kind != "default") {
        settings.allow("yarn_only_types", &[json!([FULL])])?;
    }
    let mut all = Object::new();
    for kind in [FULL, SLIDING] {
        let mut rope = if kind == FULL { stated.clone() } else { Object::new() };
        for (list, key) in [
            ("rope_parameters.rope_theta", "rope_theta"),
            ("partial_rotary_factors", "partial_rotary_factor"),
        ] {
            let value = match settings.get(list) {
                Some(Value::Array(items)) => {
                    let mut own = items.iter().zip(kinds).filter(|(_, other)| *other == kind).map(|it| it.0);
                    let first = own.next();
                    // transformers would take the first, and engines each layer's own.
                    if own.any(|other| other.as_f64() != first.and_then(Value::as_f64)) {
                        return settings.refuse(list);
                    }
                    first
                }
                other => other,
            };
            rope.insert(key.into(), value.cloned().unwrap_or_default());
        }
        all.insert(kind.into(), rope.into());
    }
    Ok(all)
}

impl Reader<'_> {
    /// Gives the MLP or the experts of a layer their limits, which hold after the activation.
    pub(super) fn with_listed_limits(&self, mut block: Block, layer: usize) -> Result<Block> {
        let settings = &self.config.settings;
        if !self.config.conventions.layer_lists {
            return Ok(block);
        }
        // transformers passes over these, and engines do not.
        settings.allow("hidden_act", &[json!("silu")])?;
        settings.allow("moe_router_activation", &[json!("sigmoid")])?;
        ["norm_expert_weight", "zero_centered"]
            .iter()
            .try_for_each(|key| settings.allow(key, &[json!(true)]))?;
        let turning = settings.read("use_rope_layers", "a list", Value::as_array)?;
        if turning.is_some_and(|layers| layers.iter().any(|turns| *turns != true && *turns != 1)) {
            return settings.refuse("use_rope_layers");
        }
        block.limit_after_activation(settings, ["swiglu_limits", "swiglu_limits_shared"], layer)?;
        Ok(block)
    }
}
