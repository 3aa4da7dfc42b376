//! Checks that the shared file system kept what several parts wrote into the same files.
//!
//! A mounted object store does not: each machine uploads its own copy of a file, and the last one
//! wins. Such stores are mounted through FUSE, so there every piece is read. Elsewhere a sample is.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rayon::prelude::*;

use super::Plan;
use super::journal::History;
use super::pieces::Pieces;
use crate::context::check_cancelled;
use crate::error::{AddContext, Result};

/// About how much is read where writers are expected to merge.
const SAMPLE: u64 = 1 << 30;
const BUFFER: u64 = 1 << 20;

/// A file in `out` that lacks bytes which a part wrote to it, if there is one.
pub(super) fn find_loss<'a>(
    plan: &'a Plan,
    pieces: &Pieces,
    history: &History,
    out: &Path,
) -> Result<Option<&'a str>> {
    let step = if is_fuse(out) { 1 } else { plan.size().div_ceil(SAMPLE).max(1) as usize };
    let numbers = (0..pieces.all.len()).step_by(step);
    let chosen: Vec<_> =
        numbers.filter_map(|piece| history.finished.get(&piece)).filter(|done| done.has_all_crcs).collect();
    let losses = chosen.par_iter().map(|done| {
        check_cancelled()?;
        for ((target, extent), &written) in pieces.extents(done.piece).zip(&done.crcs) {
            let name = plan.files[target.file].path.as_str();
            let path = out.join(name);
            if crc_of(&path, extent).context(path.display())? != written {
                return Ok(Some(name));
            }
        }
        Ok(None)
    });
    losses.find_map_first(Result::transpose).transpose()
}

fn crc_of(path: &Path, extent: std::ops::Range<u64>) -> std::io::Result<u32> {
    let file = File::open(path)?;
    let mut crc = crc32fast::Hasher::new();
    let mut buffer = vec![0; BUFFER.min(extent.end - extent.start) as usize];
    for start in extent.clone().step_by(BUFFER as usize) {
        let bytes = &mut buffer[..BUFFER.min(extent.end - start) as usize];
        file.read_exact_at(bytes, start)?;
        crc.update(bytes);
    }
    Ok(crc.finalize())
}

/// True also where that cannot be told.
#[cfg(target_os = "linux")]
fn is_fuse(path: &Path) -> bool {
    const FUSE: rustix::fs::FsWord = 0x6573_5546;
    rustix::fs::statfs(path).ok().is_none_or(|found| found.f_type == FUSE)
}

#[cfg(not(target_os = "linux"))]
fn is_fuse(_: &Path) -> bool {
    true
}
