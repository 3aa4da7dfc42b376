//! The arithmetic of each kind of quantization: what a code stands for, and what shares a scale.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Code;
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// Columns that share one scale in MXFP4 and MXFP8.
pub(super) const MX_GROUP: usize = 32;
/// The same in NVFP4.
pub(super) const NV_GROUP: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "format", rename_all = "lowercase")]
pub enum Codec {
    Int4(Int4),
    /// Symmetric, with a scale for each row.
    Int8,
    Fp8(Fp8),
    /// E4M3 codes, with a power of two for each group.
    Mxfp8,
    /// E2M1 codes, with a power of two for each group.
    Mxfp4 {
        #[serde(skip)]
        exponent: Exponent,
    },
    /// E2M1 codes, with an E4M3 scale for each group, and one more for the whole matrix.
    Nvfp4 {
        method: Method,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Int4 {
    /// Columns that share a scale; `None` is a whole row.
    #[serde(rename = "group_size")]
    pub group: Option<usize>,
    pub method: Method,
    pub asymmetric: bool,
}

/// How a group of 4-bit codes gets its grid.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Method {
    /// slime's: the largest magnitude becomes 7. Symmetric only. For NVFP4 it is [`Method::Minmax`].
    Rtn,
    /// compressed-tensors': the grid spans the group's range.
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
    /// F32 unless the weight follows a checkpoint that stores scales otherwise.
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

/// How a group's power of two is chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exponent {
    /// The least that clips nothing.
    Covering,
    /// compressed-tensors': from the largest magnitude, rounded to two bits. In E2M1, 6.9 is clipped to 6.
    Nearest,
}

/// A quantized matrix, laid out as compressed-tensors has it.
#[derive(Clone, Debug)]
pub struct Packed {
    pub codes: Tensor,
    pub scales: Tensor,
    pub zero_points: Option<Tensor>,
    pub global_scale: Option<GlobalScale>,
}

/// One number that goes with every scale of a matrix.
#[derive(Clone, Debug)]
pub enum GlobalScale {
    /// As compressed-tensors stores it.
    Divisor(Tensor),
    /// As ModelOpt does.
    Factor(Tensor),
}

impl Packed {
    pub fn new(codes: Tensor, scales: Tensor) -> Self {
        Self { codes, scales, zero_points: None, global_scale: None }
    }

    /// Changes each part but the global scale.
    pub fn try_map(self, mut change: impl FnMut(Tensor) -> Result<Tensor>) -> Result<Self> {
        let (codes, scales) = (change(self.codes)?, change(self.scales)?);
        Ok(Self { codes, scales, zero_points: self.zero_points.map(change).transpose()?, ..self })
    }
}

impl GlobalScale {
    pub fn tensor(&self) -> &Tensor {
        let (Self::Divisor(tensor) | Self::Factor(tensor)) = self;
        tensor
    }

    pub fn divisor(&self) -> Result<f32> {
        let value = self.tensor().to_f32()?[0];
        Ok(if let Self::Factor(_) = self { value.recip() } else { value })
    }

    /// Turns the stored scales of groups into those that multiply their codes.
    pub fn apply(&self, scales: &mut [f32]) -> Result<()> {
        let value = self.tensor().to_f32()?[0];
        match self {
            Self::Divisor(_) => scales.iter_mut().for_each(|scale| *scale /= value),
            Self::Factor(_) => scales.iter_mut().for_each(|scale| *scale *= value),
        }
        Ok(())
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

impl Codec {
    pub fn code(self) -> Code {
        match self {
            Self::Int4(_) => Code::Int4,
            Self::Int8 => Code::Int8,
            Self::Fp8(_) | Self::Mxfp8 => Code::E4M3,
            Self::Mxfp4 { .. } | Self::Nvfp4 { .. } => Code::E2M1,
        }
    }

    /// What shares a scale. A group is a block of one row.
    pub fn strategy(self) -> Strategy {
        match (self, self.group()) {
            (Self::Fp8(fp8), _) => fp8.strategy,
            (_, Some(group)) => Strategy::Block([1, group]),
            (_, None) => Strategy::Channel,
        }
    }

    /// The columns of a group, which must divide a matrix's. FP8's blocks may be ragged instead.
    pub fn group(self) -> Option<usize> {
        match self {
            Self::Int4(int4) => int4.group,
            Self::Int8 | Self::Fp8(_) => None,
            Self::Mxfp8 | Self::Mxfp4 { .. } => Some(MX_GROUP),
            Self::Nvfp4 { .. } => Some(NV_GROUP),
        }
    }

    /// `None` for a codec that has only one.
    pub fn method(self) -> Option<Method> {
        match self {
            Self::Int4(Int4 { method, .. }) | Self::Nvfp4 { method } => Some(method),
            _ => None,
        }
    }

    /// NVFP4's grid has no `rtn` apart from `minmax`.
    pub fn nvfp4(method: Method) -> Self {
        Self::Nvfp4 { method: if method == Method::Rtn { Method::Minmax } else { method } }
    }

    /// `None` if it has no choice of method.
    pub fn with_method(self, method: Method) -> Option<Self> {
        match self {
            Self::Int4(int4) => Some(Self::Int4(Int4 { method, ..int4 })),
            Self::Nvfp4 { .. } => Some(Self::nvfp4(method)),
            _ => None,
        }
    }

    /// Whether a scale depends on the whole matrix, and so on those that engines fuse with it.
    pub fn has_tensor_scale(self) -> bool {
        matches!(self, Self::Nvfp4 { .. }) || self.strategy() == Strategy::Tensor
    }
}

impl fmt::Display for Codec {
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
            Self::Int8 => f.write_str("INT8"),
            Self::Mxfp8 => f.write_str("MXFP8"),
            Self::Mxfp4 { .. } => f.write_str("MXFP4"),
            Self::Nvfp4 { .. } => f.write_str("NVFP4"),
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
