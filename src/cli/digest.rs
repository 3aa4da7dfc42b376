//! `zoo digest`.

use std::path::PathBuf;

use clap::ArgGroup;

use super::compute::{DeviceArgs, ResourceArgs};
use super::output::printable;
use super::source::SourceArgs;
use super::{Output, Status, values};
use crate::api::{Digest, DigestCheck, DigestList};
use crate::digest::{Change, Comparison, TOLERANCE};
use crate::error::{Result, counted};
use crate::job::Part;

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
    let context = args.resources.context(output);
    let Args { logits, stored, part, device: DeviceArgs { device, precision }, .. } = args;
    let digest = args.checkpoint.map(|path| Digest {
        source: args.source.of(&path),
        logits,
        stored,
        part,
        device,
        precision,
    });
    let Some(file) = args.check else {
        let list = digest.map_or_else(|| DigestList::join(&args.join), |digest| digest.run(&context))?;
        return output.result(&list, || list.to_string());
    };
    let DigestCheck(comparison) = match digest {
        Some(digest) => digest.check(file, &context)?,
        None => DigestList::join(&args.join)?.check(file, &context)?,
    };
    output.verdict(comparison.matches, &comparison, || text(&comparison))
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
