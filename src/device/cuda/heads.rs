//! Q/K RMSNorm, RoPE and KV packing: one fused kernel, and the chain of plain ones that it must equal.

use std::collections::HashSet;

use super::Cuda;
use super::compiler::{KernelFile, Macros};
use super::gpu::lanes;
use super::kernel::LaunchShape;
use crate::device::{Device, HeadLayout, Heads, Matrix, Rope, Storage};
use crate::error::{Result, ensure};

/// The heads that one warp takes.
const BATCH: usize = 4;

/// The storage of [`Heads`].
pub struct Packed {
    pub queries: Matrix,
    /// For each key head, its key and then its value.
    pub keys_values: Matrix,
}

/// What is known of the fused kernel.
pub struct Fusion {
    /// Nothing once it has failed its check.
    pub source: Option<KernelFile>,
    /// The forms in which it has passed, with the numbers of query heads, key heads and positions.
    pub proven: HashSet<(Macros, [usize; 3])>,
}

impl Default for Fusion {
    fn default() -> Self {
        Self { source: Some(KernelFile::HEADS), proven: HashSet::new() }
    }
}

struct HeadsCall<'a> {
    x: &'a Matrix,
    layout: &'a HeadLayout,
    rope: &'a Rope,
    length: usize,
}

impl HeadsCall<'_> {
    fn pairs(&self) -> usize {
        self.rope.table.elements() / 2 / self.length
    }

    fn lanes(&self) -> usize {
        lanes(self.layout.key_size.max(self.layout.value_size))
    }

    /// The fused kernel's macros, if it can take these heads, which it moves in aligned eights.
    fn macros(&self) -> Option<Macros> {
        let (HeadLayout { queries, keys, values, key_size, value_size, norms }, rope) =
            (self.layout, self.rope);
        let apart = if rope.interleaved { 2 * self.pairs() } else { self.pairs() };
        let mut sizes = [self.x.columns, *key_size, *value_size, rope.start, apart].into_iter();
        let mut starts = queries.iter().chain(keys).chain(values);
        let aligned = sizes.all(|size| size % 8 == 0) && starts.all(|start| start % 8 == 0);
        (aligned && *key_size.max(value_size) <= 8 * self.lanes()).then(|| {
            vec![
                ("KEY_SIZE", *key_size),
                ("VALUE_SIZE", *value_size),
                ("START", rope.start),
                ("PAIRS", self.pairs()),
                ("INTERLEAVED", rope.interleaved.into()),
                ("NORMED", norms.is_some().into()),
                ("LANES", self.lanes()),
                ("BATCH", BATCH),
            ]
        })
    }
}

impl Cuda {
    pub(super) fn split_heads(
        &self,
        x: &Matrix,
        layout: &HeadLayout,
        rope: &Rope,
        length: usize,
    ) -> Result<Heads> {
        Ok(Heads {
            rows: x.rows,
            length,
            query_heads: layout.queries.len(),
            key_heads: layout.keys.len(),
            key_size: layout.key_size,
            value_size: layout.value_size,
            storage: Storage::new(self.pack(&HeadsCall { x, layout, rope, length })?),
        })
    }

    fn pack(&self, call: &HeadsCall) -> Result<Packed> {
        let mut fusion = self.fusion.borrow_mut();
        let (Some(source), Some(macros)) = (fusion.source, call.macros()) else { return self.chain(call) };
        let form = (macros, [call.layout.queries.len(), call.layout.keys.len(), call.length]);
        if fusion.proven.contains(&form) {
            return self.fused(call, source, &form.0);
        }
        let expected = self.chain(call)?;
        let check = || {
            let fused = self.fused(call, source, &form.0)?;
            let same = self.same_bits(&fused.queries, &expected.queries)?
                && self.same_bits(&fused.keys_values, &expected.keys_values)?;
            ensure!(same, "its result is not that of the separate kernels, bit for bit");
            Ok(())
        };
        match check() {
            Ok(()) => drop(fusion.proven.insert(form)),
            Err(error) => {
                fusion.source = None;
                self.notes
                    .borrow_mut()
                    .push(format!("the fused Q/K norm and RoPE kernel is dropped: {error}"));
            }
        }
        Ok(expected)
    }

