//! Tensors that are computed together, such as codes and their scales.

use std::ops::Range;
use std::sync::Arc;

use super::copy::{Loop, copy};
use super::region::dot;
use super::{DType, Recipe, Region, Scratch, Tensor, strides};
use crate::error::Result;

/// One result of a [`Joint`]. Each band makes `band_rows` indices of its first axis, the last fewer.
pub struct JointOutput {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub band_rows: usize,
}

type FillBands = dyn Fn(Range<usize>, &mut [&mut [u8]]) -> Result<()> + Send + Sync;

/// A computation that makes several tensors, band by band. Each is an ordinary [`Tensor`] too,
/// but whoever wants them all should fill them together and read the inputs once.
pub struct Joint {
    outputs: Vec<JointOutput>,
    input_bytes: usize,
    fill: Box<FillBands>,
}

impl Joint {
    /// The outputs as tensors. `fill` gets a range of bands and a buffer for each output's share, which is
    /// aligned for any type.
    pub fn tensors(
        inputs: Vec<Tensor>,
        outputs: Vec<JointOutput>,
        fill: impl Fn(Range<usize>, &mut [&mut [u8]]) -> Result<()> + Send + Sync + 'static,
    ) -> Vec<Tensor> {
        let input_bytes = inputs.iter().map(Tensor::bytes).sum();
        let joint = Arc::new(Self { outputs, input_bytes, fill: Box::new(fill) });
        let tensor = |(index, output): (usize, &JointOutput)| {
            let recipe = Recipe::Joint(joint.clone(), index);
            Tensor::new(output.dtype, output.shape.clone(), inputs.clone(), recipe)
        };
        joint.outputs.iter().enumerate().map(tensor).collect()
    }

    pub fn outputs(&self) -> usize {
        self.outputs.len()
    }

    pub fn bands(&self) -> usize {
        self.outputs.first().map_or(0, |output| output.shape[0].div_ceil(output.band_rows))
    }

    /// About how many bytes of input one band reads.
    pub fn band_input_bytes(&self) -> usize {
        self.input_bytes.div_ceil(self.bands().max(1))
    }

    /// The bytes of one output that some bands make.
    pub fn byte_range(&self, output: usize, bands: Range<usize>) -> Range<usize> {
        let JointOutput { dtype, shape, band_rows } = &self.outputs[output];
        let row_bytes = shape[1..].iter().product::<usize>() * dtype.size();
        let at = |band: usize| (band * band_rows).min(shape[0]) * row_bytes;
        at(bands.start)..at(bands.end)
    }

    /// Fills one buffer for each output, of the length that [`Joint::byte_range`] gives.
    pub fn fill(&self, bands: Range<usize>, outs: &mut [&mut [u8]]) -> Result<()> {
        (self.fill)(bands, outs)
    }

    pub(super) fn fill_one(&self, output: usize, region: &Region, out: &mut [u8]) -> Result<()> {
        let JointOutput { dtype, shape, band_rows } = &self.outputs[output];
        let (rows, size) = (region.range(0), dtype.size());
        let (from, to) = (strides(shape), strides(&region.shape));
        // A few bands at a time, as a small output can stand for a large input.
        let batch = (super::CACHED_TILE / self.band_input_bytes().max(1)).max(1);
        let end = rows.end.div_ceil(*band_rows);
        for first in (rows.start / band_rows..end).step_by(batch) {
            let bands = first..end.min(first + batch);
            let buffer = |index| Scratch::new(self.byte_range(index, bands.clone()).len());
            let mut buffers: Vec<Scratch<u8>> = (0..self.outputs()).map(buffer).collect();
            let mut outs: Vec<&mut [u8]> = buffers.iter_mut().map(|buffer| &mut **buffer).collect();
            self.fill(bands.clone(), &mut outs)?;
            let made = (first * band_rows).max(rows.start)..(bands.end * band_rows).min(rows.end);
            let part = region.clone().with(0, made);
            let skipped = dot(&part.start, &from) - first * band_rows * from[0];
            let loops =
                (0..shape.len()).map(|axis| Loop { len: part.shape[axis], to: to[axis], from: from[axis] });
            let out = &mut out[(part.start[0] - rows.start) * to[0] * size..];
            copy(out, &buffers[output][skipped * size..], size, loops);
        }
        Ok(())
    }
}

impl Tensor {
    /// The computation of which this tensor is an output, and which output it is.
    pub fn joint(&self) -> Option<(&Arc<Joint>, usize)> {
        match &self.0.recipe {
            Recipe::Joint(joint, output) => Some((joint, *output)),
            _ => None,
        }
    }
}
