//! FP4 E2M1: a sign, and 0, 0.5, 1, 1.5, 2, 3, 4 or 6.

use super::{Float, ceil_power_of_two, larger, pack_nibbles, smaller};
use crate::quant::scheme::MX_GROUP;

/// The nearest code, ties to even, saturating. The rounding works as E4M3's does.
#[inline(always)]
pub fn code(value: f32) -> u8 {
    let magnitude = smaller(value.abs(), 6.0);
    let power = (magnitude.to_bits() & 0x7f80_0000).max(127 << 23);
    let halves = (magnitude + f32::from_bits(power + (22 << 23))).to_bits();
    let code = halves.wrapping_add(power >> 22).wrapping_sub(127 << 1);
    (code | value.to_bits() >> 28 & 8) as u8
}

#[inline(always)]
pub fn value(code: u8) -> f32 {
    let code = u32::from(code);
    let normal = f32::from_bits(((code & 7) << 22) + (126 << 23));
    f32::from_bits(smaller(normal, normal * 2.0 - 1.0).to_bits() | (code & 8) << 28)
}

/// Encodes groups of 32, each under the least power of two that clips nothing, stored as its
/// exponent byte. Returns whether every weight was finite.
#[inline(always)]
pub fn encode<T: Float>(weights: &[T], packed: &mut [u8], scales: &mut [u8]) -> bool {
    let outputs = packed.as_chunks_mut::<{ MX_GROUP / 2 }>().0.iter_mut().zip(scales);
    let mut finite = true;
    for (values, (packed, exponent)) in weights.as_chunks::<MX_GROUP>().0.iter().zip(outputs) {
        let amax = T::amax(values);
        finite &= amax.is_finite();
        let scale = ceil_power_of_two(larger(amax / 6.0, f32::MIN_POSITIVE));
        *exponent = (scale.to_bits() >> 23) as u8;
        let mut codes = [0; MX_GROUP];
        for (out, value) in codes.iter_mut().zip(values) {
            *out = code(value.widen() / scale);
        }
        pack_nibbles(&codes, packed);
    }
    finite
}
