//! A pass over a whole tensor, made when its result is first needed.

use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::context::check_cancelled;
use crate::error::Result;

/// The threads that need the result share the stretches out. None waits for another, which could deadlock a
/// pool that steals work: a thread that runs out of stretches scans an unfinished one again.
pub struct Pass<Total, Outcome> {
    state: Mutex<State<Total>>,
    outcome: OnceLock<Outcome>,
}

#[derive(Default)]
struct State<Total> {
    begun: usize,
    unfinished: BTreeSet<usize>,
    total: Total,
}

impl<Total: Default, Outcome> Pass<Total, Outcome> {
    pub fn new() -> Self {
        Self { state: Mutex::default(), outcome: OnceLock::new() }
    }

    /// `add` gets each of the `count` stretches once, in any order. There is at least one.
    pub fn get<Part>(
        &self,
        count: usize,
        scan: impl Fn(usize) -> Result<Part>,
        add: impl Fn(&mut Total, usize, Part),
        finish: impl Fn(Total) -> Outcome,
    ) -> Result<&Outcome> {
        loop {
            if let Some(outcome) = self.outcome.get() {
                return Ok(outcome);
            }
            check_cancelled()?;
            let Some(stretch) = self.claim(count) else { continue };
            let part = scan(stretch)?;
            let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
            if state.unfinished.remove(&stretch) {
                add(&mut state.total, stretch, part);
                if state.begun == count && state.unfinished.is_empty() {
                    self.outcome.get_or_init(|| finish(std::mem::take(&mut state.total)));
                }
            }
        }
    }

    fn claim(&self, count: usize) -> Option<usize> {
        let state = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.begun < count {
            state.unfinished.insert(state.begun);
            state.begun += 1;
        }
        state.unfinished.last().copied()
    }
}
