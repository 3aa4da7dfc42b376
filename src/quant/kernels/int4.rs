//! INT4 grids.

use super::{
    Float, ROUNDER, Target, clamp, larger, pack_nibbles, search, vectorized, with_float, with_target,
};
use crate::quant::{Int4, Method};
use crate::tensor::{DType, Scratch};

/// The 16 values of a group: `(code - 8 - zero) * scale`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Grid {
    pub scale: f32,
    /// A whole number in -8..=7.
    pub zero: f32,
}

impl Grid {
    /// The grid of least squared error, each value's weighed by its `importance`, with a scale
    /// that `dtype` holds.
    pub fn search(values: &[f32], importance: &[f32], asymmetric: bool, dtype: DType) -> Self {
        with_float!(dtype, T => with_target(#[inline(always)] |target| search::closest::<T>(target, values, importance, asymmetric)))
    }

    /// The nearest code, in 0..=15.
    #[inline(always)]
    pub fn code(self, value: f32) -> u8 {
        code(clamp(value / self.scale + self.zero, -8.0, 7.0))
    }

    #[inline(always)]
    pub fn value(self, code: u8) -> f32 {
        (f32::from(code) - 8.0 - self.zero) * self.scale
    }

    /// The zero point as it is stored.
    pub fn zero_code(self) -> u8 {
        code(self.zero)
    }
}

/// Rounds a number of steps in -8..=7, and adds 8.
#[inline(always)]
fn code(steps: f32) -> u8 {
    (steps + (ROUNDER + 8.0)).to_bits() as u8
}

/// The range of the values and zero.
#[inline(always)]
pub fn range<T: Float>(values: &[T]) -> (f32, f32) {
    // Negative floats are the largest as unsigned bits, and positive ones as signed bits.
    let (mut low, mut high) = (0x8000_0000u32, 0i32);
    for value in values {
        low = low.max(value.widen().to_bits());
        high = high.max(value.widen().to_bits() as i32);
    }
    (f32::from_bits(low), f32::from_bits(high as u32))
}

/// The scale is stored rounded, but divides unrounded.
#[inline(always)]
fn rtn<T: Float>(values: &[T], amax: f32, codes: &mut [u8]) -> Grid {
    let scale = larger(amax * (1.0 / 7.0), 1e-5);
    for (out, value) in codes.iter_mut().zip(values) {
        *out = code(value.widen() / scale);
    }
    Grid { scale: T::round(scale), zero: 0.0 }
}

/// compressed-tensors computes in the weight's own type, so every step is rounded to it.
#[inline(always)]
fn minmax<T: Float>(values: &[T], amax: f32, asymmetric: bool, codes: &mut [u8]) -> Grid {
    let (scale, zero) = if asymmetric {
        let (low, high) = range(values);
        let scale = T::round(T::round(high - low) / 15.0);
        let zero = if low == 0.0 && scale == 0.0 { 0.0 } else { T::round(-8.0 - T::round(low / scale)) };
        (scale, clamp(zero, -8.0, 7.0) + ROUNDER - ROUNDER)
    } else {
        (T::round(amax / 7.5), 0.0)
    };
    let scale = if scale == 0.0 { T::EPSILON } else { scale };
    for (out, value) in codes.iter_mut().zip(values) {
        *out = code(clamp(T::round(T::round(value.widen() / scale) + zero), -8.0, 7.0));
    }
    Grid { scale, zero }
}

#[inline(always)]
fn each_group<T: Float>(
    row: &[T],
    group: usize,
    codes: &mut [u8],
    grids: &mut [Grid],
    mut encode: impl FnMut(&[T], f32, &mut [u8]) -> Grid,
) -> bool {
    // Apart from the encoding, so that one group's divisions need not wait for its maximum.
    let mut finite = true;
    for (values, grid) in row.chunks_exact(group).zip(&mut *grids) {
        grid.scale = T::amax(values);
        finite &= grid.scale.is_finite();
    }
    let groups = row.chunks_exact(group).zip(codes.chunks_exact_mut(group)).zip(grids);
    for ((values, codes), grid) in groups {
        *grid = encode(values, grid.scale, codes);
    }
    finite
}

/// Encodes whole rows into equal shares of `packed`. Returns whether every weight was finite.
/// Only `mse` reads `importance`, which has a number for each column.
pub fn encode<T: Float>(
    int4: Int4,
    weights: &[T],
    columns: usize,
    importance: &[f32],
    packed: &mut [u8],
    grids: &mut [Grid],
) -> bool {
    let group = int4.group_of(columns);
    let mut codes = Scratch::<u8>::new(columns);
    let outputs =
        packed.chunks_exact_mut(columns.div_ceil(8) * 4).zip(grids.chunks_exact_mut(columns / group));
    let mut finite = true;
    for (row, (packed, grids)) in weights.chunks_exact(columns).zip(outputs) {
        let codes = &mut *codes;
        finite &= match int4.method {
            // Groups are too short for AVX-512, but for the 32 grids that a search tries on each value.
            Method::Rtn => vectorized(
                #[inline(always)]
                || rtn_row(row, group, codes, grids),
            ),
            Method::Minmax => vectorized(
                #[inline(always)]
                || {
                    each_group(
                        row,
                        group,
                        codes,
                        grids,
                        #[inline(always)]
                        |values, amax, codes| minmax(values, amax, int4.asymmetric, codes),
                    )
                },
            ),
            Method::Mse | Method::Gptq => with_target(
                #[inline(always)]
                |target| mse_row(target, row, importance, int4.asymmetric, codes, grids),
            ),
        };
        vectorized(
            #[inline(always)]
            || pack_nibbles(codes, packed),
        );
    }
    finite
}

#[inline(always)]
fn rtn_row<T: Float>(row: &[T], group: usize, codes: &mut [u8], grids: &mut [Grid]) -> bool {
    macro_rules! rtn {
        ($group:expr) => {
            each_group(
                row,
                $group,
                codes,
                grids,
                #[inline(always)]
                |values, amax, codes| rtn(values, amax, codes),
            )
        };
    }
    // Constant lengths unroll, which matters for groups this short.
    match group {
        32 => rtn!(32),
        64 => rtn!(64),
        128 => rtn!(128),
        _ => rtn!(group),
    }
}

#[inline(always)]
fn mse_row<T: Float>(
    target: Target,
    row: &[T],
    importance: &[f32],
    asymmetric: bool,
    codes: &mut [u8],
    grids: &mut [Grid],
) -> bool {
    let (mut wide, mut costs) = (Scratch::<f32>::new(row.len()), Scratch::new(row.len()));
    for (wide, value) in wide.iter_mut().zip(row) {
        *wide = value.widen();
    }
    search::without_data::<T>(target, &wide, importance, asymmetric, &mut costs, grids);
    let group = row.len() / grids.len();
    for ((codes, values), &mut grid) in codes.chunks_exact_mut(group).zip(wide.chunks_exact(group)).zip(grids)
    {
        for (out, value) in codes.iter_mut().zip(values) {
            *out = grid.code(*value);
        }
    }
    T::amax(row).is_finite()
}
