//! `zoo merge`, and the options by which other commands merge on their way.

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Subcommand};

use super::output::quoted;
use super::source::SourceArgs;
use super::write::{Account, Job, ShardArgs, WriteArgs};
use super::{Output, Status};
use crate::checkpoint::Checkpoint;
use crate::error::{Context, Result, bail};
use crate::format::hf;
use crate::lora::Adapter;
use crate::ops::merge::{self, Report};
use crate::ops::open::{self, Changes, Model, OpenOptions};

/// Below this share of an adapter's change, or above this error, a quantized result gets a warning.
const ENOUGH_SURVIVED: f64 = 0.9;
const TOLERATED_ERROR: f64 = 1.0;

#[derive(clap::Args)]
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
    #[arg(long, value_name = "X", value_parser = parse_scale, allow_negative_numbers = true)]
    scale: Vec<f32>,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("alone").args(["strip", "extract"])))]
struct MtpArgs {
    /// The model, in any format; a quantized one stays quantized
    base: PathBuf,
    /// The model to take the layers from, or a draft. Not needed with --strip or --extract
    donor: PathBuf,
    /// The Hugging Face folder to write
    dst: Option<PathBuf>,
    /// Write the model without its MTP layers
    #[arg(long)]
    strip: bool,
    /// Write the MTP layers alone, as the draft model that SGLang loads
    #[arg(long)]
    extract: bool,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
struct CommonArgs {
    /// Take from --origin a vision tower or MTP layers that a sharded base lacks
    #[arg(long)]
    add_missing: bool,
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    write: WriteArgs,
    #[command(flatten)]
    shards: ShardArgs,
}

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Merging")]
pub struct MergeArgs {
    /// Merge a LoRA adapter on the way; may be repeated
    #[arg(long, value_name = "ADAPTER")]
    lora: Vec<PathBuf>,
    /// Multiply the low-rank change: once for all adapters, or once for each [default: 1]
    #[arg(long, value_name = "X", requires = "lora", value_parser = parse_scale, allow_negative_numbers = true)]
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

    /// [`Model::export`] with the merges in their place, for a command that writes a Hugging Face folder.
    pub fn export(
        &self,
        model: &mut Model,
        add_missing: bool,
        source: &Path,
        options: &OpenOptions,
        output: &Output,
    ) -> Result<Changes> {
        let mut changes = export_for_merging(model, add_missing, self.mtp.is_some(), options)?;
        self.apply(model, source, options, output)?;
        model.cast(options.dtype, &mut changes)?;
        Ok(changes)
    }

    /// Merges into the model that was opened from `source`. Sums are rounded to `options.dtype`.
    pub fn apply(
        &self,
        model: &mut Model,
        source: &Path,
        options: &OpenOptions,
        output: &Output,
    ) -> Result<()> {
        if let Some(donor) = &self.mtp {
            announce(&graft(model, source, donor, options)?, output);
        }
        if !self.lora.is_empty() {
            let adapters = read_adapters(&self.lora, &self.lora_scale, model, options)?;
            announce(&merge::merge_adapters(model, &adapters, options.dtype)?, output);
        }
        Ok(())
    }
}

/// A sharded base is merged as its export would be. Any other is cast only after the sum.
fn export_for_merging(
    model: &mut Model,
    add_missing: bool,
    grafts: bool,
    options: &OpenOptions,
) -> Result<Changes> {
    let mut changes = model.export(add_missing, options.dtype.filter(|_| model.origin.is_some()))?;
    // What an export says of absent MTP layers does not hold after a graft.
    changes.notes.retain(|note| !(grafts && note.contains("MTP")));
    Ok(changes)
}

pub fn parse_scale(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|scale: &f32| scale.is_finite()).ok_or("expected a number, such as 0.5")
}

/// Adapters with their scales, of which there are none, one for all, or one for each.
pub fn read_adapters(
    paths: &[PathBuf],
    scales: &[f32],
    base: &Model,
    options: &OpenOptions,
) -> Result<Vec<(Adapter, f32)>> {
    let scales = match scales {
        [] => vec![1.0; paths.len()],
        [scale] => vec![*scale; paths.len()],
        _ if scales.len() == paths.len() => scales.to_vec(),
        _ => {
            bail!("there are {} scales for {} adapters", scales.len(), paths.len(); "give one for all, or one for each")
        }
    };
    paths
        .iter()
        .zip(scales)
        .map(|(path, scale)| Ok((merge::read_adapter(path, base, options.need)?, scale)))
        .collect()
}

fn graft(model: &mut Model, source: &Path, donor: &Path, options: &OpenOptions) -> Result<Report> {
    model.mapped().context(source.display())?;
    let opened = merge::open_donor(donor, model, source, options)?;
    merge::graft_mtp(model, &opened).with_context(|| format!("the donor {}", donor.display()))
}

fn announce(report: &Report, output: &Output) {
    report.notes.iter().for_each(|note| output.note(note));
    report.warnings.iter().for_each(|warning| output.warning(warning));
}

/// `dist-to-hf` of a Megatron-Bridge LoRA checkpoint.
pub fn export_adapter(source: &Path, options: &OpenOptions, job: Job, output: &Output) -> Result<Status> {
    let (plan, converted) = merge::export_adapter(source, options)?;
    let notes = vec!["the checkpoint holds only adapters, so this is a PEFT adapter for the origin".into()];
    job.finish(&plan, Account { converted, notes, ..Account::default() }, output)
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    match args.command {
        Command::Lora(args) => lora(&args, output),
        Command::Mtp(args) => mtp(&args, output),
    }
}

