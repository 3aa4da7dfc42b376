//! Megatron's `torch_dist` format: a PyTorch distributed checkpoint with the run's `args` beside it.

use std::path::Path;

use super::Saved;
use super::dcp::{self, Chunked, Index, Metadata};
use super::files::{FileBuilder, copies, read_short_text};
use super::megatron::{RELEASE, read_common, release_tracker, write_common};
use super::torch_save::{Loaded, save};
use crate::checkpoint::Tensors;
use crate::config::{Object, parse_json};
use crate::engine::{Plan, PlannedFile};
use crate::error::{AddContext, Error, Result, ensure};
use crate::tensor::FileSource;

pub const BACKENDS: &str = "metadata.json";
pub const COMMON: &str = "common.pt";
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
    let path = dir.join(COMMON);
    if path.exists() {
        return read_common(Loaded::open(FileSource::open(&path)?)?.root()).context(path.display());
    }
    if !index.has(COMMON_OBJECT) {
        return Ok(Saved::default());
    }
    let object = index.take_object(COMMON_OBJECT)?;
    let dict = object.root().element(0).unwrap_or(object.root());
    read_common(dict).with_context(|| format!("{}: {COMMON_OBJECT}", dir.display()))
}

/// A checkpoint root with a `release` folder. `objects` are whole keys, `/shard_…` included, and
/// `extra` are further files by their path in that folder.
pub fn plan(tensors: Vec<Chunked>, objects: &[String], args: &Object, extra: &Tensors) -> Result<Plan> {
    let mut files = dcp::plan_files(RELEASE, tensors, objects)?;
    let mut common = FileBuilder::new(format!("{RELEASE}{COMMON}"));
    save(&mut common, |w, _| w.fields(|w| write_common(w, args)));
    // Megatron refuses any other key here.
    let backends = concat!(
        r#"{"sharded_backend": "torch_dist", "sharded_backend_version": 1, "#,
        r#""common_backend": "torch", "common_backend_version": 1}"#
    );
    files.push(common.finish());
    files.extend(copies(RELEASE, extra));
    files.extend([PlannedFile::bytes(format!("{RELEASE}{BACKENDS}"), backends.into()), release_tracker()]);
    Ok(Plan { files })
}
