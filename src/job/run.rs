//! A job from its checks to its commit.

use std::path::{Path, PathBuf};
use std::time::Instant;

use super::account::Account;
use super::identity::{identity, stamp};
use super::plan::{Input, plan};
use super::{Job, OutputFormat, Step, VERSION, single_file, step};
use crate::context::{self, Context, Task};
use crate::engine::{self, Destination, Part, RunOptions};
use crate::error::{Result, ensure};
use crate::format::replace::ModelFiles;
use crate::hub::Download;
use crate::open::OpenOptions;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Write,
    DryRun,
}

impl Job {
    /// Finds what is wrong before any model is opened.
    pub(super) fn check(&self) -> Result<()> {
        let version = self.version;
        ensure!(version == VERSION, "the job has version {version}, and this zoo reads {VERSION}"; "upgrade zoo");
        self.target.check()?;
        step::check(&self.steps, &self.target)
    }

    /// How to open its source, and all the files, folders and Hub ids that it reads.
    pub(super) fn resolve(&self, mode: Mode) -> Result<(OpenOptions, Vec<PathBuf>)> {
        let (mut options, mut inputs) = self.source.resolve()?;
        options.dtype = step::dtype(&self.steps);
        if mode == Mode::DryRun {
            options.download = Download::Headers;
        }
        inputs.extend(self.steps.clone().iter_mut().flat_map(Step::inputs).map(|path| path.clone()));
        Ok((options, inputs))
    }

    pub(super) fn new_account(&self, mode: Mode) -> Account {
        Account {
            destination: self.target.folder.display().to_string(),
            dry_run: mode == Mode::DryRun,
            part: self.target.part,
            ..Account::default()
        }
    }

    /// Runs the job. `find` is given the source's path once the destination is known to be free.
    pub(crate) fn execute(
        &self,
        context: &Context,
        mode: Mode,
        find: impl FnOnce(&Path, Download) -> Result<Input> + Send,
    ) -> Result<Account> {
        self.check()?;
        let target = &self.target;
        context.enter(|| {
            let started = Instant::now();
            let (options, inputs) = self.resolve(mode)?;
            let is_file = target.format == OutputFormat::Comfyui;
            let destination = match is_file {
                true => single_file::destination(target, &inputs)?,
                false => Destination::new(&target.folder, target.force, &inputs, &ModelFiles)?,
            };
            // Before opening, so that an input which changes meanwhile is not taken for the one that was read.
            let stamps = inputs.iter().map(|input| stamp(input)).collect::<Result<Vec<_>>>()?;

            let mut account = self.new_account(mode);
            let plan = plan(self, find(&self.source.path, options.download)?, &options, &mut account)?;
            account.add_plan(&plan, &destination)?;
            if is_file {
                account.files[0].path = single_file::file_name(target);
            }
            let part = target.part.unwrap_or(Part::WHOLE);
            if mode == Mode::DryRun {
                account
                    .warn(engine::check_room(&plan, &destination, part).err().map(|error| error.to_string()));
            } else {
                let run = RunOptions { sync: target.sync, part, job: identity(self, &account, &stamps)? };
                let outcome = context::during(Task::Writing, |progress| {
                    engine::run(&plan, &destination, &run, progress)
                })?;
                if is_file && outcome.committed {
                    single_file::put_in_place(target, &destination)?;
                }
                account.add_outcome(outcome, started.elapsed());
            }
            // Freeing a million spans one by one would only delay the answer.
            rayon::spawn(move || drop(plan));
            Ok(account)
        })
    }
}
