//! Checkpoints that hold a PyTorch module's *state dict*: its tensors under the names that they have in memory.
//!
//! Each trainer cuts those tensors among its ranks in its own way, and each reader here joins the pieces
//! lazily. All of them give a [`Saved`] with whole tensors.

mod dtensor;
mod rank_files;
mod shards;
mod verl;
mod zero;

use std::path::Path;

pub(super) use self::shards::is_shard;
pub use self::shards::missing_shards;
pub(super) use self::verl::is_verl_file;
pub(super) use self::zero::is_zero_file;
use super::{Format, Saved, dcp};
use crate::checkpoint::Tensors;
use crate::error::{Result, bail, ensure};

/// What `torch.compile`, activation checkpointing and FSDP add to the names of a module's tensors.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
/// What DDP puts before every name.
const DDP_PREFIX: &str = "module.";

/// Reads a folder of one of the formats for which [`Format::is_state_dict`] holds.
pub fn read(format: Format, dir: &Path) -> Result<Saved> {
    let mut saved = match format {
        Format::Dcp | Format::FsdpDtensor => dcp::read_model(dir)?,
        Format::DcpSafetensors => shards::read(dir)?,
        Format::Verl => verl::read(dir)?,
        Format::DeepSpeed => zero::read(dir)?,
        _ => bail!("{} holds no state dict: its format is {format}", dir.display()),
    };
    saved.tensors = unwrapped(saved.tensors)?;
    saved.dir = dir.into();
    Ok(saved)
}

/// Drops the wrappers' words: `module._orig_mod.lm_head.weight` becomes `lm_head.weight`.
fn unwrapped(tensors: Tensors) -> Result<Tensors> {
    let is_wrapped = |key: &String| WRAPPERS.iter().any(|wrapper| key.contains(wrapper));
    let from_ddp = tensors.keys().all(|key| key.starts_with(DDP_PREFIX));
    if !from_ddp && !tensors.keys().any(is_wrapped) {
        return Ok(tensors);
    }
    let mut plain = Tensors::new();
    for (key, tensor) in tensors {
        let words = key.split('.').skip(usize::from(from_ddp)).filter(|word| !WRAPPERS.contains(word));
        let name = words.collect::<Vec<_>>().join(".");
        ensure!(!plain.contains_key(&name), "two entries are both the tensor {name}");
        plain.insert(name, tensor);
    }
    Ok(plain)
}
