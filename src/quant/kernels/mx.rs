//! MXFP4 and MXFP8: groups of 32 under a power of two, which is stored as its exponent byte.

use super::{Float, ceil_power_of_two, e2m1, e4m3, group_amaxes, larger, spread};
use crate::quant::Exponent;
use crate::quant::codec::MX_GROUP;
use crate::tensor::Scratch;

/// Encodes whole rows as E2M1, two to a byte. Returns whether every weight was finite.
#[inline(always)]
pub fn encode_fp4<T: Float>(
    rule: Exponent,
    weights: &[T],
    columns: usize,
    codes: &mut [u8],
    exponents: &mut [u8],
) -> bool {
    encode(rule, e2m1::LARGEST, e2m1::codes, weights, columns, codes, exponents)
}

/// Encodes whole rows as E4M3. Returns whether every weight was finite.
#[inline(always)]
pub fn encode_fp8<T: Float>(weights: &[T], columns: usize, codes: &mut [u8], exponents: &mut [u8]) -> bool {
    encode(
        Exponent::Nearest,
        e4m3::LARGEST,
        e4m3::codes,
        weights,
        columns,
        codes.as_chunks_mut().0,
        exponents,
    )
}

/// `largest` is the largest value that `codes_of` has a code for.
#[inline(always)]
fn encode<T: Float, Pair>(
    rule: Exponent,
    largest: f32,
    codes_of: impl Fn([f32; 2]) -> Pair,
    weights: &[T],
    columns: usize,
    codes: &mut [Pair],
    exponents: &mut [u8],
) -> bool {
    let groups = columns / MX_GROUP;
    let (mut amaxes, mut factors) = (Scratch::<f32>::new(groups), Scratch::<f32>::new(columns / 2));
    let (amaxes, factors) = (&mut *amaxes, &mut *factors);
    // compressed-tensors adds a zero point of 0, which takes the sign from -0. Adding -0 changes nothing.
    let zero = if rule == Exponent::Nearest { 0.0 } else { -0.0 };
    let outputs = codes.chunks_exact_mut(columns / 2).zip(exponents.chunks_exact_mut(groups));
    let mut finite = true;
    for (row, (codes, exponents)) in weights.chunks_exact(columns).zip(outputs) {
        group_amaxes::<T, MX_GROUP>(row, amaxes);
        finite &= f32::amax(amaxes).is_finite();
        for (exponent, amax) in exponents.iter_mut().zip(&*amaxes) {
            *exponent = exponent_of(rule, largest, *amax);
        }
        let inverses = exponents.iter().map(|exponent| f32::from_bits((254 - u32::from(*exponent)) << 23));
        spread::<{ MX_GROUP / 2 }>(inverses, factors);
        for ((out, pair), factor) in codes.iter_mut().zip(row.as_chunks().0).zip(&*factors) {
            let [even, odd] = T::widen_pair(*pair);
            *out = codes_of([even * factor + zero, odd * factor + zero]);
        }
    }
    finite
}

#[inline(always)]
fn exponent_of(rule: Exponent, largest: f32, amax: f32) -> u8 {
    let biased = match rule {
        Exponent::Covering => ceil_power_of_two(larger(amax / largest, f32::MIN_POSITIVE)).to_bits() >> 23,
        Exponent::Nearest => {
            let headroom = (largest.to_bits() >> 23) - 127;
            ((amax.to_bits() + (1 << 21)) >> 23).saturating_sub(headroom)
        }
    };
    biased.min(253) as u8
}
