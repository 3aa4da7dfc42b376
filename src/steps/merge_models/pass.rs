//! A pass over a whole tensor, made when its result is first needed.

use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::context::check_cancelled;
use crate::error::Result;

/// The threads that need the result share the stretches out. None waits for another, which could deadlock a
/// pool that steals work: a thread that runs out of stretches scans an unfinished one again.
///
/// Each tensor of a merge has several passes and most are never made, so one takes no room until it begins.
pub struct Pass<Total, Outcome>(OnceLock<Box<Begun<Total, Outcome>>>);

struct Begun<Total, Outcome> {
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
        Self(OnceLock::new())
    }

    /// `add` gets each of the `count` stretches once, in any order. There is at least one.
    pub fn get<Part>(
        &self,
        count: usize,
        scan: impl Fn(usize) -> Result<Part>,
        add: impl Fn(&mut Total, usize, Part),
        finish: impl Fn(Total) -> Outcome,
    ) -> Result<&Outcome> {
        let pass =
            self.0.get_or_init(|| Box::new(Begun { state: Mutex::default(), outcome: OnceLock::new() }));
        loop {
            if let Some(outcome) = pass.outcome.get() {
                return Ok(outcome);
            }
            check_cancelled()?;
            let Some(stretch) = pass.claim(count) else { continue };
            let part = scan(stretch)?;
            let mut state = pass.state.lock().unwrap_or_else(PoisonError::into_inner);
            if state.unfinished.remove(&stretch) {
                add(&mut state.total, stretch, part);
                if state.begun == count && state.unfinished.is_empty() {
                    pass.outcome.get_or_init(|| finish(std::mem::take(&mut state.total)));
                }
            }
        }
    }
}

impl<Total, Outcome> Begun<Total, Outcome> {
    fn claim(&self, count: usize) -> Option<usize> {
        let state = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if state.begun < count {
            state.unfinished.insert(state.begun);
            state.begun += 1;
        }
        state.unfinished.last().copied()
    }
}
