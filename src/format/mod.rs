//! Checkpoint formats: files to tensors, and tensors to plans. They know no model.

pub mod dcp;
mod detect;
pub mod files;
pub mod hf;
pub mod hub;
pub mod legacy;
mod megatron;
pub mod paddle;
pub mod pickle;
pub mod safetensors;
#[cfg(test)]
mod tests;
pub mod torch_dist;
pub mod torch_save;
mod zip;

use std::collections::BTreeSet;
use std::path::PathBuf;

pub use self::detect::{Format, Found, detect};
use crate::checkpoint::Tensors;
use crate::config::Object;

/// What a trainer saved, as whole tensors under the trainer's keys.
#[derive(Clone, Debug, Default)]
pub struct Saved {
    pub tensors: Tensors,
    /// The keys of the `_extra_state` objects.
    pub objects: BTreeSet<String>,
    /// The arguments of a Megatron run.
    pub args: Option<Object>,
    pub iteration: Option<u64>,
    pub set_apart: SetApart,
    /// How many pieces the tensors are stored in.
    pub chunks: usize,
    pub dir: PathBuf,
}

/// What is not the model: optimizer state, RNG state and the like.
#[derive(Clone, Copy, Debug, Default)]
pub struct SetApart {
    pub entries: usize,
    pub bytes: u64,
}
