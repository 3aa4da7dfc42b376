//! A model as every transform takes and returns it.

mod tensors;

pub use self::tensors::Tensors;
use crate::config::Config;

/// The most ranks that a checkpoint is read or written for, and so the largest parallel size.
pub const MAX_RANKS: usize = 1 << 16;

/// Tensors under their Hugging Face names, the config, and the files that travel with them.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub tensors: Tensors,
    pub config: Config,
    /// The tokenizer, chat template and the like: bytes by relative path. Never `config.json`.
    pub side_files: Tensors,
}

/// The module that holds a tensor: its name without the last part.
pub fn module_of(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(module, _)| module)
}

/// The last part of a dotted name: `q_proj` of `layers.0.q_proj`.
pub fn leaf_of(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// The modules above a name, outermost first: `a` and `a.b` for `a.b.c`.
pub fn parents_of(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[..dot])
}
