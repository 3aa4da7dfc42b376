//! The one rule for settings, wherever they come from: a config, a run's `args`, an adapter's config.
//!
//! A [`Catalog`] is a YAML file that sorts the keys of one kind of file into three lists:
//!
//! ```yaml
//! understood:               # zoo acts on these, so each value must have its type
//!   rank: {type: size, meaning: the rank}
//! unsupported:              # these change the model in a way that zoo does not follow
//!   use_bias: {default: false, meaning: a bias on the factors}
//! harmless: [seed, log_*]   # these change neither the weights nor what they compute
//! ```
//!
//! Any other key is unknown. [`Catalog::review`] names it, unless it is at its default.

pub mod config;
mod kind;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::fmt::{self, Display};

use indexmap::IndexMap;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

pub use self::kind::Kind;
use crate::config::{Object, as_integer};
use crate::error::{Result, bail, first_of};
use crate::glob;

/// A value is cut to this many characters in a message.
const LONGEST_SHOWN: usize = 60;
/// A warning names this many settings, and counts the rest.
const MOST_NAMED: usize = 12;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Catalog {
    #[serde(deserialize_with = "entries")]
    pub understood: IndexMap<String, Entry>,
    #[serde(default, deserialize_with = "entries")]
    pub unsupported: IndexMap<String, Entry>,
    #[serde(default)]
    pub harmless: Patterns,
    /// The defaults of keys that have no entry, where the program that wrote the file states them.
    #[serde(default)]
    pub defaults: Object,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    #[serde(default, rename = "type")]
    pub kind: Kind,
    #[serde(default)]
    pub default: Value,
    /// A few words for messages.
    #[serde(default)]
    pub meaning: String,
    /// The models in which it has an effect, in words that the catalog's user defines. Empty for all.
    #[serde(default)]
    pub when: String,
    /// Its other spellings.
    #[serde(default)]
    pub also: Vec<String>,
    /// For a switch, the key that says the reverse. Empty if there is none.
    #[serde(default)]
    pub opposite: String,
}

fn entries<'de, D: Deserializer<'de>>(deserializer: D) -> Result<IndexMap<String, Entry>, D::Error> {
    let entry = |(key, value): (String, Value)| {
        let entry = Entry::deserialize(value).map_err(|error| D::Error::custom(format!("{key}: {error}")))?;
        Ok((key, entry))
    };
    Object::deserialize(deserializer)?.into_iter().map(entry).collect()
}

/// Keys, in which `*` stands for any text.
#[derive(Default, Deserialize)]
#[serde(from = "Vec<String>")]
pub struct Patterns {
    pub names: HashSet<String>,
    globs: Vec<String>,
}

impl From<Vec<String>> for Patterns {
    fn from(keys: Vec<String>) -> Self {
        let (globs, names): (Vec<String>, Vec<String>) = keys.into_iter().partition(|key| key.contains('*'));
        Self { names: names.into_iter().collect(), globs }
    }
}

impl Patterns {
    pub fn contains(&self, key: &str) -> bool {
        self.names.contains(key) || self.globs.iter().any(|pattern| glob::matches(pattern, key))
    }
}

/// A key with its value. It displays as `key = value`.
#[derive(Clone, Debug, PartialEq)]
pub struct Stated {
    pub key: String,
    pub value: Value,
}

impl From<(&String, &Value)> for Stated {
    fn from((key, value): (&String, &Value)) -> Self {
        Self { key: key.clone(), value: value.clone() }
    }
}

impl Display for Stated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} = {}", self.key.escape_debug(), shown(&self.value))
    }
}

impl Catalog {
    /// Reads one of zoo's own lists, which are built in and tested.
    pub fn built_in(yaml: &str) -> Self {
        serde_saphyr::from_str(yaml).expect("a valid list of settings")
    }

