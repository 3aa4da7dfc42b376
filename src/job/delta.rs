//! A job whose output is only what differs from an earlier version.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::plan::stored;
use super::run::Mode;
use super::{Account, DeltaFormat, Job, OutputFormat, Part, Step};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::context::{self, Context, Task};
use crate::engine::{self, Destination, Outcome, Plan, RunOptions, scratch_folder, sync_folder, unique_name};
use crate::error::{AddContext, Result, ensure, some_of};
use crate::format::Format;
use crate::format::delta::slime;
use crate::format::replace::ModelFiles;
use crate::mapping::FormChoice;
use crate::open::{self, Model, OpenOptions};
use crate::option::{DELTA_VERSION, FORCE, PART};
use crate::settings::config::is_harmless;
use crate::steps::delta::{check_alike, make};

/// The delta from the model that an engine has to the one that a job would write.
///
/// The job's target folder is the one that the engine watches, and gains one version.
/// [`Step::Patch`] applies deltas.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Delta {
    /// The last version, in any format. Unless it is quantized, it is cast and quantized as the job's source is.
    pub old: PathBuf,
    /// What gives the new version.
    pub job: Job,
    /// Whose form to write.
    pub format: DeltaFormat,
    /// The new version's number. The checkpoint that the engine started from is 0.
    pub version: u64,
}

impl Delta {
    /// The delta from `old` to the output of `job`.
    pub fn new(old: impl Into<PathBuf>, job: Job, format: DeltaFormat, version: u64) -> Self {
        Self { old: old.into(), job, format, version }
    }

    /// Writes the version. It appears only once it is whole.
    pub fn run(&self, context: &Context) -> Result<Account> {
        self.execute(context, Mode::Write)
    }

    pub(crate) fn execute(&self, context: &Context, mode: Mode) -> Result<Account> {
        let Self { job, format, version, .. } = self;
        job.check()?;
        ensure!(job.target.format == OutputFormat::HuggingFace, "a delta is between Hugging Face's tensors");
        ensure!(job.target.part.is_none(), "a delta cannot be split with {PART}");
        ensure!(*version > 0, "version 0 is the engine's own checkpoint"; "count {DELTA_VERSION} from 1");
        context.enter(|| {
            let (started, path) = (Instant::now(), self.path()?);
            let (options, mut inputs) = job.resolve(mode)?;
            inputs.push(self.old.clone());
            let destination = self.destination(&path, &inputs)?;
            let mut account = Account { destination: path.display().to_string(), ..job.new_account(mode) };
            let [old, new] = self.versions(options, &mut account)?;
            account.format = format!("{format:?} delta").to_lowercase();
            if *format == DeltaFormat::Vllm {
                account.notes.push(NO_CHECKSUM.into());
            }
            if mode == Mode::DryRun {
                account.notes.push("only reading the weights shows what the delta holds".into());
                return Ok(account);
            }
            let (plan, changed) =
                make([&old, &new], *format, *version, job.target.max_shard_size, &scratch_folder(&path)?)?;
            account.count(changed, changed);
            account.notes.push(format!("{changed} of {} tensors changed", new.len()));
            account.add_plan(&plan, &destination)?;
            account.add_outcome(self.write(&plan, &destination, &path)?, started.elapsed());
            Ok(account)
        })
    }

    /// The version's own folder or file. The target may name that, too.
    fn path(&self) -> Result<PathBuf> {
        let folder = &self.job.target.folder;
        let Some(named) = self.format.version_of(folder) else {
            return Ok(folder.join(self.format.name(self.version)));
        };
        ensure!(named == self.version, "{} is not the name of version {}", folder.display(), self.version);
        Ok(folder.clone())
    }

    /// The engine commits folders. So a single file is first written to one of its own, beside its place.
    fn destination(&self, path: &Path, inputs: &[PathBuf]) -> Result<Destination> {
        let force = self.job.target.force;
        if self.format == DeltaFormat::Slime {
            return Destination::new(path, force, inputs, &ModelFiles);
        }
        ensure!(force || !path.exists(), "{} already exists", path.display(); "replace it with {FORCE}");
        Destination::new(&path.with_file_name(format!(".{}", unique_name())), false, inputs, &ModelFiles)
    }

