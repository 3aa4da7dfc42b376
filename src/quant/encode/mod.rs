//! Weights to codes and scales, lazily, reading each weight once for both.

mod fp8;
mod groups;
mod int4;

use std::ops::Range;
use std::sync::Arc;

pub(super) use self::groups::global_scale_of;
pub(super) use self::int4::pack_int4;
use super::codec::{GlobalScale, MX_GROUP};
use super::input::{read, readable};
use super::kernels::{Float, with_float};
use super::{Codec, Exponent, Fp8, Int4, Method, Packed, SharedAmax, Strategy};
use crate::device::cuda::{Encoder, Int4Grid, Quantizer};
use crate::error::{Result, ensure};
use crate::option::DTYPE;
use crate::tensor::{DType, Scratch, Tensor, from_f32};

/// Smaller tiles do not repay the trip to a GPU.
const GPU_TILE: usize = 4 << 20;

/// What an encoding may know beyond the weight itself.
#[derive(Clone, Default)]
pub struct Encoding {
    /// The weights that share this one's tensor-wide scale, itself among them.
    pub shared: Option<Arc<SharedAmax>>,
    /// Used where [`Codec::has_gpu_kernel`].
    pub gpu: Option<Arc<Quantizer>>,
    /// The global scale that a changed NVFP4 weight keeps.
    pub global_scale: Option<GlobalScale>,
    /// Rows to read together, where single rows are slow to read.
    pub band_rows: Option<usize>,
}

impl Codec {
    /// Encodes a matrix whose shape has been checked.
    pub(super) fn encode(&self, name: &str, weight: &Tensor, encoding: &Encoding) -> Result<Packed> {
        let (mut weight, name, mut encoding) = (readable(name, weight)?, name.to_owned(), encoding.clone());
        encoding.gpu.take_if(|_| !self.has_gpu_kernel());
        if encoding.gpu.is_some() && weight.tile_bytes() < GPU_TILE {
            weight = weight.with_tile_bytes(GPU_TILE);
        }
        with_float!(weight.dtype(), T => match *self {
            Self::Int4(int4) => Ok(int4::encode::<T>(int4, name, weight, encoding)),
            Self::Fp8(fp8) if fp8.strategy == Strategy::Tensor => fp8::encode_tensor::<T>(fp8, name, weight, encoding),
            Self::Fp8(fp8) => Ok(fp8::encode_blocks::<T>(fp8, name, weight, encoding)),
            Self::Int8 => Ok(groups::int8::<T>(name, weight, &encoding)),
            Self::Mxfp8 => Ok(groups::mxfp8::<T>(name, weight, &encoding)),
            Self::Mxfp4 { exponent } => Ok(groups::mxfp4::<T>(exponent, name, weight, &encoding)),
            Self::Nvfp4 { method } => groups::nvfp4::<T>(method, name, weight, &encoding),
        })
    }

    /// The kernel for a matrix of this shape that lies on a GPU already, if there is one.
    pub fn batch_encoder(&self, shape: [usize; 2]) -> Option<Encoder> {
        match *self {
            Self::Int4(int4 @ Int4 { asymmetric: false, method: Method::Rtn | Method::Minmax, .. }) => {
                let grid = if int4.method == Method::Rtn { Int4Grid::Rtn } else { Int4Grid::MinMax };
                let group = int4.group_of(shape[1]);
                group.is_multiple_of(8).then_some(Encoder::Int4 { group, grid })
            }
            Self::Fp8(Fp8 { strategy, power_of_two, scale_dtype: DType::F32 }) => Some(match strategy {
                Strategy::Tensor => Encoder::Fp8Tensor { power_of_two },
                _ => Encoder::Fp8 { block: strategy.block_of(shape), power_of_two },
            }),
            Self::Fp8(Fp8 { strategy: Strategy::Block([1, MX_GROUP]), scale_dtype: DType::U8, .. }) => {
                shape[1].is_multiple_of(MX_GROUP).then_some(Encoder::CoveringMxfp8)
            }
            Self::Mxfp8 => Some(Encoder::Mxfp8),
            Self::Mxfp4 { exponent: Exponent::Nearest } => Some(Encoder::Mxfp4),
            Self::Nvfp4 { method: Method::Minmax } => Some(Encoder::Nvfp4),
            _ => None,
        }
    }

    pub fn has_gpu_kernel(&self) -> bool {
        match self {
            Self::Int4(Int4 { group, method, .. }) => {
                matches!(method, Method::Rtn | Method::Minmax)
                    && group.is_some_and(|group| group.is_multiple_of(8))
            }
            Self::Fp8(fp8) => fp8.scale_dtype == DType::F32,
            _ => false,
        }
    }
}

/// The codes, the scales and any zero points, which one pass over the weight computes together.
fn packed(outputs: &[Tensor]) -> Packed {
    Packed { zero_points: outputs.get(2).cloned(), ..Packed::new(outputs[0].clone(), outputs[1].clone()) }
}

/// A type that is no float takes the exponent of each scale.
fn store_scales(dtype: DType, scales: &[f32], out: &mut [u8]) -> Result<()> {
    let finite = scales.iter().fold(true, |finite, scale| finite & scale.is_finite());
    ensure!(finite, "its range is too wide for a {dtype} scale"; "ask for float32 with {DTYPE}");
    if dtype.is_float() {
        return from_f32(dtype, scales, out);
    }
    for (exponent, scale) in out.iter_mut().zip(scales) {
        *exponent = (scale.to_bits() >> 23) as u8;
    }
    Ok(())
}

fn read_bands<T: Float>(weight: &Tensor, bands: Range<usize>, band_rows: usize) -> Result<Scratch<T>> {
    let band = band_rows * weight.shape()[1];
    read(weight, bands.start * band..weight.elements().min(bands.end * band))
}
