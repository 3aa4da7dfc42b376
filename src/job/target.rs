//! What a job writes, and where.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::checkpoint::MAX_RANKS;
use crate::engine::Part;
use crate::error::{Result, ensure};
use crate::format::Format;
use crate::format::comfyui::is_single_file;
use crate::mapping::{Framework, LayerKeys, Parallelism};
use crate::megatron::accept::Accepted;
use crate::megatron::check::{Run, check};
use crate::open::{Mapped, Model};
use crate::option::{self, MEGATRON_FLAGS, OptionName};
use crate::steps::convert::Request;

/// What a job writes, and where.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Target {
    /// The folder to write, or the file for [`OutputFormat::Comfyui`].
    pub folder: PathBuf,
    /// The kind of checkpoint.
    pub format: OutputFormat,
    /// The bytes of the largest file of a Hugging Face output. The default is 5 GB.
    pub max_shard_size: u64,
    /// Whether a quantized source stays so in a Hugging Face output, where no step says otherwise.
    /// Weights that did not change then keep their bytes. The default is true.
    pub keep_quantization: bool,
    /// Write the LoRA adapter in a trainer's checkpoint as a PEFT folder, and not the model with it merged.
    pub adapter_only: bool,
    /// Replace the model in the folder, if it has one. Other files there are kept.
    pub force: bool,
    /// Wait for the disk, so that a power cut cannot damage the output. The default is true.
    pub sync: bool,
    /// Write only this share. The run that finishes last commits the output.
    pub part: Option<Part>,
}

impl Default for Target {
    fn default() -> Self {
        Self {
            folder: PathBuf::new(),
            format: OutputFormat::HuggingFace,
            max_shard_size: 5_000_000_000,
            keep_quantization: true,
            adapter_only: false,
            force: false,
            sync: true,
            part: None,
        }
    }
}

/// A kind of checkpoint to write.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum OutputFormat {
    /// A config and safetensors files. From a LoRA checkpoint of Megatron-Bridge, a PEFT adapter.
    HuggingFace,
    /// A Megatron checkpoint.
    Megatron(Sharding),
    /// Paddle's FlexCheckpoint.
    Paddle {
        /// The tensor parallel size.
        tp: usize,
        /// Use the names of PaddleFleet's models.
        fleet: bool,
    },
    /// A diffusion model in one `.safetensors` file, as ComfyUI loads it.
    Comfyui,
}

/// Who will load a Megatron checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Trainer {
    /// Megatron-LM, or anything else that builds Megatron-Core's `GPTModel`.
    Megatron,
    /// slime.
    Slime,
    /// Megatron-Bridge 0.8, which builds some families as `HybridModel` and reads `run_config.yaml`.
    Bridge,
    /// miles, which has slime's keys, and another order within a few tensors.
    Miles,
}

impl Trainer {
    pub(crate) fn framework(self) -> Framework {
        match self {
            Self::Megatron => Framework::Megatron,
            Self::Slime => Framework::Slime,
            Self::Bridge => Framework::Bridge,
            Self::Miles => Framework::Miles,
        }
    }
}

/// How a Megatron checkpoint is laid out. What is absent follows `flags`, then the source, then the
/// trainer's custom. What is given may not contradict `flags`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Sharding {
    /// Needed for a family whose keys differ between the trainers.
    pub trainer: Option<Trainer>,
    /// Whether to write a file for each rank (Megatron's `torch` format), and not `torch_dist`.
    pub per_rank: Option<bool>,
    /// One key for all layers, or one for each.
    pub layer_keys: Option<LayerKeys>,
    /// Leave the MTP layers out.
    pub no_mtp: bool,
    /// Whether to write the vision tower.
    pub vision: Option<bool>,
    /// The tensor parallel size.
    pub tp: Option<usize>,
    /// The pipeline parallel size.
    pub pp: Option<usize>,
    /// The expert parallel size.
    pub ep: Option<usize>,
    /// The expert tensor parallel size.
    pub etp: Option<usize>,
    /// The layers in the first pipeline stage.
    pub first_stage_layers: Option<usize>,
    /// The layers in the last pipeline stage.
    pub last_stage_layers: Option<usize>,
    /// Megatron pads the vocabulary to a multiple of this times TP.
    pub vocab_multiple: Option<usize>,
    /// The command line of the run that will load it, word by word. It is checked against the config.
    pub flags: Vec<String>,
}

impl Target {
    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.folder.as_os_str().is_empty(), "the folder to write has no name");
        ensure!(self.max_shard_size > 0, "the largest shard cannot have 0 bytes");
        match &self.format {
            OutputFormat::HuggingFace => {}
            OutputFormat::Comfyui => {
                ensure!(
                    is_single_file(&self.folder),
                    "{} is no name for ComfyUI's file", self.folder.display(); "let it end in .safetensors"
                );
            }
            OutputFormat::Paddle { tp, .. } => check_size(*tp)?,
            OutputFormat::Megatron(sharding) => sharding.check()?,
        }
        self.part.map_or(Ok(()), Part::check)
    }
}

