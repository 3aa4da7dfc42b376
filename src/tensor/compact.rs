//! The parts of a node, kept small: the plan of a large model has a million nodes.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::Arc;

use ahash::AHashSet;

use super::Tensor;

/// A model has a few dozen shapes. Beyond this many, those seen so far are forgotten.
const MOST_SHAPES: usize = 1024;

thread_local! {
    static SHAPES: RefCell<AHashSet<Arc<[usize]>>> = RefCell::default();
}

/// One copy of a shape for all that have it.
pub fn shared_shape(shape: &[usize]) -> Arc<[usize]> {
    SHAPES.with_borrow_mut(|known| {
        if let Some(shared) = known.get(shape) {
            return shared.clone();
        }
        if known.len() == MOST_SHAPES {
            known.clear();
        }
        let shared = Arc::<[usize]>::from(shape);
        known.insert(shared.clone());
        shared
    })
}

/// What a node reads. Most have one input, which then needs no allocation.
pub(super) enum Inputs {
    One(Tensor),
    Any(Box<[Tensor]>),
}

impl From<Vec<Tensor>> for Inputs {
    fn from(inputs: Vec<Tensor>) -> Self {
        match <[Tensor; 1]>::try_from(inputs) {
            Ok([only]) => Self::One(only),
            Err(inputs) => Self::Any(inputs.into()),
        }
    }
}

impl Deref for Inputs {
    type Target = [Tensor];

    fn deref(&self) -> &[Tensor] {
        match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Any(inputs) => inputs,
        }
    }
}
