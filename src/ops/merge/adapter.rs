//! Reads an adapter's folder.

use std::path::Path;

use serde_json::Value;

use super::bridge;
use crate::checkpoint::Tensors;
use crate::config::parse_json;
use crate::error::{Context, Result, bail, ensure, some_of};
use crate::format::hf::{Folder, Need, is_side_file};
use crate::format::{safetensors, torch_save};
use crate::lora::Adapter;
use crate::ops::open::Model;
use crate::tensor::Tensor;

pub const CONFIG: &str = "adapter_config.json";
pub const WEIGHTS: &str = "adapter_model.safetensors";
const PICKLED_WEIGHTS: &str = "adapter_model.bin";
const LONGEST_CONFIG: usize = 64 << 20;

/// A PEFT adapter, or one of Megatron-Bridge's restated for `base`. `source` may be a Hub id.
pub fn read_adapter(source: &Path, base: &Model, need: Need) -> Result<Adapter> {
    let is_own_file =
        source.is_file() && [CONFIG, WEIGHTS, PICKLED_WEIGHTS].iter().any(|name| source.ends_with(name));
    ensure!(!is_own_file, "{} is not a folder", source.display(); "give the folder that holds it");
    let folder = Folder::find(source, need)?;
    let name = source.display().to_string();
    if !folder.has(CONFIG) {
        if bridge::is_bridge_adapter(&folder.path) {
            return bridge::read(&folder.path, base.mapped()?, &base.checkpoint).context(name);
        }
        let mut below = folder.names()?;
        below.retain(|name| folder.path.join(name).join(CONFIG).exists());
        ensure!(below.is_empty(), "{name} has no {CONFIG}"; "give one of its folders: {}", some_of(below));
        bail!("{name} has no {CONFIG}"; "give a folder that PEFT saved, or a LoRA checkpoint of Megatron-Bridge");
    }
    let Value::Object(config) =
        parse_json(&text(&folder, CONFIG)?).with_context(|| format!("{name}: {CONFIG}"))?
    else {
        bail!("{name}: {CONFIG} is not a JSON object");
    };
    let tensors = match [WEIGHTS, PICKLED_WEIGHTS].map(|file| folder.has(file)) {
        [true, _] => safetensors::read(folder.open(WEIGHTS)?)?,
        [_, true] => torch_save::read_state_dict(folder.open(PICKLED_WEIGHTS)?)?,
        _ => {
            bail!("{name} has neither {WEIGHTS} nor {PICKLED_WEIGHTS}"; "copy or download the adapter again")
        }
    };
    let mut side_files = Tensors::new();
    for file in folder.names()? {
        if is_side_file(&file) && !folder.path.join(&file).is_dir() {
            side_files.insert(file.clone(), Tensor::from_source(folder.open(&file)?));
        }
    }
    Ok(Adapter { name, config, tensors, side_files })
}

pub fn text(folder: &Folder, name: &str) -> Result<Vec<u8>> {
    let file = Tensor::from_source(folder.open(name)?);
    ensure!(file.bytes() <= LONGEST_CONFIG, "{folder}/{name} passes the limit of {LONGEST_CONFIG} bytes");
    file.to_bytes()
}
