//! The rule for settings, applied to a model's config.json. The lists are in `config.yaml`.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde_json::Value;

use super::{Catalog, Kind, Stated, is_default, same, warning};
use crate::config::{Config, Object, PER_LAYER, flattened, per_layer_lists};
use crate::error::{Result, bail};

const SUBJECT: &str = "config.json";
const ROPE: &str = "rope_parameters";
/// Marks the entries that count as read, whatever the mapping.
const ANY_FAMILY: &str = "any_family";

static CATALOG: LazyLock<Catalog> = LazyLock::new(|| Catalog::built_in(include_str!("config.yaml")));

/// The keys that a family's mapping reads, with dots between nested ones.
#[derive(Default)]
pub struct Reads {
    pub built_in: BTreeSet<String>,
    /// By the user's own files, which may give a key another type than the usual one.
    pub own: BTreeSet<String>,
}

impl Reads {
    fn has(&self, key: &str) -> bool {
        let is_read = |key: &str| {
            let within = format!("{key}.");
            self.built_in.iter().chain(&self.own).any(|read| read == key || read.starts_with(&within))
        };
        match CATALOG.find(key) {
            Some((usual, entry)) => {
                entry.when == ANY_FAMILY || is_read(usual) || entry.also.iter().any(|other| is_read(other))
            }
            None => is_read(key),
        }
    }
}

/// Fails on a key that the family reads, and whose value has the wrong type.
pub fn check_types(config: &Config, reads: &Reads) -> Result<()> {
    let mut settings = stated(config);
    // A family that lists RoPE by layer may have a list here.
    if reads.has("partial_rotary_factors") && settings.get("rope_theta").is_some_and(Value::is_array) {
        let bases = settings.shift_remove("rope_theta").into_iter();
        let listed = bases.map(|bases| ("layer_rope_theta".to_owned(), bases)).collect();
        CATALOG.check_types(&format!("{SUBJECT}: rope_theta, as"), &listed)?;
    }
    settings.retain(|key, _| reads.has(key) && !reads.own.contains(key));
    for (key, _) in settings.iter().filter(|(_, value)| value.is_null()) {
        if let Some((_, entry)) = CATALOG.find(key).filter(|(_, entry)| !entry.kind.admits(&Value::Null)) {
            bail!("{SUBJECT} has no {key}: it is null, and must be {}", entry.kind);
        }
    }
    CATALOG.check_types(SUBJECT, &settings)?;
    // A config may have one set of RoPE settings for each kind of layer.
    for (key, value) in settings.iter().filter(|(key, _)| key.starts_with(ROPE)) {
        let inner = value.as_object().into_iter().flat_map(under_rope).collect();
        CATALOG.check_types(&format!("{SUBJECT}: {key}"), &inner)?;
    }
    Ok(())
}

/// Names the keys that nothing reads, and those that contradict another spelling of themselves.
pub fn warnings(config: &Config, reads: &Reads) -> Vec<String> {
    let settings = stated(config);
    let default = |key: &str| CATALOG.defaults.get(key).or_else(|| Some(&CATALOG.find(key)?.1.default));
    let is_unknown = |(key, value): &(&String, &Value)| {
        !is_harmless(key) && !reads.has(key) && !is_default(value, default(key).unwrap_or_default())
    };
    let unknown: Vec<Stated> = settings.iter().filter(is_unknown).map(Stated::from).collect();
    warning(SUBJECT, &unknown).into_iter().chain(contradictions(&settings)).collect()
}

/// Whether a key is true or false, so that 0 and 1 are no numbers there.
pub fn is_switch(key: &str) -> bool {
    let is_it = |kind: &Kind| kind.admits(&true.into()) && !kind.admits(&2.into());
    CATALOG.find(key).is_some_and(|(_, entry)| is_it(&entry.kind))
}

pub fn is_harmless(key: &str) -> bool {
    CATALOG.harmless.contains(key)
}

/// Whether zoo has heard of a key, for any family.
pub fn is_listed(key: &str) -> bool {
    CATALOG.lists(key) || CATALOG.defaults.contains_key(key)
}

fn contradictions(settings: &Object) -> Vec<String> {
    let mut found = Vec::new();
    for (usual, entry) in &CATALOG.understood {
        let spellings = [usual].into_iter().chain(&entry.also);
        let mut values = spellings.filter_map(|key| settings.get_key_value(key)).map(Stated::from);
        let Some(first) = values.next() else { continue };
        if let Some(other) = values.find(|other| !same(&other.value, &first.value)) {
            found.push(format!(
                "{SUBJECT} has both {first} and {other}, and programs differ in which they read"
            ));
        }
    }
    found
}

/// What the file itself says of the language model, with RoPE's settings as dotted keys.
fn stated(config: &Config) -> Object {
    let mut settings = flattened(config.json());
    for key in [ROPE, "rope_scaling"] {
        if let Some(Value::Object(rope)) = settings.get(key).cloned() {
            settings.shift_remove(key);
            settings.extend(under_rope(&rope));
        }
    }
    // Each key of `per_layer_config` is known or unknown by itself. One that is malformed stays whole.
    let by_layer =
        settings.get(PER_LAYER).and_then(|stated| per_layer_lists(stated, config.get("num_hidden_layers")));
    if let Some(lists) = by_layer {
        settings.shift_remove(PER_LAYER);
        settings.extend(lists.into_iter().map(|(key, list)| (format!("{PER_LAYER}.{key}"), list)));
    }
    // A null beside another spelling's value is a leftover.
    for (usual, entry) in &CATALOG.understood {
        let spellings = || [usual].into_iter().chain(&entry.also);
        if spellings().any(|key| settings.get(key).is_some_and(|value| !value.is_null())) {
            let nulls: Vec<&String> =
                spellings().filter(|key| settings.get(*key) == Some(&Value::Null)).collect();
            settings.retain(|key, _| !nulls.contains(&key));
        }
    }
    settings
}

fn under_rope(rope: &Object) -> impl Iterator<Item = (String, Value)> {
    rope.iter().map(|(key, value)| (format!("{ROPE}.{key}"), value.clone()))
}
