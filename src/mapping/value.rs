//! The values of expressions, and what operators and built-in functions do with them.

use std::fmt;
use std::rc::Rc;

use serde_json::Value as Json;

use super::primes::primes;
use super::syntax::Operator;
use crate::config::whole_number;

/// A failure's text. The caller knows the place.
pub type Outcome<T = Value> = Result<T, String>;

#[derive(Clone, Debug)]
pub enum Value {
    /// With the config's key that was not there, if that is where it came from.
    Null(Option<Rc<str>>),
    Bool(bool),
    Number(f64),
    Text(Rc<str>),
    /// Holds no lists.
    List(Rc<[Value]>),
    /// An object or a nested list of the config, of which only presence can be asked.
    Opaque,
}

/// The built-in functions and how many arguments each takes.
pub const FUNCTIONS: [(&str, usize); 15] = [
    ("len", 1),
    ("all", 1),
    ("any", 1),
    ("sum", 1),
    ("int", 1),
    ("min", 2),
    ("max", 2),
    ("join", 1),
    ("places", 1),
    ("primes", 2),
    ("is_list", 1),
    ("is_number", 1),
    ("numbers", 1),
    ("shape_of", 1),
    ("count_of", 1),
];

impl Value {
    pub fn from_json(json: &Json) -> Self {
        let scalar = |json: &Json| if json.is_array() { Self::Opaque } else { Self::from_json(json) };
        match json {
            Json::Null => Self::Null(None),
            Json::Bool(flag) => Self::Bool(*flag),
            Json::Number(number) => number.as_f64().map_or(Self::Opaque, Self::Number),
            Json::String(text) => Self::Text(text.as_str().into()),
            Json::Array(items) => Self::List(items.iter().map(scalar).collect()),
            Json::Object(_) => Self::Opaque,
        }
    }

    /// A whole number becomes a JSON integer.
    pub fn to_json(&self) -> Json {
        match self {
            Self::Null(_) | Self::Opaque => Json::Null,
            Self::Bool(flag) => (*flag).into(),
            Self::Number(x) => whole_number(*x).map_or((*x).into(), Json::from),
            Self::Text(text) => (**text).into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
        }
    }

    /// How much work it is to go through this value.
    pub fn cost(&self) -> usize {
        match self {
            Self::Text(text) => 1 + text.len() / 16,
            Self::List(items) => 1 + items.iter().map(Self::cost).sum::<usize>(),
            _ => 1,
        }
    }

    pub fn is_true(&self) -> bool {
        match self {
            Self::Null(_) => false,
            Self::Bool(flag) => *flag,
            Self::Number(x) => *x != 0.0,
            Self::Text(text) => !text.is_empty(),
            Self::List(items) => !items.is_empty(),
            Self::Opaque => true,
        }
    }

    fn is_not<T>(&self, kind: &str) -> Outcome<T> {
        Err(match self {
            Self::Null(Some(key)) => format!("config.json has no {key}"),
            Self::Opaque => format!("expected {kind}, but this is an object or a list of lists"),
            _ => format!("expected {kind}, but this is {}", self.to_json()),
        })
    }

    pub fn number(&self) -> Outcome<f64> {
        match self {
            Self::Number(x) => Ok(*x),
            _ => self.is_not("a number"),
        }
    }

    pub fn count(&self) -> Outcome<usize> {
        let count = match self {
            Self::Number(x) => whole_number(*x).and_then(|count| usize::try_from(count).ok()),
            _ => None,
        };
        count.map_or_else(|| self.is_not("a whole number"), Ok)
    }

    pub fn list(&self) -> Outcome<&[Self]> {
        match self {
            Self::List(items) => Ok(items),
            _ => self.is_not("a list"),
        }
    }

    /// As it stands in a tensor's name.
    pub fn in_name(&self) -> Outcome<String> {
        match self {
            Self::Text(text) if !text.contains(char::is_control) => Ok(text.to_string()),
            _ => Ok(self.count()?.to_string()),
        }
    }

    pub fn index(&self, index: &Self) -> Outcome {
        let index = index.count()?;
        if let Self::Text(text) = self {
            let letter = text.get(index..index + 1).ok_or_else(|| format!("{text:?} has no letter {index}"));
            return letter.map(|letter| Self::Text(letter.into()));
        }
        let items = self.list()?;
        items.get(index).cloned().ok_or_else(|| format!("a list of {} has no item {index}", items.len()))
    }

