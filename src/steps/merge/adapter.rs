//! Reads an adapter's folder.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{beside, bridge, diffusion, paddle, state_dict};
use crate::checkpoint::Tensors;
use crate::config::{Object, parse_json};
use crate::error::{AddContext, Result, bail, ensure, some_of};
use crate::format::hf::{self, ADAPTER_CONFIG, ADAPTER_WEIGHTS, Folder, PICKLED_ADAPTER_WEIGHTS};
use crate::hub;
use crate::lora::{Adapter, is_tokenizer_file};
use crate::open::{Model, OpenOptions};

/// A PEFT adapter, or a trainer's restated for `base`. `source` may be a Hub id.
/// `all` are the adapters that are merged with it.
pub fn read_adapter(source: &Path, all: &[PathBuf], base: &Model, options: &OpenOptions) -> Result<Adapter> {
    let name = source.display().to_string();
    let is_diffusion = base.checkpoint.config.is_diffusers();
    ensure!(is_diffusion || !source.is_file(), "{name} is not a folder"; "give the folder that holds it");
    let folder = hub::find(source, options.download)?;
    if is_diffusion && let Some(adapter) = diffusion::read(&folder, base).context(&name)? {
        return Ok(Adapter { name, ..adapter });
    }
    if folder.has(ADAPTER_CONFIG) {
        let config = read_config(&folder).with_context(|| format!("{name}: {ADAPTER_CONFIG}"))?;
        let (tensors, tokenizer) = (read_tensors(&folder)?, hf::read_side_files(&folder, is_tokenizer_file)?);
        let mut adapter = Adapter { name: name.clone(), config, tensors, tokenizer, ..Adapter::default() };
        beside::read(&folder, base, all, &mut adapter).context(name)?;
        return Ok(adapter);
    }
    if folder.has(paddle::CONFIG) {
        return paddle::read(&folder, base).context(name);
    }
    if bridge::is_bridge_adapter(&folder.path) {
        let mut adapter =
            bridge::read(&folder.path, base.mapped()?, &base.checkpoint, options).context(name)?;
        // zoo made this list from the tensors, and it cannot say that only some layers have factors.
        adapter.config.remove("target_modules");
        return Ok(adapter);
    }
    if let Some(wrapped) = state_dict::read(&folder.path).context(&name)? {
        return Ok(wrapped.adapter);
    }
    let mut below = folder.names()?;
    below.retain(|name| folder.path.join(name).join(ADAPTER_CONFIG).exists());
    ensure!(below.is_empty(), "{name} has no {ADAPTER_CONFIG}"; "give one of its folders: {}", some_of(below));
    bail!(
        "{name} has no {ADAPTER_CONFIG}";
        "give a folder that PEFT saved, or a LoRA checkpoint of Megatron-Bridge, verl or PaddleFormers"
    )
}

pub(super) fn read_config(folder: &Folder) -> Result<Object> {
    match parse_json(&folder.read(ADAPTER_CONFIG)?)? {
        Value::Object(config) => Ok(config),
        _ => bail!("expected a JSON object"),
    }
}

fn read_tensors(folder: &Folder) -> Result<Tensors> {
    let name = if folder.has(ADAPTER_WEIGHTS) { ADAPTER_WEIGHTS } else { PICKLED_ADAPTER_WEIGHTS };
    ensure!(
        folder.has(name),
        "{folder} has neither {ADAPTER_WEIGHTS} nor {PICKLED_ADAPTER_WEIGHTS}"; "copy or download the adapter again"
    );
    beside::read_tensors(folder, name)
}
