//! `zoo convert`.

mod layout;

use std::path::{Path, PathBuf};

use clap::Subcommand;
use serde_json::json;

pub use self::layout::ParallelArgs;
use self::layout::{LayoutArgs, ranks};
use super::merge::{MergeArgs, export_adapter};
use super::output::quoted;
use super::quantize::QuantArgs;
use super::source::SourceArgs;
use super::write::{Account, Job, ShardArgs, WriteArgs};
use super::{Output, Status};
use crate::config::Object;
use crate::error::{Result, bail, ensure};
use crate::format::{Format, hf};
use crate::mapping::{Parallelism, Setting, Target};
use crate::ops::convert::{self, Conversion, Request};
use crate::ops::merge::is_bridge_adapter;
use crate::ops::open::{self, Changes, Model, OpenOptions};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Hugging Face to Megatron
    #[command(override_usage = "zoo convert hf-to-dist <SRC> <DST> [OPTIONS] [-- MEGATRON FLAGS...]")]
    HfToDist(ToMegatron),
    /// Megatron (torch_dist or per-rank) or FSDP to Hugging Face
    #[command(override_usage = "zoo convert dist-to-hf <SRC> <DST> [OPTIONS]")]
    DistToHf(ToHf),
    /// Any checkpoint to another Megatron layout, trainer or parallelism
    #[command(override_usage = "zoo convert reshard <SRC> <DST> [OPTIONS] [-- MEGATRON FLAGS...]")]
    Reshard(ToMegatron),
    /// Hugging Face to Paddle's FlexCheckpoint
    #[command(override_usage = "zoo convert hf-to-paddle <SRC> <DST> [OPTIONS]")]
    HfToPaddle(ToPaddle),
    /// Paddle's FlexCheckpoint to Hugging Face
    #[command(override_usage = "zoo convert paddle-to-hf <SRC> <DST> [OPTIONS]")]
    PaddleToHf(ToHf),
}

/// What every conversion takes.
#[derive(clap::Args)]
struct Common {
    /// A folder, or a Hub id such as org/name[@revision]
    #[arg(index = 1, value_name = "SRC", help_heading = None)]
    first: Option<PathBuf>,
    /// The folder to write
    #[arg(index = 2, value_name = "DST", help_heading = None)]
    second: Option<PathBuf>,
    #[arg(long, alias = "hf-checkpoint", hide = true)]
    input_dir: Option<PathBuf>,
    #[arg(long, alias = "save", hide = true)]
    output_dir: Option<PathBuf>,
    #[command(flatten)]
    source: SourceArgs,
    /// The rows of the vocabulary to keep, where training added tokens [default: the config's]
    #[arg(long, value_name = "N", help_heading = "Reading")]
    vocab_size: Option<usize>,
    #[command(flatten)]
    merge: MergeArgs,
    #[command(flatten)]
    write: WriteArgs,
}

#[derive(clap::Args)]
struct ToMegatron {
    #[command(flatten)]
    layout: LayoutArgs,
    #[command(flatten)]
    common: Common,
    /// The flags of the run that will load it. They are checked against the config, and settle the layout
    #[arg(index = 3, last = true, value_name = "MEGATRON FLAGS", help_heading = None)]
    flags: Vec<String>,
}

#[derive(clap::Args)]
struct ToPaddle {
    /// Tensor parallel size
    #[arg(long, value_name = "N", default_value = "1", value_parser = ranks())]
    tp: usize,
    /// Use the names of PaddleFleet's models
    #[arg(long)]
    fleet: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct ToHf {
    /// Take MTP layers or a vision tower that the checkpoint lacks from the origin
    #[arg(long, short, alias = "add-missing-from-origin-hf")]
    add_missing: bool,
    #[command(flatten)]
    shards: ShardArgs,
    /// slime's exporter takes it; zoo finds the family in the config.
    #[arg(long, hide = true)]
    model_name: Option<String>,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    quant: QuantArgs,
}

/// A conversion whose paths are settled and guarded.
struct Started<'a> {
    source: &'a Path,
    destination: &'a Path,
    options: OpenOptions,
    job: Job<'a>,
}

impl Common {
    fn start(&self, more_inputs: Vec<PathBuf>) -> Result<Started<'_>> {
        let mut given = self.first.iter().chain(&self.second);
        let source = self.input_dir.as_ref().or_else(|| given.next());
        let destination = self.output_dir.as_ref().or_else(|| given.next());
        let (Some(source), Some(destination), None) = (source, destination, given.next()) else {
            bail!("a conversion takes one source and one destination"; "give SRC DST; --help says more");
        };
        let inputs = [vec![source.clone()], self.source.inputs()?, self.merge.inputs(), more_inputs].concat();
        let job = self.write.start(destination, inputs)?;
        let options = OpenOptions { vocab_size: self.vocab_size, ..self.source.options_for(&self.write)? };
        Ok(Started { source, destination, options, job })
    }
}

