//! The `args` that a Megatron checkpoint saves: made from a mapping's flags, and compared with them.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

use crate::config::Object;
use crate::mapping::{Flags, Parallelism};

/// Values that one version of Megatron saves under one name, and another under the other.
const RENAMED: [(&str, &str); 2] =
    [("norm_epsilon", "layernorm_epsilon"), ("apply_layernorm_1p", "layernorm_zero_centered_gamma")];

/// The settings that are compared with the config, and what they are.
const COMPARED: [(&str, &str); 11] = [
    ("num_layers", "layers"),
    ("hidden_size", "hidden size"),
    ("num_attention_heads", "attention heads"),
    ("num_query_groups", "KV heads"),
    ("kv_channels", "head size"),
    ("norm_epsilon", "norm epsilon"),
    ("rotary_base", "RoPE base"),
    ("rotary_percent", "rotated share of a head"),
    ("num_experts", "experts"),
    ("moe_router_topk", "experts for each token"),
    ("untie_embeddings_and_output_weights", "untied output layer"),
];

/// The fields of Megatron's `args` that these flags set, and those that its readers insist on.
pub fn from_flags(flags: &Flags, parallelism: &Parallelism) -> Object {
    let Value::Object(mut args) = json!({
        "tensor_model_parallel_size": parallelism.tp,
        "pipeline_model_parallel_size": parallelism.pp,
        "expert_model_parallel_size": parallelism.ep,
        "expert_tensor_parallel_size": parallelism.etp,
        "decoder_first_pipeline_num_layers": parallelism.first_stage_layers,
        "decoder_last_pipeline_num_layers": parallelism.last_stage_layers,
        "make_vocab_size_divisible_by": parallelism.vocab_multiple,
        "add_position_embedding": true,
        "add_bias_linear": !flags.contains_key("--disable-bias-linear"),
        "untie_embeddings_and_output_weights": false,
        "num_query_groups": flags.get("--num-attention-heads"),
        "kv_channels": null,
        "vocab_size": null,
        "num_experts": null,
        "q_lora_rank": null,
    }) else {
        return Object::new();
    };
    for (flag, value) in flags.iter().filter(|(flag, _)| *flag != "--disable-bias-linear") {
        let field = flag.trim_start_matches('-').replace('-', "_");
        args.extend(
            RENAMED.iter().filter(|names| names.0 == field).map(|names| (names.1.into(), value.clone())),
        );
        args.insert(field, value.clone());
    }
    args
}

/// A setting in which a run and a config differ.
#[derive(Clone, Debug, Serialize)]
pub struct Disagreement {
    /// Its name in Megatron's `args`.
    pub setting: &'static str,
    pub meaning: &'static str,
    pub checkpoint: Value,
    pub config: Value,
}

impl fmt::Display for Disagreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { setting, meaning, checkpoint, config } = self;
        write!(f, "{meaning} ({setting}) is {checkpoint} in the checkpoint and {config} by config.json")
    }
}

fn value_of<'a>(args: &'a Object, field: &str) -> Option<&'a Value> {
    let is_set = |switch| args.get(switch) == Some(&Value::Bool(true));
    let field = match field {
        // Latent attention has other sizes in their place.
        "num_query_groups" | "kv_channels" | "rotary_percent" if is_set("multi_latent_attention") => {
            return None;
        }
        "num_query_groups" if args.get("group_query_attention") == Some(&Value::Bool(false)) => {
            "num_attention_heads"
        }
        _ => field,
    };
    let other = RENAMED.iter().find(|names| names.0 == field).map(|names| names.1);
    other.into_iter().chain([field]).find_map(|name| args.get(name).filter(|value| !value.is_null()))
}

/// Where saved `args` differ from those that the config gives. A field that either lacks is no difference.
pub fn disagreements(saved: &Object, expected: &Object) -> Vec<Disagreement> {
    let compare = |&(setting, meaning): &(&'static str, &'static str)| {
        let (checkpoint, config) = (value_of(saved, setting)?, value_of(expected, setting)?);
        let same = match checkpoint.as_f64().zip(config.as_f64()) {
            // Some configs hold an epsilon that has been through f32.
            Some((a, b)) => a as f32 == b as f32,
            None => checkpoint == config,
        };
        (!same).then(|| Disagreement {
            setting,
            meaning,
            checkpoint: checkpoint.clone(),
            config: config.clone(),
        })
    };
    COMPARED.iter().filter_map(compare).collect()
}
