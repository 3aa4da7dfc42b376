//! Compares the settings of two models.
//!
//! Configs spell one model in many ways, so what counts is what the forward pass makes of each.
//! Only where it cannot read one are the keys themselves compared.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use serde_json::Value;

use super::SIDES;
use crate::config::{Config, Object, as_flag};
use crate::forward;
use crate::glob::any_matches;
use crate::model::Summary;
use crate::open::Model;
use crate::settings;

/// Keys that get no note: how a model was saved, and the stop tokens, which have their own check.
const UNREMARKED: &str = "*dtype* *_version* *_name_or_path* *eos_token*";
/// Keys that say how a model was trained or tokenized, and not what it computes.
const UNUSED_KEYS: &str = "*dropout* *_pdrop* *initializer* *architectures* *auto_map* *use_cache* *_loss* \
    *quantization_config* *pretraining_tp* *output_attentions* *output_hidden_states* *output_router_logits* \
    *output_scores* *output_past* *tokenizer_class* *_implementation* *bos_token* *pad_token* *model_type* \
    *num_nextn_predict_layers* *mtp_num_hidden_layers*";
/// Keys that matter although a pass over text may not show it.
const UNSEEN_ON_TEXT: &str = "tie_word_embeddings* vision_* image_token* video_token* mm_* rope_parameters.mrope* \
    audio_* projector_* spatial_merge_size* downsample_ratio* position_id_per_seconds* seconds_per_chunk*";
/// Keys that `Config` has gathered elsewhere.
const GATHERED: [&str; 5] =
    ["text_config", "thinker_config", "rope_scaling", "rope_theta", "partial_rotary_factor"];

/// How many of the two models the forward pass can compute.
#[derive(Clone, Copy, PartialEq)]
enum Computable {
    Both,
    /// Though both have the tensors that their configs call for, so a setting is the reason.
    OnlyOne,
    Unknown,
}

/// The keys in which two configs differ.
#[derive(Default)]
pub struct Keys {
    pub differences: Vec<Setting>,
    /// With both values.
    pub harmless: Vec<String>,
    /// Those that only one config states, where nothing tells whether that is their default.
    pub doubtful: Vec<String>,
}

/// A setting that has two values.
#[derive(Debug, Serialize)]
pub struct Setting {
    pub name: String,
    pub a: Value,
    pub b: Value,
    /// Where the two values stand, if not in the configs of A and B.
    pub between: Option<[String; 2]>,
}

impl Setting {
    pub fn of_configs(name: &str, a: Value, b: Value) -> Self {
        Self { name: name.into(), a, b, between: None }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, second] =
            self.between.as_ref().map_or(SIDES, |places| places.each_ref().map(String::as_str));
        write!(f, "{}: {} in {first}, {} in {second}", self.name, self.a, self.b)
    }
}

/// The differences start with the `known` ones. `are_sound` if each model has the tensors that its config calls for.
pub fn compare(models: [&Model; 2], known: Vec<Setting>, are_sound: bool) -> Keys {
    let (mut differences, configs) = (known, models.map(|model| &model.checkpoint.config));
    if configs[0].settings() == configs[1].settings() {
        return Keys { differences, ..Keys::default() };
    }
    let families = models.map(family_name);
    if families[0] != families[1] {
        differences.push(Setting::of_configs("model_type", families[0].into(), families[1].into()));
    }
    let computable = match models.map(computed) {
        [Some(ours), Some(theirs)] => {
            differences.extend(compare_computed(&ours, &theirs));
            Computable::Both
        }
        [Some(_), None] | [None, Some(_)] if are_sound && differences.is_empty() => Computable::OnlyOne,
        _ => Computable::Unknown,
    };
    let mut keys = compare_keys(configs, computable, &differences);
    keys.differences.splice(..0, differences);
    keys
}

fn family_name(model: &Model) -> &str {
    match &model.mapped {
        Ok(mapped) => mapped.family.name(),
        Err(_) => model.checkpoint.config.model_type().unwrap_or_default(),
    }
}

/// The settings as the forward pass resolves them, if it can compute the model.
fn computed(model: &Model) -> Option<Summary> {
    Some(forward::hf_network(model).ok()?.settings())
}

pub fn compare_computed(ours: &Summary, theirs: &Summary) -> Vec<Setting> {
    const LAYERS: &str = "num_hidden_layers";
    let is_as_deep = ours.get(LAYERS) == theirs.get(LAYERS);
    let differs = |name: &String| {
        let sides = [ours, theirs].map(|side| side.get(name));
        let [a, b] = match sides {
            [Some(a), Some(b)] if a == b || (a.value == b.value && !is_as_deep) => return None,
            [Some(a), Some(b)] if a.value == b.value => [a, b].map(|side| side.with_layers().into()),
            _ => sides.map(|side| {
                side.map_or(Value::Null, |it| it.value.parse().unwrap_or_else(|_| it.value.as_str().into()))
            }),
        };
        Some(Setting::of_configs(name, a, b))
    };
    all_keys(ours, theirs).into_iter().filter_map(differs).collect()
}

