//! Tells a folder's format from the names in it.
//!
//! A run's *root* holds a folder for each saved *step*, and often a *tracker* file that names the latest.
//! The weights lie in the step's folder or just below it. Any of the three may be given.

use std::fmt;
use std::path::{Path, PathBuf};

use super::files::{check_inside, names_in, read_short_text};
use super::megatron::{TRACKER, tracked};
use super::state_dict::{is_shard, is_verl_file, is_zero_file};
use super::{comfyui, dcp, hf, torch_dist, unread};
use crate::error::{AddContext, Error, Result, bail, ensure, some_of};

/// verl's steps. It shares Megatron's tracker.
const VERL_STEP: &str = "global_step_";
/// The trackers that hold a folder's name: DeepSpeed's, and Automodel's where links cannot be made.
const NAMING_TRACKERS: [&str; 2] = ["latest", "LATEST.txt"];
/// Automodel's link to its latest step.
const LATEST_LINK: &str = "LATEST";
/// Where trainers keep the model apart from the rest of a step.
const MODEL_FOLDERS: [&str; 10] = [
    "model",
    "model_state",
    "pytorch_model_fsdp_0",
    "pytorch_model",
    "sharded",
    "actor",
    "dist_ckpt",
    "model/dist_ckpt",
    "actor/dist_ckpt",
    "actor/model/dist_ckpt",
];
/// Where verl keeps a whole model. By default, its Megatron backend saves the weights nowhere else.
const HF_FOLDERS: [&str; 4] =
    ["huggingface", "model/huggingface", "actor/huggingface", "actor/model/huggingface"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Safetensors or `pytorch_model*.bin` files, or a config alone. Also diffusers' folders.
    HuggingFace,
    TorchDist,
    /// Megatron's `mp_rank_*` folders.
    Legacy,
    /// Megatron-FSDP's. Its files are those of [`Format::Dcp`], so only opening one tells them apart.
    FsdpDtensor,
    /// A plain PyTorch distributed checkpoint.
    Dcp,
    /// The same in safetensors files, with no `.metadata`.
    DcpSafetensors,
    /// verl's files of FSDP ranks.
    Verl,
    DeepSpeed,
    Paddle,
    /// A diffusion model in one safetensors file.
    Comfyui,
}

impl Format {
    /// Whether it holds a PyTorch module's own state dict, which [`super::state_dict`] reads.
    pub fn is_state_dict(self) -> bool {
        matches!(self, Self::Dcp | Self::DcpSafetensors | Self::Verl | Self::DeepSpeed)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::HuggingFace => "hf",
            Self::TorchDist => "torch_dist",
            Self::Legacy => "legacy",
            Self::FsdpDtensor => "fsdp_dtensor",
            Self::Dcp => "dcp",
            Self::DcpSafetensors => "dcp_safetensors",
            Self::Verl => "verl",
            Self::DeepSpeed => "deepspeed",
            Self::Paddle => "paddle",
            Self::Comfyui => "comfyui",
        })
    }
}

#[derive(Clone, Debug)]
pub struct Found {
    pub format: Format,
    /// The folder that holds the weights, which may lie below the one given. Or the single file.
    pub dir: PathBuf,
}

/// Finds the checkpoint in a folder. A damaged one is still recognised, so that its reader can say
/// what is missing.
pub fn detect(path: &Path) -> Result<Found> {
    ensure!(path.exists(), "{} does not exist", path.display());
    if path.is_file() && comfyui::is_single_file(path) {
        return Ok(Found { format: Format::Comfyui, dir: path.into() });
    }
    if !path.is_dir() {
        unread::refuse(path, &Vec::from_iter(path.file_name().map(|name| name.to_string_lossy().into())))?;
        bail!("{} is not a folder", path.display(); "give the folder that holds it");
    }
    let mut dir = path.to_owned();
    if hf::is_pipeline(&path.into()) {
        return Ok(Found { format: Format::HuggingFace, dir });
    }
    // transformers' Trainer keeps DeepSpeed's root within a step of its own: `checkpoint-5/global_step5`.
    for _ in 0..2 {
        let names = names_in(&dir)?;
        if let Some(found) = weights_in(&dir, &names)? {
            return Ok(found);
        }
        match step_in(&dir, &names)? {
            Some(step) => dir = step,
            None if dir == path && names.iter().any(|name| name == hf::CONFIG) => {
                return Ok(Found { format: Format::HuggingFace, dir });
            }
            None => break,
        }
    }
    let names = names_in(&dir)?;
    if let Some(found) = weights_in(&dir, &names)? {
        return Ok(found);
    }
    unread::refuse(&dir, &names)?;
    Err(no_checkpoint(&dir, &names))
}

/// The step that a root's tracker selects, or else its only one.
fn step_in(root: &Path, names: &[String]) -> Result<Option<PathBuf>> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let steps: Vec<_> = names.iter().filter(|name| is_step(name) && root.join(name).is_dir()).collect();
    if has(TRACKER) {
        let is_verls = !steps.is_empty() && steps.iter().all(|step| step.starts_with(VERL_STEP));
        return if is_verls { named_by(root, TRACKER, VERL_STEP) } else { tracked(root) }.map(Some);
    }
    if let Some(tracker) = NAMING_TRACKERS.into_iter().find(|name| has(name) && root.join(name).is_file()) {
        return match named_by(root, tracker, "") {
            // A model's folder was published with its tracker, and without the step.
            Err(_) if has(hf::CONFIG) => Ok(None),
            step => step.map(Some),
        };
    }
    if has(LATEST_LINK) {
        let link = root.join(LATEST_LINK);
        ensure!(link.is_dir(), "{} leads to no folder", link.display(); "give the folder of the step to read");
        return Ok(Some(link));
    }
    ensure!(
        steps.len() < 2,
        "{} holds several checkpoints ({}) and no {TRACKER}", root.display(), some_of(&steps);
        "give the folder of the one to read"
    );
    Ok(steps.first().map(|only| root.join(only)))
}

