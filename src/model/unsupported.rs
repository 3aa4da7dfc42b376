//! Refuses the settings that a forward pass does not compute.

use serde_json::Value;

use crate::config::Settings;
use crate::error::{Result, bail};
use crate::option::VERIFY_WEIGHTS;

impl Settings<'_> {
    /// Refuses a setting that is there and is none of the values that the pass computes.
    pub(super) fn allow(&self, key: &str, values: &[Value]) -> Result<()> {
        let same = |value: &Value, other: &Value| {
            value == other || value.as_f64().is_some_and(|number| other.as_f64() == Some(number))
        };
        match self.get(key) {
            Some(value) if !values.iter().any(|other| same(value, other)) => self.refuse(key),
            _ => Ok(()),
        }
    }

    /// Refuses a list that is there and has anything but zeros.
    pub(super) fn allow_only_zeros(&self, key: &str) -> Result<()> {
        let all_zero = |items: &Vec<Value>| items.iter().all(|item| item.as_f64() == Some(0.0));
        match self.get(key) {
            Some(list) if !list.as_array().is_some_and(all_zero) => self.refuse(key),
            _ => Ok(()),
        }
    }

    pub(super) fn refuse<T>(&self, key: &str) -> Result<T> {
        let (name, value) = (self.spelling(key), self.get(key).unwrap_or_default());
        bail!(
            "{}: the forward pass cannot compute {name} = {value}", self.subject;
            "{VERIFY_WEIGHTS} compares checkpoints without it"
        )
    }
}
