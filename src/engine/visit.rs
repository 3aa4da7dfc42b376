//! Reads tensors in parallel, for the jobs that write nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use super::workers::Workers;
use crate::context::Progress;
use crate::error::Result;
use crate::tensor::Tensor;

/// A worker takes neighbouring tiles up to this many bytes. The system reads ahead of each such stream, and a
/// fast disk needs many of them at once.
const STREAM: u64 = 32 << 20;

/// The number of a tiling, and some of its elements.
type Tile = (usize, Range<usize>);

/// How something is cut into tiles for reading, counted in elements.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub elements: usize,
    /// The tile that reads best. The memory budget may make it smaller.
    pub tile: usize,
    /// Tiles start at multiples of this.
    pub unit: usize,
    /// The bytes that one element stands for.
    pub width: usize,
}

impl Tiling {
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

/// Calls `look` with the number and a tile of each tiling, and returns its results in order.
/// The caller reads, and then must [`crate::tensor::settle`].
pub fn visit_ranges<R: Send>(
    tilings: &[Tiling],
    progress: &Progress,
    look: impl Fn(usize, Range<usize>) -> Result<R> + Sync,
) -> Result<Vec<Vec<R>>> {
    let workers = Workers::within_limits();
    let tiles = Mutex::new(
        tilings
            .iter()
            .enumerate()
            .flat_map(|(index, &Tiling { elements, tile, unit, width })| {
                let tile = (tile.min(workers.largest_tile / width.max(1)) / unit.max(1)).max(1) * unit.max(1);
                (0..elements).step_by(tile).map(move |first| (index, first..elements.min(first + tile)))
            })
            .peekable(),
    );
    let (results, done) = (Mutex::new(BTreeMap::new()), AtomicU64::new(0));
    let total: u64 = tilings.iter().map(|tiling| (tiling.elements * tiling.width) as u64).sum();
    let bytes_of = |(index, range): &Tile| (range.len() * tilings[*index].width) as u64;
    let stream = super::mapped::knob("ZOO_STREAM", STREAM as usize) as u64;
    workers.run(|own: &mut VecDeque<Tile>| {
        if own.is_empty() {
            // Streams get shorter towards the end, so that all workers finish together.
            let share = (total - done.load(Relaxed)) / (4 * workers.count as u64);
            let (mut tiles, mut taken) = (tiles.lock().unwrap_or_else(PoisonError::into_inner), 0);
            while let Some(tile) =
                tiles.next_if(|tile| own.is_empty() || taken + bytes_of(tile) <= share.min(stream))
            {
                taken += bytes_of(&tile);
                own.push_back(tile);
            }
        }
        let Some(tile) = own.pop_front() else { return Ok(false) };
        let (read, first, (index, range)) = (bytes_of(&tile), tile.1.start, tile);
        let result = look(index, range)?;
        results.lock().unwrap_or_else(PoisonError::into_inner).insert((index, first), result);
        progress(done.fetch_add(read, Relaxed) + read, total);
        Ok(true)
    })?;

    let mut in_order: Vec<Vec<R>> = tilings.iter().map(|_| Vec::new()).collect();
    for ((index, _), result) in results.into_inner().unwrap_or_else(PoisonError::into_inner) {
        in_order[index].push(result);
    }
    Ok(in_order)
}

/// Calls `look` with the number of each item, for work that must go through an item from its start to its
/// end. The largest `sizes`, in bytes, are begun first, so that no thread is left with one at the end.
pub fn visit_each<R: Send>(
    sizes: &[usize],
    progress: &Progress,
    look: impl Fn(usize) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    order.sort_by_key(|&index| Reverse(sizes[index]));
    let whole = |&index: &usize| Tiling { elements: 1, tile: 1, unit: 1, width: sizes[index] };
    let tilings: Vec<Tiling> = order.iter().map(whole).collect();
    let results = visit_ranges(&tilings, progress, |turn, _| look(order[turn]))?;
    let by_item: BTreeMap<usize, R> = order.into_iter().zip(results.into_iter().flatten()).collect();
    Ok(by_item.into_values().collect())
}
