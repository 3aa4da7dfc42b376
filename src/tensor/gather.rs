//! Rearranged tensors: lattices of a source's elements, moved to lattices of the target's.

use std::ops::Range;

use serde::Serialize;

use super::copy::{Loop, copy, simplify};
use super::region::{dot, strides};
use super::{Region, Scratch, Tensor};
use crate::error::Result;

/// Runs of this many bytes are read straight into place; shorter ones pass through a buffer.
const DIRECT_RUN: usize = 16 << 10;
/// The most that is buffered at once, small enough to stay in the cache.
const BUFFERED: usize = 512 << 10;

/// An axis, and how far along it one step goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub axis: usize,
    pub by: usize,
}

/// One index of a lattice, and how it moves on each side.
#[derive(Clone, Copy, Debug)]
pub struct Factor {
    pub len: usize,
    pub from: Step,
    pub to: Step,
}

/// The elements at `from` plus any steps of the factors go to `to` plus the same steps.
/// On one axis of the target, a factor's step must clear all the smaller factors.
#[derive(Clone, Debug)]
pub struct Lattice {
    pub from: Vec<usize>,
    pub to: Vec<usize>,
    pub factors: Vec<Factor>,
}

/// A lattice as two strided views of the same `sizes`, outermost in the target first. Each side is its
/// strides and its offset, in elements.
#[derive(Clone, Debug, Serialize)]
pub struct Strided {
    sizes: Vec<usize>,
    from: (Vec<usize>, usize),
    to: (Vec<usize>, usize),
}

impl Strided {
    /// The source's element that goes to this one of the target, if one does, and how many then follow on both sides.
    pub(super) fn source_of(&self, element: usize) -> Option<(usize, usize)> {
        let (mut left, mut source, mut run) = (element.checked_sub(self.to.1)?, self.from.1, 1);
        for ((&size, &to), &from) in self.sizes.iter().zip(&self.to.0).zip(&self.from.0) {
            let index = Some(left / to).filter(|index| *index < size)?;
            left -= index * to;
            source += index * from;
            run = if (to, from) == (1, 1) { size - index } else { 1 };
        }
        (left == 0).then_some((source, run))
    }
}

impl Factor {
    fn as_loop(&self, from_strides: &[usize], to_strides: &[usize]) -> Loop {
        let (from, to) = (self.from.by * from_strides[self.from.axis], self.to.by * to_strides[self.to.axis]);
        Loop { len: self.len, to, from }
    }
}

impl Lattice {
    pub fn elements(&self) -> usize {
        self.factors.iter().map(|factor| factor.len).product()
    }

    pub fn source_box(&self) -> Region {
        self.bounds(&self.from, |factor| factor.from)
    }

    pub fn target_box(&self) -> Region {
        self.bounds(&self.to, |factor| factor.to)
    }

    /// Whether the source's last axis is walked by another axis of the target, so that a few rows
    /// of the target touch every row of the source.
    pub(super) fn transposes(&self) -> bool {
        let crosses =
            |factor: &Factor| factor.from.axis + 1 == self.from.len() && factor.to.axis + 1 != self.to.len();
        self.from.len() > 1 && self.factors.iter().any(|factor| factor.len > 1 && crosses(factor))
    }

    fn bounds(&self, start: &[usize], side: impl Fn(&Factor) -> Step) -> Region {
        let mut shape = vec![1; start.len()];
        for factor in &self.factors {
            shape[side(factor).axis] += (factor.len - 1) * side(factor).by;
        }
        Region { start: start.to_vec(), shape }
    }

    fn narrow(&self, index: usize, range: Range<usize>) -> Self {
        let mut part = self.clone();
        let Factor { from, to, .. } = self.factors[index];
        part.from[from.axis] += range.start * from.by;
        part.to[to.axis] += range.start * to.by;
        part.factors[index].len = range.len();
        part
    }

    /// The factor of more than one element with the largest key.
    fn outermost(&self, key: impl Fn(&Factor) -> Option<usize>) -> Option<usize> {
        let keys = self.factors.iter().enumerate().filter(|(_, factor)| factor.len > 1);
        keys.filter_map(|(index, factor)| Some((key(factor)?, index))).max().map(|(_, index)| index)
    }

    /// Writes the elements that fall in `region` of the target to their places in `out`.
    pub(super) fn fill(&self, source: &Tensor, region: &Region, out: &mut [u8]) -> Result<()> {
        self.within(region, &mut |part| part.transfer(source, region, out))
    }

    /// The way back, from the target to the source.
    pub fn reversed(&self) -> Self {
        let factors = self.factors.iter().map(|&Factor { len, from, to }| Factor { len, from: to, to: from });
        Self { from: self.to.clone(), to: self.from.clone(), factors: factors.collect() }
    }

