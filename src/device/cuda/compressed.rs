//! Compressed attention, by cuBLAS on bands of queries. All heads share a key, so one product takes them all.

use std::ops::Range;

use super::blas::{Operand, Product};
use super::compiler::KernelFile;
use super::kernel::LaunchShape;
use super::{Cuda, memory};
use crate::device::{Entries, Matrix, RunPooling, WindowAttention};
use crate::error::Result;
use crate::tensor::DType;

/// Longer bands would waste more of their product on tokens outside the window.
const LONGEST_BAND: usize = 128;

impl Cuda {
    pub(super) fn pool(&self, x: &Matrix, pooling: &RunPooling, length: usize) -> Result<Matrix> {
        let (ratio, size, sequences) = (pooling.ratio, pooling.size, x.rows / length);
        let (out, bias) = (self.matrix(sequences * (length / ratio), size)?, self.floats(&pooling.bias)?);
        self.module(KernelFile::COMPRESSED, [])?.launch(
            "pool",
            LaunchShape::covering(out.rows * size),
            &[x, &out, &sequences, &length, &ratio, &size, &pooling.width(), &bias],
        )?;
        Ok(out)
    }

    /// Each band's sequence and its positions in it, where a query has so many `scores`.
    fn query_bands(&self, rows: usize, length: usize, scores: usize) -> Vec<(usize, Range<usize>)> {
        let size = self.slab_rows(4 * scores).min(LONGEST_BAND);
        let band = move |first: usize| first..length.min(first + size);
        (0..rows / length)
            .flat_map(|sequence| (0..length).step_by(size).map(move |first| (sequence, band(first))))
            .collect()
    }

    /// A matrix as rows of `size`, from such a row on.
    fn heads_from<'a>(&self, x: &'a Matrix, size: usize, first: usize) -> Result<Operand<'a>> {
        Ok(Operand::new(memory(x)?, self.dtype, first * size, size))
    }

    pub(super) fn index_entries(
        &self,
        queries: &Matrix,
        weights: &Matrix,
        entries: Entries,
        keep: usize,
        length: usize,
    ) -> Result<Matrix> {
        let (heads, size, ratio) = (weights.columns, entries.keys.columns, entries.ratio);
        let each = length / ratio;
        let out = self.matrix(queries.rows, each)?;
        for (sequence, positions) in self.query_bands(queries.rows, length, heads * each) {
            let (row, count) = (sequence * length + positions.start, positions.len());
            let seen = (positions.end / ratio).max(1);
            let stride = seen.next_multiple_of(8);
            let scores = self.gpu.driver.allocate(4 * heads * count * stride)?;
            self.blas.multiply(Product {
                left: self.heads_from(queries, heads * size, row)?.batched(size),
                right: self.heads_from(entries.keys, size, sequence * each)?.transposed(),
                out: Operand::new(&scores, DType::F32, 0, stride).batched(count * stride),
                rows: count,
                columns: seen,
                depth: size,
                batch: heads,
                accumulate: false,
            })?;
            let (weights, marks) = (self.rows_from(weights, row)?, self.rows_from(&out, row)?);
            self.scores.launch(
                "select_keys",
                LaunchShape::of([count, 1], 256),
                &[
                    &scores,
                    &weights,
                    &marks,
                    &heads,
                    &count,
                    &stride,
                    &positions.start,
                    &ratio,
                    &keep.min(each),
                    &each,
                ],
            )?;
        }
        Ok(out)
    }

    pub(super) fn window_attention(
        &self,
        queries: &Matrix,
        keys: &Matrix,
        attention: &WindowAttention,
        length: usize,
    ) -> Result<Matrix> {
        let (size, window) = (keys.columns, attention.window.min(length));
        // No run is as long as the last.
        let (heads, ratio) = (queries.columns / size, attention.entries.map_or(length + 1, |it| it.ratio));
        let (each, selected) = (length / ratio, attention.entries.and_then(|entries| entries.selected));
        let (out, sinks) = (self.matrix(queries.rows, queries.columns)?, self.floats(attention.sinks)?);
        let module = self.module(KernelFile::COMPRESSED, [])?;
        for (sequence, positions) in
            self.query_bands(keys.rows, length, heads * (window + LONGEST_BAND + each))
        {
            let (row, rows) = (sequence * length + positions.start, positions.len() * heads);
            let (near, far) =
                ((positions.start + 1).saturating_sub(window)..positions.end, positions.end / ratio);
            // The tensor cores want aligned scores.
            let gap = near.len().next_multiple_of(8);
            let stride = gap + far.next_multiple_of(8);
            // The tokens and the entries: their keys, their number, and the column of their scores.
            let mut parts =
                vec![(self.heads_from(keys, size, sequence * length + near.start)?, near.len(), 0)];
            if let Some(entries) = attention.entries.filter(|_| far > 0) {
                parts.push((self.heads_from(entries.keys, size, sequence * each)?, far, gap));
            }
            let scores = self.gpu.driver.allocate(4 * rows * stride)?;
            let weights = self.gpu.driver.allocate(self.dtype.size() * rows * stride)?;
            for &(keys, count, column) in &parts {
                self.blas.multiply(Product {
                    left: self.heads_from(queries, size, row * heads)?,
                    right: keys.transposed(),
                    out: Operand::new(&scores, DType::F32, column, stride),
                    rows,
                    columns: count,
                    depth: size,
                    batch: 1,
                    accumulate: false,
                })?;
            }
            module.launch(
                "softmax",
                LaunchShape::covering(32 * rows),
                &[
                    &scores,
                    &weights,
                    &positions.len(),
                    &heads,
                    &stride,
                    &positions.start,
                    &near.start,
                    &near.len(),
                    &gap,
                    &far,
                    &ratio,
                    &attention.scale,
                    &window,
                    &sinks,
                    &selected.map(|selected| self.rows_from(selected, row)).transpose()?,
                    &each,
                ],
            )?;
            for &(keys, count, column) in &parts {
                self.blas.multiply(Product {
                    left: Operand::new(&weights, self.dtype, column, stride),
                    right: keys,
                    out: self.heads_from(&out, size, row * heads)?,
                    rows,
                    columns: size,
                    depth: count,
                    batch: 1,
                    accumulate: column > 0,
                })?;
            }
        }
        Ok(out)
    }
}
