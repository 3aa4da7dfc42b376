//! The options and the closing account of every command that writes.

mod account;
mod bar;
mod values;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::Args;

pub use self::account::Account;
pub use self::bar::{Bar, show_downloads};
pub use self::values::{parse_part, parse_size};
use super::{Output, Status};
use crate::engine::{self, Destination, Part, Plan, RunOptions};
use crate::error::{Error, Result};
use crate::tensor::DType;

/// Options that change how a run goes and not what it writes, and whether each takes a value.
const INCIDENTAL: [(&str, bool); 9] = [
    ("--threads", true),
    ("--max-memory", true),
    ("--part", true),
    ("--force", false),
    ("-f", false),
    ("--no-sync", false),
    ("--json", false),
    ("--quiet", false),
    ("-q", false),
];

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Resources")]
pub struct ResourceArgs {
    /// Threads to use [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Memory for buffers, such as 64MiB or 1GB [default: 384MiB at most]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_memory: Option<u64>,
}

impl ResourceArgs {
    /// Call this before any other work.
    pub fn apply(&self) -> Result<()> {
        engine::set_limits(self.threads.map(usize::from), self.max_memory)
    }
}

#[derive(Args, Clone, Debug)]
pub struct ShardArgs {
    /// The largest safetensors shard, such as 5GB, 500MiB or a number of bytes
    #[arg(long, visible_alias = "chunk-size", value_name = "SIZE", default_value = "5GB", value_parser = parse_size)]
    pub max_shard_size: u64,
}

#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Writing")]
pub struct WriteArgs {
    /// Replace the destination, if it is a checkpoint
    #[arg(long, short)]
    pub force: bool,
    /// Check everything and print the plan, but write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Store floats as bf16, f16 or f32 [default: as they are]
    #[arg(long, value_name = "TYPE", value_parser = values::parse_dtype)]
    pub dtype: Option<DType>,
    /// Do not wait for the disk: faster, but a power cut can damage the output
    #[arg(long)]
    no_sync: bool,
    /// Write share I (from 0) of N; the last to finish commits. `auto` asks torchrun or Slurm
    #[arg(long, value_name = "I/N|auto", value_parser = parse_part)]
    pub part: Option<Part>,
    #[command(flatten)]
    resources: ResourceArgs,
}

/// A command that may write its output.
pub struct Job<'a> {
    args: &'a WriteArgs,
    path: PathBuf,
    destination: Destination,
    settings: String,
    started: Instant,
}

impl WriteArgs {
    /// Comes before a command opens anything. `inputs` are all the files, folders and Hub ids it reads.
    pub fn start(
        &self,
        destination: &Path,
        inputs: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<Job<'_>> {
        let started = Instant::now();
        self.resources.apply()?;
        engine::exit_on_signals(|| {
            let error = Error::new("interrupted").hint("run the same command again to continue");
            Output { json: false, quiet: false }.error(&error);
            std::process::exit(2);
        })?;
        let inputs: Vec<PathBuf> = inputs.into_iter().map(|input| input.as_ref().into()).collect();
        let path = destination.to_owned();
        let destination = Destination::new(&path, self.force, &inputs)?;
        let stamps = inputs.iter().map(|input| engine::stamp(input)).collect::<Result<Vec<_>>>()?;
        let words =
            deciding_words(std::env::args_os().skip(1), &[&inputs[..], std::slice::from_ref(&path)].concat());
        Ok(Job { args: self, path, destination, settings: format!("{words:?} {stamps:?}"), started })
    }
}

impl Job<'_> {
    /// Writes the plan, or under `--dry-run` prints it, and gives the account.
    pub fn finish(self, plan: &Plan, account: Account, output: &Output) -> Result<Status> {
        let part = self.args.part.unwrap_or(Part::WHOLE);
        let outcome = if self.args.dry_run {
            if let Err(error) = engine::check_room(plan, &self.destination, part) {
                output.warning(error);
            }
            None
        } else {
            engine::stop_on_signals()?;
            let options = RunOptions { sync: !self.args.no_sync, part, settings: self.settings };
            let bar = Bar::new(output, "writing");
            Some(engine::run(plan, &self.destination, &options, &|done, total| bar.update(done, total))?)
        };
        if outcome.is_some_and(|outcome| outcome.discarded) {
            output.warning("unfinished work for other options or input was discarded");
        }
        let run = account::Run {
            destination: &self.path,
            plan,
            part: self.args.part,
            outcome,
            time: self.started.elapsed(),
        };
        account.print(&run, output)?;
        Ok(Status::Success)
    }
}

/// The words of a command line that decide its output. Paths may be spelled differently each time.
fn deciding_words(mut words: impl Iterator<Item = OsString>, paths: &[PathBuf]) -> Vec<OsString> {
    let mut kept = Vec::new();
    while let Some(word) = words.next() {
        let text = word.to_string_lossy();
        let (name, value) = text.split_once('=').map_or((&*text, None), |(name, value)| (name, Some(value)));
        match INCIDENTAL.iter().find(|(option, _)| *option == name) {
            Some((_, true)) if value.is_none() => drop(words.next()),
            Some(_) => {}
            None if word == "--" => kept.extend(words.by_ref()),
            None => match paths.iter().position(|path| *path == Path::new(&word)) {
                Some(index) => kept.push(format!("path {index}").into()),
                None => kept.push(word),
            },
        }
    }
    kept
}
