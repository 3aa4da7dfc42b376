//! Compares two checkpoints: their settings, then every weight, then what they compute.

use std::collections::BTreeSet;
use std::path::Path;

use super::causes::Heads;
use super::merged::Merge;
use super::report::{LeftOut, Report, Setting, counted};
use super::view::{self, Weight, Weights};
use super::weights::{Comparison, Job, NonFinite};
use super::{Options, SIDES, needs_origin, passes, settings, share, sound};
use crate::checkpoint::Tensors;
use crate::error::{Error, Result, some_of};
use crate::mapping::{Library, Section};
use crate::ops::forward;
use crate::ops::open::{self, Model, OpenOptions};
use crate::quant::Method;
use crate::tensor::Tensor;

/// How many tensors the diagnosis of a mapping names.
const MOST_BLAMED: usize = 6;

pub fn compare(sources: [&Path; 2], options: &Options) -> Result<Report> {
    let mut report = Report::of(&sources, options);
    let Some((mut models, opening)) = open_both(sources, options, &mut report)? else { return Ok(report) };
    let stored = models.clone().map(|model| model.stored.tensors);
    stored.iter().for_each(|tensors| sound::defer_checks(tensors.values()));
    for (side, model) in SIDES.into_iter().zip(&models) {
        report.check_quantization(side, model)?;
        if options.trainer.is_some()
            && (model.origin.is_some() || models.iter().all(|model| model.origin.is_none()))
        {
            report.check_loading(side, model, options.trainer)?;
        }
    }
    let merge = options.adapters.map(|read| Merge::new(&mut models[0], read, &mut report)).transpose()?;

    let mut sides = models.each_ref().map(view::weights);
    for (side, model) in SIDES.into_iter().zip(&mut models) {
        // A tensor that no rule knows is compared like any other, but has no part in a pass.
        let known = sound::known_tensors(model);
        let all = std::mem::replace(&mut model.checkpoint.tensors, known);
        let unknown: Vec<&String> =
            all.keys().filter(|name| !model.checkpoint.tensors.contains_key(*name)).collect();
        if !unknown.is_empty() {
            report.notes.push(format!("{side} has tensors that its family does not: {}", some_of(unknown)));
        }
        if model.mapped.is_ok() {
            report.found(side, model.check())?;
        }
    }
    compare_settings(&models, &mut report);
    report.left_out = align(&mut sides);
    add_scales(&mut sides, &models);
    if sides.iter().flatten().any(|(_, weight)| weight.section == Section::Vision) && options.passes.is_some()
    {
        report.notes.push("the vision tower is compared by its weights only".into());
    }

    let bases = merge.as_ref().map(|merge| merge.bases(&sides[0])).unwrap_or_default();
    match weigh(&sides, &models, &bases, options) {
        Ok((comparison, non_finite)) => {
            for (side, tensors) in SIDES.into_iter().zip(non_finite) {
                for (name, count) in tensors {
                    report.damage(
                        side,
                        &Error::damaged(format!("{name}: NaN or infinity in {}", counted(count, "value"))),
                    );
                }
            }
            report.passed_reading();
            report.weights = Some(comparison);
        }
        // Reading each side alone shows whose damage it is.
        Err(error) if error.is_damage() => {
            let known = report.problems.len();
            for (side, model) in SIDES.into_iter().zip(&models) {
                report.scan(side, &model.checkpoint.tensors, options)?;
            }
            return if report.problems.len() > known { Ok(report) } else { Err(error) };
        }
        Err(error) => return Err(error),
    }
    if let Some(passes) = &options.passes {
        passes::run(passes, &models, merge.as_ref(), &mut report)?;
        blame_mapping(sources, &opening, &models, options, &mut report);
    }
    for (side, tensors) in SIDES.into_iter().zip(&stored) {
        report.all_found(side, sound::settle(tensors.values()))?;
    }
    Ok(report)
}

