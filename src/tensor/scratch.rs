//! Working buffers, reused per thread: fresh ones cost more in page faults than the copy itself.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

/// A larger buffer is freed after use, so that one large request does not stay resident.
const LARGEST_KEPT: usize = 8 << 20;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u64>>> = const { RefCell::new(Vec::new()) };
}

/// An aligned buffer that starts with arbitrary content.
pub struct Scratch<T> {
    words: Vec<u64>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Scratch<T> {
    pub fn new(len: usize) -> Self {
        let needed = (len * size_of::<T>()).div_ceil(8);
        let mut words = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        if words.len() < needed {
            words = vec![0; needed];
        }
        Self { words, len, element: PhantomData }
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&bytemuck::cast_slice::<u64, u8>(&self.words)[..self.len * size_of::<T>()])
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let bytes = bytemuck::cast_slice_mut::<u64, u8>(&mut self.words);
        bytemuck::cast_slice_mut(&mut bytes[..self.len * size_of::<T>()])
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        if self.words.len() * 8 <= LARGEST_KEPT {
            SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.words)));
        }
    }
}
