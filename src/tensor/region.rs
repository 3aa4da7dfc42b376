//! Boxes within a tensor.

use std::cmp::Ordering;
use std::fmt;
use std::ops::Range;

/// A box: where it starts and how long it is on each axis.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Region {
    pub start: Vec<usize>,
    pub shape: Vec<usize>,
}

impl Region {
    pub fn whole(shape: &[usize]) -> Self {
        Self { start: vec![0; shape.len()], shape: shape.to_vec() }
    }

    pub fn from_ranges(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let (start, shape) = ranges.into_iter().map(|range| (range.start, range.len())).unzip();
        Self { start, shape }
    }

    /// Some indices of the first axis of `shape`, with all of the others.
    pub fn rows(shape: &[usize], rows: Range<usize>) -> Self {
        Self::whole(shape).with(0, rows)
    }

    /// This box with another range on one axis.
    pub fn with(mut self, axis: usize, range: Range<usize>) -> Self {
        (self.start[axis], self.shape[axis]) = (range.start, range.len());
        self
    }

    pub fn range(&self, axis: usize) -> Range<usize> {
        self.start[axis]..self.start[axis] + self.shape[axis]
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn lies_within(&self, shape: &[usize]) -> bool {
        let fits = |axis: usize| {
            self.start[axis].checked_add(self.shape[axis]).is_some_and(|end| end <= shape[axis])
        };
        self.start.len() == shape.len() && self.shape.len() == shape.len() && (0..shape.len()).all(fits)
    }

    /// The boxes that hold a range of the elements of `shape` in row-major order, in that order.
    pub fn covering(shape: &[usize], mut elements: Range<usize>) -> Vec<Self> {
        let steps = strides(shape);
        let mut boxes = Vec::new();
        while !elements.is_empty() {
            let start: Vec<usize> =
                steps.iter().zip(shape).map(|(step, len)| elements.start / step % len).collect();
            let mut sizes = shape.to_vec();
            let fits = |step: &usize| elements.start.is_multiple_of(*step) && *step <= elements.len();
            if let Some(axis) = steps.iter().position(fits) {
                sizes[..axis].fill(1);
                sizes[axis] = (elements.len() / steps[axis]).min(shape[axis] - start[axis]);
            }
            elements.start += sizes.iter().product::<usize>();
            boxes.push(Self { start, shape: sizes });
        }
        boxes
    }

    /// The box of `other` that holds the same elements as this one does of `shape`, a reshaping of
    /// it. Where there is none, the outermost axis on which this one is too long.
    pub(super) fn reshaped(&self, shape: &[usize], other: &[usize]) -> Result<Self, usize> {
        let mut same = Self::whole(other);
        let (mut ours, mut theirs) = (0..0, 0..0);
        let product = |lengths: &[usize]| lengths.iter().product::<usize>();
        // Each turn takes the fewest axes that hold as many elements on both sides.
        while ours.end < shape.len() {
            (ours, theirs) = (ours.end..ours.end + 1, theirs.end..theirs.end);
            loop {
                match product(&shape[ours.clone()]).cmp(&product(&other[theirs.clone()])) {
                    Ordering::Less => ours.end += 1,
                    Ordering::Greater => theirs.end += 1,
                    Ordering::Equal => break,
                }
            }
            let group = Self::from_ranges(ours.clone().map(|axis| self.range(axis)));
            let first = dot(&group.start, &strides(&shape[ours.clone()]));
            let is_one_run = group.runs(&shape[ours.clone()]).1 == group.elements();
            match Self::covering(&other[theirs.clone()], first..first + group.elements()).as_slice() {
                [only] if is_one_run => {
                    same.start[theirs.clone()].copy_from_slice(&only.start);
                    same.shape[theirs.clone()].copy_from_slice(&only.shape);
                }
                _ => return Err(ours.start + group.shape.iter().take_while(|&&len| len == 1).count()),
            }
        }
        Ok(same)
    }

    /// The first element of each contiguous run of this box within `shape`, and the runs' length.
    pub(super) fn runs(&self, shape: &[usize]) -> (impl Iterator<Item = usize>, usize) {
        let steps = strides(shape);
        let cut = (0..shape.len()).rfind(|&axis| self.shape[axis] != shape[axis]).unwrap_or(0);
        let first = dot(&self.start, &steps);
        let starts = (0..self.shape[..cut].iter().product()).map(move |mut run: usize| {
            (0..cut).rev().fold(first, |at, axis| {
                let index = run % self.shape[axis];
                run /= self.shape[axis];
                at + index * steps[axis]
            })
        });
        (starts, self.shape[cut..].iter().product())
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries((0..self.shape.len()).map(|axis| self.range(axis))).finish()
    }
}

/// Row-major strides, in elements.
pub fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

pub(super) fn dot(index: &[usize], strides: &[usize]) -> usize {
    index.iter().zip(strides).map(|(index, stride)| index * stride).sum()
}
