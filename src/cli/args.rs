//! `zoo args`.

use std::path::PathBuf;

use super::source::{AcceptArgs, MappingArgs};
use super::{Output, Status, values};
use crate::describe::args::Subject;
use crate::error::Result;
use crate::job::Trainer;
use crate::megatron::accept::Accepted;
use crate::megatron::check::{Checked, check};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    MODEL_ARGS=($(zoo args Qwen/Qwen3-30B-A3B --trainer slime))\n  \
    zoo args Qwen/Qwen3-30B-A3B --check -- \"${MODEL_ARGS[@]}\"")]
pub struct Args {
    /// A config.json, a checkpoint, or a Hub id
    model: PathBuf,
    /// Whose flags they are [default: megatron; with --check, as the flags show]
    #[arg(long, value_parser = values::trainer())]
    trainer: Option<Trainer>,
    /// Name each of the flags after `--` that disagrees with the config, and exit with 1 if any does
    #[arg(long, conflicts_with_all = ["no_mtp", "vision", "text_only"])]
    check: bool,
    /// Leave the MTP layers out
    #[arg(long)]
    no_mtp: bool,
    /// Train the vision tower too
    #[arg(long, conflicts_with = "text_only")]
    vision: bool,
    /// Train the text model alone, which is the default
    #[arg(long)]
    text_only: bool,
    /// The Hugging Face model that a Megatron checkpoint came from, for its config
    #[arg(long, alias = "origin-hf-dir", value_name = "HF", help_heading = "Reading")]
    origin: Option<PathBuf>,
    /// Who saved a Megatron source that fits both slime and miles [default: by its keys and its spec]
    #[arg(long, value_name = "TRAINER", value_parser = values::trainer(), help_heading = "Reading")]
    source_trainer: Option<Trainer>,
    /// The flags of a launch script, for --check
    #[arg(last = true, value_name = "MEGATRON FLAGS", requires = "check")]
    flags: Vec<String>,
    #[command(flatten)]
    accept: AcceptArgs,
    #[command(flatten)]
    mappings: MappingArgs,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let saved_by = args.source_trainer.map(Trainer::framework);
    let subject = Subject::find(&args.model, args.origin.as_deref(), saved_by, args.mappings.library()?)?;
    let trainer = args.trainer.map(Trainer::framework);
    if args.check {
        let accepted = Accepted(args.accept.accept);
        let mut checked =
            check(&subject.family, &subject.config, subject.head(), trainer, &args.flags, &accepted)?;
        checked.warnings.extend(subject.warnings);
        return report(&checked, output);
    }
    let vision = (args.vision || args.text_only).then_some(args.vision);
    let launch = subject.launch(trainer, args.no_mtp, vision)?;
    output.warnings(&launch.warnings);
    output.notes(&launch.notes);
    output.result(&launch, || launch.text())
}

fn report(checked: &Checked, output: &Output) -> Result<Status> {
    output.warnings(&checked.warnings);
    output.notes(&checked.notes);
    if !checked.whole {
        output.warning("these flags describe no whole model, so those that are absent were not checked");
    }
    output.verdict(checked.agrees(), checked, || match checked.agrees() {
        true => "the flags agree with config.json".to_owned(),
        false => {
            let lines = checked.disagreements.iter().map(ToString::to_string).chain(checked.refusal.clone());
            lines.collect::<Vec<_>>().join("\n")
        }
    })
}
