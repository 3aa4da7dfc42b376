//! Lets an output share blocks with its source, on the file systems that can. Both then stay independent:
//! a later write to either gets blocks of its own.

use std::ops::Range;
use std::path::Path;

use rustix::fs::{StatFs, copy_file_range, statfs};

use super::output::{FileSystem, OutputFile};
use super::pieces::Pieces;
use crate::error::Result;
use crate::tensor::{BLOCK, ByteSource};

/// Whole blocks of an output file that a source has too, from `offset` on.
struct Blocks<'a> {
    bytes: Range<u64>,
    source: &'a dyn ByteSource,
    offset: u64,
}

fn blocks_of<'a>(pieces: &'a Pieces, piece: usize) -> impl Iterator<Item = Blocks<'a>> {
    pieces.extents(piece).flat_map(|(target, extent)| {
        let within = (extent.start - target.offset) as usize..(extent.end - target.offset) as usize;
        target.tensor.long_runs(within).into_iter().filter_map(|run| {
            let (start, end) = (target.offset + run.bytes.start as u64, target.offset + run.bytes.end as u64);
            let bytes = start.next_multiple_of(BLOCK)..end / BLOCK * BLOCK;
            let (source, offset) = (run.source, run.offset + bytes.start - start);
            (offset.is_multiple_of(BLOCK) && !bytes.is_empty()).then_some(Blocks { bytes, source, offset })
        })
    })
}

/// Shares what it can of a piece that has one file, and returns those bytes of the file in order.
pub(super) fn clone_blocks(pieces: &Pieces, piece: usize, file: &OutputFile) -> Result<Vec<Range<u64>>> {
    let mut shared = Vec::new();
    for Blocks { bytes, source, mut offset } in blocks_of(pieces, piece) {
        let Some(source) = source.local_file()? else { continue };
        file.check_before_writing(bytes.end)?;
        let (mut at, length) = (bytes.start, (bytes.end - bytes.start) as usize);
        // What is not shared is written as usual, which reports any lasting fault, such as a full disk.
        if copy_file_range(&*source, Some(&mut offset), file.handle(), Some(&mut at), length) == Ok(length) {
            shared.push(bytes);
        }
    }
    Ok(shared)
}

/// The file system of a folder that need not exist yet, if that can share blocks.
pub(super) fn sharing_file_system(folder: &Path) -> Option<StatFs> {
    let here = folder.ancestors().find_map(|folder| statfs(folder).ok())?;
    FileSystem::of(&here).shares_blocks().then_some(here)
}

/// How many bytes of these pieces should take no room in `folder`.
pub(super) fn cloned_bytes(pieces: &Pieces, some: impl Iterator<Item = usize>, folder: &Path) -> u64 {
    let Some(here) = sharing_file_system(folder) else { return 0 };
    // Not by the device number: each subvolume of Btrfs has its own, and they share blocks all the same.
    let is_here = |path: &Path| {
        statfs(path).is_ok_and(|there| (there.f_type, there.f_blocks) == (here.f_type, here.f_blocks))
    };
    let all = some.flat_map(|piece| blocks_of(pieces, piece));
    all.filter(|blocks| blocks.source.path().is_some_and(is_here))
        .map(|blocks| blocks.bytes.end - blocks.bytes.start)
        .sum()
}
