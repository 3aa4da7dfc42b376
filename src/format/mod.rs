//! Checkpoint formats: files to tensors, and tensors to plans. They know no model.
//!
//! [`detect()`] tells a folder's [`Format`]. Each format has a reader, which gives lazy tensors (a
//! trainer's as [`Saved`]), and most have a `plan` of the files to write. [`pickle`], [`torch_save`] and
//! `zip` are the containers that several formats share.

pub mod bridge;
pub mod comfyui;
pub mod dcp;
pub mod delta;
mod detect;
pub mod file_names;
pub mod files;
pub mod fsdp_dtensor;
pub mod hf;
pub mod legacy;
mod megatron;
mod output_file;
mod packer;
pub mod paddle;
mod phases;
pub mod pickle;
pub mod replace;
pub mod safetensors;
pub mod state_dict;
#[cfg(test)]
mod tests;
pub mod torch_dist;
pub mod torch_save;
mod unread;
mod zip;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

pub use self::detect::{Format, Found, detect, saves_in};
pub use self::output_file::check_output_file;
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
    /// The per-rank files that `tensors` were joined from.
    pub ranks: Option<Arc<legacy::Ranks>>,
    pub iteration: Option<u64>,
    /// The size of what is not the model: optimizer state, RNG state and the like.
    pub training_state_bytes: u64,
    /// The files of a Hugging Face folder that are no part of the model.
    pub left_behind: hf::LeftBehind,
    pub dir: PathBuf,
    /// What the reader chose for its user, such as the actor where there is also a critic.
    pub notes: Vec<String>,
    /// The settings of the adapter among `tensors`, once it has been merged.
    pub adapter_config: Option<Object>,
    /// Whether it has no config, so that some settings were taken to be the defaults.
    pub has_assumed_config: bool,
}

impl Saved {
    /// What a run that loads only these tensors will be without.
    pub fn note_on_training_state(&self) -> String {
        let iteration = self.iteration.filter(|&iteration| iteration > 0);
        let iteration = iteration.map_or(String::new(), |iteration| format!(" ({iteration})"));
        format!(
            "only the weights are written: the iteration{iteration} and any optimizer, scheduler and RNG state \
             are left behind, so a run that loads this starts at iteration 0 with a new optimizer"
        )
    }
}
