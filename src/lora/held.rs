//! Values that stay in memory only while some thread is working with them.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::error::Result;

type Value = dyn Any + Send + Sync;

/// Enough for the three parts of a fused QKV, which a tile reads in turns, and their stacked factors.
const KEPT_PER_THREAD: usize = 6;

thread_local! {
    static RECENT: RefCell<VecDeque<Arc<Value>>> = const { RefCell::new(VecDeque::new()) };
}

/// The values in memory, by the number of their [`Held`].
///
/// A `Weak` in each `Held` would keep a few bytes of every value to the end. Those lie all over the heap, and
/// the large gaps between them could not be used again.
static LOADED: Mutex<Vec<(u64, Weak<Value>)>> = Mutex::new(Vec::new());

/// A value that is loaded on first use, shared between threads, and freed when they have all moved on.
pub struct Held<T> {
    number: u64,
    /// Locked by the one thread that loads the value.
    loading: Mutex<PhantomData<T>>,
}

impl<T: Send + Sync + 'static> Held<T> {
    pub fn new() -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self { number: MADE.fetch_add(1, Relaxed), loading: Mutex::default() }
    }

    pub fn get(&self, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let value = self.find_or(load)?;
        RECENT.with_borrow_mut(|recent| {
            recent.retain(|other| !std::ptr::addr_eq(Arc::as_ptr(other), Arc::as_ptr(&value)));
            recent.truncate(KEPT_PER_THREAD - 1);
            recent.push_front(value.clone());
        });
        Ok(value)
    }

    fn find_or(&self, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let _loading = self.loading.lock().unwrap_or_else(PoisonError::into_inner);
        let loaded = || LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let found =
            loaded().iter().filter(|entry| entry.0 == self.number).find_map(|entry| entry.1.upgrade());
        if let Some(value) = found.and_then(|value| value.downcast().ok()) {
            return Ok(value);
        }
        let value = Arc::new(load()?);
        let mut loaded = loaded();
        loaded.retain(|(_, value)| value.strong_count() > 0);
        loaded.push((self.number, Arc::<T>::downgrade(&value)));
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_shared_while_in_use_and_then_leaves_nothing() {
        let all = Vec::from_iter((0..20).map(|_| Held::new()));
        let get = |index: usize, value| *all[index].get(|| Ok(value)).unwrap();
        assert_eq!([get(0, 'a'), get(1, 'b'), get(0, 'c')], ['a', 'b', 'a']);
        assert_eq!(std::thread::scope(|scope| scope.spawn(|| get(1, 'd')).join().unwrap()), 'b');
        assert!((2..20).all(|index| get(index, 'e') == 'e'));
        assert!(LOADED.lock().unwrap().iter().all(|(number, _)| *number != all[0].number));
        assert_eq!(get(0, 'f'), 'f');
    }
}
