//! Opens and converts large language model checkpoints. Start with [`Model`].

#![warn(missing_docs)]

mod api;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod config;
mod device;
mod engine;
mod error;
mod file_names;
mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod glob;
mod gptq;
mod lora;
mod mapping;
mod model;
mod ops;
mod quant;
mod settings;
mod tensor;

pub use api::{MegatronOptions, Model, Trainer, Written};
pub use error::{Error, Result};

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct ManualExample;
