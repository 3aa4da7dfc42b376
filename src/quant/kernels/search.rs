//! The search for a group's INT4 grid.
//!
//! The least squared error is a poor aim: it clips the largest weights and shrinks the rest, and
//! models suffer more from that than from rounding. So `mse` weighs large weights more, and charges
//! for error along the group's own direction. Its constants were chosen by KL divergence.

use super::int4::{Grid, range};
use super::{Float, ROUNDER, clamp, larger};

/// Scales that are tried. They lie side by side in the vectors, so no sum depends on their width.
const CANDIDATES: usize = 32;
/// The least scale that float16 holds.
const LEAST_SCALE: f32 = 6e-8;

struct Aim {
    /// The least and the greatest scale, as shares of the one that clips nothing.
    shares: [f32; 2],
    /// The cost of error along the values' own direction, beside that of any error.
    shrinkage: f32,
}

/// The grid of least squared error, each value's weighed by its `importance`.
#[inline(always)]
pub fn closest<T: Float>(values: &[f32], importance: &[f32], asymmetric: bool) -> Grid {
    best::<T>(values, importance, asymmetric, Aim { shares: [0.77, 1.06], shrinkage: 0.0 })
}

/// The grid of the `mse` method. `costs` is working space of the values' length.
#[inline(always)]
pub fn without_data<T: Float>(
    values: &[f32],
    importance: &[f32],
    asymmetric: bool,
    costs: &mut [f32],
) -> Grid {
    let mean_square = larger(sum_of_squares(values) / values.len() as f32, f32::MIN_POSITIVE);
    for ((cost, value), importance) in costs.iter_mut().zip(values).zip(importance) {
        *cost = importance * (0.5 + 0.5 * value * value / mean_square).sqrt();
    }
    best::<T>(values, costs, asymmetric, Aim { shares: [0.85, 1.16], shrinkage: 8.0 })
}

#[inline(always)]
fn sum_of_squares(values: &[f32]) -> f32 {
    let mut sum = 0.0;
    for value in values {
        sum += value * value;
    }
    sum
}

#[inline(always)]
fn best<T: Float>(values: &[f32], costs: &[f32], asymmetric: bool, aim: Aim) -> Grid {
    let (low, high) = range(values);
    let full = if asymmetric { high / 15.0 - low / 15.0 } else { larger(high / 7.0, low / -8.0) };
    let [mut scales, mut inverses, mut zeros, mut errors, mut drifts] = [[0.0; CANDIDATES]; 5];
    for index in 0..CANDIDATES {
        let share = aim.shares[1] - (aim.shares[1] - aim.shares[0]) * index as f32 / (CANDIDATES - 1) as f32;
        scales[index] = T::round(larger(full * share, LEAST_SCALE));
        inverses[index] = 1.0 / scales[index];
        let centre = -0.5 - (low + high) * 0.5 * inverses[index];
        zeros[index] = if asymmetric { clamp(centre, -8.0, 7.0) + ROUNDER - ROUNDER } else { 0.0 };
    }
    // Misses are counted in steps of each grid.
    for (value, cost) in values.iter().zip(costs) {
        for index in 0..CANDIDATES {
            let steps = value * inverses[index] + zeros[index];
            let miss = (clamp(steps, -8.0, 7.0) + ROUNDER - ROUNDER) - steps;
            errors[index] += cost * miss * miss;
            drifts[index] += value * miss;
        }
    }
    let shrinkage = aim.shrinkage / larger(sum_of_squares(values), 1e-30);
    let (mut best, mut least) = (0, f32::INFINITY);
    for index in 0..CANDIDATES {
        let step = scales[index] * inverses[0];
        let error = (errors[index] + shrinkage * drifts[index] * drifts[index]) * step * step;
        if error < least {
            (best, least) = (index, error);
        }
    }
    Grid { scale: scales[best], zero: zeros[best] }
}
