//! NVFP4: E2M1 codes in groups of 16. A value is `code * scale / global`, with an E4M3 scale.

use super::{Float, e2m1, e4m3, larger, pack_nibbles, smaller};
use crate::quant::codec::NV_GROUP;
use crate::tensor::Scratch;

/// What compressed-tensors puts for a scale that rounds to zero: 0.125.
const EMPTY_SCALE: u8 = 0x20;
/// The scale that a search gives the largest weight, which leaves room for scales above it.
pub const SEARCHED_TOP: f32 = 256.0;
/// A search tries this many E4M3 scales in a row, from so many below the one that clips nothing.
/// That is 0.8 to 1.6 times as large: a group often fits better with its largest value at 4 than at 6.
const CANDIDATES: usize = 8;
const BELOW: u8 = 2;
const LARGEST_SCALE: u8 = 0x7e;
/// The cost of error along a group's own direction without data, beside that of any error.
const SHRINKAGE: f32 = 2.0;

/// The global scale under which the magnitude `amax` gets the group scale `top`.
pub fn global_scale<T: Float>(amax: f32, top: f32) -> f32 {
    // PyTorch takes the reciprocal first, and rounds both steps to the weight's type.
    let rounded = T::round(T::round(amax.recip()) * (top * e2m1::LARGEST));
    // That overflows in float16 for ordinary weights.
    let exact = top * e2m1::LARGEST / amax;
    [rounded, exact].into_iter().find(|scale| scale.is_finite()).unwrap_or(1.0)
}

/// Encodes whole rows, and returns their largest magnitude, which is not finite if any is not.
/// With an `importance` for each column the scales are searched, and without they are compressed-tensors'.
#[inline(always)]
pub fn encode<T: Float>(
    weights: &[T],
    columns: usize,
    global: f32,
    importance: Option<&[f32]>,
    packed: &mut [u8],
    scales: &mut [u8],
) -> f32 {
    let groups = columns / NV_GROUP;
    let (mut codes, mut steps) = (Scratch::<u8>::new(columns), Scratch::<f32>::new(groups));
    let (codes, steps) = (&mut *codes, &mut *steps);
    let outputs = packed.chunks_exact_mut(columns / 2).zip(scales.chunks_exact_mut(groups));
    let mut largest = 0;
    // Each stage has a loop of its own, so that the divisions for groups run side by side too.
    for (row, (packed, scales)) in weights.chunks_exact(columns).zip(outputs) {
        let row = row.as_chunks::<NV_GROUP>().0;
        for (amax, values) in steps.iter_mut().zip(row) {
            *amax = T::amax(values);
        }
        largest = largest.max(f32::amax(steps).to_bits());
        if let Some(importance) = importance {
            for ((scale, values), importance) in scales.iter_mut().zip(row).zip(importance.chunks(NV_GROUP)) {
                let mut wide = [0.0; NV_GROUP];
                for (wide, value) in wide.iter_mut().zip(values) {
                    *wide = value.widen();
                }
                *scale = best(&wide, importance, global, SHRINKAGE);
            }
        } else {
            for (scale, amax) in scales.iter_mut().zip(&*steps) {
                let code = e4m3::code(global * T::round(amax / e2m1::LARGEST));
                *scale = if code == 0 { EMPTY_SCALE } else { code };
            }
        }
        for (step, scale) in steps.iter_mut().zip(&*scales) {
            *step = e4m3::value(*scale) / global;
        }
        for ((codes, values), step) in codes.as_chunks_mut::<NV_GROUP>().0.iter_mut().zip(row).zip(&*steps) {
            for (out, value) in codes.iter_mut().zip(values) {
                // Adding zero takes the sign from -0, as compressed-tensors' zero point does.
                *out = e2m1::code(value.widen() / step + 0.0);
            }
        }
        pack_nibbles(codes, packed);
    }
    f32::from_bits(largest)
}

/// The E4M3 code of the scale of least squared error, each value's weighed by its `importance`.
#[inline(always)]
pub fn closest(values: &[f32], importance: &[f32], global: f32) -> u8 {
    best(values, importance, global, 0.0)
}

/// The candidates lie side by side in the vectors, so no sum depends on their width.
#[inline(always)]
fn best(values: &[f32], costs: &[f32], global: f32, shrinkage: f32) -> u8 {
    let plain = e4m3::code(global * f32::amax(values) / e2m1::LARGEST);
    let first = plain.saturating_sub(BELOW).clamp(1, LARGEST_SCALE + 1 - CANDIDATES as u8);
    let [mut scales, mut inverses, mut errors, mut drifts] = [[0.0; CANDIDATES]; 4];
    for index in 0..CANDIDATES {
        scales[index] = e4m3::value(first + index as u8);
        inverses[index] = 1.0 / scales[index];
    }
    let mut squares = 0.0;
    for (value, cost) in values.iter().zip(costs) {
        let magnitude = value.abs() * global;
        squares += magnitude * magnitude;
        for index in 0..CANDIDATES {
            let steps = smaller(magnitude * inverses[index], e2m1::LARGEST);
            let miss = e2m1::nearest(steps) * scales[index] - magnitude;
            errors[index] += cost * miss * miss;
            drifts[index] += magnitude * miss;
        }
    }
    let shrinkage = shrinkage / larger(squares, 1e-30);
    let (mut best, mut least) = (0, f32::INFINITY);
    for index in 0..CANDIDATES {
        let error = errors[index] + shrinkage * drifts[index] * drifts[index];
        if error < least {
            (best, least) = (index, error);
        }
    }
    first + best as u8
}
