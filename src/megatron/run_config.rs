//! The model of Megatron-Bridge's `run_config.yaml`, restated as Megatron's `args`.
//!
//! Most of its fields have the same names. Bridge keeps a few as Megatron's config class has them, and
//! those are translated here.

use serde_json::{Value, json};

use crate::config::Object;

/// `model` is the file's section of that name. From Bridge 0.8 on, most fields are in its `transformer`.
pub fn as_args(mut model: Object) -> Object {
    let mut args = match model.shift_remove("transformer") {
        Some(Value::Object(transformer)) => transformer,
        _ => Object::new(),
    };
    model.retain(|field, value| !(value.is_null() && args.contains_key(field)));
    args.extend(model);

    if let Some(tied) = args.shift_remove("share_embeddings_and_output_weights") {
        args.insert("untie_embeddings_and_output_weights".into(), (tied == false).into());
    }
    if let Some(scaled) = args.shift_remove("rope_scaling") {
        args.insert("use_rope_scaling".into(), scaled);
    }
    keep_foreign_code(&mut args);
    translate_activation(&mut args);
    translate_local_layers(&mut args);
    args
}

/// These fields name classes and functions. Megatron's own build the model that the other fields describe.
fn keep_foreign_code(args: &mut Object) {
    for field in [
        "_target_",
        "_builder_",
        "transformer_layer_spec",
        "mtp_layer_spec",
        "mtp_layer_spec_transform",
        "hybrid_stack_spec",
    ] {
        let Some(code) = args.shift_remove(field) else { continue };
        let path = code.get("_target_").unwrap_or(&code);
        if !path.as_str().is_some_and(|path| path.starts_with("megatron.") || !path.contains('.')) {
            args.insert(field.trim_matches('_').into(), path.clone());
        }
    }
}

fn translate_activation(args: &mut Object) {
    let is_gated = args.shift_remove("gated_linear_unit").is_none_or(|gated| gated == true);
    let Some(function) = args.shift_remove("activation_func") else {
        if !is_gated {
            args.insert("swiglu".into(), false.into());
        }
        return;
    };
    // A name such as `silu`, or `{_target_: torch.nn.functional.silu}`.
    let path = function.get("_target_").unwrap_or(&function).as_str().unwrap_or_default();
    let name = path.rsplit('.').next().unwrap_or_default();
    args.insert("swiglu".into(), (is_gated && matches!(name, "silu" | "swish")).into());
    args.insert("quick_geglu".into(), (is_gated && name == "quick_gelu").into());
    args.insert("squared_relu".into(), (name == "squared_relu").into());
}

/// A model with local and global layers has a pattern of them, a plain window size and two RoPE bases.
fn translate_local_layers(args: &mut Object) {
    let Some(pattern) = args.shift_remove("interleaved_attn_pattern") else { return };
    if let (Some(local), Some(1)) = (pattern[0].as_u64(), pattern[1].as_u64()) {
        args.insert("window_attn_skip_freq".into(), local.saturating_add(1).into());
    }
    if let Some(tokens) = args.get("window_size").and_then(Value::as_i64) {
        args.insert("window_size".into(), json!([tokens.saturating_sub(1), 0]));
    }
    if let Some(bases @ Value::Array(_)) = args.get("rotary_base").cloned() {
        args.insert("zoo_rope_local_base_freq".into(), bases[0].clone());
        args.insert("rotary_base".into(), bases[1].clone());
    }
    if let Some(factor) = args.shift_remove("rope_scaling_factor") {
        args.insert("zoo_rope_global_factor".into(), factor);
    }
}
