//! Named tensors that a model is run on, held against the arguments that it takes.

use std::collections::BTreeMap;
use std::fmt;

use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result, ensure, some_of};
use crate::tensor::{DType, Tensor};

/// The most values in all inputs together. A hundred images of a megapixel have less than a third.
const MOST_VALUES: usize = 1 << 30;
/// The most tokens of a sequence, or patches of all its images.
pub const MOST_ROWS: usize = 1 << 20;

/// The name of the axis that runs over samples.
pub const BATCH: &str = "batch";

/// The length of an axis. Axes of one name must be equally long.
#[derive(Clone, Copy)]
pub enum Length {
    Of(usize),
    Named(&'static str),
}

pub struct Argument {
    name: &'static str,
    shape: Vec<Length>,
    optional: bool,
}

pub struct Inputs {
    tensors: Tensors,
    /// What the model takes, for messages.
    usage: String,
    lengths: BTreeMap<&'static str, usize>,
}

impl Argument {
    pub fn new(name: &'static str, shape: &[Length]) -> Self {
        Self { name, shape: shape.to_vec(), optional: false }
    }

    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Records the named lengths. A single sample may come without its axis.
    fn fits(&self, shape: &[usize], lengths: &mut BTreeMap<&'static str, usize>) -> bool {
        let has_samples = matches!(self.shape.first(), Some(Length::Of(1) | Length::Named(BATCH)));
        let left_out = usize::from(has_samples && shape.len() + 1 == self.shape.len());
        let (wanted, shape) = (&self.shape, [&vec![1; left_out], shape].concat());
        let mut agrees = |(wanted, &found): (&Length, &usize)| match *wanted {
            Length::Of(length) => length == found,
            Length::Named(name) => found > 0 && *lengths.entry(name).or_insert(found) == found,
        };
        wanted.len() == shape.len() && wanted.iter().zip(&shape).all(&mut agrees)
    }
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = |length: &Length| match length {
            Length::Of(length) => length.to_string(),
            Length::Named(name) => name.to_string(),
        };
        write!(f, "{} [{}]", self.name, Vec::from_iter(self.shape.iter().map(word)).join(", "))
    }
}

impl Inputs {
    /// Fails on any name or shape that is not one of the `arguments`.
    pub fn new(tensors: Tensors, arguments: &[Argument]) -> Result<Self> {
        let listed = |optional: bool| {
            let some = arguments.iter().filter(|argument| argument.optional == optional);
            Vec::from_iter(some.map(Argument::to_string)).join(", ")
        };
        let usage = format!("the model takes {}; and optionally {}", listed(false), listed(true));
        let mut inputs = Self { tensors, usage, lengths: BTreeMap::new() };
        match inputs.check(arguments) {
            Ok(()) => Ok(inputs),
            Err(error) => Err(error.hint(inputs.usage)),
        }
    }

    fn check(&mut self, arguments: &[Argument]) -> Result<()> {
        let is_known = |name: &&String| arguments.iter().any(|argument| argument.name == *name);
        let unknown: Vec<&String> = self.tensors.keys().filter(|name| !is_known(name)).collect();
        ensure!(unknown.is_empty(), "the forward pass has no input {}", some_of(unknown));
        for argument in arguments {
            let Some(tensor) = self.tensors.get(argument.name) else {
                ensure!(argument.optional, "the input {} is missing", argument.name);
                continue;
            };
            let (known, shape) = (self.lengths.clone(), tensor.shape());
            if !argument.fits(shape, &mut self.lengths) {
                let given = argument.shape.iter().filter_map(|length| match length {
                    Length::Named(name) => Some(format!(", with {name} = {}", known.get(name)?)),
                    Length::Of(_) => None,
                });
                let (name, given) = (argument.name, String::from_iter(given));
                return Err(Error::new(format!(
                    "{name} has the shape {shape:?}; expected {argument}{given}"
                )));
            }
        }
        let values: usize = self.tensors.values().map(Tensor::elements).sum();
        ensure!(values <= MOST_VALUES, "the inputs hold {values} values, and the limit is {MOST_VALUES}");
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// That of the axes of this name, or 0 if no input has one.
    pub fn length(&self, name: &str) -> usize {
        self.lengths.get(name).copied().unwrap_or(0)
    }

    fn tensor(&self, name: &str) -> Result<&Tensor> {
        let missing = || Error::new(format!("the input {name} is missing")).hint(&self.usage);
        self.tensors.get(name).ok_or_else(missing)
    }

    pub fn floats(&self, name: &str) -> Result<Vec<f32>> {
        let tensor = self.tensor(name)?;
        ensure!(tensor.dtype().is_float(), "{name} is {}; expected floats", tensor.dtype());
        let values = tensor.to_f32().context(name)?;
        ensure!(values.iter().all(|value| value.is_finite()), "{name} holds NaN or infinity");
        Ok(values)
    }

    pub fn integers(&self, name: &str) -> Result<Vec<i64>> {
        let tensor = self.tensor(name)?;
        match tensor.dtype() {
            DType::Bool | DType::U8 => Ok(tensor.to_bytes()?.into_iter().map(i64::from).collect()),
            dtype if dtype.is_index() => tensor.to_indices(),
            dtype => Err(Error::new(format!("{name} is {dtype}; expected int64 or int32"))),
        }
    }

    /// Counts, each from 1 to [`MOST_ROWS`].
    pub fn sizes(&self, name: &str) -> Result<Vec<usize>> {
        let size = |number: i64| {
            let size = usize::try_from(number).ok().filter(|size| (1..=MOST_ROWS).contains(size));
            size.with_context(|| format!("{name} holds {number}; expected sizes from 1 to {MOST_ROWS}"))
        };
        self.integers(name)?.into_iter().map(size).collect()
    }

    /// Zeros and ones of any type.
    pub fn mask(&self, name: &str) -> Result<Vec<bool>> {
        let values = match self.tensor(name)?.dtype().is_float() {
            true => self.floats(name)?,
            false => self.integers(name)?.into_iter().map(|number| number as f32).collect(),
        };
        ensure!(values.iter().all(|value| [0.0, 1.0].contains(value)), "{name} must hold only 0 and 1");
        Ok(values.into_iter().map(|value| value == 1.0).collect())
    }
}
