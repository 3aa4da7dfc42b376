//! Compares two checkpoints: their settings, then every weight, then what they compute.

use std::path::Path;

use super::align::Aligned;
use super::causes::Heads;
use super::findings::Comparison;
use super::merged::Merge;
use super::report::Report;
use super::tiles::{defer_checks, failed_checks};
use super::view;
use super::weights::WeightCheck;
use super::{SIDES, Verify, diffusion, passes};
use crate::checkpoint::Tensors;
use crate::device::Device;
use crate::error::{Error, Result, counted, some_of};
use crate::forward::is_megatron;
use crate::mapping::Library;
use crate::open::{self, Located, Mapped, Model, OpenOptions};
use crate::option::{SEED, WEIGHTS_ONLY};
use crate::quant::Method;
use crate::tensor::{DType, Tensor};

/// How many tensors the diagnosis of a mapping names.
const MOST_BLAMED: usize = 6;
/// A wrong layout moves nearly every token. If at most one in this many diverges, a tie is likelier.
const RARE_TOKENS: usize = 20;

/// A checkpoint, and the options that open it.
struct Opening {
    located: Located,
    options: OpenOptions,
}

pub fn compare(
    paths: [&Path; 2],
    options: &Verify,
    open: &OpenOptions,
    device: Option<&dyn Device>,
) -> Result<Report> {
    let mut report = Report::new(&paths, options);
    let sources = locate_both(paths, open, &mut report)?;
    let models = open_both(&sources, &mut report)?;
    if let ([Some(a), Some(b)], [Some(first), Some(second)]) = (sources, models) {
        compare_models(&[a, b], [first, second], options, open, device, &mut report)?;
    }
    Ok(report)
}

/// A side that carries no config takes the other as its origin.
fn locate_both(paths: [&Path; 2], open: &OpenOptions, report: &mut Report) -> Result<[Option<Opening>; 2]> {
    let mut locate = |index: usize| -> Result<Option<Opening>> {
        let located = report.found(SIDES[index], open::locate(paths[index], open.download))?;
        Ok(located.map(|located| Opening { located, options: open.clone() }))
    };
    let mut sources = [locate(0)?, locate(1)?];
    if let [Some(a), Some(b)] = &mut sources {
        match (a.located.needs_origin(), b.located.needs_origin()) {
            (true, false) => _ = a.options.origin.get_or_insert_with(|| paths[1].into()),
            (false, true) => _ = b.options.origin.get_or_insert_with(|| paths[0].into()),
            _ => {}
        }
    }
    Ok(sources)
}

/// If A is read with B's config, B is opened first, so that a broken config counts against B alone.
fn open_both(sources: &[Option<Opening>; 2], report: &mut Report) -> Result<[Option<Model>; 2]> {
    let is_bare = |index: usize| sources[index].as_ref().is_some_and(|source| source.located.needs_origin());
    let mut models = [None, None];
    for index in if is_bare(0) { [1, 0] } else { [0, 1] } {
        if let Some(Opening { located, options }) = &sources[index]
            && (!is_bare(index) || report.problems.is_empty())
        {
            models[index] = report.open(index, located, options)?;
        }
    }
    Ok(models)
}

