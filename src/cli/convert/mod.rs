//! `zoo convert`.

mod layout;

use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use clap::Subcommand;

pub use self::layout::ParallelArgs;
use self::layout::{LayoutArgs, ranks};
use super::merge::MergeArgs;
use super::output::quoted;
use super::quantize::QuantArgs;
use super::source::SourceArgs;
use super::write::{Account, ExportArgs, Job, ShardedLayout, WriteArgs, source_and_destination};
use super::{Output, Status};
use crate::error::{Result, bail, ensure};
use crate::format::Format;
use crate::format::hf::{self};
use crate::hub::Download;
use crate::mapping::{Parallelism, Setting};
use crate::open::{self, Located, Model, OpenOptions};
use crate::steps::convert::{self, Conversion, Request};
use crate::steps::merge::{export_adapter, is_bridge_adapter};

#[derive(clap::Args)]
#[command(
    override_usage = "zoo convert <hf-to-dist|dist-to-hf|reshard|hf-to-paddle|paddle-to-hf> <SRC> <DST> [OPTIONS]"
)]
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
    reading: SourceArgs,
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
    /// slime's exporter takes it; zoo finds the family in the config.
    #[arg(long, hide = true)]
    model_name: Option<String>,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    quant: QuantArgs,
}

/// The sources that a command reads. With another, the user meant another command.
#[derive(Clone, Copy)]
enum Reads {
    Any,
    Only(Format),
    /// Pickled Hugging Face weights count: they become safetensors.
    AllButSafetensors,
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
        let positional = [self.first.as_deref(), self.second.as_deref()];
        let (source, destination) =
            source_and_destination(self.input_dir.as_deref(), self.output_dir.as_deref(), positional)?;
        let inputs = [self.reading.inputs(source)?, self.merge.inputs(), more_inputs].concat();
        let job = self.write.start(destination, &inputs)?;
        Ok(Started { source, destination, options: self.reading.options_for(&self.write)?, job })
    }

    fn verify_command(&self, started: &Started) -> String {
        self.merge.verify_command(&self.reading, started.source, started.destination)
    }
}

impl Reads {
    fn check(self, found: &Located) -> Result<()> {
        let is_read = match self {
            Self::Any => true,
            Self::Only(format) => found.format == format,
            Self::AllButSafetensors => found.format != Format::HuggingFace || !hf::has_weights(&found.folder),
        };
        if !is_read {
            let (kind, commands) = match found.format {
                Format::HuggingFace => ("Hugging Face", "hf-to-dist or hf-to-paddle"),
                Format::Paddle => ("Paddle", "paddle-to-hf or reshard"),
                Format::TorchDist | Format::Legacy => ("Megatron", "dist-to-hf or reshard"),
                Format::Dcp => ("PyTorch distributed", "dist-to-hf or reshard"),
            };
            bail!(
                "{} is a {kind} checkpoint, which this command does not read", found.source.display();
                "use `zoo convert` with {commands}"
            );
        }
        Ok(())
    }
}

impl Started<'_> {
    fn locate(&self, reads: Reads) -> Result<Located> {
        // Most Hub ids are Hugging Face models: refuse one before it is downloaded.
        if !matches!(reads, Reads::Any | Reads::Only(Format::HuggingFace))
            && !self.source.exists()
            && let Ok(listed) = open::locate(self.source, Download::Headers)
            && listed.format == Format::HuggingFace
        {
            reads.check(&listed)?;
        }
        let found = open::locate(self.source, self.options.download)?;
        reads.check(&found)?;
        Ok(found)
    }
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    match args.command {
        Command::HfToDist(args) => to_megatron(args, Reads::Only(Format::HuggingFace), output),
        Command::Reshard(args) => to_megatron(args, Reads::Any, output),
        Command::HfToPaddle(args) => to_paddle(args, output),
        Command::DistToHf(args) => to_hf(args, Reads::AllButSafetensors, output),
        Command::PaddleToHf(args) => to_hf(args, Reads::Only(Format::Paddle), output),
    }
}

