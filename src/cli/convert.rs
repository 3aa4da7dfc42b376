//! `zoo convert`.

use std::path::{Path, PathBuf};

use super::cut::CutArgs;
use super::layout::{LayoutArgs, ranks};
use super::merge::MergeArgs;
use super::output::quoted;
use super::quantize::QuantArgs;
use super::source::SourceArgs;
use super::write::{ExportArgs, ShardArgs, WriteArgs, source_and_destination};
use super::{Output, Status, account};
use crate::error::{Result, bail};
use crate::format::{Format, hf};
use crate::hub::Download;
use crate::job::{Account, Cut, Input, Job, OutputFormat, PEFT, Step};
use crate::mapping::Framework;
use crate::open::{self, Located};

#[derive(clap::Subcommand)]
#[command(
    override_usage = "zoo convert <hf-to-dist|dist-to-hf|reshard|hf-to-hf|hf-to-paddle|paddle-to-hf|hf-to-comfyui|comfyui-to-hf> <SRC> <DST> [OPTIONS]"
)]
pub enum Command {
    /// Hugging Face to Megatron
    #[command(override_usage = "zoo convert hf-to-dist <SRC> <DST> [OPTIONS] [-- MEGATRON FLAGS...]")]
    HfToDist(HfToDist),
    /// Megatron (torch_dist or per-rank), FSDP, verl or DeepSpeed to Hugging Face
    #[command(override_usage = "zoo convert dist-to-hf <SRC> <DST> [OPTIONS]")]
    DistToHf(DistToHf),
    /// Any checkpoint to another Megatron layout, trainer or parallelism
    #[command(override_usage = "zoo convert reshard <SRC> <DST> [OPTIONS] [-- MEGATRON FLAGS...]")]
    Reshard(Reshard),
    /// Hugging Face to other shards, another dtype or vocabulary, or a small model for debugging
    #[command(override_usage = "zoo convert hf-to-hf <SRC> <DST> [OPTIONS]")]
    HfToHf(HfToHf),
    /// Hugging Face to Paddle's FlexCheckpoint
    #[command(override_usage = "zoo convert hf-to-paddle <SRC> <DST> [OPTIONS]")]
    HfToPaddle(ToPaddle),
    /// Paddle's FlexCheckpoint to Hugging Face
    #[command(override_usage = "zoo convert paddle-to-hf <SRC> <DST> [OPTIONS]")]
    PaddleToHf(ToHf),
    /// A diffusion model to the single file that ComfyUI loads
    #[command(override_usage = "zoo convert hf-to-comfyui <SRC> <FILE.safetensors> [OPTIONS]")]
    HfToComfyui(ToComfyui),
    /// A diffusion model's single file to diffusers' folder
    #[command(override_usage = "zoo convert comfyui-to-hf <FILE.safetensors> <DST> [OPTIONS]")]
    ComfyuiToHf(ToHf),
}

/// What every conversion takes.
#[derive(clap::Args)]
struct Common {
    /// A folder, a diffusion model's file, or a Hub id such as org/name[@revision]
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
pub struct ToMegatron {
    #[command(flatten)]
    layout: LayoutArgs,
    #[command(flatten)]
    common: Common,
    /// The flags of the run that will load it. They are checked against the config, and settle the layout
    #[arg(index = 3, last = true, value_name = "MEGATRON FLAGS", help_heading = None)]
    flags: Vec<String>,
}

#[derive(clap::Args)]
pub struct HfToDist {
    #[command(flatten)]
    rest: ToMegatron,
    #[command(flatten)]
    cut: CutArgs,
}

#[derive(clap::Args)]
#[command(mut_arg("vocab_size", |arg| {
    arg.help("Give the vocabulary N rows. New ones start at the mean of the others").help_heading("Cutting")
}))]
pub struct HfToHf {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    shards: ShardArgs,
    #[command(flatten)]
    cut: CutArgs,
    /// Keep the language model of a multimodal one, as a model of its own
    #[arg(long, help_heading = "Cutting")]
    text_only: bool,
}

