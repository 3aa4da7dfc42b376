//! `zoo quantize` and `zoo dequantize`.

mod options;

use std::path::PathBuf;

use serde_json::json;

pub use self::options::QuantArgs;
use super::merge::MergeArgs;
use super::output::quoted;
use super::source::SourceArgs;
use super::write::{Account, ShardArgs, WriteArgs};
use super::{Output, Status};
use crate::error::{Context, Result, bail};
use crate::format::hf;
use crate::ops::open::open;

#[derive(clap::Args)]
#[command(override_usage = "zoo quantize <SRC> <DST> <--int4|--fp8|--mxfp4|--qat> [OPTIONS]")]
pub struct Args {
    /// A checkpoint of any format, or a Hub id
    #[arg(value_name = "SRC", required_unless_present = "model_dir")]
    source: Option<PathBuf>,
    /// The Hugging Face folder to write
    #[arg(value_name = "DST", required_unless_present = "save_dir")]
    destination: Option<PathBuf>,
    /// Take MTP layers or a vision tower that a Megatron source lacks from --origin
    #[arg(long)]
    add_missing: bool,
    #[command(flatten)]
    shards: ShardArgs,
    #[command(flatten)]
    merge: MergeArgs,
    #[command(flatten)]
    quant: QuantArgs,
    /// slime's spelling of SRC
    #[arg(long, value_name = "SRC", conflicts_with = "source", help_heading = options::SLIME)]
    model_dir: Option<PathBuf>,
    /// slime's spelling of DST
    #[arg(long, value_name = "DST", conflicts_with = "destination", help_heading = options::SLIME)]
    save_dir: Option<PathBuf>,
    /// slime's; zoo takes --threads
    #[arg(long, hide = true)]
    max_workers: Option<usize>,
    #[command(flatten)]
    reading: SourceArgs,
    #[command(flatten)]
    write: WriteArgs,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let from_slime = args.model_dir.is_some() || args.save_dir.is_some();
    let Some(request) = args.quant.request_from(from_slime, &args.write)? else {
        bail!("no format was chosen"; "add --int4, --fp8 or --mxfp4");
    };
    let source = args.source.or(args.model_dir).context("SRC is missing")?;
    let destination = args.destination.or(args.save_dir).context("DST is missing")?;
    let inputs =
        [vec![source.clone()], args.reading.inputs()?, args.merge.inputs(), args.quant.inputs()].concat();
    let job = args.write.start(&destination, inputs)?;

    let options = args.reading.options_for(&args.write)?;
    let mut model = open(&source, &options)?;
    let changes = args.merge.export(&mut model, args.add_missing, &source, &options, output)?;
    let mut account = Account { notes: changes.notes, ..Account::default() };
    if args.max_workers.is_some() {
        account.notes.push("--max-workers has no effect: zoo uses every core, or --threads".into());
    }
    let checkpoint = request.quantize(&model, &destination, &mut account, output)?;
    let origin = args.reading.origin.map(|origin| format!(" --origin {}", quoted(origin.display())));
    let [source, destination] = [source, destination].map(|folder| quoted(folder.display()));
    // After a merge the source is another model.
    account.next = Some(match args.merge.inputs().is_empty() {
        true => format!("zoo verify {source} {destination}{}", origin.unwrap_or_default()),
        false => format!("zoo verify {destination}"),
    });
    job.finish(&hf::plan(&checkpoint, args.shards.max_shard_size), account, output)
}

#[derive(clap::Args)]
pub struct DequantizeArgs {
    /// A quantized Hugging Face folder or Hub id
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The Hugging Face folder to write
    #[arg(value_name = "DST")]
    destination: PathBuf,
    #[command(flatten)]
    shards: ShardArgs,
    #[command(flatten)]
    reading: SourceArgs,
    #[command(flatten)]
    write: WriteArgs,
}

pub fn dequantize(args: DequantizeArgs, output: &Output) -> Result<Status> {
    let DequantizeArgs { source, destination, shards, reading, write } = args;
    let job = write.start(&destination, [vec![source.clone()], reading.inputs()?].concat())?;
    let mut model = open(&source, &reading.options_for(&write)?)?;
    let Some(quantization) = model.quantization.clone() else {
        bail!("{} is not quantized", source.display(); "it can be used as it is");
    };
    let mut notes = model.export(false, write.dtype)?.notes;
    let (form, converted) = (quantization.describe(), quantization.weights.len());
    notes.insert(0, format!("{converted} weights were {form}"));
    let folders = [source, destination].map(|folder| quoted(folder.display())).join(" ");
    let account = Account {
        converted,
        copied: model.checkpoint.tensors.len() - converted,
        left_out: quantization.extras.into_keys().collect(),
        notes,
        next: Some(format!("zoo verify {folders}")),
        details: [("dequantized".to_owned(), json!(form))].into_iter().collect(),
    };
    job.finish(&hf::plan(&model.checkpoint, shards.max_shard_size), account, output)
}
