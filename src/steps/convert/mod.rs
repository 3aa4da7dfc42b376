//! `zoo convert`: a model, as a plan for a sharded checkpoint.
//!
//! A [`Request`] names the format, the trainer and the parallel sizes. [`shard`] makes a [`Conversion`] of
//! it.

mod choose;

use std::collections::BTreeMap;

pub use self::choose::{Request, choose};
use crate::checkpoint::Tensors;
use crate::config::Object;
use crate::engine::Plan;
use crate::error::{Result, ensure};
use crate::format::dcp::Chunked;
use crate::format::{Format, bridge, torch_dist};
use crate::mapping::{Framework, Layout, Parallelism, Section, Setting, Side, Stored};
use crate::megatron::{bridge_model, saved, table};
use crate::open::{Changes, Model, guard_copies, origin};
use crate::option::{ADD_MISSING, LAST_STAGE, ORIGIN, TRAINER};
use crate::ranks::{Spread, legacy, paddle};
use crate::tensor::{DType, Tensor};

/// A sharded checkpoint that is ready to be written.
pub struct Conversion {
    pub plan: Plan,
    pub setting: Setting,
    /// How many of the model's tensors it holds, and the names of the others.
    pub converted: usize,
    pub left_out: Vec<String>,
    pub changes: Changes,
}

/// Plans a model as a Megatron or Paddle checkpoint.
pub fn shard(mut model: Model, request: &Request, dtype: Option<DType>) -> Result<Conversion> {
    let mut changes = Changes::default();
    model.check()?;
    model.cast(dtype, &mut changes)?;
    model.forget_quantization(&mut changes);
    let (setting, mut layout) = choose(&model, request)?;
    let for_bridge = setting.framework == Framework::Bridge;
    ensure!(
        !for_bridge || request.format == Format::TorchDist,
        "Megatron-Bridge does not load per-rank files";
        "write torch_dist, or give {TRAINER} megatron"
    );
    let (kept, left_out) = known_and_others(&layout, &model.checkpoint.tensors);
    changes.notes.extend(sections_left_out(&model.mapped()?.layout, &left_out, setting.mtp_layers));
    changes.notes.extend(model.notes_on_source()?);
    if model.format != Format::HuggingFace {
        changes.notes.push(model.stored.note_on_training_state());
    }
    changes.notes.extend(layout.notes.iter().cloned());
    if request.format == Format::Legacy && setting.framework == Framework::Megatron && setting.mtp_layers > 0
    {
        changes.notes.push(if request.trainer.is_some() {
            format!(
                "the MTP layers have the names of Megatron 0.17 and later; 0.16 and slime would leave them \
                 random, and need {TRAINER} slime or torch_dist"
            )
        } else {
            // Scripts for slime have always been able to leave the trainer out.
            model.mapped()?.family.name_for_any_trainer(&mut layout);
            format!(
                "the MTP layers have the names of slime and Megatron 0.16; 0.17 and later would leave them \
                 random, and need {TRAINER} megatron or torch_dist"
            )
        });
    }
    changes.notes.extend(uneven_stages(&layout, &setting.parallelism, request)?);

    layout.check(Side::Hf, &kept)?;
    let for_megatron = request.format != Format::Paddle;
    let prefix = if for_megatron { origin::FOLDER } else { "" };
    let stored = layout.stored()?;
    let tensors = layout.to_sharded(&guard_copies(&layout, Side::Hf, &kept)?)?;
    let carried = origin::files_to_carry(&model.checkpoint, &inventory(&model, dtype), prefix)?;
    let (sizes, mut args) = (setting.parallelism, Object::new());
    let mut run_config = None;
    if for_megatron {
        let (family, config) = (&model.mapped()?.family, &model.checkpoint.config);
        let mut flags = family.flags(config, &setting)?;
        table::ask_for(setting.layer_keys.filter(|_| request.format == Format::TorchDist), &mut flags);
        if for_bridge {
            run_config = Some(bridge_model::model(family, config, &setting, &flags, main_dtype(&kept))?);
        }
        args = saved::to_save(flags, &sizes);
        args.extend(request.pipeline.clone());
    }
    let (converted, setting) = (kept.len(), Setting { layer_keys: Some(layout.layer_keys()), ..setting });
    // The plan of a large model needs the memory that these take, and that of the layout.
    drop((model, kept));
    let plan = match request.format {
        Format::Paddle => {
            let spread = Spread::new(&layout, sizes, 1)?;
            drop(layout);
            paddle::plan(&spread, &tensors, &carried)?
        }
        Format::Legacy => {
            let spread = Spread::new(&layout, sizes, legacy::virtual_stages(&layout, &sizes, &args)?)?;
            drop(layout);
            legacy::plan(&spread, &tensors, args, &carried)?
        }
        _ => {
            let states = Vec::from_iter(layout.extra_states());
            drop(layout);
            torch_dist::plan(chunked(stored, &tensors, &sizes)?, &states, &args, &carried)?
        }
    };
    let plan = match run_config {
        Some(model) => bridge::from_release(plan, model),
        None => plan,
    };
    Ok(Conversion { plan, setting, converted, left_out: left_out.into_keys().collect(), changes })
}

