//! The keys of config.json that a mapping reads.
//!
//! They settle which keys are known for a family, and let an error name the config's key where the
//! user has never seen the mapping.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;

use super::definitions::Definitions;
use super::span::Span;
use super::syntax::{Definition, DefinitionKind};
use crate::config::Config;
use crate::error::{Error, some_of};
use crate::settings::config::Reads;
use crate::settings::shown;

fn words(text: &Span) -> impl Iterator<Item = &str> {
    let code = text.as_str().lines().filter_map(|line| line.split('#').next());
    code.flat_map(|line| line.split(|c: char| !(c.is_ascii_alphanumeric() || "_.".contains(c))))
}

fn keys_in(definition: &Definition) -> impl Iterator<Item = &str> {
    let default = (definition.kind == DefinitionKind::Default).then(|| definition.name.as_str());
    words(&definition.text).filter_map(|word| word.strip_prefix("config.")).chain(default)
}

impl Definitions {
    /// The keys that its definitions mention.
    pub(super) fn reads(&self) -> Reads {
        let mut reads = Reads::default();
        for definition in self.definitions() {
            let keys = if definition.text.text.built_in { &mut reads.built_in } else { &mut reads.own };
            keys.extend(keys_in(definition).map(str::to_owned));
        }
        reads
    }

    /// An error at a place in a mapping. The built-in ones are right, so there the config is at fault.
    pub(super) fn error_at(&self, at: &Span, config: &Config, message: impl Display) -> Error {
        if !at.text.built_in {
            return at.error(message);
        }
        let message = message.to_string();
        if message.starts_with("config.json") {
            return Error::new(message);
        }
        let stated = |key: &str| Some(format!("{key} = {}", shown(config.get(key)?)));
        let values: Vec<String> = self.keys_behind(at).into_iter().filter_map(stated).collect();
        match values.is_empty() {
            true => Error::new(format!("config.json: {message}")),
            false => Error::new(format!("config.json: with {}, {message}", some_of(values))),
        }
    }

    /// The keys on which an expression depends, also through the values that it names.
    fn keys_behind<'a>(&'a self, expression: &'a Span) -> BTreeSet<&'a str> {
        let (mut keys, mut seen) = (BTreeSet::new(), HashSet::new());
        let mut pending: Vec<&str> = words(expression).collect();
        while let Some(word) = pending.pop() {
            keys.extend(word.strip_prefix("config."));
            if let Some(value) = self.definition(DefinitionKind::Value, word).filter(|_| seen.insert(word)) {
                pending.extend(words(&value.text));
            }
        }
        keys
    }
}
