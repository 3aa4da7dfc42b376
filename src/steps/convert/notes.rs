//! What the user is told about a conversion.

use super::choose::Request;
use crate::checkpoint::Tensors;
use crate::error::Result;
use crate::format::Format;
use crate::mapping::{Framework, Layout, Parallelism, Section, Setting};
use crate::open::Model;
use crate::option::{ADD_MISSING, LAST_STAGE, ORIGIN, TRAINER};

/// The notes on writing a model in this `setting` and `layout`, without the tensors `left_out`.
pub fn all(
    model: &Model,
    request: &Request,
    setting: &Setting,
    layout: &Layout,
    left_out: &Tensors,
) -> Result<Vec<String>> {
    let mut notes = sections_left_out(&model.mapped()?.layout, left_out, setting.mtp_layers);
    notes.extend(model.notes_on_source()?);
    if model.format != Format::HuggingFace {
        notes.push(model.stored.note_on_training_state());
    }
    notes.extend(layout.notes.iter().cloned());
    if names_depend_on_version(request, setting) {
        notes.push(mtp_names(request));
    }
    notes.extend(uneven_stages(layout, &setting.parallelism, request)?);
    Ok(notes)
}

/// Megatron 0.17 renamed a module of the MTP layers, which only per-rank files show.
pub fn names_depend_on_version(request: &Request, setting: &Setting) -> bool {
    request.format == Format::Legacy && setting.framework == Framework::Megatron && setting.mtp_layers > 0
}

fn mtp_names(request: &Request) -> String {
    match request.trainer {
        Some(_) => format!(
            "the MTP layers have the names of Megatron 0.17 and later; 0.16 and slime would leave them \
             random, and need {TRAINER} slime or torch_dist"
        ),
        None => format!(
            "the MTP layers have the names of slime and Megatron 0.16; 0.17 and later would leave them \
             random, and need {TRAINER} megatron or torch_dist"
        ),
    }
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
