//! `zoo digest`.

use std::path::{Path, PathBuf};

use clap::ArgGroup;

use super::bar::Bar;
use super::compute::{DeviceArgs, ResourceArgs};
use super::output::printable;
use super::source::SourceArgs;
use super::{Output, Status, values};
use crate::device::Precision;
use crate::digest::{self, Change, Comparison, DigestOptions, Digests, List, TOLERANCE};
use crate::engine::Part;
use crate::error::{Result, counted, ensure};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("input").required(true).args(["checkpoint", "join"])))]
pub struct Args {
    /// A checkpoint in any format, or a Hub id
    checkpoint: Option<PathBuf>,
    /// Compare with a list that this command printed, and name what changed
    #[arg(long, value_name = "FILE")]
    check: Option<PathBuf>,
    /// Add a fingerprint of the forward pass. --check compares it whenever the list has one
    #[arg(long, conflicts_with_all = ["part", "join"])]
    logits: bool,
    /// Digest the tensors as the files hold them: a trainer's keys, or codes and scales
    #[arg(long, conflicts_with = "join")]
    stored: bool,
    /// Digest only share I (from 0) of N. `auto` asks torchrun or Slurm
    #[arg(long, value_name = "I/N|auto", value_parser = values::part, conflicts_with = "join")]
    part: Option<Part>,
    /// Make the whole list from those that all the parts printed
    #[arg(long, value_name = "FILE", num_args = 1..)]
    join: Vec<PathBuf>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    resources: ResourceArgs,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let saved = args.check.as_deref().map(|path| read_saved(path, &args)).transpose()?;
    let digests = match &args.checkpoint {
        Some(source) => compute(source, saved.as_ref(), &args, output),
        None => digest::join(&args.join),
    };
    output.warnings(digests.iter().flat_map(|digests| &digests.warnings));
    output.notes(digests.iter().flat_map(|digests| &digests.notes));
    let Some(saved) = saved else { return print_list(digests?, output) };
    if saved.logits.is_some() && (args.part.is_some() || args.checkpoint.is_none()) {
        output.note("the list's logits are not compared when the work is split");
    }
    let comparison = match digests {
        Err(error) if error.is_damage() => Comparison { problems: vec![error], ..Comparison::default() },
        digests => digests?.check(&saved),
    };
    output.verdict(comparison.matches, &comparison, || text(&comparison))
}

fn print_list(Digests { list, damage, .. }: Digests, output: &Output) -> Result<Status> {
    match damage.into_iter().next() {
        Some(error) => Err(error),
        None => output.result(&list, || list.to_string()),
    }
}

fn read_saved(path: &Path, args: &Args) -> Result<List> {
    let (saved, path) = (List::read(path)?, path.display());
    ensure!(saved.part.is_none(), "{path} lists only a part of a model"; "put the parts together with --join");
    ensure!(!args.logits || saved.logits.is_some(), "{path} has no logits"; "write it again with --logits");
    ensure!(!args.stored || saved.stored, "{path} was not written with --stored"; "leave --stored out");
    Ok(saved)
}

fn compute(source: &Path, saved: Option<&List>, args: &Args, output: &Output) -> Result<Digests> {
    let logits = args.logits || (args.part.is_none() && saved.is_some_and(|saved| saved.logits.is_some()));
    ensure!(!logits || args.device.precision == Precision::F32, "a fingerprint needs f32"; "leave --precision out");
    let device = logits.then(|| args.device.open(output)).transpose()?;
    let options = DigestOptions {
        open: args.source.options()?,
        stored: args.stored || saved.is_some_and(|saved| saved.stored),
        part: args.part,
        device: device.as_deref(),
    };
    let bar = Bar::new(output, "reading");
    digest::digest(source, &options, &|done, total| bar.update(done, total))
}

fn text(comparison: &Comparison) -> String {
    let Comparison { changed, missing, added, problems, .. } = comparison;
    let mut lines: Vec<String> = problems.iter().map(|problem| format!("damaged  {problem}")).collect();
    for Change { name, shape, saved_shape, holds } in changed {
        lines.push(match holds {
            _ if shape != saved_shape => format!("changed  {name}: {shape:?}, was {saved_shape:?}"),
            Some(other) => format!("changed  {name}: holds what {other} did"),
            None => format!("changed  {name}"),
        });
    }
    lines.extend(missing.iter().map(|name| format!("missing  {name}")));
    lines.extend(added.iter().map(|name| format!("added    {name}")));
    lines.push(format!("{}: {}", if comparison.matches { "PASS" } else { "FAIL" }, summary(comparison)));
    printable(lines)
}

fn summary(comparison: &Comparison) -> String {
    let Comparison { unchanged, changed, missing, added, logit_errors, problems, .. } = comparison;
    let mut clauses = vec![format!("{} unchanged", counted(*unchanged, "tensor"))];
    for (count, state) in [(changed.len(), "changed"), (missing.len(), "missing"), (added.len(), "added")] {
        clauses.extend((count > 0).then(|| format!("{count} {state}")));
    }
    for (name, error) in logit_errors {
        let state = if *error <= TOLERANCE { "agree" } else { "changed" };
        clauses.push(format!("{name} logits {state} (error {error:.1e}, tolerance {TOLERANCE:e})"));
    }
    clauses.extend((!problems.is_empty()).then(|| "the files are damaged".into()));
    if comparison.list_was_edited {
        clauses.push("the list was edited or cut short, as its model digest is not that of its lines".into());
    }
    clauses.join(", ")
}
