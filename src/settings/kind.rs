//! The types of settings, as a catalog writes them: `size`, `number or null`, `list of count`,
//! `'none' or 'all'`.

use std::fmt::{self, Display};

use serde::Deserialize;
use serde_json::Value;

use crate::config::as_integer;

/// A type's name, what a message calls it, and its test.
type Basic = (&'static str, &'static str, fn(&Value) -> bool);

const BASIC: [Basic; 12] = [
    ("null", "null", Value::is_null),
    ("flag", "true or false", Value::is_boolean),
    ("bit", "0 or 1", |value| *value == 0 || *value == 1),
    ("integer", "a whole number", |value| as_integer(value).is_some()),
    ("count", "a whole number from 0", |value| as_integer(value).is_some_and(|number| number >= 0)),
    ("size", "a whole number from 1", |value| as_integer(value).is_some_and(|number| number >= 1)),
    ("number", "a number", Value::is_number),
    ("positive", "a number above 0", |value| value.as_f64().is_some_and(|number| number > 0.0)),
    ("text", "a string", Value::is_string),
    ("name", "a name", |value| value.as_str().is_some_and(is_name)),
    ("list", "a list", Value::is_array),
    ("object", "an object", Value::is_object),
];

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
}

#[derive(Clone)]
enum Choice {
    Basic(&'static Basic),
    ListOf(&'static Basic),
    Literal(String),
}

/// The values that a setting may have. The default admits all.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Kind(Vec<Choice>);

impl TryFrom<String> for Kind {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let basic = |name: &str| {
            BASIC.iter().find(|basic| basic.0 == name).ok_or(format!("no type is called {name}"))
        };
        let choice = |word: &str| match (word.strip_prefix("list of "), word.strip_prefix('\'')) {
            (Some(item), _) => basic(item).map(Choice::ListOf),
            (_, Some(literal)) => Ok(Choice::Literal(literal.trim_end_matches('\'').into())),
            _ => basic(word).map(Choice::Basic),
        };
        text.split(" or ").map(choice).collect::<Result<_, _>>().map(Self)
    }
}

impl Kind {
    pub fn admits(&self, value: &Value) -> bool {
        let fits = |choice: &Choice| match choice {
            Choice::Basic((.., test)) => test(value),
            Choice::ListOf((.., test)) => value.as_array().is_some_and(|items| items.iter().all(test)),
            Choice::Literal(text) => value == text,
        };
        self.0.is_empty() || self.0.iter().any(fits)
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.0.iter().map(|choice| match choice {
            Choice::Basic((_, words, _)) => (*words).to_owned(),
            Choice::ListOf((_, words, _)) => format!("a list in which each item is {words}"),
            Choice::Literal(text) => format!("{text:?}"),
        });
        f.write_str(&words.collect::<Vec<_>>().join(" or "))
    }
}
