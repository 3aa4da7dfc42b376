//! What can be wrong with one checkpoint, whatever it is compared with.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::difference::non_finite;
use super::report::counted;
use super::tiles::reduce;
use super::view::index_of;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::engine::{Extent, Progress};
use crate::error::{Error, Result, some_of};
use crate::format::{Format, torch_dist};
use crate::mapping::{Layout, Role, Section, Setting, Side, Target};
use crate::ops::forward::is_megatron;
use crate::ops::open::{Mapped, Model};
use crate::quant;
use crate::tensor::{Tensor, sources};

/// Lets reads go on past a bad CRC, so that the damage can be located. [`settle`] then reports it.
pub fn defer_checks<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) {
    sources(tensors).iter().for_each(|source| source.defer_checks());
}

/// Every failure of the checks on what was read, where `tensor::settle` gives the first.
pub fn settle<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<Error> {
    sources(tensors).par_iter().filter_map(|source| source.settle().err()).collect()
}

/// Reads every byte of the tensors.
pub fn scan(tensors: &[(&String, &Tensor)], progress: &Progress) -> Result<Vec<Error>> {
    let all = || tensors.iter().map(|(_, tensor)| *tensor);
    defer_checks(all());
    let extents: Vec<Extent> = all().map(|tensor| Extent::of(std::slice::from_ref(tensor), 1)).collect();
    let look = |index: usize, elements| Ok(non_finite(tensors[index].1, elements));
    let problems = reduce(&extents, progress, look, |index, tiles| {
        let (name, tensor) = tensors[index];
        let tiles = match tiles.into_iter().collect::<Result<Vec<_>>>() {
            Ok(tiles) => tiles,
            Err(error) => return Some(error.context(name)),
        };
        let first = index_of(tensor, tiles.iter().find_map(|tile| tile.1)?);
        let count = counted(tiles.iter().map(|tile| tile.0).sum(), "value");
        Some(Error::damaged(format!("{name}: NaN or infinity in {count}, the first at {first:?}")))
    })?;
    Ok(settle(all()).into_iter().chain(problems.into_iter().flatten()).collect())
}

/// The tensors that the model's mapping knows, or all if it has none.
pub fn known_tensors(model: &Model) -> Tensors {
    let mut tensors = model.checkpoint.tensors.clone();
    if let Ok(Mapped { layout, .. }) = &model.mapped {
        let kinds = layout.kinds();
        tensors.retain(|name, _| kinds.contains_key(name) || layout.ignores(name).is_some());
    }
    tensors
}

/// Where `quantization_config` and the stored types disagree.
pub fn skip_list(model: &Model) -> Result<Vec<Error>> {
    if model.format != Format::HuggingFace {
        return Ok(Vec::new());
    }
    let kinds = model.mapped.as_ref().map(|mapped| mapped.layout.kinds()).unwrap_or_default();
    let is_linear = |name: &str| {
        let kind = kinds.get(name).filter(|kind| kind.section != Section::Vision);
        kind.is_some_and(|kind| matches!(kind.role, Role::Linear | Role::Expert))
    };
    let config = crate::format::hf::read_config(&(&model.stored.dir).into())?;
    let stored = Checkpoint { tensors: model.stored.tensors.clone(), config, side_files: Tensors::new() };
    Ok(quant::disagreements(&stored, is_linear)?.into_iter().map(Error::damaged).collect())
}

/// The stored copies that are not their originals, as `name differs from original`, by section.
pub fn stale_copies(model: &Model) -> Result<Vec<(Section, String)>> {
    let Ok(Mapped { layout, .. }) = &model.mapped else { return Ok(Vec::new()) };
    let (side, tensors) = match model.format {
        Format::HuggingFace | Format::Dcp => (Side::Hf, &model.checkpoint.tensors),
        _ => (Side::Sharded, &model.stored.tensors),
    };
    let mut stale = Vec::new();
    for (alias, copy, original) in layout.copies_in(side, tensors) {
        if !copy.cast(original.dtype())?.same_bytes(original)? {
            stale.push((
                alias.section,
                format!("{} should be a copy of {}, but differs", alias.name, alias.of),
            ));
        }
    }
    Ok(stale)
}

