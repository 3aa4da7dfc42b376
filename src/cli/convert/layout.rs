//! The options that choose a Megatron layout.

use clap::builder::{PossibleValue, PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

use crate::cli::source::trainer;
use crate::error::{Result, ensure};
use crate::format::Format;
use crate::mapping::{LayerKeys, Parallelism, Target};
use crate::ops::convert::Request;
use crate::ops::open::Model;

pub fn ranks() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1 << 16)
}

fn layer_keys() -> impl TypedValueParser<Value = LayerKeys> {
    let by_name = |name: String| if name == "stacked" { LayerKeys::Stacked } else { LayerKeys::PerLayer };
    PossibleValuesParser::new(["stacked", "per-layer"]).map(by_name)
}

fn format() -> impl TypedValueParser<Value = Format> {
    let by_name = |name: String| if name == "torch_dist" { Format::TorchDist } else { Format::Legacy };
    PossibleValuesParser::new(["torch_dist".into(), PossibleValue::new("legacy").alias("torch")]).map(by_name)
}

#[derive(clap::Args, Clone, Debug, Default)]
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
    pub etp: Option<usize>,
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
    pub fn is_given(&self) -> bool {
        self.tp.or(self.pp).or(self.ep).or(self.etp).is_some()
    }

    pub fn parallelism(&self) -> Parallelism {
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

#[derive(clap::Args, Clone, Debug)]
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
    /// The flags of the run that will load it. They are checked against the config, and settle the layout
    #[arg(index = 3, last = true, value_name = "MEGATRON FLAGS", help_heading = None)]
    flags: Vec<String>,
}

impl LayoutArgs {
    pub fn request(self, model: &Model) -> Result<Request> {
        ensure!(self.flags.is_empty(), "not wired");
        Ok(Request {
            format: self.format.unwrap_or(Format::TorchDist),
            trainer: self.trainer,
            layer_keys: self.layer_keys,
            mtp_layers: self.no_mtp.then_some(0),
            vision: (self.vision || self.text_only).then_some(self.vision),
            parallelism: self.parallel.parallelism(),
            etp: self.parallel.etp,
            fleet: false,
        })
    }
}
