//! How quantized weights lie in a checkpoint: the names and the packing of their parts.
//!
//! `parts` reads what this writes.

use std::fmt;

use serde::Serialize;

use super::codec::MX_GROUP;
use super::{Codec, Method, Packed, Strategy, repack};
use crate::checkpoint::{Tensors, module_of};
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// Each goes by its `quant_method`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Container {
    CompressedTensors,
    /// `weight_scale_inv` for blocks, and `weight_scale` otherwise. Experts may be MXFP4.
    #[default]
    Fp8,
    /// `_blocks` and `_scales`, for experts that are stacked as `[experts, in, out]`.
    #[serde(rename = "mxfp4")]
    Blocks,
    Modelopt,
    Awq,
    /// With each zero point stored less one.
    Gptq,
    #[serde(rename = "gptq_v2")]
    GptqV2,
}

impl Container {
    /// Whether a matrix is stored as `[in, out]`, in `qweight`, `qzeros` and `scales`.
    pub(super) fn is_transposed(self) -> bool {
        matches!(self, Self::Awq | Self::Gptq | Self::GptqV2)
    }

    /// The tensors that stand in a checkpoint for the weight `name` of the given shape.
    pub(super) fn store(self, codec: Codec, name: &str, shape: &[usize], packed: Packed) -> Result<Tensors> {
        if self.is_transposed() {
            let parts = repack::store(self, packed)?;
            return Ok(parts.map(|(leaf, part)| (format!("{}.{leaf}", module_of(name)), part)).into());
        }
        let Packed { codes, scales, zero_points, global_scale } = packed;
        let global_scale = global_scale.map(|scale| scale.tensor().clone());
        let mut parts = match self {
            Self::Blocks => {
                let (experts, rows, groups) = (shape[0], shape[2], shape[1] / MX_GROUP);
                vec![
                    ("_blocks", codes.reshape(vec![experts, rows, groups, MX_GROUP / 2])?),
                    ("_scales", scales.reshape(vec![experts, rows, groups])?),
                ]
            }
            Self::Fp8 if matches!(codec, Codec::Mxfp4 { .. }) => {
                vec![("", retyped(codes, DType::I8)), ("_scale_inv", retyped(scales, DType::F8E8M0))]
            }
            Self::Fp8 if matches!(codec.strategy(), Strategy::Block(_)) => {
                vec![("", codes), ("_scale_inv", scales)]
            }
            Self::CompressedTensors if codec.code().per_byte() == 2 => {
                vec![("_packed", codes), ("_scale", scales)]
            }
            _ => vec![("", codes), ("_scale", scales)],
        };
        if let Codec::Int4(int4) = codec {
            parts.push(("_shape", stated_shape(shape, int4.method)?));
        }
        parts.extend(zero_points.map(|zeros| ("_zero_point", zeros)));
        parts.extend(global_scale.map(|scale| (self.global_scale_suffix(), scale)));
        Ok(parts.into_iter().map(|(suffix, tensor)| ([name, suffix].concat(), tensor)).collect())
    }

    pub(super) fn global_scale_suffix(self) -> &'static str {
        if self == Self::Modelopt { "_scale_2" } else { "_global_scale" }
    }
}

/// The same bytes, as another type of one byte.
pub(super) fn retyped(part: Tensor, dtype: DType) -> Tensor {
    if part.dtype() == dtype {
        return part;
    }
    let (shape, inputs) = (part.shape().to_vec(), vec![part.clone()]);
    Tensor::computed(dtype, shape, inputs, move |region, out| part.fill(region, out))
}

/// slime writes a weight's shape as I32, and compressed-tensors as I64. Every loader takes both.
fn stated_shape(shape: &[usize], method: Method) -> Result<Tensor> {
    let dtype = if method == Method::Rtn { DType::I32 } else { DType::I64 };
    let bytes = shape.iter().flat_map(|len| (*len as u64).to_le_bytes().into_iter().take(dtype.size()));
    Tensor::from_bytes(dtype, vec![shape.len()], bytes.collect())
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
