//! Attention and its indexer: one kernel where bf16 allows it, else cuBLAS on bands of queries.

use std::ops::Range;
use std::sync::Arc;

use super::blas::{Operand, Product};
use super::compiler::KernelFile;
use super::driver::Memory;
use super::heads::Packed;
use super::kernel::{LaunchShape, Table};
use super::{Cuda, memory};
use crate::device::operands::hull;
use crate::device::{Attention, Heads, Matrix};
use crate::error::Result;
use crate::tensor::DType;

/// Longer bands would waste more of their product on keys that lie in the future.
const LONGEST_BAND: usize = 512;

/// Some queries of one sequence, and the keys that any of them sees.
struct Band {
    /// The row at which the sequence starts.
    sequence: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl Band {
    /// The distance between rows of scores, which the tensor cores want aligned.
    fn stride(&self) -> usize {
        self.keys.len().next_multiple_of(8)
    }

    /// The scores of one head.
    fn scores(&self) -> usize {
        self.queries.len() * self.stride()
    }

    fn first_row(&self) -> usize {
        self.sequence + self.queries.start
    }
}

/// Query heads that one batched product can take: their key heads are evenly spaced too.
struct HeadRun {
    count: usize,
    first: usize,
    step: usize,
    first_key: usize,
    key_step: usize,
}

/// As few runs as cover all heads: one for each key head, or one for each place in a group.
fn head_runs(heads: &Heads) -> Vec<HeadRun> {
    let (keys, group) = (heads.key_heads, heads.query_heads / heads.key_heads);
    let of_key = |key| HeadRun { count: group, first: key * group, step: 1, first_key: key, key_step: 0 };
    let of_place = |first| HeadRun { count: keys, first, step: group, first_key: 0, key_step: 1 };
    if keys < group { (0..keys).map(of_key).collect() } else { (0..group).map(of_place).collect() }
}

/// The most keys that a query sees.
fn window_of(heads: &Heads, attention: &Attention) -> usize {
    attention.window.filter(|_| attention.ranges.is_none()).unwrap_or(usize::MAX).clamp(1, heads.length)
}

fn bounds(ranges: &[Range<usize>]) -> Vec<u32> {
    ranges.iter().flat_map(|range| [range.start as u32, range.end as u32]).collect()
}

/// The `ranges` of `kernels/attention.cu`, for blocks of `size` queries.
fn with_blocks(ranges: &[Range<usize>], size: usize) -> Vec<Range<usize>> {
    let of_block = |block: &[Range<usize>]| {
        let common = block.iter().cloned().reduce(|all, own| all.start.max(own.start)..all.end.min(own.end));
        [hull(block), common.unwrap_or_default()]
    };
    ranges.iter().cloned().chain(ranges.chunks(size).flat_map(of_block)).collect()
}

impl Cuda {
    pub(super) fn attention(&self, heads: &Heads, attention: &Attention) -> Result<Matrix> {
        let Heads { rows, length, query_heads, key_heads, key_size, value_size, .. } = *heads;
        let out = self.matrix(rows, query_heads * value_size)?;
        let sinks = self.optional_floats(attention.sinks)?;
        let (scale, cap) = (attention.scale, attention.cap.unwrap_or(0.0));
        let window = window_of(heads, attention);
        let Packed { queries, keys_values } = heads.storage.get()?;

        // A warp holds the sums of `strips` times 16 queries in registers.
        let strips = if value_size <= 128 && key_size <= 192 { 2 } else { 1 };
        let shared_bytes = 64 * (strips + 1) * (2 * key_size + 16) + 64 * (2 * value_size + 16);
        let tiled = self.dtype == DType::BF16
            && attention.selected.is_none()
            && scale > 0.0
            && [key_size, value_size].iter().all(|&size| size % 16 == 0 && size <= 256)
            && self.gpu.runs_tiles(shared_bytes);
        if !tiled {
            let ranges = attention.ranges.map(|ranges| self.column_list(&bounds(ranges))).transpose()?;
            for band in self.bands(heads, attention) {
                self.attend_band(heads, &band, attention, &ranges, sinks.as_deref(), &out)?;
            }
            return Ok(out);
        }
        let blocks = [rows / length * query_heads, length.div_ceil(64 * strips)];
        let ranges =
            attention.ranges.map(|ranges| self.column_list(&bounds(&with_blocks(ranges, 64 * strips))));
        let ranges = ranges.transpose()?;
        let ranged = usize::from(attention.ranges.is_some());
        let macros =
            [("KEY_SIZE", key_size), ("VALUE_SIZE", value_size), ("STRIPS", strips), ("RANGED", ranged)];
        self.module(KernelFile::ATTENTION, macros)?.launch(
            "attend",
            LaunchShape { blocks, threads: 128, shared_bytes },
            &[
                queries,
                keys_values,
                &out,
                &query_heads,
                &key_heads,
                &length,
                &scale,
                &cap,
                &window,
                &sinks,
                &ranges,
            ],
        )?;
        Ok(out)
    }

