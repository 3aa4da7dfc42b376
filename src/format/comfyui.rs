//! ComfyUI's form of a diffusion model: one safetensors file, with no config and no side files.

use std::path::Path;

use serde_json::json;

use super::{Saved, safetensors};
use crate::checkpoint::{Tensors, leaf_of, parents_of};
use crate::config::Config;
use crate::engine::Plan;
use crate::error::{AddContext, Result, bail, ensure, some_of};
use crate::tensor::{DType, FileSource};

/// What some files have before each name.
const PREFIX: &str = "model.diffusion_model.";
/// The key of the header under which zoo keeps `config.json`. Other programs pass over it.
const CONFIG_KEY: &str = "zoo_config";
/// The one file of a plan. The job gives it its name.
pub const PLANNED_FILE: &str = "model.safetensors";

pub fn is_single_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "safetensors")
}

/// The tensors as the file names them.
pub fn read(file: &Path) -> Result<Saved> {
    let source = FileSource::open(file)?;
    let mut saved =
        Saved { tensors: safetensors::read(source.clone())?, dir: file.into(), ..Saved::default() };
    // Some writers store other values than texts. Such a header has no config of ours either.
    let mut entries = safetensors::all_metadata(source.as_ref()).unwrap_or_default();
    entries.retain(|key, _| key != "format" && key != CONFIG_KEY);
    if !entries.is_empty() {
        saved.notes.push(format!("no output gets the entries of its header: {}", some_of(entries.keys())));
    }
    Ok(saved)
}

/// The config of a file that zoo wrote.
pub fn read_config(file: &Path) -> Result<Option<Config>> {
    let text = safetensors::metadata(FileSource::open(file)?.as_ref(), CONFIG_KEY).unwrap_or_default();
    text.map(|text| Config::parse(text.as_bytes()).context("the config in its header")).transpose()
}

/// The tensors without their prefix. Fails unless they are one model in plain floats.
pub fn unwrapped(tensors: &Tensors) -> Result<Tensors> {
    refuse_quantized(tensors)?;
    if !tensors.keys().any(|name| name.starts_with(PREFIX)) {
        return Ok(tensors.clone());
    }
    let others = tensors.keys().filter(|name| !name.starts_with(PREFIX));
    let mut others: Vec<&str> = others.map(|name| parents_of(name).next().unwrap_or(name)).collect();
    others.dedup();
    ensure!(
        others.is_empty(),
        "it holds more than the diffusion model: {}", some_of(others);
        "give a file with the diffusion model alone, or diffusers' folder"
    );
    Ok(tensors.iter().map(|(name, tensor)| (name[PREFIX.len()..].to_owned(), tensor.clone())).collect())
}

fn refuse_quantized(tensors: &Tensors) -> Result<()> {
    let of_type = |dtypes: &[DType]| tensors.iter().find(|(_, tensor)| dtypes.contains(&tensor.dtype()));
    let marker = tensors.keys().find(|name| ["comfy_quant", "scaled_fp8"].contains(&leaf_of(name)));
    let (form, name) = match (of_type(&[DType::I8]), of_type(&[DType::F8E4M3, DType::F8E5M2]), marker) {
        (Some((name, _)), _, Some(_)) => ("ComfyUI's INT8 form, whose rows may be rotated (ConvRot)", name),
        (_, Some((name, _)), _) => ("FP8 in a single file", name),
        (_, _, Some(name)) => ("one of ComfyUI's quantized forms", name),
        _ => return Ok(()),
    };
    bail!("{name} is in {form}, which zoo does not read"; "give the file in bf16, or the model's folder")
}

pub fn plan(tensors: &Tensors, config: Option<&Config>) -> Plan {
    let mut metadata = json!({"format": "pt"});
    if let Some(config) = config {
        metadata[CONFIG_KEY] = String::from_utf8_lossy(config.bytes()).into();
    }
    Plan { files: vec![safetensors::plan_file_with(PLANNED_FILE, tensors, &metadata)] }
}
