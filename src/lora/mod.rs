//! LoRA adapters.
//!
//! An [`Adapter`] is a PEFT folder as saved. Laying adapters over a base gives an [`Adapted`] model:
//! the base with whole tensors replaced, and a list of [`Delta`]s for each matrix. A forward pass can
//! run that unmerged; [`Adapted::merged`] adds the two lazily, tile by tile.

mod adapted;
mod bind;
pub mod bridge;
mod delta;
mod experts;
mod held;
mod kernel;
mod keys;
mod paths;
mod replace;
mod settings;
mod unmerged;
mod vocabulary;

pub use self::adapted::{Adapted, Merged};
use self::delta::{Delta, Deltas, Gain};
pub use self::unmerged::Unmerged;
use crate::checkpoint::Tensors;
use crate::config::Object;

/// A PEFT adapter.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// What messages call it.
    pub name: String,
    /// `adapter_config.json`.
    pub config: Object,
    /// Under PEFT's keys.
    pub tensors: Tensors,
    /// The files that were saved beside it, such as a tokenizer.
    pub side_files: Tensors,
}
