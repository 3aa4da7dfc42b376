//! The proof that a master weight is a given parameter's: rounded to the weight's type, it is the weight.
//!
//! Megatron makes the weights by that very rounding after each step, so every bit must agree.

use crate::error::Error;
use crate::tensor::{DType, Scratch, Tensor, from_f32, strides, to_f32};

/// Elements rounded at a time, so that they stay in the cache.
const BATCH: usize = 4096;

/// Rounds the bytes of f32 values to `dtype`. False if one overflows, as no sound master weight does.
pub fn round(masters: &[u8], dtype: DType, out: &mut [u8]) -> bool {
    let mut values = [0.0; BATCH];
    let mut batches = masters.chunks(BATCH * DType::F32.size()).zip(out.chunks_mut(BATCH * dtype.size()));
    batches.all(|(from, to)| {
        let values = &mut values[..to.len() / dtype.size()];
        to_f32(DType::F32, from, values).and_then(|()| from_f32(dtype, values, to)).is_ok()
    })
}

/// The f32 tensor `master`. Reading it also reads `weight`, of the same shape, and fails where they disagree.
pub fn proved(key: &str, master: Tensor, weight: Tensor) -> Tensor {
    let key = key.to_owned();
    let inputs = vec![master.clone(), weight.clone()];
    Tensor::computed(DType::F32, master.shape().into(), inputs, move |region, out| {
        let size = weight.dtype().size();
        let mut saved = Scratch::new(region.elements() * size);
        let mut rounded = Scratch::new(saved.len());
        master.fill(region, out)?;
        weight.fill(region, &mut saved)?;
        if round(out, weight.dtype(), &mut rounded) && *rounded == *saved {
            return Ok(());
        }
        let first = rounded.iter().zip(saved.iter()).position(|(a, b)| a != b).unwrap_or(0) / size;
        let axes = strides(&region.shape).into_iter().zip(&region.shape).zip(&region.start);
        let index: Vec<usize> = axes.map(|((step, len), start)| start + first / step % len).collect();
        Err(Error::damaged(format!("the master weight of {key} does not round to the weight, at {index:?}"))
            .hint(OUT_OF_STEP))
    })
}

pub const OUT_OF_STEP: &str = "the weights were changed without the optimizer, or come from another save: \
    a run that resumes would replace them at its first step";
