//! The run that saved a Megatron checkpoint, held against the config that it is read with.
//!
//! Megatron-LM and slime save a run's settings as `args`, and Megatron-Bridge as `run_config.yaml`.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_saphyr::options::NonFiniteFloatPolicy;

use super::model::Mapped;
use super::{OpenOptions, glu_rows, origin};
use crate::config::{Config, Object, as_integer};
use crate::error::{AddContext, Error, Result};
use crate::format::Saved;
use crate::format::hf::{self, Folder};
use crate::mapping::{Flags, Framework};
use crate::megatron::stated::{self, Disagreement, Expected};
use crate::megatron::table::spec_reads_config;
use crate::megatron::{accept, run_config};
use crate::option::VOCAB_SIZE;
use crate::settings::shown;

/// `verify` finds an accepted difference, and a setting left unchecked, by these words in a message.
pub const ACCEPTED: &str = "accepted: ";
pub const UNCONFIRMED: &str = "cannot confirm these settings of config.json";

pub const RUN_CONFIG: &str = "run_config.yaml";

/// What the comparison found.
#[derive(Default)]
pub struct Review {
    /// Without those that the user accepted.
    pub disagreements: Vec<Disagreement>,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
    /// The size of the run's vocabulary, where it is among the disagreements.
    more_tokens: Option<i64>,
}

/// Compares the run with the config. `stored.args` gains `run_config.yaml`, and loses the accepted settings.
pub fn review(stored: &mut Saved, mapped: &Mapped, config: &Config, options: &OpenOptions) -> Result<Review> {
    let from_bridge = read_run_config(&stored.dir).context(RUN_CONFIG)?;
    let mut review = Review::default();
    if stored.args.is_none() && from_bridge.is_none() {
        review
            .notes
            .push("the checkpoint holds no settings of its run, so none can confirm config.json".into());
        return Ok(review);
    }
    let flags = mapped.family.flags(config, &mapped.setting)?;
    let expected = Expected {
        by_slime_spec: mapped.setting.framework.parent() == Framework::Slime && spec_reads_config(&flags),
        written_from: flags_written_from(&stored.dir, mapped),
        flags,
    };
    if let Some(args) = &stored.args {
        review.compare("the run's args", args, &expected);
    }
    if let Some(args) = from_bridge {
        review.compare(RUN_CONFIG, &args, &expected);
        review.compare_vocabulary(&args, config);
        stored.args.get_or_insert_default().extend(args);
    }
    if let Err(refusal) = mapped.layout.admissible() {
        review.warnings.push(format!("the run cannot have been of the model in config.json: {refusal}"));
    }

    for one in review.disagreements.extract_if(.., |one| options.accepted.has(&one.setting)) {
        review.warnings.push(format!("{ACCEPTED}{one}"));
        stated::forget(stored.args.get_or_insert_default(), &one.setting);
    }
    Ok(review)
}

/// Holds the run that trained an adapter, whose checkpoint is in `dir`, against a base. Gives the warnings.
pub fn check_adapters_run(
    dir: &Path,
    mapped: &Mapped,
    config: &Config,
    options: &OpenOptions,
) -> Result<Vec<String>> {
    let mut stored = Saved { dir: dir.into(), ..Saved::default() };
    // The base has Hugging Face's names, so only the run says whether the model was a `HybridModel`.
    let run = read_run_config(dir).context(RUN_CONFIG)?.unwrap_or_default();
    let mut mapped = mapped.clone();
    if run.get("hybrid_layer_pattern").is_some_and(|it| it.is_string())
        && mapped.family.has(Framework::Bridge)
    {
        mapped.setting.framework = Framework::Bridge;
    }
    check_accepted(Some(&mapped), config, options)?;
    let review = review(&mut stored, &mapped, config, options)?;
    if review.disagreements.is_empty() { Ok(review.warnings) } else { Err(review.refusal(None)) }
}

