//! Checkpoint formats: files to tensors, and tensors to plans. They know no model.

pub mod dcp;
mod detect;
pub mod files;
pub mod hf;
pub mod hub;
pub mod legacy;
mod locate;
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
use crate::error::some_of;

/// What a trainer saved, as whole tensors under the trainer's keys.
#[derive(Clone, Debug, Default)]
pub struct Saved {
    pub tensors: Tensors,
    /// The keys of the `_extra_state` objects.
    pub objects: BTreeSet<String>,
    /// The arguments of a Megatron run.
    pub args: Option<Object>,
    pub iteration: Option<u64>,
    /// The size of what is not the model: optimizer state, RNG state and the like.
    pub training_state_bytes: u64,
    /// Files of weights in the folder that are not the model's.
    pub unread_files: Vec<String>,
    pub dir: PathBuf,
}

impl Saved {
    pub fn note_on_unread_files(&self) -> Option<String> {
        (!self.unread_files.is_empty()).then(|| {
            let files = some_of(&self.unread_files);
            format!("left behind files of weights that are not listed as the model's: {files}")
        })
    }
}
