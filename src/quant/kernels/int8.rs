//! Symmetric INT8 by rows, as compressed-tensors computes it: each step in the weight's own type.

use super::{Float, ROUNDER, clamp};

/// Encodes whole rows, with a scale for each. Returns whether every weight was finite.
#[inline(always)]
pub fn encode<T: Float>(weights: &[T], columns: usize, codes: &mut [u8], scales: &mut [f32]) -> bool {
    let mut finite = true;
    for ((row, codes), stored) in
        weights.chunks_exact(columns).zip(codes.chunks_exact_mut(columns)).zip(scales)
    {
        let amax = T::amax(row);
        finite &= amax.is_finite();
        let scale = T::round(amax / 127.5);
        let scale = if scale == 0.0 { T::EPSILON } else { scale };
        for (out, value) in codes.iter_mut().zip(row) {
            *out = (clamp(T::round(value.widen() / scale), -128.0, 127.0) + ROUNDER).to_bits() as u8;
        }
        *stored = scale;
    }
    finite
}
