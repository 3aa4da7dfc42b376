//! Reads one tensor of several models side by side, in batches of f32 that stay in a core's cache.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::tensor::{Scratch, Tensor, to_f32, vectorized};

const BATCH: usize = 2048;
/// The elements of a stretch, unless the tensor would then have more than [`MOST_STRETCHES`].
const STRETCH: usize = 1 << 18;
const MOST_STRETCHES: usize = 256;

/// A *vector* is a model's tensor, less the base's if there is one.
pub struct Vectors {
    pub name: String,
    pub base: Option<Tensor>,
    pub models: Vec<Tensor>,
    /// Whether each batch is one whole row.
    pub by_rows: bool,
}

/// The same consecutive elements of every vector.
pub struct Batch<'a> {
    /// The flat index of the first.
    pub first: usize,
    /// Zeros if there is none.
    pub base: &'a mut [f32],
    values: &'a mut [f32],
    /// An infinity that all models have, such as an open bound, is here with its place. It counts as 0.
    pub infinities: Vec<(usize, f32)>,
}

impl Batch<'_> {
    pub fn vectors(&mut self) -> std::slice::ChunksExactMut<'_, f32> {
        self.values.chunks_exact_mut(self.base.len())
    }

    pub fn vector(&self, index: usize) -> &[f32] {
        &self.values[index * self.base.len()..][..self.base.len()]
    }
}

/// The bits of a magnitude, which have its order.
#[inline(always)]
pub fn magnitude(value: f32) -> u32 {
    value.to_bits() & 0x7fff_ffff
}

#[inline(always)]
fn is_finite(values: &[f32]) -> bool {
    values.iter().fold(0, |most, value| magnitude(*value).max(most)) < magnitude(f32::INFINITY)
}

impl Vectors {
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.models.iter().chain(&self.base)
    }

    pub fn elements(&self) -> usize {
        self.tensors().next().map_or(0, Tensor::elements)
    }

    /// The elements of a full batch.
    fn unit(&self) -> usize {
        let row = self.tensors().next().and_then(|tensor| tensor.shape().last().copied());
        if self.by_rows { row.unwrap_or(1) } else { BATCH }
    }

    /// It depends on the shape alone, so that sums over stretches are the same for sources of any format.
    fn stretch_length(&self) -> usize {
        STRETCH.max(self.elements().div_ceil(MOST_STRETCHES)).next_multiple_of(self.unit())
    }

    pub fn stretches(&self) -> usize {
        self.elements().div_ceil(self.stretch_length())
    }

    pub fn stretch(&self, index: usize) -> Range<usize> {
        index * self.stretch_length()..self.elements().min((index + 1) * self.stretch_length())
    }

    /// Calls `take` with batches that cover some elements. Whole rows may reach beyond those.
    pub fn each_batch(
        &self,
        mut wanted: Range<usize>,
        mut take: impl FnMut(Batch) -> Result<()>,
    ) -> Result<()> {
        let (unit, count) = (self.unit(), self.models.len());
        if self.by_rows {
            wanted = wanted.start / unit * unit..wanted.end.next_multiple_of(unit);
        }
        // All models' bytes of one read should fit where one tile does.
        let read =
            self.tensors().map(|tensor| tensor.tile_bytes() / 8).max().unwrap_or(1).next_multiple_of(unit);
        let sizes: Vec<usize> = self.tensors().map(|tensor| tensor.dtype().size()).collect();
        let mut bytes = Scratch::<u8>::new(read.min(wanted.len()) * sizes.iter().sum::<usize>());
        let mut floats = Scratch::<f32>::new(unit * (count + 1));
        for start in wanted.clone().step_by(read) {
            let (length, mut rest, mut stored) = (read.min(wanted.end - start), &mut bytes[..], Vec::new());
            for (tensor, size) in self.tensors().zip(&sizes) {
                let own;
                (own, rest) = rest.split_at_mut(length * size);
                tensor.fill_flat(start, own)?;
                stored.push((tensor.dtype(), &*own));
            }
            for at in (0..length).step_by(unit) {
                let len = unit.min(length - at);
                let floats = &mut floats[..len * (count + 1)];
                for ((dtype, own), out) in stored.iter().zip(floats.chunks_exact_mut(len)) {
                    to_f32(*dtype, &own[at * dtype.size()..][..len * dtype.size()], out)?;
                }
                take(self.batch(start + at, floats, len)?)?;
            }
        }
        Ok(())
    }

    /// `floats` has `len` values of each model, and then of the base or room for them.
    fn batch<'a>(&self, first: usize, floats: &'a mut [f32], len: usize) -> Result<Batch<'a>> {
        let given = &mut floats[..self.tensors().count() * len];
        let is_usual = vectorized(
            #[inline(always)]
            || is_finite(given),
        );
        let infinities = if is_usual { Vec::new() } else { self.take_infinities(given, len)? };
        let (values, base) = floats.split_at_mut(self.models.len() * len);
        match self.base {
            None => base.fill(0.0),
            Some(_) => vectorized(
                #[inline(always)]
                || {
                    for vector in values.chunks_exact_mut(len) {
                        vector.iter_mut().zip(&*base).for_each(|(value, base)| *value -= base);
                    }
                },
            ),
        }
        Ok(Batch { first, base, values, infinities })
    }

    fn take_infinities(&self, values: &mut [f32], len: usize) -> Result<Vec<(usize, f32)>> {
        let mut infinities = Vec::new();
        for at in 0..len {
            let value = values[at];
            if values[at..].iter().step_by(len).all(|value| value.is_finite()) {
                continue;
            }
            if values[at..].iter().step_by(len).any(|other| *other != value) {
                let cause = format!("a model has a NaN or an infinity in {}", self.name);
                return Err(Error::damaged(cause).hint("`zoo verify` on each model shows which"));
            }
            values[at..].iter_mut().step_by(len).for_each(|value| *value = 0.0);
            infinities.push((at, value));
        }
        Ok(infinities)
    }
}
