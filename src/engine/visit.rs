//! Reads tensors in parallel, for the jobs that write nothing.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use super::Progress;
use super::workers::{Buffers, Workers};
use crate::error::{Result, ensure};
use crate::tensor::{Tensor, settle};

/// The same elements of each tensor of a group.
pub struct Block<'a> {
    pub group: usize,
    /// The number of the first element, in row-major order.
    pub first: usize,
    pub data: &'a [&'a [u8]],
}

/// Shows `look` every `step` elements of each group, whose tensors are read side by side, and
/// returns its results in order. The blocks depend on nothing but `step`.
pub fn visit<R: Send>(
    groups: &[Vec<Tensor>],
    step: usize,
    progress: &Progress,
    look: impl Fn(Block) -> Result<R> + Sync,
) -> Result<Vec<Vec<R>>> {
    for group in groups {
        let alike = group.iter().all(|tensor| tensor.elements() == group[0].elements());
        ensure!(alike, "cannot read {group:?} side by side");
    }
    let extents: Vec<Extent> = groups.iter().map(|group| Extent::of(group, step)).collect();
    let by_tile = visit_with(&extents, progress, |buffers: &mut Buffers, group, range| {
        let len = range.len();
        let sizes: Vec<usize> = groups[group].iter().map(|tensor| len * tensor.dtype().size()).collect();
        let mut tiles = buffers.take(&sizes);
        for (tensor, tile) in groups[group].iter().zip(&mut tiles) {
            tensor.fill_flat(range.start, tile)?;
        }
        let block = |at: usize| {
            let end = len.min(at + step);
            let data: Vec<&[u8]> =
                tiles.iter().map(|tile| &tile[tile.len() / len * at..tile.len() / len * end]).collect();
            look(Block { group, first: range.start + at, data: &data })
        };
        (0..len).step_by(step).map(block).collect::<Result<Vec<R>>>()
    })?;
    settle(groups.iter().flatten())?;
    Ok(by_tile.into_iter().map(|tiles| tiles.into_iter().flatten().collect()).collect())
}

/// Something to read in tiles, counted in elements.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub elements: usize,
    /// The tile that reads best. The memory budget may make it smaller.
    pub tile: usize,
    /// Tiles start at multiples of this.
    pub unit: usize,
    /// The bytes that one element stands for.
    pub width: usize,
}

impl Extent {
    /// For reading tensors of as many elements side by side.
    pub fn of(tensors: &[Tensor], unit: usize) -> Self {
        Self {
            elements: tensors.first().map_or(0, Tensor::elements),
            tile: tensors.iter().map(|tensor| tensor.tile_bytes() / tensor.dtype().size()).max().unwrap_or(0),
            unit,
            width: tensors.iter().map(|tensor| tensor.dtype().size()).sum(),
        }
    }
}

/// Calls `look` with the number and a tile of each extent, and returns its results in order.
/// The caller reads, and then must [`settle`].
pub fn visit_ranges<R: Send>(
    extents: &[Extent],
    progress: &Progress,
    look: impl Fn(usize, Range<usize>) -> Result<R> + Sync,
) -> Result<Vec<Vec<R>>> {
    visit_with(extents, progress, |(): &mut (), index, range| look(index, range))
}

fn visit_with<S: Default, R: Send>(
    extents: &[Extent],
    progress: &Progress,
    look: impl Fn(&mut S, usize, Range<usize>) -> Result<R> + Sync,
) -> Result<Vec<Vec<R>>> {
    let workers = Workers::within_limits();
    let tiles = Mutex::new(extents.iter().enumerate().flat_map(
        |(index, &Extent { elements, tile, unit, width })| {
            let tile = (tile.min(workers.largest_tile / width.max(1)) / unit.max(1)).max(1) * unit.max(1);
            (0..elements).step_by(tile).map(move |first| (index, first..elements.min(first + tile)))
        },
    ));
    let results: Vec<Mutex<Vec<(usize, R)>>> = extents.iter().map(|_| Mutex::default()).collect();
    let (done, total) =
        (AtomicU64::new(0), extents.iter().map(|extent| (extent.elements * extent.width) as u64).sum());
    workers.run(|state: &mut S| {
        let Some((index, range)) = tiles.lock().unwrap_or_else(PoisonError::into_inner).next() else {
            return Ok(false);
        };
        let (first, read) = (range.start, (range.len() * extents[index].width) as u64);
        let result = look(state, index, range)?;
        results[index].lock().unwrap_or_else(PoisonError::into_inner).push((first, result));
        progress(done.fetch_add(read, Relaxed) + read, total);
        Ok(true)
    })?;

    let in_order = |results: Mutex<Vec<(usize, R)>>| {
        let mut results = results.into_inner().unwrap_or_else(PoisonError::into_inner);
        results.sort_unstable_by_key(|(first, _)| *first);
        results.into_iter().map(|(_, result)| result).collect()
    };
    Ok(results.into_iter().map(in_order).collect())
}
