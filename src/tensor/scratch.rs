//! Working buffers, reused per thread: fresh ones cost more in page faults than the copy itself.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use memmap2::MmapMut;

/// A larger buffer is freed after use, so that one large request does not stay resident.
const LARGEST_KEPT: usize = 8 << 20;

const HUGE_PAGE: usize = 2 << 20;
/// Buffers start on a cache line, since a vector that straddles two costs two accesses.
const LINE: usize = 64;

thread_local! {
    static SPARE: RefCell<Vec<Memory>> = const { RefCell::new(Vec::new()) };
}

enum Memory {
    /// The buffer is this range of the bytes.
    Small(Vec<u8>, Range<usize>),
    /// In huge pages where the system has them: a transpose touches a new page with every row.
    Large(MmapMut),
}

impl Memory {
    fn new(bytes: usize) -> Self {
        match (bytes >= 2 * HUGE_PAGE).then(|| MmapMut::map_anon(bytes.next_multiple_of(HUGE_PAGE))) {
            Some(Ok(pages)) => {
                #[cfg(target_os = "linux")]
                let _ = pages.advise(memmap2::Advice::HugePage);
                Self::Large(pages)
            }
            _ => {
                let padded = vec![0u8; bytes + LINE];
                let start = padded.as_ptr().addr().wrapping_neg() % LINE;
                Self::Small(padded, start..start + bytes)
            }
        }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Small(padded, range) => &padded[range.clone()],
            Self::Large(pages) => pages,
        }
    }

    #[inline]
    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Small(padded, range) => &mut padded[range.clone()],
            Self::Large(pages) => pages,
        }
    }
}

/// An aligned buffer that starts with arbitrary content.
pub struct Scratch<T> {
    memory: Memory,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Scratch<T> {
    pub fn new(len: usize) -> Self {
        let needed = len * size_of::<T>();
        let spare = SPARE.with_borrow_mut(Vec::pop).filter(|spare| spare.bytes().len() >= needed);
        Self { memory: spare.unwrap_or_else(|| Memory::new(needed)), len, element: PhantomData }
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.memory.bytes()[..self.len * size_of::<T>()])
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.memory.bytes_mut()[..self.len * size_of::<T>()])
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        if self.memory.bytes().len() <= LARGEST_KEPT {
            let memory = std::mem::replace(&mut self.memory, Memory::Small(Vec::new(), 0..0));
            SPARE.with_borrow_mut(|spare| spare.push(memory));
        }
    }
}
