//! The CUDA device. Its libraries are loaded, and the kernels of `kernels/` compiled, on demand.
//!
//! [`driver`], [`compiler`] and [`blas`] wrap NVIDIA's three libraries, and [`libraries`] finds them.
//! [`kernel`] launches kernels and [`experts`] builds a table of addresses for one. No other module has
//! `unsafe`, because [`signature`] checks each launch against the kernel's declaration.
//! [`Gpu`] is what the whole process shares, and [`Cuda`] one job's [`Device`] on it.

mod attention;
mod batches;
mod blas;
mod compiler;
mod compressed;
mod delta;
mod driver;
mod experts;
mod gpu;
mod heads;
mod kernel;
mod libraries;
mod linear;
mod quantize;
mod router;
mod signature;
mod state_space;
mod streams;
#[cfg(test)]
mod tests;
mod transfer;
mod weights;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

pub use self::batches::{Batch, BatchEncoders, Encoder};
use self::blas::Blas;
use self::compiler::KernelFile;
use self::driver::Memory;
use self::gpu::{Gpu, both, lanes};
use self::heads::Fusion;
use self::kernel::{LaunchShape, Module, Table, Tail};
pub use self::quantize::{Fp8Scale, Int4Grid, Quantizer};
use self::weights::Weights;
use super::{
    Activation, Attention, ChannelDeltaRule, DeltaRule, Device, Entries, Glu, HeadLayout, Heads, Linear,
    Matrix, Modulation, Norm, Precision, Rope, Router, RunPooling, StateSpace, Storage, StreamWeights,
    WindowAttention,
};
use crate::error::Result;
use crate::tensor::{DType, Tensor, from_f32, to_f32};

/// The first GPU, or the reason why there is none.
pub fn open(precision: Precision) -> Result<Box<dyn Device>> {
    Ok(Box::new(Cuda::open(precision)?))
}

struct Cuda {
    gpu: &'static Gpu,
    /// The type of activations.
    dtype: DType,
    blas: Blas,
    elements: Arc<Module>,
    rows: Arc<Module>,
    scores: Arc<Module>,
    weights: RefCell<Weights>,
    /// Lists of columns and the like, of which a model has few, and every layer the same.
    column_lists: RefCell<HashMap<Vec<u32>, Arc<Table>>>,
    fusion: RefCell<Fusion>,
    notes: RefCell<Vec<String>>,
}

fn memory(x: &Matrix) -> Result<&Memory> {
    x.storage.get()
}

/// How many threads normalise a run of this size together.
fn lanes_of_norm(size: usize) -> usize {
    if size > 1024 { 256 } else { lanes(size) }
}

impl Cuda {
    fn open(precision: Precision) -> Result<Self> {
        let (gpu, bf16) = (Gpu::get()?, precision == Precision::Bf16);
        let module = |source| gpu.module(source, vec![("BF16", bf16.into())]);
        let modules = || {
            both(
                || module(KernelFile::ELEMENTS),
                || both(|| module(KernelFile::ROWS), || module(KernelFile::SCORES)),
            )
        };
        let ((elements, (rows, scores)), blas) = both(modules, || Blas::new(gpu.driver))?;
        Ok(Self {
            gpu,
            dtype: if bf16 { DType::BF16 } else { DType::F32 },
            blas,
            elements,
            rows,
            scores,
            weights: RefCell::new(Weights::new(gpu)?),
            column_lists: RefCell::default(),
            fusion: RefCell::default(),
            notes: RefCell::default(),
        })
    }

    fn module(
        &self,
        source: KernelFile,
        macros: impl IntoIterator<Item = (&'static str, usize)>,
    ) -> Result<Arc<Module>> {
        self.gpu.module(
            source,
            macros.into_iter().chain([("BF16", (self.dtype == DType::BF16).into())]).collect(),
        )
    }

    /// A matrix for a kernel to fill.
    fn matrix(&self, rows: usize, columns: usize) -> Result<Matrix> {
        Ok(Matrix {
            rows,
            columns,
            storage: Storage::new(self.gpu.driver.allocate(rows * columns * self.dtype.size())?),
        })
    }

    fn rows_from<'a>(&self, x: &'a Matrix, row: usize) -> Result<Tail<'a>> {
        Ok(Tail(memory(x)?, row * x.columns * self.dtype.size()))
    }

    fn floats(&self, tensor: &Tensor) -> Result<Arc<Memory>> {
        self.weights.borrow_mut().floats(tensor)
    }

    fn optional_floats(&self, tensor: Option<&Tensor>) -> Result<Option<Arc<Memory>>> {
        tensor.map(|tensor| self.floats(tensor)).transpose()
    }

    fn column_list(&self, columns: &[u32]) -> Result<Arc<Table>> {
        let mut lists = self.column_lists.borrow_mut();
        if !lists.contains_key(columns) {
            lists.insert(columns.to_vec(), Arc::new(Table::of_indices(&self.gpu.transfers, columns)?));
        }
        Ok(lists[columns].clone())
    }
}