#[derive(clap::Args)]
pub struct Reshard {
    /// Keep Megatron's optimizer, iteration and scheduler, so that the run resumes at other sizes
    #[arg(long)]
    optimizer: bool,
    #[command(flatten)]
    rest: ToMegatron,
}

#[derive(clap::Args)]
pub struct DistToHf {
    /// Export the master weights of Megatron's optimizer, in f32 unless --dtype is given
    #[arg(long)]
    master_weights: bool,
    /// Write the checkpoint's LoRA adapter for PEFT, and not the model with it merged
    #[arg(long)]
    adapter_only: bool,
    #[command(flatten)]
    rest: ToHf,
}

#[derive(clap::Args)]
pub struct ToPaddle {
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
#[command(mut_arg("second", |arg| arg.help("The file to write")))]
pub struct ToComfyui {
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
#[command(mut_arg("source_trainer", |arg| arg.alias("trainer")))]
pub struct ToHf {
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

/// The sources that a command reads. `hf-to-dist` on a Megatron checkpoint is refused with a hint.
#[derive(Clone, Copy)]
enum Reads {
    Any,
    Only(Format),
    /// Pickled Hugging Face weights count: they become safetensors.
    AllButSafetensors,
}

impl Common {
    fn paths(&self) -> Result<(&Path, &Path)> {
        let positional = [self.first.as_deref(), self.second.as_deref()];
        source_and_destination(self.input_dir.as_deref(), self.output_dir.as_deref(), positional)
    }

    fn run(&self, job: &Job, reads: Reads, output: &Output) -> Result<Account> {
        self.write.run(job, output, |source, download| reads.locate(source, download))
    }

    fn verify_command(&self, job: &Job) -> String {
        if job.steps.iter().any(|step| matches!(step, Step::Cut(_))) {
            return self.reading.verify_alone(&job.target.folder);
        }
        self.merge.verify_command(&self.reading, &job.source.path, &job.target.folder)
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
                Format::HuggingFace => ("Hugging Face", "hf-to-hf, hf-to-dist or hf-to-paddle"),
                Format::Comfyui => ("ComfyUI", "comfyui-to-hf"),
                Format::Paddle => ("Paddle", "paddle-to-hf or reshard"),
                Format::TorchDist | Format::Legacy | Format::FsdpDtensor => {
                    ("Megatron", "dist-to-hf or reshard")
                }
                Format::Dcp | Format::DcpSafetensors => ("PyTorch distributed", "dist-to-hf or reshard"),
                Format::Verl => ("verl", "dist-to-hf or reshard"),
                Format::DeepSpeed => ("DeepSpeed", "dist-to-hf or reshard"),
            };
            // A trainer's root may hold a model that needs no export, and the user should learn where.
            let is_within = found.format == Format::HuggingFace && found.dir.starts_with(&found.source);
            let folder = if is_within { &found.dir } else { &found.source };
            bail!(
                "{} is a {kind} checkpoint, which this command does not read", folder.display();
                "use `zoo convert` with {commands}"
            );
        }
        Ok(())
    }

