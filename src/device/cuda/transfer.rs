//! Moves data between the host and the GPU: many threads, each with a small pinned buffer.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use rayon::prelude::*;

use super::driver::{Context, Memory, Pinned, Stream};
use crate::context::on_pool;
use crate::error::Result;

/// What one thread reads and sends at a time. Pinning costs half a millisecond a MiB.
pub const PIECE: usize = 2 << 20;
/// So many buffers stay idle, lest a thread wait for the copy that it has just started.
const IDLE: usize = 4;

pub struct Transfers {
    context: &'static Context,
    /// The least recently used first.
    spare: Mutex<VecDeque<Pinned>>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Transfers {
    pub fn new(context: &'static Context) -> Self {
        Self { context, spare: Mutex::default() }
    }

    /// Starts to send one piece of `memory`, which `read` gives from a byte offset.
    pub fn send(
        &self,
        memory: &Memory,
        piece: usize,
        read: impl FnOnce(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (offset, len) = (piece * PIECE, PIECE.min(memory.bytes() - piece * PIECE));
        self.with_buffer(|buffer| {
            read(offset, &mut buffer.bytes()?[..len])?;
            buffer.send(len, memory, offset)
        })
    }

    /// Makes later arithmetic wait for all that was sent. Even memory whose upload failed needs this
    /// before it is dropped, since it is released in the order of the arithmetic.
    pub fn deliver(&self) -> Result<()> {
        self.context.mark(Stream::Upload)?.hold_back(Stream::Compute)
    }

    /// Device memory whose bytes `read` gives, piece by piece.
    pub fn upload(
        &self,
        bytes: usize,
        read: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<Memory> {
        let memory = self.context.allocate(bytes, Stream::Upload)?;
        let pieces = (0..bytes.div_ceil(PIECE)).into_par_iter();
        let sent = on_pool(|| pieces.try_for_each(|piece| self.send(&memory, piece, &read)));
        self.deliver().and(sent).map(|()| memory)
    }

    pub fn upload_slice<T: Pod>(&self, values: &[T]) -> Result<Memory> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.upload(bytes.len(), |offset, out| {
            out.copy_from_slice(&bytes[offset..][..out.len()]);
            Ok(())
        })
    }

    /// Once the queued arithmetic is done, hands `take` each piece of `memory`, which has `size`
    /// bytes for each element of `out`.
    pub fn download<T: Send>(
        &self,
        memory: &Memory,
        size: usize,
        out: &mut [T],
        take: impl Fn(&[u8], &mut [T]) -> Result<()> + Sync,
    ) -> Result<()> {
        out.par_chunks_mut(PIECE / size).enumerate().try_for_each(|(piece, out)| {
            self.with_buffer(|buffer| take(buffer.fetch(out.len() * size, memory, piece * PIECE)?, out))
        })
    }

    pub fn download_slice<T: Pod>(&self, memory: &Memory, out: &mut [T]) -> Result<()> {
        self.download(memory, 1, bytemuck::cast_slice_mut(out), |bytes, out| {
            out.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// Never waits for a buffer to come back: its holder could be this thread, further up the stack.
    fn with_buffer(&self, work: impl FnOnce(&mut Pinned) -> Result<()>) -> Result<()> {
        let mut spare = lock(&self.spare);
        let oldest = if spare.len() > IDLE { spare.pop_front() } else { None };
        drop(spare);
        let mut buffer = oldest.map_or_else(|| self.context.pin(PIECE), Ok)?;
        let result = work(&mut buffer);
        lock(&self.spare).push_back(buffer);
        result
    }
}