impl Device for Cuda {
    fn name(&self) -> String {
        self.gpu.driver.name.clone()
    }

    fn precision(&self) -> Precision {
        if self.dtype == DType::BF16 { Precision::Bf16 } else { Precision::F32 }
    }

    fn take_notes(&self) -> Vec<String> {
        self.notes.take()
    }

    fn schedule(&self, weights: Vec<Tensor>) {
        self.weights.borrow_mut().schedule(weights);
    }

    fn keep_weights(&self) {
        self.weights.borrow_mut().keep();
    }

    fn finish(&self) -> Result<()> {
        Ok(self.gpu.driver.compute.synchronize()?)
    }

    fn upload(&self, values: &[f32], columns: usize) -> Result<Matrix> {
        let (dtype, size) = (self.dtype, self.dtype.size());
        let narrow = |offset: usize, out: &mut [u8]| {
            from_f32(dtype, &values[offset / size..][..out.len() / size], out)
        };
        let storage = Storage::new(self.gpu.transfers.upload(values.len() * size, narrow)?);
        Ok(Matrix { rows: values.len() / columns.max(1), columns, storage })
    }

    fn download(&self, x: &Matrix, out: &mut [f32]) -> Result<()> {
        let dtype = self.dtype;
        self.gpu.transfers.download(memory(x)?, dtype.size(), out, |bytes, out| to_f32(dtype, bytes, out))
    }

    fn grouped_linear(&self, x: &Matrix, groups: &[(usize, &Linear)]) -> Result<Matrix> {
        self.multiply_groups(x, groups)
    }

    fn norm(&self, x: &Matrix, norm: &Norm) -> Result<Matrix> {
        let (out, size) = (self.matrix(x.rows, x.columns)?, norm.scale.elements());
        let (runs, lanes) = (x.rows * x.columns / size.max(1), lanes_of_norm(size));
        let (scale, bias) = (self.floats(&norm.scale)?, self.optional_floats(norm.bias.as_ref())?);
        self.rows.launch(
            "normalize",
            LaunchShape::covering(runs * lanes),
            &[x, &out, &runs, &size, &lanes, &scale, &bias, &norm.epsilon],
        )?;
        Ok(out)
    }

    fn modulated_norm(&self, x: &Matrix, scales: Modulation, epsilon: f32) -> Result<Matrix> {
        let (out, lanes) = (self.matrix(x.rows, x.columns)?, lanes_of_norm(x.columns));
        let (Modulation { table, first, .. }, entries) = (scales, self.column_list(scales.entries)?);
        self.rows.launch(
            "modulated_norm",
            LaunchShape::covering(x.rows * lanes),
            &[x, &out, &x.rows, &x.columns, &lanes, &*entries, table, &table.columns, &first, &epsilon],
        )?;
        Ok(out)
    }

    fn add_gated(&self, x: &mut Matrix, change: &Matrix, gates: Modulation) -> Result<()> {
        let (Modulation { table, first, .. }, entries) = (gates, self.column_list(gates.entries)?);
        self.rows.launch(
            "add_gated",
            LaunchShape::by_eights(x.rows, x.columns),
            &[x, change, &x.rows, &x.columns, &*entries, table, &table.columns, &first],
        )
    }

    fn activate(&self, x: &Matrix, activation: Activation) -> Result<Matrix> {
        let (out, count) = (self.matrix(x.rows, x.columns)?, x.rows * x.columns);
        let shape = LaunchShape::by_eights(1, count);
        self.elements.launch("apply_activation", shape, &[x, &out, &count, &(activation as usize)])?;
        Ok(out)
    }

    fn add(&self, x: &mut Matrix, y: &Matrix) -> Result<()> {
        let count = x.rows * x.columns;
        self.elements.launch("add", LaunchShape::by_eights(1, count), &[x, y, &count])
    }

    fn gate(&self, x: &mut Matrix, gate: &Matrix, activation: Activation) -> Result<()> {
        let (count, spread) = (x.rows * x.columns, x.columns / gate.columns.max(1));
        self.elements.launch(
            "gate",
            LaunchShape::covering(count),
            &[x, gate, &count, &spread, &(activation as usize)],
        )
    }

    fn glu(&self, x: &Matrix, glu: Glu) -> Result<Matrix> {
        let out = self.matrix(x.rows, x.columns / 2)?;
        let Glu { activation, limit, offset } = glu;
        self.elements.launch(
            "glu",
            LaunchShape::by_eights(out.rows, out.columns),
            &[x, &out, &x.rows, &out.columns, &(activation as usize), &limit, &offset],
        )?;
        Ok(out)
    }

    fn squared_relu(&self, x: &Matrix) -> Result<Matrix> {
        let (out, count) = (self.matrix(x.rows, x.columns)?, x.rows * x.columns);
        self.elements.launch("squared_relu", LaunchShape::by_eights(1, count), &[x, &out, &count])?;
        Ok(out)
    }

