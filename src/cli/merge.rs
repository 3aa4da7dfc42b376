//! `zoo merge`, and the options by which other commands merge on their way.

use std::path::{Path, PathBuf};

use clap::Subcommand;

use super::output::quoted;
use super::source::SourceArgs;
use super::write::{Account, ExportArgs, WriteArgs};
use super::{Output, Status, values};
use crate::error::{Result, bail};
use crate::format::{Format, hf};
use crate::open::{self, OpenOptions};
use crate::steps::merge::{Keep, Merged, Request};

#[derive(clap::Args)]
#[command(override_usage = "zoo merge <lora|mtp> <BASE> <ADAPTER|DONOR> <DST> [OPTIONS]")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Add LoRA adapters to a model's weights
    Lora(LoraArgs),
    /// Graft a donor's multi-token prediction layers into a model, or strip or extract a model's own
    #[command(override_usage = "zoo merge mtp [OPTIONS] <BASE> <DONOR> <DST>\n       \
                                zoo merge mtp [OPTIONS] <--strip|--extract> <BASE> <DST>")]
    Mtp(MtpArgs),
}

#[derive(clap::Args)]
struct LoraArgs {
    /// The model, in any format; a quantized one stays quantized
    base: PathBuf,
    /// A PEFT adapter, or a LoRA checkpoint of Megatron-Bridge
    adapter: PathBuf,
    /// The Hugging Face folder to write
    dst: PathBuf,
    /// A further adapter, applied after those before it
    #[arg(long, value_name = "ADAPTER")]
    lora: Vec<PathBuf>,
    /// Multiply the low-rank change: once for all adapters, or once for each [default: 1]
    #[arg(long, alias = "lora-scale", value_name = "X")]
    #[arg(value_parser = values::scale, allow_negative_numbers = true)]
    scale: Vec<f32>,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
struct MtpArgs {
    /// The model, in any format; a quantized one stays quantized
    base: PathBuf,
    /// The model to take the layers from, or a draft. Not needed with --strip or --extract
    donor: Option<PathBuf>,
    /// The Hugging Face folder to write
    dst: Option<PathBuf>,
    /// Write the model without its MTP layers
    #[arg(long, conflicts_with = "extract")]
    strip: bool,
    /// Write the MTP layers alone, as the draft model that SGLang loads
    #[arg(long)]
    extract: bool,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
struct CommonArgs {
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    export: ExportArgs,
    #[command(flatten)]
    write: WriteArgs,
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Merging")]
pub struct MergeArgs {
    /// Merge a LoRA adapter on the way; may be repeated
    #[arg(long, value_name = "ADAPTER")]
    lora: Vec<PathBuf>,
    /// Multiply the low-rank change: once for all adapters, or once for each [default: 1]
    #[arg(long, value_name = "X", requires = "lora")]
    #[arg(value_parser = values::scale, allow_negative_numbers = true)]
    lora_scale: Vec<f32>,
    /// Graft this model's MTP layers on the way
    #[arg(long, value_name = "DONOR")]
    mtp: Option<PathBuf>,
}

impl MergeArgs {
    /// The adapters and the donor, for [`WriteArgs::start`].
    pub fn inputs(&self) -> Vec<PathBuf> {
        self.lora.iter().chain(&self.mtp).cloned().collect()
    }

    pub fn is_given(&self) -> bool {
        !self.lora.is_empty() || self.mtp.is_some()
    }

    pub fn request<'a>(&'a self, base: &'a Path, options: &'a OpenOptions) -> Request<'a> {
        Request { base, options, donor: self.mtp.as_deref(), adapters: &self.lora, scales: &self.lora_scale }
    }

    /// The command that checks what was written from `base` with these merges, if any.
    pub fn verify_command(&self, reading: &SourceArgs, base: &Path, written: &Path) -> String {
        // With something merged in, the two are meant to differ.
        if self.is_given() { reading.verify_alone(written) } else { reading.verify_pair(base, written) }
    }
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    match args.command {
        Command::Lora(args) => lora(args, output),
        Command::Mtp(args) => mtp(args, output),
    }
}

fn lora(
    LoraArgs { base, adapter, dst, mut lora, scale, common }: LoraArgs,
    output: &Output,
) -> Result<Status> {
    lora.insert(0, adapter);
    let mut next = common.source.verify_pair(&base, &dst);
    next.extend(lora.iter().map(|adapter| format!(" --lora {}", quoted(adapter))));
    next.extend(scale.iter().map(|scale| format!(" --scale={scale}")));
    common.merge(&base, &MergeArgs { lora, lora_scale: scale, mtp: None }, Keep::All, &dst, next, output)
}

fn mtp(MtpArgs { base, donor, dst, strip, extract, common }: MtpArgs, output: &Output) -> Result<Status> {
    let keep = match (strip, extract) {
        (true, _) => Keep::AllButMtp,
        (_, true) => Keep::OnlyMtp,
        _ => Keep::All,
    };
    // Without a donor, the second path is the destination.
    let (donor, dst) = match (donor, dst) {
        (Some(_), Some(_)) if strip => bail!("--strip takes no donor"; "give BASE DST"),
        (Some(donor), Some(dst)) => (Some(donor), dst),
        (Some(dst), None) if keep != Keep::All => (None, dst),
        _ => bail!("a path is missing"; "give BASE DONOR DST, or BASE DST with --strip or --extract"),
    };
    let next = match extract {
        true => format!(
            "start SGLang with --speculative-algorithm NEXTN --speculative-draft-model-path {}",
            quoted(&dst)
        ),
        false => common.source.verify_alone(&dst),
    };
    common.merge(&base, &MergeArgs { mtp: donor, ..MergeArgs::default() }, keep, &dst, next, output)
}

impl CommonArgs {
    fn merge(
        &self,
        base: &Path,
        merges: &MergeArgs,
        keep: Keep,
        destination: &Path,
        next: String,
        output: &Output,
    ) -> Result<Status> {
        let job = self.write.start(destination, &[self.source.inputs(base)?, merges.inputs()].concat())?;
        let options = self.source.options_for(&self.write)?;
        let model = open::open(base, &options)?;
        let mut account = Account::new(&model, Format::HuggingFace, output);
        // Comparing needs a mapping, and merging an adapter does not.
        account.next = model.mapped.is_ok().then_some(next);

        let Merged { checkpoint, tensors, report, changes, requantization } =
            merges.request(base, &options).run(model, self.export.add_missing, keep)?;
        account.converted = if options.dtype.is_some() { tensors } else { report.changed.len() };
        account.copied = tensors.saturating_sub(account.converted);
        account.left_out = report.left_out.clone();
        account.announce(report, output);
        account.notes.extend(requantization.as_ref().map(ToString::to_string));
        account.requantization = requantization;
        account.add_changes(changes);
        job.finish(&hf::plan(&checkpoint, self.export.shards.max_shard_size), account, output)
    }
}
