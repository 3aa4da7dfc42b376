//! Weights to codes and scales, lazily, reading each weight once for both.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::importance::column_importance;
use super::kernels::{Float, Grid, e2m1, e4m3, int4, pack_nibbles, power_of_two, vectorized, with_float};
use super::scheme::MX_GROUP;
use super::{Fp8, Int4, Method, Scheme, SharedAmax, Strategy};
use crate::device::cuda::{Fp8Scale, Int4Grid, Quantizer};
use crate::error::{Context, Error, Result, ensure};
use crate::tensor::{DType, Joint, JointOutput, Scratch, Tensor, from_f32};

/// Rows whose zero points share a word.
const ROWS_PER_WORD: usize = 8;
/// Smaller tiles do not repay the trip to a GPU.
const GPU_TILE: usize = 4 << 20;

/// A quantized weight, in the shapes and dtypes that its scheme stores.
#[derive(Clone, Debug)]
pub struct Packed {
    pub codes: Tensor,
    pub scales: Tensor,
    pub zero_points: Option<Tensor>,
}

/// What an encoding may know beyond the weight itself.
#[derive(Clone, Default)]
pub struct Encoding {
    /// For FP8 per tensor: the weights that share this one's scale, itself among them.
    pub shared: Option<Arc<SharedAmax>>,

    /// Used where [`Scheme::has_gpu_kernel`].
    pub gpu: Option<Arc<Quantizer>>,
}

impl Scheme {
    pub fn encode(&self, name: &str, weight: &Tensor) -> Result<Packed> {
        self.encode_with(name, weight, &Encoding::default())
    }

    pub fn encode_with(&self, name: &str, weight: &Tensor, encoding: &Encoding) -> Result<Packed> {
        self.check(name, weight.shape())?;
        let (mut weight, name, mut encoding) = (readable(name, weight)?, name.to_owned(), encoding.clone());
        encoding.gpu.take_if(|_| !self.has_gpu_kernel());
        if encoding.gpu.is_some() && weight.tile_bytes() < GPU_TILE {
            weight = weight.with_tile_bytes(GPU_TILE);
        }
        with_float!(weight.dtype(), T => match *self {
            Self::Int4(int4) => Ok(encode_int4::<T>(int4, name, weight, encoding)),
            Self::Fp8(fp8) if fp8.strategy == Strategy::Tensor => encode_fp8_tensor::<T>(fp8, name, weight, encoding),
            Self::Fp8(fp8) => Ok(encode_fp8_blocks::<T>(fp8, name, weight, encoding)),
            Self::Mxfp4 => encode_mxfp4::<T>(name, &weight),
        })
    }

    pub fn has_gpu_kernel(&self) -> bool {
        match self {
            Self::Int4(Int4 { group, method, .. }) => {
                matches!(method, Method::Rtn | Method::Minmax)
                    && group.is_some_and(|group| group.is_multiple_of(8))
            }
            Self::Fp8(fp8) => fp8.scale_dtype == DType::F32,
            Self::Mxfp4 => false,
        }
    }
}

impl Packed {
    /// Packs INT4 codes in 0..=15 and their groups' grids, both row-major, in memory.
    pub fn from_int4(
        int4: Int4,
        dtype: DType,
        shape: [usize; 2],
        codes: &[u8],
        grids: &[Grid],
    ) -> Result<Self> {
        let [rows, columns] = shape;
        let groups = columns / int4.group_of(columns);
        ensure!(
            codes.len() == rows * columns && grids.len() == rows * groups,
            "{} codes and {} scales are no matrix of the shape {shape:?}",
            codes.len(),
            grids.len()
        );
        let outputs = int4_outputs(int4, dtype, shape);
        let buffer =
            |output: &JointOutput| vec![0; output.shape.iter().product::<usize>() * output.dtype.size()];
        let mut buffers: Vec<Vec<u8>> = outputs.iter().map(buffer).collect();
        for (codes, packed) in codes.chunks(columns).zip(buffers[0].chunks_mut(columns.div_ceil(8) * 4)) {
            pack_nibbles(codes, packed);
        }
        store_grids(
            grids,
            groups,
            dtype,
            &mut buffers[1..].iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>(),
        )?;
        let tensor =
            |(output, bytes): (JointOutput, _)| Tensor::from_bytes(output.dtype, output.shape, bytes);
        Ok(Self::from_outputs(&outputs.into_iter().zip(buffers).map(tensor).collect::<Result<Vec<_>>>()?))
    }

    pub fn try_map(self, mut change: impl FnMut(Tensor) -> Result<Tensor>) -> Result<Self> {
        let (codes, scales) = (change(self.codes)?, change(self.scales)?);
        Ok(Self { codes, scales, zero_points: self.zero_points.map(change).transpose()? })
    }