fn to_megatron(args: ToMegatron, reads: Reads, output: &Output) -> Result<Status> {
    to_sharded(
        &args.common,
        reads,
        |model, options| args.layout.request(model, &args.flags, &options.accepted),
        output,
    )
}

fn to_paddle(ToPaddle { tp, fleet, common }: ToPaddle, output: &Output) -> Result<Status> {
    let parallelism = Parallelism { tp, ..Parallelism::default() };
    let request = Request { parallelism, fleet, ..Request::new(Format::Paddle) };
    to_sharded(&common, Reads::Any, |_, _| Ok(request), output)
}

fn to_sharded(
    common: &Common,
    reads: Reads,
    request: impl FnOnce(&Model, &OpenOptions) -> Result<Request>,
    output: &Output,
) -> Result<Status> {
    let started = common.start(Vec::new())?;
    let mut model = started.locate(reads)?.open(&started.options)?;
    let merged = common.merge.request(started.source, &started.options).apply(&mut model)?;
    let request = request(&model, &started.options)?;
    let mut account = Account::new(&model, request.format, output);
    request.warnings.iter().for_each(|warning| account.warn(warning.clone(), output));
    account.announce(merged, output);

    let Conversion { plan, setting, converted, left_out, changes } =
        convert::shard(model, &request, common.write.dtype)?;
    (account.converted, account.left_out) = (converted, left_out);
    account.add_changes(changes);
    // Given the folder within it, Megatron loads nothing and trains on random weights.
    let root: PathBuf = std::path::absolute(started.destination)?.components().collect();
    account.next = Some(match request.format {
        Format::Paddle => common.verify_command(&started),
        Format::Legacy => format!("start training with --load {} --ckpt-format torch", quoted(&root)),
        _ => format!("start training with --load {}", quoted(&root)),
    });
    let load = (request.format != Format::Paddle).then(|| root.display().to_string());
    let Setting { target: trainer, layer_keys, mtp_layers, vision, parallelism, .. } = setting;
    account.layout = Some(ShardedLayout { trainer, layer_keys, mtp_layers, vision, parallelism, load });
    // The process is about to end, and freeing a million spans one by one would only delay that.
    started.job.finish(&ManuallyDrop::new(plan), account, output)
}

fn to_hf(ToHf { common, export, quant, .. }: ToHf, reads: Reads, output: &Output) -> Result<Status> {
    let quantization = quant.request(false, &common.write)?;
    let started = common.start(quant.inputs())?;
    let found = started.locate(reads)?;
    if is_bridge_adapter(&found.folder.path) {
        ensure!(
            quantization.is_none() && !common.merge.is_given(),
            "{} holds only an adapter, which cannot be quantized or merged into", started.source.display();
            "give its base as the source, and it as --lora"
        );
        return to_peft(&found.folder.path, started, output);
    }
    let mut model = found.open(&started.options)?;
    let mut account = Account::new(&model, Format::HuggingFace, output);
    let merges = common.merge.request(started.source, &started.options);
    let (changes, merged) = merges.export(&mut model, export.add_missing)?;
    account.announce(merged, output);
    account.copied = changes.added.len();
    account.converted = model.checkpoint.tensors.len().saturating_sub(account.copied);
    account.add_changes(changes);
    account.next = Some(common.verify_command(&started));
    let checkpoint = match quantization {
        Some(request) => request.quantize(&model, started.destination, &mut account, output)?,
        None => model.checkpoint,
    };
    started.job.finish(&hf::plan(&checkpoint, export.shards.max_shard_size), account, output)
}

/// Exports a LoRA checkpoint of Megatron-Bridge.
fn to_peft(source: &Path, Started { options, job, .. }: Started, output: &Output) -> Result<Status> {
    let (plan, converted, warnings) = export_adapter(source, &options)?;
    let mut account = Account {
        source_format: Format::TorchDist.to_string(),
        format: "peft".into(),
        converted,
        notes: vec!["the checkpoint holds only adapters, so this is a PEFT adapter for the origin".into()],
        ..Account::default()
    };
    warnings.into_iter().for_each(|warning| account.warn(warning, output));
    job.finish(&plan, account, output)
}
