//! The options and the closing account of every command that writes.

mod account;
mod settings;

use std::path::{Path, PathBuf};
use std::time::Instant;

use self::account::Run;
pub use self::account::{Account, ShardedLayout};
use super::bar::Bar;
use super::compute::ResourceArgs;
use super::{Output, Status, values};
use crate::engine::{self, Destination, Part, Plan, RunOptions};
use crate::error::{Result, bail};
use crate::tensor::DType;

#[derive(clap::Args)]
#[command(next_help_heading = "Writing")]
pub struct ShardArgs {
    /// The largest safetensors shard, such as 5GB, 500MiB or a number of bytes
    #[arg(long, alias = "chunk-size", value_name = "SIZE", default_value = "5GB", value_parser = values::size)]
    pub max_shard_size: u64,
}

/// For a command that turns a source of any format into a Hugging Face folder.
#[derive(clap::Args)]
#[command(next_help_heading = "Writing")]
pub struct ExportArgs {
    /// Take from --origin the MTP layers or the vision tower that a trainer's checkpoint lacks
    #[arg(long, short, alias = "add-missing-from-origin-hf")]
    pub add_missing: bool,
    #[command(flatten)]
    pub shards: ShardArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Writing")]
pub struct WriteArgs {
    /// Replace the model in the destination. Other files there are kept
    #[arg(long, short)]
    force: bool,
    /// Check everything and print the plan, but write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Store floats as bf16, f16 or f32 [default: as they are]
    #[arg(long, value_name = "TYPE", value_parser = values::dtype)]
    pub dtype: Option<DType>,
    /// Do not wait for the disk: faster, but a power cut can damage the output
    #[arg(long)]
    no_sync: bool,
    /// Write share I (from 0) of N; the last to finish commits. `auto` asks torchrun or Slurm
    #[arg(long, value_name = "I/N|auto", value_parser = values::part)]
    pub part: Option<Part>,
    #[command(flatten)]
    resources: ResourceArgs,
}

/// SRC and DST. Each is given by one of slime's options, or else is the next of the `positional` paths.
pub fn source_and_destination<'a>(
    source: Option<&'a Path>,
    destination: Option<&'a Path>,
    positional: [Option<&'a Path>; 2],
) -> Result<(&'a Path, &'a Path)> {
    const WAY_OUT: &str = "give the source and then the folder to write, before any option";
    let mut positional = positional.into_iter().flatten();
    match (source.or_else(|| positional.next()), destination.or_else(|| positional.next()), positional.next())
    {
        (Some(source), Some(destination), None) => Ok((source, destination)),
        (None, ..) => bail!("SRC is missing"; "{WAY_OUT}"),
        (_, None, _) => bail!("DST is missing"; "{WAY_OUT}"),
        (.., Some(extra)) => {
            bail!("{} is one path too many", extra.display(); "give one source and one destination")
        }
    }
}

/// A command that may write its output.
pub struct Job<'a> {
    args: &'a WriteArgs,
    path: &'a Path,
    destination: Destination,
    settings: String,
    started: Instant,
}

impl WriteArgs {
    /// Comes before a command opens anything. `inputs` are all the files, folders and Hub ids it reads.
    pub fn start<'a>(&'a self, path: &'a Path, inputs: &[PathBuf]) -> Result<Job<'a>> {
        let started = Instant::now();
        let destination = Destination::new(path, self.force, inputs)?;
        Ok(Job { args: self, path, destination, settings: settings::of_this_run(inputs, path)?, started })
    }
}

impl Job<'_> {
    /// Writes the plan, or under `--dry-run` prints it, and gives the account.
    pub fn finish(self, plan: &Plan, mut account: Account, output: &Output) -> Result<Status> {
        let part = self.args.part.unwrap_or(Part::WHOLE);
        account.notes.extend(self.destination.replacement(plan)?.notes());
        if self.destination.is_working_folder() {
            account
                .notes
                .push("a new folder takes the place of the current one: `cd \"$PWD\"` enters it".into());
        }
        let outcome = if self.args.dry_run {
            if let Err(error) = engine::check_room(plan, &self.destination, part) {
                account.warn(error.to_string(), output);
            }
            None
        } else {
            super::signals::writing_starts();
            let options = RunOptions { sync: !self.args.no_sync, part, settings: self.settings };
            let bar = Bar::new(output, "writing");
            Some(engine::run(plan, &self.destination, &options, &|done, total| bar.update(done, total))?)
        };
        if outcome.is_some_and(|outcome| outcome.discarded) {
            account.warn("unfinished work for other options or input was discarded".into(), output);
        }
        let time = self.started.elapsed();
        account.print(&Run { destination: self.path, plan, part: self.args.part, outcome, time }, output)
    }
}
