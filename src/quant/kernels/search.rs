//! The search for a group's INT4 grid.
//!
//! The least squared error is a poor aim: it clips the largest weights and shrinks the rest, and
//! models suffer more from that than from rounding. So `mse` weighs large weights more, and charges
//! for error along the group's own direction. Its constants were chosen by KL divergence.
//!
//! The codes depend on the last bit of each sum, so every sum keeps the order of the values.

use super::int4::{Grid, range};
use super::{Float, ROUNDER, SIDE_BY_SIDE, Target, clamp, larger, sums_of_squares};

/// Scales that are tried. They lie side by side in the vectors, so no sum depends on their width.
const CANDIDATES: usize = 32;
/// The least scale that float16 holds.
const LEAST_SCALE: f32 = 6e-8;
/// Values that are tested for clipping at once.
const BATCH: usize = 128;

/// A number for each candidate.
type Each = [f32; CANDIDATES];

struct Aim {
    /// The scales, as shares of the one that clips nothing.
    shares: Each,
    /// The cost of error along the values' own direction, beside that of any error.
    shrinkage: f32,
}

/// Even steps from the greatest share down to the least.
const fn shares(least: f32, greatest: f32) -> Each {
    let (mut shares, mut index) = ([0.0; CANDIDATES], 0);
    while index < CANDIDATES {
        shares[index] = greatest - (greatest - least) * index as f32 / (CANDIDATES - 1) as f32;
        index += 1;
    }
    shares
}

/// The grid of least squared error, each value's weighed by its `importance`.
#[inline(always)]
pub fn closest<T: Float>(target: Target, values: &[f32], importance: &[f32], asymmetric: bool) -> Grid {
    best::<T>(
        target,
        values,
        importance,
        asymmetric,
        Aim { shares: const { shares(0.77, 1.06) }, shrinkage: 0.0 },
    )
}

/// The grids of the `mse` method for the groups of a row. `costs` is working space of the row's length.
#[inline(always)]
pub fn without_data<T: Float>(
    target: Target,
    row: &[f32],
    importance: &[f32],
    asymmetric: bool,
    costs: &mut [f32],
    grids: &mut [Grid],
) {
    let group = row.len() / grids.len();
    let inputs = row.chunks(SIDE_BY_SIDE * group).zip(importance.chunks(SIDE_BY_SIDE * group));
    for ((values, importance), grids) in inputs.zip(grids.chunks_mut(SIDE_BY_SIDE)) {
        let sums = sums_of_squares(values, group, costs);
        let groups = values.chunks_exact(group).zip(importance.chunks_exact(group));
        for (((values, importance), squares), grid) in groups.zip(sums).zip(grids) {
            let mean_square = larger(squares / group as f32, f32::MIN_POSITIVE);
            for ((cost, value), importance) in costs.iter_mut().zip(values).zip(importance) {
                *cost = importance * (0.5 + 0.5 * value * value / mean_square).sqrt();
            }
            let aim = Aim { shares: const { shares(0.85, 1.16) }, shrinkage: 8.0 / larger(squares, 1e-30) };
            *grid = best::<T>(target, values, costs, asymmetric, aim);
        }
    }
}

#[inline(always)]
fn best<T: Float>(target: Target, values: &[f32], costs: &[f32], asymmetric: bool, aim: Aim) -> Grid {
    match asymmetric {
        true => Candidates::<true>::new::<T>(values, &aim).best(target, values, costs, &aim),
        false => Candidates::<false>::new::<T>(values, &aim).best(target, values, costs, &aim),
    }
}

/// The grids that are tried on one group.
struct Candidates<const ASYMMETRIC: bool> {
    scales: Each,
    inverses: Each,
    zeros: Each,
}

impl<const ASYMMETRIC: bool> Candidates<ASYMMETRIC> {
    #[inline(always)]
    fn new<T: Float>(values: &[f32], aim: &Aim) -> Self {
        let (low, high) = range(values);
        let full = if ASYMMETRIC { high / 15.0 - low / 15.0 } else { larger(high / 7.0, low / -8.0) };
        let [mut scales, mut inverses, mut zeros] = [[0.0; CANDIDATES]; 3];
        for index in 0..CANDIDATES {
            scales[index] = T::round(larger(full * aim.shares[index], LEAST_SCALE));
            inverses[index] = 1.0 / scales[index];
            if ASYMMETRIC {
                let centre = -0.5 - (low + high) * 0.5 * inverses[index];
                zeros[index] = clamp(centre, -8.0, 7.0) + ROUNDER - ROUNDER;
            }
        }
        Self { scales, inverses, zeros }
    }

    #[inline(always)]
    fn best(&self, target: Target, values: &[f32], costs: &[f32], aim: &Aim) -> Grid {
        let [errors, drifts] = self.misses(target, values, costs);
        // No error is negative, so they order as their bits do. The first wins a tie, and a NaN never wins.
        let mut least = u64::from(f32::INFINITY.to_bits()) << 32;
        for index in 0..CANDIDATES {
            let step = self.scales[index] * self.inverses[0];
            let error = (errors[index] + aim.shrinkage * drifts[index] * drifts[index]) * step * step;
            least = least.min(u64::from(error.to_bits()) << 32 | index as u64);
        }
        let best = least as usize % CANDIDATES;
        Grid { scale: self.scales[best], zero: self.zeros[best] }
    }

    /// The sums of each miss squared times its cost, and of each miss times its value. Misses are
    /// counted in steps of each grid.
    #[inline(always)]
    fn misses(&self, target: Target, values: &[f32], costs: &[f32]) -> [Each; 2] {
        let (low, high) = self.unclipped();
        let [mut errors, mut drifts] = [[0.0; CANDIDATES]; 2];
        let mut are_inside = [false; BATCH];
        for (values, costs) in values.chunks(BATCH).zip(costs.chunks(BATCH)) {
            for (is_inside, value) in are_inside.iter_mut().zip(values) {
                *is_inside = (low < *value) & (*value < high);
            }
            for ((value, cost), is_inside) in values.iter().zip(costs).zip(&are_inside) {
                let mut steps = self.inverses;
                for (step, zero) in steps.iter_mut().zip(&self.zeros) {
                    *step = if ASYMMETRIC { value * *step + zero } else { value * *step };
                }
                // No grid clips any but a group's largest few values, and the others take far less work.
                let misses = if *is_inside { target.remainders(steps) } else { clipped_remainders(steps) };
                for index in 0..CANDIDATES {
                    errors[index] += cost * misses[index] * misses[index];
                    drifts[index] += value * misses[index];
                }
            }
        }
        [errors, drifts]
    }

    /// Between these, a value rounds to a code of every grid.
    #[inline(always)]
    fn unclipped(&self) -> (f32, f32) {
        let (mut below, mut above) = (u32::MAX, u32::MAX);
        for (scale, zero) in self.scales.iter().zip(&self.zeros) {
            below = below.min(((8.49 + zero) * scale).to_bits());
            above = above.min(((7.49 - zero) * scale).to_bits());
        }
        (-f32::from_bits(below), f32::from_bits(above))
    }
}

/// Each number of steps, less the nearest one that has a code.
#[inline(always)]
fn clipped_remainders(mut steps: Each) -> Each {
    for step in &mut steps {
        *step -= clamp(*step, -8.0, 7.0) + ROUNDER - ROUNDER;
    }
    steps
}
