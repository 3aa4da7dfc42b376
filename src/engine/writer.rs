//! Writes a run's pieces in parallel, while one more thread syncs and journals them.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::Plan;
use super::clone::clone_blocks;
use super::journal::{Finished, Journal};
use super::mapped::{OpenWindow, knob};
use super::output::{FileSystem, OutputFile};
use super::pieces::{Piece, Pieces, Placed};
use super::sink::{PAGE, Sink};
use super::workers::{Buffers, Workers};
use crate::context::check_cancelled;
use crate::error::{AddContext, Error, Result};
use crate::tensor::ByteSource;

/// Finished pieces are synced and journaled once they hold this many bytes.
const BATCH: u64 = 128 << 20;
/// Workers wait when this much is not in the journal, so a kill loses little more.
const MOST_UNSAVED: u64 = 896 << 20;
/// With the sources, this stays well within 256 open files.
const MOST_LANES: usize = 32;
/// With so many workers on a file, some of them write it through a map.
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
            state.lanes.insert(same[0], Lane { waiting: same.iter().copied().collect(), bytes, busy: 0 });
        }
        for (target, extent) in todo.iter().flat_map(|&piece| self.pieces.extents(piece)) {
            *state.users.entry(target.file).or_default() += 1;
            let known = reach.entry(target.file).or_insert(extent.clone());
            *known = known.start.min(extent.start)..known.end.max(extent.end);
        }
        Shared { state: Mutex::new(state), reach, ..Shared::default() }
    }

    /// A file takes one write at a time, so workers spread over as many files as there are workers.
    /// Returns a lane, its next piece, and how many workers it now has.
    fn take(&self, state: &mut State) -> Option<(usize, usize, usize)> {
        let lanes = state.lanes.iter_mut().take(self.workers.count.min(MOST_LANES));
        let (&key, lane) = lanes.min_by_key(|(_, lane)| (lane.busy, Reverse(lane.bytes)))?;
        let piece = lane.waiting.pop_front()?;
        lane.bytes -= self.pieces.size(piece);
        lane.busy += 1;
        let busy = lane.busy;
        if lane.waiting.is_empty() {
            state.lanes.remove(&key);
        }
        Some((key, piece, busy))
    }

    fn write_next(&self, shared: &Shared, buffers: &mut Buffers) -> Result<bool> {
        let mut state =
            shared.wait_while(|state| state.unsaved_bytes > MOST_UNSAVED && state.save_failure.is_none());
        if let Some(error) = &state.save_failure {
            return Err(error.clone());
        }
        let Some((lane, piece, busy)) = self.take(&mut state) else { return Ok(false) };
        // Where the disk lags, nothing is gained, and a page that is synced half full would be written twice.
        let is_crowded = busy >= knob("ZOO_CROWD", CROWD) && (!self.sync || state.unsaved_bytes < 2 * BATCH);
        let mut files = Vec::new();
        for (target, _) in self.pieces.extents(piece) {
            if let Entry::Vacant(closed) = state.open.entry(target.file) {
                closed.insert(Arc::new(OutputFile::open(self.out.join(&self.plan.files[target.file].path))?));
            }
            files.push(state.open[&target.file].clone());
        }
        drop(state);

        for ((target, extent), file) in self.pieces.extents(piece).zip(&files) {
            file.reserve(extent, &shared.reach[&target.file]);
        }
        let finished = self.write_piece(piece, &files, is_crowded, buffers, &shared.input_failed)?;

        let mut state = shared.lock();
        state.lanes.entry(lane).and_modify(|lane| lane.busy -= 1);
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

    fn write_piece(
        &self,
        piece: usize,
        files: &[Arc<OutputFile>],
        is_crowded: bool,
        buffers: &mut Buffers,
        input_failed: &AtomicBool,
    ) -> Result<Finished> {
        let Piece { task, units } = &self.pieces.all[piece];
        let task = &self.pieces.tasks[*task];
        let step = task.units_in(task.tile_bytes().min(self.workers.largest_tile));
        let mut crcs = vec![crc32fast::Hasher::new(); files.len()];
        let needs_crc = |target: &Placed| self.all_crcs || !target.crc_at.is_empty();
        let cloned = match files {
            [only] if only.system.shares_blocks() => clone_blocks(self.pieces, piece, only)?,
            _ => Vec::new(),
        };
        let sink = |(target, file): (&Placed, &Arc<OutputFile>)| {
            let window = (is_crowded && file.system == FileSystem::Ext4).then(OpenWindow::default);
            Sink::new(target.file, file.clone(), &cloned, &self.shared_pages, window)
        };
        let mut sinks: Vec<Sink> = task.targets.iter().zip(files).map(sink).collect();
        for first in units.clone().step_by(step) {
            let tile = first..units.end.min(first + step);
            if !needs_crc(&task.targets[0]) && sinks[0].has(&task.extent(&task.targets[0], tile.clone())) {
                continue;
            }
            let mut made = buffers.take(&task.buffer_sizes(tile.clone()));
            let filled = task.fill(tile.clone(), &mut made).context(task.targets[0].name);
            check_cancelled()?;
            filled.inspect_err(|_| input_failed.store(true, Relaxed))?;
            for ((target, sink), crc) in task.targets.iter().zip(&mut sinks).zip(&mut crcs) {
                let bytes = &*made[target.buffer()];
                if needs_crc(target) {
                    crc.update(bytes);
                }
                sink.put(task.extent(target, tile.clone()).start, bytes)?;
            }
        }
        let crcs = crcs.into_iter().map(crc32fast::Hasher::finalize).collect();
        let seams = sinks.into_iter().flat_map(|sink| sink.seams).collect();
        Ok(Finished { piece, crcs, has_all_crcs: self.all_crcs, seams })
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
            OutputFile::open(self.out.join(&self.plan.files[file].path))?.sync()?;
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