    /// As in Python, `true` equals 1. An opaque value equals nothing.
    fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null(_), Self::Null(_)) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Number(a), Self::Number(b)) => a == b,
            (Self::Bool(flag), Self::Number(x)) | (Self::Number(x), Self::Bool(flag)) => {
                f64::from(*flag) == *x
            }
            (Self::Text(a), Self::Text(b)) => a == b,
            (Self::List(a), Self::List(b)) => {
                a.len() == b.len() && a.iter().zip(&**b).all(|(a, b)| a.equals(b))
            }
            _ => false,
        }
    }

    pub fn binary(&self, operator: Operator, other: &Self) -> Outcome {
        let is_in = || other.list().map(|items| items.iter().any(|item| item.equals(self)));
        let compare =
            |holds: fn(&f64, &f64) -> bool| Ok(Self::Bool(holds(&self.number()?, &other.number()?)));
        let compute = |result: fn(f64, f64) -> f64| match result(self.number()?, other.number()?) {
            number if number.is_finite() => Ok(Self::Number(number)),
            _ => Err(format!("this has no value for {self} and {other}")),
        };
        match operator {
            Operator::Equal => Ok(Self::Bool(self.equals(other))),
            Operator::NotEqual => Ok(Self::Bool(!self.equals(other))),
            Operator::In => Ok(Self::Bool(is_in()?)),
            Operator::NotIn => Ok(Self::Bool(!is_in()?)),
            Operator::Less => compare(f64::lt),
            Operator::AtMost => compare(f64::le),
            Operator::Greater => compare(f64::gt),
            Operator::AtLeast => compare(f64::ge),
            Operator::Add => compute(|a, b| a + b),
            Operator::Subtract => compute(|a, b| a - b),
            Operator::Multiply => compute(|a, b| a * b),
            Operator::Divide => compute(|a, b| a / b),
            Operator::FloorDivide => compute(|a, b| (a / b).floor()),
            // With the sign of the divisor, as in Python.
            Operator::Remainder => compute(|a, b| a - b * (a / b).floor()),
        }
    }

    /// The work of one of [`FUNCTIONS`], beyond going through its arguments.
    pub fn cost_of_call(function: &str, arguments: &[Self]) -> usize {
        match (function, arguments) {
            ("primes", [Self::Number(start), Self::Number(count)]) => {
                (count * (16.0 + start.sqrt() / 16.0)) as usize
            }
            _ => 0,
        }
    }

    /// One of [`FUNCTIONS`].
    pub fn call(function: &str, arguments: &[Self]) -> Outcome {
        let as_number = |value: &Self| match value {
            Self::Bool(flag) => Ok(f64::from(*flag)),
            _ => value.number(),
        };
        Ok(match (function, arguments) {
            ("len", [Self::Text(text)]) => Self::Number(text.len() as f64),
            ("len", [list]) => Self::Number(list.list()?.len() as f64),
            ("all", [list]) => Self::Bool(list.list()?.iter().all(Self::is_true)),
            ("any", [list]) => Self::Bool(list.list()?.iter().any(Self::is_true)),
            ("sum", [list]) => Self::Number(list.list()?.iter().map(as_number).sum::<Outcome<f64>>()?),
            ("join", [list]) => {
                Self::Text(list.list()?.iter().map(Self::to_string).collect::<String>().into())
            }
            ("is_list", [value]) => Self::Bool(matches!(value, Self::List(_))),
            ("is_number", [value]) => Self::Bool(matches!(value, Self::Number(_))),
            ("numbers", [Self::Text(text)]) => {
                let number = |word: &str| match word.parse::<u32>() {
                    Ok(number) => Ok(Self::Number(number.into())),
                    Err(_) => Err(format!("expected whole numbers with commas between them, not {text:?}")),
                };
                let words = text.split(',').map(str::trim).filter(|word| !word.is_empty());
                Self::List(words.map(number).collect::<Outcome<Vec<_>>>()?.into())
            }
            ("numbers", [list]) => Self::List(list.list()?.into()),
            ("int", [value]) => Self::Number(as_number(value)?.trunc()),
            ("places", [list]) => {
                let true_ones = list.list()?.iter().enumerate().filter(|(_, entry)| entry.is_true());
                Self::List(true_ones.map(|(place, _)| Self::Number(place as f64)).collect())
            }
            ("primes", [start, count]) => {
                let found = primes(start.count()?, count.count()?)?;
                Self::List(found.into_iter().map(|prime| Self::Number(prime as f64)).collect())
            }
            ("min", [a, b]) => Self::Number(a.number()?.min(b.number()?)),
            ("max", [a, b]) => Self::Number(a.number()?.max(b.number()?)),
            _ => return Err(format!("`{function}` is not defined")),
        })
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.write_str(text),
            _ => self.to_json().fmt(f),
        }
    }
}
