//! Looks at the values of a parsed pickle.

use std::ops::Range;

use serde_json::Value as Json;

use super::{Node, Pickle, Value, past_limit};
use crate::error::{Error, Result};

const MOST_AXES: usize = 32;
const MOST_NAME: usize = 4096;
const MOST_JSON_DEPTH: usize = 32;
/// Shared objects are written out at each use, so a small pickle can stand for a huge tree.
const MOST_JSON_BYTES: usize = 96 << 20;
/// A lookup by name searches this many entries, far more than an object has fields.
const MOST_FIELDS: usize = 256;

/// One value of a [`Pickle`].
#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub(super) pickle: &'a Pickle,
    pub(super) value: Value,
}

impl<'a> Item<'a> {
    fn at(self, value: Value) -> Self {
        Self { value, ..self }
    }

    fn node(self) -> Option<&'a Node> {
        match self.value {
            Value::Node(index) => self.pickle.nodes.get(index as usize),
            _ => None,
        }
    }

    pub fn is_none(self) -> bool {
        matches!(self.value, Value::None)
    }

    pub fn is_true(self) -> bool {
        matches!(self.value, Value::Bool(true))
    }

    pub fn int(self) -> Option<i64> {
        match (self.value, self.node()) {
            (Value::Int(int), _) => Some(int.into()),
            (_, Some(Node::Long(long))) => Some(*long),
            _ => None,
        }
    }

    pub fn text(self) -> Option<&'a str> {
        match self.node()? {
            Node::Text(range) => Some(&self.pickle.text[range.clone()]),
            _ => None,
        }
    }

    /// Where a byte string lies in the source.
    pub fn bytes(self) -> Option<Range<u64>> {
        match self.node()? {
            Node::Bytes(range) => Some(range.clone()),
            _ => None,
        }
    }

    /// The module and name of a class, function or constant.
    pub fn global(self) -> Option<(&'a str, &'a str)> {
        match self.node()? {
            Node::Global { module, name } => Some((self.at(*module).text()?, self.at(*name).text()?)),
            _ => None,
        }
    }

    /// The name, without its module, of the class or function that made this, and the arguments.
    pub fn call(self) -> Option<(&'a str, Self)> {
        match self.node()? {
            Node::Call { callee, args, .. } => Some((self.at(*callee).global()?.1, self.at(*args))),
            _ => None,
        }
    }

    pub fn made_by(self, name: &str) -> bool {
        self.call().is_some_and(|call| call.0 == name)
    }

    /// What an object was given after it was made: most often the dict of its fields.
    pub fn state(self) -> Option<Self> {
        match self.node()? {
            Node::Call { state, .. } => Some(self.at(*state)),
            _ => None,
        }
    }

    pub fn persistent_id(self) -> Option<Self> {
        match self.node()? {
            Node::Persistent(id) => Some(self.at(*id)),
            _ => None,
        }
    }

    /// The node that holds the elements, which for a subclass of list or dict is not its own.
    fn container(self) -> Option<&'a Node> {
        match self.node()? {
            Node::Call { content, .. } => self.at(*content).node(),
            node => Some(node),
        }
    }

    fn values(self) -> Option<&'a [Value]> {
        match self.container()? {
            Node::Tuple(range) => Some(&self.pickle.elements[range.clone()]),
            Node::List(values) => Some(values),
            _ => None,
        }
    }

    /// The elements of a tuple, list or set.
    pub fn elements(self) -> Option<impl ExactSizeIterator<Item = Self> + use<'a>> {
        Some(self.values()?.iter().map(move |&value| self.at(value)))
    }

    pub fn element(self, index: usize) -> Option<Self> {
        Some(self.at(*self.values()?.get(index)?))
    }

    /// The keys and values of a dict or an `OrderedDict`.
    pub fn entries(self) -> Option<impl ExactSizeIterator<Item = (Self, Self)> + use<'a>> {
        let values: &[Value] = match self.container() {
            Some(Node::Dict(values)) => values,
            None if self.made_by("OrderedDict") => &[],
            _ => return None,
        };
        Some(values.chunks_exact(2).map(move |pair| (self.at(pair[0]), self.at(pair[1]))))
    }

    /// A field of an object or an entry of a small dict, unless it is absent or `None`.
    pub fn get(self, name: &str) -> Option<Self> {
        let entries = self.entries().or_else(|| self.state()?.entries())?;
        let (_, value) = entries.take(MOST_FIELDS).find(|(key, _)| key.text() == Some(name))?;
        (!value.is_none()).then_some(value)
    }

    /// As [`Item::get`], converted by `read`, for a field that must be there.
    pub fn field<T>(self, name: &str, read: impl FnOnce(Self) -> Option<T>) -> Result<T> {
        let value = self.get(name).and_then(read);
        value.ok_or_else(|| Error::damaged(format!("the field `{name}` is missing or malformed")))
    }

    pub fn size(self) -> Option<usize> {
        usize::try_from(self.int()?).ok()
    }

    /// A string that is short enough to be a key or a file name.
    pub fn name(self) -> Option<&'a str> {
        self.text().filter(|text| text.len() <= MOST_NAME)
    }

    /// A shape or an offset: a tuple, a list or a `torch.Size`.
    pub fn sizes(self) -> Option<Vec<usize>> {
        let tuple = match self.call() {
            Some(("Size", args)) => args.element(0)?,
            _ => self,
        };
        tuple.elements().filter(|sizes| sizes.len() <= MOST_AXES)?.map(Self::size).collect()
    }

    /// The value as JSON. An object with fields becomes a JSON object, and whatever else JSON lacks
    /// a string that describes it, such as `torch.bfloat16` or `AttnBackend(5)`.
    pub fn to_json(self) -> Result<Json> {
        let mut budget = MOST_JSON_BYTES;
        self.json(0, &mut budget)
            .ok_or_else(|| past_limit(format!("it expands to more than {MOST_JSON_BYTES} bytes")))
    }

    fn json(self, depth: usize, budget: &mut usize) -> Option<Json> {
        let global = self.global().map_or(0, |(module, name)| module.len() + name.len());
        let callee = self.call().map_or(0, |call| call.0.len());
        let text = self.text().map_or(0, str::len) + global + callee;
        *budget = budget.checked_sub(2 * size_of::<Json>() + text)?;
        let mut inner = |item: Self| item.json(depth + 1, budget);
        let fields = self.entries().or_else(|| self.state()?.entries());
        Some(if let Some(int) = self.int() {
            int.into()
        } else if let Some(text) = self.text() {
            text.into()
        } else if let Some((module, name)) = self.global() {
            format!("{module}.{name}").into()
        } else if depth == MOST_JSON_DEPTH {
            Json::Null
        } else if let Some(elements) = self.elements() {
            Json::Array(elements.map(inner).collect::<Option<_>>()?)
        } else if let Some(fields) = fields {
            let entry = |(key, value): (Self, Self)| {
                let key = inner(key)?;
                let name = if let Json::String(name) = key { name } else { scalar_text(&key) };
                Some((name, inner(value)?))
            };
            Json::Object(fields.map(entry).collect::<Option<_>>()?)
        } else if let Some((name, args)) = self.call() {
            let args =
                args.elements().into_iter().flatten().take(4).map(inner).collect::<Option<Vec<_>>>()?;
            format!("{name}({})", args.iter().map(scalar_text).collect::<Vec<_>>().join(", ")).into()
        } else {
            match (self.value, self.node()) {
                (Value::Bool(flag), _) => flag.into(),
                (_, Some(Node::Float(float))) if float.is_finite() => (*float).into(),
                (_, Some(Node::Float(float))) => float.to_string().into(),
                _ => Json::Null,
            }
        })
    }
}

fn scalar_text(value: &Json) -> String {
    match value {
        Json::String(text) => text.chars().take(200).collect(),
        Json::Array(_) | Json::Object(_) => "...".into(),
        _ => value.to_string(),
    }
}
