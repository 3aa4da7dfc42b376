//! Typed reading of a config, or of Megatron's arguments.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde_json::Value;

use crate::config::{Object, as_flag, as_integer};
use crate::error::{AddContext, Error, Result, bail};

/// No real model comes near this, and products of three such sizes cannot overflow.
const LARGEST_SIZE: i64 = 1 << 20;

/// Objects, of which the first that has a key decides. A key may list spellings: `new|old`.
pub struct Settings<'a> {
    /// What messages call them.
    subject: &'static str,
    sources: Vec<&'a Object>,
    /// Only keys that start with this are looked for beyond the first source.
    fallback: &'static str,
    asked: RefCell<BTreeSet<&'static str>>,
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
    pub fn get(&self, key: &'static str) -> Option<&'a Value> {
        self.asked.borrow_mut().extend(key.split('|'));
        let reach = if key.starts_with(self.fallback) { self.sources.len() } else { 1 };
        let source = self
            .sources
            .iter()
            .take(reach)
            .find(|source| key.split('|').any(|key| source.contains_key(key)))?;
        key.split('|').filter_map(|key| source.get(key)).find(|value| !value.is_null())
    }

    pub fn read<T>(
        &self,
        key: &'static str,
        kind: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = |value| {
            Error::new(format!("{}: {} must be {kind}, not {value}", self.subject, self.spelling(key)))
        };
        self.get(key).map(|value| convert(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub fn required<T>(
        &self,
        key: &'static str,
        read: fn(&Self, &'static str) -> Result<Option<T>>,
    ) -> Result<T> {
        read(self, key)?.with_context(|| format!("{}: {} is missing", self.subject, self.spelling(key)))
    }

    /// A count of heads, layers or the like.
    pub fn size(&self, key: &'static str) -> Result<Option<usize>> {
        let size = |value| as_integer(value).filter(|size| (1..=LARGEST_SIZE).contains(size));
        self.read(key, &format!("a size from 1 to {LARGEST_SIZE}"), |value| Some(size(value)? as usize))
    }

    /// A [`Settings::size`] that must be there.
    pub fn need(&self, key: &'static str) -> Result<usize> {
        self.required(key, Self::size)
    }

    pub fn whole(&self, key: &'static str) -> Result<Option<usize>> {
        self.read(key, "a whole number", |value| usize::try_from(as_integer(value)?).ok())
    }

    pub fn number(&self, key: &'static str) -> Result<Option<f64>> {
        self.read(key, "a number, not below 0", |value| value.as_f64().filter(|number| *number >= 0.0))
    }

    pub fn positive(&self, key: &'static str) -> Result<Option<f64>> {
        self.read(key, "a number above 0", |value| value.as_f64().filter(|number| *number > 0.0))
    }

    pub fn flag(&self, key: &'static str) -> Result<Option<bool>> {
        self.read(key, "true or false", as_flag)
    }

    pub fn is_set(&self, key: &'static str) -> Result<bool> {
        Ok(self.flag(key)? == Some(true))
    }

    pub fn text(&self, key: &'static str) -> Result<Option<&'a str>> {
        self.read(key, "a string", Value::as_str)
    }

    /// Refuses a setting that is there and is none of the values that the pass computes.
    pub fn allow(&self, key: &'static str, values: &[Value]) -> Result<()> {
        let same = |value: &Value, other: &Value| {
            value == other || value.as_f64().is_some_and(|number| other.as_f64() == Some(number))
        };
        match self.get(key) {
            Some(value) if !values.iter().any(|other| same(value, other)) => self.refuse(key),
            _ => Ok(()),
        }
    }

    pub fn refuse<T>(&self, key: &'static str) -> Result<T> {
        let (name, value) = (self.spelling(key), self.get(key).unwrap_or_default());
        bail!(
            "{}: the forward pass cannot compute {name} = {value}", self.subject;
            "`zoo verify --weights-only` compares checkpoints without it"
        )
    }

    /// The keys that nothing has read.
    pub fn unread(&self) -> Vec<&'a str> {
        let set = self.sources.iter().flat_map(|source| source.iter()).filter(|(_, value)| !value.is_null());
        set.map(|(key, _)| key.as_str()).filter(|key| !self.asked.borrow().contains(key)).collect()
    }

    /// For messages: the spelling of a key that has a value, or else its first.
    fn spelling(&self, key: &'static str) -> &'static str {
        let stated = |source: &&Object| {
            key.split('|').find(|name| source.get(*name).is_some_and(|value| !value.is_null()))
        };
        self.sources.iter().find_map(stated).or(key.split('|').next()).unwrap_or(key)
    }
}