    fn locate(self, source: &Path, download: Download) -> Result<Input> {
        // Most Hub ids are Hugging Face models: refuse one before it is downloaded.
        if !matches!(self, Self::Any | Self::Only(Format::HuggingFace))
            && !source.exists()
            && let Ok(listed) = open::locate(source, Download::Headers)
            && listed.format == Format::HuggingFace
        {
            self.check(&listed)?;
        }
        let found = open::locate(source, download)?;
        self.check(&found)?;
        Ok(Input::Located(found))
    }
}

pub fn run(command: Command, output: &Output) -> Result<Status> {
    match command {
        Command::HfToDist(HfToDist { rest, cut }) => {
            to_megatron(rest, step_of(cut.cut()), Reads::Only(Format::HuggingFace), output)
        }
        Command::HfToHf(args) => hf_to_hf(args, output),
        Command::Reshard(Reshard { optimizer, rest }) => {
            to_megatron(rest, optimizer.then_some(Step::KeepOptimizer), Reads::Any, output)
        }
        Command::HfToPaddle(ToPaddle { tp, fleet, common }) => {
            to_sharded(&common, OutputFormat::Paddle { tp, fleet }, None, Reads::Any, output)
        }
        Command::DistToHf(DistToHf { master_weights, adapter_only, rest }) => to_hf(
            rest,
            master_weights.then_some(Step::MasterWeights),
            adapter_only,
            Reads::AllButSafetensors,
            output,
        ),
        Command::PaddleToHf(args) => to_hf(args, None, false, Reads::Only(Format::Paddle), output),
        Command::HfToComfyui(ToComfyui { common }) => {
            to_sharded(&common, OutputFormat::Comfyui, None, Reads::Any, output)
        }
        Command::ComfyuiToHf(args) => to_hf(args, None, false, Reads::Only(Format::Comfyui), output),
    }
}

fn step_of(cut: Cut) -> Option<Step> {
    (cut != Cut::default()).then_some(Step::Cut(cut))
}

fn hf_to_hf(HfToHf { common, shards, cut, text_only }: HfToHf, output: &Output) -> Result<Status> {
    let (path, folder) = common.paths()?;
    let mut source = common.reading.of(path);
    let cut = step_of(Cut { text_only, vocab_size: source.vocab_size.take(), ..cut.cut() });
    let mut job = common.write.job(source, folder, common.merge.steps()?.into_iter().chain(cut));
    job.target.max_shard_size = shards.max_shard_size;
    let account = common.run(&job, Reads::Only(Format::HuggingFace), output)?;
    account::print(&account, Some(common.verify_command(&job)), output)
}

fn to_megatron(args: ToMegatron, own: Option<Step>, reads: Reads, output: &Output) -> Result<Status> {
    to_sharded(&args.common, OutputFormat::Megatron(args.layout.sharding(args.flags)), own, reads, output)
}

fn to_sharded(
    common: &Common,
    kind: OutputFormat,
    own: Option<Step>,
    reads: Reads,
    output: &Output,
) -> Result<Status> {
    let (source, folder) = common.paths()?;
    let steps = common.merge.steps()?.into_iter().chain(own);
    let job = common.write.job(common.reading.of(source), folder, steps).to(kind);
    let account = common.run(&job, reads, output)?;
    let for_bridge = account.layout.as_ref().is_some_and(|layout| layout.trainer == Framework::Bridge);
    let next = match account.layout.as_ref().and_then(|layout| layout.load.as_ref()) {
        Some(root) if for_bridge => {
            let resumes = job.steps.contains(&Step::KeepOptimizer);
            let setting = if resumes { "load" } else { "pretrained_checkpoint" };
            format!("start training with checkpoint.{setting}={}", quoted(Path::new(root)))
        }
        Some(root) => {
            let by_rank =
                if account.format == Format::Legacy.to_string() { " --ckpt-format torch" } else { "" };
            format!("start training with --load {}{by_rank}", quoted(Path::new(root)))
        }
        None => common.verify_command(&job),
    };
    account::print(&account, Some(next), output)
}

fn to_hf(
    args: ToHf,
    first: Option<Step>,
    adapter_only: bool,
    reads: Reads,
    output: &Output,
) -> Result<Status> {
    let ToHf { common, export, quant, .. } = args;
    let (quantize, note) = quant.step(false)?.unzip();
    let (source, folder) = common.paths()?;
    let mut job = export.job(&common.write, common.reading.of(source), folder, common.merge.steps()?);
    job.steps.splice(..0, first);
    job.steps.extend(quantize);
    job.target.keep_quantization = false;
    job.target.adapter_only = adapter_only;
    let mut account = common.run(&job, reads, output)?;
    account.notes.extend(note.flatten());
    // An adapter is no model to verify.
    let next = (account.format != PEFT).then(|| common.verify_command(&job));
    account::print(&account, next, output)
}
