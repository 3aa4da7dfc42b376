//! `zoo dequantize`.

use std::path::PathBuf;

use super::source::SourceArgs;
use super::write::{ShardArgs, WriteArgs};
use super::{Output, Status, account};
use crate::error::Result;
use crate::job::{Input, Step};

#[derive(clap::Args)]
pub struct Args {
    /// A quantized Hugging Face folder or Hub id
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The Hugging Face folder to write
    #[arg(value_name = "DST")]
    destination: PathBuf,
    #[command(flatten)]
    reading: SourceArgs,
    #[command(flatten)]
    shards: ShardArgs,
    #[command(flatten)]
    write: WriteArgs,
}

pub fn run(Args { source, destination, reading, shards, write }: Args, output: &Output) -> Result<Status> {
    let mut job = write.job(reading.of(&source), &destination, []).then(Step::Dequantize);
    job.target.max_shard_size = shards.max_shard_size;
    let account = write.run(&job, output, Input::locate)?;
    account::print(&account, Some(reading.verify_pair(&source, &destination)), output)
}
