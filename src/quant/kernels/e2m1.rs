//! FP4 E2M1: a sign, and 0, 0.5, 1, 1.5, 2, 3, 4 or 6.

use super::smaller;

pub const LARGEST: f32 = 6.0;

/// The nearest code, ties to even, saturating.
#[inline(always)]
pub fn code(value: f32) -> u8 {
    wide_code(value) as u8
}

/// The codes of two values, the even one low.
#[inline(always)]
pub fn codes([even, odd]: [f32; 2]) -> u8 {
    (wide_code(even) | wide_code(odd) << 4) as u8
}

/// The code in the lowest byte. The rounding works as E4M3's does.
#[inline(always)]
fn wide_code(value: f32) -> u32 {
    let magnitude = smaller(value.abs(), LARGEST);
    let power = (magnitude.to_bits() & 0x7f80_0000).max(127 << 23);
    let halves = (magnitude + f32::from_bits(power + (22 << 23))).to_bits();
    halves.wrapping_add(power >> 22).wrapping_sub(127 << 1) | value.to_bits() >> 28 & 8
}

/// The value of the nearest code, for a magnitude of at most 6.
#[inline(always)]
pub fn nearest(magnitude: f32) -> f32 {
    let power = (magnitude.to_bits() & 0x7f80_0000).max(127 << 23);
    let shift = f32::from_bits(power + (22 << 23));
    (magnitude + shift) - shift
}

#[inline(always)]
pub fn value(code: u8) -> f32 {
    let code = u32::from(code);
    let normal = f32::from_bits(((code & 7) << 22) + (126 << 23));
    f32::from_bits(smaller(normal, normal * 2.0 - 1.0).to_bits() | (code & 8) << 28)
}