/// Fails on accepted names that are neither Megatron's settings nor the mapping's.
pub fn check_accepted(mapped: Option<&Mapped>, config: &Config, options: &OpenOptions) -> Result<()> {
    let flags = |mapped: &Mapped| mapped.family.flags(config, &mapped.setting).ok();
    options.accepted.check(|| mapped.and_then(flags).unwrap_or_default())
}

impl Review {
    fn compare(&mut self, subject: &str, args: &Object, expected: &Expected) {
        let compared = stated::compare(subject, args, expected);
        self.disagreements.extend(compared.disagreements);
        self.warnings.extend(compared.warning);
        if !compared.unconfirmed.is_empty() {
            let what = compared.unconfirmed.join("; ");
            self.notes.push(format!("{subject} {UNCONFIRMED}: {what}"));
        }
    }

    /// Bridge states the model's own vocabulary. Megatron-LM's flag may be a padded size, and gets a note.
    fn compare_vocabulary(&mut self, args: &Object, config: &Config) {
        let sizes = [args.get("vocab_size"), config.get("vocab_size")].map(|size| as_integer(size?));
        if let [Some(trained), Some(kept)] = sizes
            && trained > kept
        {
            self.more_tokens = Some(trained);
            self.disagreements.push(Disagreement {
                setting: "vocab_size".into(),
                meaning: "vocabulary",
                checkpoint: trained.into(),
                config: kept.into(),
            });
        }
    }

    /// The error for a run that disagrees with its config. Accepting helps only where the tensors fit.
    pub fn refusal(&self, misfit: Option<Error>) -> Error {
        let is_unmapped = |one: &&Disagreement| one.setting == "hybrid_layer_pattern" && one.config.is_null();
        if let Some(hybrid) = self.disagreements.iter().find(is_unmapped) {
            let pattern = shown(&hybrid.checkpoint);
            let cause = format!(
                "its run was a HybridModel (hybrid_layer_pattern {pattern}), which zoo does not read for this family and format"
            );
            return Error::new(cause).hint("export it with Megatron-Bridge");
        }
        let list: Vec<String> = self.disagreements.iter().map(ToString::to_string).collect();
        let mut cause = format!("the origin disagrees with the checkpoint's args: {}", list.join("; "));
        let mut ways_out =
            Vec::from_iter(self.more_tokens.map(|rows| format!("{VOCAB_SIZE} {rows} keeps all tokens")));
        ways_out
            .push("give the origin that the run started from, or a copy with config.json corrected".into());
        if let Some(misfit) = misfit {
            cause += &format!(". Nor do the tensors fit: {misfit}");
        } else {
            let option = accept::option_for(self.disagreements.iter().map(|one| one.setting.as_str()));
            ways_out.push(format!("give {option} if config.json is meant to differ"));
        }
        Error::damaged(cause).hint(ways_out.join("; or "))
    }
}

/// The flags of the config that zoo left in a checkpoint that it wrote.
fn flags_written_from(dir: &Path, Mapped { family, setting, .. }: &Mapped) -> Option<Flags> {
    let config = hf::read_config(&Folder::from(&dir.join(origin::FOLDER))).ok()?;
    family.flags(&family.complete(&config).ok()?, setting).ok()
}

/// The model of Bridge's `run_config.yaml` as `args`, if the folder has that file.
pub fn read_run_config(dir: &Path) -> Result<Option<Object>> {
    #[derive(Deserialize)]
    struct File {
        model: Option<Object>,
    }
    let folder = Folder::from(dir);
    if !folder.has(RUN_CONFIG) {
        return Ok(None);
    }
    let file: File = parse_run_config(&folder.read(RUN_CONFIG)?).map_err(Error::into_damaged)?;
    let mut args = run_config::as_args(file.model.unwrap_or_default());
    // Bridge saves the usual order of rows, however it keeps them in memory.
    args.retain(|field, _| !glu_rows::SETTINGS.contains(&field.as_str()));
    Ok(Some(args))
}

pub fn parse_run_config<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    let options = serde_saphyr::options! {
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        with_snippet: false,
    };
    serde_saphyr::from_reader_with_options(text, options).map_err(Error::new)
}
