//! A file of the output while it is written.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use crate::error::{AddContext, Error, Result};

/// Blocks are allocated this many bytes at a time: each allocation stalls all the file's writers.
const WINDOW: u64 = 128 << 20;

/// An output file, open for writing. It has its full length already.
pub(super) struct OutputFile {
    file: File,
    path: PathBuf,
    /// The windows that have been reserved, by number.
    reserved: Mutex<BTreeSet<u64>>,
}

impl OutputFile {
    /// Never for reading too: an NFS client would then write back whole pages.
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = File::options().write(true).open(&path).context(path.display())?;
        Ok(Self { file, path, reserved: Mutex::default() })
    }

    /// Allocates the blocks in and around a range, where that makes writing it cheaper. None lies
    /// outside `ours`, since another part counts the room for its own.
    pub fn reserve(&self, range: Range<u64>, ours: &Range<u64>) {
        let mut reserved = self.reserved.lock().unwrap_or_else(PoisonError::into_inner);
        for window in range.start / WINDOW..range.end.div_ceil(WINDOW) {
            if reserved.insert(window) {
                let blocks = ours.start.max(window * WINDOW)..ours.end.min((window + 1) * WINDOW);
                // The write reports a full disk.
                let _ = allocate(&self.file, blocks);
            }
        }
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, offset).map_err(|error| self.failure(error))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|error| self.failure(error))
    }

    fn failure(&self, error: io::Error) -> Error {
        let full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        let error = Error::from(error).context(format!("cannot write {}", self.path.display()));
        let way_out = "the disk is full: free some space and run the same command again";
        if full { error.hint(way_out) } else { error }
    }
}

/// Only on ext4, which otherwise accounts for each block by itself as it is written.
#[cfg(target_os = "linux")]
fn allocate(file: &File, range: Range<u64>) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, FsWord, fallocate, fstatfs};

    const EXT4: FsWord = 0xef53;
    if !range.is_empty() && fstatfs(file)?.f_type == EXT4 {
        fallocate(file, FallocateFlags::empty(), range.start, range.end - range.start)?;
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn allocate(_: &File, _: Range<u64>) -> io::Result<()> {
    Ok(())
}
