//! FP8 E4M3: bias 7, largest value 448, no infinities.

use super::{Float, ceil_power_of_two, larger, power_of_two, smaller};
use crate::quant::Fp8;
use crate::tensor::DType;

pub const LARGEST: f32 = 448.0;

/// The nearest code, ties to even, saturating.
#[inline(always)]
pub fn code(value: f32) -> u8 {
    wide_code(value) as u8
}

#[inline(always)]
pub fn codes([even, odd]: [f32; 2]) -> [u8; 2] {
    ((wide_code(even) | wide_code(odd) << 8) as u16).to_le_bytes()
}

/// The code in the lowest 16 bits.
#[inline(always)]
fn wide_code(value: f32) -> u32 {
    let magnitude = smaller(value.abs(), LARGEST);
    // Adding 2^20 times its power of two leaves the magnitude in eighths of that in the low bits.
    // Subnormals have the steps of the lowest normal binade.
    let power = (magnitude.to_bits() & 0x7f80_0000).max(121 << 23);
    let eighths = (magnitude + f32::from_bits(power + (20 << 23))).to_bits();
    let code = eighths.wrapping_add(power >> 20).wrapping_sub(121 << 3);
    code | value.to_bits() >> 24 & 0x80
}

/// The value of any code but a NaN's.
#[inline(always)]
pub fn value(code: u8) -> f32 {
    value_of_top(u32::from(code) << 24)
}

#[inline(always)]
pub fn values(codes: [u8; 2]) -> [f32; 2] {
    let both = u32::from(u16::from_le_bytes(codes));
    [value_of_top(both << 24), value_of_top(both << 16)]
}

/// The value of the code in the highest byte.
#[inline(always)]
fn value_of_top(bits: u32) -> f32 {
    // Read as normal, a subnormal comes out halfway to 2^-6. This avoids slow f32 subnormals.
    let normal = f32::from_bits((bits >> 4 & 0x07f0_0000) + (120 << 23));
    f32::from_bits(smaller(normal, normal * 2.0 - power_of_two(-6)).to_bits() | bits & 0x8000_0000)
}

#[inline(always)]
pub fn has_nan(codes: &[u8]) -> bool {
    let mut largest = 0;
    for code in codes {
        largest = largest.max(code & 0x7f);
    }
    largest == 0x7f
}

/// The scale, as it is stored, of weights whose largest magnitude is `amax`.
#[inline(always)]
pub fn scale<T: Float>(fp8: Fp8, amax: f32) -> f32 {
    if fp8.power_of_two {
        return ceil_power_of_two(larger(amax, 1e-4) / LARGEST);
    }
    let floor = if T::DTYPE == DType::BF16 { T::round(1e-12) } else { 1e-12 };
    // A product, not a quotient: that is what PyTorch computes on a GPU.
    let scale = larger(amax, floor) * (1.0 / LARGEST);
    match fp8.scale_dtype {
        DType::BF16 => <half::bf16 as Float>::round(scale),
        DType::F16 => <half::f16 as Float>::round(larger(scale, power_of_two(-14))),
        _ => scale,
    }
}

/// Encodes rows in blocks, ragged at the edges. Returns whether every weight was finite.
#[inline(always)]
pub fn encode_blocks<T: Float>(
    fp8: Fp8,
    weights: &[T],
    columns: usize,
    [height, width]: [usize; 2],
    codes: &mut [u8],
    scales: &mut [f32],
) -> bool {
    let outputs = codes.chunks_mut(height * columns).zip(scales.chunks_exact_mut(columns.div_ceil(width)));
    let mut finite = true;
    for (band, (codes, scales)) in weights.chunks(height * columns).zip(outputs) {
        scales.fill(0.0);
        for row in band.chunks_exact(columns) {
            for (values, amax) in row.chunks(width).zip(&mut *scales) {
                *amax = f32::from_bits(amax.to_bits().max(T::amax(values).to_bits()));
            }
        }
        for amax in &mut *scales {
            finite &= amax.is_finite();
            *amax = scale::<T>(fp8, *amax);
        }
        for (row, codes) in band.chunks_exact(columns).zip(codes.chunks_exact_mut(columns)) {
            for ((values, codes), scale) in row.chunks(width).zip(codes.chunks_mut(width)).zip(&*scales) {
                encode_scaled::<T, f32>(values, *scale, codes);
            }
        }
    }
    finite
}

/// Encodes weights under one scale, with each quotient rounded to `Q` first.
#[inline(always)]
pub fn encode_scaled<T: Float, Q: Float>(weights: &[T], scale: f32, codes: &mut [u8]) {
    for (out, weight) in codes.iter_mut().zip(weights) {
        *out = code(Q::round(weight.widen() / scale));
    }
}