/// The two models, and the options that opened each. None if one is too damaged to open.
fn open_both(
    sources: [&Path; 2],
    options: &Options,
    report: &mut Report,
) -> Result<Option<([Model; 2], [OpenOptions; 2])>> {
    let mut opening = [options.open.clone(), options.open.clone()];
    let bare = [report.found("A", needs_origin(sources[0]))?, report.found("B", needs_origin(sources[1]))?];
    for (ours, theirs) in [(0, 1), (1, 0)] {
        if (bare[ours], bare[theirs]) == (Some(true), Some(false)) {
            opening[ours].origin.get_or_insert_with(|| sources[theirs].into());
        }
    }
    // An origin is opened first, so that its damage is not laid to the other side.
    let mut models = [None, None];
    for index in if bare[0] == Some(true) { [1, 0] } else { [0, 1] } {
        if bare[index] == Some(false) || report.problems.is_empty() {
            models[index] = report.open(index, sources[index], &opening[index])?;
        }
    }
    let [Some(a), Some(b)] = models else { return Ok(None) };
    let mut models = [a, b];
    // The other side may be this one dequantized, to any type.
    for (ours, theirs) in [(0, 1), (1, 0)] {
        let main_dtype = |model: &Model| {
            model.checkpoint.tensors.values().max_by_key(|tensor| tensor.elements()).map(Tensor::dtype)
        };
        let dtype = main_dtype(&models[theirs]).filter(|dtype| dtype.is_float());
        let only_ours = models[ours].quantization.is_some() && models[theirs].quantization.is_none();
        if only_ours && dtype != main_dtype(&models[ours]) {
            models[ours] = open::open(sources[ours], &OpenOptions { dtype, ..opening[ours].clone() })?;
        }
    }
    Ok(Some((models, opening)))
}

fn compare_settings(models: &[Model; 2], report: &mut Report) {
    let configs = models.each_ref().map(|model| &model.checkpoint.config);
    let differences = report.settings.get_or_insert_default();
    if configs[0].settings() == configs[1].settings() {
        return;
    }
    let [ours, theirs] = models.each_ref().map(|model| match &model.mapped {
        Ok(mapped) => mapped.family.name(),
        Err(_) => model.checkpoint.config.model_type().unwrap_or_default(),
    });
    if ours != theirs {
        differences.push(Setting {
            name: "model_type".into(),
            a: ours.into(),
            b: theirs.into(),
            between: None,
        });
    }
    // A pass may read a model of an unknown family and still miss one of its settings.
    let computed = |model: &Model| {
        model.mapped().and_then(|_| forward::hf_network(model)).ok().map(|pass| pass.settings())
    };
    let (found, harmless) =
        settings::compare(configs, computed(&models[0]).zip(computed(&models[1])).map(Into::into));
    differences.extend(found);
    if !harmless.is_empty() {
        let how =
            if differences.is_empty() { "differ, with no effect on the result," } else { "also differ" };
        report.notes.push(format!("the configs {how} in {}", some_of(harmless)));
    }
}

/// Drops the sections that one side lacks, and gives each side the copies that only the other stores.
fn align(sides: &mut [Weights; 2]) -> Vec<LeftOut> {
    let mut left_out = Vec::new();
    for section in [Section::Mtp, Section::Vision] {
        let has = sides.each_ref().map(|side| side.values().any(|weight| weight.section == section));
        if has[0] != has[1] {
            sides.iter_mut().for_each(|side| side.retain(|_, weight| weight.section != section));
            left_out.push(LeftOut { section, absent_from: SIDES[usize::from(has[0])] });
        }
    }
    for (ours, theirs) in [(0, 1), (1, 0)] {
        let stand_in = |(name, copy): (&String, &Weight)| {
            let original =
                sides[ours].get(copy.copy_of.as_ref()?).filter(|_| !sides[ours].contains_key(name))?;
            Some((name.clone(), Weight { copy_of: copy.copy_of.clone(), ..original.clone() }))
        };
        let copies: Vec<_> = sides[theirs].iter().filter_map(stand_in).collect();
        sides[ours].extend(copies);
    }
    left_out
}

