//! The model of Megatron-Bridge's `run_config.yaml`, restated as Megatron's `args`.
//!
//! Most of its fields have the same names. Bridge keeps a few as Megatron's config class has them, and
//! those are translated here.

use serde_json::{Value, json};

use super::table::MAX_LAYERS;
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
    translate_hybrid_provider(&mut args);
    keep_foreign_code(&mut args);
    translate_activation(&mut args);
    translate_local_layers(&mut args);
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
