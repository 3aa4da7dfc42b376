//! Reads a model of any size in tiles, and keeps one result for each tensor.

use std::ops::Range;

use rayon::prelude::*;

use crate::context::Progress;
use crate::engine::{Tiling, visit_ranges};
use crate::error::{Error, Result};
use crate::tensor::{Tensor, sources};

/// The results of the tiles of about this many bytes are held at a time.
const BATCH_BYTES: u64 = 16 << 30;

/// Calls `look` on every tile, in parallel, and `join` on each tiling's results in order.
pub fn reduce<Tile: Send, Whole>(
    tilings: &[Tiling],
    progress: &Progress,
    look: impl Fn(usize, Range<usize>) -> Result<Tile> + Sync,
    join: impl Fn(usize, Vec<Tile>) -> Whole,
) -> Result<Vec<Whole>> {
    let size = |tiling: &Tiling| (tiling.elements * tiling.width) as u64;
    let (total, mut read, mut wholes) = (tilings.iter().map(size).sum(), 0, Vec::new());
    while wholes.len() < tilings.len() {
        let (first, before, mut end) = (wholes.len(), read, wholes.len());
        while end < tilings.len() && read - before < BATCH_BYTES {
            read += size(&tilings[end]);
            end += 1;
        }
        let progress = |done, _| progress(before + done, total);
        let tiles = visit_ranges(&tilings[first..end], &progress, |index, range| look(first + index, range))?;
        wholes.extend((first..).zip(tiles).map(|(index, tiles)| join(index, tiles)));
    }
    Ok(wholes)
}

/// Lets reads go on past a bad CRC, so that the damage can be located. [`failed_checks`] then reports it.
pub fn defer_checks<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) {
    sources(tensors).iter().for_each(|source| source.defer_checks());
}

/// Every failure of the checks on what was read, where [`crate::tensor::settle`] gives the first.
pub fn failed_checks<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<Error> {
    sources(tensors).par_iter().filter_map(|source| source.settle().err()).collect()
}