/// Adds the scales that both sides store alike, as dequantizing can round a change in one away.
fn add_scales(sides: &mut [Weights; 2], models: &[Model; 2]) {
    let [Some(ours), Some(theirs)] = models.each_ref().map(|model| model.quantization.as_ref()) else {
        return;
    };
    let compared: BTreeSet<String> = sides[0].values().map(|weight| weight.stored_as.clone()).collect();
    let unchanged = |name: &&String| {
        let values = models[0].checkpoint.tensors.get(*name);
        compared.contains(*name) && values.is_some_and(|values| values.is(&ours.weights[*name].values))
    };
    let weights = ours
        .weights
        .keys()
        .filter(unchanged)
        .filter_map(|name| Some((&ours.weights[name], theirs.weights.get(name)?)));
    let alike = weights.filter(|(ours, theirs)| ours.describe() == theirs.describe());
    for (ours, theirs) in
        alike.map(|(ours, theirs)| (&ours.parts, &theirs.parts)).chain([(&ours.extras, &theirs.extras)])
    {
        for (name, ours) in ours.iter().filter(|(_, tensor)| tensor.dtype().is_float()) {
            if let Some(theirs) = theirs.get(name).filter(|theirs| theirs.shape() == ours.shape()) {
                for (side, tensor) in sides.iter_mut().zip([ours, theirs]) {
                    side.insert(name.clone(), Weight::plain(name, tensor));
                }
            }
        }
    }
}

fn weigh(
    sides: &[Weights; 2],
    models: &[Model; 2],
    bases: &Tensors,
    options: &Options,
) -> Result<(Comparison, NonFinite)> {
    let mut both = sides[1].clone();
    both.extend(sides[0].clone());
    let methods = models.iter().rev().filter_map(|model| model.quantization.as_ref()?.method());
    let job = Job {
        sides: sides.each_ref(),
        names: share(&both, options.part).into_iter().collect(),
        bases,
        heads: Heads::of(&models[0].checkpoint.config),
        leeway: options.leeway,
        calibrated: methods.map(|method| method == Method::Gptq).next(),
    };
    job.run(options.progress)
}

/// Explains passes that diverge on equal weights. A user's mapping is held against the built-in one.
fn blame_mapping(
    sources: [&Path; 2],
    opening: &[OpenOptions; 2],
    models: &[Model; 2],
    options: &Options,
    report: &mut Report,
) {
    let unexplained = report.problems.is_empty()
        && report.settings.as_ref().is_none_or(Vec::is_empty)
        && report.weights.as_ref().is_some_and(|weights| weights.differing.is_empty());
    let Some(forward) = report.forward.as_mut().filter(|_| unexplained) else { return };
    let Some(stage) = forward.parities().find_map(|parity| parity.divergent()) else { return };
    let is_megatron = |index: &usize| forward::is_megatron(&models[*index]);
    let mut lines = Vec::new();
    if stage.tokens_over * 20 <= forward.tokens {
        lines.push(format!(
            "only {} of {} tokens diverge there, as a near tie in a router can cause: try another --seed",
            stage.tokens_over, forward.tokens
        ));
    }
    if let Some(index) = [1, 0].into_iter().find(is_megatron) {
        lines.push(format!(
            "the mapping gives back the weights, yet Megatron would compute otherwise from {} on: its rules \
             are wrong in both directions alike, or its flags are",
            stage.name
        ));
        let built_in = OpenOptions { library: Library::default(), ..opening[index].clone() };
        let reread = || {
            let pair = [models[index].clone(), open::open(sources[index], &built_in)?];
            weigh(&pair.each_ref().map(view::weights), &pair, &Tensors::new(), options)
        };
        if let Some(Ok((comparison, _))) = options.open.library.has_any_own().then(reread) {
            lines.extend(comparison.differing.iter().take(MOST_BLAMED).map(|finding| {
                let cause = finding.cause.as_ref().map_or("differs", |cause| &cause.message);
                format!("as the built-in mapping reads it, {}: {cause}", finding.name)
            }));
        }
    }
    forward.diagnosis = lines;
}
