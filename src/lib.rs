//! Converts, quantizes, merges and verifies large language model checkpoints.

#![allow(dead_code, unused_imports)]

mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod config;
mod device;
mod engine;
mod error;
mod format;
#[cfg(fuzzing)]
pub mod fuzz;
mod gptq;
mod lora;
mod mapping;
mod model;
mod ops;
mod quant;
mod tensor;

pub use error::{Error, Result};
