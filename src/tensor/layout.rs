//! Steps that only move elements.

use std::ops::Range;

use super::copy::{Loop, copy};
use super::gather::block;
use super::region::dot;
use super::{Factor, Lattice, Recipe, Region, Scratch, Tensor, checked_bytes, strides};
use crate::error::{AddContext, Result, bail, ensure};

/// A transposed tile reads a little of every source row, so it must be large for the reads to be.
pub(super) const TRANSPOSED_TILE: usize = 32 << 20;

impl Tensor {
    /// One box of this tensor.
    pub fn crop(&self, region: &Region) -> Result<Self> {
        ensure!(region.lies_within(self.shape()), "{region:?} lies outside {self:?}");
        if region.shape == self.shape() {
            return Ok(self.clone());
        }
        let inputs = &self.0.inputs;
        match &self.0.recipe {
            Recipe::Slice { start } => return inputs[0].crop(&shifted(region, start)),
            Recipe::Stored { source, offset } if region.runs(self.shape()).1 == region.elements() => {
                let at = offset + (dot(&region.start, &strides(self.shape())) * self.dtype().size()) as u64;
                if region.elements() > 0 {
                    return Self::stored(source.clone(), at, self.dtype(), region.shape.clone());
                }
            }
            Recipe::Concat { axis, ends } => {
                let mut parts = overlapping(ends, region.range(*axis));
                if let (Some((index, within, _)), None) = (parts.next(), parts.next()) {
                    return inputs[index].crop(&region.clone().with(*axis, within));
                }
            }
            _ => {}
        }
        let recipe = Recipe::Slice { start: region.start.clone() };
        Ok(Self::new(self.dtype(), region.shape.clone(), vec![self.clone()], recipe))
    }

    pub fn slice(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        ensure!(axis < self.shape().len(), "{self:?} has no axis {axis}");
        self.crop(&Region::whole(self.shape()).with(axis, range))
    }

