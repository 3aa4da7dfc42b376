//! The model of Megatron-Bridge's `run_config.yaml`, from which Bridge builds the modules that it then fills.
//!
//! Its *fields* are the mapping's flags under the names of Megatron's config classes, and then the mapping's
//! `run_config.…` values. Its *classes* are the mapping's `bridge.…` values. A model with a builder keeps most
//! fields in its `transformer`. One without, a *provider*, has them all side by side.

use serde_json::{Value, json};

use super::saved;
use super::table::{HYBRID_PATTERN, KNOWN, Known};
use crate::config::{Config, Object, THINKER, multimodal_level};
use crate::error::{AddContext, Result, ensure};
use crate::mapping::{Family, Flags, Setting};
use crate::option::{TEXT_ONLY, TRAINER};
use crate::tensor::DType;

/// Fields of `args`, and what Bridge calls them.
const RENAMED: [(&str, &str); 6] = [
    ("num_experts", "num_moe_experts"),
    ("max_position_embeddings", "seq_length"),
    ("use_rope_scaling", "rope_scaling"),
    ("rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"),
    ("decoder_first_pipeline_num_layers", "num_layers_in_first_pipeline_stage"),
    ("decoder_last_pipeline_num_layers", "num_layers_in_last_pipeline_stage"),
];
/// Fields of `args` that Bridge has no use for, or has under another name already.
const ONLY_IN_ARGS: [&str; 6] = [
    "add_position_embedding",
    "apply_layernorm_1p",
    "enable_experimental",
    "group_query_attention",
    "norm_epsilon",
    "spec",
];
/// Keys of config.json, and their fields. `from_auto_config` writes a config from these again.
const FROM_CONFIG: [(&str, &str); 4] = [
    ("attention_dropout", "attention_dropout"),
    ("initializer_range", "init_method_std"),
    ("aux_loss_alpha", "moe_aux_loss_coeff"),
    ("router_aux_loss_coef", "moe_aux_loss_coeff"),
];
/// Fields that `from_auto_config` gives to transformers, which takes no integer for them.
const FLOATS: [&str; 5] = [
    "attention_value_scale",
    "final_logit_softcapping",
    "moe_router_topk_scaling_factor",
    "output_multiplier",
    "post_norm_epsilon",
];
/// The `bridge.…` values that name a function, and their fields.
const FUNCTIONS: [(&str, &str); 3] = [
    ("layer_spec", "transformer_layer_spec"),
    ("stack_spec", "hybrid_stack_spec"),
    ("mtp_spec_transform", "mtp_layer_spec_transform"),
];
/// Of the words in the name of a field within others.
const DEEPEST_FIELD: usize = 8;
/// The tokens that a multimodal model is told of. They have the same names in config.json.
const TOKENS: [&str; 6] = [
    "bos_token_id",
    "eos_token_id",
    "image_token_id",
    "video_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
];
/// With `TOKENS`, the fields that stay outside `transformer`.
const OF_THE_MODEL: &[&str] = &[
    "hf_model_text_only",
    "hf_text_config",
    "hybrid_layer_pattern",
    "hybrid_stack_spec",
    "language_max_sequence_length",
    "make_vocab_size_divisible_by",
    "position_embedding_type",
    "projector_bias",
    "projector_hidden_activation",
    "projector_hidden_size",
    "rope_scaling",
    "rope_scaling_factor",
    "rotary_base",
    "rotary_percent",
    "seq_len_interpolation_factor",
    "seq_length",
    "share_embeddings_and_output_weights",
    "should_pad_vocab",
    "transformer_layer_spec",
    "understand_projector_stride",
    "vision",
    "vision_config",
    "vision_output_size",
    "vocab_size",
];

