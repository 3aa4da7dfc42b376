//! Reads a model of any size in tiles, and keeps one result for each tensor.

use std::ops::Range;

use crate::engine::{Extent, Progress, visit_ranges};
use crate::error::Result;

/// The results of the tiles of about this many bytes are held at a time.
const BATCH_BYTES: u64 = 16 << 30;

/// Calls `look` on every tile, in parallel, and `join` on each extent's results in order.
pub fn reduce<Tile: Send, Whole>(
    extents: &[Extent],
    progress: &Progress,
    look: impl Fn(usize, Range<usize>) -> Result<Tile> + Sync,
    join: impl Fn(usize, Vec<Tile>) -> Whole,
) -> Result<Vec<Whole>> {
    let size = |extent: &Extent| (extent.elements * extent.width) as u64;
    let (total, mut read, mut wholes) = (extents.iter().map(size).sum(), 0, Vec::new());
    while wholes.len() < extents.len() {
        let (first, before, mut end) = (wholes.len(), read, wholes.len());
        while end < extents.len() && read - before < BATCH_BYTES {
            read += size(&extents[end]);
            end += 1;
        }
        let progress = |done, _| progress(before + done, total);
        let tiles = visit_ranges(&extents[first..end], &progress, |index, range| look(first + index, range))?;
        wholes.extend((first..).zip(tiles).map(|(index, tiles)| join(index, tiles)));
    }
    Ok(wholes)
}
