//! `zoo quantize`.

mod calibration;
mod fp8;
mod int4;
mod options;

use std::path::PathBuf;

pub use self::options::QuantArgs;
use super::merge::MergeArgs;
use super::source::SourceArgs;
use super::write::{ExportArgs, WriteArgs, source_and_destination};
use super::{Output, Status, account};
use crate::error::{Result, bail};
use crate::job::Input;

#[derive(clap::Args)]
#[command(
    override_usage = "zoo quantize <SRC> <DST> <--int4|--fp8|--nvfp4|--mxfp4|--mxfp8|--int8|--qat|--like MODEL> [OPTIONS]"
)]
pub struct Args {
    /// A checkpoint in any format, or a Hub id
    #[arg(value_name = "SRC")]
    first: Option<PathBuf>,
    /// The Hugging Face folder to write
    #[arg(value_name = "DST")]
    second: Option<PathBuf>,
    #[command(flatten)]
    quant: QuantArgs,
    /// slime's spelling of SRC
    #[arg(long, value_name = "SRC", help_heading = options::SLIME)]
    model_dir: Option<PathBuf>,
    /// slime's spelling of DST
    #[arg(long, value_name = "DST", help_heading = options::SLIME)]
    save_dir: Option<PathBuf>,
    /// slime's; zoo takes --threads
    #[arg(long, hide = true)]
    max_workers: Option<usize>,
    #[command(flatten)]
    reading: SourceArgs,
    #[command(flatten)]
    merge: MergeArgs,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    write: WriteArgs,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let Args { first, second, quant, model_dir, save_dir, max_workers, reading, merge, export, write } =
        &args;
    let positional = [first.as_deref(), second.as_deref()];
    let (source, destination) =
        source_and_destination(model_dir.as_deref(), save_dir.as_deref(), positional)?;
    let Some((quantize, note)) = quant.step(model_dir.is_some() || save_dir.is_some())? else {
        bail!("no format was chosen"; "{}", options::ADD_A_FORMAT);
    };
    let job = export.job(write, reading.of(source), destination, merge.steps()?).then(quantize);
    let mut account = write.run(&job, output, Input::locate)?;
    account.notes.extend(note);
    if max_workers.is_some() {
        account.notes.push("--max-workers has no effect: zoo uses every core, or --threads".into());
    }
    account::print(&account, Some(merge.verify_command(reading, source, destination)), output)
}
