//! `zoo verify`: whether a checkpoint is sound, and whether two are the same model.
//!
//! Whatever is found wrong with a checkpoint goes into the [`Report`]. An `Err` means that the
//! question could not be answered.

mod allowance;
mod causes;
mod difference;
mod layers;
mod merged;
mod pair;
mod parity;
mod passes;
mod report;
mod settings;
mod sound;
#[cfg(test)]
mod tests;
mod tiles;
mod view;
mod weights;

use std::collections::BTreeSet;
use std::path::Path;

pub use self::difference::largest;
pub use self::layers::LayerError;
pub use self::pair::compare;
pub use self::parity::{Drift, Parity};
pub use self::passes::{Passes, mix, seeded_tokens};
pub use self::report::{Forward, Report, Setting, Verdict, counted};
use self::report::{LeftOut, Subject};
pub use self::sound::{defer_checks, settle};
pub use self::tiles::reduce;
pub use self::view::{Weight, Weights, stored, weights};
pub use self::weights::{Comparison, Finding, Form, Leeway};
use super::open::{self, Mapped, Model, OpenOptions};
use crate::checkpoint::Tensors;
use crate::engine::{Part, Progress};
use crate::error::{Error, Result, ensure};
use crate::format::Format;
use crate::lora::Adapter;
use crate::mapping::{Section, Target};
use crate::tensor::Tensor;

/// Given the base, gives each adapter with its scale.
pub type ReadAdapters<'a> = dyn Fn(&Model) -> Result<Vec<(Adapter, f32)>> + 'a;

pub struct Options<'a> {
    pub open: OpenOptions,
    /// Who must be able to load the Megatron checkpoints.
    pub trainer: Option<Target>,
    /// Fails a side that lacks MTP or the vision tower.
    pub strict: bool,
    pub part: Option<Part>,
    pub leeway: Leeway,
    /// Reads the adapters that B is A merged with.
    pub adapters: Option<&'a ReadAdapters<'a>>,
    /// Absent if only weights are compared.
    pub passes: Option<Passes<'a>>,
    pub progress: &'a Progress<'a>,
}

/// Checks one checkpoint, reading all of its weights.
pub fn examine(source: &Path, options: &Options) -> Result<Report> {
    let mut report = Report::of(&[source], options);
    let without_config =
        options.open.origin.is_none() && report.found("A", needs_origin(source))? == Some(true);
    if without_config {
        ensure!(
            options.trainer.is_none(),
            "{} carries no config.json, which --trainer needs", source.display();
            "give --origin, the Hugging Face model that it was made from"
        );
        if let Some((format, tensors)) = report.found("A", stored(source, options.open.need))? {
            report.checkpoints[0].description =
                Some(format!("{format}, {}", counted(tensors.len(), "tensor")));
            report
                .notes
                .push("it carries no config, so names and shapes were not checked: give --origin".into());
            report.scan("A", &tensors, options)?;
        }
        return Ok(report);
    }
    let Some(model) = report.open(0, source, &options.open)? else { return Ok(report) };
    if let Ok(Mapped { family, .. }) = &model.mapped {
        report.found("A", model.check())?;
        let config = &model.checkpoint.config;
        let announced = [
            (Section::Mtp, family.announced_mtp_layers(config)? > 0),
            (Section::Vision, family.has_vision(config)?),
        ];
        let present: BTreeSet<Section> = weights(&model).values().map(|weight| weight.section).collect();
        let absent =
            announced.into_iter().filter(|(section, announced)| *announced && !present.contains(section));
        report.left_out.extend(absent.map(|(section, _)| LeftOut { section, absent_from: "A" }));
    }
    // Only the values show whether codes and scales are finite together.
    let tensors =
        if model.quantization.is_some() { &model.checkpoint.tensors } else { &model.stored.tensors };
    report.scan("A", tensors, options)?;
    report.check_quantization("A", &model)?;
    report.check_loading("A", &model, options.trainer)?;
    for (section, message) in report.found("A", sound::stale_copies(&model))?.unwrap_or_default() {
        match section {
            Section::Language => {
                report.damage("A", &Error::damaged(message).hint("loaders disagree on which counts"))
            }
            _ => report.notes.push(message),
        }
    }
    Ok(report)
}

fn needs_origin(source: &Path) -> Result<bool> {
    let located = open::locate(source, crate::format::hf::Need::Headers)?;
    Ok(located.format != Format::HuggingFace && !located.has_config())
}