    fn pick_columns(&self, x: &Matrix, beside: Option<&Matrix>, columns: &[u32]) -> Result<Matrix> {
        let (out, beside) = (self.matrix(x.rows, columns.len())?, beside.unwrap_or(x));
        let picks = self.column_list(columns)?;
        self.rows.launch(
            "pick_columns",
            LaunchShape::by_eights(out.rows, out.columns),
            &[x, &x.columns, beside, &beside.columns, &*picks, &out, &x.rows, &out.columns],
        )?;
        Ok(out)
    }

    fn pick_rows(&self, x: &Matrix, rows: &[u32]) -> Result<Matrix> {
        let out = self.matrix(rows.len(), x.columns)?;
        let picks = Table::of_indices(&self.gpu.transfers, rows)?;
        self.rows.launch(
            "pick_rows",
            LaunchShape::by_eights(out.rows, out.columns),
            &[x, &picks, &out, &out.rows, &out.columns],
        )?;
        Ok(out)
    }

    fn mix_rows(&self, x: &Matrix, rows: &[u32], weights: &[f32], each: usize) -> Result<Matrix> {
        let out = self.matrix(rows.len() / each.max(1), x.columns)?;
        let picks = Table::of_indices(&self.gpu.transfers, rows)?;
        let weights = self.gpu.transfers.upload_slice(weights)?;
        self.rows.launch(
            "mix_rows",
            LaunchShape::by_eights(out.rows, out.columns),
            &[x, &picks, &weights, &each, &out, &out.rows, &out.columns],
        )?;
        Ok(out)
    }

    fn choose_experts(&self, logits: &Matrix, router: &Router) -> Result<(Vec<u32>, Vec<f32>)> {
        self.route(logits, router)
    }

    fn pack_heads(&self, x: &Matrix, layout: &HeadLayout, rope: &Rope, length: usize) -> Result<Heads> {
        self.split_heads(x, layout, rope, length)
    }

    fn attend(&self, heads: &Heads, attention: &Attention) -> Result<Matrix> {
        self.attention(heads, attention)
    }

    fn select_keys(&self, heads: &Heads, weights: &Matrix, keep: usize) -> Result<Matrix> {
        self.index_keys(heads, weights, keep)
    }

    fn convolve(&self, x: &Matrix, taps: &Tensor, length: usize) -> Result<Matrix> {
        let (out, width) = (self.matrix(x.rows, x.columns)?, taps.elements() / x.columns.max(1));
        self.elements.launch(
            "convolve",
            LaunchShape::covering(x.rows * x.columns),
            &[x, &out, &x.rows, &x.columns, &self.floats(taps)?, &width, &length],
        )?;
        Ok(out)
    }

    fn delta_rule(&self, qkv: &Matrix, gates: &Matrix, rule: &DeltaRule, length: usize) -> Result<Matrix> {
        self.delta(qkv, gates, rule, delta::Decay::ByHead, length)
    }

    fn channel_delta_rule(
        &self,
        qkv: &Matrix,
        alpha: &Matrix,
        beta: &Matrix,
        rule: &ChannelDeltaRule,
        length: usize,
    ) -> Result<Matrix> {
        self.channel_delta(qkv, alpha, beta, rule, length)
    }

    fn rotate(&self, x: &mut Matrix, size: usize, rope: &Rope) -> Result<()> {
        self.turn(x, size, rope, rope.table.shape()[0])
    }

    fn pool_runs(&self, x: &Matrix, pooling: &RunPooling, length: usize) -> Result<Matrix> {
        self.pool(x, pooling, length)
    }

    fn select_entries(
        &self,
        queries: &Matrix,
        weights: &Matrix,
        entries: Entries,
        keep: usize,
        length: usize,
    ) -> Result<Matrix> {
        self.index_entries(queries, weights, entries, keep, length)
    }

    fn attend_window(
        &self,
        queries: &Matrix,
        keys: &Matrix,
        attention: &WindowAttention,
        length: usize,
    ) -> Result<Matrix> {
        self.window_attention(queries, keys, attention, length)
    }

    fn state_space(&self, x: &Matrix, space: &StateSpace, length: usize) -> Result<Matrix> {
        self.scan(x, space, length)
    }

    fn stream_weights(&self, x: &Matrix, logits: &Matrix, weights: &StreamWeights) -> Result<Matrix> {
        self.weigh(x, logits, weights)
    }

    fn read_streams(&self, x: &Matrix, weights: &Matrix) -> Result<Matrix> {
        self.sum_streams(x, weights)
    }

    fn write_streams(
        &self,
        x: &mut Matrix,
        change: &Matrix,
        gains: &Matrix,
        mixing: Option<&Matrix>,
    ) -> Result<()> {
        *x = self.mix_streams(x, change, gains, mixing)?;
        Ok(())
    }

    fn add_gram(&self, x: &Matrix, rows: Range<usize>, sum: &mut [f32]) -> Result<()> {
        self.gram(x, rows, sum)
    }
}
