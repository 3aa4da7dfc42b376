//! The arithmetic of quantizing, on slices.
//!
//! Each kernel is plain, nearly branch-free code that the compiler vectorises. It is built from one source for
//! the baseline instruction set and for wider ones, and all give the same bytes: Rust never fuses
//! or reorders float operations. Whatever a kernel calls must be `#[inline(always)]`, or it stays
//! on the baseline.

pub mod e2m1;
pub mod e4m3;
pub mod int4;
pub mod int8;
pub mod mx;
pub mod nvfp4;
pub mod row;
mod search;
#[cfg(test)]
mod tests;

use std::hint::black_box;

use bytemuck::Pod;
use half::{bf16, f16};

pub use self::int4::Grid;
pub use self::row::Code;
use crate::tensor::DType;
pub use crate::tensor::{Target, vectorized, widely_vectorized, with_target};

/// A type that weights are stored in.
pub trait Float: Pod + Send + Sync {
    const DTYPE: DType;
    const EPSILON: f32;

    /// Exact for finite values; others come out as some infinity or NaN.
    fn widen(self) -> f32;

    #[inline(always)]
    fn widen_pair([even, odd]: [Self; 2]) -> [f32; 2] {
        [even.widen(), odd.widen()]
    }

    /// The nearest value of this type, ties to even.
    fn round(value: f32) -> f32;

    /// The largest magnitude, which is not finite if any value is not.
    fn amax(values: &[Self]) -> f32;
}

/// Magnitudes order as their bits do, with infinity and NaN on top, and integer maxima vectorise.
#[inline(always)]
fn largest_half<T: Pod>(values: &[T]) -> u16 {
    let mut largest = 0;
    for bits in bytemuck::cast_slice::<T, u16>(values) {
        largest = largest.max(bits & 0x7fff);
    }
    largest
}

impl Float for bf16 {
    const DTYPE: DType = DType::BF16;
    const EPSILON: f32 = 1.0 / 128.0;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn widen_pair(pair: [Self; 2]) -> [f32; 2] {
        let both: u32 = bytemuck::cast(pair);
        [f32::from_bits(both << 16), f32::from_bits(both & 0xffff_0000)]
    }

    #[inline(always)]
    fn round(value: f32) -> f32 {
        let bits = value.to_bits();
        f32::from_bits(bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000)
    }

    #[inline(always)]
    fn amax(values: &[Self]) -> f32 {
        Self::from_bits(largest_half(values)).widen()
    }
}

impl Float for f16 {
    const DTYPE: DType = DType::F16;
    const EPSILON: f32 = 1.0 / 1024.0;

    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let normal = f32::from_bits(((bits & 0x7fff) << 13) + (112 << 23));
        let magnitude = smaller(normal, normal * 2.0 - power_of_two(-14));
        let magnitude = if bits & 0x7c00 == 0x7c00 { f32::INFINITY } else { magnitude };
        f32::from_bits(magnitude.to_bits() | (bits & 0x8000) << 16)
    }

    #[inline(always)]
    fn round(value: f32) -> f32 {
        // Adding 2^13 times the value's power of two leaves it 10 bits of fraction.
        let power = f32::from_bits(value.to_bits() & 0x7f80_0000);
        let shift = clamp(power, power_of_two(-14), 65536.0) * 8192.0;
        let rounded = (value.abs() + shift) - shift;
        if rounded > 65504.0 { f32::INFINITY } else { rounded }.copysign(value)
    }

    #[inline(always)]
    fn amax(values: &[Self]) -> f32 {
        Self::from_bits(largest_half(values)).widen()
    }
}

impl Float for f32 {
    const DTYPE: DType = DType::F32;
    const EPSILON: f32 = f32::EPSILON;

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn round(value: f32) -> f32 {
        value
    }

    #[inline(always)]
    fn amax(values: &[Self]) -> f32 {
        let mut largest = 0;
        for value in values {
            largest = largest.max(value.to_bits() & 0x7fff_ffff);
        }
        f32::from_bits(largest)
    }
}