impl Started<'_> {
    /// Opens the source, unless its format shows that the user meant another command.
    fn open(&self, fits: impl Fn(Format, &hf::Folder) -> bool) -> Result<Model> {
        let found = open::locate(self.source, self.options.need)?;
        let commands = match found.format {
            Format::HuggingFace => "hf-to-dist or hf-to-paddle",
            Format::Paddle => "paddle-to-hf or reshard",
            _ => "dist-to-hf or reshard",
        };
        let format = if found.format == Format::HuggingFace {
            "Hugging Face".to_owned()
        } else {
            found.format.to_string()
        };
        ensure!(
            fits(found.format, &found.folder),
            "{} is a {format} checkpoint, which this command does not read", self.source.display();
            "use `zoo convert` with {commands}"
        );
        found.open(&self.options)
    }
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    match args.command {
        Command::HfToDist(args) => to_megatron(args, |format| format == Format::HuggingFace, output),
        Command::Reshard(args) => to_megatron(args, |_| true, output),
        Command::HfToPaddle(ToPaddle { tp, fleet, common }) => {
            let request = Request {
                parallelism: Parallelism { tp, ..Parallelism::default() },
                fleet,
                ..Request::new(Format::Paddle)
            };
            to_sharded(&common, |_| true, |_| Ok(request), output)
        }
        // A folder of pickles counts: it becomes safetensors.
        Command::DistToHf(args) => {
            to_hf(args, |format, folder| format != Format::HuggingFace || !hf::has_weights(folder), output)
        }
        Command::PaddleToHf(args) => to_hf(args, |format, _| format == Format::Paddle, output),
    }
}

fn to_megatron(args: ToMegatron, fits: fn(Format) -> bool, output: &Output) -> Result<Status> {
    to_sharded(&args.common, fits, |model| args.layout.request(model, &args.flags), output)
}

fn to_sharded(
    common: &Common,
    fits: fn(Format) -> bool,
    request: impl FnOnce(&Model) -> Result<Request>,
    output: &Output,
) -> Result<Status> {
    let started = common.start(Vec::new())?;
    let mut model = started.open(|format, _| fits(format))?;
    common.merge.apply(&mut model, started.source, &started.options, output)?;
    let (request, mut details) = (request(&model)?, described(&model)?);
    let Conversion { plan, setting, converted, left_out, changes } =
        convert::shard(model, &request, common.write.dtype)?;
    let Setting { target, layer_keys, mtp_layers, vision, parallelism, .. } = setting;
    details.extend(object(json!({
        "format": request.format.to_string(),
        "trainer": target,
        "layer_keys": layer_keys,
        "mtp_layers": mtp_layers,
        "vision": vision,
        "parallelism": parallelism,
    })));
    // Given the folder within it, Megatron loads nothing and trains on random weights.
    let root = std::path::absolute(started.destination)?.components().collect::<PathBuf>();
    let next = match target {
        Target::Paddle => verify_command(&started, &common.merge),
        _ => {
            details.insert("load".into(), root.to_string_lossy().into());
            let legacy = if request.format == Format::Legacy { " --ckpt-format torch" } else { "" };
            format!("start training with --load {}{legacy}", quoted(root.display()))
        }
    };
    started.job.finish(
        &plan,
        Account { converted, left_out, next: Some(next), ..account(changes, details) },
        output,
    )
}

fn to_hf(args: ToHf, fits: fn(Format, &hf::Folder) -> bool, output: &Output) -> Result<Status> {
    let Common { merge, write, .. } = &args.common;
    let quantization = args.quant.request(write)?;
    let started = args.common.start(args.quant.inputs())?;
    if is_bridge_adapter(started.source) {
        ensure!(
            quantization.is_none() && merge.inputs().is_empty(),
            "{} holds only an adapter, which cannot be quantized or merged into", started.source.display();
            "give its base as the source, and it as --lora"
        );
        return export_adapter(started.source, &started.options, started.job, output);
    }
    let mut model = started.open(fits)?;
    let details = described(&model)?;
    let changes = merge.export(&mut model, args.add_missing, started.source, &started.options, output)?;
    let (all, copied) = (model.checkpoint.tensors.len(), changes.added.len());
    let next = Some(verify_command(&started, merge));
    let mut account =
        Account { converted: all.saturating_sub(copied), copied, next, ..account(changes, details) };
    let checkpoint = match quantization {
        Some(request) => request.quantize(&model, started.destination, &mut account, output)?,
        None => model.checkpoint,
    };
    started.job.finish(&hf::plan(&checkpoint, args.shards.max_shard_size), account, output)
}

fn verify_command(started: &Started, merge: &MergeArgs) -> String {
    let (source, destination) = (quoted(started.source.display()), quoted(started.destination.display()));
    // With something merged in, the two are meant to differ.
    let compared = if merge.inputs().is_empty() { source + " " } else { String::new() };
    format!("zoo verify {compared}{destination}")
}

fn object(json: serde_json::Value) -> Object {
    json.as_object().cloned().unwrap_or_default()
}

fn described(model: &Model) -> Result<Object> {
    Ok(object(
        json!({"family": model.checkpoint.config.model_type()?, "source_format": model.format.to_string()}),
    ))
}

fn account(Changes { notes, narrowed, added }: Changes, mut details: Object) -> Account {
    details.extend(object(json!({"narrowed": narrowed, "added": added})));
    Account { notes, details, ..Account::default() }
}
