//! Megatron-Bridge's LoRA checkpoints: read for a base, or exported for PEFT.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::adapter::{CONFIG, WEIGHTS, text};
use crate::checkpoint::Checkpoint;
use crate::engine::{Plan, PlannedFile};
use crate::error::{Context, Result, bail, ensure};
use crate::format::hf::Folder;
use crate::format::{self, Format, safetensors, torch_dist};
use crate::lora::Adapter;
use crate::lora::bridge::{self, MARK, Run};
use crate::mapping::{LayerKeys, Setting, Target};
use crate::ops::open::origin::Origin;
use crate::ops::open::{Mapped, OpenOptions};

const RUN_CONFIG: &str = "run_config.yaml";
const KINDS: [&str; 4] = ["LoRA", "VLMLoRA", "CanonicalLoRA", "DoRA"];

/// Whether a folder holds a Megatron checkpoint of adapters. What cannot be read does not.
pub fn is_bridge_adapter(path: &Path) -> bool {
    let Ok(found) = format::detect(path) else { return false };
    // Cheaper than parsing the metadata of every full checkpoint twice.
    let mentions = |metadata: Vec<u8>| metadata.windows(MARK.len()).any(|window| window == MARK.as_bytes());
    matches!(found.format, Format::TorchDist | Format::Dcp)
        && std::fs::read(found.dir.join(format::dcp::METADATA)).is_ok_and(mentions)
}

pub(super) fn read(path: &Path, mapped: &Mapped, base: &Checkpoint) -> Result<Adapter> {
    let dir = format::detect(path)?.dir;
    let tensors = torch_dist::read(&dir)?.tensors;
    let run = run_config(&Folder::from(&dir)).context(RUN_CONFIG)?;
    let family = &mapped.family;
    let mut layouts = Vec::new();
    for layer_keys in [None, Some(LayerKeys::Stacked), Some(LayerKeys::PerLayer)] {
        for vision in [false, true].into_iter().take(1 + usize::from(family.has_vision(&base.config)?)) {
            let setting = Setting { target: Target::Megatron, layer_keys, vision, ..mapped.setting.clone() };
            layouts.push(family.expand(&base.config, &setting));
        }
    }
    let fit = |layout: &Result<_>| layout.as_ref().ok().map(|layout| bridge::fit(&tensors, layout));
    let layout = layouts.into_iter().rev().max_by_key(fit).context("the family has no layout")??;
    bridge::to_peft(&path.display().to_string(), &tensors, &run, &layout, &base.tensors)
}

/// The plan of a PEFT adapter for the origin, and the number of its tensors.
pub fn export_adapter(source: &Path, options: &OpenOptions) -> Result<(Plan, usize)> {
    let origin = Origin::find(options.origin.as_deref(), &format::detect(source)?.dir)?;
    let family = options.library.find(&origin.checkpoint.config)?;
    let config = family.complete(&origin.checkpoint.config)?;
    let base = Checkpoint { tensors: origin.inventory, config, ..origin.checkpoint };
    let mut mapped = Mapped::of_hf(family, &base)?;
    if base.tensors.is_empty() {
        mapped.setting.mtp_layers = mapped.family.announced_mtp_layers(&base.config)?.min(64);
    }
    let mut adapter = read(source, &mapped, &base).context(source.display())?;
    bridge::complete_experts(&mut adapter);
    let Adapter { mut config, mut tensors, .. } = adapter;
    if let Some(dtype) = options.dtype {
        for tensor in tensors.values_mut() {
            *tensor = tensor.cast(dtype)?;
        }
    }
    config.insert(
        "base_model_name_or_path".into(),
        options.origin.as_ref().map(|path| path.display().to_string()).into(),
    );
    let config = PlannedFile::bytes(CONFIG, format!("{:#}\n", Value::Object(config)).into_bytes());
    Ok((Plan { files: vec![config, safetensors::plan_file(WEIGHTS, &tensors)] }, tensors.len()))
}

fn run_config(folder: &Folder) -> Result<Run> {
    let way_out =
        format!("write the run's value to {folder}/{RUN_CONFIG}, as the lines `peft:` and `  alpha: 32`");
    ensure!(folder.has(RUN_CONFIG), "it is missing, and only it has the adapter's alpha"; "{way_out}");
    let text = text(folder, RUN_CONFIG)?;
    let text = String::from_utf8_lossy(&text);
    let values = second_level(&text);
    if let Some(class) = values.get(&("peft", "_target_")) {
        ensure!(KINDS.contains(&class.rsplit('.').next().unwrap_or(class)), "{class} is not a plain merge");
    }
    let alpha = values.get(&("peft", "alpha")).and_then(|alpha| alpha.parse::<f64>().ok());
    let Some(alpha) = alpha.filter(|alpha| alpha.is_finite()) else {
        bail!("it has no number at peft.alpha"; "{way_out}");
    };
    let size =
        |key| values.get(&("model", key)).and_then(|size| size.parse::<u16>().ok()).filter(|size| *size > 0);
    let tp = size("tensor_model_parallel_size").unwrap_or(1);
    Ok(Run { alpha, tp: tp.into(), expert_tp: size("expert_tensor_parallel_size").unwrap_or(tp).into() })
}

/// The scalars one level down in a YAML file of block style, by section and key.
fn second_level(text: &str) -> BTreeMap<(&str, &str), &str> {
    let (mut values, mut section, mut level) = (BTreeMap::new(), "", None);
    for line in text.lines() {
        let content = line.split('#').next().unwrap_or(line).trim_end();
        let indent = content.len() - content.trim_start().len();
        let Some((key, value)) = content.trim_start().split_once(':') else { continue };
        if indent == 0 {
            (section, level) = (key, None);
        } else if indent == *level.get_or_insert(indent) {
            values.insert((section, key), value.trim().trim_matches(['"', '\'']));
        }
    }
    values
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_sections_own_keys_are_read() {
        let text = "model:\n  alpha: 1\npeft:\n  _target_: 'a.LoRA'\n  more:\n    alpha: 2\n  alpha: 16 # x\n  list:\n  - a\n";
        let values = super::second_level(text);
        assert_eq!((values[&("peft", "alpha")], values[&("peft", "_target_")]), ("16", "a.LoRA"));
    }
}
