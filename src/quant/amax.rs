//! The largest magnitude in whole tensors, which a per-tensor scale needs before its first code.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};

use super::input::{not_finite, read, readable};
use super::kernels::{Float, vectorized, with_float};
use crate::error::Result;
use crate::tensor::Tensor;

/// Elements that a thread scans at a time.
const STRETCH: usize = 1 << 18;

/// The largest magnitude in some weights, found when it is first needed.
///
/// The threads that need it share the scan. None ever waits for another, which could deadlock a
/// pool that steals work: a thread that runs out of stretches scans the unfinished ones again.
pub struct SharedAmax {
    weights: Vec<(String, Tensor)>,
    stretches: Vec<Stretch>,
    next: AtomicUsize,
    complete: AtomicBool,
    bits: AtomicU32,
}

struct Stretch {
    weight: usize,
    elements: Range<usize>,
    done: AtomicBool,
}

impl SharedAmax {
    pub fn new<'a>(weights: impl IntoIterator<Item = (&'a str, &'a Tensor)>) -> Result<Self> {
        let weights =
            weights.into_iter().map(|(name, weight)| Ok((name.to_owned(), readable(name, weight)?)));
        let weights: Vec<_> = weights.collect::<Result<_>>()?;
        let mut stretches = Vec::new();
        for (weight, (_, tensor)) in weights.iter().enumerate() {
            let (len, step) = (tensor.elements(), STRETCH.max(tensor.tile_bytes() / tensor.dtype().size()));
            let stretch =
                |first| Stretch { weight, elements: first..len.min(first + step), done: false.into() };
            stretches.extend((0..len).step_by(step).map(stretch));
        }
        Ok(Self { weights, stretches, next: 0.into(), complete: false.into(), bits: 0.into() })
    }

    pub(super) fn inputs(&self) -> Vec<Tensor> {
        self.weights.iter().map(|(_, weight)| weight.clone()).collect()
    }

    pub(super) fn get(&self) -> Result<f32> {
        if !self.complete.load(SeqCst) {
            while let Some(stretch) = self.stretches.get(self.next.fetch_add(1, SeqCst)) {
                self.scan(stretch)?;
            }
            self.stretches
                .iter()
                .filter(|stretch| !stretch.done.load(SeqCst))
                .try_for_each(|stretch| self.scan(stretch))?;
            self.complete.store(true, SeqCst);
        }
        Ok(f32::from_bits(self.bits.load(SeqCst)))
    }

    fn scan(&self, stretch: &Stretch) -> Result<()> {
        let (name, weight) = &self.weights[stretch.weight];
        let amax = with_float!(weight.dtype(), T => {
            let values = read::<T>(weight, stretch.elements.clone())?;
            vectorized(#[inline(always)] || T::amax(&values))
        });
        if !amax.is_finite() {
            return Err(not_finite(name));
        }
        self.bits.fetch_max(amax.to_bits(), SeqCst);
        stretch.done.store(true, SeqCst);
        Ok(())
    }
}
