//! Linear layers: large ones by cuBLAS, and in bf16 all small experts in one launch.

use std::ops::Range;
use std::sync::Arc;

use super::blas::{Operand, Product};
use super::driver::Memory;
use super::experts::{self, Expert};
use super::kernel::{LaunchShape, Tail};
use super::weights::GpuWeight;
use super::{Cuda, memory};
use crate::device::{Linear, Matrix};
use crate::error::{AddContext, Result, ensure};
use crate::tensor::DType;

/// From this many multiplications on, one product fills the GPU, and cuBLAS does it faster.
const LARGE: usize = 1 << 32;

impl Cuda {
    pub(super) fn multiply_groups(&self, x: &Matrix, groups: &[(usize, &Linear)]) -> Result<Matrix> {
        let outputs = groups.first().context("there is no linear layer to apply")?.1.weight.shape()[0];
        let fits = |linear: &Linear| {
            linear.weight.shape() == [outputs, x.columns]
                && linear.bias.as_ref().is_none_or(|bias| bias.elements() == outputs)
        };
        ensure!(
            groups.iter().all(|group| fits(group.1))
                && groups.iter().map(|group| group.0).sum::<usize>() == x.rows,
            "linear layers do not fit {} rows of {}",
            x.rows,
            x.columns
        );
        let out = self.matrix(x.rows, outputs)?;
        let batched = groups.len() > 1
            && self.dtype == DType::BF16
            && (x.columns | outputs).is_multiple_of(8)
            && self.gpu.runs_tiles(experts::SHARED_BYTES);
        let multiply_batch = |batch: &[Expert]| {
            experts::multiply(self.gpu, batch, [outputs, x.columns], memory(x)?, memory(&out)?)
        };
        let (mut batch, mut first) = (Vec::new(), 0);
        for &(count, linear) in groups {
            let rows = first..first + count;
            first = rows.end;
            let weight = self.weights.borrow_mut().take(&linear.weight)?;
            let bias = self.optional_floats(linear.bias.as_ref())?;
            if !batched || count * x.columns * outputs >= LARGE {
                self.multiply(x, rows, &weight, bias.as_deref(), &out)?;
                continue;
            }
            let weight = self.converted(&weight, 0..outputs * x.columns)?;
            let bytes = weight.bytes();
            batch.push(Expert { rows, weight, bias });
            if self.weights.borrow().too_much_to_hold(batch.len() * bytes) {
                multiply_batch(&std::mem::take(&mut batch))?;
            }
        }
        multiply_batch(&batch)?;
        Ok(out)
    }

    fn multiply(
        &self,
        x: &Matrix,
        rows: Range<usize>,
        weight: &GpuWeight,
        bias: Option<&Memory>,
        out: &Matrix,
    ) -> Result<()> {
        let (inputs, outputs, size) = (x.columns, out.columns, self.dtype.size());
        if let Some(bias) = bias {
            let start = self.rows_from(out, rows.start)?;
            let grid = LaunchShape::by_eights(rows.len(), outputs);
            self.elements.launch("repeat_row", grid, &[bias, &start, &rows.len(), &outputs])?;
        }
        // A weight in another type is converted a slab at a time.
        let slab = if weight.dtype == self.dtype { outputs } else { self.slab_rows(inputs * size) };
        for first in (0..outputs).step_by(slab.max(1)) {
            let columns = slab.min(outputs - first);
            let part = self.converted(weight, first * inputs..(first + columns) * inputs)?;
            self.blas.multiply(Product {
                left: Operand::new(memory(x)?, self.dtype, rows.start * inputs, inputs),
                right: Operand::new(&part, self.dtype, 0, inputs).transposed(),
                out: Operand::new(memory(out)?, self.dtype, rows.start * outputs + first, outputs),
                rows: rows.len(),
                columns,
                depth: inputs,
                batch: 1,
                accumulate: bias.is_some(),
            })?;
        }
        Ok(())
    }

    /// Some elements of a weight in the type of the activations, or all if it has that type.
    fn converted(&self, weight: &GpuWeight, elements: Range<usize>) -> Result<Arc<Memory>> {
        if weight.dtype == self.dtype {
            return Ok(weight.memory.clone());
        }
        let out = self.gpu.driver.allocate(elements.len() * self.dtype.size())?;
        let start = Tail(&weight.memory, elements.start * weight.dtype.size());
        let kernel = format!("from_{}", weight.dtype);
        self.elements.launch(
            &kernel,
            LaunchShape::by_eights(1, elements.len()),
            &[&start, &out, &elements.len()],
        )?;
        Ok(Arc::new(out))
    }

    /// How many rows of a temporary matrix to hold at once.
    pub(super) fn slab_rows(&self, row_bytes: usize) -> usize {
        (self.weights.borrow().budget / 2 / row_bytes.max(1) / 8 * 8).max(8)
    }

    pub(super) fn gram(&self, x: &Matrix, rows: Range<usize>, sum: &mut [f32]) -> Result<()> {
        let (side, slab) = (x.columns, self.slab_rows(4 * x.columns));
        if rows.is_empty() || side == 0 {
            return Ok(());
        }
        for (index, sum) in sum.chunks_mut(slab * side).enumerate() {
            let part = self.gpu.driver.allocate(size_of_val(sum))?;
            self.blas.multiply(Product {
                left: Operand::new(memory(x)?, self.dtype, rows.start * side + index * slab, side)
                    .transposed(),
                right: Operand::new(memory(x)?, self.dtype, rows.start * side, side),
                out: Operand::new(&part, DType::F32, 0, side),
                rows: sum.len() / side,
                columns: side,
                depth: rows.len(),
                batch: 1,
                accumulate: false,
            })?;
            self.gpu.transfers.download(&part, 4, sum, |bytes, sum| {
                sum.iter_mut()
                    .zip(bytes.as_chunks().0)
                    .for_each(|(sum, term)| *sum += f32::from_le_bytes(*term));
                Ok(())
            })?;
        }
        Ok(())
    }
}
