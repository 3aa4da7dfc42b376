//! The options of `--fp8`.

use crate::cli::values::{first_given, one_of};
use crate::error::{Result, bail};
use crate::job::{Fp8Container, Fp8Options, Strategy};

const BLOCKS: Strategy = Strategy::Block([128, 128]);
const CONTAINERS: [(&str, Fp8Container); 2] =
    [("fp8", Fp8Container::Fp8), ("compressed-tensors", Fp8Container::CompressedTensors)];
const STRATEGIES: [(&str, Strategy); 3] =
    [("block", BLOCKS), ("channel", Strategy::Channel), ("tensor", Strategy::Tensor)];

#[derive(clap::Args)]
#[command(next_help_heading = "FP8")]
pub struct Fp8Args {
    /// What shares a scale [default: block; tensor with scales of inputs]
    #[arg(long, value_parser = one_of(STRATEGIES))]
    strategy: Option<Strategy>,
    /// The rows and columns of a block [default: 128 128]
    #[arg(long, value_name = "N", num_args = 1..=2, value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    block_size: Vec<u16>,
    /// Make every scale a power of two
    #[arg(long, value_name = "FORMAT", value_parser = ["ue8m0"])]
    scale_fmt: Option<String>,
    /// The quant_method to write [default: one that engines load for the model]
    #[arg(long, value_parser = one_of(CONTAINERS))]
    container: Option<Fp8Container>,
    /// Per tensor: give each part of a fused module its own scale, as slime does
    #[arg(long)]
    no_share_scales: bool,
}

impl Fp8Args {
    pub fn first_given(&self) -> Option<&'static str> {
        first_given([
            ("--strategy", self.strategy.is_some()),
            ("--block-size", !self.block_size.is_empty()),
            ("--scale-fmt", self.scale_fmt.is_some()),
            ("--container", self.container.is_some()),
            ("--no-share-scales", self.no_share_scales),
        ])
    }

    /// slime's command lines get what slime writes, whatever the model.
    pub fn options(&self, from_slime: bool) -> Result<Fp8Options> {
        let strategy = match (self.strategy, &self.block_size[..]) {
            (strategy, []) => strategy.or(from_slime.then_some(BLOCKS)),
            (Some(Strategy::Channel | Strategy::Tensor), _) => {
                bail!("--block-size belongs to --strategy block"; "leave one of them out")
            }
            (_, &[side]) => Some(Strategy::Block([side.into(); 2])),
            (_, &[rows, columns]) => Some(Strategy::Block([rows.into(), columns.into()])),
            _ => bail!("--block-size has too many numbers"; "give the rows and the columns"),
        };
        let slimes = (from_slime && strategy != Some(Strategy::Channel)).then_some(Fp8Container::Fp8);
        Ok(Fp8Options {
            strategy,
            ue8m0: self.scale_fmt.is_some(),
            share_scales: !self.no_share_scales,
            container: self.container.or(slimes),
        })
    }
}
