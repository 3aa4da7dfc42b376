//! The forms that zoo writes, and the names of their tensors.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Tensors;
use crate::error::{Result, ensure};
use crate::option::{GROUP_SIZE, IGNORE};
use crate::tensor::{DType, Tensor};

/// Weights that share one MXFP4 scale.
pub(super) const MX_GROUP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "format", rename_all = "lowercase")]
pub enum Scheme {
    /// compressed-tensors' `pack-quantized`.
    Int4(Int4),
    Fp8(Fp8),
    /// `_blocks` and `_scales`, for experts stacked as `[experts, in, out]`.
    Mxfp4,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Int4 {
    /// Columns that share a scale; `None` is a whole row.
    #[serde(rename = "group_size")]
    pub group: Option<usize>,
    pub method: Method,
    pub asymmetric: bool,
}

/// How an INT4 group gets its grid.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// slime's: the largest magnitude becomes 7. Symmetric only.
    Rtn,
    /// compressed-tensors': the range spans 15 steps.
    Minmax,
    /// A search for the grid that disturbs the model least.
    Mse,
    /// Codes come from calibration. Encoding without it is [`Method::Mse`].
    Gptq,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Fp8 {
    #[serde(flatten)]
    pub strategy: Strategy,
    #[serde(rename = "ue8m0")]
    pub power_of_two: bool,
    /// F32 unless the weight joins a checkpoint that stores scales otherwise.
    #[serde(skip)]
    pub scale_dtype: DType,
}

/// What shares an FP8 scale.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "strategy", content = "block_size", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Strategy {
    /// A block of these rows and columns.
    Block([usize; 2]),
    /// A row.
    Channel,
    /// The whole tensor.
    Tensor,
}

/// A quantized weight, in the shapes and dtypes that its scheme stores.
#[derive(Clone, Debug)]
pub struct Packed {
    pub codes: Tensor,
    pub scales: Tensor,
    pub zero_points: Option<Tensor>,
}

impl Packed {
    pub fn try_map(self, mut change: impl FnMut(Tensor) -> Result<Tensor>) -> Result<Self> {
        let (codes, scales) = (change(self.codes)?, change(self.scales)?);
        Ok(Self { codes, scales, zero_points: self.zero_points.map(change).transpose()? })
    }
}

impl Int4 {
    /// The size of a group in a matrix of so many columns.
    pub fn group_of(&self, columns: usize) -> usize {
        self.group.unwrap_or(columns)
    }
}

impl Strategy {
    pub(super) fn block_of(self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Block(block) => block,
            Self::Channel => [1, columns],
            Self::Tensor => [rows, columns],
        }
    }
}

impl Scheme {
    /// Fails unless a weight of this shape can be written so.
    pub fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        let rank = if *self == Self::Mxfp4 { 3 } else { 2 };
        ensure!(
            shape.len() == rank && !shape.contains(&0),
            "{name}: {self} cannot hold a tensor of the shape {shape:?}";
            "leave it out with {IGNORE}"
        );
        let group = match self {
            Self::Int4(int4) => int4.group_of(shape[1]),
            Self::Fp8(_) => return Ok(()),
            Self::Mxfp4 => MX_GROUP,
        };
        let way_out = if rank == 2 { format!("choose a {GROUP_SIZE} that does, or ") } else { String::new() };
        ensure!(
            group > 0 && shape[1].is_multiple_of(group),
            "{name}: groups of {group} do not divide its {} input columns", shape[1];
            "{way_out}leave it out with {IGNORE}"
        );
        Ok(())
    }

    /// The tensors that stand in a checkpoint for the weight `name` of the given shape.
    pub fn store(&self, name: &str, shape: &[usize], packed: Packed) -> Result<Tensors> {
        let Packed { codes, scales, zero_points } = packed;
        let parts = match self {
            Self::Int4(int4) => {
                // slime writes the shape as I32, and compressed-tensors as I64. Every loader takes both.
                let dtype = if int4.method == Method::Rtn { DType::I32 } else { DType::I64 };
                let bytes =
                    shape.iter().flat_map(|len| (*len as u64).to_le_bytes().into_iter().take(dtype.size()));
                let shape = Tensor::from_bytes(dtype, vec![shape.len()], bytes.collect())?;
                let parts = [("_packed", codes), ("_scale", scales), ("_shape", shape)];
                parts.into_iter().chain(zero_points.map(|zeros| ("_zero_point", zeros))).collect()
            }
            Self::Fp8(Fp8 { strategy: Strategy::Block(_), .. }) => vec![("", codes), ("_scale_inv", scales)],
            Self::Fp8(_) => vec![("", codes), ("_scale", scales)],
            Self::Mxfp4 => vec![("_blocks", codes), ("_scales", scales)],
        };
        Ok(parts.into_iter().map(|(suffix, tensor)| (format!("{name}{suffix}"), tensor)).collect())
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int4(Int4 { group, asymmetric, .. }) => {
                f.write_str(if *asymmetric { "asymmetric INT4" } else { "INT4" })?;
                match group {
                    Some(group) => write!(f, " in groups of {group}"),
                    None => f.write_str(" per channel"),
                }
            }
            Self::Fp8(Fp8 { strategy, power_of_two, .. }) => {
                match strategy {
                    Strategy::Block([rows, columns]) => write!(f, "FP8 in blocks of {rows} x {columns}")?,
                    Strategy::Channel => f.write_str("FP8 per channel")?,
                    Strategy::Tensor => f.write_str("FP8 per tensor")?,
                }
                f.write_str(if *power_of_two { " with ue8m0 scales" } else { "" })
            }
            Self::Mxfp4 => f.write_str("MXFP4"),
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
