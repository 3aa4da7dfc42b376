//! Puts what each format holds under its Hugging Face names.

use super::OpenOptions;
use super::copies::guard_copies;
use super::glu_rows::Interleaved;
use super::model::{Mapped, Model};
use super::origin::Origin;
use super::run::{self, Review};
use super::trainer;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::config::{Config, Object};
use crate::error::{Result, bail, ensure};
use crate::format::{Format, Saved};
use crate::mapping::{Class, Evidence, Family, Framework, Head, Setting, Side};
use crate::option::VOCAB_SIZE;
use crate::quant;

/// A checkpoint that has those names already. It may be quantized, and of no known family.
pub fn named_as_hf(
    format: Format,
    checkpoint: Checkpoint,
    stored: Saved,
    options: &OpenOptions,
) -> Result<Model> {
    let declaration = quant::Declaration::of(&checkpoint)?;
    let quant::Dequantized { mut checkpoint, quantization } = quant::dequantize(checkpoint, options.dtype)?;
    let (mut warnings, mut notes) = (Vec::new(), Vec::new());
    let mapped = match options.library.find(&checkpoint.config) {
        // The user's own mapping is at fault, and must not be passed over.
        Err(error) if options.library.has_any_own() => return Err(error),
        Err(error) => Err(error),
        Ok(family) => {
            checkpoint.config = family.complete(&checkpoint.config)?;
            warnings.extend(family.warnings(&checkpoint.config)?);
            if format != Format::HuggingFace
                && !checkpoint.tensors.keys().any(|name| name.contains("lm_head."))
            {
                let head =
                    Head::of_module(&checkpoint.tensors, &family.classifier_module(&checkpoint.config)?);
                // Of transformers' two classifiers, only the one for tokens has a bias.
                let has_bias = matches!(head, Some(Head::Scores { bias: true, .. }));
                let class = if has_bias { Class::Token } else { Class::Sequence };
                notes.extend(follow_critic(&family, &mut checkpoint.config, class, head)?);
            }
            Mapped::of_hf(family, &checkpoint)
        }
    };
    let mut model = Model {
        format,
        checkpoint,
        stored,
        quantization,
        quantization_faults: Vec::new(),
        mapped,
        origin: None,
        disagreements: Vec::new(),
        warnings,
        notes,
        interleaved: Interleaved::default(),
    };
    model.set_aside_zero_biases(options.download)?;
    model.audit_quantization(declaration, options.lenient)?;
    Ok(model)
}

impl Model {
    /// The model that it would be if its folder held this instead.
    pub fn with_files(&self, mut checkpoint: Checkpoint, options: &OpenOptions) -> Result<Self> {
        checkpoint.config = checkpoint.config.with_defaults(Object::new());
        let Saved { left_behind, dir, .. } = self.stored.clone();
        let stored = Saved { tensors: checkpoint.tensors.clone(), left_behind, dir, ..Saved::default() };
        named_as_hf(Format::HuggingFace, checkpoint, stored, options)
    }
}

/// `read` gives whole tensors under the trainer's keys, for which it may need the family, the config and the
/// origin's tensors.
pub fn from_sharded(
    format: Format,
    origin: Origin,
    options: &OpenOptions,
    read: impl FnOnce(&Family, &Config, &Tensors) -> Result<Saved>,
) -> Result<Model> {
    let family = options.library.find(&origin.checkpoint.config)?;
    let mut config = with_vocabulary(family.complete(&origin.checkpoint.config)?, options.vocab_size)?;
    let mut stored = read(&family, &config, &origin.inventory)?;
    let interleaved = match &mut stored.args {
        Some(args) => Interleaved::take_from(args, options.glu_rows)?,
        None => Interleaved::default(),
    };
    interleaved.restore_order(&mut stored.tensors)?;
    ensure!(
        !stored.tensors.keys().any(|key| key.contains(".adapter.")),
        "it holds a LoRA adapter";
        "merge it into its base with `zoo merge lora`, or export it with `zoo convert dist-to-hf`"
    );
    let critic = follow_critic(&family, &mut config, Class::Token, Head::of_critic(&stored.tensors))?;
    let frameworks = match format {
        Format::Paddle => vec![Framework::Paddle],
        _ if format.is_state_dict() => vec![Framework::Torchtitan],
        _ => trainer::candidates(&family, &stored, options.trainer)?,
    };
    let evidence =
        Evidence::Sharded { tensors: &stored.tensors, frameworks: &frameworks, origin: &origin.inventory };
    let (setting, layout) = family.detect(&config, &Setting::default(), evidence)?;
    let mapped = Mapped { family, setting, layout };

    let mut review = match format {
        Format::TorchDist | Format::Legacy | Format::FsdpDtensor => {
            run::review(&mut stored, &mapped, &config, options)?
        }
        _ => Review::default(),
    };
    if mapped.layout.head.is_scores() {
        // A critic has the arguments of its actor, which may be tied. Its head is there either way.
        review.disagreements.retain(|one| one.setting != "untie_embeddings_and_output_weights");
    }
    let fits = mapped.layout.check(Side::Sharded, &stored.tensors);
    // Where the shapes do not fit either, the disagreement is the likelier cause.
    let is_tolerated = options.lenient && fits.is_ok();
    if !review.disagreements.is_empty() && !is_tolerated {
        return Err(review.refusal(fits.err()));
    }
    fits?;
    if options.trainer.is_none() {
        trainer::check_is_known(&mapped.family, &config, &mapped.setting, &stored)?;
    }
    let whole = guard_copies(&mapped.layout, Side::Sharded, &stored.tensors)?;
    let tensors = mapped.layout.to_hf(&whole, &origin.inventory)?;
    let warnings = [mapped.family.warnings(&config)?, review.warnings].concat();
    Ok(Model {
        format,
        checkpoint: Checkpoint { tensors, config, side_files: origin.checkpoint.side_files.clone() },
        stored,
        quantization: None,
        quantization_faults: Vec::new(),
        mapped: Ok(mapped),
        origin: Some(origin),
        disagreements: review.disagreements,
        warnings,
        notes: interleaved.note().into_iter().chain(review.notes).chain(critic).collect(),
        interleaved,
    })
}

/// A trainer gives a critic the config of the language model that it started from. Where a checkpoint has such
/// a `head`, this makes the config that of `class`, and gives a note.
fn follow_critic(
    family: &Family,
    config: &mut Config,
    class: Class,
    head: Option<Head>,
) -> Result<Option<String>> {
    let Some(head) = head else { return Ok(None) };
    if ![Class::Generative, Class::Backbone].contains(&family.class(config)?) {
        return Ok(None);
    }
    *config = family.as_classifier(config, class, head)?;
    let class = config.json()["architectures"][0].as_str().unwrap_or_default();
    Ok(Some(format!("the checkpoint has a value head, which its origin lacks, so it is read as a {class}")))
}

pub fn with_vocabulary(config: Config, rows: Option<usize>) -> Result<Config> {
    match rows.zip(config.size("vocab_size")?) {
        Some((rows, known)) if rows < known => {
            bail!("{VOCAB_SIZE} {rows} would cut off tokens: config.json has a vocab_size of {known}"; "leave it out")
        }
        Some((rows, known)) if rows > known => Ok(config.set("vocab_size", rows)),
        _ => Ok(config),
    }
}
