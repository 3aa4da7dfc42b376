//! Lets many threads write one file.
//!
//! Linux takes one `write` to a file at a time, but any number of threads can fill its pages through a map.
//! That costs about twice as much, and is worthwhile only where the page cache has huge pages. So the first
//! thread to reach a *window* of the file decides for it: by `write` if nobody is in one, and else by map.
//!
//! The kernel copies the bytes into the map. A full disk or a truncated file is then a failed call, where a
//! store of our own would be a SIGBUS, and `write` is left to report the cause.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use memmap2::{Advice, MmapOptions, MmapRaw};

/// The huge page of systems with 4 KiB pages.
pub const WINDOW: u64 = 2 << 20;
/// A huge page takes one fault. A window that takes more than these has small pages.
const FEW_FAULTS: i64 = 8;
/// The file is no longer mapped once so many windows had small pages, and one in so many.
const MOST_SLOW: usize = 8;

/// What the writers of one file share.
#[derive(Default)]
pub struct Windows {
    /// How many threads are in a `write`.
    pub writing: AtomicUsize,
    choices: Mutex<Choices>,
    /// A map needs a handle that can read too.
    handle: OnceLock<Option<File>>,
}

#[derive(Default)]
struct Choices {
    /// By the number of the window.
    is_mapped: HashMap<u64, bool>,
    slow: usize,
}

/// The window that one thread has mapped, and its number.
#[derive(Default)]
pub struct OpenWindow(Option<(u64, MmapRaw)>);

impl Windows {
    /// Writes bytes that lie within one window through its map. False if `write` is to do it.
    pub fn copy(&self, path: &Path, offset: u64, bytes: &[u8], open: &mut OpenWindow) -> bool {
        let number = offset / WINDOW;
        if open.0.as_ref().is_none_or(|(known, _)| *known != number) {
            open.0 = self.is_to_be_mapped(number).then(|| Some((number, self.map(path, number)?))).flatten();
        }
        let Some((_, map)) = &open.0 else { return false };
        let before = page_faults();
        let is_copied = copy_into(map, (offset % WINDOW) as usize, bytes);
        if !is_copied || page_faults() - before > FEW_FAULTS {
            let mut choices = self.choices();
            choices.slow += usize::from(choices.is_mapped.insert(number, false) == Some(true));
            open.0 = None;
        }
        is_copied
    }

    fn choices(&self) -> MutexGuard<'_, Choices> {
        self.choices.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_to_be_mapped(&self, number: u64) -> bool {
        let Choices { is_mapped, slow } = &mut *self.choices();
        let pays = *slow < MOST_SLOW.max(is_mapped.len() / MOST_SLOW);
        *is_mapped.entry(number).or_insert(pays && self.writing.load(Relaxed) >= knob("ZOO_BUSY", 1))
    }

    fn map(&self, path: &Path, number: u64) -> Option<MmapRaw> {
        let file =
            self.handle.get_or_init(|| File::options().read(true).write(true).open(path).ok()).as_ref()?;
        let map = MmapOptions::new().offset(number * WINDOW).len(WINDOW as usize).map_raw(file).ok()?;
        // Without `Random`, a fault would also make the pages of the windows after this one.
        map.advise(Advice::HugePage).and_then(|()| map.advise(Advice::Random)).ok()?;
        Some(map)
    }
}

pub fn knob(name: &str, usual: usize) -> usize {
    std::env::var(name).ok().and_then(|text| text.parse().ok()).unwrap_or(usual)
}

/// Whether all the bytes arrived.
fn copy_into(map: &MmapRaw, at: usize, bytes: &[u8]) -> bool {
    if at + bytes.len() > map.len() {
        return false;
    }
    let from = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let to = libc::iovec { iov_base: map.as_mut_ptr().wrapping_add(at).cast(), iov_len: bytes.len() };
    // SAFETY: `from` is only read. `to` lies within a live map, of which no reference is ever made.
    let copied = unsafe { libc::process_vm_writev(libc::getpid(), &raw const from, 1, &raw const to, 1, 0) };
    copied == bytes.len() as isize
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
