//! `zoo merge`, and the options by which other commands merge on their way.

use std::path::{Path, PathBuf};

use super::output::quoted;
use super::source::SourceArgs;
use super::write::{ExportArgs, WriteArgs};
use super::{Output, Status, account, merge_models, values};
use crate::error::{Result, bail, counted};
use crate::job::{Input, Job, Lora, Step};

#[derive(clap::Subcommand)]
#[command(override_usage = "zoo merge <lora|mtp> <BASE> <ADAPTER|DONOR> <DST> [OPTIONS]\n       \
                            zoo merge <models|recipe> <MODEL...|FILE.yaml> <DST> [OPTIONS]")]
#[allow(clippy::large_enum_variant, reason = "there is one per process")]
pub enum Command {
    /// Average or merge whole models, or the last saves of a run
    #[command(override_usage = "zoo merge models <MODEL>... <DST> [OPTIONS]")]
    Models(merge_models::ModelsArgs),
    /// Merge whole models as a file of mergekit's says
    Recipe(merge_models::RecipeArgs),
    /// Add LoRA adapters to a model's weights
    Lora(LoraArgs),
    /// Graft a donor's multi-token prediction layers into a model, or strip or extract a model's own
    #[command(override_usage = "zoo merge mtp [OPTIONS] <BASE> <DONOR> <DST>\n       \
                                zoo merge mtp [OPTIONS] <--strip|--extract> <BASE> <DST>")]
    Mtp(MtpArgs),
}

#[derive(clap::Args)]
pub struct LoraArgs {
    /// The model, in any format; a quantized one stays quantized
    base: PathBuf,
    /// A PEFT adapter, a LoRA checkpoint of Megatron-Bridge, or a diffusion model's LoRA file
    adapter: PathBuf,
    /// The Hugging Face folder to write, or for a diffusion model also a FILE.safetensors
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
pub struct MtpArgs {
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

#[derive(clap::Args)]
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

/// Adapters with their scales, of which there are none, one for all, or one for each.
pub fn adapters(paths: &[PathBuf], scales: &[f32]) -> Result<Vec<Lora>> {
    let scales = match scales {
        [] => vec![1.0; paths.len()],
        [scale] => vec![*scale; paths.len()],
        _ if scales.len() == paths.len() => scales.to_vec(),
        _ => bail!(
            "there are {} scales for {}", scales.len(), counted(paths.len(), "adapter");
            "give one for all, or one for each"
        ),
    };
    Ok(paths.iter().zip(scales).map(|(path, scale)| Lora { path: path.clone(), scale }).collect())
}

impl MergeArgs {
    pub fn steps(&self) -> Result<Vec<Step>> {
        let adapters = adapters(&self.lora, &self.lora_scale)?;
        let adapt = (!adapters.is_empty()).then_some(Step::Adapt(adapters));
        Ok(self.mtp.clone().map(Step::GraftMtp).into_iter().chain(adapt).collect())
    }

    /// The command that checks what was written from `base` with these merges, if any.
    pub fn verify_command(&self, reading: &SourceArgs, base: &Path, written: &Path) -> String {
        // With something merged in, the two are meant to differ.
        let merges = !self.lora.is_empty() || self.mtp.is_some();
        if merges { reading.verify_alone(written) } else { reading.verify_pair(base, written) }
    }
}

pub fn run(command: Command, output: &Output) -> Result<Status> {
    match command {
        Command::Models(args) => merge_models::models(args, output),
        Command::Recipe(args) => merge_models::recipe(args, output),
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
    common.run(&common.job(&base, &dst, vec![Step::Adapt(adapters(&lora, &scale)?)]), next, output)
}

fn mtp(MtpArgs { base, donor, dst, strip, extract, common }: MtpArgs, output: &Output) -> Result<Status> {
    // Without a donor, the second path is the destination.
    let (donor, dst) = match (donor, dst) {
        (Some(_), Some(_)) if strip => bail!("--strip takes no donor"; "give BASE DST"),
        (Some(donor), Some(dst)) => (Some(donor), dst),
        (Some(dst), None) if strip || extract => (None, dst),
        _ => bail!("a path is missing"; "give BASE DONOR DST, or BASE DST with --strip or --extract"),
    };
    let next = match extract {
        true => format!(
            "start SGLang with --speculative-algorithm NEXTN --speculative-draft-model-path {}",
            quoted(&dst)
        ),
        false => common.source.verify_alone(&dst),
    };
    let first = donor.map(Step::GraftMtp).or(strip.then_some(Step::StripMtp));
    let mut job = common.job(&base, &dst, Vec::from_iter(first));
    job.steps.extend(extract.then_some(Step::ExtractMtp));
    common.run(&job, next, output)
}

impl CommonArgs {
    fn job(&self, base: &Path, folder: &Path, steps: Vec<Step>) -> Job {
        self.export.job(&self.write, self.source.of(base), folder, steps)
    }

    fn run(&self, job: &Job, next: String, output: &Output) -> Result<Status> {
        let account = self.write.run(job, output, Input::locate)?;
        // Comparing needs a mapping, and merging an adapter does not.
        account::print(&account, account.is_mapped.then_some(next), output)
    }
}