    pub(super) fn index_keys(&self, heads: &Heads, weights: &Matrix, keep: usize) -> Result<Matrix> {
        let out = self.matrix(heads.rows, heads.length)?;
        for band in self.bands(heads, &Attention::scaled(1.0)) {
            self.scores.launch(
                "select_keys",
                LaunchShape::of([band.queries.len(), 1], 256),
                &[
                    &self.band_scores(heads, &band)?,
                    &self.rows_from(weights, band.first_row())?,
                    &self.rows_from(&out, band.first_row())?,
                    &heads.query_heads,
                    &band.queries.len(),
                    &band.stride(),
                    &band.queries.start,
                    &1usize,
                    &keep.min(heads.length),
                    &heads.length,
                ],
            )?;
        }
        Ok(out)
    }

    fn bands(&self, heads: &Heads, attention: &Attention) -> Vec<Band> {
        let (length, ranges) = (heads.length, &attention.keys_seen(heads.length));
        let most_keys = length.min(window_of(heads, attention) + LONGEST_BAND);
        let size = self.slab_rows(4 * heads.query_heads * most_keys).min(LONGEST_BAND);
        let of_sequence = |sequence| {
            (0..length).step_by(size).map(move |first| {
                let queries = first..length.min(first + size);
                Band { sequence, keys: hull(&ranges[queries.clone()]), queries }
            })
        };
        (0..heads.rows).step_by(length).flat_map(of_sequence).collect()
    }

    /// The keys of a run within a band, or with `skip` set to their size, the values.
    fn keys_of<'a>(&self, heads: &'a Heads, band: &Band, run: &HeadRun, skip: usize) -> Result<Operand<'a>> {
        let (all, size) = (&heads.storage.get::<Packed>()?.keys_values, heads.key_size + heads.value_size);
        let start = (band.sequence + band.keys.start) * all.columns + run.first_key * size + skip;
        Ok(Operand::new(memory(all)?, self.dtype, start, all.columns).batched(run.key_step * size))
    }

    /// A run's part of a matrix with `size` columns for each query head.
    fn rows_of<'a>(&self, all: &'a Matrix, band: &Band, run: &HeadRun, size: usize) -> Result<Operand<'a>> {
        let start = band.first_row() * all.columns + run.first * size;
        Ok(Operand::new(memory(all)?, self.dtype, start, all.columns).batched(run.step * size))
    }

    /// f32 [query heads, queries, stride].
    fn band_scores(&self, heads: &Heads, band: &Band) -> Result<Memory> {
        let scores = self.gpu.driver.allocate(4 * heads.query_heads * band.scores())?;
        for run in head_runs(heads) {
            self.blas.multiply(Product {
                left: self.rows_of(&heads.storage.get::<Packed>()?.queries, band, &run, heads.key_size)?,
                right: self.keys_of(heads, band, &run, 0)?.transposed(),
                out: scores_of(&scores, DType::F32, band, &run),
                rows: band.queries.len(),
                columns: band.keys.len(),
                depth: heads.key_size,
                batch: run.count,
                accumulate: false,
            })?;
        }
        Ok(scores)
    }

    fn attend_band(
        &self,
        heads: &Heads,
        band: &Band,
        attention: &Attention,
        ranges: &Option<Arc<Table>>,
        sinks: Option<&Memory>,
        out: &Matrix,
    ) -> Result<()> {
        let weights = self.gpu.driver.allocate(self.dtype.size() * heads.query_heads * band.scores())?;
        self.scores.launch(
            "softmax",
            LaunchShape::covering(32 * heads.query_heads * band.queries.len()),
            &[
                &self.band_scores(heads, band)?,
                &weights,
                &heads.query_heads,
                &band.queries.len(),
                &band.keys.len(),
                &band.stride(),
                &band.queries.start,
                &band.keys.start,
                &attention.scale,
                &attention.cap.unwrap_or(0.0),
                &window_of(heads, attention),
                &sinks,
                &attention.selected.map(|selected| self.rows_from(selected, band.first_row())).transpose()?,
                ranges,
                &heads.length,
            ],
        )?;
        for run in head_runs(heads) {
            self.blas.multiply(Product {
                left: scores_of(&weights, self.dtype, band, &run),
                right: self.keys_of(heads, band, &run, heads.key_size)?,
                out: self.rows_of(out, band, &run, heads.value_size)?,
                rows: band.queries.len(),
                columns: heads.value_size,
                depth: band.keys.len(),
                batch: run.count,
                accumulate: false,
            })?;
        }
        Ok(())
    }
}

fn scores_of<'a>(all: &'a Memory, dtype: DType, band: &Band, run: &HeadRun) -> Operand<'a> {
    Operand::new(all, dtype, run.first * band.scores(), band.stride()).batched(run.step * band.scores())
}
