//! The search for a group's INT4 grid.

use super::int4::{Grid, range};
use super::{Float, ROUNDER, clamp, larger};

/// Sums run in this many lanes on every CPU, so that their rounding is the same everywhere.
const LANES: usize = 8;

#[inline(always)]
fn error(values: &[f32], importance: Option<&[f32]>, grid: Grid) -> f32 {
    let (inverse, low, high) = (1.0 / grid.scale, -8.0 - grid.zero, 7.0 - grid.zero);
    let squared = |value: f32| {
        let miss = (clamp(value * inverse, low, high) + ROUNDER - ROUNDER) * grid.scale - value;
        miss * miss
    };
    let mut sums = [0.0; LANES];
    let (chunks, rest) = values.as_chunks::<LANES>();
    for (index, chunk) in chunks.iter().enumerate() {
        let weights = importance.map_or(&[1.0; LANES], |importance| &importance.as_chunks().0[index]);
        for lane in 0..LANES {
            sums[lane] += squared(chunk[lane]) * weights[lane];
        }
    }
    for (lane, value) in rest.iter().enumerate() {
        sums[lane] +=
            squared(*value) * importance.map_or(1.0, |importance| importance[chunks.len() * LANES + lane]);
    }
    ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
}

#[inline(always)]
pub fn grid<T: Float>(values: &[f32], importance: Option<&[f32]>, asymmetric: bool) -> Grid {
    let (low, high) = range(values);
    let full = if asymmetric { (high - low) / 15.0 } else { larger(high / 7.0, low / -8.0) };
    let (mut best, mut least) = (Grid { scale: T::round(full), zero: 0.0 }, f32::INFINITY);
    for step in 0..24 {
        let scale = T::round(larger(full * (1.06 - 0.0125 * step as f32), 1e-7));
        let centre = -0.5 - (low + high) * 0.5 / scale;
        let zero = if asymmetric { clamp(centre, -8.0, 7.0) + ROUNDER - ROUNDER } else { 0.0 };
        let error = error(values, importance, Grid { scale, zero });
        if error < least {
            (best, least) = (Grid { scale, zero }, error);
        }
    }
    best
}
