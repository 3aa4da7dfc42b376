//! Many small bf16 products in one launch of `experts.cu`, which finds their weights in a table.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::compiler::KernelFile;
use super::driver::Memory;
use super::gpu::Gpu;
use super::kernel::{LaunchShape, Table};
use crate::error::{Result, ensure};

/// The side of a block's tile, and its three stages of two padded operands.
const SIDE: usize = 128;
pub const SHARED_BYTES: usize = 3 * 2 * SIDE * (2 * 64 + 16);

/// An expert that waits for the common launch.
pub struct Expert {
    pub rows: Range<usize>,
    /// bfloat16 [outputs, inputs].
    pub weight: Arc<Memory>,
    /// f32 [outputs].
    pub bias: Option<Arc<Memory>>,
}

/// `Band` of `experts.cu`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Band {
    weight: u64,
    bias: u64,
    first_row: u32,
    rows: u32,
}

/// For each expert, its rows of `out = x · weightᵀ + bias`.
pub fn multiply(gpu: &Gpu, experts: &[Expert], shape: [usize; 2], x: &Memory, out: &Memory) -> Result<()> {
    let ([outputs, inputs], mut bands) = (shape, Vec::new());
    for Expert { rows, weight, bias } in experts {
        let fits = outputs.saturating_mul(inputs) <= weight.bytes() / 2
            && bias.as_ref().is_none_or(|bias| outputs <= bias.bytes() / 4);
        ensure!(fits && u32::try_from(rows.end).is_ok(), "an expert does not fit {shape:?}");
        bands.extend(rows.clone().step_by(SIDE).map(|first| Band {
            weight: weight.address(),
            bias: bias.as_deref().map_or(0, Memory::address),
            first_row: first as u32,
            rows: SIDE.min(rows.end - first) as u32,
        }));
    }
    let Some(last_row) = bands.iter().map(|band| band.first_row + band.rows - 1).max() else { return Ok(()) };
    // SAFETY: each weight and bias has the size that the launch below gives, and is borrowed beyond it.
    let table = unsafe { Table::new(&gpu.transfers, "const Band*", &bands, last_row as usize) }?;
    let blocks = [bands.len() * outputs.div_ceil(SIDE), 1];
    gpu.module(KernelFile::EXPERTS, vec![("BF16", 1)])?.launch(
        "multiply_experts",
        LaunchShape { blocks, threads: 128, shared_bytes: SHARED_BYTES },
        &[x, out, &table, &inputs, &outputs],
    )
}