/// The file's `model` section, for weights of this `dtype`.
pub fn model(
    family: &Family,
    config: &Config,
    setting: &Setting,
    flags: &Flags,
    dtype: DType,
) -> Result<Object> {
    let class = |name: &str| -> Result<Option<Value>> {
        let path = family.constant(&format!("bridge.{name}"), config, setting)?;
        Ok(Some(path).filter(Value::is_string))
    };
    let required = |name: &str| {
        class(name)?.with_context(|| format!("the mapping of {} has no `let bridge.{name}`", family.name()))
    };
    let nests_parts = family.constant("bridge.parts_in_transformer", config, setting)? == true;
    let mut fields = from_flags(flags, setting);
    add_precision(&mut fields, dtype);
    fields.insert("attention_dropout".into(), 0.0.into());
    for (key, field) in FROM_CONFIG {
        fields.extend(config.get(key).filter(|value| value.is_number()).map(|it| (field.into(), it.clone())));
    }
    for (name, field) in FUNCTIONS {
        fields.extend(class(name)?.map(|function| (field.into(), named(function))));
    }
    if let Some(function) = class("block_spec")? {
        let spec = json!({"_target_": function, "_partial_": true, "use_transformer_engine": true});
        fields.insert("transformer_layer_spec".into(), spec);
    }
    if setting.vision {
        fields.extend(TOKENS.iter().filter_map(|key| Some((key.to_string(), config.get(key)?.clone()))));
        let json = config.json();
        let part = |key: &str| json.get(key).and_then(Value::as_object);
        for (name, field, part) in [
            ("vision_class", "vision_config", part("vision_config")),
            ("text_class", if nests_parts { "text_config" } else { "hf_text_config" }, part("text_config")),
            ("audio_class", "audio_config", part("audio_config")),
            ("thinker_class", THINKER, Some(multimodal_level(json))),
            ("whole_class", "hf_config", Some(json)),
        ] {
            fields.extend(class(name)?.map(|class| (field.into(), instance(class, part))));
        }
        ensure!(
            ["vision_config", THINKER, "hf_config"].iter().any(|field| fields.contains_key(*field)),
            "the mapping of {} does not describe its vision tower for run_config.yaml", family.name();
            "give {TEXT_ONLY}, or {TRAINER} megatron, whose output Bridge takes as a pretrained_checkpoint"
        );
    }
    for (path, value) in family.run_config_fields(config, setting)? {
        ensure!(
            path.split('.').count() <= DEEPEST_FIELD,
            "the mapping's run_config.{path} is nested too deep"
        );
        set(&mut fields, &path, value);
    }
    fields.retain(|_, value| !value.is_null());
    for (_, value) in fields.iter_mut().filter(|(field, _)| FLOATS.contains(&field.as_str())) {
        *value = value.as_f64().map_or_else(|| value.clone(), Value::from);
    }
    if let Some(backend) = fields.get_mut("attention_backend") {
        *backend = attention_backend(backend)?;
    }

    let mut model = Object::from_iter([("_target_".into(), required("config_class")?)]);
    let Some(builder) = class("builder_class")? else {
        model.extend(fields);
        return Ok(model);
    };
    model.insert("_builder_".into(), builder);
    let mut transformer = Object::from_iter([("_target_".into(), required("transformer_class")?)]);
    let is_latent = flags.contains_key("--multi-latent-attention");
    let nests_tokens = family.constant("bridge.tokens_in_transformer", config, setting)? == true;
    for (field, value) in fields {
        let is_outside =
            OF_THE_MODEL.contains(&field.as_str()) || (TOKENS.contains(&field.as_str()) && !nests_tokens);
        // Latent attention makes its own RoPE.
        let is_outside = is_outside && !(is_latent && field.starts_with("rotary_"));
        let is_part = ["vision_config", "image_token_id", "projector_hidden_size"].contains(&&*field);
        let is_outside = is_outside && !(nests_parts && is_part);
        if is_outside { &mut model } else { &mut transformer }.insert(field, value);
    }
    model.insert("transformer".into(), transformer.into());
    Ok(model)
}

/// Sets a field, or one within another: `vision_config.vision_use_head`. There, null sets nothing.
fn set(fields: &mut Object, path: &str, value: Value) {
    let Some((outer, inner)) = path.split_once('.') else {
        fields.insert(path.into(), value);
        return;
    };
    if !value.is_null() {
        let mut within = fields.get(outer).and_then(Value::as_object).cloned().unwrap_or_default();
        set(&mut within, inner, value);
        fields.insert(outer.into(), within.into());
    }
}

/// How the file refers to a Python object without calling it.
fn named(path: Value) -> Value {
    json!({"_target_": path, "_call_": false})
}

