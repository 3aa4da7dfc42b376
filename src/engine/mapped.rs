//! Lets many threads write one file.
//!
//! Linux takes one `write` to a file at a time, but any number of threads can fill its pages through a map.
//! The kernel zeroes such a page first. A tile that is made in place wins that back, since it needs no copy.
//!
//! This pays only where the page cache has huge pages. So a thread *probes* each huge page's worth of the file,
//! a *window*, before it uses it. The probe also takes the window's room on the disk. Where it fails, `write`
//! does the work, or reports the cause.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use memmap2::{Advice, UncheckedAdvice};

use super::guarded::GuardedMap;

/// The huge page of systems with 4 KiB pages.
pub const WINDOW: usize = 2 << 20;
/// After so many bytes in a row that lie in unfit windows, the system is taken to have no huge pages.
const MOST_UNFIT: usize = 128 << 20;
/// So few bytes, such as a tile's scales, cost less in small pages than a turn at `write` does.
const FEW_BYTES: usize = 32 << 10;
/// The bytes that one map serves. Newer kernels make no more than 100 huge pages for one open file.
const MAP_LIFE: u64 = 128 << 20;

/// What the threads that map one file share.
pub struct FileMaps {
    path: PathBuf,
    /// With the bytes that it has served.
    newest: Mutex<Option<(Arc<GuardedMap>, u64)>>,
    /// In bytes, since one unfit window may hold hundreds of small tensors.
    unfit_in_a_row: AtomicUsize,
}

impl FileMaps {
    pub fn new(path: PathBuf) -> Self {
        Self { path, newest: Mutex::default(), unfit_in_a_row: 0.into() }
    }

    /// The caller must be the only one to write these bytes of the file.
    pub fn cursor(&self, bytes: Range<u64>) -> Option<Cursor<'_>> {
        if self.unfit_in_a_row.load(Relaxed) >= MOST_UNFIT {
            return None;
        }
        let mut newest = self.newest.lock().unwrap_or_else(PoisonError::into_inner);
        if newest.as_ref().is_none_or(|(_, served)| *served >= MAP_LIFE) {
            *newest = Some((Arc::new(open(&self.path)?), 0));
        }
        let (map, served) = newest.as_mut()?;
        *served += bytes.end - bytes.start;
        let first = bytes.start as usize / WINDOW;
        Some(Cursor { file: self, map: map.clone(), bytes, held: first..first, fit_from: first, given: 0..0 })
    }
}

/// A map of the whole file, for many threads: making or ending one makes the page faults of all wait.
fn open(path: &Path) -> Option<GuardedMap> {
    // A map needs a handle that can read too.
    let map = GuardedMap::new(&File::options().read(true).write(true).open(path).ok()?)?;
    // Without `Random`, a fault would also make the pages of the windows after its own.
    map.raw.advise(Advice::HugePage).and_then(|()| map.raw.advise(Advice::Random)).ok()?;
    Some(map)
}

/// One thread's way through some bytes of a file, from first to last.
pub struct Cursor<'a> {
    file: &'a FileMaps,
    map: Arc<GuardedMap>,
    bytes: Range<u64>,
    /// The windows that it has probed and not released.
    held: Range<usize>,
    /// Those from this one on are fit.
    fit_from: usize,
    /// The bytes that it gave last.
    given: Range<usize>,
}

impl Cursor<'_> {
    /// The next bytes, to be filled in place. None if `write` is to do it.
    pub fn next(&mut self, bytes: Range<u64>) -> Option<&mut [u8]> {
        if bytes.is_empty() || bytes.start < self.bytes.start || self.bytes.end < bytes.end {
            return None;
        }
        self.bytes.start = bytes.end;
        let (start, end) = (bytes.start as usize, bytes.end as usize);
        let windows = start / WINDOW..end.div_ceil(WINDOW);
        self.release(self.held.start..windows.start);
        // All of them, even after one is unfit: a window that `write` reaches first gets small pages.
        for window in self.held.end.max(windows.start)..windows.end {
            if !self.probe(window) {
                self.fit_from = window + 1;
            }
        }
        self.held = windows;
        let (is_fit, len) = (self.fit_from <= self.held.start, end - start);
        self.file.unfit_in_a_row.update(Relaxed, Relaxed, |unfit| if is_fit { 0 } else { unfit + len });
        let is_ready = is_fit || (len <= FEW_BYTES && self.touch(start..end));
        self.given = if is_ready { start..end } else { 0..0 };
        // SAFETY: bytes that were touched lie within the map, and no other cursor has these.
        is_ready.then(|| unsafe { std::slice::from_raw_parts_mut(self.map.raw.as_mut_ptr().add(start), len) })
    }

    /// Whether a store was lost.
    pub fn has_failed(&self) -> bool {
        self.map.has_failed()
    }

    /// Whether the bytes that it gave last can no longer be written, so that a read into them fails.
    pub fn is_unwritable(&self) -> bool {
        !self.given.is_empty() && !self.touch(self.given.clone())
    }

    /// Whether the window is now one writable page: its last byte then needs no fault of its own.
    fn probe(&self, window: usize) -> bool {
        let (start, end) = (window * WINDOW, (window + 1) * WINDOW);
        self.touch(start..start + 1) && {
            let before = page_faults();
            self.touch(end - 1..end) && page_faults() == before
        }
    }

    /// Makes some bytes writable, as a store would, but can fail.
    fn touch(&self, bytes: Range<usize>) -> bool {
        let raw = &self.map.raw;
        bytes.end <= raw.len() && raw.advise_range(Advice::PopulateWrite, bytes.start, bytes.len()).is_ok()
    }

    /// Their pages would else count as resident memory.
    fn release(&self, windows: Range<usize>) {
        let raw = &self.map.raw;
        let [start, end] = [windows.start, windows.end].map(|window| raw.len().min(window * WINDOW));
        if start < end {
            // SAFETY: the map is shared, so its bytes stay as they are, also for a thread that is using them.
            let _ = unsafe { raw.unchecked_advise_range(UncheckedAdvice::DontNeed, start, end - start) };
        }
    }
}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        self.release(self.held.clone());
    }
}

/// Of this thread so far.
fn page_faults() -> i64 {
    // SAFETY: zeros are a valid `rusage`, and the call only fills it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_minflt + usage.ru_majflt
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_given_up_after_many_unfit_bytes_and_not_after_many_small_tensors() {
        // It is shorter than a window, which is therefore unfit.
        let (file, len) = (tempfile::NamedTempFile::new().unwrap(), 1 << 20);
        file.as_file().set_len(len).unwrap();
        let maps = FileMaps::new(file.path().into());
        let is_mapped = |end| maps.cursor(0..end).map(|mut cursor| cursor.next(0..end).is_some()).is_some();
        if !is_mapped(1) {
            return eprintln!("skipped: this kernel knows no huge pages");
        }
        assert!((0..1000).all(|_| is_mapped(256)));
        assert_eq!((0..1000).take_while(|_| is_mapped(len)).count(), MOST_UNFIT / len as usize);
    }
}
