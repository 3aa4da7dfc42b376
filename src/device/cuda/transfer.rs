//! Moves data between the host and the GPU: many threads, each with a small pinned buffer.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use rayon::prelude::*;

use super::driver::{Driver, Incoming, Memory, Pinned};
use crate::context::on_pool;
use crate::error::Result;

/// What one thread reads and sends at a time. Pinning costs half a millisecond a MiB.
pub const PIECE: usize = 2 << 20;
/// So many buffers stay idle, so that a thread need not wait for the copy that it has just started.
const IDLE: usize = 4;

pub struct Transfers {
    driver: &'static Driver,
    /// The least recently used first.
    spare: Mutex<VecDeque<Pinned>>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Transfers {
    pub fn new(driver: &'static Driver) -> Self {
        Self { driver, spare: Mutex::default() }
    }

    /// Starts to send one piece of `memory`, which `read` gives from a byte offset.
    pub fn send(
        &self,
        memory: &Incoming,
        piece: usize,
        read: impl FnOnce(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (offset, len) = (piece * PIECE, PIECE.min(memory.bytes() - piece * PIECE));
        self.with_buffer(|buffer| {
            read(offset, &mut buffer.bytes()?[..len])?;
            buffer.send(len, memory, offset)
        })
    }

    /// Device memory whose bytes `read` gives, piece by piece.
    pub fn upload(
        &self,
        bytes: usize,
        read: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<Memory> {
        let memory = self.driver.allocate_incoming(bytes)?;
        let pieces = (0..bytes.div_ceil(PIECE)).into_par_iter();
        each_piece(pieces, |piece| self.send(&memory, piece, &read))?;
        self.driver.deliver(memory)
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
        each_piece(out.par_chunks_mut(PIECE / size).enumerate(), |(piece, out)| {
            self.with_buffer(|buffer| take(buffer.fetch(out.len() * size, memory, piece * PIECE)?, out))
        })
    }

    pub fn download_slice<T: Pod>(&self, memory: &Memory, out: &mut [T]) -> Result<()> {
        self.download(memory, 1, bytemuck::cast_slice_mut(out), |bytes, out| {
            out.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// Whether the queued kernels leave a 32-bit flag unset.
    pub fn is_zero(&self, flag: &Memory) -> Result<bool> {
        let mut found = [0u32];
        self.download_slice(flag, &mut found).map(|()| found == [0])
    }

    /// Never waits for a buffer to come back: its holder could be this thread, further up the stack.
    fn with_buffer(&self, work: impl FnOnce(&mut Pinned) -> Result<()>) -> Result<()> {
        let mut spare = lock(&self.spare);
        let oldest = if spare.len() > IDLE { spare.pop_front() } else { None };
        drop(spare);
        let mut buffer = oldest.map_or_else(|| self.driver.pin(PIECE), Ok)?;
        let result = work(&mut buffer);
        lock(&self.spare).push_back(buffer);
        result
    }
}

/// Moves pieces on the job's threads. A single piece is not worth the change of thread.
fn each_piece<I: IndexedParallelIterator>(
    pieces: I,
    work: impl Fn(I::Item) -> Result<()> + Send + Sync,
) -> Result<()> {
    if pieces.len() > 1 { on_pool(|| pieces.try_for_each(work)) } else { pieces.try_for_each(work) }
}
