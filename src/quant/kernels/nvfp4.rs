//! NVFP4: E2M1 codes in groups of 16. A value is `code * scale / global`, with an E4M3 scale.

use super::{Float, e2m1, e4m3, group_amaxes, larger, smaller, spread};
use crate::quant::codec::NV_GROUP;
use crate::tensor::Scratch;

/// What compressed-tensors puts for a scale that rounds to zero: 0.125.
const EMPTY_SCALE: u8 = 0x20;
/// The scale that a search gives the largest weight, which leaves room for scales above it.
pub const SEARCHED_TOP: f32 = 256.0;
/// A search tries this many E4M3 scales in a row, from so many below the one that clips nothing.
/// That is 0.8 to 1.6 times as large: a group often fits better with its largest value at 4 than at 6.
const CANDIDATES: u8 = 8;
const BELOW: u8 = 2;
/// Groups that are searched together.
const LANES: usize = 32;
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
    let (mut steps, mut divisors) = (Scratch::<f32>::new(groups), Scratch::<f32>::new(columns / 2));
    let (steps, divisors) = (&mut *steps, &mut *divisors);
    let outputs = packed.chunks_exact_mut(columns / 2).zip(scales.chunks_exact_mut(groups));
    let mut largest = 0;
    // Each stage has a loop of its own, so that the divisions for groups run side by side too.
    for (row, (packed, scales)) in weights.chunks_exact(columns).zip(outputs) {
        group_amaxes::<T, NV_GROUP>(row, steps);
        largest = largest.max(f32::amax(steps).to_bits());
        if let Some(importance) = importance {
            search(row, importance, steps, global, SHRINKAGE, scales);
        } else {
            for (scale, amax) in scales.iter_mut().zip(&*steps) {
                let code = e4m3::code(global * T::round(amax / e2m1::LARGEST));
                *scale = if code == 0 { EMPTY_SCALE } else { code };
            }
        }
        for (step, scale) in steps.iter_mut().zip(&*scales) {
            *step = e4m3::value(*scale) / global;
        }
        spread::<{ NV_GROUP / 2 }>(steps.iter().copied(), divisors);
        for ((out, pair), divisor) in packed.iter_mut().zip(row.as_chunks().0).zip(&*divisors) {
            let [even, odd] = T::widen_pair(*pair);
            // Adding zero takes the sign from -0, as compressed-tensors' zero point does.
            *out = e2m1::codes([even / divisor + 0.0, odd / divisor + 0.0]);
        }
    }
    f32::from_bits(largest)
}

/// For each group of a row, the E4M3 code of the scale of least squared error, each value's weighed by its `importance`.
#[inline(always)]
pub fn closest(row: &[f32], importance: &[f32], global: f32) -> Vec<u8> {
    let amaxes: Vec<f32> = row.chunks(NV_GROUP).map(f32::amax).collect();
    let mut scales = vec![0; amaxes.len()];
    search(row, importance, &amaxes, global, 0.0, &mut scales);
    scales
}

/// Groups lie side by side in the vectors, so no sum depends on their width.
#[inline(always)]
fn search<T: Float>(
    row: &[T],
    costs: &[f32],
    amaxes: &[f32],
    global: f32,
    shrinkage: f32,
    scales: &mut [u8],
) {
    let inputs = row.chunks(LANES * NV_GROUP).zip(costs.chunks(LANES * NV_GROUP)).zip(amaxes.chunks(LANES));
    for (((values, costs), amaxes), scales) in inputs.zip(scales.chunks_mut(LANES)) {
        let [mut magnitudes, mut weights] = [[[0.0; LANES]; NV_GROUP]; 2];
        for (at, (value, cost)) in values.iter().zip(costs).enumerate() {
            let (place, lane) = (at % NV_GROUP, at / NV_GROUP % LANES);
            magnitudes[place][lane] = value.widen().abs() * global;
            weights[place][lane] = *cost;
        }
        let (mut squares, mut least) = ([0.0; LANES], [f32::INFINITY; LANES]);
        let (mut firsts, mut best) = ([1; LANES], [1; LANES]);
        for magnitudes in &magnitudes {
            for (sum, magnitude) in squares.iter_mut().zip(magnitudes) {
                *sum += magnitude * magnitude;
            }
        }
        for (first, amax) in firsts.iter_mut().zip(amaxes) {
            let plain = e4m3::code(global * amax / e2m1::LARGEST);
            *first = plain.saturating_sub(BELOW).clamp(1, LARGEST_SCALE + 1 - CANDIDATES);
        }
        for candidate in 0..CANDIDATES {
            let [mut steps, mut inverses, mut errors, mut drifts] = [[0.0; LANES]; 4];
            for lane in 0..LANES {
                steps[lane] = e4m3::value(firsts[lane] + candidate);
                inverses[lane] = 1.0 / steps[lane];
            }
            for (magnitudes, weights) in magnitudes.iter().zip(&weights) {
                for lane in 0..LANES {
                    let magnitude = magnitudes[lane];
                    let nearest = e2m1::nearest(smaller(magnitude * inverses[lane], e2m1::LARGEST));
                    let miss = nearest * steps[lane] - magnitude;
                    errors[lane] += weights[lane] * miss * miss;
                    drifts[lane] += magnitude * miss;
                }
            }
            for lane in 0..LANES {
                let error =
                    errors[lane] + shrinkage / larger(squares[lane], 1e-30) * drifts[lane] * drifts[lane];
                best[lane] = if error < least[lane] { firsts[lane] + candidate } else { best[lane] };
                least[lane] = smaller(error, least[lane]);
            }
        }
        scales.copy_from_slice(&best[..scales.len()]);
    }
}
