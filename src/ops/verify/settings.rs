//! Compares the settings of two models.
//!
//! Configs spell one model in many ways, so what counts is what the forward pass makes of each.
//! Only where it cannot read one are the keys themselves compared.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::report::Setting;
use crate::config::{Config, Object};

/// Parts of keys that say how a model was saved, trained or tokenized, and not what it computes.
const BYSTANDERS: &str = "dropout _pdrop initializer architectures auto_map dtype use_cache _version _name_or_path \
    quantization_config pretraining_tp _loss output_ tokenizer_class _implementation bos_token eos_token pad_token \
    model_type num_nextn_predict_layers mtp_num_hidden_layers max_position_embeddings";
/// Starts of keys that matter although a pass over text may not show it.
const UNSEEN_ON_TEXT: [&str; 6] =
    ["tie_word_embeddings", "vision_", "image_token", "video_token", "mm_", "rope_parameters.mrope"];
/// Keys that `Config` has gathered elsewhere.
const GATHERED: [&str; 4] = ["text_config", "rope_scaling", "rope_theta", "partial_rotary_factor"];

/// The differences that affect the result, and the other keys that differ.
/// `computed` are the settings of the two forward passes.
pub fn compare(
    configs: [&Config; 2],
    computed: Option<[BTreeMap<String, String>; 2]>,
) -> (Vec<Setting>, Vec<String>) {
    let [a, b] = configs.map(|config| {
        let mut flat = BTreeMap::new();
        flatten("", config.settings(), &mut flat);
        flat
    });
    let (mut differences, mut harmless) = (Vec::new(), Vec::new());
    if let Some([ours, theirs]) = &computed {
        let value = |text: Option<&String>| {
            text.map_or(Value::Null, |text| text.parse().unwrap_or_else(|_| text.as_str().into()))
        };
        for name in keys(ours, theirs).filter(|name| ours.get(*name) != theirs.get(*name)) {
            let (a, b) = (value(ours.get(name)), value(theirs.get(name)));
            differences.push(Setting { name: name.clone(), a, b, between: None });
        }
    }
    for name in keys(&a, &b) {
        let [ours, theirs] = [&a, &b].map(|side| side.get(name).copied().unwrap_or(&Value::Null));
        let last = name.rsplit('.').next().unwrap_or(name);
        // A key on one side only may be a default that the other does not spell out.
        let stated =
            !(ours.is_null() || theirs.is_null()) || (computed.is_none() && name.starts_with("rope_"));
        if !stated || same(ours, theirs) || differences.iter().any(|known| known.name == last) {
            continue;
        }
        let bystander = BYSTANDERS.split_whitespace().any(|part| name.contains(part));
        if !bystander && (computed.is_none() || UNSEEN_ON_TEXT.iter().any(|start| name.starts_with(start))) {
            differences.push(Setting {
                name: name.clone(),
                a: ours.clone(),
                b: theirs.clone(),
                between: None,
            });
        } else if !name.contains("dtype") && !name.ends_with("_version") && !name.ends_with("_name_or_path") {
            harmless.push(format!("{name} ({ours}, {theirs})"));
        }
    }
    (differences, harmless)
}

fn keys<'a, V>(a: &'a BTreeMap<String, V>, b: &'a BTreeMap<String, V>) -> impl Iterator<Item = &'a String> {
    a.keys().chain(b.keys()).collect::<BTreeSet<_>>().into_iter()
}

fn flatten<'a>(prefix: &str, object: &'a Object, flat: &mut BTreeMap<String, &'a Value>) {
    for (key, value) in
        object.iter().filter(|(key, _)| !(prefix.is_empty() && GATHERED.contains(&key.as_str())))
    {
        match value {
            Value::Object(inner) => flatten(&format!("{prefix}{key}."), inner, flat),
            _ => drop(flat.insert(format!("{prefix}{key}"), value)),
        }
    }
}

/// Equality, with `10000` the same as `10000.0`.
fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        _ => a == b,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn differing(a: &str, b: &str) -> Vec<String> {
        let [a, b] = [a, b].map(|text| Config::parse(text.as_bytes()).unwrap());
        compare([&a, &b], None).0.into_iter().map(|setting| setting.name).collect()
    }

    #[test]
    fn without_a_pass_only_spelling_and_bookkeeping_may_differ() {
        let old = r#"{"rope_theta": 10000, "torch_dtype": "float16", "use_cache": true, "new_knob": 1}"#;
        let new =
            r#"{"rope_parameters": {"rope_theta": 1e4}, "use_cache": false, "new_knob": 1.0, "head_dim": 8}"#;
        assert!(differing(old, new).is_empty());
        let changed = r#"{"rope_theta": 10000, "rope_scaling": {"factor": 2}, "new_knob": 2}"#;
        assert_eq!(differing(old, changed), ["new_knob", "rope_parameters.factor"]);
    }
}
