//! The options of every command that writes.

use std::path::Path;

use super::compute::ResourceArgs;
use super::{Output, signals, values};
use crate::context::Context;
use crate::error::{Result, bail};
use crate::format::comfyui::is_single_file;
use crate::hub::Download;
use crate::job::{Account, FloatType, Input, Job, Mode, OutputFormat, Part, Source, Step};
use crate::open;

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
    add_missing: bool,
    #[command(flatten)]
    shards: ShardArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Writing")]
pub struct WriteArgs {
    /// Replace the model in the destination. Other files there are kept
    #[arg(long, short)]
    force: bool,
    /// Check everything and print the plan, but write nothing
    #[arg(long)]
    dry_run: bool,
    /// Store floats as bf16, f16 or f32 [default: as they are]
    #[arg(long, value_name = "TYPE", value_parser = values::dtype)]
    dtype: Option<FloatType>,
    /// Do not wait for the disk: faster, but a power cut can damage the output
    #[arg(long)]
    no_sync: bool,
    /// Write share I (from 0) of N; the last to finish commits. `auto` asks torchrun or Slurm
    #[arg(long, value_name = "I/N|auto", value_parser = values::part)]
    part: Option<Part>,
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

impl WriteArgs {
    /// A job that takes `steps`, and then the cast of `--dtype`.
    pub fn job(&self, source: Source, folder: &Path, steps: impl IntoIterator<Item = Step>) -> Job {
        let mut job = Job::new(source, folder);
        // The name alone does not decide, since a language model's folder may have any.
        let Source { path, origin, .. } = &job.source;
        let is_diffusion =
            || path.is_file() || open::config(path, origin.as_deref()).is_ok_and(|it| it.is_diffusers());
        if is_single_file(folder) && is_diffusion() {
            job.target.format = OutputFormat::Comfyui;
        }
        job.steps = steps.into_iter().chain(self.dtype.map(Step::Cast)).collect();
        job.target.force = self.force;
        job.target.sync = !self.no_sync;
        job.target.part = self.part;
        job
    }

    /// Runs a job, or under `--dry-run` plans it. `find` is as for [`Job::execute`].
    pub fn run(
        &self,
        job: &Job,
        output: &Output,
        find: impl FnOnce(&Path, Download) -> Result<Input> + Send,
    ) -> Result<Account> {
        job.execute(&self.context(output)?, self.mode(), find)
    }

    /// A context that Ctrl-C cancels.
    pub fn context(&self, output: &Output) -> Result<Context> {
        let context = self.resources.context(output);
        signals::listen(&context)?;
        Ok(context)
    }

    pub fn mode(&self) -> Mode {
        if self.dry_run { Mode::DryRun } else { Mode::Write }
    }
}

impl ExportArgs {
    /// As [`WriteArgs::job`], after the step of `--add-missing`.
    pub fn job(&self, write: &WriteArgs, source: Source, folder: &Path, steps: Vec<Step>) -> Job {
        let mut job =
            write.job(source, folder, self.add_missing.then_some(Step::AddMissing).into_iter().chain(steps));
        job.target.max_shard_size = self.shards.max_shard_size;
        job
    }
}
