//! The steps of a job, and the one place that says in which order they may come.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::quantize::Quantize;
use super::target::{OutputFormat, Target};
use super::{Cut, MergeRecipe};
use crate::config::Config;
use crate::error::{Result, bail, ensure};
use crate::option::{MASTER_WEIGHTS, OPTIMIZER};
use crate::tensor::DType;

/// A change to a model. A job takes its steps in the order of this list.
///
/// It has at most one of `GraftMtp` and `StripMtp`, and at most one of the last four. A Megatron or
/// Paddle output takes only `MergeModels`, `GraftMtp`, `Adapt`, `Cut` and `Cast`, or a Megatron one
/// `KeepOptimizer` alone. A diffusion model has no MTP layers and cannot be cut.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Step {
    /// Keep a Megatron checkpoint's optimizer, iteration and scheduler, so that it resumes at other sizes.
    KeepOptimizer,
    /// Take the optimizer's master weights in place of a Megatron checkpoint's weights. Without `Cast`,
    /// the output is in f32.
    MasterWeights,
    /// Take from the origin the sections that a trainer's checkpoint lacks, such as a vision tower.
    AddMissing,
    /// Take the merge of some models' values. The source gives the config, the dtypes and the side files.
    MergeModels(MergeRecipe),
    /// Take the multi-token prediction layers of this model.
    GraftMtp(PathBuf),
    /// Leave the MTP layers out.
    StripMtp,
    /// Add these adapters to the weights, in their order. The sum is rounded once.
    Adapt(Vec<Lora>),
    /// Keep only a part of the model, or change its vocabulary.
    Cut(Cut),
    /// Store floats in this type.
    Cast(FloatType),
    /// Keep the MTP layers alone, as the draft model that SGLang loads.
    ExtractMtp,
    /// Store a quantized model in plain floats. It is an error if the source is not quantized.
    Dequantize,
    /// Store the weights in fewer bits.
    Quantize(Quantize),
    /// Apply [deltas](super::Delta) to the stored bytes: files or folders of versions, or the folder of all.
    Patch(Vec<PathBuf>),
}

/// A PEFT adapter, a LoRA checkpoint of Megatron-Bridge, or the file of a diffusion model's LoRA.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Lora {
    /// A folder, a file or a Hub id.
    pub path: PathBuf,
    /// Multiplies its low-rank change.
    pub scale: f32,
}

impl Lora {
    /// The adapter at `path`, with scale 1.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), scale: 1.0 }
    }

    pub(crate) fn pairs(adapters: &[Self]) -> Vec<(PathBuf, f32)> {
        adapters.iter().map(|lora| (lora.path.clone(), lora.scale)).collect()
    }
}

/// A type in which floats are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FloatType {
    /// `bfloat16`.
    Bf16,
    /// `float16`.
    F16,
    /// `float32`.
    F32,
}

impl Step {
    /// Its name, and its place in the order. Steps that share a place exclude each other.
    fn place(&self) -> (&'static str, u8) {
        match self {
            // These two choose what is read.
            Self::KeepOptimizer => ("KeepOptimizer", 0),
            Self::MasterWeights => ("MasterWeights", 0),
            // The origin's MTP layers must be there before a donor's replace them.
            Self::AddMissing => ("AddMissing", 1),
            Self::MergeModels(_) => ("MergeModels", 2),
            Self::GraftMtp(_) => ("GraftMtp", 3),
            Self::StripMtp => ("StripMtp", 3),
            // An adapter may have factors for the grafted layers.
            Self::Adapt(_) => ("Adapt", 4),
            // Adapters and donors fit the whole model.
            Self::Cut(_) => ("Cut", 5),
            // Casting before the sum would round twice.
            Self::Cast(_) => ("Cast", 6),
            // These settle how the result is stored, so nothing can follow them.
            Self::ExtractMtp => ("ExtractMtp", 7),
            Self::Dequantize => ("Dequantize", 7),
            Self::Quantize(_) => ("Quantize", 7),
            Self::Patch(_) => ("Patch", 7),
        }
    }