/// Leaves out the differences that are `known` already.
fn compare_keys(configs: [&Config; 2], computable: Computable, known: &[Setting]) -> Keys {
    let [a, b] = configs.map(|config| flattened("", config.settings()));
    let is_stretched =
        |config: &&Config| config.get("rope_parameters.rope_type").is_some_and(|kind| kind != "default");
    let stretched = configs.iter().any(is_stretched);
    let mut keys = Keys::default();
    for name in all_keys(&a, &b) {
        let [ours, theirs] = [&a, &b].map(|side| side.get(name).copied().unwrap_or(&Value::Null));
        let is_known = known.iter().any(|known| name.rsplit('.').next() == Some(&known.name));
        if same(ours, theirs) || is_known || any_matches(UNREMARKED, name) {
            continue;
        }
        // Context lengths count only where RoPE is stretched by them.
        let is_unused =
            any_matches(UNUSED_KEYS, name) || (name.ends_with("max_position_embeddings") && !stretched);
        let is_unseen = any_matches(UNSEEN_ON_TEXT, name);
        let may_matter = !is_unused && (computable != Computable::Both || is_unseen);
        // A key on one side only may be a default that the other does not spell out.
        let in_both = !ours.is_null() && !theirs.is_null();
        // An unknown key that is false gets no warning, but the other side's default may be true.
        let is_off = [ours, theirs].contains(&&Value::Bool(false));
        let is_unknown_switch = is_off && !is_unused && !settings::config::is_listed(name);
        let is_no_default = match computable {
            Computable::Both => false,
            Computable::OnlyOne => true,
            Computable::Unknown => name.starts_with("rope_"),
        };
        if may_matter && (in_both || is_no_default) {
            keys.differences.push(Setting::of_configs(name, ours.clone(), theirs.clone()));
        } else if may_matter || (!in_both && is_unknown_switch) {
            keys.doubtful.push(name.clone());
        } else if in_both {
            keys.harmless.push(format!("{name} ({ours}, {theirs})"));
        }
    }
    keys
}

fn all_keys<'a, V>(a: &'a BTreeMap<String, V>, b: &'a BTreeMap<String, V>) -> BTreeSet<&'a String> {
    a.keys().chain(b.keys()).collect()
}

/// The values under dotted names.
fn flattened<'a>(prefix: &str, object: &'a Object) -> BTreeMap<String, &'a Value> {
    let mut flat = BTreeMap::new();
    for (key, value) in object {
        let name = format!("{prefix}{key}");
        match value {
            _ if GATHERED.contains(&name.as_str()) => {}
            Value::Object(inner) => flat.extend(flattened(&format!("{name}."), inner)),
            _ => _ = flat.insert(name, value),
        }
    }
    flat
}

/// Equality, with `10000` the same as `10000.0`, and `0` as `false`.
fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Bool(_), _) | (_, Value::Bool(_)) => as_flag(a) == as_flag(b),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        _ => a == b,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn without_a_pass(a: &str, b: &str) -> Keys {
        let [a, b] = [a, b].map(|text| Config::parse(text.as_bytes()).unwrap());
        compare_keys([&a, &b], Computable::Unknown, &[])
    }

    fn differing(a: &str, b: &str) -> Vec<String> {
        without_a_pass(a, b).differences.into_iter().map(|setting| setting.name).collect()
    }

    #[test]
    fn without_a_pass_only_spelling_and_bookkeeping_may_differ() {
        let old = r#"{"rope_theta": 10000, "torch_dtype": "float16", "use_cache": true, "new_knob": 1}"#;
        let new =
            r#"{"rope_parameters": {"rope_theta": 1e4}, "use_cache": false, "new_knob": 1.0, "head_dim": 8}"#;
        assert!(differing(old, new).is_empty());
        assert_eq!(without_a_pass(old, new).doubtful, ["head_dim"]);
        let changed = r#"{"rope_theta": 10000, "rope_scaling": {"factor": 2}, "new_knob": 2}"#;
        assert_eq!(differing(old, changed), ["new_knob", "rope_parameters.factor"]);
    }

    #[test]
    fn a_setting_that_is_named_like_bookkeeping_still_counts() {
        let config = |kind: &str, number: u32| {
            format!(
                r#"{{"output_multiplier": {number}, "max_position_embeddings": {number},
                    "rope_scaling": {{"type": "{kind}"}}}}"#
            )
        };
        assert_eq!(differing(&config("default", 1), &config("default", 2)), ["output_multiplier"]);
        assert_eq!(
            differing(&config("dynamic", 1), &config("dynamic", 2)),
            ["max_position_embeddings", "output_multiplier"]
        );
    }

    fn summary(depth: usize, scaled_layers: &[usize]) -> Summary {
        let stated = [("num_hidden_layers", depth.to_string()), ("attention_value_scale", "0.5".into())];
        let mut all: Summary = stated.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        all.get_mut("attention_value_scale").unwrap().layers = scaled_layers.into();
        all
    }

    #[test]
    fn a_setting_that_moved_to_another_layer_differs() {
        let found = |a, b| serde_json::to_string(&compare_computed(&a, &b)).unwrap();
        assert_eq!(found(summary(2, &[0]), summary(2, &[0])), "[]");
        assert!(found(summary(2, &[0]), summary(2, &[1])).contains("0.5 in layers [1]"));
        assert!(!found(summary(2, &[0, 1]), summary(3, &[0, 1, 2])).contains("attention_value_scale"));
    }
}