/// The dtype of a model's weights, which is that of its largest tensor.
fn main_dtype(tensors: &Tensors) -> DType {
    let largest = tensors.values().max_by_key(|tensor| tensor.elements());
    largest.map_or(DType::BF16, Tensor::dtype)
}

/// The tensors that a layout has a place for, and the rest.
fn known_and_others(layout: &Layout, tensors: &Tensors) -> (Tensors, Tensors) {
    let kinds = layout.kinds();
    tensors.clone().into_iter().partition(|(name, _)| kinds.contains_key(name))
}

fn chunked(stored: BTreeMap<String, Stored>, sharded: &Tensors, sizes: &Parallelism) -> Result<Vec<Chunked>> {
    let cut = |(key, stored): (String, Stored)| {
        Ok(Chunked { tensor: sharded[&key].clone(), chunks: stored.chunks(&key, sizes)?, key })
    };
    stored.into_iter().map(cut).collect()
}

/// The names and dtypes that a later export restores. They are the origin's: a norm that Megatron widened
/// to f32 returns as bf16. Only a `dtype` that was asked for overrules them.
fn inventory(model: &Model, dtype: Option<DType>) -> Tensors {
    let ours = &model.checkpoint.tensors;
    let Some(origin) = model.origin.as_ref().filter(|origin| !origin.inventory.is_empty()) else {
        return ours.clone();
    };
    let entry = |(name, original): (&String, &Tensor)| {
        let recast = ours.get(name).filter(|_| dtype.is_some());
        (name.clone(), recast.unwrap_or(original).clone())
    };
    origin.inventory.iter().map(entry).collect()
}

fn sections_left_out(whole: &Layout, left_out: &Tensors, kept_mtp_layers: usize) -> Vec<String> {
    let is_left_out = |section: &Section| whole.tensors_of(*section, left_out).next().is_some();
    let note = |section: Section| match section {
        Section::Mtp if kept_mtp_layers > 0 => {
            format!("left out the MTP layers after the first {kept_mtp_layers}")
        }
        _ => format!("left out the {}; {ORIGIN} with {ADD_MISSING} completes an export", section.describe()),
    };
    whole.optional_sections().into_iter().filter(is_left_out).map(note).collect()
}

/// Megatron must be told of stages that zoo made uneven by itself.
fn uneven_stages(layout: &Layout, sizes: &Parallelism, request: &Request) -> Result<Option<String>> {
    let stages = sizes.stages(layout.pipeline_layers())?;
    let last = stages[stages.len() - 1];
    let by_zoo = request.parallelism.first_stage_layers.or(request.parallelism.last_stage_layers).is_none();
    Ok((by_zoo && stages[0] != last)
        .then(|| format!("the stages have {stages:?} layers, as with {LAST_STAGE} {last}")))
}
