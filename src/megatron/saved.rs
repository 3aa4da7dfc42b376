//! The `args` that zoo saves with a Megatron checkpoint, made from a mapping's flags.

use serde_json::{Value, json};

use super::table::{Known, field, is_zoos_own};
use crate::config::Object;
use crate::mapping::{Flags, Parallelism};

/// Newer spellings under which Megatron saves a flag's value, and that flag. Both are written.
const RENAMED: [(&str, &str); 2] =
    [("--layernorm-epsilon", "--norm-epsilon"), ("--layernorm-zero-centered-gamma", "--apply-layernorm-1p")];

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
        match Known::find(flag).map(|known| &known.entry.opposite).filter(|field| !field.is_empty()) {
            Some(field) => drop(args.insert(field.clone(), false.into())),
            None => args.extend(fields(flag).map(|field| (field, value.clone()))),
        }
    }
    args
}
