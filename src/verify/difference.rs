//! How two tensors differ, gathered tile by tile.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::allowance::{Allowance, Excess, Fit};
use super::tiles::reduce;
use crate::context::Progress;
use crate::engine::Tiling;
use crate::error::Result;
use crate::tensor::{DType, Scratch, Tensor, to_f32, widely_vectorized};

/// Elements widened at a time, so that they stay in the first-level cache.
const BATCH: usize = 2048;
const LANES: usize = 32;

/// Two tensors of one shape, and how far the second may lie from the first.
#[derive(Clone)]
pub struct Pair {
    pub original: Tensor,
    pub derived: Tensor,
    pub allowance: Allowance,
}

/// One place in both tensors.
#[derive(Clone, Copy, Debug)]
pub struct Element {
    /// In row-major order.
    pub index: usize,
    pub original: f32,
    pub derived: f32,
}

/// Sums over a pair, or over a part of it.
#[derive(Clone, Debug, Default)]
pub struct Difference {
    pub differing: usize,
    pub first: Option<Element>,
    /// The index of the last element that differs.
    pub last: usize,
    /// How many bits differ, in the stored type or, if there are two, in one that holds both.
    pub bits: usize,
    pub largest_error: f32,
    pub original_squares: f64,
    pub error_squares: f64,
    /// The sum of the errors, and of each times the original.
    pub shift: f64,
    pub stretch: f64,
    /// NaNs and infinities in the original and in the derived tensor.
    pub non_finite: [usize; 2],
    /// Zero where one side's values are the other's in any order, and almost never otherwise.
    pub imbalance: u64,
    pub excess: Excess,
}

impl Difference {
    /// The norm of the error over that of the original. It is infinite where that is undefined.
    pub fn relative_error(&self) -> f64 {
        match (self.error_squares / self.original_squares).sqrt() {
            _ if self.differing == 0 || self.error_squares == 0.0 => 0.0,
            ratio if ratio.is_nan() => f64::INFINITY,
            ratio => ratio,
        }
    }

    /// The factor that brings the original nearest to the derived tensor.
    pub fn slope(&self) -> f64 {
        1.0 + self.stretch / self.original_squares
    }

    fn of_parts(parts: Vec<Self>) -> Self {
        parts.into_iter().fold(Self::default(), Self::then)
    }

    /// These sums and those of a later part.
    pub fn then(self, later: Self) -> Self {
        Self {
            differing: self.differing + later.differing,
            first: self.first.or(later.first),
            last: self.last.max(later.last),
            bits: self.bits + later.bits,
            largest_error: self.largest_error.max(later.largest_error),
            original_squares: self.original_squares + later.original_squares,
            error_squares: self.error_squares + later.error_squares,
            shift: self.shift + later.shift,
            stretch: self.stretch + later.stretch,
            non_finite: [0, 1].map(|side| self.non_finite[side] + later.non_finite[side]),
            imbalance: self.imbalance.wrapping_add(later.imbalance),
            excess: self.excess.then(later.excess),
        }
    }
}

impl Pair {
    /// Whether the tensors agree within the allowance. Reading stops where one element shows that they do not.
    pub fn fits(&self) -> Result<bool> {
        let is_refuted = AtomicBool::new(false);
        let look = |_, elements| {
            if is_refuted.load(Relaxed) {
                return Ok(Difference::default());
            }
            let part = self.compare(elements)?;
            is_refuted.fetch_or(self.allowance.is_refuted_by(&part), Relaxed);
            Ok(part)
        };
        let whole = reduce(&[self.tiling()], &|_, _| {}, look, |_, tiles| Difference::of_parts(tiles))?;
        Ok(self.allowance.fit(&whole[0]) != Fit::Beyond)
    }

    /// For a small piece of two tensors: whether it shows that they do not agree.
    pub fn refutes(&self) -> Result<bool> {
        Ok(self.allowance.is_refuted_by(&self.compare(0..self.original.elements())?))
    }