    fn write(&self, plan: &Plan, destination: &Destination, path: &Path) -> Result<Outcome> {
        // Scratch files are never the same twice, so there is nothing to resume from.
        let run = RunOptions { sync: self.job.target.sync, part: Part::WHOLE, job: unique_name() };
        let outcome =
            context::during(Task::Writing, |progress| engine::run(plan, destination, &run, progress))?;
        if self.format == DeltaFormat::Vllm {
            let staged = destination.path();
            fs::rename(staged.join(&plan.files[0].path), path).context(path.display())?;
            fs::remove_dir(staged).context(staged.display())?;
            staged.parent().filter(|_| run.sync).map(sync_folder).transpose().context(path.display())?;
        }
        Ok(outcome)
    }

    /// The stored tensors of the old version and of the new.
    fn versions(&self, options: OpenOptions, account: &mut Account) -> Result<[Tensors; 2]> {
        let old = open::open(&self.old, &OpenOptions { dtype: None, ..options.clone() })?;
        if let Some(noted) = slime::read_state(&old.stored.dir)? {
            ensure!(
                noted == self.version - 1,
                "{} is version {noted}, so version {} would leave a gap", self.old.display(), self.version;
                "give {DELTA_VERSION} {}", noted.saturating_add(1)
            );
        }
        let found = open::locate(&self.job.source.path, options.download)?;
        let options = found.among([self.old.as_path()], options);
        let (old, new) = if old.quantization.is_some() {
            // An opened model takes three times the room of its stored tensors, so only one is kept at a time.
            let old = self.stored_old(old, &options, account.dry_run)?;
            (old, stored(&self.job, found.open(&options)?, &options, account)?)
        } else {
            let mut new = found.open(&options)?;
            store_experts_alike(&mut new, &old)?;
            let new = stored(&self.job, new, &options, account)?;
            (self.stored_old(old, &options, account.dry_run)?, new)
        };
        check_alike(&old.tensors, &new.tensors)?;
        account.warn(other_settings(&old, &new));
        Ok([old.tensors, new.tensors])
    }

    fn stored_old(&self, old: Model, options: &OpenOptions, dry_run: bool) -> Result<Checkpoint> {
        let (mut earlier, mut options) = (self.job.clone(), options.clone());
        earlier.source.path = self.old.clone();
        let is_plain = old.quantization.is_none();
        earlier
            .steps
            .retain(|step| is_plain && matches!(step, Step::AddMissing | Step::Cast(_) | Step::Quantize(_)));
        options.dtype.take_if(|_| !is_plain);
        stored(&earlier, old, &options, &mut Account { dry_run, ..Account::default() })
    }
}

const NO_CHECKSUM: &str = "vLLM's format has no checksum, so the engine cannot tell a wrong base or a damaged file; `zoo delta apply` can";

/// transformers may have saved experts in another form than the engine's checkpoint has.
fn store_experts_alike(new: &mut Model, old: &Model) -> Result<()> {
    if let (Ok(ours), Ok(theirs)) = (&new.mapped, &old.mapped)
        && new.quantization.is_none()
        && new.format == Format::HuggingFace
        && ours.family.name() == theirs.family.name()
        && ours.layout.rules.len() == theirs.layout.rules.len()
    {
        let like = FormChoice::Like(&old.checkpoint.tensors);
        new.checkpoint.tensors = ours.layout.restate(&new.checkpoint.tensors, &theirs.layout, like)?;
        new.remap();
    }
    Ok(())
}

fn other_settings(old: &Checkpoint, new: &Checkpoint) -> Option<String> {
    let (old, new) = (old.config.settings(), new.config.settings());
    let differs = |key: &&String| old.get(*key).is_some_and(|value| *value != new[*key]) && !is_harmless(key);
    let keys: Vec<&String> = new.keys().filter(differs).collect();
    (!keys.is_empty()).then(|| format!("a delta carries no config, and the two differ in {}", some_of(keys)))
}
