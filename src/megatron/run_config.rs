//! The model of Megatron-Bridge's `run_config.yaml`, restated as Megatron's `args`.
//!
//! Most of its fields have the same names. Bridge keeps a few as Megatron's config class has them, and
//! those are translated here.

use serde_json::{Value, json};

use super::table::MAX_LAYERS;
use crate::config::Object;

/// Fields that only some of Bridge's models have, and the mapping's flags for the same.
const OWN_FIELDS: [(&str, &str); 20] = [
    ("attention_k_eq_v", "zoo_keys_as_values"),
    ("attention_value_scale", "zoo_attention_value_scale"),
    ("final_logit_softcapping", "zoo_final_logit_softcapping"),
    ("full_attention_rope_base", "rotary_base"),
    ("full_attention_rope_partial_factor", "zoo_global_rotary_percent"),
    ("full_attn_num_query_groups", "num_query_groups"),
    ("global_head_dim", "zoo_global_kv_channels"),
    ("global_kv_channels", "zoo_global_kv_channels"),
    ("global_rotary_percent", "zoo_global_rotary_percent"),
    ("num_global_key_value_heads", "zoo_global_query_groups"),
    ("num_global_query_groups", "zoo_global_query_groups"),
    ("num_kv_shared_layers", "zoo_kv_shared_layers"),
    ("output_multiplier", "zoo_output_multiplier"),
    ("per_layer_embed_dim", "zoo_layer_input_size"),
    ("per_layer_embed_vocab_size", "zoo_layer_input_vocab_size"),
    ("post_norm_epsilon", "zoo_post_norm_epsilon"),
    ("scale_embeddings_by_hidden_size", "zoo_scale_embedding"),
    ("sliding_window_rope_base", "zoo_rope_local_base_freq"),
    ("swa_num_query_groups", "zoo_local_query_groups"),
    ("use_double_wide_mlp", "zoo_double_wide_mlp"),
];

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
    translate_hybrid_provider(&mut args);
    keep_foreign_code(&mut args);
    translate_activation(&mut args);
    translate_local_layers(&mut args);
    translate_own_fields(&mut args);
    super::layer_lists::translate(&mut args);
    args
}

/// Some providers count layers as a `GPTModel` does and build a `HybridModel`, which only their spec shows.
fn translate_hybrid_provider(args: &mut Object) -> Option<()> {
    let spec = args.get("transformer_layer_spec")?.get("_target_")?.as_str()?;
    if !spec.ends_with("hybrid_stack_spec") || args.get("hybrid_layer_pattern").is_some_and(Value::is_string)
    {
        return None;
    }
    let count = |field: &str| args.get(field)?.as_u64().map(|count| count as usize);
    let layers = count("num_layers").filter(|layers| *layers <= MAX_LAYERS)?;
    let is_linear: Vec<bool> = match args.get("linear_attention_freq")? {
        Value::Array(each) if each.len() == layers => each.iter().map(|linear| *linear != 0).collect(),
        _ => {
            let period = count("linear_attention_freq")?;
            (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
        }
    };
    let mlp = if count("num_moe_experts").unwrap_or(0) > 0 { 'E' } else { '-' };
    let decoder: String =
        is_linear.iter().flat_map(|linear| [if *linear { 'G' } else { '*' }, mlp]).collect();
    let mtp = format!("/*{mlp}").repeat(count("mtp_num_layers").unwrap_or(0).min(MAX_LAYERS));
    args.insert("num_layers".into(), decoder.len().into());
    args.insert("hybrid_layer_pattern".into(), format!("{decoder}{mtp}").into());
    Some(())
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
    if let Some(layers) = args.shift_remove("hybrid_attention_pattern") {
        args.insert("window_attn_skip_freq".into(), layers);
        let value_size = args.shift_remove("v_head_dim");
        args.extend(value_size.map(|size| ("zoo_value_head_size".into(), size)));
        return translate_window_and_bases(args);
    }
    let Some(pattern) = args.shift_remove("interleaved_attn_pattern") else { return };
    let layers = args.get("num_layers").and_then(Value::as_u64).unwrap_or(0).min(MAX_LAYERS as u64);
    let local_layers = match (pattern[0].as_u64(), pattern[1].as_u64()) {
        (Some(local), Some(1)) => Some(local.saturating_add(1).into()),
        (Some(local), Some(global)) => {
            let period = local.saturating_add(global).max(1);
            Some((0..layers).map(|layer| u8::from(layer % period < local)).collect())
        }
        _ => pattern
            .as_array()
            .map(|kinds| kinds.iter().map(|kind| u8::from(kind == "sliding_attention")).collect()),
    };
    args.extend(local_layers.map(|layers: Value| ("window_attn_skip_freq".into(), layers)));
    translate_window_and_bases(args);
    if let Some(factor) = args.shift_remove("rope_scaling_factor") {
        args.insert("zoo_rope_global_factor".into(), factor);
    }
}

fn translate_window_and_bases(args: &mut Object) {
    if let Some(tokens) = args.get("window_size").and_then(Value::as_i64) {
        args.insert("window_size".into(), json!([tokens.saturating_sub(1), 0]));
    }
    if let Some(bases @ Value::Array(_)) = args.get("rotary_base").cloned() {
        args.insert("zoo_rope_local_base_freq".into(), bases[0].clone());
        args.insert("rotary_base".into(), bases[1].clone());
    }
}

fn translate_own_fields(args: &mut Object) {
    for (field, ours) in OWN_FIELDS {
        if let Some(value) = args.shift_remove(field) {
            args.insert(ours.into(), value);
        }
    }
    // The attention that has this field gives every other layer the window.
    if let Some(size) = args.shift_remove("query_pre_attn_scalar") {
        args.insert("zoo_query_pre_attn_scalar".into(), size);
        args.insert("window_attn_skip_freq".into(), 2.into());
    }
    // Bridge takes a cap of 0 for none.
    if let Some(cap) = args.get_mut("zoo_final_logit_softcapping").filter(|cap| cap.as_f64() == Some(0.0)) {
        *cap = Value::Null;
    }
    // Attention with global heads of their own has these norms, whatever the field says.
    if args.contains_key("zoo_global_kv_channels") {
        args.insert("qk_layernorm".into(), true.into());
    }
    if let Some(Value::Array(layers)) = args.get_mut("window_attn_skip_freq") {
        for layer in layers.iter_mut().filter(|layer| !layer.is_number()) {
            *layer = u8::from(*layer == true || *layer == "sliding_attention").into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_providers_hybrid_spec_gives_the_pattern() {
        let pattern = |spec: &str, more: Value| {
            let model = json!({"num_layers": 3, "transformer_layer_spec": {"_target_": spec}});
            let fields = [model, more].into_iter().flat_map(|part| part.as_object().unwrap().clone());
            as_args(fields.collect()).get("hybrid_layer_pattern").cloned()
        };
        let listed = json!({"linear_attention_freq": [1, 0, 1]});
        let periodic = json!({"linear_attention_freq": 3, "num_moe_experts": 4, "mtp_num_layers": 1});
        assert_eq!(pattern("megatron.hybrid_stack_spec", listed.clone()), Some(json!("G-*-G-")));
        assert_eq!(pattern("megatron.hybrid_stack_spec", periodic), Some(json!("GEGE*E/*E")));
        assert_eq!(pattern("megatron.default_layer_spec", listed), None);
    }
}