    fn tiling(&self) -> Tiling {
        Tiling::of(&[self.original.clone(), self.derived.clone()], self.unit())
    }

    /// Tiles hold whole multiples of this many elements.
    fn unit(&self) -> usize {
        match self.allowance {
            Allowance::Quantized(_) => self.original.shape().last().map_or(1, |&row| row.max(1)),
            _ => BATCH,
        }
    }

    pub fn compare(&self, elements: Range<usize>) -> Result<Difference> {
        let read = |tensor| read(tensor, &elements);
        let (original, derived) = (read(&self.original)?, read(&self.derived)?);
        let dtypes = [self.original.dtype(), self.derived.dtype()];
        let alike = dtypes[0] == dtypes[1];
        let mut whole = Difference::default();
        let base =
            self.allowance.base().map(|base| read(base).map(|bytes| (base.dtype(), bytes))).transpose()?;
        let step = self.unit();
        let mut buffers = [(); 3].map(|()| Scratch::<f32>::new(step));
        for start in (0..elements.len()).step_by(step) {
            let len = step.min(elements.len() - start);
            let within = |dtype: DType| start * dtype.size()..(start + len) * dtype.size();
            let bytes = [&original[within(dtypes[0])], &derived[within(dtypes[1])]];
            let [ours, theirs, before] = buffers.each_mut().map(|buffer| &mut buffer[..len]);
            widen(dtypes[0], bytes[0], ours)?;
            if alike && bytes[0] == bytes[1] {
                let (squares, non_finite) = squares(ours);
                whole.original_squares += squares;
                whole.non_finite = whole.non_finite.map(|count| count + non_finite);
                continue;
            }
            widen(dtypes[1], bytes[1], theirs)?;
            let first = elements.start + start;
            let mut part = sums(ours, theirs);
            if alike {
                locate(&mut part, bytes, dtypes[0].size(), first, [ours, theirs]);
            } else if dtypes.iter().all(|dtype| DType::F32.holds(*dtype)) {
                let widened = [&*ours, &*theirs].map(bytemuck::cast_slice);
                locate(&mut part, widened, size_of::<f32>(), first, [ours, theirs]);
            } else {
                let exact =
                    [0, 1].map(|side| exact_values(dtypes[side], bytes[side], [&*ours, &*theirs][side]));
                let exact = exact.each_ref().map(|values| bytemuck::cast_slice(values));
                locate(&mut part, exact, size_of::<Exact>(), first, [ours, theirs]);
            }
            if let Some((dtype, bytes)) = &base {
                widen(*dtype, &bytes[within(*dtype)], before)?;
            }
            if part.differing > 0 {
                part.excess = self.allowance.excess(first, ours, theirs, before, dtypes);
            }
            whole = whole.then(part);
        }
        Ok(whole)
    }
}

pub fn measure(pairs: &[Pair], progress: &Progress) -> Result<Vec<Difference>> {
    let tilings: Vec<Tiling> = pairs.iter().map(Pair::tiling).collect();
    let look = |index: usize, elements| pairs[index].compare(elements);
    reduce(&tilings, progress, look, |_, tiles| Difference::of_parts(tiles))
}

/// The NaNs and infinities among some elements of a tensor.
#[derive(Default)]
pub struct NonFinite {
    pub count: usize,
    /// In row-major order.
    pub first: Option<usize>,
}

pub fn non_finite(tensor: &Tensor, elements: Range<usize>) -> Result<NonFinite> {
    let (size, bytes) = (tensor.dtype().size(), read(tensor, &elements)?);
    let (mut found, mut buffer) = (NonFinite::default(), [0.0; BATCH]);
    for (bytes, start) in bytes.chunks(BATCH * size).zip(elements.step_by(BATCH)) {
        let values = &mut buffer[..bytes.len() / size];
        widen(tensor.dtype(), bytes, values)?;
        let (_, count) = squares(values);
        if count > 0 && found.first.is_none() {
            found.first = values.iter().position(|value| !value.is_finite()).map(|at| start + at);
        }
        found.count += count;
    }
    Ok(found)
}