    /// The same between the flat elements of a source and a target of these shapes, both row-major.
    pub fn strided(&self, from: &[usize], to: &[usize]) -> Strided {
        let (from, to) = (strides(from), strides(to));
        let mut loops = simplify(self.factors.iter().map(|factor| factor.as_loop(&from, &to)));
        loops.reverse();
        Strided {
            sizes: loops.iter().map(|each| each.len).collect(),
            from: (loops.iter().map(|each| each.from).collect(), dot(&self.from, &from)),
            to: (loops.iter().map(|each| each.to).collect(), dot(&self.to, &to)),
        }
    }

    /// Calls `take` with lattices that together have just the elements that fall in `region` of the target.
    pub fn within(&self, region: &Region, take: &mut dyn FnMut(&Self) -> Result<()>) -> Result<()> {
        let bounds = self.target_box();
        for axis in 0..bounds.shape.len() {
            let (have, want) = (bounds.range(axis), region.range(axis));
            if have.end <= want.start || want.end <= have.start {
                return Ok(());
            }
            if want.start <= have.start && have.end <= want.end {
                continue;
            }
            let Some(index) = self.outermost(|factor| (factor.to.axis == axis).then_some(factor.to.by))
            else {
                continue;
            };
            // Only the first and the last index that reach the region can lie partly outside it.
            let Factor { len, to: Step { by, .. }, .. } = self.factors[index];
            let first = want.start.saturating_sub(have.start) / by;
            let last = ((want.end - 1 - have.start) / by).min(len - 1);
            let inner = have.len() - (len - 1) * by;
            let whole_from = first + usize::from(have.start + first * by < want.start);
            let whole_to = (last + usize::from(have.start + last * by + inner <= want.end)).max(whole_from);
            let parts = [first..whole_from, whole_from..whole_to, whole_to..last + 1];
            let mut parts = parts.into_iter().filter(|part| !part.is_empty());
            return parts.try_for_each(|part| self.narrow(index, part).within(region, take));
        }
        take(self)
    }

    /// As `fill`, for a lattice that lies wholly in the region.
    fn transfer(&self, source: &Tensor, region: &Region, out: &mut [u8]) -> Result<()> {
        let size = source.dtype().size();
        let read = self.source_box();
        let (from_strides, to_strides) = (strides(&read.shape), strides(&region.shape));
        let as_loop = |factor: &Factor| factor.as_loop(&from_strides, &to_strides);
        let loops = simplify(self.factors.iter().map(as_loop));
        let at = (dot(&self.to, &to_strides) - dot(&region.start, &to_strides)) * size;
        let (wanted, bounded) = (self.elements() * size, read.elements() * size);
        let run = size
            * loops.first().filter(|inner| (inner.to, inner.from) == (1, 1)).map_or(1, |inner| inner.len);
        if run == wanted {
            return source.fill(&read, &mut out[at..at + wanted]);
        }
        // A source that asks for large tiles is ruinous to read a row at a time.
        let (direct_run, buffered) = match source.wants_large_tiles() {
            true => (source.tile_bytes() / 4, source.tile_bytes()),
            false => (DIRECT_RUN, BUFFERED),
        };
        let split = if run >= direct_run {
            self.outermost(|factor| Some(as_loop(factor).to))
        } else if let Some(sparse) = self.sparse_factor(wanted, bounded, direct_run) {
            Some(sparse)
        } else if bounded > buffered {
            self.outermost(|factor| Some(as_loop(factor).from))
        } else {
            None
        };
        if let Some(index) = split {
            let len = self.factors[index].len;
            // A multiple of 32 keeps a transpose in whole blocks and cache lines.
            let half = if len > 64 { len / 64 * 32 } else { len / 2 };
            self.narrow(index, 0..half).transfer(source, region, out)?;
            return self.narrow(index, half..len).transfer(source, region, out);
        }
        let mut buffer = Scratch::new(bounded);
        source.fill(&read, &mut buffer)?;
        copy(&mut out[at..], &buffer, size, loops);
        Ok(())
    }

    /// A factor whose steps skip most of the source, in pieces large enough to read one by one.
    fn sparse_factor(&self, wanted: usize, bounded: usize, piece: usize) -> Option<usize> {
        let worthwhile = |factor: &Factor| bounded > 2 * wanted && wanted / factor.len >= piece;
        self.outermost(|factor| (factor.from.by > 1 && worthwhile(factor)).then_some(factor.from.by))
    }
}

/// A lattice that moves a whole tensor of `shape` to `at`.
pub(super) fn block(shape: &[usize], at: Vec<usize>) -> Lattice {
    let factor = |(axis, &len)| Factor { len, from: Step { axis, by: 1 }, to: Step { axis, by: 1 } };
    Lattice { from: vec![0; shape.len()], to: at, factors: shape.iter().enumerate().map(factor).collect() }
}
