//! The options that choose a Megatron layout.

use clap::builder::{PossibleValue, PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

use super::values::{one_of, trainer};
use crate::checkpoint::MAX_RANKS;
use crate::job::{LayerKeys, Sharding, Trainer};

pub fn ranks() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_RANKS as u64)
}

fn layer_keys() -> impl TypedValueParser<Value = LayerKeys> {
    one_of([("stacked", LayerKeys::Stacked), ("per-layer", LayerKeys::PerLayer)])
}

/// Whether it is a file for each rank.
fn format() -> impl TypedValueParser<Value = bool> {
    let names = ["torch_dist".into(), PossibleValue::new("legacy").alias("torch")];
    PossibleValuesParser::new(names).map(|name| name != "torch_dist")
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
    pub fn asked(&self) -> Option<Sharding> {
        (*self != Self::default()).then(|| self.sizes())
    }

    fn sizes(&self) -> Sharding {
        Sharding {
            tp: self.tp,
            pp: self.pp,
            ep: self.ep,
            etp: self.etp,
            first_stage_layers: self.decoder_first_pipeline_num_layers,
            last_stage_layers: self.decoder_last_pipeline_num_layers,
            vocab_multiple: self.make_vocab_size_divisible_by,
            ..Sharding::default()
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Layout")]
pub struct LayoutArgs {
    /// Who will load it. Needed where the two want different keys
    #[arg(long, value_parser = trainer())]
    trainer: Option<Trainer>,
    /// One sharded checkpoint for any parallelism, or a file for each rank [default: torch_dist]
    #[arg(long, alias = "ckpt-format", value_name = "FORMAT", value_parser = format())]
    format: Option<bool>,
    /// One key for all layers, or one for each [default: as the trainer does]
    #[arg(long, value_name = "KIND", value_parser = layer_keys())]
    layer_keys: Option<LayerKeys>,
    /// Leave the MTP layers out
    #[arg(long)]
    no_mtp: bool,
    /// Write the vision tower, as --trainer megatron does
    #[arg(long, conflicts_with = "text_only")]
    vision: bool,
    /// Leave the vision tower and any other out, as --trainer slime does
    #[arg(long)]
    text_only: bool,
    #[command(flatten)]
    parallel: ParallelArgs,
}

impl LayoutArgs {
    pub fn sharding(&self, flags: Vec<String>) -> Sharding {
        Sharding {
            trainer: self.trainer,
            per_rank: self.format,
            layer_keys: self.layer_keys,
            no_mtp: self.no_mtp,
            vision: (self.vision || self.text_only).then_some(self.vision),
            flags,
            ..self.parallel.sizes()
        }
    }
}