    /// Fails on a value of the wrong type or an unsupported setting, and gives the warning about unknown
    /// ones. `subject` is what messages call the settings, such as `adapter_config.json`.
    pub fn review(&self, subject: &str, settings: &Object) -> Result<Option<String>> {
        self.check_types(subject, settings)?;
        if let Some((stated, entry)) = self.unsupported_in(settings).next() {
            bail!("{subject} has {stated} ({}), which zoo does not support", entry.meaning);
        }
        Ok(warning(subject, &self.unknown_in(settings)))
    }

    pub fn check_types(&self, subject: &str, settings: &Object) -> Result<()> {
        for (key, value) in settings {
            if let Some((_, entry)) = self.find(key).filter(|(_, entry)| !entry.kind.admits(value)) {
                bail!("{subject}: {key} must be {}, not {}", entry.kind, shown(value));
            }
        }
        Ok(())
    }

    /// The unsupported settings that are in use.
    pub fn unsupported_in<'a>(&'a self, settings: &'a Object) -> impl Iterator<Item = (Stated, &'a Entry)> {
        settings.iter().filter_map(|(key, value)| {
            let entry = self.unsupported.get(key).filter(|entry| !is_default(value, &entry.default))?;
            Some((Stated::from((key, value)), entry))
        })
    }

    /// The settings that no list has, and that are not at their defaults.
    pub fn unknown_in(&self, settings: &Object) -> Vec<Stated> {
        let is_unknown = |(key, value): &(&String, &Value)| {
            !is_default(value, self.defaults.get(*key).unwrap_or(&Value::Null)) && !self.lists(key)
        };
        settings.iter().filter(is_unknown).map(Stated::from).collect()
    }

    /// Whether a key is in one of the three lists.
    pub fn lists(&self, key: &str) -> bool {
        self.harmless.contains(key)
            || self.find(key).is_some()
            || self.unsupported.contains_key(key)
            || self.understood.values().any(|entry| entry.opposite == key)
    }

    /// The understood setting that a key is a spelling of.
    pub fn find(&self, key: &str) -> Option<(&String, &Entry)> {
        let by_other =
            || self.understood.iter().find(|(_, entry)| entry.also.iter().any(|other| other == key));
        self.understood.get_key_value(key).or_else(by_other)
    }
}

/// Null always counts as the default. Where none is known, so do `false`, `""`, `[]` and `{}`.
pub fn is_default(value: &Value, default: &Value) -> bool {
    match (value, default) {
        (Value::Null, _) | (Value::Bool(false), Value::Null) => true,
        (Value::String(text), Value::Null) => text.is_empty(),
        (Value::Array(items), Value::Null) => items.is_empty(),
        (Value::Object(fields), Value::Null) => fields.is_empty(),
        // One value for each layer, say.
        (Value::Array(items), _) if !default.is_array() => items.iter().all(|item| same(item, default)),
        _ => same(value, default),
    }
}

/// Equal, or numbers that are equal in f32: some configs hold an epsilon that has been through it.
pub fn same(a: &Value, b: &Value) -> bool {
    if let (Value::Array(a), Value::Array(b)) = (a, b) {
        return a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b));
    }
    if let (Value::Object(a), Value::Object(b)) = (a, b) {
        return a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| same(a, b)));
    }
    match (as_integer(a).zip(as_integer(b)), a.as_f64().zip(b.as_f64())) {
        (Some((a, b)), _) => a == b,
        (_, Some((a, b))) => a as f32 == b as f32,
        _ => a == b,
    }
}

/// The one line that names a file's unknown settings, if it has any.
pub fn warning(subject: &str, unknown: &[impl Display]) -> Option<String> {
    let what = if unknown.len() == 1 { "a setting" } else { "settings" };
    let names = first_of(MOST_NAMED, unknown);
    (!unknown.is_empty()).then(|| format!("{subject}: zoo does not know, and so ignores, {what}: {names}"))
}

/// A value for a message: as JSON, so that it cannot move the cursor, and short.
pub fn shown(value: &Value) -> String {
    let text = value.to_string();
    let text = text.replace(char::is_control, "\u{fffd}");
    match text.char_indices().nth(LONGEST_SHOWN) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
