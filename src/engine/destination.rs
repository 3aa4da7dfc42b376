//! Where an output goes, and what it must never replace.

use std::fmt;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::disk::entries;
use super::replace::{Replaceable, Replacement};
use super::{Plan, work};
use crate::error::{AddContext, Result, bail, ensure};
use crate::option::FORCE;

/// The folder that a run will put in place.
#[derive(Clone)]
pub struct Destination {
    given: PathBuf,
    /// Absolute and without links.
    pub(super) path: PathBuf,
    force: bool,
    replaceable: &'static dyn Replaceable,
    /// How many of the folders above it did not exist.
    new_parents: usize,
}

impl Destination {
    /// Checks at once that the output may go there, so that no work is wasted.
    pub fn new(
        path: &Path,
        force: bool,
        inputs: &[PathBuf],
        replaceable: &'static dyn Replaceable,
    ) -> Result<Self> {
        check_local(path)?;
        let (given, path) = (path.to_owned(), resolve(path)?);
        let new_parents = path.ancestors().skip(1).take_while(|above| !above.exists()).count();
        let destination = Self { given, path, force, replaceable, new_parents };
        ensure!(destination.path.parent().is_some(), "cannot write over {destination}");
        for input in inputs {
            destination.check_apart(input)?;
        }
        if !work::was_just_committed(&destination.path) {
            destination.check_free().inspect_err(|_| work::remove_if_empty(&destination.path))?;
        }
        Ok(destination)
    }

    pub fn path(&self) -> &Path {
        &self.path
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

    /// Refuses to replace anything unasked, or anything but a model. An empty folder is free.
    pub(super) fn check_free(&self) -> Result<()> {
        let existing = match self.path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            found => found.context(self)?,
        };
        let is_empty = existing.is_dir() && entries(&self.path)?.is_empty();
        if !is_empty {
            self.replaceable.check(&self.path, &self.to_string())?;
        }
        ensure!(
            self.path.join("..").metadata().context(self)?.dev() == existing.dev(),
            "{self} is a mount point, which cannot be replaced"; "write to a folder inside it"
        );
        ensure!(
            self.force || is_empty,
            "{self} already exists"; "choose another folder, or replace its model with {FORCE}"
        );
        Ok(())
    }

    /// What writing `plan` would do to the files that are there now.
    pub fn replacement(&self, plan: &Plan) -> Result<Replacement> {
        self.replaceable.sort(&self.path, plan, &self.to_string())
    }

    /// Whether it is this process's working folder. A shell that stands there will be left in the old one.
    pub fn is_working_folder(&self) -> bool {
        std::env::current_dir().is_ok_and(|current| current == self.path)
    }
}

/// Refuses an output path that was meant for another machine or for the shell. Taken as it stands, it
/// would make a local folder such as `s3:` or `~`.
pub fn check_local(path: &Path) -> Result<()> {
    let text = path.to_string_lossy();
    let first = text.split('/').next().unwrap_or_default();
    let is_scheme = first.ends_with(':') && first.len() < text.len();
    let is_login = first.split_once(':').is_some_and(|(host, _)| host.contains('@'));
    ensure!(
        !is_scheme && !is_login,
        "{text} is a URL or a remote address, and zoo writes only to local or mounted folders";
        "write to a local path, and upload that"
    );
    ensure!(first != "~", "{text} starts with a ~ that the shell did not expand"; "write $HOME in its place");
    Ok(())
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
