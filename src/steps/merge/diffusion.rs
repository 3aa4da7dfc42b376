//! Finds and reads the one file of a diffusion model's LoRA.

use std::path::Path;

use super::adapter::read_config;
use crate::error::{AddContext, Result, bail, ensure, some_of};
use crate::format::comfyui::is_single_file;
use crate::format::hf::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Folder, PICKLED_ADAPTER_WEIGHTS};
use crate::format::{self, safetensors};
use crate::lora::{Adapter, LoraFile};
use crate::open::Model;

/// What diffusers' `save_lora_weights` writes.
const USUAL_FILE: &str = "pytorch_lora_weights.safetensors";

/// `source` is the file or its folder. None for a folder that PEFT saved, and for a trainer's checkpoint.
pub fn read(source: &Folder, base: &Model) -> Result<Option<Adapter>> {
    let Some((folder, name)) = find(source)? else { return Ok(None) };
    let file = folder.open(&name)?;
    let tensors = safetensors::read(file.clone())?;
    let header = safetensors::all_metadata(file.as_ref())?;
    let beside =
        folder.has(ADAPTER_CONFIG).then(|| read_config(&folder).context(ADAPTER_CONFIG)).transpose()?;
    let layout = base.mapped.as_ref().ok().map(|mapped| &mapped.layout);
    LoraFile { tensors, header, beside }.restate(&base.checkpoint.tensors, layout).map(Some)
}

fn find(source: &Folder) -> Result<Option<(Folder, String)>> {
    let path = &source.path;
    if let Some((folder, name)) = path.parent().zip(path.file_name()).filter(|_| path.is_file()) {
        ensure!(is_single_file(path), "it is not a safetensors file"; "save the LoRA as one");
        return Ok(Some((Folder::from(folder), name.to_string_lossy().into())));
    }
    let is_pefts = (source.has(ADAPTER_WEIGHTS) || source.has(PICKLED_ADAPTER_WEIGHTS))
        && read_config(source).is_ok_and(|config| config.contains_key("peft_type"));
    if is_pefts || format::detect(path).is_ok_and(|found| found.format.is_state_dict()) {
        return Ok(None);
    }
    let mut files = source.names()?;
    files.retain(|name| is_single_file(Path::new(name)));
    match files.as_slice() {
        [] => Ok(None),
        [only] => Ok(Some((source.clone(), only.clone()))),
        _ if source.has(USUAL_FILE) => Ok(Some((source.clone(), USUAL_FILE.into()))),
        _ => bail!("it holds several files: {}", some_of(&files); "give the one to merge"),
    }
}
