//! MXFP4 and MXFP8: groups of 32 under a power of two, which is stored as its exponent byte.

use super::{Float, ceil_power_of_two, e2m1, e4m3, larger, pack_nibbles};
use crate::quant::Exponent;
use crate::quant::codec::MX_GROUP;
use crate::tensor::Scratch;

/// Encodes whole rows as E2M1, two to a byte. Returns whether every weight was finite.
#[inline(always)]
pub fn encode_fp4<T: Float>(
    rule: Exponent,
    weights: &[T],
    columns: usize,
    packed: &mut [u8],
    exponents: &mut [u8],
) -> bool {
    let mut codes = Scratch::<u8>::new(columns);
    let outputs = packed.chunks_exact_mut(columns / 2).zip(exponents.chunks_exact_mut(columns / MX_GROUP));
    let mut finite = true;
    for (row, (packed, exponents)) in weights.chunks_exact(columns).zip(outputs) {
        finite &= encode_row(rule, e2m1::LARGEST, e2m1::code, row, &mut codes, exponents);
        pack_nibbles(&codes, packed);
    }
    finite
}

/// Encodes whole rows as E4M3. Returns whether every weight was finite.
#[inline(always)]
pub fn encode_fp8<T: Float>(weights: &[T], columns: usize, codes: &mut [u8], exponents: &mut [u8]) -> bool {
    let outputs = codes.chunks_exact_mut(columns).zip(exponents.chunks_exact_mut(columns / MX_GROUP));
    let mut finite = true;
    for (row, (codes, exponents)) in weights.chunks_exact(columns).zip(outputs) {
        finite &= encode_row(Exponent::Nearest, e4m3::LARGEST, e4m3::code, row, codes, exponents);
    }
    finite
}

/// `largest` is the largest value that `code` has a code for.
#[inline(always)]
fn encode_row<T: Float>(
    rule: Exponent,
    largest: f32,
    code: impl Fn(f32) -> u8,
    row: &[T],
    codes: &mut [u8],
    exponents: &mut [u8],
) -> bool {
    let row = row.as_chunks::<MX_GROUP>().0;
    let mut finite = true;
    for (values, exponent) in row.iter().zip(&mut *exponents) {
        let amax = T::amax(values);
        finite &= amax.is_finite();
        let biased = match rule {
            Exponent::Covering => {
                ceil_power_of_two(larger(amax / largest, f32::MIN_POSITIVE)).to_bits() >> 23
            }
            Exponent::Nearest => {
                let headroom = (largest.to_bits() >> 23) - 127;
                ((amax.to_bits() + (1 << 21)) >> 23).saturating_sub(headroom)
            }
        };
        *exponent = biased.min(253) as u8;
    }
    // compressed-tensors adds a zero point of 0, which takes the sign from -0. Adding -0 changes nothing.
    let zero = if rule == Exponent::Nearest { 0.0 } else { -0.0 };
    for ((codes, values), exponent) in
        codes.as_chunks_mut::<MX_GROUP>().0.iter_mut().zip(row).zip(&*exponents)
    {
        let inverse = f32::from_bits((254 - u32::from(*exponent)) << 23);
        for (out, value) in codes.iter_mut().zip(values) {
            *out = code(value.widen() * inverse + zero);
        }
    }
    finite
}
