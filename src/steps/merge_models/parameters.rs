//! A recipe's parameters. Each is a number, a gradient over depth, or a list of filters with such values.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::method::{NUMBERS, SWITCHES};
use crate::error::{AddContext, Error, Result, bail, ensure};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, Value>")]
pub struct Parameters(BTreeMap<String, Vec<Case>>);

/// The value for the tensors whose names hold `filter`.
#[derive(Clone, Debug, PartialEq, Serialize)]
struct Case {
    filter: String,
    /// From the first layer to the last. It is never empty.
    value: Vec<f64>,
}

impl Parameters {
    pub fn set(&mut self, name: &str, value: f64) {
        self.0.insert(name.into(), vec![Case { filter: String::new(), value: vec![value] }]);
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn filters(&self) -> impl Iterator<Item = &str> {
        self.0.values().flatten().map(|case| case.filter.as_str()).filter(|filter| !filter.is_empty())
    }

    /// The value for a tensor, at a `depth` from 0 to 1.
    pub fn get(&self, name: &str, tensor: &str, depth: f64) -> Option<f64> {
        let values = &self.0.get(name)?.iter().find(|case| tensor.contains(&case.filter))?.value;
        let place = depth * (values.len() - 1) as f64;
        let (before, beyond) = (values[place as usize], place.fract());
        let is_between = beyond > 0.0 && !SWITCHES.contains(&name);
        Some(if is_between { (1.0 - beyond) * before + beyond * values[place as usize + 1] } else { before })
    }
}

impl TryFrom<BTreeMap<String, Value>> for Parameters {
    type Error = Error;

    fn try_from(stated: BTreeMap<String, Value>) -> Result<Self> {
        let read = |(name, value): (String, Value)| {
            let is_switch = SWITCHES.contains(&name.as_str());
            ensure!(
                is_switch || NUMBERS.contains(&name.as_str()),
                "zoo does not implement the parameter {name:?}"
            );
            let cases = match items(&value) {
                listed if listed.iter().all(Value::is_object) => {
                    listed.iter().map(|it| case(it, is_switch)).collect()
                }
                _ => gradient(&value, is_switch).map(|value| vec![Case { filter: String::new(), value }]),
            };
            Ok((name.clone(), cases.context(name)?))
        };
        stated.into_iter().map(read).collect::<Result<_>>().map(Self)
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn case(stated: &Value, is_switch: bool) -> Result<Case> {
    let mut keys = stated.as_object().into_iter().flat_map(|object| object.keys());
    if let Some(key) = keys.find(|key| !["filter", "value"].contains(&key.as_str())) {
        bail!("expected filter and value, and found {key:?}");
    }
    let filter = match &stated["filter"] {
        Value::Null => "",
        Value::String(filter) if filter == "*" => "",
        Value::String(filter) => filter,
        other => bail!("the filter {other} is no text"),
    };
    Ok(Case { filter: filter.into(), value: gradient(&stated["value"], is_switch)? })
}

fn gradient(stated: &Value, is_switch: bool) -> Result<Vec<f64>> {
    ensure!(!items(stated).is_empty(), "a list of values is empty");
    let number = |item: &Value| {
        // Python's YAML takes 1e-5 for a text, and so writes it in quotes.
        let number = item.as_f64().or_else(|| item.as_str()?.trim().parse().ok());
        match is_switch {
            true => item.as_bool().map(f64::from).or(number.filter(|it| *it == 0.0 || *it == 1.0)),
            false => number.filter(|it| (*it as f32).is_finite()),
        }
        .with_context(|| format!("{item} is not {}", if is_switch { "true or false" } else { "a number" }))
    };
    items(stated).iter().map(number).collect()
}
