//! The files of an output while they are written.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::journal::History;
use super::pieces::Pieces;
use super::work::sync_folder;
use super::{Plan, Span};
use crate::error::{Context, Error, Result};
use crate::tensor::crc_join;

#[cfg(target_os = "linux")]
const EXT4: rustix::fs::FsWord = 0xef53;

/// An output file, open for writing.
pub(super) struct OutputFile {
    file: File,
    path: PathBuf,
}

impl OutputFile {
    /// Never for reading too: an NFS client would then write back whole pages.
    pub fn open(path: PathBuf) -> Result<Self> {
        Ok(Self { file: File::options().write(true).open(&path).context(path.display())?, path })
    }

    /// Allocates blocks for a range in one go, where that makes writing it cheaper.
    pub fn reserve(&self, range: Range<u64>) {
        #[cfg(target_os = "linux")]
        if rustix::fs::fstatfs(&self.file).is_ok_and(|system| system.f_type == EXT4) {
            // The write reports a full disk.
            let _ = rustix::fs::fallocate(
                &self.file,
                rustix::fs::FallocateFlags::empty(),
                range.start,
                range.end - range.start,
            );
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
        if full {
            error.hint("the disk is full: free some space and run the same command again")
        } else {
            error
        }
    }
}

/// Writes what no piece does: the plan's own bytes, the CRCs within them, and the seams.
pub(super) fn complete(
    plan: &Plan,
    pieces: &Pieces,
    history: &History,
    out: &Path,
    sync: bool,
) -> Result<()> {
    let mut crcs = vec![Vec::new(); plan.files.len()];
    let mut seams = vec![Vec::new(); plan.files.len()];
    let mut numbers = 0..;
    for of_task in pieces.all.chunk_by(|a, b| a.task == b.task) {
        let targets = &pieces.tasks[of_task[0].task].targets;
        let mut sums = vec![0; targets.len()];
        for piece in numbers.by_ref().take(of_task.len()) {
            let done = history.finished.get(&piece).ok_or_else(|| {
                Error::new("some of the finished parts' work was lost").hint("run every part again")
            })?;
            for ((sum, crc), (target, extent)) in sums.iter_mut().zip(&done.crcs).zip(pieces.extents(piece)) {
                if !target.crc_at.is_empty() {
                    *sum = crc_join(*sum, *crc, extent.end - extent.start);
                }
            }
            done.seams.iter().for_each(|seam| seams[seam.file].push(seam));
        }
        for (target, sum) in targets.iter().zip(sums) {
            crcs[target.file].extend(target.crc_at.iter().map(|&at| (at, sum)));
        }
    }

    plan.files.par_iter().zip(crcs).zip(seams).try_for_each(|((planned, mut crcs), seams)| {
        let file = OutputFile::open(out.join(&planned.path))?;
        for span in &planned.spans {
            if let (Span::Tensor { crc_at, .. }, 0) = (span, span.size()) {
                crcs.extend(crc_at.iter().map(|&at| (at, 0)));
            }
        }
        crcs.sort_unstable();
        let mut crcs = crcs.into_iter().peekable();
        for (offset, span) in planned.placed() {
            let Span::Bytes(bytes) = span else { continue };
            let mut bytes = bytes.clone();
            while let Some((at, crc)) = crcs.next_if(|(at, _)| *at < offset + span.size()) {
                let field = at.checked_sub(offset).and_then(|at| bytes.get_mut(at as usize..at as usize + 4));
                field
                    .context("the plan puts a CRC outside its own bytes")?
                    .copy_from_slice(&crc.to_le_bytes());
            }
            file.write_at(offset, &bytes)?;
        }
        seams.iter().try_for_each(|seam| file.write_at(seam.offset, &seam.bytes))?;
        if sync { file.sync() } else { Ok(()) }
    })?;

    let folders = plan.files.iter().flat_map(|file| Path::new(&file.path).ancestors().skip(1));
    for folder in folders.filter(|_| sync).collect::<BTreeSet<_>>() {
        sync_folder(&out.join(folder)).context(out.display())?;
    }
    Ok(())
}
