//! One repository in the cache, in the layout and under the locks of `huggingface_hub`.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use ring::digest::{Context as Digest, SHA256};

use super::client::Client;
use super::listing::{Listed, is_hash};
use super::{Id, environment};
use crate::engine::{unique_name, write_whole};
use crate::error::{AddContext, Error, Result, bail};

pub struct Cache {
    pub root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(id: &Id) -> Self {
        let (all, name) = (environment::cache(), format!("models--{}", id.repository.replace('/', "--")));
        Self { root: all.join(&name), locks: all.join(".locks").join(name) }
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
        has_size(&self.snapshot(commit).join(&file.path), file.size)
    }

    /// Brings a file into a snapshot. `advance` hears of every byte, downloaded or found.
    pub fn download(
        &self,
        client: &Client,
        commit: &str,
        file: &Listed,
        advance: &dyn Fn(u64),
    ) -> Result<()> {
        let (blob, link) = (self.root.join("blobs").join(&file.blob), self.snapshot(commit).join(&file.path));
        let lock = self.locks.join(format!("{}.lock", file.blob));
        [&blob, &link, &lock].into_iter().try_for_each(|path| make_parent(path))?;
        let lock = File::create(&lock).context(lock.display())?;
        let partial = match lock.lock() {
            Ok(()) => blob.with_extension("incomplete"),
            // Not every file system has locks.
            Err(_) => blob.with_extension(format!("{}.incomplete", unique_name())),
        };
        if has_size(&blob, file.size) {
            advance(file.size);
        } else {
            complete(client, commit, file, &partial, advance)?;
            fs::rename(&partial, &blob).context(blob.display())?;
        }
        if !self.has(commit, file) {
            let target = format!("{}blobs/{}", "../".repeat(file.path.split('/').count() + 1), file.blob);
            let _ = fs::remove_file(&link);
            // Not every file system has links.
            symlink(target, &link).or_else(|_| fs::rename(&blob, &link)).context(link.display())?;
        }
        Ok(())
    }
}

/// Downloads what a partial file lacks, and checks the whole against its hash.
fn complete(
    client: &Client,
    commit: &str,
    file: &Listed,
    partial: &Path,
    advance: &dyn Fn(u64),
) -> Result<()> {
    let mut out =
        File::options().read(true).append(true).create(true).open(partial).context(partial.display())?;
    let (mut digest, mut have) = (Digest::new(&SHA256), 0);
    let mut buffer = vec![0; 1 << 20];
    // Without a hash, nothing vouches for what an earlier run left.
    if !file.is_sha256 || out.metadata()?.len() > file.size {
        out.set_len(0).context(partial.display())?;
    }
    while let read @ 1.. = out.read(&mut buffer).context(partial.display())? {
        digest.update(&buffer[..read]);
        have += read as u64;
    }
    advance(have);
    client.read(&client.link(commit, &file.path), file.size, have..file.size, u64::MAX, |bytes| {
        digest.update(bytes);
        advance(bytes.len() as u64);
        out.write_all(bytes).map_err(|error| cannot_write(partial, error))
    })?;
    let found: String = digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    if file.is_sha256 && found != file.blob {
        fs::remove_file(partial).context(partial.display())?;
        bail!("the download is corrupt: its SHA-256 is {found}, not {}", file.blob; "run the same command again");
    }
    out.sync_all().map_err(|error| cannot_write(partial, error))
}

fn has_size(path: &Path, size: u64) -> bool {
    path.metadata().is_ok_and(|found| found.is_file() && found.len() == size)
}

fn make_parent(path: &Path) -> Result<()> {
    fs::create_dir_all(path.with_file_name("")).map_err(|error| cannot_write(path, error))
}

fn cannot_write(path: &Path, error: io::Error) -> Error {
    let error = Error::from(error).context(format!("cannot write {}", path.display()));
    error.hint("set HF_HOME to a folder with room, or keep the weights off the disk with --stream")
}
