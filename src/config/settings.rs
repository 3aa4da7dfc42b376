//! Typed reading of settings: a config's, or Megatron's arguments.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde_json::Value;

use super::{Object, as_flag, as_integer};
use crate::error::{AddContext, Error, Result};

/// No real model comes near this, and products of three such sizes cannot overflow.
const LARGEST_SIZE: i64 = 1 << 20;

/// Objects, of which the first that has a key decides. A key may be a path, `rope_parameters.factor`, and
/// may list spellings, `new|old`.
pub struct Settings<'a> {
    /// What messages call them.
    pub subject: &'static str,
    sources: Vec<&'a Object>,
    /// Only keys that start with this are looked for beyond the first source.
    fallback: &'static str,
    asked: RefCell<BTreeSet<String>>,
}

impl<'a> Settings<'a> {
    pub fn new(subject: &'static str, sources: impl IntoIterator<Item = &'a Object>) -> Self {
        Self { subject, sources: sources.into_iter().collect(), fallback: "", asked: RefCell::default() }
    }

    /// The first source is complete, but for the keys with this prefix.
    pub fn falling_back_only_for(self, prefix: &'static str) -> Self {
        Self { fallback: prefix, ..self }
    }

    /// Null counts as absent, but still hides the later sources.
    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.asked.borrow_mut().extend(key.split('|').map(String::from));
        let reach = if key.starts_with(self.fallback) { self.sources.len() } else { 1 };
        let mut sources = self.sources.iter().take(reach);
        let source = sources.find(|source| key.split('|').any(|path| lookup(source, path).is_some()))?;
        key.split('|').filter_map(|path| lookup(source, path)).find(|value| !value.is_null())
    }

    pub fn read<T>(
        &self,
        key: &str,
        kind: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = |value| {
            Error::new(format!("{}: {} must be {kind}, not {value}", self.subject, self.spelling(key)))
        };
        self.get(key).map(|value| convert(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub fn required<T>(&self, key: &str, read: fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.with_context(|| format!("{}: {} is missing", self.subject, self.spelling(key)))
    }

    /// A count of heads, layers or the like.
    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        let size = |value| as_integer(value).filter(|size| (1..=LARGEST_SIZE).contains(size));
        self.read(key, &format!("a size from 1 to {LARGEST_SIZE}"), |value| Some(size(value)? as usize))
    }

    pub fn required_size(&self, key: &str) -> Result<usize> {
        self.required(key, Self::size)
    }

    pub fn whole(&self, key: &str) -> Result<Option<usize>> {
        self.read(key, "a whole number", |value| usize::try_from(as_integer(value)?).ok())
    }

    /// One item of a list that has a whole number for each layer.
    pub fn whole_at(&self, key: &str, layer: usize) -> Result<Option<usize>> {
        let item = |list: &Value| usize::try_from(as_integer(list.get(layer)?)?).ok();
        self.read(key, "a list with a whole number for each layer", item)
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number, not below 0", |value| value.as_f64().filter(|number| *number >= 0.0))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number above 0", |value| value.as_f64().filter(|number| *number > 0.0))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.read(key, "true or false", as_flag)
    }

    pub fn is_set(&self, key: &str) -> Result<bool> {
        Ok(self.flag(key)? == Some(true))
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.read(key, "a string", Value::as_str)
    }

    /// The keys that nothing has read.
    pub fn unread(&self) -> Vec<&'a str> {
        let set = self.sources.iter().flat_map(|source| source.iter()).filter(|(_, value)| !value.is_null());
        set.map(|(key, _)| key.as_str()).filter(|key| !self.asked.borrow().contains(*key)).collect()
    }

    /// For messages: the spelling of a key that has a value, or else its first.
    pub fn spelling<'k>(&self, key: &'k str) -> &'k str {
        let stated = |source: &&Object| {
            key.split('|').find(|name| lookup(source, name).is_some_and(|value| !value.is_null()))
        };
        self.sources.iter().find_map(stated).or(key.split('|').next()).unwrap_or(key)
    }
}

/// The value at a dotted path.
pub(super) fn lookup<'a>(object: &'a Object, path: &str) -> Option<&'a Value> {
    let mut keys = path.split('.');
    let first = object.get(keys.next()?)?;
    keys.try_fold(first, |value, key| value.get(key))
}
