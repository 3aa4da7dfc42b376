//! The INT4 and FP8 encoders on the GPU, for bands of weights in host memory.

use std::sync::Arc;

use super::compiler::KernelFile;
use super::driver::Memory;
use super::gpu::{Gpu, both, lanes};
use super::kernel::{LaunchShape, Module};
use crate::error::{Result, bail, ensure};
use crate::option::DEVICE;
use crate::tensor::DType;

/// How a group's scale is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Int4Grid {
    /// slime's symmetric grid.
    Rtn,
    /// compressed-tensors' symmetric grid.
    MinMax,
    MinMaxAsymmetric,
}

/// How a block's scale is chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fp8Scale {
    /// The block's largest magnitude becomes 448.
    Amax,
    /// That scale, rounded up to a power of two.
    PowerOfTwo,
    /// One for all. If `rounded`, each quotient is first rounded to the weights' type.
    Given { divisor: f32, rounded: bool },
}

/// Encoders that give the CPU's bytes. Many threads may call them at once.
pub struct Quantizer {
    gpu: &'static Gpu,
    /// For bfloat16, float16 and float32.
    modules: [Arc<Module>; 3],
}

impl Quantizer {
    pub fn open() -> Result<Self> {
        let gpu = Gpu::get()?;
        let module = |bf16, f16| gpu.module(KernelFile::QUANTIZE, vec![("BF16", bf16), ("F16", f16)]);
        let (bf16, (f16, f32)) = both(|| module(1, 0), || both(|| module(0, 1), || module(0, 0)))?;
        Ok(Self { gpu, modules: [bf16, f16, f32] })
    }

    /// Encodes consecutive groups, whose size 8 divides, and says whether all weights were finite.
    /// Codes, two to a byte, and zero points are stored plus 8. Scales are rounded to `dtype`.
    #[allow(clippy::too_many_arguments)]
    pub fn int4(
        &self,
        dtype: DType,
        weights: &[u8],
        group: usize,
        grid: Int4Grid,
        codes: &mut [u8],
        scales: &mut [f32],
        zeros: &mut [u8],
    ) -> Result<bool> {
        let (groups, count) = (scales.len(), scales.len() * group);
        ensure!(
            group.is_multiple_of(8)
                && [weights.len(), 2 * codes.len(), zeros.len()] == [count * dtype.size(), count, groups],
            "the buffers do not fit {groups} groups of {group} weights"
        );
        let outs = [codes, bytemuck::cast_slice_mut(scales), zeros];
        let (sizes, lanes) = (outs.each_ref().map(|out| out.len()), lanes(group));
        self.encode(weights, &sizes, outs, |weights, results, flag| {
            let (codes, scales, zeros) = (&results[0], &results[1], &results[2]);
            self.module(dtype)?.launch(
                "encode_int4",
                LaunchShape::covering(groups * lanes),
                &[weights, &groups, &group, &lanes, &(grid as usize), codes, scales, zeros, flag],
            )
        })
    }

    /// Encodes whole rows in blocks, ragged at the edges, and says whether all weights were finite.
    /// There is a scale for each block, or none if it is given.
    #[allow(clippy::too_many_arguments)]
    pub fn fp8(
        &self,
        dtype: DType,
        weights: &[u8],
        columns: usize,
        block: [usize; 2],
        scale: Fp8Scale,
        codes: &mut [u8],
        scales: &mut [f32],
    ) -> Result<bool> {
        let (kind, given, rounded, block): (usize, f32, _, _) = match scale {
            Fp8Scale::Amax => (0, 0.0, false, block),
            Fp8Scale::PowerOfTwo => (1, 0.0, false, block),
            Fp8Scale::Given { divisor, rounded } => (2, divisor, rounded, [1, columns]),
        };
        ensure!(columns > 0 && !block.contains(&0), "cannot quantize empty rows or blocks");
        let rows = codes.len() / columns;
        let block = [block[0].min(rows.max(1)), block[1].min(columns)];
        let blocks = rows.div_ceil(block[0]) * columns.div_ceil(block[1]);
        let scale_count = if matches!(scale, Fp8Scale::Given { .. }) { 0 } else { blocks };
        ensure!(
            [weights.len(), codes.len(), scales.len()]
                == [codes.len() * dtype.size(), rows * columns, scale_count],
            "the buffers do not fit {rows} rows of {columns} weights"
        );
        let ([height, width], sizes) = (block, [codes.len(), 4 * blocks]);
        self.encode(weights, &sizes, [codes, bytemuck::cast_slice_mut(scales)], |weights, results, flag| {
            let (codes, scales) = (&results[0], &results[1]);
            self.module(dtype)?.launch(
                "encode_fp8",
                LaunchShape::of([blocks, 1], 256),
                &[weights, &rows, &columns, &height, &width, &kind, &given, &rounded, codes, scales, flag],
            )
        })
    }

    fn module(&self, dtype: DType) -> Result<&Module> {
        match dtype {
            DType::BF16 => Ok(&self.modules[0]),
            DType::F16 => Ok(&self.modules[1]),
            DType::F32 => Ok(&self.modules[2]),
            _ => bail!("the GPU does not quantize {dtype}"; "pass {DEVICE} cpu"),
        }
    }

    /// Sends the weights, has `launch` fill results of these sizes, and fetches those into `outs`.
    /// The kernel sets its last argument, a flag, if a weight is not finite.
    fn encode<const N: usize>(
        &self,
        weights: &[u8],
        sizes: &[usize; N],
        outs: [&mut [u8]; N],
        launch: impl FnOnce(&Memory, &[Memory], &Memory) -> Result<()>,
    ) -> Result<bool> {
        let Gpu { driver, transfers, .. } = self.gpu;
        let results = sizes.iter().map(|&bytes| driver.allocate(bytes)).collect::<Result<Vec<_>>>()?;
        let flag = transfers.upload_slice(&[0u32])?;
        launch(&transfers.upload_slice(weights)?, &results, &flag)?;
        for (memory, out) in results.iter().zip(outs) {
            transfers.download_slice(memory, out)?;
        }
        transfers.is_zero(&flag)
    }
}
