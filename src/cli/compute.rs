//! The options that say where a command works, and with how much of the machine.

use super::{Output, bar, values};
use crate::context::Context;
use crate::device::{DeviceChoice, Precision};

#[derive(clap::Args)]
#[command(next_help_heading = "Computing")]
pub struct DeviceArgs {
    /// Where to compute; auto takes a GPU if there is one
    #[arg(long, default_value = "auto", value_parser = values::device())]
    pub device: DeviceChoice,
    /// The type of activations and products; bf16 is faster, less exact, and needs a GPU
    #[arg(long, default_value = "f32", value_parser = values::precision())]
    pub precision: Precision,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Resources")]
pub struct ResourceArgs {
    /// Threads to use [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Memory for buffers, such as 64MiB or 1GB [default: 384MiB at most]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_memory: Option<u64>,
}

impl ResourceArgs {
    pub fn context(&self, output: &Output) -> Context {
        let context = bar::showing(output).threads(self.threads.map_or(0, usize::from));
        match self.max_memory {
            Some(bytes) => context.max_memory(bytes),
            None => context,
        }
    }
}
