//! A matrix plus its deltas: summed in f32 and rounded once.
//!
//! An element is one chain of fused multiply-adds in the order of the rank, so its bits depend on
//! neither the tile nor the processor. A general matrix product would not promise that.

use std::ops::Range;
use std::sync::OnceLock;

use super::delta::{Delta, Gain};
use super::held::Held;
use crate::error::{AddContext, Result, ensure};
use crate::tensor::{DType, Region, Scratch, Tensor, from_f32, to_f32, vectorized};

/// The block of sums that stays in registers.
const ROWS: usize = 4;
const LANES: usize = 16;

pub const TILE_BYTES: usize = 512 << 10;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Lanes([f32; LANES]);

/// A right factor in panels of [`LANES`] columns, each with all of its rows together.
type Panels = Vec<Lanes>;

struct Sum {
    name: String,
    base: Tensor,
    deltas: Vec<Delta>,
    panels: Held<Vec<Panels>>,
}

/// The matrix `base` after `deltas`. `name` is for messages.
pub fn merged(name: &str, base: &Tensor, deltas: &[Delta], dtype: DType) -> Result<Tensor> {
    if deltas.is_empty() {
        return base.cast(dtype);
    }
    let mut inputs = vec![base.clone()];
    for delta in deltas {
        inputs.extend([delta.left.clone(), delta.right.clone()]);
        inputs.extend(delta.gain.as_ref().map(|gain| gain.magnitudes.clone()));
    }
    let sum = Sum { name: name.into(), base: base.clone(), deltas: deltas.into(), panels: Held::new() };
    let fill = move |region: &Region, out: &mut [u8]| sum.fill(region, dtype, out);
    let tile_bytes = base.tile_bytes().next_multiple_of(ROWS * base.shape()[1] * dtype.size());
    Ok(Tensor::computed(dtype, base.shape().to_vec(), inputs, fill).with_tile_bytes(tile_bytes))
}

/// DoRA's factors for `sum`, the f32 matrix before them.
pub fn gain(sum: Tensor, axis: usize, magnitudes: Tensor) -> Gain {
    let (shape, inputs) = (magnitudes.shape().to_vec(), vec![sum.clone(), magnitudes.clone()]);
    let (wanted, all) = (magnitudes.clone(), OnceLock::<Result<Vec<f32>>>::new());
    let values = Tensor::computed(DType::F32, shape, inputs, move |region, out| {
        let gains = all.get_or_init(|| {
            let squares = squared_norms(&sum, axis)?;
            let magnitudes = finite(wanted.to_f32()?)?;
            Ok(magnitudes.iter().zip(squares).map(|(&magnitude, square)| ratio(magnitude, square)).collect())
        });
        let gains = gains.as_ref().map_err(Clone::clone)?;
        out.copy_from_slice(bytemuck::cast_slice(&gains[region.range(0)]));
        Ok(())
    });
    Gain { axis, values, magnitudes }
}

impl Sum {
    fn fill(&self, region: &Region, dtype: DType, out: &mut [u8]) -> Result<()> {
        let (wanted, width) = (region.range(1), self.base.shape()[1]);
        // A row's norm needs all of the row, and the product whole panels.
        let columns = match self.deltas.iter().any(|delta| matches!(delta.gain, Some(Gain { axis: 0, .. }))) {
            true => 0..width,
            false => wanted.start / LANES * LANES..wanted.end,
        };
        let rows = region.range(0);
        let batch = (TILE_BYTES / (columns.len() * self.base.dtype().size())).max(1).next_multiple_of(ROWS);
        // A base that wants large tiles, such as a transposed one, is slow to read in parts.
        let batch = if self.base.tile_bytes() > TILE_BYTES { rows.len() } else { batch };
        for (first, out) in
            rows.clone().step_by(batch).zip(out.chunks_mut(batch * wanted.len() * dtype.size()))
        {
            self.fill_rows(first..rows.end.min(first + batch), &columns, &wanted, dtype, out)?;
        }
        Ok(())
    }

