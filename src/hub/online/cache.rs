//! One repository in the cache, in the layout and under the locks of `huggingface_hub`.
//!
//! A *blob* holds a file's content and is named by its hash. A *snapshot* is a commit's folder of links
//! to blobs. A *ref* says which commit a branch or a tag named.
//!
//! On Lustre and some NFS mounts a lock holds on one node only, so locks merely save bandwidth. Each run
//! writes its *partial* files in a folder of its own, and a file becomes a blob by a rename.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::environment;
use super::listing::{Listed, is_hash};
use super::retry::NAP;
use crate::context::check_cancelled;
use crate::engine::{unique_name, write_whole};
use crate::error::{AddContext, Error, Result};
use crate::hub::Id;
use crate::option::STREAM;

/// Within a repository's folder: each run's own folder, and the partial files that stopped runs handed on.
const PARTIALS: &str = ".zoo-partial";

pub struct Cache {
    pub root: PathBuf,
    /// This run's own folder. It is laid out as a cache, so that hf-hub can download into it.
    pub staging: PathBuf,
    /// `models--org--name`.
    name: String,
}

impl Cache {
    pub fn of(id: &Id) -> Self {
        let name = format!("models--{}", id.repository.replace('/', "--"));
        let root = environment::cache().join(&name);
        Self { staging: root.join(PARTIALS).join(unique_name()), root, name }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// The commit that a revision named when it was last fetched.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let commit = fs::read_to_string(self.root.join("refs").join(revision)).unwrap_or(revision.into());
        Some(commit.trim().to_owned()).filter(|commit| is_hash(commit) && self.snapshot(commit).is_dir())
    }

    pub fn remember(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.root.join("refs").join(revision);
        make_parent(&path)?;
        write_whole(&path, commit.as_bytes())
    }

    pub fn has(&self, commit: &str, file: &Listed) -> bool {
        length_of(&self.snapshot(commit).join(&file.path)) == Some(file.size)
    }

    /// Brings a file into a snapshot. If its blob is missing, `complete` must finish the partial file at
    /// the path that it is given, which may hold a start already.
    pub fn add(&self, commit: &str, file: &Listed, complete: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let blob = self.root.join("blobs").join(&file.blob);
        let link = self.snapshot(commit).join(&file.path);
        let partial = self.partial_in(&self.staging, file);
        [&blob, &link, &partial].into_iter().try_for_each(|path| make_parent(path))?;
        let _lock = self.lock(file)?;
        let is_there = || length_of(&blob) == Some(file.size);
        if !is_there() {
            self.take_over(file, &partial);
            let completed = complete(&partial);
            // Another node may have been faster. It has then removed our file, and is reading its own.
            if !is_there() {
                completed.inspect_err(|_| drop(fs::rename(&partial, self.handed_on(file))))?;
                let renamed = fs::rename(&partial, &blob);
                renamed.or_else(|error| is_there().then_some(()).ok_or(error)).context(blob.display())?;
            }
            self.partials(file).for_each(|path| drop(fs::remove_file(path)));
        }
        if !self.has(commit, file) {
            let target = format!("{}blobs/{}", "../".repeat(file.path.split('/').count() + 1), file.blob);
            // The link is made aside, and so replaces a broken one in one step. Not every file system has links.
            let entry = if symlink(target, &partial).is_ok() { &partial } else { &blob };
            fs::rename(entry, &link).context(link.display())?;
        }
        Ok(())
    }

    /// Waits for whoever downloads the same blob. Without locks, it goes ahead.
    fn lock(&self, file: &Listed) -> Result<File> {
        let path = self.root.with_file_name(".locks").join(&self.name).join(format!("{}.lock", file.blob));
        make_parent(&path)?;
        let lock = File::create(&path).context(path.display())?;
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            check_cancelled()?;
            std::thread::sleep(NAP);
        }
        Ok(lock)
    }

    /// Where a download into `cache` writes, be it zoo's or hf-hub's.
    fn partial_in(&self, cache: &Path, file: &Listed) -> PathBuf {
        cache.join(&self.name).join("blobs").join(format!("{}.incomplete", file.blob))
    }

    /// Where a run that fails or is cancelled leaves its partial file. Nobody writes there.
    fn handed_on(&self, file: &Listed) -> PathBuf {
        self.root.join(PARTIALS).join(&file.blob)
    }

    /// The partial files of one blob, whether their runs are over or under way.
    fn partials(&self, file: &Listed) -> impl Iterator<Item = PathBuf> {
        let runs = self.root.join(PARTIALS).read_dir().into_iter().flatten().flatten().map(|run| run.path());
        let paths = runs.chain([self.root.with_file_name("")]).map(|cache| self.partial_in(&cache, file));
        paths.chain([self.handed_on(file)]).filter(|path| path.is_file())
    }

    /// Starts `partial` with what another run fetched. A run that was killed looks like one that is under
    /// way on another node, so its file is only copied. Any failure here means starting earlier in the file.
    fn take_over(&self, file: &Listed, partial: &Path) {
        // Without a hash, nothing vouches for those bytes.
        if file.hash.is_none() || fs::rename(self.handed_on(file), partial).is_ok() {
            return;
        }
        if let Some(longest) = self.partials(file).max_by_key(|path| length_of(path)) {
            let _ = fs::copy(longest, partial);
        }
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.staging);
    }
}

pub fn length_of(path: &Path) -> Option<u64> {
    path.metadata().ok().filter(|found| found.is_file()).map(|found| found.len())
}

fn make_parent(path: &Path) -> Result<()> {
    fs::create_dir_all(path.with_file_name("")).map_err(|error| cannot_write(path, error))
}

pub fn cannot_write(path: &Path, error: io::Error) -> Error {
    let error = Error::from(error).context(format!("cannot write {}", path.display()));
    error.hint(format!("set HF_HOME to a folder with room, or keep the weights off the disk with {STREAM}"))
}
