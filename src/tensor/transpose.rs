//! Transposes 2-byte elements in blocks of 8 x 8, with the vectors that every x86-64 and aarch64 has.

#![allow(unsafe_code)]

use bytemuck::{Zeroable, cast};

#[cfg(target_arch = "aarch64")]
use self::neon::{Vector, interleave, merge, pick, prefetch};
#[cfg(target_arch = "x86_64")]
use self::sse2::{Vector, interleave, merge, pick, prefetch};
use super::copy::Loop;

type Element = [u8; 2];

/// As [`super::copy`]'s portable form: `TO` and `FROM` are 1, or 2 where a side is interleaved.
pub(super) fn blocks<const TO: usize, const FROM: usize>(
    to: &mut [Element],
    from: &[Element],
    across: Loop,
    down: Loop,
) {
    // SAFETY: SSE2 is part of x86-64, and NEON of aarch64.
    unsafe { with_vectors::<TO, FROM>(to, from, across, down) }
}

#[cfg_attr(target_arch = "x86_64", target_feature(enable = "sse2"))]
#[cfg_attr(target_arch = "aarch64", target_feature(enable = "neon"))]
fn with_vectors<const TO: usize, const FROM: usize>(
    to: &mut [Element],
    from: &[Element],
    across: Loop,
    down: Loop,
) {
    for row in (0..down.len / 8 * 8).step_by(8) {
        for column in (0..across.len / 8 * 8).step_by(8) {
            if (column * TO).is_multiple_of(32) {
                // The target's rows lie too far apart for the processor to foresee.
                for later in row + 8..row + 16 {
                    prefetch(to.as_ptr().wrapping_add(later * down.to + column * TO));
                }
            }
            let mut lines = [Vector::zeroed(); 8];
            for (index, line) in lines.iter_mut().enumerate() {
                *line = load::<FROM>(&from[(column + index) * across.from + row * FROM..][..7 * FROM + 1]);
            }
            // Three perfect shuffles of 8 lines are a transpose.
            for _ in 0..3 {
                let before = lines;
                for index in 0..4 {
                    [lines[2 * index], lines[2 * index + 1]] = interleave(before[index], before[index + 4]);
                }
            }
            for (index, line) in lines.into_iter().enumerate() {
                store::<TO>(&mut to[(row + index) * down.to + column * TO..][..7 * TO + 1], line);
            }
        }
    }
}

#[inline]
fn vector(elements: &[Element]) -> Vector {
    bytemuck::pod_read_unaligned(elements[..8].as_flattened())
}

/// Of 15 elements, the even ones are the even lanes of the first 8 and the odd lanes of the last 8.
#[inline]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "sse2"))]
#[cfg_attr(target_arch = "aarch64", target_feature(enable = "neon"))]
fn load<const STEP: usize>(from: &[Element]) -> Vector {
    if STEP == 1 { vector(from) } else { pick(vector(from), vector(&from[7..])) }
}

#[inline]
#[cfg_attr(target_arch = "x86_64", target_feature(enable = "sse2"))]
#[cfg_attr(target_arch = "aarch64", target_feature(enable = "neon"))]
fn store<const STEP: usize>(to: &mut [Element], line: Vector) {
    if STEP == 1 {
        return to.copy_from_slice(&cast::<_, [Element; 8]>(line));
    }
    let [first, last] = merge(line, vector(to), vector(&to[7..]));
    to[..8].copy_from_slice(&cast::<_, [Element; 8]>(first));
    to[7..].copy_from_slice(&cast::<_, [Element; 8]>(last));
}

#[cfg(target_arch = "x86_64")]
mod sse2 {
    use std::arch::x86_64::*;

    pub type Vector = __m128i;

    /// The lanes of the two in turn.
    #[inline]
    #[target_feature(enable = "sse2")]
    pub fn interleave(a: Vector, b: Vector) -> [Vector; 2] {
        [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)]
    }

    /// The even lanes of `first`, and then the odd lanes of `last`.
    #[inline]
    #[target_feature(enable = "sse2")]
    pub fn pick(first: Vector, last: Vector) -> Vector {
        _mm_packs_epi32(_mm_srai_epi32::<16>(_mm_slli_epi32::<16>(first)), _mm_srai_epi32::<16>(last))
    }

    /// `first` and `last` with `line` in the lanes that [`pick`] takes.
    #[inline]
    #[target_feature(enable = "sse2")]
    pub fn merge(line: Vector, first: Vector, last: Vector) -> [Vector; 2] {
        let (zero, even) = (_mm_setzero_si128(), _mm_set1_epi32(0xffff));
        [
            _mm_or_si128(_mm_andnot_si128(even, first), _mm_unpacklo_epi16(line, zero)),
            _mm_or_si128(_mm_and_si128(even, last), _mm_unpackhi_epi16(zero, line)),
        ]
    }

    #[inline]
    #[target_feature(enable = "sse2")]
    pub fn prefetch<T>(at: *const T) {
        _mm_prefetch::<_MM_HINT_T1>(at.cast());
    }
}

/// The same operations as for SSE2.
#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::*;

    pub type Vector = uint16x8_t;

    #[inline]
    #[target_feature(enable = "neon")]
    pub fn interleave(a: Vector, b: Vector) -> [Vector; 2] {
        [vzip1q_u16(a, b), vzip2q_u16(a, b)]
    }

    #[inline]
    #[target_feature(enable = "neon")]
    pub fn pick(first: Vector, last: Vector) -> Vector {
        vuzp1q_u16(first, vextq_u16::<1>(last, last))
    }

    #[inline]
    #[target_feature(enable = "neon")]
    pub fn merge(line: Vector, first: Vector, last: Vector) -> [Vector; 2] {
        let even = vreinterpretq_u16_u32(vdupq_n_u32(0xffff));
        let [low, high] = interleave(line, line);
        [vbslq_u16(even, low, first), vbslq_u16(even, last, high)]
    }

    /// Stable Rust has no such intrinsic for aarch64.
    #[inline]
    pub fn prefetch<T>(_: *const T) {}
}