    /// Computes `columns` of some rows, and stores those that are `wanted`.
    fn fill_rows(
        &self,
        rows: Range<usize>,
        columns: &Range<usize>,
        wanted: &Range<usize>,
        dtype: DType,
        out: &mut [u8],
    ) -> Result<()> {
        let subject = || format!("the adapter of {}", self.name);
        let pack_all = || self.deltas.iter().map(|delta| pack(&delta.right)).collect();
        let panels = self.panels.get(pack_all).with_context(subject)?;
        let steps = self.deltas.iter().map(|delta| DeltaRows::read(delta, &rows, columns));
        let steps = steps.collect::<Result<Vec<_>>>().with_context(subject)?;

        let row_bytes = columns.len() * self.base.dtype().size();
        let mut base = Scratch::new(rows.len() * row_bytes);
        self.base.fill(&Region::from_ranges([rows, columns.clone()]), &mut base)?;

        // One more than needed: at a power of two, the rows would all compete for one cache set.
        let stride = columns.len().next_multiple_of(LANES) + LANES;
        let mut block = Scratch::<f32>::new(ROWS * stride);
        block.fill(0.0);
        let out_bytes = wanted.len() * dtype.size();
        for (index, (base, out)) in
            base.chunks(ROWS * row_bytes).zip(out.chunks_mut(ROWS * out_bytes)).enumerate()
        {
            for (bytes, row) in base.chunks(row_bytes).zip(block.chunks_mut(stride)) {
                to_f32(self.base.dtype(), bytes, &mut row[..columns.len()])?;
            }
            for (step, panels) in steps.iter().zip(panels.iter()) {
                let panels =
                    &panels[columns.start / LANES * step.rank..columns.end.div_ceil(LANES) * step.rank];
                add_product(&mut block, &step.left[index * step.rank..][..step.rank], panels, step.scale);
                for (row, values) in block.chunks_mut(stride).take(base.len() / row_bytes).enumerate() {
                    step.rescale(index * ROWS + row, &mut values[..columns.len()]);
                }
            }
            for (bytes, row) in out.chunks_mut(out_bytes).zip(block.chunks(stride)) {
                from_f32(dtype, &row[wanted.start - columns.start..][..wanted.len()], bytes)?;
            }
        }
        Ok(())
    }
}

/// What one delta needs for some rows.
struct DeltaRows {
    rank: usize,
    scale: f32,
    /// For each block of rows and each index of the rank, the rows' values.
    left: Vec<[f32; ROWS]>,
    rescaling: Rescaling,
}

enum Rescaling {
    None,
    /// The norms that the rows must have.
    Rows(Vec<f32>),
    /// The factors of the columns.
    Columns(Vec<f32>),
}

impl DeltaRows {
    fn read(delta: &Delta, rows: &Range<usize>, columns: &Range<usize>) -> Result<Self> {
        let rank = delta.rank();
        let read = |tensor: &Tensor, range: &Range<usize>| finite(tensor.slice(0, range.clone())?.to_f32()?);
        let mut left = vec![[0.0; ROWS]; rows.len().div_ceil(ROWS) * rank];
        for (row, values) in read(&delta.left, rows)?.chunks(rank).enumerate() {
            for (slot, &value) in left[row / ROWS * rank..].iter_mut().zip(values) {
                slot[row % ROWS] = value;
            }
        }
        let rescaling = match &delta.gain {
            None => Rescaling::None,
            Some(Gain { axis: 0, magnitudes, .. }) => Rescaling::Rows(read(magnitudes, rows)?),
            Some(Gain { values, .. }) => Rescaling::Columns(read(values, columns)?),
        };
        Ok(Self { rank, scale: delta.scale, left, rescaling })
    }

    fn rescale(&self, row: usize, values: &mut [f32]) {
        match &self.rescaling {
            Rescaling::None => {}
            Rescaling::Rows(magnitudes) => {
                let gain = ratio(magnitudes[row], squared_norm(values));
                values.iter_mut().for_each(|value| *value *= gain);
            }
            Rescaling::Columns(gains) => {
                values.iter_mut().zip(gains).for_each(|(value, gain)| *value *= gain)
            }
        }
    }
}

pub fn finite(values: Vec<f32>) -> Result<Vec<f32>> {
    ensure!(
        values.iter().fold(true, |all, value| all & value.is_finite()),
        "it holds NaN or infinity"; "the training diverged; merge an earlier checkpoint"
    );
    Ok(values)
}

fn pack(right: &Tensor) -> Result<Panels> {
    let (rank, width) = (right.shape()[0], right.shape()[1]);
    let mut panels = vec![Lanes([0.0; LANES]); width.div_ceil(LANES) * rank];
    for (index, row) in finite(right.to_f32()?)?.chunks(width).enumerate() {
        let (whole, rest) = row.as_chunks();
        for (panel, lanes) in panels.chunks_mut(rank).zip(whole) {
            panel[index].0 = *lanes;
        }
        if !rest.is_empty() {
            panels[whole.len() * rank + index].0[..rest.len()].copy_from_slice(rest);
        }
    }
    Ok(panels)
}

/// Adds `scale * left @ right` to the [`ROWS`] rows of `block`.
fn add_product(block: &mut [f32], left: &[[f32; ROWS]], panels: &[Lanes], scale: f32) {
    vectorized(
        #[inline(always)]
        move || {
            let block = block.as_chunks_mut::<LANES>().0;
            let stride = block.len() / ROWS;
            for (at, panel) in panels.chunks_exact(left.len()).enumerate() {
                let mut sums = [[0.0f32; LANES]; ROWS];
                for (factors, Lanes(lanes)) in left.iter().zip(panel) {
                    for row in 0..ROWS {
                        for lane in 0..LANES {
                            sums[row][lane] = factors[row].mul_add(lanes[lane], sums[row][lane]);
                        }
                    }
                }
                for (row, sums) in sums.iter().enumerate() {
                    let values = &mut block[row * stride + at];
                    for lane in 0..LANES {
                        values[lane] = scale.mul_add(sums[lane], values[lane]);
                    }
                }
            }
        },
    )
}