/// The names that one part reads: a run of about equal bytes, with each copy beside its original.
pub fn share(weights: &Weights, part: Option<Part>) -> BTreeSet<&str> {
    let original = |name: &'_ String| weights[name].copy_of.clone().filter(|of| weights.contains_key(of));
    let originals: Vec<&String> = weights.keys().filter(|name| original(name).is_none()).collect();
    let sizes: Vec<u64> = originals.iter().map(|name| weights[*name].tensor.bytes() as u64).collect();
    let ours = &originals[part.unwrap_or(Part::WHOLE).share(&sizes)];
    let is_ours = |name: &&String| ours.binary_search(&original(name).as_ref().unwrap_or(name)).is_ok();
    weights.keys().filter(is_ours).map(String::as_str).collect()
}

const SIDES: [&str; 2] = ["A", "B"];

impl Report {
    fn of(sources: &[&Path], options: &Options) -> Self {
        let subject = |(side, source): (_, &&Path)| Subject {
            side,
            source: source.display().to_string(),
            description: None,
        };
        Self {
            checkpoints: SIDES.into_iter().zip(sources).map(subject).collect(),
            part: options.part.filter(|part| part.count > 1).map(|part| part.to_string()),
            strict: options.strict,
            ..Self::default()
        }
    }

    /// A step's result, or none if it met damage, which becomes a finding.
    fn found<T>(&mut self, side: &'static str, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.is_damage() => {
                self.damage(side, &error);
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    fn all_found(&mut self, side: &'static str, errors: Vec<Error>) -> Result<()> {
        errors.into_iter().try_for_each(|error| self.found::<()>(side, Err(error)).map(drop))
    }

    fn passed(&mut self, check: &str) {
        if !self.checked.iter().any(|known| known == check) {
            self.checked.push(check.into());
        }
    }

    fn open(&mut self, index: usize, source: &Path, options: &OpenOptions) -> Result<Option<Model>> {
        let (side, options) = (SIDES[index], OpenOptions { lenient: true, ..options.clone() });
        let Some(model) = self.found(side, open::open(source, &options))? else { return Ok(None) };
        self.checkpoints[index].description = Some(describe(&model));
        self.passed("files whole");
        match &model.mapped {
            Ok(_) => self.passed("names and shapes as in the config"),
            Err(error) if options.library.find(&model.checkpoint.config).is_ok() => self.damage(side, error),
            Err(error) => self.notes.push(format!("{side}: {error}, so names and shapes were not checked")),
        }
        if model.stored.args.is_some() {
            self.settings.get_or_insert_default().extend(model.disagreements.iter().map(|one| Setting {
                name: format!("{} ({})", one.setting, one.meaning),
                a: one.config.clone(),
                b: one.checkpoint.clone(),
                between: Some(["the config".into(), format!("{side}'s saved args")]),
            }));
        }
        Ok(Some(model))
    }

    fn scan(&mut self, side: &'static str, tensors: &Tensors, options: &Options) -> Result<()> {
        let all: Vec<(&String, &Tensor)> = tensors.iter().collect();
        let sizes: Vec<u64> = tensors.values().map(|tensor| tensor.bytes() as u64).collect();
        let ours = &all[options.part.unwrap_or(Part::WHOLE).share(&sizes)];
        self.passed_reading();
        self.all_found(side, sound::scan(ours, options.progress)?)
    }

    fn passed_reading(&mut self) {
        self.passed("CRCs where stored");
        self.passed("no NaN or infinity");
    }

    fn check_quantization(&mut self, side: &'static str, model: &Model) -> Result<()> {
        if model.quantization.is_some() {
            self.passed("skip list");
        }
        self.all_found(side, sound::skip_list(model)?)
    }

    fn check_loading(&mut self, side: &'static str, model: &Model, trainer: Option<Target>) -> Result<()> {
        let problems = sound::loading(model, trainer, &mut self.notes)?;
        if model.format == Format::TorchDist {
            self.passed("_extra_state objects");
        }
        trainer.into_iter().for_each(|trainer| self.passed(&format!("keys for {trainer}")));
        self.all_found(side, problems)
    }
}

fn describe(model: &Model) -> String {
    let mut words = vec![model.format.to_string()];
    words.extend(model.checkpoint.config.model_type().ok().map(String::from));
    words.extend(model.quantization.as_ref().map(|quantization| quantization.describe()));
    words.push(counted(model.stored.tensors.len(), "stored tensor"));
    words.join(", ")
}