/// The file has a member of this enum as a call with its number.
fn attention_backend(name: &Value) -> Result<Value> {
    let place = ["flash", "fused", "unfused", "local", "auto"].iter().position(|known| name == known);
    let place = place.with_context(|| format!("Megatron has no attention_backend {name}"))?;
    let class = "megatron.core.transformer.enums.AttnBackend";
    Ok(json!({"_target_": class, "_call_": true, "_name_": name, "_args_": [place + 1]}))
}

/// An object of config.json, such as `vision_config`, as an instance of transformers' class, if one is named.
fn instance(class: Value, part: Option<&Object>) -> Value {
    let mut part = part.cloned().unwrap_or_default();
    drop_private_keys(&mut part);
    // The class knows its type.
    part.shift_remove("model_type");
    if class != "" {
        part.insert("_target_".into(), class);
    }
    part.into()
}

/// Bridge gives a key with an underscore in front a meaning of its own, at any depth.
fn drop_private_keys(object: &mut Object) {
    object.retain(|key, _| !key.starts_with('_'));
    object.values_mut().filter_map(Value::as_object_mut).for_each(drop_private_keys);
}

fn from_flags(flags: &Flags, setting: &Setting) -> Object {
    let sizes = &setting.parallelism;
    let mut fields = saved::from_flags(flags, sizes);
    // `zoo_beta_fast` and others stand for fields that only some trainers have flags for.
    let without_flags =
        KNOWN.iter().flat_map(|known| known.entry.also.iter().map(|also| (also.as_str(), known.field)));
    let without_flags = without_flags.filter(|(ours, theirs)| ours.strip_prefix("zoo_") == Some(theirs));
    for (ours, theirs) in RENAMED.into_iter().chain(without_flags) {
        if let Some(value) = fields.shift_remove(ours) {
            fields.insert(theirs.into(), value);
        }
    }
    if let Some(size) = fields.get("zoo_query_pre_attn_scalar").and_then(Value::as_f64) {
        fields.insert("softmax_scale".into(), size.powf(-0.5).into());
    }
    fields.retain(|field, _| !field.starts_with("zoo_") && !ONLY_IN_ARGS.contains(&field.as_str()));

    let mut take_switch = |field: &str| fields.shift_remove(field).is_some_and(|on| on == true);
    let tied = !take_switch("untie_embeddings_and_output_weights");
    let is_ungated = take_switch("squared_relu");
    let activation = match (take_switch("swiglu"), take_switch("quick_geglu")) {
        _ if is_ungated => named("megatron.core.activations.squared_relu".into()),
        (true, _) => named("torch.nn.functional.silu".into()),
        (_, true) => named("megatron.core.fusions.fused_bias_geglu.quick_gelu".into()),
        // The family's class has its own.
        _ => Value::Null,
    };
    fields.insert("share_embeddings_and_output_weights".into(), tied.into());
    fields.insert("gated_linear_unit".into(), (!is_ungated).into());
    fields.insert("activation_func".into(), activation);
    let vocabulary = flags.get("--vocab-size").and_then(Value::as_u64).unwrap_or(0);
    fields.insert("should_pad_vocab".into(), (!vocabulary.is_multiple_of(sizes.tp as u64)).into());
    if let Some(pattern) = flags.get(HYBRID_PATTERN).and_then(Value::as_str) {
        fields.insert("is_hybrid_model".into(), true.into());
        fields.insert("mtp_hybrid_override_pattern".into(), pattern.split('/').nth(1).into());
    }
    if flags.get("--position-embedding-type").is_some_and(|kind| kind == "yarn") {
        name_yarn(&mut fields);
    }
    fields
}

/// Outside latent attention, YaRN's fields all start with `yarn_`, and have no defaults.
fn name_yarn(fields: &mut Object) {
    for field in ["rotary_scaling_factor", "mscale", "mscale_all_dim"] {
        let usual = || Known::find(field).map(|known| known.entry.default.clone());
        let value = fields.shift_remove(field).or_else(usual);
        fields.insert(format!("yarn_{field}"), value.into());
    }
    fields.entry("yarn_correction_range_round_to_int").or_insert(true.into());
}

fn add_precision(fields: &mut Object, dtype: DType) {
    fields.insert("bf16".into(), (dtype == DType::BF16).into());
    fields.insert("fp16".into(), (dtype == DType::F16).into());
    for field in ["params_dtype", "pipeline_dtype", "autocast_dtype"] {
        fields.insert(field.into(), named(format!("torch.{}", dtype.torch_name()).into()));
    }
}
