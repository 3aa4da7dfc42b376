//! A file of the output while it is written.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rustix::fs::{FallocateFlags, StatFs, fallocate, fstatfs};

use super::PlannedFile;
use super::mapped::FileMaps;
use crate::error::{AddContext, Error, Result};

/// Blocks are allocated this many bytes at a time: each allocation stalls all the file's writers.
const STRETCH: u64 = 128 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FileSystem {
    Ext4,
    Xfs,
    Btrfs,
    Other,
}

impl FileSystem {
    pub fn of(status: &StatFs) -> Self {
        match status.f_type as u32 {
            0xef53 => Self::Ext4,
            0x5846_5342 => Self::Xfs,
            0x9123_683e => Self::Btrfs,
            _ => Self::Other,
        }
    }

    pub fn holding(file: &File) -> Self {
        fstatfs(file).map_or(Self::Other, |status| Self::of(&status))
    }

    pub fn shares_blocks(self) -> bool {
        matches!(self, Self::Xfs | Self::Btrfs)
    }
}

/// An output file, open for writing. It has its full length already.
pub(super) struct OutputFile {
    file: File,
    path: PathBuf,
    size: u64,
    pub system: FileSystem,
    /// The stretches that have been reserved, by number.
    reserved: Mutex<BTreeSet<u64>>,
    pub maps: FileMaps,
}

impl OutputFile {
    /// Never for reading too: an NFS client would then write back whole pages.
    pub fn open(out: &Path, planned: &PlannedFile) -> Result<Self> {
        let (path, size) = (out.join(&planned.path), planned.size());
        let file = File::options().write(true).open(&path).context(path.display())?;
        let system = FileSystem::holding(&file);
        Ok(Self { file, maps: FileMaps::new(path.clone()), path, size, system, reserved: Mutex::default() })
    }

    pub fn handle(&self) -> &File {
        &self.file
    }

    /// Allocates the blocks in and around a range, where that makes writing it cheaper. None lies
    /// outside `ours`, since another part counts the room for its own.
    pub fn reserve(&self, range: Range<u64>, ours: &Range<u64>) {
        // Only ext4 otherwise accounts for each block by itself as it is written.
        if self.system != FileSystem::Ext4 {
            return;
        }
        let mut reserved = self.reserved.lock().unwrap_or_else(PoisonError::into_inner);
        for stretch in range.start / STRETCH..range.end.div_ceil(STRETCH) {
            let (start, end) = (ours.start.max(stretch * STRETCH), ours.end.min((stretch + 1) * STRETCH));
            if reserved.insert(stretch) && start < end {
                // The write reports a full disk.
                let _ = fallocate(&self.file, FallocateFlags::KEEP_SIZE, start, end - start);
            }
        }
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.check_before_writing(offset + bytes.len() as u64)?;
        self.file.write_all_at(bytes, offset).map_err(|error| self.failure(error))
    }

    /// A write that ends where the file does would give a truncated file its length back, and hide the loss.
    pub fn check_before_writing(&self, end: u64) -> Result<()> {
        if end == self.size { self.check_length() } else { Ok(()) }
    }

    pub fn check_length(&self) -> Result<()> {
        let found = self.file.metadata().map_err(|error| self.failure(error))?.len();
        if found == self.size { Ok(()) } else { Err(self.lost_bytes()) }
    }

    pub fn lost_bytes(&self) -> Error {
        self.failure(io::Error::other("it was truncated, or its disk has failed"))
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