    /// One index of an axis, without that axis.
    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        let slice = self.slice(axis, index..index + 1)?;
        let mut shape = self.shape().to_vec();
        shape.remove(axis);
        slice.reshape(shape)
    }

    /// The same elements in row-major order, under another shape.
    pub fn reshape(&self, shape: Vec<usize>) -> Result<Self> {
        ensure!(
            checked_bytes(self.dtype(), &shape)? == self.bytes(),
            "{self:?} cannot take the shape {shape:?}"
        );
        match &self.0.recipe {
            _ if shape == self.shape() => Ok(self.clone()),
            Recipe::Stored { source, offset } => Self::stored(source.clone(), *offset, self.dtype(), shape),
            Recipe::Reshape if self.tile_bytes() == self.0.inputs[0].tile_bytes() => {
                self.0.inputs[0].reshape(shape)
            }
            _ => Ok(Self::new(self.dtype(), shape, vec![self.clone()], Recipe::Reshape)),
        }
    }

    /// Axis `i` of the result is axis `order[i]` of this tensor.
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        let rank = self.shape().len();
        ensure!(
            order.len() == rank && (0..rank).all(|axis| order.contains(&axis)),
            "{order:?} is no order of {self:?}"
        );
        let shape: Vec<usize> = order.iter().map(|&axis| self.shape()[axis]).collect();
        let mut lattice = block(&shape, vec![0; rank]);
        for (factor, &axis) in lattice.factors.iter_mut().zip(order) {
            factor.from.axis = axis;
        }
        Self::gather(shape, vec![(self.clone(), lattice)])
    }

    pub fn concat(parts: Vec<Self>, axis: usize) -> Result<Self> {
        let first = parts.first().context("there is nothing to join")?;
        ensure!(axis < first.shape().len(), "{first:?} has no axis {axis}");
        let (mut shape, mut ends) = (first.shape().to_vec(), Vec::with_capacity(parts.len()));
        let mut total = 0usize;
        for part in &parts {
            shape[axis] = part.shape().get(axis).copied().unwrap_or(0);
            ensure!(
                part.dtype() == first.dtype() && part.shape() == shape,
                "cannot join {first:?} and {part:?}"
            );
            total = total.saturating_add(shape[axis]);
            ends.push(total);
        }
        shape[axis] = total;
        checked_bytes(first.dtype(), &shape)?;
        if let Some(whole) = Self::rejoined(&parts, axis, &shape) {
            return whole;
        }
        match parts.len() {
            1 => Ok(first.clone()),
            _ => Ok(Self::new(first.dtype(), shape, parts, Recipe::Concat { axis, ends: ends.into() })),
        }
    }

    /// The box of `shape` that the parts form, if they are neighbouring slices of one tensor.
    fn rejoined(parts: &[Self], axis: usize, shape: &[usize]) -> Option<Result<Self>> {
        let Recipe::Slice { start } = &parts[0].0.recipe else { return None };
        let (whole, mut next) = (&parts[0].0.inputs[0], start.clone());
        for part in parts {
            if !matches!(&part.0.recipe, Recipe::Slice { start } if *start == next && part.0.inputs[0].is(whole))
            {
                return None;
            }
            next[axis] += part.shape()[axis];
        }
        Some(whole.crop(&Region { start: start.clone(), shape: shape.to_vec() }))
    }

    /// With zeros at the end of an axis that is shorter than `len`.
    pub fn padded(&self, axis: usize, len: usize) -> Result<Self> {
        let mut padding = self.shape().to_vec();
        padding[axis] = len.saturating_sub(padding[axis]);
        let zeros = (padding[axis] > 0).then(|| Self::zeros(self.dtype(), padding));
        Self::concat([self.clone()].into_iter().chain(zeros).collect(), axis)
    }

    /// Joins tensors of one shape along a new first axis.
    pub fn stack(parts: impl IntoIterator<Item = Self>) -> Result<Self> {
        let lifted = parts.into_iter().map(|part| part.reshape([&[1], part.shape()].concat()));
        Self::concat(lifted.collect::<Result<_>>()?, 0)
    }

    /// A tensor made of lattices of others, which together must reach each element once.
    pub fn gather(shape: Vec<usize>, mut pieces: Vec<(Self, Lattice)>) -> Result<Self> {
        let dtype = pieces.first().context("there is nothing to gather")?.0.dtype();
        pieces.retain(|(_, lattice)| lattice.elements() > 0);
        for (source, lattice) in &pieces {
            let inside =
                lattice.source_box().lies_within(source.shape()) && lattice.target_box().lies_within(&shape);
            ensure!(
                source.dtype() == dtype && inside,
                "{lattice:?} does not lead from {source:?} to {dtype} {shape:?}"
            );
        }
        let reached: usize = pieces.iter().map(|(_, lattice)| lattice.elements()).sum();
        if reached * dtype.size() != checked_bytes(dtype, &shape)? {
            bail!("{reached} elements do not fill the shape {shape:?}");
        }
        if let [(source, lattice)] = pieces.as_slice()
            && lattice.from.len() == shape.len()
            && lattice.factors.iter().all(|Factor { len, from, to }| *len == 1 || from == to)
        {
            return source.crop(&lattice.source_box());
        }
        let (inputs, lattices): (_, Vec<Lattice>) = pieces.into_iter().unzip();
        let transposes = lattices.iter().any(Lattice::transposes);
        let gathered = Self::new(dtype, shape, inputs, Recipe::Gather(lattices));
        Ok(if transposes { gathered.with_tile_bytes(TRANSPOSED_TILE) } else { gathered })
    }

    pub(super) fn fill_reshaped(&self, region: &Region, mut out: &mut [u8]) -> Result<()> {
        let input = &self.0.inputs[0];
        if input.wants_large_tiles() {
            return self.fill_reshaped_by_boxes(region, out);
        }
        // Axes that the two shapes end with pass through; the others are read as flat runs.
        let kept =
            self.shape().iter().rev().zip(input.shape().iter().rev()).take_while(|(a, b)| a == b).count();
        let (ours, theirs) = (self.shape().len() - kept, input.shape().len() - kept);
        let leading = Region { start: region.start[..ours].to_vec(), shape: region.shape[..ours].to_vec() };
        let (starts, run) = leading.runs(&self.shape()[..ours]);
        for mut part in
            starts.flat_map(|start| Region::covering(&input.shape()[..theirs], start..start + run))
        {
            part.start.extend(&region.start[ours..]);
            part.shape.extend(&region.shape[ours..]);
            let (head, rest) = out.split_at_mut(part.elements() * self.dtype().size());
            input.fill(&part, head)?;
            out = rest;
        }
        Ok(())
    }

    /// Halves a region until each part is a box of the input, which keeps the parts few and large.
    fn fill_reshaped_by_boxes(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let (input, size, to) = (&self.0.inputs[0], self.dtype().size(), strides(&region.shape));
        let mut waiting = vec![region.clone()];
        while let Some(part) = waiting.pop() {
            let same = match part.reshaped(self.shape(), input.shape()) {
                Ok(same) => same,
                Err(axis) => {
                    let Range { start, end } = part.range(axis);
                    let middle = start.midpoint(end);
                    waiting.extend([middle..end, start..middle].map(|half| part.clone().with(axis, half)));
                    continue;
                }
            };
            let out = &mut out[(dot(&part.start, &to) - dot(&region.start, &to)) * size..];
            if part.runs(&region.shape).1 == part.elements() {
                input.fill(&same, &mut out[..part.elements() * size])?;
            } else {
                let mut buffer = Scratch::new(part.elements() * size);
                input.fill(&same, &mut buffer)?;
                let from = strides(&part.shape);
                let loops =
                    (0..to.len()).map(|axis| Loop { len: part.shape[axis], to: to[axis], from: from[axis] });
                copy(out, &buffer, size, loops);
            }
        }
        Ok(())
    }

    pub(super) fn fill_joined(
        &self,
        axis: usize,
        ends: &[usize],
        region: &Region,
        out: &mut [u8],
    ) -> Result<()> {
        let contiguous = region.shape[..axis].iter().all(|&len| len == 1);
        let slab = out.len() / region.shape[axis];
        for (index, within, at) in overlapping(ends, region.range(axis)) {
            let (input, part) = (&self.0.inputs[index], region.clone().with(axis, within));
            if contiguous {
                input.fill(&part, &mut out[(at - region.start[axis]) * slab..][..part.shape[axis] * slab])?;
            } else {
                let mut lattice = block(&part.shape, region.start.clone());
                (lattice.from, lattice.to[axis]) = (part.start, at);
                lattice.fill(input, region, out)?;
            }
        }
        Ok(())
    }
}

/// The joined parts that a range touches: the index, the range within the part, and where that starts.
fn overlapping(ends: &[usize], range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
    let start_of = |index: usize| if index == 0 { 0 } else { ends[index - 1] };
    (ends.partition_point(|&end| end <= range.start)..ends.len())
        .take_while(move |&index| start_of(index) < range.end)
        .map(move |index| {
            let (start, from) = (start_of(index), start_of(index).max(range.start));
            (index, from - start..ends[index].min(range.end) - start, from)
        })
        .filter(|(_, within, _)| !within.is_empty())
}

pub(super) fn shifted(region: &Region, by: &[usize]) -> Region {
    Region {
        start: region.start.iter().zip(by).map(|(start, by)| start + by).collect(),
        shape: region.shape.clone(),
    }
}
