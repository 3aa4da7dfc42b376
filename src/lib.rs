#![doc = include_str!("../docs/library.md")]
#![warn(missing_docs)]

mod api;
mod calibrate;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
mod compare;
mod config;
mod context;
mod describe;
mod device;
mod diff;
mod digest;
mod engine;
mod error;
mod format;
mod forward;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod glob;
mod hub;
pub mod job;
#[doc(hidden)]
pub mod live;
mod lora;
mod mapping;
mod megatron;
mod model;
mod open;
mod optimizer;
mod option;
mod quant;
mod ranks;
mod settings;
mod steps;
mod tensor;
mod verify;

pub use api::{Digest, DigestCheck, DigestList, MegatronOptions, Model, Verification, Verify, Written};
pub use context::{Context, Event, Task};
pub use device::Precision;
pub use error::{Error, Result};
pub use job::{Account, Job, Trainer};
