//! The options of `--fp8`.

use crate::cli::values::first_given;
use crate::error::{Result, bail};
use crate::job::{Fp8Options, Strategy};

#[derive(clap::Args)]
#[command(next_help_heading = "FP8")]
pub struct Fp8Args {
    /// What shares a scale [default: block]
    #[arg(long, value_enum)]
    strategy: Option<StrategyName>,
    /// The rows and columns of a block [default: 128 128]
    #[arg(long, value_name = "N", num_args = 1..=2, value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    block_size: Vec<u16>,
    /// Make every scale a power of two
    #[arg(long, value_name = "FORMAT", value_parser = ["ue8m0"])]
    scale_fmt: Option<String>,
    /// Per tensor: give each part of a fused module its own scale, as slime does
    #[arg(long)]
    no_share_scales: bool,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum StrategyName {
    Block,
    Channel,
    Tensor,
}

impl Fp8Args {
    pub fn first_given(&self) -> Option<&'static str> {
        first_given([
            ("--strategy", self.strategy.is_some()),
            ("--block-size", !self.block_size.is_empty()),
            ("--scale-fmt", self.scale_fmt.is_some()),
            ("--no-share-scales", self.no_share_scales),
        ])
    }

    pub fn options(&self) -> Result<Fp8Options> {
        let strategy = match (self.strategy.unwrap_or(StrategyName::Block), self.block_size.as_slice()) {
            (StrategyName::Block, []) => Fp8Options::default().strategy,
            (StrategyName::Block, &[side]) => Strategy::Block([side.into(); 2]),
            (StrategyName::Block, &[rows, columns]) => Strategy::Block([rows.into(), columns.into()]),
            (StrategyName::Block, _) => {
                bail!("--block-size has too many numbers"; "give the rows and the columns")
            }
            (StrategyName::Channel, []) => Strategy::Channel,
            (StrategyName::Tensor, []) => Strategy::Tensor,
            _ => bail!("--block-size belongs to --strategy block"; "leave one of them out"),
        };
        Ok(Fp8Options { strategy, ue8m0: self.scale_fmt.is_some(), share_scales: !self.no_share_scales })
    }
}
