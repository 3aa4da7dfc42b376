//! Megatron-Bridge's LoRA checkpoints: read for a base, or exported for PEFT.

use std::path::Path;

use super::peft_folder::plan_adapter;
use super::run_config;
use crate::checkpoint::Checkpoint;
use crate::engine::Plan;
use crate::error::{AddContext, Result};
use crate::format::hf::Folder;
use crate::format::{self, Format, Found, dcp, torch_dist};
use crate::lora::Adapter;
use crate::lora::bridge::{self, MARK};
use crate::mapping::{Framework, LayerKeys, Layout, Setting};
use crate::open::origin::Origin;
use crate::open::{Mapped, OpenOptions, check_adapters_run};

/// Whether a folder holds a Megatron checkpoint of adapters. What cannot be read does not.
pub fn is_bridge_adapter(path: &Path) -> bool {
    let has_adapters =
        |Found { format, dir }| format == Format::TorchDist && dcp::mentions(&dir, MARK).unwrap_or(false);
    format::detect(path).is_ok_and(has_adapters)
}

pub(super) fn read(
    path: &Path,
    mapped: &Mapped,
    base: &Checkpoint,
    options: &OpenOptions,
) -> Result<Adapter> {
    let dir = format::detect(path)?.dir;
    let tensors = torch_dist::read(&dir)?.tensors;
    let run = run_config::read(&Folder::from(&dir))?;
    let fit = |layout: &Result<Layout>| layout.as_ref().ok().map(|layout| bridge::fit(&tensors, layout));
    // `max_by_key` takes the last of equals, so reverse the list to let the usual layout win a tie.
    let best = layouts(mapped, base)?.into_iter().rev().max_by_key(fit);
    let layout = best.context("the family has no layout")??;
    let mut adapter = bridge::to_peft(&path.display().to_string(), &tensors, &run, &layout, &base.tensors)?;
    adapter.warnings.extend(check_adapters_run(&dir, mapped, &base.config, options)?);
    Ok(adapter)
}

/// The layouts that a run may have had, the usual one first. Not all exist for every model.
fn layouts(Mapped { family, setting, .. }: &Mapped, base: &Checkpoint) -> Result<Vec<Result<Layout>>> {
    let towers: &[bool] = if family.is_multimodal(&base.config)? { &[false, true] } else { &[false] };
    let mut layouts = Vec::new();
    for layer_keys in [None, Some(LayerKeys::Stacked), Some(LayerKeys::PerLayer)] {
        for &vision in towers {
            let setting = Setting { framework: Framework::Megatron, layer_keys, vision, ..setting.clone() };
            layouts.push(family.expand(&base.config, &setting));
        }
    }
    // Bridge builds some families as `HybridModel`, which numbers the layers otherwise.
    for &vision in towers.iter().filter(|_| family.has(Framework::Bridge)) {
        let setting = Setting { framework: Framework::Bridge, layer_keys: None, vision, ..setting.clone() };
        layouts.push(family.expand(&base.config, &setting));
    }
    Ok(layouts)
}

/// The plan of a PEFT adapter for the origin, the number of its tensors, and the warnings.
pub(super) fn export(source: &Path, options: &OpenOptions) -> Result<(Plan, usize, Vec<String>)> {
    let origin = Origin::find(options.origin.as_deref(), &format::detect(source)?.dir)?;
    let family = options.library.find(&origin.checkpoint.config)?;
    let config = family.complete(&origin.checkpoint.config)?;
    let base = Checkpoint { tensors: origin.inventory, config, ..origin.checkpoint };
    let mut mapped = Mapped::of_hf(family, &base)?;
    if base.tensors.is_empty() {
        mapped.setting.mtp_layers = mapped.family.announced_mtp_layers(&base.config)?;
    }
    let mut adapter = read(source, &mapped, &base, options).context(source.display())?;
    bridge::complete_experts(&mut adapter);
    bridge::include_biases(&mut adapter);
    plan_adapter(adapter, options)
}
