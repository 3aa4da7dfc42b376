//! The `args` that a Megatron checkpoint saves: made from a mapping's flags, and compared with them.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

use super::table::{Known, NEGATIONS, RENAMED, field, is_zoos_own, same};
use crate::config::Object;
use crate::mapping::{Flags, Parallelism};

/// The flags whose saved values are compared with the config.
const COMPARED: [&str; 11] = [
    "--num-layers",
    "--hidden-size",
    "--num-attention-heads",
    "--num-query-groups",
    "--kv-channels",
    "--norm-epsilon",
    "--rotary-base",
    "--rotary-percent",
    "--num-experts",
    "--moe-router-topk",
    "--untie-embeddings-and-output-weights",
];

/// A flag's fields: its own, and those of its spellings in other versions of Megatron.
fn fields(flag: &str) -> impl Iterator<Item = String> {
    let others = RENAMED.iter().filter(move |names| names.1 == flag);
    others.map(|names| names.0).chain([flag]).map(field)
}

/// The `args` to save with a checkpoint, which hold nothing that Megatron does not know.
pub fn to_save(mut flags: Flags, parallelism: &Parallelism) -> Object {
    flags.retain(|flag, _| !is_zoos_own(flag));
    from_flags(&flags, parallelism)
}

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
        "add_bias_linear": true,
        "group_query_attention": false,
        "untie_embeddings_and_output_weights": false,
        "num_query_groups": flags.get("--num-attention-heads"),
        "kv_channels": null,
        "vocab_size": null,
        "num_experts": null,
        "q_lora_rank": null,
    }) else {
        return Object::new();
    };
    for (flag, value) in flags {
        let value = match value.as_str().filter(|_| flag == "--window-size") {
            Some(sides) => sides.split(',').map(|side| side.trim().parse::<i64>().ok()).collect(),
            None => value.clone(),
        };
        match NEGATIONS.iter().find(|negation| negation.0 == flag) {
            Some((_, field)) => drop(args.insert((*field).to_owned(), false.into())),
            None => args.extend(fields(flag).map(|field| (field, value.clone()))),
        }
    }
    args
}

/// A setting in which a run and a config differ.
#[derive(Clone, Debug, Serialize)]
pub struct Disagreement {
    /// Its name in Megatron's `args`.
    pub setting: String,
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

fn value_of<'a>(args: &'a Object, flag: &str) -> Option<&'a Value> {
    let is = |field, on| args.get(field) == Some(&Value::Bool(on));
    let flag = match flag {
        // Latent attention has other sizes in their place.
        "--num-query-groups" | "--kv-channels" | "--rotary-percent" if is("multi_latent_attention", true) => {
            return None;
        }
        "--num-query-groups" if is("group_query_attention", false) => "--num-attention-heads",
        _ => flag,
    };
    fields(flag).find_map(|field| args.get(&field).filter(|value| !value.is_null()))
}

/// Where saved `args` differ from those that the config gives. A field that either lacks is no difference.
pub fn disagreements(saved: &Object, expected: &Object) -> Vec<Disagreement> {
    let compare = |flag: &&str| {
        let (checkpoint, config) = (value_of(saved, flag)?.clone(), value_of(expected, flag)?.clone());
        let (setting, meaning) = (field(flag), Known::find(flag)?.meaning);
        (!same(&checkpoint, &config)).then_some(Disagreement { setting, meaning, checkpoint, config })
    };
    COMPARED.iter().filter_map(compare).collect()
}