    /// The files, folders and Hub ids that it reads.
    pub(super) fn inputs(&mut self) -> Vec<&mut PathBuf> {
        match self {
            Self::MergeModels(recipe) => recipe.paths_mut(),
            Self::GraftMtp(donor) => vec![donor],
            Self::Adapt(adapters) => adapters.iter_mut().map(|lora| &mut lora.path).collect(),
            Self::Quantize(quantize) => quantize.inputs(),
            Self::Patch(deltas) => deltas.iter_mut().collect(),
            _ => Vec::new(),
        }
    }
}

/// Fails unless the steps can be taken in this order, on the way to this target.
pub fn check(steps: &[Step], target: &Target) -> Result<()> {
    if steps.contains(&Step::KeepOptimizer) {
        ensure!(
            matches!(target.format, OutputFormat::Megatron(_)),
            "{OPTIMIZER} needs a Megatron checkpoint as its output"
        );
        ensure!(
            steps.len() == 1,
            "{OPTIMIZER} cannot go with a merge, a cast or {MASTER_WEIGHTS}: the optimizer's state would no longer be that of the weights";
            "leave one of them out"
        );
        return Ok(());
    }
    for pair in steps.windows(2) {
        let ((first, first_place), (second, second_place)) = (pair[0].place(), pair[1].place());
        ensure!(first_place != second_place, "a job cannot have both the steps {first} and {second}");
        ensure!(first_place < second_place, "the step {second} must come before {first}");
    }
    for step in steps {
        ensure!(
            matches!(target.format, OutputFormat::HuggingFace)
                || matches!(
                    step,
                    Step::MergeModels(_) | Step::GraftMtp(_) | Step::Adapt(_) | Step::Cut(_) | Step::Cast(_)
                ),
            "the step {} needs a Hugging Face folder as its output",
            step.place().0
        );
        match step {
            Step::Adapt(adapters) => {
                ensure!(!adapters.is_empty(), "the step Adapt has no adapter");
            }
            Step::MergeModels(recipe) => {
                ensure!(
                    !steps.contains(&Step::MasterWeights),
                    "a merge of models does not read master weights"
                );
                recipe.check()?;
            }
            Step::Quantize(quantize) => quantize.check(target.part)?,
            _ => {}
        }
    }
    Ok(())
}

/// Fails unless the steps and the output suit the kind of model: a diffusion model, or a language model.
pub fn check_model(steps: &[Step], output: &OutputFormat, config: &Config) -> Result<()> {
    if !config.is_diffusers() {
        ensure!(*output != OutputFormat::Comfyui, "ComfyUI's file is for diffusion models, and this is none");
        return Ok(());
    }
    let class = config.model_type()?;
    ensure!(
        matches!(output, OutputFormat::HuggingFace | OutputFormat::Comfyui),
        "{class} is a diffusion model, which has no layout for Megatron or Paddle";
        "FSDP trainers load it as it is"
    );
    for step in steps {
        let lacks = match step {
            Step::GraftMtp(_) | Step::StripMtp | Step::ExtractMtp => "which has no MTP layers",
            Step::Cut(_) => "and zoo cuts only language models",
            Step::Quantize(quantize) if quantize.calibration.is_some() => "which text cannot calibrate",
            _ => continue,
        };
        bail!("{class} is a diffusion model, {lacks}");
    }
    Ok(())
}

/// The type that the steps cast to, if they do. `Cast` overrules the f32 of master weights.
pub fn dtype(steps: &[Step]) -> Option<DType> {
    steps.iter().rev().find_map(|step| match step {
        Step::Cast(FloatType::Bf16) => Some(DType::BF16),
        Step::Cast(FloatType::F16) => Some(DType::F16),
        Step::Cast(FloatType::F32) | Step::MasterWeights => Some(DType::F32),
        Step::MergeModels(recipe) => recipe.dtype(),
        _ => None,
    })
}