fn squared_norm(values: &[f32]) -> f64 {
    vectorized(
        #[inline(always)]
        move || {
            let square = |value: f32| f64::from(value) * f64::from(value);
            let (whole, rest) = values.as_chunks::<LANES>();
            let mut sums = [0.0; LANES];
            for lanes in whole {
                for lane in 0..LANES {
                    sums[lane] += square(lanes[lane]);
                }
            }
            sums.into_iter().chain(rest.iter().copied().map(square)).sum()
        },
    )
}

/// The squared norm of each row (axis 0) or column (axis 1).
fn squared_norms(matrix: &Tensor, axis: usize) -> Result<Vec<f64>> {
    let (height, width) = (matrix.shape()[0], matrix.shape()[1]);
    let mut squares = vec![0.0; matrix.shape()[axis]];
    let batch = (TILE_BYTES / (size_of::<f32>() * width)).max(1);
    for first in (0..height).step_by(batch) {
        let region = Region::rows(matrix.shape(), first..height.min(first + batch));
        let mut values = Scratch::new(region.elements());
        matrix.read_f32(&region, &mut values)?;
        for (row, values) in values.chunks(width).enumerate() {
            if axis == 0 {
                squares[first + row] = squared_norm(values);
            } else {
                squares.iter_mut().zip(values).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
            }
        }
    }
    Ok(squares)
}

/// A row of zeros has no direction, and stays as it is.
fn ratio(magnitude: f32, squared_norm: f64) -> f32 {
    if squared_norm == 0.0 { 0.0 } else { (f64::from(magnitude) / squared_norm.sqrt()) as f32 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random(rng: &mut fastrand::Rng, shape: Vec<usize>) -> Tensor {
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.f32() - 0.5).collect();
        Tensor::from_bytes(DType::F32, shape, bytemuck::cast_slice(&values).to_vec()).unwrap()
    }

    /// One delta, an element at a time in f64.
    fn apply(matrix: &mut [f64], width: usize, delta: &Delta) {
        let (left, right) = (delta.left.to_f32().unwrap(), delta.right.to_f32().unwrap());
        for (at, value) in matrix.iter_mut().enumerate() {
            let term =
                |k| f64::from(left[at / width * delta.rank() + k]) * f64::from(right[k * width + at % width]);
            *value += f64::from(delta.scale) * (0..delta.rank()).map(term).sum::<f64>();
        }
        if let Some(Gain { axis, magnitudes, .. }) = &delta.gain {
            let (before, magnitudes) = (matrix.to_vec(), magnitudes.to_f32().unwrap());
            let line = |at: usize| [at / width, at % width][*axis];
            for (at, value) in matrix.iter_mut().enumerate() {
                let others = (0..before.len()).filter(|&other| line(other) == line(at));
                *value *= f64::from(magnitudes[line(at)])
                    / others.map(|other| before[other].powi(2)).sum::<f64>().sqrt();
            }
        }
    }

    #[test]
    fn every_region_has_the_bits_of_the_whole_which_is_the_exact_sum() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..60 {
            let shape = vec![rng.usize(2..12), rng.usize(2..50)];
            let base = random(&mut rng, shape.clone()).cast(DType::BF16).unwrap();
            let mut exact: Vec<f64> = base.to_f32().unwrap().into_iter().map(f64::from).collect();
            let mut deltas = Vec::new();
            for _ in 0..rng.usize(1..4) {
                let rank = rng.usize(1..7);
                let (left, right) =
                    (random(&mut rng, vec![shape[0], rank]), random(&mut rng, vec![rank, shape[1]]));
                let mut delta = Delta::new(left, right, 1.5);
                if let axis @ (0 | 1) = rng.usize(0..4) {
                    let sum =
                        merged("w", &base, &[&deltas[..], &[delta.clone()]].concat(), DType::F32).unwrap();
                    delta.gain = Some(gain(sum, axis, random(&mut rng, vec![shape[axis]])));
                }
                apply(&mut exact, shape[1], &delta);
                deltas.push(delta);
            }
            let sum = merged("w", &base, &deltas, DType::F32).unwrap();
            for (have, want) in sum.to_f32().unwrap().iter().zip(&exact) {
                assert!((f64::from(*have) - want).abs() < 1e-5, "{have} is not {want}");
            }
            let whole = Tensor::from_bytes(DType::F32, shape.clone(), sum.to_bytes().unwrap()).unwrap();
            let region = Region::from_ranges(shape.iter().map(|&len| {
                let start = rng.usize(..len);
                start..rng.usize(start + 1..=len)
            }));
            let rounded = merged("w", &base, &deltas, DType::BF16).unwrap().crop(&region).unwrap();
            let expected = whole.cast(DType::BF16).unwrap().crop(&region).unwrap();
            assert_eq!(rounded.to_bytes().unwrap(), expected.to_bytes().unwrap());
        }
    }
}