/// The bytes of some consecutive elements.
pub fn read(tensor: &Tensor, elements: &Range<usize>) -> Result<Scratch<u8>> {
    let mut bytes = Scratch::new(elements.len() * tensor.dtype().size());
    tensor.fill_flat(elements.start, &mut bytes)?;
    Ok(bytes)
}

/// Floats as their values; integers and quantized codes as numbers, NaN where the code means that.
fn widen(dtype: DType, bytes: &[u8], out: &mut [f32]) -> Result<()> {
    if dtype.is_float() {
        return to_f32(dtype, bytes, out);
    }
    for (value, bytes) in out.iter_mut().zip(bytes.chunks_exact(dtype.size())) {
        *value = match (dtype, bytes[0]) {
            (DType::F8E4M3, 0x7f | 0xff) | (DType::F8E5M2, 0x7c..=0x7f | 0xfc..) | (DType::F8E8M0, 0xff) => {
                f32::NAN
            }
            _ => integer(dtype, bytes) as f32,
        };
    }
    Ok(())
}

/// One element that is no float.
fn integer(dtype: DType, bytes: &[u8]) -> i128 {
    let bits = bytes.iter().rfold(0, |number, &byte| number << 8 | i128::from(byte));
    let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    let unused = if is_signed { 128 - 8 * bytes.len() } else { 0 };
    bits << unused >> unused
}

/// The bits of the nearest f64, and what that leaves over: equal for equal values of any two types.
type Exact = [u64; 2];

/// For types that f32 does not hold. `widened` is what [`widen`] made of the bytes.
fn exact_values(dtype: DType, bytes: &[u8], widened: &[f32]) -> Vec<Exact> {
    let exact = |(bytes, &widened): (&[u8], &f32)| match dtype {
        DType::F64 => [integer(dtype, bytes) as u64, 0],
        _ if dtype.is_float() => [f64::from(widened).to_bits(), 0],
        // A code without its scale is no number, so it equals nothing of another type.
        DType::F8E4M3 | DType::F8E5M2 | DType::F8E8M0 => [bytes[0].into(), (dtype as u64) << 32],
        _ => {
            let value = integer(dtype, bytes);
            [(value as f64).to_bits(), (value - value as f64 as i128) as u64]
        }
    };
    bytes.chunks_exact(dtype.size()).zip(widened).map(exact).collect()
}

/// The sum of the finite values' squares, and how many are not finite.
fn squares(values: &[f32]) -> (f64, usize) {
    widely_vectorized(
        #[inline(always)]
        move || {
            let (chunks, rest) = values.as_chunks::<LANES>();
            let mut lanes = [0.0f32; LANES];
            for chunk in chunks {
                for lane in 0..LANES {
                    lanes[lane] += chunk[lane] * chunk[lane];
                }
            }
            let sum = lanes.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>();
            if sum.is_finite() {
                return (sum.into(), 0);
            }
            let finite = || values.iter().filter(|value| value.is_finite());
            (finite().map(|&value| f64::from(value).powi(2)).sum(), values.len() - finite().count())
        },
    )
}

/// Sums a term of each pair of values, in an order that the compiler can vectorise.
#[inline(always)]
pub fn sum_pairs(ours: &[f32], theirs: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    sum_pairs_by(
        ours,
        theirs,
        #[inline(always)]
        |ours, theirs| [term(ours, theirs)],
    )[0]
}

/// The same for several terms at once, so that one sum's additions fill the waits of another's.
#[inline(always)]
fn sum_pairs_by<const N: usize>(
    ours: &[f32],
    theirs: &[f32],
    terms: impl Fn(f64, f64) -> [f64; N],
) -> [f64; N] {
    let ((ours, our_rest), (theirs, their_rest)) = (ours.as_chunks::<8>(), theirs.as_chunks::<8>());
    let mut lanes = [[0.0; 8]; N];
    for (ours, theirs) in ours.iter().zip(theirs) {
        for (index, lanes) in lanes.iter_mut().enumerate() {
            for lane in 0..8 {
                lanes[lane] += terms(ours[lane].into(), theirs[lane].into())[index];
            }
        }
    }
    let mut sums = [0.0; N];
    for (index, sum) in sums.iter_mut().enumerate() {
        for lane in lanes[index] {
            *sum += lane;
        }
        for (&ours, &theirs) in our_rest.iter().zip(their_rest) {
            *sum += terms(ours.into(), theirs.into())[index];
        }
    }
    sums
}