/// Evaluates an expression with `$T` as the [`Float`] for a dtype; wider ones count as f32.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::tensor::DType::BF16 => {
                type $T = half::bf16;
                $body
            }
            $crate::tensor::DType::F16 => {
                type $T = half::f16;
                $body
            }
            _ => {
                type $T = f32;
                $body
            }
        }
    };
}

pub(super) use with_float;

/// Adding this to a small value rounds it to an integer, ties to even, in the sum's low bits.
const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
pub const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

/// The least power of two that is no smaller than a positive value.
#[inline(always)]
fn ceil_power_of_two(value: f32) -> f32 {
    f32::from_bits((value.to_bits() + 0x007f_ffff) & 0x7f80_0000)
}

// `f32::min` and `max` spend extra instructions on NaN, which is checked for apart.
#[inline(always)]
fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn clamp(value: f32, low: f32, high: f32) -> f32 {
    smaller(larger(value, low), high)
}

/// The largest magnitude of each group of a row.
#[inline(always)]
fn group_amaxes<T: Float, const GROUP: usize>(row: &[T], amaxes: &mut [f32]) {
    for (amax, values) in amaxes.iter_mut().zip(row.as_chunks::<GROUP>().0) {
        // Without this the compiler vectorises across the groups, at a quarter of the speed.
        black_box(());
        *amax = T::amax(values);
    }
}

/// How many sums are taken at once where each must be in order, so that no addition waits for the one before.
pub const SIDE_BY_SIDE: usize = 8;

/// The sum, in order, of the squares in each of up to [`SIDE_BY_SIDE`] runs of `len` values. `squares` is
/// working space of the values' length.
#[inline(always)]
pub fn sums_of_squares<T: Float>(values: &[T], len: usize, squares: &mut [f32]) -> [f32; SIDE_BY_SIDE] {
    for (square, value) in squares.iter_mut().zip(values) {
        *square = value.widen() * value.widen();
    }
    // Where there are fewer runs, the last is repeated.
    let last = values.len() - len;
    let runs: [&[f32]; SIDE_BY_SIDE] = std::array::from_fn(|index| &squares[last.min(index * len)..][..len]);
    let mut sums = [0.0; SIDE_BY_SIDE];
    for at in 0..len {
        for (sum, run) in sums.iter_mut().zip(runs) {
            *sum += run[at];
        }
    }
    sums
}

/// Gives each pair of columns its group's value. A loop over a whole row vectorises far better than one
/// over a short group, and a pair of 16-bit weights fills a lane.
#[inline(always)]
fn spread<const PAIRS: usize>(of_groups: impl Iterator<Item = f32>, pairs: &mut [f32]) {
    for (group, value) in pairs.as_chunks_mut::<PAIRS>().0.iter_mut().zip(of_groups) {
        *group = [value; PAIRS];
    }
}

/// Two codes to a byte, the even one low. Whatever of `out` is left over becomes zero.
#[inline(always)]
pub fn pack_nibbles(codes: &[u8], out: &mut [u8]) {
    let (pairs, odd) = codes.as_chunks::<2>();
    let (whole, rest) = out.split_at_mut(pairs.len());
    for (byte, pair) in whole.iter_mut().zip(pairs) {
        let both = u16::from_le_bytes(*pair);
        *byte = (both | both >> 4) as u8;
    }
    if !rest.is_empty() {
        rest.fill(0);
        rest[..odd.len()].copy_from_slice(odd);
    }
}

#[inline(always)]
pub fn unpack_nibbles(bytes: &[u8], codes: &mut [u8]) {
    for (pair, byte) in codes.as_chunks_mut::<2>().0.iter_mut().zip(bytes) {
        let byte = u16::from(*byte);
        *pair = ((byte | byte << 4) & 0x0f0f).to_le_bytes();
    }
}
