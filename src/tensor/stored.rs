//! Leaves: tensors that are bytes of a source.

use std::sync::Arc;

use super::source::truncated;
use super::{
    ByteSource, DType, Factor, Lattice, Recipe, Region, Scratch, Step, Tensor, checked_bytes, strides,
};
use crate::error::{Error, Result, ensure};

/// Reading through a gap of this many bytes costs about as much as another system call.
const CHEAP_GAP: usize = 3 << 10;
/// The most that is read at once when reading through gaps.
const WINDOW: usize = 256 << 10;

impl Tensor {
    /// Row-major elements from byte `offset` of a source, which must hold them all.
    pub fn stored(source: Arc<dyn ByteSource>, offset: u64, dtype: DType, shape: Vec<usize>) -> Result<Self> {
        let end = offset.saturating_add(checked_bytes(dtype, &shape)? as u64);
        if end > source.size() {
            return Err(truncated(source.as_ref(), end));
        }
        Ok(Self::new(dtype, shape, Vec::new(), Recipe::Stored { source, offset }))
    }

    /// As [`Tensor::stored`], for a view with any strides, counted in elements.
    pub fn strided(
        source: Arc<dyn ByteSource>,
        offset: u64,
        dtype: DType,
        shape: Vec<usize>,
        steps: &[usize],
    ) -> Result<Self> {
        ensure!(steps.len() == shape.len(), "the strides {steps:?} do not fit the shape {shape:?}");
        let empty = checked_bytes(dtype, &shape)? == 0;
        let row_major = strides(&shape);
        if empty || (0..shape.len()).all(|axis| shape[axis] == 1 || steps[axis] == row_major[axis]) {
            return Self::stored(source, offset, dtype, shape);
        }
        let reach = shape
            .iter()
            .zip(steps)
            .try_fold(1usize, |sum, (len, by)| sum.checked_add((len - 1).checked_mul(*by)?));
        let reach =
            reach.ok_or_else(|| Error::damaged(format!("the strides {steps:?} are impossibly large")))?;
        let factor =
            |(axis, (&len, &by))| Factor { len, from: Step { axis: 0, by }, to: Step { axis, by: 1 } };
        let factors = shape.iter().zip(steps).enumerate().map(factor).collect();
        let lattice = Lattice { from: vec![0], to: vec![0; shape.len()], factors };
        let view = Self::gather(shape, vec![(Self::stored(source, offset, dtype, vec![reach])?, lattice)])?;
        Ok(view.with_tile_bytes(super::layout::TRANSPOSED_TILE))
    }

    /// All of a source, as bytes.
    pub fn from_source(source: Arc<dyn ByteSource>) -> Self {
        Self::new(DType::U8, vec![source.size() as usize], Vec::new(), Recipe::Stored { source, offset: 0 })
    }

    pub fn from_bytes(dtype: DType, shape: Vec<usize>, bytes: Vec<u8>) -> Result<Self> {
        ensure!(
            checked_bytes(dtype, &shape)? == bytes.len(),
            "{} bytes are no {dtype} {shape:?}",
            bytes.len()
        );
        Self::stored(Arc::new(bytes), 0, dtype, shape)
    }

    pub(super) fn fill_stored(
        &self,
        source: &dyn ByteSource,
        offset: u64,
        region: &Region,
        out: &mut [u8],
    ) -> Result<()> {
        let size = self.dtype().size();
        let (starts, run) = region.runs(self.shape());
        let (starts, run): (Vec<usize>, _) = (starts.map(|start| start * size).collect(), run * size);
        let (mut starts, mut out) = (starts.as_slice(), out);
        while let Some(&first) = starts.first() {
            let near =
                |pair: &&[usize]| pair[1] - pair[0] - run <= CHEAP_GAP && pair[1] + run - first <= WINDOW;
            let (batch, later) = starts.split_at(1 + starts.windows(2).take_while(near).count());
            let (head, rest) = out.split_at_mut(batch.len() * run);
            if let [_, .., last] = batch {
                let mut window = Scratch::new(last + run - first);
                source.read_at(offset + first as u64, &mut window)?;
                for (start, piece) in batch.iter().zip(head.chunks_exact_mut(run)) {
                    piece.copy_from_slice(&window[start - first..][..run]);
                }
            } else {
                source.read_at(offset + first as u64, head)?;
            }
            (starts, out) = (later, rest);
        }
        Ok(())
    }
}
