//! Megatron's `torch_dist` format: a PyTorch distributed checkpoint with the run's `args` beside it.

use std::path::Path;

use super::Saved;
use super::dcp::{self, Chunked, Index, Metadata};
use super::files::{FileBuilder, copies, read_short_text};
use super::megatron::{RELEASE, TRACKER, read_common, release_tracker, write_common};
use super::pickle::{Item, Tree};
use super::torch_save::{Loaded, save};
use crate::checkpoint::Tensors;
use crate::config::{Object, parse_json};
use crate::engine::{Plan, PlannedFile};
use crate::error::{AddContext, Error, Result, ensure};
use crate::tensor::FileSource;

pub const BACKENDS: &str = "metadata.json";
pub const COMMON: &str = "common.pt";
/// Megatron-Bridge's counters, such as the step and the samples consumed.
pub const TRAIN_STATE: &str = "train_state.pt";
/// Holds what `common.pt` did, from Megatron 0.19 on.
const COMMON_OBJECT: &str = "common_state/shard_0_1";

/// Reads one `release` or `iter_N` folder.
pub fn read(dir: &Path) -> Result<Saved> {
    check_backend(&dir.join(BACKENDS))?;
    let metadata = Metadata::read(dir)?;
    let mut index = metadata.index()?;
    let mut saved = common_state(dir, &mut index)?;
    for key in index.keys() {
        if is_training_state(key) {
            continue;
        }
        if key.contains("._extra_state") {
            index.take_unread(key)?;
            saved.objects.insert(key.into());
        } else if index.is_tensor(key) {
            saved.tensors.insert(key.into(), index.take_tensor(key)?);
        }
    }
    index.finish(saved)
}

fn is_training_state(key: &str) -> bool {
    key.starts_with("optimizer.")
        || key.contains(".optimizer.")
        || key.starts_with("rng_state")
        || key.starts_with("rerun_state_machine")
}

fn check_backend(path: &Path) -> Result<()> {
    let text = read_short_text(path)
        .map_err(|error| error.hint("Megatron writes this file last, so the save did not finish"))?;
    let json = parse_json(text.as_bytes()).map_err(Error::into_damaged).context(path.display())?;
    let backend = &json["sharded_backend"];
    ensure!(
        backend == "torch_dist",
        "{}: the sharded backend is {backend}, and only torch_dist is supported", path.display();
        "load the checkpoint in Megatron and save it with --ckpt-format torch_dist"
    );
    Ok(())
}

fn common_state(dir: &Path, index: &mut Index) -> Result<Saved> {
    let Some(common) = open_common(dir, index)? else { return Ok(Saved::default()) };
    read_common(common_dict(&common)).with_context(|| match dir.join(COMMON) {
        path if path.exists() => path.display().to_string(),
        _ => format!("{}: {COMMON_OBJECT}", dir.display()),
    })
}

/// Opens the state that all ranks have in common: the `args`, the iteration and the scheduler.
pub fn open_common(dir: &Path, index: &mut Index) -> Result<Option<Loaded>> {
    let path = dir.join(COMMON);
    if path.exists() {
        return Loaded::open(FileSource::open(&path)?).map(Some);
    }
    index.has(COMMON_OBJECT).then(|| index.take_object(COMMON_OBJECT)).transpose()
}

/// The dict in what [`open_common`] gave. As an object of the checkpoint, it is inside a list.
pub fn common_dict(common: &Loaded) -> Item<'_> {
    common.root().element(0).unwrap_or(common.root())
}

/// Whether a file in the folder of a save belongs to this format.
pub fn is_own_file(name: &str) -> bool {
    [BACKENDS, COMMON, dcp::METADATA].contains(&name) || name.ends_with(".distcp")
}

/// A checkpoint root with a `release` folder. `objects` are whole keys, `/shard_…` included, and
/// `extra` are further files by their path in that folder.
pub fn plan(tensors: Vec<Chunked>, objects: &[String], args: &Object, extra: &Tensors) -> Result<Plan> {
    let mut common = FileBuilder::new(format!("{RELEASE}{COMMON}"));
    save(&mut common, |w, _| w.fields(|w| write_common(w, args)));
    let mut files = plan_folder(RELEASE, tensors, objects, common, extra)?;
    files.push(release_tracker());
    Ok(Plan { files })
}

/// The same with an `iter_N` folder, from which a run resumes. `state` is all of `common.pt`.
pub fn plan_iteration(
    iteration: u64,
    tensors: Vec<Chunked>,
    objects: &[String],
    state: &Tree,
    extra: &Tensors,
) -> Result<Plan> {
    let folder = format!("iter_{iteration:07}/");
    let mut common = FileBuilder::new(format!("{folder}{COMMON}"));
    save(&mut common, |w, saver| state.write(w, &mut |w, tensor| _ = saver.tensor(w, COMMON, tensor)));
    let mut files = plan_folder(&folder, tensors, objects, common, extra)?;
    // Bridge's tracker is a copy of the counters.
    let counters = extra.get(TRAIN_STATE).map(|bytes| (format!("latest_{TRAIN_STATE}"), bytes.clone()));
    files.extend(copies("", &Tensors::from_iter(counters)));
    files.push(PlannedFile::bytes(TRACKER, iteration.to_string().into()));
    Ok(Plan { files })
}

fn plan_folder(
    folder: &str,
    tensors: Vec<Chunked>,
    objects: &[String],
    common: FileBuilder,
    extra: &Tensors,
) -> Result<Vec<PlannedFile>> {
    let mut files = dcp::plan_files(folder, tensors, objects)?;
    // Megatron refuses any other key here.
    let backends = concat!(
        r#"{"sharded_backend": "torch_dist", "sharded_backend_version": 1, "#,
        r#""common_backend": "torch", "common_backend_version": 1}"#
    );
    files.push(common.finish());
    files.extend(copies(folder, extra));
    files.push(PlannedFile::bytes(format!("{folder}{BACKENDS}"), backends.into()));
    Ok(files)
}
