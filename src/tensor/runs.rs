//! Finds the bytes of a tensor that are unchanged bytes of a file, so that an output can share their blocks.

use std::ops::Range;

use super::region::{dot, strides};
use super::{ByteSource, Recipe, Tensor};

/// The block of XFS and Btrfs as they are usually made. Two files can share only whole blocks, so a run must
/// start equally far into a block in both. That distance is its *phase*.
pub const BLOCK: u64 = 4096;
/// A shorter run is not worth its padding, or an extent of its own.
pub const LONG_RUN: usize = 256 << 10;

/// Consecutive bytes of a tensor that are consecutive bytes of a file.
pub struct StoredRun<'a> {
    pub bytes: Range<usize>,
    pub source: &'a dyn ByteSource,
    /// Where the first of them lies in the file.
    pub offset: u64,
}

impl Tensor {
    /// The phase with which this tensor must start, if it starts with a long run.
    pub fn phase(&self) -> Option<u64> {
        let run = (self.bytes() >= LONG_RUN).then(|| self.run_at(0))??;
        (run.bytes.len() >= LONG_RUN).then_some(run.offset % BLOCK)
    }

    /// The long runs that reach into some of its bytes, cut to those. The start of one may be missed.
    pub fn long_runs(&self, bytes: Range<usize>) -> Vec<StoredRun<'_>> {
        let (mut runs, mut next) = (Vec::new(), bytes.start);
        while next < bytes.end {
            match self.run_at(next / self.dtype().size()).filter(|run| run.bytes.len() >= LONG_RUN) {
                Some(run) => {
                    next = run.bytes.end;
                    runs.push(StoredRun { bytes: run.bytes.start..next.min(bytes.end), ..run });
                }
                None => next += LONG_RUN,
            }
        }
        runs
    }

    fn run_at(&self, element: usize) -> Option<StoredRun<'_>> {
        let ((source, offset, count), size) = (self.trace(element)?, self.dtype().size());
        Some(StoredRun { bytes: element * size..(element + count) * size, source, offset })
    }

    /// The file and the offset of an element, and how many elements from it on are neighbours there too.
    pub(super) fn trace(&self, element: usize) -> Option<(&dyn ByteSource, u64, usize)> {
        let (shape, inputs) = (self.shape(), &self.0.inputs);
        // For an element of a box of `input`, which has the shape `sides` and starts at `start`.
        let within = |input: &Tensor, start: &[usize], sides: &[usize], element: usize| {
            let steps = strides(sides);
            let index = (0..sides.len()).map(|axis| start[axis] + element / steps[axis] % sides[axis]);
            let outermost = (0..sides.len()).rfind(|&axis| sides[axis] != input.shape()[axis]).unwrap_or(0);
            let run: usize = sides[outermost..].iter().product();
            (dot(&Vec::from_iter(index), &strides(input.shape())), run - element % run)
        };
        let (input, (there, most)) = match &self.0.recipe {
            Recipe::Stored { source, offset } if source.is_whole_file() => {
                let at = offset + (element * self.dtype().size()) as u64;
                return Some((source.as_ref(), at, self.elements() - element));
            }
            Recipe::Stored { .. } | Recipe::Computed(_) | Recipe::Joint(..) => return None,
            Recipe::Reshape => (&inputs[0], (element, usize::MAX)),
            Recipe::Slice { start } => (&inputs[0], within(&inputs[0], start, shape, element)),
            Recipe::Concat { axis, ends } => {
                let inner: usize = shape[axis + 1..].iter().product();
                let (outer, along) = (element / (shape[*axis] * inner), element % (shape[*axis] * inner));
                let part = ends.partition_point(|end| end * inner <= along);
                let (length, left) = (inputs[part].shape()[*axis] * inner, ends[part] * inner - along);
                (&inputs[part], ((outer + 1) * length - left, left))
            }
            Recipe::Gather(lattices) => lattices.iter().zip(inputs.iter()).find_map(|(lattice, input)| {
                Some((input, lattice.strided(input.shape(), shape).source_of(element)?))
            })?,
        };
        let (source, offset, count) = input.trace(there)?;
        Some((source, offset, count.min(most)))
    }
}
