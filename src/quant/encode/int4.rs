//! INT4 by groups of columns.

use super::{Encoding, packed, read_bands, store_scales};
use crate::device::cuda::{Int4Grid, Quantizer};
use crate::error::{AddContext, Result, ensure};
use crate::quant::importance::Importance;
use crate::quant::input::not_finite;
use crate::quant::kernels::{Float, Grid, int4, pack_nibbles};
use crate::quant::{Int4, Method, Packed};
use crate::tensor::{DType, Joint, JointOutput, Tensor};

/// Rows whose zero points share a word.
const ROWS_PER_WORD: usize = 8;

pub(super) fn encode<T: Float>(int4: Int4, name: String, weight: Tensor, encoding: Encoding) -> Packed {
    let (rows, columns) = (weight.shape()[0], weight.shape()[1]);
    let outputs = joint_outputs(int4, T::DTYPE, [rows, columns]);
    let (group, importance) = (int4.group_of(columns), Importance::of(&weight, int4.method));
    packed(&Joint::tensors(vec![weight.clone()], outputs, move |bands, outs| {
        let weights = read_bands::<T>(&weight, bands, ROWS_PER_WORD)?;
        let mut grids = vec![Grid::default(); weights.len() / group];
        let importance = importance.get::<T>()?.unwrap_or_default();
        let finite = match &encoding.gpu {
            Some(gpu) => encode_on_gpu(gpu, int4, &weights, outs[0], &mut grids)?,
            None => int4::encode(int4, &weights, columns, importance, outs[0], &mut grids),
        };
        if !finite {
            return Err(not_finite(&name));
        }
        store_grids(&grids, columns / group, T::DTYPE, &mut outs[1..]).context(&name)
    }))
}

fn encode_on_gpu<T: Float>(
    gpu: &Quantizer,
    int4: Int4,
    weights: &[T],
    codes: &mut [u8],
    grids: &mut [Grid],
) -> Result<bool> {
    let kind = match (int4.method, int4.asymmetric) {
        (Method::Rtn, _) => Int4Grid::Rtn,
        (_, false) => Int4Grid::MinMax,
        (_, true) => Int4Grid::MinMaxAsymmetric,
    };
    let (mut scales, mut zeros) = (vec![0.0; grids.len()], vec![0; grids.len()]);
    let group = weights.len() / grids.len();
    let finite =
        gpu.int4(T::DTYPE, bytemuck::cast_slice(weights), group, kind, codes, &mut scales, &mut zeros)?;
    for ((grid, scale), zero) in grids.iter_mut().zip(scales).zip(zeros) {
        *grid = Grid { scale, zero: f32::from(zero) - 8.0 };
    }
    Ok(finite)
}

/// Packs INT4 codes in 0..=15 and their groups' grids, both row-major, in memory.
pub fn pack_int4(
    int4: Int4,
    dtype: DType,
    shape: [usize; 2],
    codes: &[u8],
    grids: &[Grid],
) -> Result<Packed> {
    let [rows, columns] = shape;
    let groups = columns / int4.group_of(columns);
    ensure!(
        codes.len() == rows * columns && grids.len() == rows * groups,
        "{} codes and {} scales are no matrix of the shape {shape:?}",
        codes.len(),
        grids.len()
    );
    let outputs = joint_outputs(int4, dtype, shape);
    let buffer = |output: &JointOutput| vec![0; output.shape.iter().product::<usize>() * output.dtype.size()];
    let mut buffers: Vec<Vec<u8>> = outputs.iter().map(buffer).collect();
    for (codes, words) in codes.chunks(columns).zip(buffers[0].chunks_mut(columns.div_ceil(8) * 4)) {
        pack_nibbles(codes, words);
    }
    let mut rest: Vec<&mut [u8]> = buffers[1..].iter_mut().map(Vec::as_mut_slice).collect();
    store_grids(grids, groups, dtype, &mut rest)?;
    let tensor = |(output, bytes): (JointOutput, _)| Tensor::from_bytes(output.dtype, output.shape, bytes);
    Ok(packed(&outputs.into_iter().zip(buffers).map(tensor).collect::<Result<Vec<_>>>()?))
}

fn joint_outputs(int4: Int4, dtype: DType, [rows, columns]: [usize; 2]) -> Vec<JointOutput> {
    let groups = columns / int4.group_of(columns);
    let mut outputs = vec![
        JointOutput { dtype: DType::I32, shape: vec![rows, columns.div_ceil(8)], band_rows: ROWS_PER_WORD },
        JointOutput { dtype, shape: vec![rows, groups], band_rows: ROWS_PER_WORD },
    ];
    if int4.asymmetric {
        let shape = vec![rows.div_ceil(ROWS_PER_WORD), groups];
        outputs.push(JointOutput { dtype: DType::I32, shape, band_rows: 1 });
    }
    outputs
}

/// Fills the scales and, where there is a second buffer, the zero points, packed down the rows.
fn store_grids(grids: &[Grid], groups: usize, dtype: DType, outs: &mut [&mut [u8]]) -> Result<()> {
    let scales: Vec<f32> = grids.iter().map(|grid| grid.scale).collect();
    store_scales(dtype, &scales, outs[0])?;
    if let Some(zeros) = outs.get_mut(1) {
        zeros.fill(0);
        for (row, grids) in grids.chunks(groups).enumerate() {
            let words = &mut zeros.as_chunks_mut::<4>().0[row / ROWS_PER_WORD * groups..];
            for (word, grid) in words.iter_mut().zip(grids) {
                word[row % ROWS_PER_WORD / 2] |= grid.zero_code() << (row % 2 * 4);
            }
        }
    }
    Ok(())
}
