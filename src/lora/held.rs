//! Values that stay in memory only while some thread is working with them.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::error::Result;

/// Enough for the three parts of a fused QKV, which a tile reads in turns, and their stacked factors.
const KEPT_PER_THREAD: usize = 6;

thread_local! {
    static RECENT: RefCell<VecDeque<Arc<dyn Any + Send + Sync>>> = const { RefCell::new(VecDeque::new()) };
}

/// A value that is loaded on first use, shared between threads, and freed when they have all moved on.
pub struct Held<T>(Mutex<Weak<T>>);

impl<T: Send + Sync + 'static> Held<T> {
    pub fn new() -> Self {
        Self(Mutex::new(Weak::new()))
    }

    pub fn get(&self, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut weak = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let value = match weak.upgrade() {
            Some(value) => value,
            None => Arc::new(load()?),
        };
        *weak = Arc::downgrade(&value);
        drop(weak);
        RECENT.with_borrow_mut(|recent| {
            recent.retain(|other| !std::ptr::addr_eq(Arc::as_ptr(other), Arc::as_ptr(&value)));
            recent.truncate(KEPT_PER_THREAD - 1);
            recent.push_front(value.clone());
        });
        Ok(value)
    }
}