/// The largest magnitude. A NaN counts as infinite.
#[inline(always)]
pub fn largest(values: impl Iterator<Item = f32>) -> f32 {
    let mut bits = 0;
    for value in values {
        bits = value.abs().to_bits().max(bits);
    }
    f32::from_bits(bits.min(f32::INFINITY.to_bits()))
}

fn sums(ours: &[f32], theirs: &[f32]) -> Difference {
    let (original_squares, non_finite) = squares(ours);
    let non_finite = [non_finite, squares(theirs).1];
    widely_vectorized(
        #[inline(always)]
        move || {
            let [error_squares, shift, stretch] = sum_pairs_by(
                ours,
                theirs,
                #[inline(always)]
                |ours, theirs| {
                    let error = theirs - ours;
                    [error * error, error, error * ours]
                },
            );
            Difference {
                largest_error: largest(ours.iter().zip(theirs).map(|(ours, theirs)| theirs - ours)),
                original_squares,
                error_squares,
                shift,
                stretch,
                non_finite,
                imbalance: checksum(ours).wrapping_sub(checksum(theirs)),
                ..Difference::default()
            }
        },
    )
}

/// A sum of hashes, which does not depend on the order of the values.
#[inline(always)]
fn checksum(values: &[f32]) -> u64 {
    let mut sum = 0u64;
    for value in values {
        let bits = value.to_bits().rotate_left(16).wrapping_mul(0x9e37_79b1);
        sum = sum.wrapping_add(u64::from(bits ^ bits >> 15) * u64::from(bits | 1));
    }
    sum
}

/// Counts and finds the elements, of `size` bytes each, that differ.
fn locate(part: &mut Difference, bytes: [&[u8]; 2], size: usize, start: usize, values: [&[f32]; 2]) {
    let pairs = || bytes[0].iter().zip(bytes[1]);
    let differs = |(ours, theirs)| ours != theirs;
    let (Some(first), Some(last)) = (pairs().position(differs), pairs().rposition(differs)) else {
        return;
    };
    let at = first / size;
    part.first = Some(Element { index: start + at, original: values[0][at], derived: values[1][at] });
    part.last = start + last / size;
    widely_vectorized(
        #[inline(always)]
        move || {
            part.bits = differing_bits(bytes);
            part.differing = match size {
                1 => differing::<1>(bytes),
                2 => differing::<2>(bytes),
                4 => differing::<4>(bytes),
                8 => differing::<8>(bytes),
                _ => differing::<{ size_of::<Exact>() }>(bytes),
            };
        },
    );
}

#[inline(always)]
fn differing<const SIZE: usize>([ours, theirs]: [&[u8]; 2]) -> usize {
    // A narrow count fills a vector with more elements.
    let mut count = 0u32;
    for (ours, theirs) in ours.as_chunks::<SIZE>().0.iter().zip(theirs.as_chunks::<SIZE>().0) {
        count += u32::from(ours != theirs);
    }
    count as usize
}

#[inline(always)]
fn differing_bits([ours, theirs]: [&[u8]; 2]) -> usize {
    let ((ours, our_rest), (theirs, their_rest)) = (ours.as_chunks(), theirs.as_chunks());
    let mut count = 0;
    for (ours, theirs) in ours.iter().zip(theirs) {
        count += (u64::from_ne_bytes(*ours) ^ u64::from_ne_bytes(*theirs)).count_ones() as usize;
    }
    for (ours, theirs) in our_rest.iter().zip(their_rest) {
        count += (ours ^ theirs).count_ones() as usize;
    }
    count
}