/// The numbered saves in a run's root, oldest first. One after the tracker's is still being written.
pub fn saves_in(root: &Path) -> Result<Vec<PathBuf>> {
    let number = |name: &str| name.rsplit(|c: char| !c.is_ascii_digit()).next()?.parse::<u64>().ok();
    let names = names_in(root)?;
    let tracked = if names.iter().any(|name| is_tracker(name)) { step_in(root, &names)? } else { None };
    let last = tracked.and_then(|step| number(step.canonicalize().ok()?.file_name()?.to_str()?));
    let steps = names.iter().filter(|name| is_step(name) && root.join(name).is_dir());
    let mut saves: Vec<(u64, PathBuf)> =
        steps.filter_map(|name| Some((number(name)?, root.join(name)))).collect();
    saves.retain(|(number, _)| last.is_none_or(|last| *number <= last));
    saves.sort();
    Ok(saves.into_iter().map(|(_, save)| save).collect())
}

/// The folder whose name is `prefix` and the text of a tracker.
fn named_by(root: &Path, tracker: &str, prefix: &str) -> Result<PathBuf> {
    let tracker = root.join(tracker);
    let name = format!("{prefix}{}", read_short_text(&tracker)?);
    check_inside(&name).context(tracker.display())?;
    if !root.join(&name).is_dir() {
        let cause = format!("{} selects the folder {name:.200}, which is missing", tracker.display());
        return Err(Error::damaged(cause).hint("give the folder of the step to read"));
    }
    Ok(root.join(name))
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
        "give a Hugging Face folder, a Megatron root, `release` or `iter_N` folder, a save of verl or DeepSpeed, \
         or a PyTorch or Paddle distributed checkpoint",
    )
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether a trainer gives this name to the folder of one save.
fn is_step(name: &str) -> bool {
    let numbered = |prefix: &&str| name.strip_prefix(prefix).is_some_and(is_number);
    let of_an_epoch = name.strip_prefix("epoch_").and_then(|rest| rest.split_once("_step_"));
    name == "release"
        || ["iter_", "step-", "checkpoint-", "global_step", VERL_STEP].iter().any(numbered)
        || of_an_epoch.is_some_and(|(epoch, step)| is_number(epoch) && is_number(step))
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
        let is_safetensors = name.ends_with(".safetensors") && !is_shard(name);
        is_safetensors || (name.starts_with("pytorch_model") && name.ends_with(".bin"))
    };
    Some(if has(torch_dist::COMMON) || (is_dcp && has(torch_dist::BACKENDS)) {
        Format::TorchDist
    } else if any(&is_paddle_file) {
        Format::Paddle
    } else if any(&is_hf) && (has(hf::CONFIG) || !is_dcp) {
        Format::HuggingFace
    } else if is_dcp {
        Format::Dcp
    } else if any(&is_shard) {
        Format::DcpSafetensors
    } else if any(&is_verl_file) {
        Format::Verl
    } else if any(&is_zero_file) {
        Format::DeepSpeed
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
    let is_sharded = |format| !matches!(format, Format::HuggingFace | Format::Legacy);
    let sharded = first_below(dir, names, &MODEL_FOLDERS, is_sharded)?;
    if sharded.is_some() || names.iter().any(|name| name == hf::CONFIG) {
        return Ok(sharded.map(|found| whole_model_beside(&found).unwrap_or(found)));
    }
    // A root's `huggingface` is not one of its steps, and may be the model that the run started from.
    if names.iter().any(|name| is_step(name) || is_tracker(name)) {
        return Ok(None);
    }
    first_below(dir, names, &HF_FOLDERS, |format| format == Format::HuggingFace)
}

/// In older versions of verl, `dist_ckpt` may have only the optimizer, and `huggingface` beside it the weights.
fn whole_model_beside(Found { format, dir }: &Found) -> Option<Found> {
    let beside = dir.with_file_name("huggingface");
    let is_it = *format == Format::TorchDist
        && dir.ends_with("dist_ckpt")
        && format_of(&names_in(&beside).ok()?) == Some(Format::HuggingFace)
        // The optimizer's keys may repeat those of the weights, but not the modules' states.
        && !dcp::mentions(dir, "._extra_state").ok()?;
    is_it.then_some(Found { format: Format::HuggingFace, dir: beside })
}

fn is_tracker(name: &str) -> bool {
    [TRACKER, LATEST_LINK].contains(&name) || NAMING_TRACKERS.contains(&name)
}

/// The first of some `folders` within `dir` that holds weights of a wanted format.
fn first_below(
    dir: &Path,
    names: &[String],
    folders: &[&str],
    is_wanted: impl Fn(Format) -> bool,
) -> Result<Option<Found>> {
    for below in folders {
        let top = below.split('/').next().unwrap_or(below);
        let dir = dir.join(below);
        if !names.iter().any(|name| name == top) || !dir.is_dir() {
            continue;
        }
        if let Some(format) = format_of(&names_in(&dir)?).filter(|format| is_wanted(*format)) {
            return Ok(Some(Found { format, dir }));
        }
    }
    Ok(None)
}
