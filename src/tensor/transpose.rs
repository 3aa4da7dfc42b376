//! Transposes 2-byte elements in blocks of 8 x 8, with the SSE2 that every x86-64 has.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::copy::Loop;

type Element = [u8; 2];

/// As [`super::copy`]'s portable form: `TO` and `FROM` are 1, or 2 where a side is interleaved.
pub(super) fn blocks<const TO: usize, const FROM: usize>(
    to: &mut [Element],
    from: &[Element],
    across: Loop,
    down: Loop,
) {
    // SAFETY: SSE2 is part of x86-64.
    unsafe { with_sse2::<TO, FROM>(to, from, across, down) }
}

#[target_feature(enable = "sse2")]
fn with_sse2<const TO: usize, const FROM: usize>(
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
                    _mm_prefetch::<_MM_HINT_T1>(
                        to.as_ptr().wrapping_add(later * down.to + column * TO).cast(),
                    );
                }
            }
            let mut lines = [_mm_setzero_si128(); 8];
            for (index, line) in lines.iter_mut().enumerate() {
                *line = load::<FROM>(&from[(column + index) * across.from + row * FROM..][..7 * FROM + 1]);
            }
            // Three perfect shuffles of 8 lines are a transpose.
            for _ in 0..3 {
                let before = lines;
                for index in 0..4 {
                    lines[2 * index] = _mm_unpacklo_epi16(before[index], before[index + 4]);
                    lines[2 * index + 1] = _mm_unpackhi_epi16(before[index], before[index + 4]);
                }
            }
            for (index, line) in lines.into_iter().enumerate() {
                store::<TO>(&mut to[(row + index) * down.to + column * TO..][..7 * TO + 1], line);
            }
        }
    }
}

#[inline]
fn vector(elements: &[Element]) -> __m128i {
    bytemuck::pod_read_unaligned(elements[..8].as_flattened())
}

/// Of 15 elements, the even ones are the even lanes of the first 8 and the odd lanes of the last 8.
#[inline]
#[target_feature(enable = "sse2")]
fn load<const STEP: usize>(from: &[Element]) -> __m128i {
    if STEP == 1 {
        return vector(from);
    }
    let first = _mm_srai_epi32::<16>(_mm_slli_epi32::<16>(vector(from)));
    _mm_packs_epi32(first, _mm_srai_epi32::<16>(vector(&from[7..])))
}

#[inline]
#[target_feature(enable = "sse2")]
fn store<const STEP: usize>(to: &mut [Element], line: __m128i) {
    if STEP == 1 {
        return to.copy_from_slice(&cast::<_, [Element; 8]>(line));
    }
    let (zero, even) = (_mm_setzero_si128(), _mm_set1_epi32(0xffff));
    let first = _mm_or_si128(_mm_andnot_si128(even, vector(to)), _mm_unpacklo_epi16(line, zero));
    let last = _mm_or_si128(_mm_and_si128(even, vector(&to[7..])), _mm_unpackhi_epi16(zero, line));
    to[..8].copy_from_slice(&cast::<_, [Element; 8]>(first));
    to[7..].copy_from_slice(&cast::<_, [Element; 8]>(last));
}
