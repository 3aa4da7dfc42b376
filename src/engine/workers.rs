//! The threads that fill tiles, within the context's memory budget.

use std::sync::OnceLock;
use std::thread;

use crate::context::{self, check_cancelled};
use crate::error::Result;
use crate::tensor::Scratch;

/// What a worker needs to be of use.
const SMALLEST_SHARE: usize = 2 << 20;
/// Memory and disks are saturated long before this.
const MOST_WORKERS: usize = 64;

/// How many threads work at once, and the largest tile of each.
#[derive(Clone, Copy)]
pub(super) struct Workers {
    pub count: usize,
    pub largest_tile: usize,
}

impl Workers {
    pub fn new(threads: usize, budget: usize) -> Self {
        let count = threads.min(budget / SMALLEST_SHARE).clamp(1, MOST_WORKERS);
        // The other half is for what the steps of a recipe hold while they make the tile.
        Self { count, largest_tile: (budget / count / 2).max(4096) }
    }

    pub fn within_limits() -> Self {
        Self::new(rayon::current_num_threads(), context::budget().max(SMALLEST_SHARE))
    }

    /// Calls `step` on every worker until it returns false. The first error stops them all.
    ///
    /// These are not rayon's threads: a step may wait for a reduction that another step is running
    /// on rayon, and a thread of the pool could steal the former in the middle of the latter.
    pub fn run<S: Default>(self, step: impl Fn(&mut S) -> Result<bool> + Sync) -> Result<()> {
        let failure = OnceLock::new();
        let work = || {
            let mut state = S::default();
            while failure.get().is_none() {
                match check_cancelled().and_then(|()| step(&mut state)) {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(error) => drop(failure.set(error)),
                }
            }
        };
        let current = context::current();
        thread::scope(|scope| {
            for _ in 1..self.count {
                // Where the system allows no more threads, fewer do the work.
                let _ = thread::Builder::new().spawn_scoped(scope, || {
                    current.adopt();
                    work();
                });
            }
            work();
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

/// A worker's tiles: one aligned buffer for each tensor that it has in hand, kept between tiles.
#[derive(Default)]
pub(super) struct Buffers(Option<Scratch<u8>>);

impl Buffers {
    pub fn take(&mut self, sizes: &[usize]) -> Vec<&mut [u8]> {
        let needed = sizes.iter().map(|size| size.next_multiple_of(8)).sum();
        self.0.take_if(|kept| kept.len() < needed);
        let mut rest: &mut [u8] = self.0.get_or_insert_with(|| Scratch::new(needed));
        let cut = |&size: &usize| {
            let (head, tail) = std::mem::take(&mut rest).split_at_mut(size.next_multiple_of(8));
            rest = tail;
            &mut head[..size]
        };
        sizes.iter().map(cut).collect()
    }
}