    fn from_outputs(outputs: &[Tensor]) -> Self {
        Self { codes: outputs[0].clone(), scales: outputs[1].clone(), zero_points: outputs.get(2).cloned() }
    }
}

fn int4_outputs(int4: Int4, dtype: DType, [rows, columns]: [usize; 2]) -> Vec<JointOutput> {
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

fn store_scales(dtype: DType, scales: &[f32], out: &mut [u8]) -> Result<()> {
    let finite = scales.iter().fold(true, |finite, scale| finite & scale.is_finite());
    ensure!(finite, "its range is too wide for a {dtype} scale"; "use --dtype float32");
    if dtype.is_float() {
        return from_f32(dtype, scales, out);
    }
    for (exponent, scale) in out.iter_mut().zip(scales) {
        *exponent = (scale.to_bits() >> 23) as u8;
    }
    Ok(())
}

fn encode_int4<T: Float>(int4: Int4, name: String, weight: Tensor, encoding: Encoding) -> Packed {
    let (rows, columns) = (weight.shape()[0], weight.shape()[1]);
    let outputs = int4_outputs(int4, T::DTYPE, [rows, columns]);
    let (group, importance) = (int4.group_of(columns), OnceLock::new());
    Packed::from_outputs(&Joint::tensors(vec![weight.clone()], outputs, move |bands, outs| {
        let weights = read_bands::<T>(&weight, bands, ROWS_PER_WORD)?;
        let mut grids = vec![Grid::default(); weights.len() / group];
        let importance: &Vec<f32> = match int4.method {
            Method::Rtn | Method::Minmax => &Vec::new(),
            // Threads that come early each take the same sample, rather than wait for one another.
            Method::Mse | Method::Gptq => match importance.get() {
                Some(known) => known,
                None => {
                    let sampled = column_importance::<T>(&weight)?;
                    importance.get_or_init(|| sampled)
                }
            },
        };
        let finite = match &encoding.gpu {
            Some(gpu) => int4_on_gpu(gpu, int4, &weights, outs[0], &mut grids)?,
            None => vectorized(
                #[inline(always)]
                || int4::encode(int4, &weights, columns, importance, outs[0], &mut grids),
            ),
        };
        if !finite {
            return Err(not_finite(&name));
        }
        store_grids(&grids, columns / group, T::DTYPE, &mut outs[1..]).context(&name)
    }))
}

fn int4_on_gpu<T: Float>(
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

fn encode_fp8_blocks<T: Float>(fp8: Fp8, name: String, weight: Tensor, encoding: Encoding) -> Packed {
    let (rows, columns) = (weight.shape()[0], weight.shape()[1]);
    let [height, width] = fp8.strategy.block_of([rows, columns]);
    let block = [height.min(rows), width.min(columns)];
    let grid = vec![rows.div_ceil(height), columns.div_ceil(width)];
    let outputs = vec![
        JointOutput { dtype: DType::F8E4M3, shape: vec![rows, columns], band_rows: block[0] },
        JointOutput { dtype: fp8.scale_dtype, shape: grid, band_rows: 1 },
    ];
    Packed::from_outputs(&Joint::tensors(vec![weight.clone()], outputs, move |bands, outs| {
        let weights = read_bands::<T>(&weight, bands, block[0])?;
        let mut scales = vec![0.0; outs[1].len() / fp8.scale_dtype.size()];
        let rule = if fp8.power_of_two { Fp8Scale::PowerOfTwo } else { Fp8Scale::Amax };
        let finite = match &encoding.gpu {
            Some(gpu) => {
                gpu.fp8(T::DTYPE, bytemuck::cast_slice(&weights), columns, block, rule, outs[0], &mut scales)?
            }
            None => vectorized(
                #[inline(always)]
                || e4m3::encode_blocks(fp8, &weights, columns, block, outs[0], &mut scales),
            ),
        };
        if !finite {
            return Err(not_finite(&name));
        }
        store_scales(fp8.scale_dtype, &scales, outs[1]).context(&name)
    }))
}

fn encode_fp8_tensor<T: Float>(fp8: Fp8, name: String, weight: Tensor, encoding: Encoding) -> Result<Packed> {
    let amax = match &encoding.shared {
        Some(shared) => shared.clone(),
        None => Arc::new(SharedAmax::new([(name.as_str(), &weight)])?),
    };
    let (inputs, shape) = (amax.inputs(), weight.shape().to_vec());
    let scale = move || Ok::<_, Error>(e4m3::scale::<T>(fp8, amax.get()?));
    let stored = scale.clone();
    let scales = Tensor::computed(fp8.scale_dtype, vec![1], inputs.clone(), move |_, out| {
        store_scales(fp8.scale_dtype, &[stored()?], out)
    });
    let codes = Tensor::computed(DType::F8E4M3, shape, inputs, move |region, out| {
        let scale = scale()?;
        let mut weights = Scratch::<T>::new(out.len());
        weight.fill(region, bytemuck::cast_slice_mut(&mut weights))?;
        // slime divides in the weight's own type, which float16 can only do for a scale that it holds.
        let narrow = fp8.scale_dtype == DType::F32 && (T::DTYPE == DType::BF16 || scale >= power_of_two(-14));
        let divisor = if narrow { T::round(scale) } else { scale };
        if let Some(gpu) = &encoding.gpu {
            let (weights, columns) = (bytemuck::cast_slice(&weights), region.shape[1]);
            let rule = Fp8Scale::Given { divisor, rounded: narrow };
            return gpu.fp8(T::DTYPE, weights, columns, [1, columns], rule, out, &mut []).map(drop);
        }
        vectorized(
            #[inline(always)]
            || match narrow {
                true => e4m3::encode_scaled::<T, T>(&weights, divisor, out),
                false => e4m3::encode_scaled::<T, f32>(&weights, divisor, out),
            },
        );
        Ok(())
    });
    Ok(Packed { codes, scales, zero_points: None })
}

fn encode_mxfp4<T: Float>(name: String, weight: &Tensor) -> Result<Packed> {
    let (experts, columns, rows) = (weight.shape()[0], weight.shape()[1], weight.shape()[2]);
    let groups = columns / MX_GROUP;
    let weight = weight.permute(&[0, 2, 1])?.reshape(vec![experts * rows, columns])?;
    // The rows are columns of the source: a band must be wide to be read at any speed.
    let band_rows = (1..=rows.min(512)).rfind(|&len| rows.is_multiple_of(len)).unwrap_or(1);
    let output = |len| JointOutput { dtype: DType::U8, shape: vec![experts * rows, len], band_rows };
    let outputs = vec![output(columns / 2), output(groups)];
    let outputs = Joint::tensors(vec![weight.clone()], outputs, move |bands, outs| {
        let weights = read_bands::<T>(&weight, bands, band_rows)?;
        let (codes, scales) = outs.split_at_mut(1);
        let finite = vectorized(
            #[inline(always)]
            || e2m1::encode(&weights, codes[0], scales[0]),
        );
        if finite { Ok(()) } else { Err(not_finite(&name)) }
    });
    Ok(Packed {
        codes: outputs[0].reshape(vec![experts, rows, groups, MX_GROUP / 2])?,
        scales: outputs[1].reshape(vec![experts, rows, groups])?,
        zero_points: None,
    })
}

/// The same tensor, except that reading a NaN or an infinity from it fails.
pub fn checked_finite(name: &str, tensor: &Tensor) -> Tensor {
    if !matches!(tensor.dtype(), DType::BF16 | DType::F16 | DType::F32) {
        return tensor.clone();
    }
    let (name, input) = (name.to_owned(), tensor.clone());
    Tensor::computed(tensor.dtype(), tensor.shape().to_vec(), vec![tensor.clone()], move |region, out| {
        input.fill(region, out)?;
        let amax = with_float!(input.dtype(), T => {
            let copy: Vec<T>;
            let values = match bytemuck::try_cast_slice(out) {
                Ok(aligned) => aligned,
                Err(_) => {
                    copy = bytemuck::pod_collect_to_vec(out);
                    &copy[..]
                }
            };
            vectorized(#[inline(always)] || T::amax(values))
        });
        if amax.is_finite() { Ok(()) } else { Err(not_finite(&name)) }
    })
}

pub(super) fn not_finite(name: &str) -> Error {
    Error::damaged(format!("{name} holds a NaN or an infinity"))
        .hint("use an earlier checkpoint of this model")
}

/// The weight in a type that the kernels read.
pub(super) fn readable(name: &str, weight: &Tensor) -> Result<Tensor> {
    ensure!(weight.dtype().is_float(), "{name}: only floats can be quantized, not {}", weight.dtype());
    if weight.dtype() == DType::F64 { weight.cast(DType::F32) } else { Ok(weight.clone()) }
}

pub(super) fn read<T: Float>(weight: &Tensor, elements: Range<usize>) -> Result<Scratch<T>> {
    let mut values = Scratch::<T>::new(elements.len());
    weight.fill_flat(elements.start, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

fn read_bands<T: Float>(weight: &Tensor, bands: Range<usize>, band_rows: usize) -> Result<Scratch<T>> {
    let band = band_rows * weight.shape()[1];
    read(weight, bands.start * band..weight.elements().min(bands.end * band))
}