/// What keeps a trainer from loading a Megatron checkpoint: the given one, or that whose keys it has.
pub fn loading(model: &Model, trainer: Option<Target>, notes: &mut Vec<String>) -> Result<Vec<Error>> {
    if !is_megatron(model) {
        let refusal = |trainer| {
            Error::damaged(format!(
                "{trainer} loads Megatron checkpoints, and this one's format is {}",
                model.format
            ))
            .hint(format!("convert it with --trainer {trainer}"))
        };
        return Ok(trainer.map(refusal).into_iter().collect());
    }
    let Mapped { family, setting, layout } = model.mapped()?;
    let present = layout.sections_in(Side::Sharded, &model.stored.tensors);
    let only_present = |layout: Layout| {
        [Section::Mtp, Section::Vision]
            .into_iter()
            .filter(|one| !present.contains(one))
            .fold(layout, Layout::without)
    };
    let mut problems = Vec::new();
    let mut layout = only_present(layout.clone());
    if let Some(target) = trainer {
        if let Err(error) = family.check_target(target) {
            return Ok(vec![error.into_damaged()]);
        }
        // Per-rank files have a key for each layer, whatever the run.
        let layer_keys = setting.layer_keys.filter(|_| model.format == Format::Legacy);
        let setting = Setting { target, layer_keys, ..setting.clone() };
        layout = only_present(family.expand(&model.checkpoint.config, &setting)?);
        if let Some(problem) = keys_for(target, &layout, &model.stored.tensors)? {
            return Ok(vec![problem]);
        }
        if model.format == Format::TorchDist && !model.stored.dir.join(torch_dist::COMMON).exists() {
            let lack = format!("there is no {}, which Megatron before 0.19 needs", torch_dist::COMMON);
            match target {
                Target::Slime => {
                    problems.push(Error::damaged(lack).hint("rewrite it with `zoo convert reshard`"))
                }
                _ => notes.push(lack),
            }
        }
    }
    if model.format == Format::TorchDist {
        problems.extend(extra_states(&layout, model, notes));
    }
    Ok(problems)
}

fn keys_for(trainer: Target, layout: &Layout, tensors: &Tensors) -> Result<Option<Error>> {
    let wanted = layout.stored()?;
    let missing: Vec<&String> = wanted.keys().filter(|key| !tensors.contains_key(*key)).collect();
    let unread: Vec<&String> = tensors.keys().filter(|key| !wanted.contains_key(*key)).collect();
    let cause = match (missing.is_empty(), layout.check(Side::Sharded, tensors)) {
        (true, Ok(_)) => return Ok(None),
        (true, Err(error)) => error.to_string(),
        _ => format!("it asks for {}, and finds {}", some_of(missing), some_of(unread)),
    };
    let error = Error::damaged(format!("{trainer} cannot load it with its usual flags: {cause}"));
    Ok(Some(error.hint(format!("rewrite it with `zoo convert reshard --trainer {trainer}`"))))
}

fn extra_states(layout: &Layout, model: &Model, notes: &mut Vec<String>) -> Option<Error> {
    let wanted: BTreeSet<String> = layout.extra_states();
    let has_sinks = model.stored.tensors.keys().any(|key| key.ends_with(".softmax_offset"));
    let of_old_versions =
        |key: &&String| key.contains(".core_attention._extra") && !key.contains("mtp.") && !has_sinks;
    let (optional, missing): (Vec<_>, Vec<_>) =
        wanted.difference(&model.stored.objects).partition(of_old_versions);
    if !optional.is_empty() {
        notes.push("Megatron before 0.15 cannot load it: core_attention has no _extra_state objects".into());
    }
    let message =
        format!("it lacks {}: {}", counted(missing.len(), "_extra_state object"), some_of(&missing));
    let hint = "a Transformer Engine model cannot load it; `zoo convert reshard` writes them all";
    (!missing.is_empty()).then(|| Error::damaged(message).hint(hint))
}
