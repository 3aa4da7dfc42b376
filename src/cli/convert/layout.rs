//! The options that choose a Megatron layout.

use clap::builder::{PossibleValue, PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

use crate::checkpoint::MAX_RANKS;
use crate::cli::values::{one_of, trainer};
use crate::describe::inspect::Asked;
use crate::error::{Result, ensure};
use crate::format::Format;
use crate::mapping::{LayerKeys, Parallelism, Target};
use crate::megatron::accept::Accepted;
use crate::megatron::check::{Run, check};
use crate::open::{Mapped, Model};
use crate::steps::convert::Request;

pub fn ranks() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_RANKS as u64)
}

fn layer_keys() -> impl TypedValueParser<Value = LayerKeys> {
    one_of([("stacked", LayerKeys::Stacked), ("per-layer", LayerKeys::PerLayer)])
}

fn format() -> impl TypedValueParser<Value = Format> {
    let by_name = |name: String| if name == "torch_dist" { Format::TorchDist } else { Format::Legacy };
    PossibleValuesParser::new(["torch_dist".into(), PossibleValue::new("legacy").alias("torch")]).map(by_name)
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Parallelism")]
pub struct ParallelArgs {
    /// Tensor parallel size [default: 1]
    #[arg(long, alias = "tensor-model-parallel-size", value_name = "N", value_parser = ranks())]
    tp: Option<usize>,
    /// Pipeline parallel size [default: 1]
    #[arg(long, alias = "pipeline-model-parallel-size", value_name = "N", value_parser = ranks())]
    pp: Option<usize>,
    /// Expert parallel size [default: 1]
    #[arg(long, alias = "expert-model-parallel-size", value_name = "N", value_parser = ranks())]
    ep: Option<usize>,
    /// Expert tensor parallel size [default: that of --tp]
    #[arg(long, alias = "expert-tensor-parallel-size", value_name = "N", value_parser = ranks())]
    etp: Option<usize>,
    /// Layers in the first pipeline stage
    #[arg(long, value_name = "N", value_parser = ranks())]
    decoder_first_pipeline_num_layers: Option<usize>,
    /// Layers in the last pipeline stage
    #[arg(long, value_name = "N", value_parser = ranks())]
    decoder_last_pipeline_num_layers: Option<usize>,
    /// Megatron pads the vocabulary to a multiple of this times TP [default: 128]
    #[arg(long, value_name = "N", value_parser = ranks())]
    make_vocab_size_divisible_by: Option<usize>,
}

impl ParallelArgs {
    /// None if no size was given.
    pub fn asked(&self) -> Option<Asked> {
        (*self != Self::default())
            .then(|| Asked { parallelism: self.parallelism(), has_etp: self.etp.is_some() })
    }

    fn parallelism(&self) -> Parallelism {
        let (usual, tp) = (Parallelism::default(), self.tp.unwrap_or(1));
        Parallelism {
            tp,
            pp: self.pp.unwrap_or(1),
            ep: self.ep.unwrap_or(1),
            etp: self.etp.unwrap_or(tp),
            first_stage_layers: self.decoder_first_pipeline_num_layers,
            last_stage_layers: self.decoder_last_pipeline_num_layers,
            vocab_multiple: self.make_vocab_size_divisible_by.unwrap_or(usual.vocab_multiple),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Layout")]
pub struct LayoutArgs {
    /// Who will load it. Needed where the two want different keys
    #[arg(long, value_parser = trainer())]
    trainer: Option<Target>,
    /// One sharded checkpoint for any parallelism, or a file for each rank [default: torch_dist]
    #[arg(long, alias = "ckpt-format", value_parser = format())]
    format: Option<Format>,
    /// One key for all layers, or one for each [default: as the trainer does]
    #[arg(long, value_name = "KIND", value_parser = layer_keys())]
    layer_keys: Option<LayerKeys>,
    /// Leave the MTP layers out
    #[arg(long)]
    no_mtp: bool,
    /// Write the vision tower, as --trainer megatron does
    #[arg(long, conflicts_with = "text_only")]
    vision: bool,
    /// Leave the vision tower out, as --trainer slime does
    #[arg(long)]
    text_only: bool,
    #[command(flatten)]
    parallel: ParallelArgs,
}

/// An option, or what the run's flags say in its place. They may not differ.
fn settled<T: PartialEq>(name: &str, option: Option<T>, by_flags: Option<T>) -> Result<Option<T>> {
    ensure!(
        option.is_none() || by_flags.is_none() || option == by_flags,
        "{name} contradicts the flags after `--`, whose run would not load the result";
        "leave {name} out, or change the flags"
    );
    Ok(option.or(by_flags))
}

impl LayoutArgs {
    fn run(&self, model: &Model, flags: &[String], accepted: &Accepted) -> Result<(Run, Vec<String>)> {
        if flags.is_empty() {
            return Ok(Default::default());
        }
        let Mapped { family, setting, .. } = model.mapped()?;
        // The tensors, not the config, say how many MTP layers a run may ask for.
        let config = family.with_mtp_layers(&model.checkpoint.config, setting.mtp_layers)?;
        check(family, &config, self.trainer, flags, accepted)?.agreed()
    }

    pub fn request(self, model: &Model, flags: &[String], accepted: &Accepted) -> Result<Request> {
        let (run, warnings) = self.run(model, flags, accepted)?;
        let given = self.parallel;
        // Megatron finds a checkpoint's format by itself, so this flag only says what the run saves.
        let format = self.format.or(run.format).unwrap_or(Format::TorchDist);
        run.check_loads(format)?;
        let sizes = ParallelArgs {
            tp: settled("--tp", given.tp, run.tp)?,
            pp: settled("--pp", given.pp, run.pp)?,
            ep: settled("--ep", given.ep, run.ep)?,
            etp: settled("--etp", given.etp, run.etp)?,
            decoder_first_pipeline_num_layers: settled(
                "the first stage's size",
                given.decoder_first_pipeline_num_layers,
                run.first_stage_layers,
            )?,
            decoder_last_pipeline_num_layers: settled(
                "the last stage's size",
                given.decoder_last_pipeline_num_layers,
                run.last_stage_layers,
            )?,
            make_vocab_size_divisible_by: settled(
                "the vocabulary's multiple",
                given.make_vocab_size_divisible_by,
                run.vocab_multiple,
            )?,
        };
        let vision = (self.vision || self.text_only).then_some(self.vision);
        // Only slime's flags say outright whether there is a tower.
        let is_certain = run.trainer == Some(Target::Slime)
            && model.mapped()?.family.has_vision(&model.checkpoint.config)?;
        let name = if self.vision { "--vision" } else { "--text-only" };
        Ok(Request {
            trainer: self.trainer.or(run.trainer),
            layer_keys: settled("--layer-keys", self.layer_keys, run.layer_keys)?,
            mtp_layers: settled("--no-mtp", self.no_mtp.then_some(0), run.mtp_layers)?,
            vision: if is_certain { settled(name, vision, run.vision)? } else { vision.or(run.vision) },
            parallelism: sizes.parallelism(),
            etp: sizes.etp,
            pipeline: run.pipeline,
            warnings,
            ..Request::new(format)
        })
    }
}