fn check_size(size: usize) -> Result<()> {
    ensure!((1..=MAX_RANKS).contains(&size), "parallel sizes must each be from 1 to {MAX_RANKS}, not {size}");
    Ok(())
}

impl OutputFormat {
    /// The sharded checkpoint that this is for a model. `None` for a Hugging Face folder or a single file.
    pub(super) fn request(&self, model: &Model, accepted: &Accepted) -> Result<Option<Request>> {
        match *self {
            Self::HuggingFace | Self::Comfyui => Ok(None),
            Self::Megatron(ref sharding) => sharding.request(model, accepted).map(Some),
            Self::Paddle { tp, fleet } => {
                let parallelism = Parallelism { tp, ..Parallelism::default() };
                Ok(Some(Request { parallelism, fleet, ..Request::new(Format::Paddle) }))
            }
        }
    }
}

/// An option, or what the run's flags say in its place. They may not differ.
fn settled<T: PartialEq>(name: OptionName, given: Option<T>, by_flags: Option<T>) -> Result<Option<T>> {
    ensure!(
        given.is_none() || by_flags.is_none() || given == by_flags,
        "{name} contradicts {MEGATRON_FLAGS}, whose run would not load the result";
        "leave {name} out, or change the flags"
    );
    Ok(given.or(by_flags))
}

impl Sharding {
    pub(crate) fn check(&self) -> Result<()> {
        let Self { tp, pp, ep, etp, first_stage_layers, last_stage_layers, vocab_multiple, .. } = *self;
        let sizes = [tp, pp, ep, etp, first_stage_layers, last_stage_layers, vocab_multiple];
        sizes.into_iter().flatten().try_for_each(check_size)
    }

    /// The sizes, with 1 for those that are absent and TP for the experts' TP.
    pub(crate) fn parallelism(&self) -> Parallelism {
        let tp = self.tp.unwrap_or(1);
        Parallelism {
            tp,
            pp: self.pp.unwrap_or(1),
            ep: self.ep.unwrap_or(1),
            etp: self.etp.unwrap_or(tp),
            first_stage_layers: self.first_stage_layers,
            last_stage_layers: self.last_stage_layers,
            vocab_multiple: self.vocab_multiple.unwrap_or(Parallelism::default().vocab_multiple),
        }
    }

    /// What the flags settle, and the warnings about them.
    fn run(&self, model: &Model, accepted: &Accepted) -> Result<(Run, Vec<String>)> {
        if self.flags.is_empty() {
            return Ok(Default::default());
        }
        let Mapped { family, setting, .. } = model.mapped()?;
        // The tensors, not the config, say how many MTP layers a run may ask for.
        let config = family.with_mtp_layers(&model.checkpoint.config, setting.mtp_layers)?;
        check(family, &config, setting.head, self.trainer.map(Trainer::framework), &self.flags, accepted)?
            .agreed()
    }

    pub(crate) fn request(&self, model: &Model, accepted: &Accepted) -> Result<Request> {
        let (run, warnings) = self.run(model, accepted)?;
        // Megatron finds a checkpoint's format by itself, so its flag only says what the run saves.
        let format = match self.per_rank {
            Some(true) => Format::Legacy,
            Some(false) => Format::TorchDist,
            None => run.format.unwrap_or(Format::TorchDist),
        };
        run.check_loads(format)?;
        let sizes = Self {
            tp: settled(option::TP, self.tp, run.tp)?,
            pp: settled(option::PP, self.pp, run.pp)?,
            ep: settled(option::EP, self.ep, run.ep)?,
            etp: settled(option::ETP, self.etp, run.etp)?,
            first_stage_layers: settled(
                option::FIRST_STAGE,
                self.first_stage_layers,
                run.first_stage_layers,
            )?,
            last_stage_layers: settled(option::LAST_STAGE, self.last_stage_layers, run.last_stage_layers)?,
            vocab_multiple: settled(option::VOCAB_MULTIPLE, self.vocab_multiple, run.vocab_multiple)?,
            ..Self::default()
        };
        // Only slime's flags say outright whether there is a tower.
        let is_certain = run.trainer.map(Framework::parent) == Some(Framework::Slime)
            && model.mapped()?.family.is_multimodal(&model.checkpoint.config)?;
        let name = if self.vision == Some(true) { option::VISION } else { option::TEXT_ONLY };
        Ok(Request {
            trainer: self.trainer.map(Trainer::framework).or(run.trainer),
            layer_keys: settled(option::LAYER_KEYS, self.layer_keys, run.layer_keys)?,
            mtp_layers: settled(option::NO_MTP, self.no_mtp.then_some(0), run.mtp_layers)?,
            vision: if is_certain {
                settled(name, self.vision, run.vision)?
            } else {
                self.vision.or(run.vision)
            },
            parallelism: sizes.parallelism(),
            etp: sizes.etp,
            pipeline: run.pipeline,
            warnings,
            ..Request::new(format)
        })
    }
}
