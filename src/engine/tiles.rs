//! Makes one piece, a tile at a time, and gets each tile into its files.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crc32fast::Hasher;

use super::clone::clone_blocks;
use super::journal::Finished;
use super::mapped::Cursor;
use super::output::OutputFile;
use super::pieces::{Piece, Pieces, Placed, Task};
use super::sink::Sink;
use super::workers::Buffers;
use crate::context::check_cancelled;
use crate::error::{AddContext, Result};

/// What is the same for all pieces of a run.
pub(super) struct Tiles<'a> {
    pub pieces: &'a Pieces<'a>,
    /// In bytes.
    pub largest: usize,
    pub all_crcs: bool,
    pub shared_pages: &'a BTreeSet<(usize, u64)>,
    /// Set if a tile could not be made.
    pub input_failed: &'a AtomicBool,
}

/// One target of a piece, while it is written.
struct Stream<'a> {
    target: &'a Placed<'a>,
    file: &'a OutputFile,
    sink: Sink<'a>,
    /// Present if the tiles may be made in the file's own pages.
    cursor: Option<Cursor<'a>>,
    /// Present if it is needed.
    crc: Option<Hasher>,
}

/// What is left to do for one target when its tile is made.
struct AfterFill<'s, 'a> {
    buffer: usize,
    offset: u64,
    crc: Option<&'s mut Hasher>,
    /// Absent if the tile was made in place.
    sink: Option<&'s mut Sink<'a>>,
}

impl Tiles<'_> {
    /// `files` has one for each target. With `is_mapped`, tiles are made in their maps where they can be.
    pub fn write(
        &self,
        piece: usize,
        files: &[Arc<OutputFile>],
        is_mapped: bool,
        buffers: &mut Buffers,
    ) -> Result<Finished> {
        let Piece { task, units } = &self.pieces.all[piece];
        let task = &self.pieces.tasks[*task];
        let cloned = match files {
            [only] if only.system.shares_blocks() => clone_blocks(self.pieces, piece, only)?,
            _ => Vec::new(),
        };
        let mut streams: Vec<Stream> = Vec::new();
        for ((target, extent), file) in self.pieces.extents(piece).zip(files) {
            // A tensor that is stored twice is made in its first place, and written from there.
            let is_first = streams.iter().all(|earlier| earlier.target.buffer() != target.buffer());
            streams.push(Stream {
                target,
                file,
                sink: Sink::new(target.file, file, &cloned, self.shared_pages),
                cursor: (is_mapped && is_first).then(|| file.maps.cursor(extent)).flatten(),
                crc: (self.all_crcs || !target.crc_at.is_empty()).then(Hasher::new),
            });
        }

        let step = task.units_in(task.tile_bytes().min(self.largest));
        for first in units.clone().step_by(step) {
            let (tile, stream) = (first..units.end.min(first + step), &streams[0]);
            if stream.crc.is_none() && stream.sink.has(&task.extent(stream.target, tile.clone())) {
                continue;
            }
            let written = self.write_tile(task, tile, &mut streams, buffers);
            // Before the tile's own error, which would blame the input.
            streams.iter().try_for_each(|stream| stream.check_map(written.is_err()))?;
            written?;
        }
        let crcs = streams.iter_mut().map(|stream| stream.crc.take().map_or(0, Hasher::finalize)).collect();
        let seams = streams.into_iter().flat_map(|stream| stream.sink.seams).collect();
        Ok(Finished { piece, crcs, has_all_crcs: self.all_crcs, seams })
    }

    fn write_tile(
        &self,
        task: &Task,
        tile: Range<usize>,
        streams: &mut [Stream],
        buffers: &mut Buffers,
    ) -> Result<()> {
        let mut made = buffers.take(&task.buffer_sizes(tile.clone()));
        let mut rest = Vec::with_capacity(streams.len());
        for Stream { target, sink, cursor, crc, .. } in streams {
            let (buffer, extent) = (target.buffer(), task.extent(target, tile.clone()));
            let offset = extent.start;
            let fits = sink.only_writes(&extent) && task.can_fill_at(offset);
            let place = cursor.as_mut().filter(|_| fits).and_then(|cursor| cursor.next(extent));
            rest.push(AfterFill { buffer, offset, crc: crc.as_mut(), sink: place.is_none().then_some(sink) });
            if let Some(place) = place {
                made[buffer] = place;
            }
        }
        let filled = task.fill(tile, &mut made).context(task.targets[0].name);
        check_cancelled()?;
        filled.inspect_err(|_| self.input_failed.store(true, Relaxed))?;
        for AfterFill { buffer, offset, crc, sink } in rest {
            if let Some(crc) = crc {
                crc.update(made[buffer]);
            }
            if let Some(sink) = sink {
                sink.put(offset, made[buffer])?;
            }
        }
        Ok(())
    }
}

impl Stream<'_> {
    fn check_map(&self, tile_failed: bool) -> Result<()> {
        match &self.cursor {
            Some(cursor) if cursor.has_failed() || (tile_failed && cursor.is_unwritable()) => {
                Err(self.file.lost_bytes())
            }
            _ => Ok(()),
        }
    }
}