/// A command with its base open.
struct Merging<'a> {
    args: &'a CommonArgs,
    job: Job<'a>,
    options: OpenOptions,
    changes: Changes,
}

impl CommonArgs {
    fn start(
        &self,
        base: &Path,
        others: &[PathBuf],
        dst: &Path,
        grafts: bool,
    ) -> Result<(Merging<'_>, Model)> {
        let job = self
            .write
            .start(dst, [vec![base.to_owned()], others.to_vec(), self.source.inputs()?].concat())?;
        let options = self.source.options_for(&self.write)?;
        let mut model = open::open(base, &options)?;
        let changes =
            export_for_merging(&mut model, self.add_missing, grafts, &options).context(base.display())?;
        Ok((Merging { args: self, job, options, changes }, model))
    }

    /// The command that checks the result.
    fn verify(&self, words: &[&dyn AsRef<Path>]) -> String {
        let origin = self.source.origin.iter().map(|origin| format!("--origin {}", quoted(origin.display())));
        let words: Vec<String> =
            words.iter().map(|word| quoted(word.as_ref().display())).chain(origin).collect();
        format!("zoo verify {}", words.join(" "))
    }
}

impl Merging<'_> {
    fn cast(&mut self, model: &mut Model) -> Result<()> {
        model.cast(self.options.dtype, &mut self.changes)
    }

    /// `tensors` is how many the output has, not counting scales.
    fn finish(
        self,
        checkpoint: &Checkpoint,
        tensors: usize,
        report: Report,
        mut account: Account,
        output: &Output,
    ) -> Result<Status> {
        announce(&report, output);
        account.converted = if self.options.dtype.is_some() { tensors } else { report.changed.len() };
        account.copied = tensors.saturating_sub(account.converted);
        account.left_out = report.left_out;
        account.notes.extend(self.changes.notes);
        account.details.insert("messages".into(), [report.notes, report.warnings].concat().into());
        self.job.finish(&hf::plan(checkpoint, self.args.shards.max_shard_size), account, output)
    }
}

fn lora(args: &LoraArgs, output: &Output) -> Result<Status> {
    let paths = [std::slice::from_ref(&args.adapter), &args.lora].concat();
    let (mut merging, mut model) = args.common.start(&args.base, &paths, &args.dst, false)?;
    let adapters = read_adapters(&paths, &args.scale, &model, &merging.options)?;
    let mut report = merge::merge_adapters(&mut model, &adapters, merging.options.dtype)?;
    merging.cast(&mut model)?;
    let checkpoint = merge::as_stored(&model)?;

    let mut account = Account::default();
    let survival = merge::survival(&model, &report, &checkpoint)?;
    if let Some(survival) = &survival {
        account.notes.push(survival.to_string());
        if survival.survived < ENOUGH_SURVIVED || survival.relative_error > TOLERATED_ERROR {
            report.warnings.push(
                "the adapter's change is small beside the base's quantization steps; to keep it, run \
                 `zoo dequantize` on the base first, or serve the adapter unmerged"
                    .into(),
            );
        }
    }
    account.details.insert("requantization".into(), serde_json::to_value(survival)?);
    if model.mapped.is_ok() {
        let scales: Vec<String> = args.scale.iter().map(|scale| format!("--scale={scale}")).collect();
        let mut words: Vec<&dyn AsRef<Path>> = vec![&args.base, &args.dst];
        words.extend(paths.iter().flat_map(|path| [&"--lora" as &dyn AsRef<Path>, path]));
        words.extend(scales.iter().map(|scale| scale as &dyn AsRef<Path>));
        account.next = Some(args.common.verify(&words));
    }
    merging.finish(&checkpoint, model.checkpoint.tensors.len(), report, account, output)
}

fn mtp(args: &MtpArgs, output: &Output) -> Result<Status> {
    let (donor, dst) = match (&args.dst, args.strip || args.extract) {
        (Some(_), true) if args.strip => bail!("--strip takes no donor"; "give BASE DST"),
        (Some(dst), _) => (Some(&args.donor), dst),
        (None, true) => (None, &args.donor),
        (None, false) => {
            bail!("a path is missing"; "give BASE DONOR DST, or BASE DST with --strip or --extract")
        }
    };
    let (mut merging, mut model) =
        args.common.start(&args.base, &Vec::from_iter(donor.cloned()), dst, donor.is_some())?;
    let mut report = match donor {
        Some(donor) => graft(&mut model, &args.base, donor, &merging.options)?,
        None if args.strip => merge::strip_mtp(&mut model).context(args.base.display())?,
        None => Report::default(),
    };
    if let Some(quantization) = model.quantization.as_ref().filter(|_| donor.is_some())
        && !report.changed.iter().any(|name| quantization.weights.contains_key(name))
    {
        report.notes.push("they are stored unquantized, and are on the skip list".into());
    }
    merging.cast(&mut model)?;
    let mut tensors = model.checkpoint.tensors.len();
    let (checkpoint, next) = if args.extract {
        let (draft, extracted) = merge::extract_mtp(model).context(args.base.display())?;
        tensors -= extracted.left_out.len();
        report = Report { warnings: report.warnings, ..extracted };
        (
            draft,
            format!("--speculative-algorithm NEXTN --speculative-draft-model-path {}", quoted(dst.display())),
        )
    } else {
        (merge::as_stored(&model)?, format!("zoo verify {}", quoted(dst.display())))
    };
    merging.finish(&checkpoint, tensors, report, Account { next: Some(next), ..Account::default() }, output)
}
