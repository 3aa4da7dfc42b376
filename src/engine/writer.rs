//! Writes a run's pieces in parallel, while one more thread syncs and journals them.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::Plan;
use super::journal::{Finished, Journal};
use super::mapped::WINDOW;
use super::output::{FileSystem, OutputFile};
use super::pieces::Pieces;
use super::sink::PAGE;
use super::tiles::Tiles;
use super::workers::{Buffers, Workers};
use crate::error::{Error, Result};
use crate::tensor::ByteSource;

/// Finished pieces are synced and journaled once they hold this many bytes.
const BATCH: u64 = 128 << 20;
/// Workers wait when this much is not in the journal, so a kill loses little more.
const MOST_UNSAVED: u64 = 896 << 20;
/// With the sources, this stays well within 256 open files.
const MOST_LANES: usize = 32;
/// With so many workers, those that share a file write some of it through a map. Two take turns well enough.
const CROWD: usize = 3;

pub(super) struct Writer<'a> {
    pub plan: &'a Plan,
    pub pieces: &'a Pieces<'a>,
    pub sources: &'a [&'a Arc<dyn ByteSource>],
    pub out: PathBuf,
    pub journal: &'a Journal,
    pub workers: Workers,
    pub sync: bool,
    /// Whether to take the CRC of every target, and not only of those whose format has one.
    pub all_crcs: bool,
    /// The pages that hold another part's bytes too, by file and number.
    pub shared_pages: BTreeSet<(usize, u64)>,
    /// Hears the size of each finished piece.
    pub advance: &'a (dyn Fn(u64) + Sync),
}

/// A file and the pieces that start in it.
struct Lane {
    waiting: VecDeque<usize>,
    bytes: u64,
    busy: usize,
    /// How many of the busy workers use `write`.
    writers: usize,
}

/// A piece that a worker has in hand.
struct Turn {
    lane: usize,
    piece: usize,
    is_mapped: bool,
}

#[derive(Default)]
struct State {
    /// Those with pieces waiting, in the order of the plan.
    lanes: BTreeMap<usize, Lane>,
    /// How many pieces have yet to write to each file. It is closed after the last.
    users: HashMap<usize, usize>,
    open: HashMap<usize, Arc<OutputFile>>,
    unsaved: Vec<Finished>,
    /// The bytes of `unsaved`, and of the batch that is being saved.
    unsaved_bytes: u64,
    ended: bool,
    save_failure: Option<Error>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    /// For each file, from the first to the last byte that this run writes.
    reach: HashMap<usize, Range<u64>>,
    /// Whether a map can be faster than turns at `write`.
    can_map: bool,
    changed: Condvar,
    input_failed: AtomicBool,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(&self, condition: impl FnMut(&mut State) -> bool) -> MutexGuard<'_, State> {
        self.changed.wait_while(self.lock(), condition).unwrap_or_else(PoisonError::into_inner)
    }
}

/// Lets the saving thread go however the workers end.
struct EndOnDrop<'a>(&'a Shared);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.lock().ended = true;
        self.0.changed.notify_all();
    }
}

