//! Where an output goes, and what it must never replace.

use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::work;
use crate::error::{Context, Result, bail, ensure};

/// Files that only a checkpoint has at its top.
const MARKS: [&str; 7] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "latest_checkpointed_iteration.txt",
    ".metadata",
];

/// The folder that a run will put in place.
#[derive(Clone, Debug)]
pub struct Destination {
    given: PathBuf,
    /// Absolute and without links.
    pub(super) path: PathBuf,
    force: bool,
    /// How many of the folders above it did not exist.
    new_parents: usize,
}

impl Destination {
    /// Checks at once that the output may go there, so that no work is wasted.
    pub fn new(path: &Path, force: bool, inputs: &[PathBuf]) -> Result<Self> {
        let (given, path) = (path.to_owned(), resolve(path)?);
        let new_parents = path.ancestors().skip(1).take_while(|above| !above.exists()).count();
        let destination = Self { given, path, force, new_parents };
        ensure!(destination.path.parent().is_some(), "cannot write over {destination}");
        for input in inputs {
            destination.check_apart(input)?;
        }
        if !work::was_just_committed(&destination.path) {
            destination.check_free().inspect_err(|_| work::remove_if_empty(&destination.path))?;
        }
        Ok(destination)
    }

    /// Removes the folders that a failed run made on the way to the destination, if they are empty.
    pub(super) fn remove_new_parents(&self) {
        let _ = self.path.ancestors().skip(1).take(self.new_parents).try_for_each(fs::remove_dir);
    }

    /// Refuses a destination that is, holds or lies in an input.
    pub(super) fn check_apart(&self, input: &Path) -> Result<()> {
        let Ok(real) = input.canonicalize() else { return Ok(()) };
        // By inode, as a bind mount gives one folder two paths.
        let inode = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
        let within = |inner: &Path, outer: &Path| {
            inode(outer).is_some_and(|outer| inner.ancestors().any(|above| inode(above) == Some(outer)))
        };
        let relation = match (within(&real, &self.path), within(&self.path, &real)) {
            (true, true) => "is",
            (true, false) => "holds",
            (false, true) => "lies inside",
            (false, false) => return Ok(()),
        };
        bail!(
            "the destination {self} {relation} the source {}", input.display();
            "write to a folder outside the source"
        )
    }

    /// Refuses to replace anything unasked, or anything but a checkpoint.
    pub(super) fn check_free(&self) -> Result<()> {
        let Ok(existing) = self.path.metadata() else { return Ok(()) };
        ensure!(
            existing.is_dir() && looks_like_checkpoint(&self.path).context(self)?,
            "{self} already exists and does not look like a checkpoint, so even --force will not replace it";
            "choose another folder, or remove it yourself"
        );
        ensure!(
            self.path.join("..").metadata().context(self)?.dev() == existing.dev(),
            "{self} is a mount point, which cannot be replaced"; "write to a folder inside it"
        );
        ensure!(self.force, "{self} already exists"; "choose another folder, or replace it with --force");
        Ok(())
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.given.display().fmt(f)
    }
}

/// The real path of something whose last steps may not exist yet.
fn resolve(path: &Path) -> Result<PathBuf> {
    let mut real = PathBuf::new();
    for step in std::path::absolute(path).context("the destination")?.components() {
        ensure!(
            real.is_dir() || !real.exists(),
            "cannot write {}: {} is not a folder",
            path.display(),
            real.display()
        );
        if step == Component::ParentDir {
            real.pop();
            continue;
        }
        real.push(step);
        // A link may dangle: between two renames, for one.
        if let Ok(target) = fs::read_link(&real) {
            let named = real.with_file_name("").join(target);
            real = match (real.canonicalize(), named.parent().map(Path::canonicalize), named.file_name()) {
                (Ok(found), ..) => found,
                (_, Some(Ok(parent)), Some(name)) if !named.is_symlink() => parent.join(name),
                _ => bail!("cannot write {}: {} is a broken link", path.display(), real.display()),
            };
        }
    }
    Ok(real)
}

/// An empty folder counts, since nothing is lost with it.
fn looks_like_checkpoint(folder: &Path) -> Result<bool> {
    let names: Vec<String> =
        fs::read_dir(folder)?.flatten().map(|entry| entry.file_name().to_string_lossy().into()).collect();
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let has_ending = |ending: &str| names.iter().any(|name| name.ends_with(ending));
    Ok(names.is_empty()
        || MARKS.into_iter().any(has)
        || has_ending(".distcp")
        || (has_ending(".safetensors") && (has("config.json") || has_ending(".metadata"))))
}
