//! Opens and converts large language model checkpoints. Start with [`Model`].

#![warn(missing_docs)]

mod api;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod config;
mod context;
mod describe;
mod device;
mod digest;
mod engine;
mod error;
mod file_names;
mod format;
mod forward;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod glob;
mod gptq;
mod hub;
mod lora;
mod mapping;
mod megatron;
mod model;
mod open;
mod quant;
mod ranks;
mod settings;
mod steps;
mod tensor;
mod verify;

pub use api::{MegatronOptions, Model, Trainer, Written};
pub use context::{Context, Event, Task};
pub use error::{Error, Result};

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct ManualExample;
