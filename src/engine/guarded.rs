//! A map of a file whose failure is an error, and not the end of the process.
//!
//! A store into a map raises SIGBUS if the file was truncated or its disk has failed. The handler here notes
//! that, and puts plain memory in the map's place so that the store can go on. Any other SIGBUS goes to the
//! handler that the process had before.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use memmap2::MmapRaw;

/// A signal handler can take no lock, so it finds the maps in this table.
static SLOTS: [Slot; 256] = [const { Slot::free() }; 256];
static EARLIER_HANDLER: OnceLock<Option<libc::sigaction>> = OnceLock::new();

struct Slot {
    /// The map's address, or 0 if the slot is free.
    start: AtomicUsize,
    len: AtomicUsize,
    has_failed: AtomicBool,
}

impl Slot {
    const fn free() -> Self {
        Self { start: AtomicUsize::new(0), len: AtomicUsize::new(0), has_failed: AtomicBool::new(false) }
    }

    fn holds(&self, address: usize) -> bool {
        let (start, len) = (self.start.load(SeqCst), self.len.load(SeqCst));
        // The slot may have gone to another map between the two loads.
        (start..start + len).contains(&address) && start == self.start.load(SeqCst)
    }
}

pub struct GuardedMap {
    pub raw: MmapRaw,
    slot: &'static Slot,
}

impl GuardedMap {
    /// None if the file cannot be mapped, or the map not be guarded.
    pub fn new(file: &File) -> Option<Self> {
        EARLIER_HANDLER.get_or_init(install_handler).as_ref()?;
        let raw = MmapRaw::map_raw(file).ok().filter(|_| is_handler_ours())?;
        let claim =
            |slot: &&Slot| slot.start.compare_exchange(0, raw.as_ptr().addr(), SeqCst, SeqCst).is_ok();
        let slot = SLOTS.iter().find(claim)?;
        slot.has_failed.store(false, SeqCst);
        slot.len.store(raw.len(), SeqCst);
        Some(Self { raw, slot })
    }

    /// Whether some stores so far may not have reached the file.
    pub fn has_failed(&self) -> bool {
        self.slot.has_failed.load(SeqCst)
    }
}

impl Drop for GuardedMap {
    fn drop(&mut self) {
        self.slot.len.store(0, SeqCst);
        self.slot.start.store(0, SeqCst);
    }
}

/// Returns the handler that it replaces.
fn install_handler() -> Option<libc::sigaction> {
    // SAFETY: zeros are a valid `sigaction`, and the handler uses only atomics and system calls.
    unsafe {
        let [mut ours, mut earlier]: [libc::sigaction; 2] = std::mem::zeroed();
        ours.sa_sigaction = HANDLER as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        (libc::sigaction(libc::SIGBUS, &raw const ours, &raw mut earlier) == 0).then_some(earlier)
    }
}

/// A program that uses zoo as a library may have put its own in place since, as Python's `faulthandler` does.
fn is_handler_ours() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and the call only fills it.
    unsafe {
        let mut now: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, std::ptr::null(), &raw mut now);
        now.sa_sigaction == HANDLER as usize
    }
}

/// A function may have several addresses, and a static has one value.
static HANDLER: extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) = on_bus_error;

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`. A fault in a slot's range is in a live map of ours, which
    // stays memory of the same address and length.
    unsafe {
        let is_fault = (*info).si_code > 0;
        if is_fault && let Some(slot) = SLOTS.iter().find(|slot| slot.holds((*info).si_addr().addr())) {
            // First, so that no thread can store into the new memory and then find no failure.
            slot.has_failed.store(true, SeqCst);
            let (start, len) = (slot.start.load(SeqCst) as *mut c_void, slot.len.load(SeqCst));
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            if libc::mmap(start, len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) == start {
                return;
            }
        }
        // A fault happens again when this returns. A signal that was sent must be sent again.
        let earlier = EARLIER_HANDLER.get().copied().flatten().unwrap_or(std::mem::zeroed());
        libc::sigaction(signal, &raw const earlier, std::ptr::null_mut());
        if !is_fault {
            libc::raise(signal);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_into_a_truncated_file_fails_that_map_alone() {
        let files = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let maps = files.each_ref().map(|file| {
            file.set_len(1 << 20).unwrap();
            GuardedMap::new(file).unwrap()
        });
        files[1].set_len(0).unwrap();
        for map in &maps {
            // SAFETY: the byte lies within the map.
            unsafe { map.raw.as_mut_ptr().add(500_000).write_volatile(7) };
        }
        assert_eq!(maps.each_ref().map(GuardedMap::has_failed), [false, true]);
        assert_eq!(std::io::read_to_string(&files[0]).unwrap().as_bytes()[500_000], 7);
    }
}
