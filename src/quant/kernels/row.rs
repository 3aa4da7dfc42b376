//! One row of codes to values.

use std::ops::Range;

use half::bf16;

use super::{Float, e2m1, e4m3};

/// What a code stands for, before its scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    /// A nibble, less 8.
    Int4,
    /// A byte, less 128.
    PackedInt8,
    Int8,
    E4M3,
    E2M1,
}

impl Code {
    /// compressed-tensors' `type` and `num_bits`.
    pub fn kind_and_bits(self) -> (&'static str, usize) {
        match self {
            Self::Int4 => ("int", 4),
            Self::Int8 | Self::PackedInt8 => ("int", 8),
            Self::E4M3 => ("float", 8),
            Self::E2M1 => ("float", 4),
        }
    }

    pub fn per_byte(self) -> usize {
        if matches!(self, Self::Int4 | Self::E2M1) { 2 } else { 1 }
    }
}

/// Neighbouring columns that share a scale, and which one it is.
pub type Run = (Range<usize>, usize);

/// The scales and zero points of a row's groups, and the columns of each.
pub struct Row<'a> {
    pub runs: &'a [Run],
    pub scales: &'a [f32],
    pub zeros: &'a [i32],
}

impl Row<'_> {
    /// Decodes codes that have a byte each.
    #[inline(always)]
    pub fn decode(&self, code: Code, codes: &[u8], values: &mut [f32]) {
        match code {
            Code::Int4 | Code::PackedInt8 => {
                self.each(codes, values, |code, zero| (i32::from(code) - zero) as f32)
            }
            Code::Int8 => self.each(codes, values, |code, zero| (i32::from(code as i8) - zero) as f32),
            Code::E4M3 => self.each(codes, values, |code, _| e4m3::value(code)),
            Code::E2M1 => self.each(codes, values, |code, _| e2m1::value(code)),
        }
    }

    /// The usual case: codes of four bits or FP8, as stored, in runs of even length, to bf16. Two
    /// values fill a 32-bit lane, so nothing has to cross lanes.
    #[inline(always)]
    pub fn decode_pairs(&self, code: Code, codes: &[u8], out: &mut [u8]) {
        let nibbles = |byte: &u8| [u32::from(*byte) & 15, u32::from(*byte) >> 4];
        match code {
            Code::Int4 => self.each_pair(codes, out, |byte, zero| {
                let [even, odd] = nibbles(byte);
                [(even as i32 - zero) as f32, (odd as i32 - zero) as f32]
            }),
            Code::E2M1 => self.each_pair(codes, out, |byte, _| {
                let [even, odd] = nibbles(byte);
                [e2m1::value(even as u8), e2m1::value(odd as u8)]
            }),
            _ => self.each_pair(codes.as_chunks().0, out, |pair, _| e4m3::values(*pair)),
        }
    }

    #[inline(always)]
    fn each(&self, codes: &[u8], values: &mut [f32], value: impl Fn(u8, i32) -> f32) {
        for (run, group) in self.runs {
            let (scale, zero) = (self.scales[*group], self.zeros[*group]);
            for (out, code) in values[run.clone()].iter_mut().zip(&codes[run.clone()]) {
                *out = value(*code, zero) * scale;
            }
        }
    }

    #[inline(always)]
    fn each_pair<P>(&self, pairs: &[P], out: &mut [u8], values: impl Fn(&P, i32) -> [f32; 2]) {
        let out = out.as_chunks_mut::<4>().0;
        for (run, group) in self.runs {
            let (scale, zero, run) = (self.scales[*group], self.zeros[*group], run.start / 2..run.end / 2);
            let (out, pairs) = (&mut out[run.clone()], &pairs[run]);
            for index in 0..out.len() {
                let [even, odd] = values(&pairs[index], zero);
                out[index] = (bf16::round(even * scale).to_bits() >> 16 | bf16::round(odd * scale).to_bits())
                    .to_le_bytes();
            }
        }
    }
}