fn compare_models(
    sources: &[Opening; 2],
    mut models: [Model; 2],
    options: &Verify,
    open: &OpenOptions,
    device: Option<&dyn Device>,
    report: &mut Report,
) -> Result<()> {
    dequantize_alike(sources, &mut models)?;
    let neither_is_megatron = !models.iter().any(is_megatron);
    for (side, model) in SIDES.into_iter().zip(&models) {
        defer_checks(model.stored.tensors.values());
        report.check_quantization(side, model)?;
        if options.trainer.is_some() && (is_megatron(model) || neither_is_megatron) {
            report.check_loading(side, model, options.trainer)?;
        } else {
            report.check_own_states(side, model);
        }
        report.check_run(side, model)?;
        report.check_optimizer(side, model, false)?;
    }
    let adapters = Some(&options.adapters).filter(|adapters| !adapters.is_empty());
    let merge = adapters.map(|loras| Merge::new(&mut models[0], loras, open, report)).transpose()?;

    // A tensor that no rule knows is compared like any other, but has no part in a pass.
    let sides = models.each_ref().map(view::weights);
    let mut unknown = Vec::new();
    for (side, model) in SIDES.into_iter().zip(&mut models) {
        unknown.push(check_known_tensors(side, model, report)?);
    }
    report.compare_uses(&models, &unknown);
    report.compare_settings(&models);
    report.compare_activations(&models);
    compare_side_files(sources, &models, report)?;
    let aligned = Aligned::new(sides, &models, options.part);
    report.set_absent_sections(aligned.absent.clone());

    let bases = merge.as_ref().map(|merge| merge.bases(&aligned.sides[0])).unwrap_or_default();
    match compare_weights(aligned, &models, &bases, options) {
        Ok(comparison) => record_weights(comparison, report),
        Err(error) if error.is_damage() => return find_damaged_side(error, &models, report),
        Err(error) => return Err(error),
    }
    if let Some(device) = device.filter(|_| models[0].checkpoint.config.is_diffusers()) {
        diffusion::run(options, device, &models, merge.as_ref(), report)?;
    } else if let Some(device) = device {
        passes::run(options, device, &models, merge.as_ref(), report)?;
        diagnose(sources, &models, options, report);
        report.list_unrun(&models);
    } else {
        report.skipped("the forward pass", format!("{WEIGHTS_ONLY} runs no forward pass"));
    }
    for (side, model) in SIDES.into_iter().zip(&models) {
        report.all_found(side, failed_checks(model.stored.tensors.values()))?;
    }
    Ok(())
}

fn compare_side_files(sources: &[Opening; 2], models: &[Model; 2], report: &mut Report) -> Result<()> {
    // A side that was read with the other's files would only compare them with themselves.
    for (ours, theirs) in [(0, 1), (1, 0)] {
        let is_borrowed = sources[ours].options.origin.as_ref() == Some(&sources[theirs].located.source);
        if is_borrowed && models[ours].origin.is_some() {
            let (ours, theirs) = (SIDES[ours], SIDES[theirs]);
            report
                .note(format!("{ours} was read with {theirs}'s config and tokenizer, as an export would be"));
            return Ok(());
        }
    }
    let sides = models.each_ref().map(|model| &model.checkpoint);
    report.compare_tokenizers(sides)?;
    report.compare_other_files(sides)
}

/// A plain side may be the other one dequantized, to any type. The other is then read in that type.
fn dequantize_alike(sources: &[Opening; 2], models: &mut [Model; 2]) -> Result<()> {
    let main_dtype = |model: &Model| -> Option<DType> {
        model.checkpoint.tensors.values().max_by_key(|tensor| tensor.elements()).map(Tensor::dtype)
    };
    for (ours, theirs) in [(0, 1), (1, 0)] {
        let dtype = main_dtype(&models[theirs]).filter(|dtype| dtype.is_float());
        let only_ours = models[ours].quantization.is_some() && models[theirs].quantization.is_none();
        if only_ours && dtype != main_dtype(&models[ours]) {
            let Opening { located, options } = &sources[ours];
            models[ours] = located.open(&OpenOptions { dtype, ..options.clone() })?;
        }
    }
    Ok(())
}

/// Takes out the tensors that the mapping does not know, and checks the names and shapes of the rest.
/// Gives the names of the former.
fn check_known_tensors(side: &'static str, model: &mut Model, report: &mut Report) -> Result<Vec<String>> {
    let Ok(Mapped { layout, .. }) = &model.mapped else { return Ok(Vec::new()) };
    let kinds = layout.kinds_in(&model.checkpoint.tensors);
    let is_unknown = |name: &&String| !kinds.contains_key(name.as_str()) && layout.ignores(name).is_none();
    let unknown: Vec<String> = model.checkpoint.tensors.keys().filter(is_unknown).cloned().collect();
    drop(kinds);
    if !unknown.is_empty() {
        report.note(format!("{side} has tensors that its family does not: {}", some_of(&unknown)));
    }
    for name in &unknown {
        model.checkpoint.tensors.remove(name);
    }
    report.found(side, model.check())?;
    Ok(unknown)
}