    fn same_bits(&self, ours: &Matrix, theirs: &Matrix) -> Result<bool> {
        let (differs, count) = (self.gpu.transfers.upload_slice(&[0u32])?, ours.rows * ours.columns);
        self.elements.launch("compare", LaunchShape::covering(count), &[ours, theirs, &count, &differs])?;
        self.gpu.transfers.is_zero(&differs)
    }

    fn fused(&self, call: &HeadsCall, source: KernelFile, macros: &Macros) -> Result<Packed> {
        let HeadsCall { x, layout, rope, length } = *call;
        let (query_heads, key_heads) = (layout.queries.len(), layout.keys.len());
        let queries = self.matrix(x.rows, query_heads * layout.key_size)?;
        let keys_values = self.matrix(x.rows, key_heads * (layout.key_size + layout.value_size))?;
        let norm = |index: usize| layout.norms.as_ref().map(|norms| &norms[index]);
        let scale = |index| self.optional_floats(norm(index).map(|norm| &norm.scale));
        let epsilon = |index| norm(index).map_or(0.0, |norm| norm.epsilon);
        let kinds = if layout.value_size > 0 { 2 } else { 1 };
        let batches = query_heads.div_ceil(BATCH) + kinds * key_heads.div_ceil(BATCH);
        let warps = x.rows.div_ceil(32 / call.lanes()) * batches;
        self.module(source, macros.iter().copied())?.launch(
            "pack_heads",
            LaunchShape::of([warps.div_ceil(4), 1], 128),
            &[
                x,
                &x.rows,
                &x.columns,
                &*self.column_list(&[&layout.queries[..], &layout.keys].concat())?,
                &*self.column_list(&layout.values)?,
                &query_heads,
                &key_heads,
                &scale(0)?,
                &epsilon(0),
                &scale(1)?,
                &epsilon(1),
                &self.floats(&rope.table)?,
                &length,
                &queries,
                &keys_values,
            ],
        )?;
        Ok(Packed { queries, keys_values })
    }

    /// Turns each head of `size` in place.
    pub(super) fn turn(&self, x: &Matrix, size: usize, rope: &Rope, length: usize) -> Result<()> {
        let (heads, pairs, table) =
            (x.columns / size, rope.table.elements() / 2 / length, self.floats(&rope.table)?);
        self.rows.launch(
            "rotate",
            LaunchShape::covering(x.rows * heads * pairs),
            &[x, &x.rows, &heads, &size, &table, &length, &rope.start, &pairs, &rope.interleaved],
        )
    }

    fn chain(&self, call: &HeadsCall) -> Result<Packed> {
        let HeadsCall { x, layout, rope, length } = *call;
        let size = layout.key_size;
        let run = |start: u32, size: usize| start..start + size as u32;
        let prepare = |starts: &[u32], index: usize| -> Result<Matrix> {
            let columns: Vec<u32> = starts.iter().flat_map(|&start| run(start, size)).collect();
            let mut heads = self.pick_columns(x, None, &columns)?;
            if let Some(norms) = &layout.norms {
                heads = self.norm(&heads, &norms[index])?;
            }
            self.turn(&heads, size, rope, length)?;
            Ok(heads)
        };
        let (queries, keys) = (prepare(&layout.queries, 0)?, prepare(&layout.keys, 1)?);
        let key_and_value = |head: usize| {
            let value = layout.values.get(head).map_or(0, |start| keys.columns as u32 + start);
            run((head * size) as u32, size).chain(run(value, layout.value_size))
        };
        let columns: Vec<u32> = (0..layout.keys.len()).flat_map(key_and_value).collect();
        Ok(Packed { queries, keys_values: self.pick_columns(&keys, Some(x), &columns)? })
    }
}