impl Writer<'_> {
    pub fn write(&self, todo: &[usize]) -> Result<()> {
        let shared = self.schedule(todo);
        let written = std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, || self.keep_saving(&shared))?;
            let _end = EndOnDrop(&shared);
            self.workers.run(|buffers| self.write_next(&shared, buffers))
        });
        let State { unsaved, save_failure, open, .. } = std::mem::take(&mut *shared.lock());
        drop(open);
        // Bad input will fail again, so the last of its work is not worth a sync. And a sync that
        // failed cannot be tried again: the system reports it once.
        let saved = match save_failure {
            Some(error) => Err(error),
            None if shared.input_failed.load(Relaxed) || unsaved.is_empty() => Ok(()),
            None => self.save(unsaved),
        };
        written.and(saved)
    }

    fn schedule(&self, todo: &[usize]) -> Shared {
        let (mut state, mut reach) = (State::default(), HashMap::new());
        let file_of = |piece: usize| self.pieces.tasks[self.pieces.all[piece].task].targets[0].file;
        for same in todo.chunk_by(|a, b| file_of(*a) == file_of(*b)) {
            let bytes = same.iter().map(|&piece| self.pieces.size(piece)).sum();
            state.lanes.insert(
                same[0],
                Lane { waiting: same.iter().copied().collect(), bytes, busy: 0, writers: 0 },
            );
        }
        for (target, extent) in todo.iter().flat_map(|&piece| self.pieces.extents(piece)) {
            *state.users.entry(target.file).or_default() += 1;
            let known = reach.entry(target.file).or_insert(extent.clone());
            *known = known.start.min(extent.start)..known.end.max(extent.end);
        }
        // Only a local disk will do: a tile that is made in place holds other bytes until it is done.
        let is_ext4 = File::open(&self.out).is_ok_and(|out| FileSystem::holding(&out) == FileSystem::Ext4);
        // The windows that a worker has in hand count as its memory.
        let can_map = is_ext4 && self.workers.count >= CROWD && self.workers.largest_tile > WINDOW;
        Shared { state: Mutex::new(state), reach, can_map, ..Shared::default() }
    }

    /// A file takes one write at a time, so workers spread over as many files as there are workers.
    ///
    /// Where that leaves several in one file, one of them goes on with `write`, which costs least. The others use
    /// the map. They start from the file's end, since `write` leaves pages that are too small for the map.
    fn take(&self, state: &mut State, can_map: bool) -> Option<Turn> {
        let lanes = state.lanes.iter_mut().take(self.workers.count.min(MOST_LANES));
        let (&key, lane) = lanes.min_by_key(|(_, lane)| (lane.busy, Reverse(lane.bytes)))?;
        let is_mapped = can_map && lane.writers > 0;
        let piece = if is_mapped { lane.waiting.pop_back() } else { lane.waiting.pop_front() }?;
        lane.bytes -= self.pieces.size(piece);
        lane.busy += 1;
        lane.writers += usize::from(!is_mapped);
        if lane.waiting.is_empty() {
            state.lanes.remove(&key);
        }
        Some(Turn { lane: key, piece, is_mapped })
    }

    fn write_next(&self, shared: &Shared, buffers: &mut Buffers) -> Result<bool> {
        let mut state =
            shared.wait_while(|state| state.unsaved_bytes > MOST_UNSAVED && state.save_failure.is_none());
        if let Some(error) = &state.save_failure {
            return Err(error.clone());
        }
        // Where the disk lags, nothing is gained, and a page that is synced half full would be written twice.
        let disk_lags = self.sync && state.unsaved_bytes >= 2 * BATCH;
        let turn = self.take(&mut state, shared.can_map && !disk_lags);
        let Some(Turn { lane, piece, is_mapped }) = turn else { return Ok(false) };
        let mut files = Vec::new();
        for (target, _) in self.pieces.extents(piece) {
            if let Entry::Vacant(closed) = state.open.entry(target.file) {
                closed.insert(Arc::new(OutputFile::open(&self.out, &self.plan.files[target.file])?));
            }
            files.push(state.open[&target.file].clone());
        }
        drop(state);

        for ((target, extent), file) in self.pieces.extents(piece).zip(&files) {
            file.reserve(extent, &shared.reach[&target.file]);
        }
        let tiles = Tiles {
            pieces: self.pieces,
            largest: self.workers.largest_tile,
            all_crcs: self.all_crcs,
            shared_pages: &self.shared_pages,
            input_failed: &shared.input_failed,
        };
        let finished = tiles.write(piece, &files, is_mapped, buffers)?;

        let mut state = shared.lock();
        if let Some(lane) = state.lanes.get_mut(&lane) {
            lane.busy -= 1;
            lane.writers -= usize::from(!is_mapped);
        }
        for (target, _) in self.pieces.extents(piece) {
            if *state.users.entry(target.file).and_modify(|users| *users -= 1).or_default() == 0 {
                state.open.remove(&target.file);
            }
        }
        state.unsaved.push(finished);
        state.unsaved_bytes += self.pieces.size(piece);
        if state.unsaved_bytes >= BATCH {
            shared.changed.notify_all();
        }
        drop(state);
        (self.advance)(self.pieces.size(piece));
        Ok(true)
    }

    fn keep_saving(&self, shared: &Shared) {
        loop {
            let mut state = shared.wait_while(|state| state.unsaved_bytes < BATCH && !state.ended);
            if state.ended {
                return;
            }
            let (batch, bytes) = (std::mem::take(&mut state.unsaved), state.unsaved_bytes);
            drop(state);
            let saved = self.save(batch);
            let mut state = shared.lock();
            state.unsaved_bytes -= bytes;
            state.save_failure = saved.err();
            shared.changed.notify_all();
            if state.save_failure.is_some() {
                return;
            }
        }
    }

    fn save(&self, batch: Vec<Finished>) -> Result<()> {
        let extents = batch.iter().filter(|_| self.sync).flat_map(|done| self.pieces.extents(done.piece));
        for file in extents.map(|(target, _)| target.file).collect::<BTreeSet<_>>() {
            OutputFile::open(&self.out, &self.plan.files[file])?.sync()?;
        }
        let unchecked = (0..self.sources.len()).filter(|&index| self.sources[index].is_partly_checked());
        self.journal.append(batch, unchecked.collect())
    }
}

/// The pages in which the bytes of these pieces may meet those of other pieces.
pub(super) fn shared_pages(pieces: &Pieces, share: Range<usize>) -> BTreeSet<(usize, u64)> {
    let edges = |piece| {
        let extents = pieces.extents(piece).filter(|(_, extent)| !extent.is_empty());
        extents.flat_map(|(target, extent)| [extent.start, extent.end - 1].map(|at| (target.file, at / PAGE)))
    };
    let ours: BTreeSet<_> = share.clone().flat_map(edges).collect();
    let others = (0..share.start).chain(share.end..pieces.all.len());
    others.flat_map(edges).filter(|page| ours.contains(page)).collect()
}