fn compare_weights(
    aligned: Aligned,
    models: &[Model; 2],
    bases: &Tensors,
    options: &Verify,
) -> Result<Comparison> {
    let method = models.iter().rev().find_map(|model| model.quantization.as_ref()?.method());
    let check = WeightCheck {
        sides: aligned.sides.each_ref(),
        names: aligned.names.iter().map(String::as_str).collect(),
        bases,
        heads: Heads::of(&models[0].checkpoint.config),
        options,
        calibrated: method.map(|method| method == Method::Gptq),
    };
    check.run()
}

fn record_weights(comparison: Comparison, report: &mut Report) {
    for (side, tensors) in SIDES.into_iter().zip(&comparison.non_finite) {
        for (name, count) in tensors {
            let message = format!("{name}: NaN or infinity in {}", counted(*count, "value"));
            report.damage(side, &Error::damaged(message));
        }
    }
    report.values_were_read();
    report.weights = Some(comparison);
}

/// Damage ended the comparison. Reading each side alone shows whose it is.
fn find_damaged_side(error: Error, models: &[Model; 2], report: &mut Report) -> Result<()> {
    let known = report.problems.len();
    for (side, model) in SIDES.into_iter().zip(models) {
        report.check_values(side, &model.checkpoint.tensors)?;
    }
    if report.problems.len() > known { Ok(()) } else { Err(error) }
}

/// Explains passes that diverge although nothing else was found wrong.
fn diagnose(sources: &[Opening; 2], models: &[Model; 2], options: &Verify, report: &mut Report) {
    let unexplained = report.problems.is_empty()
        && report.settings.as_ref().is_none_or(Vec::is_empty)
        && report.weights.as_ref().is_some_and(|weights| weights.differing.is_empty());
    let Some(forward) = report.forward.as_mut().filter(|_| unexplained) else { return };
    let Some(stage) = forward.parities().find_map(|parity| parity.divergent()) else { return };
    let mut lines = Vec::new();
    if stage.tokens_over * RARE_TOKENS <= forward.tokens && !stage.name.starts_with("vision") {
        lines.push(format!(
            "only {} of {} tokens diverge there, as a near tie in a router can cause: try another {SEED}",
            stage.tokens_over, forward.tokens
        ));
    }
    if let Some(index) = models.iter().rposition(is_megatron) {
        lines.push(format!(
            "the mapping gives back the weights, yet Megatron would compute otherwise from {} on: its rules \
             are wrong in both directions alike, or its flags are",
            stage.name
        ));
        if sources[index].options.library.has_any_own() {
            // There is nothing to add where no built-in mapping reads the checkpoint.
            lines.extend(against_built_in(&sources[index], &models[index], options).unwrap_or_default());
        }
    }
    forward.diagnosis = lines;
}

/// How the built-in mapping reads a checkpoint otherwise than the user's own.
fn against_built_in(source: &Opening, model: &Model, options: &Verify) -> Result<Vec<String>> {
    let built_in = OpenOptions { library: Library::default(), ..source.options.clone() };
    let readings = [model.clone(), source.located.open(&built_in)?];
    let aligned = Aligned::new(readings.each_ref().map(view::weights), &readings, None);
    let comparison = compare_weights(aligned, &readings, &Tensors::new(), options)?;
    let lines = comparison.differing.iter().take(MOST_BLAMED).map(|finding| {
        let cause = finding.cause.as_ref().map_or("differs", |cause| &cause.message);
        format!("as the built-in mapping reads it, {}: {cause}", finding.name)
    });
    Ok(lines.collect())
}
