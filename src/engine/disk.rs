//! Small steps on a file system that may be shared, and may lack locks or syncs.

use std::fs::{self, DirEntry, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use crate::error::{AddContext, Result};

pub(super) fn inode(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|found| found.ino())
}

/// What a folder holds, sorted. That is nothing if there is no such folder; any other failure is an error.
pub(super) fn entries(folder: &Path) -> Result<Vec<DirEntry>> {
    match fs::read_dir(folder).and_then(|entries| entries.collect::<io::Result<Vec<_>>>()) {
        Ok(mut entries) => {
            entries.sort_by_cached_key(DirEntry::file_name);
            Ok(entries)
        }
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        Err(error) => Err(error).context(format!("cannot list {}", folder.display())),
    }
}

/// The names of a folder's [`entries`].
pub(super) fn names(folder: &Path) -> Result<Vec<String>> {
    Ok(entries(folder)?.iter().map(|entry| entry.file_name().to_string_lossy().into()).collect())
}

pub(super) fn open_lock(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).open(path)
}

/// False only if another process holds the lock, and so true on a file system without locks.
pub(super) fn try_lock(file: &File) -> bool {
    !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

/// A name that no other process, on any machine, comes up with.
pub fn unique_name() -> String {
    let seed =
        format!("{:?} {} {:?}", rustix::system::uname().nodename(), std::process::id(), SystemTime::now());
    format!("t{:.16}", blake3::hash(seed.as_bytes()).to_hex())
}

/// Writes a small file, which appears whole or not at all.
pub fn write_whole(path: &Path, content: &[u8]) -> Result<()> {
    let fresh = path.with_file_name(unique_name());
    let write = || {
        File::create_new(&fresh)?.write_all(content)?;
        fs::rename(&fresh, path)
    };
    let clear_up = |_: &io::Error| drop(fs::remove_file(&fresh));
    write().inspect_err(clear_up).context(path.display())
}

pub fn sync_folder(path: &Path) -> io::Result<()> {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(path).and_then(|folder| folder.sync_all()) {
        // Some file systems cannot sync a folder, and some folders cannot be read.
        Err(error) if matches!(error.kind(), InvalidInput | Unsupported | PermissionDenied) => Ok(()),
        result => result,
    }
}
