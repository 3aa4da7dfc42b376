//! `zoo delta`.

use std::path::PathBuf;

use super::merge::MergeArgs;
use super::quantize::QuantArgs;
use super::source::SourceArgs;
use super::values::one_of;
use super::write::{ExportArgs, WriteArgs};
use super::{Output, Status, account};
use crate::error::{AddContext, Result};
use crate::job::{Delta, DeltaFormat, Input, Step};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write what changed from one version of a model to the next
    Make(Box<MakeArgs>),
    /// Write the model that a base becomes under some deltas
    #[command(override_usage = "zoo delta apply <BASE> <DELTA>... <DST> [OPTIONS]")]
    Apply(Box<ApplyArgs>),
}

#[derive(clap::Args)]
pub struct MakeArgs {
    /// The version that the engine has, in any format. Unless it is quantized, it is quantized as NEW is
    old: PathBuf,
    /// The next version, in any format
    new: PathBuf,
    /// The folder that the engine watches. It gains weight_vN or patch-N.safetensors
    dst: PathBuf,
    /// slime's form, which miles shares, or vLLM's sparse_disk
    #[arg(long, value_parser = one_of([("slime", DeltaFormat::Slime), ("vllm", DeltaFormat::Vllm)]))]
    format: DeltaFormat,
    /// The number of NEW. The checkpoint that the engine started from is 0
    #[arg(long, value_name = "N")]
    version: u64,
    #[command(flatten)]
    quant: QuantArgs,
    #[command(flatten)]
    reading: SourceArgs,
    #[command(flatten)]
    merge: MergeArgs,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    write: WriteArgs,
}

#[derive(clap::Args)]
pub struct ApplyArgs {
    /// The version that the first delta was made from
    base: PathBuf,
    /// Versions in their order, or the folder that holds them. Then the Hugging Face folder to write
    #[arg(value_name = "DELTA... DST", required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    reading: SourceArgs,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    write: WriteArgs,
}

pub fn run(command: Command, output: &Output) -> Result<Status> {
    match command {
        Command::Make(args) => make(*args, output),
        Command::Apply(args) => {
            let ApplyArgs { base, paths: mut deltas, reading, export, write } = *args;
            let dst = deltas.pop().filter(|_| !deltas.is_empty()).context("DST is missing")?;
            let job = export.job(&write, reading.of(&base), &dst, Vec::new()).then(Step::Patch(deltas));
            account::print(&write.run(&job, output, Input::locate)?, None, output)
        }
    }
}

fn make(args: MakeArgs, output: &Output) -> Result<Status> {
    let MakeArgs { old, new, dst, format, version, quant, reading, merge, export, write } = args;
    let (quantize, note) = quant.step(false)?.unzip();
    let mut job = export.job(&write, reading.of(&new), &dst, merge.steps()?);
    job.steps.extend(quantize);
    let mut account = Delta::new(old, job, format, version).execute(&write.context(output)?, write.mode())?;
    account.notes.extend(note.flatten());
    account::print(&account, None, output)
}
