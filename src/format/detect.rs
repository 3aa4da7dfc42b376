//! Tells a folder's format from the names in it.

use std::fmt;
use std::path::{Path, PathBuf};

use super::files::names_in;
use super::megatron::{TRACKER, tracked};
use super::{dcp, hf, torch_dist};
use crate::error::{Error, Result, bail, ensure, some_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Safetensors or `pytorch_model*.bin` files, or a config alone.
    HuggingFace,
    TorchDist,
    /// Megatron's `mp_rank_*` folders.
    Legacy,
    /// A PyTorch distributed checkpoint that Megatron did not write.
    Dcp,
    Paddle,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::HuggingFace => "hf",
            Self::TorchDist => "torch_dist",
            Self::Legacy => "legacy",
            Self::Dcp => "dcp",
            Self::Paddle => "paddle",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Found {
    pub format: Format,
    /// The folder that holds the weights, which may lie below the one given.
    pub dir: PathBuf,
}

/// Finds the checkpoint in a folder. A damaged one is still recognised, so that its reader can say
/// what is missing.
pub fn detect(path: &Path) -> Result<Found> {
    ensure!(path.exists(), "{} does not exist", path.display());
    ensure!(path.is_dir(), "{} is not a folder", path.display(); "give the folder that holds it");
    let names = names_in(path)?;
    if let Some(found) = weights_in(path, &names)? {
        return Ok(found);
    }
    let steps: Vec<_> = names.iter().filter(|name| is_step(name) && path.join(name).is_dir()).collect();
    let dir = match steps.as_slice() {
        _ if names.iter().any(|name| name == TRACKER) => tracked(path)?,
        [only] => path.join(only),
        [_, ..] => bail!(
            "{} holds several checkpoints ({}) and no {TRACKER}", path.display(), some_of(&steps);
            "give the folder of the one to read"
        ),
        [] if names.iter().any(|name| name == hf::CONFIG) => {
            return Ok(Found { format: Format::HuggingFace, dir: path.into() });
        }
        [] => path.into(),
    };
    let names = names_in(&dir)?;
    weights_in(&dir, &names)?.ok_or_else(|| no_checkpoint(&dir, &names))
}

fn no_checkpoint(dir: &Path, names: &[String]) -> Error {
    let looks_right =
        |names: Vec<String>| format_of(&names).is_some() || names.iter().any(|name| name == TRACKER);
    let below: Vec<_> =
        names.iter().filter(|name| names_in(&dir.join(name)).is_ok_and(looks_right)).collect();
    let error = Error::new(format!("{} holds no checkpoint", dir.display()));
    if !below.is_empty() {
        return error.hint(format!("give one of its folders: {}", some_of(below)));
    }
    error.hint(
        "give a Hugging Face folder, a Megatron root, `release` or `iter_N` folder, \
         or a PyTorch or Paddle distributed checkpoint",
    )
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether a trainer gives this name to the folder of one save.
fn is_step(name: &str) -> bool {
    let numbered = |prefix: &&str| name.strip_prefix(prefix).is_some_and(is_number);
    name == "release" || ["iter_", "step-", "checkpoint-"].iter().any(numbered)
}

/// Whether this is `0.metadata`, `1_0.distcp` or `1_0.safetensors`.
fn is_paddle_file(name: &str) -> bool {
    match name.split_once('.') {
        Some((id, "metadata")) => is_number(id),
        Some((stem, "distcp" | "safetensors")) => {
            stem.split_once('_').is_some_and(|(rank, id)| is_number(rank) && is_number(id))
        }
        _ => false,
    }
}

pub(super) fn format_of(names: &[String]) -> Option<Format> {
    let any = |test: &dyn Fn(&str) -> bool| names.iter().any(|name| test(name));
    let has = |wanted: &str| any(&|name| name == wanted);
    let is_dcp = has(dcp::METADATA) || any(&|name| name.starts_with("__") && name.ends_with(".distcp"));
    let is_hf = |name: &str| {
        let name = name.strip_suffix(".index.json").unwrap_or(name);
        name.ends_with(".safetensors") || (name.starts_with("pytorch_model") && name.ends_with(".bin"))
    };
    Some(if has(torch_dist::COMMON) || (is_dcp && has(torch_dist::BACKENDS)) {
        Format::TorchDist
    } else if any(&is_paddle_file) {
        Format::Paddle
    } else if any(&is_hf) && (has(hf::CONFIG) || !is_dcp) {
        Format::HuggingFace
    } else if is_dcp {
        Format::Dcp
    } else if any(&|name| name.starts_with("mp_rank_")) {
        Format::Legacy
    } else {
        return None;
    })
}

/// The weights in this folder, or in the one below it where trainers keep the model apart.
fn weights_in(dir: &Path, names: &[String]) -> Result<Option<Found>> {
    if let Some(format) = format_of(names) {
        return Ok(Some(Found { format, dir: dir.into() }));
    }
    for dir in ["model", "model_state", "pytorch_model_fsdp_0"].map(|name| dir.join(name)) {
        if dir.is_dir()
            && let Some(format @ (Format::Dcp | Format::Paddle)) = format_of(&names_in(&dir)?)
        {
            return Ok(Some(Found { format, dir }));
        }
    }
    Ok(None)
}
