//! LoRA adapters.
//!
//! An [`Adapter`] is a PEFT folder as saved. Laying adapters over a base gives an [`Adapted`] model:
//! the base with whole tensors replaced, and low-rank deltas for each matrix. A forward pass can
//! run that unmerged; [`Adapted::merged`] adds the two lazily, tile by tile.

mod adapted;
mod agreement;
mod art;
mod bind;
pub mod bridge;
mod config;
mod delta;
mod diffusion;
mod experts;
mod held;
mod kernel;
mod keys;
pub mod paddle;
mod paths;
mod patterns;
mod renames;
mod replace;
mod scaling;
mod tokenizer;
mod unmerged;
mod vocabulary;

use std::collections::BTreeMap;

pub use self::adapted::{Adapted, Merged};
pub use self::diffusion::LoraFile;
pub use self::keys::whole_module;
pub use self::tokenizer::is_tokenizer_file;
pub use self::unmerged::Unmerged;
pub use self::vocabulary::vocabulary_head;
use crate::checkpoint::Tensors;
use crate::config::Object;

/// A PEFT adapter.
#[derive(Clone, Debug, Default)]
pub struct Adapter {
    /// What messages call it.
    pub name: String,
    /// `adapter_config.json`.
    pub config: Object,
    /// Under PEFT's keys.
    pub tensors: Tensors,
    /// The files of a tokenizer that was saved with it, by their path.
    pub tokenizer: Tensors,
    /// The tensors that its trainer saved whole in other files, by the name of the file.
    pub beside: BTreeMap<String, Tensors>,
    /// Other files that go into the output as they are, by their path.
    pub carried: Tensors,
    /// What was decided for the user in reading it.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}
