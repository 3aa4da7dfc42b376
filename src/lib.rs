//! Converts, quantizes, merges and verifies large language model checkpoints.

#![allow(dead_code, unused_imports)]

mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod config;
mod engine;
mod error;
mod format;
mod ops;
mod tensor;

pub use error::{Error, Result};
