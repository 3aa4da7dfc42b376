//! Element types.

use std::fmt;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::error::{Result, bail};

/// An element type. It is serialized under its safetensors name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum DType {
    #[serde(rename = "BOOL")]
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    #[serde(rename = "F8_E4M3")]
    F8E4M3,
    #[serde(rename = "F8_E5M2")]
    F8E5M2,
    #[serde(rename = "F8_E8M0")]
    F8E8M0,
    F16,
    BF16,
    F32,
    F64,
}

/// Each type in PyTorch and in safetensors.
const NAMES: [(DType, &str, Dtype); 16] = [
    (DType::Bool, "bool", Dtype::BOOL),
    (DType::U8, "uint8", Dtype::U8),
    (DType::I8, "int8", Dtype::I8),
    (DType::U16, "uint16", Dtype::U16),
    (DType::I16, "int16", Dtype::I16),
    (DType::U32, "uint32", Dtype::U32),
    (DType::I32, "int32", Dtype::I32),
    (DType::U64, "uint64", Dtype::U64),
    (DType::I64, "int64", Dtype::I64),
    (DType::F8E4M3, "float8_e4m3fn", Dtype::F8_E4M3),
    (DType::F8E5M2, "float8_e5m2", Dtype::F8_E5M2),
    (DType::F8E8M0, "float8_e8m0fnu", Dtype::F8_E8M0),
    (DType::F16, "float16", Dtype::F16),
    (DType::BF16, "bfloat16", Dtype::BF16),
    (DType::F32, "float32", Dtype::F32),
    (DType::F64, "float64", Dtype::F64),
];

impl DType {
    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 | Self::F8E4M3 | Self::F8E5M2 | Self::F8E8M0 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether this is a float that means something without a scale, so not FP8.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether every value of `other` is one of this type too.
    pub fn holds(self, other: Self) -> bool {
        self == other || (self.is_float() && other.is_float() && self.size() > other.size())
    }

    /// The name in PyTorch and in `config.json`, such as `bfloat16`.
    pub fn torch_name(self) -> &'static str {
        NAMES[self as usize].1
    }

    pub fn from_torch_name(name: &str) -> Option<Self> {
        NAMES.iter().find(|entry| entry.1 == name).map(|entry| entry.0)
    }

    pub(crate) fn from_safetensors(dtype: Dtype) -> Result<Self> {
        let Some(entry) = NAMES.iter().find(|entry| entry.2 == dtype) else {
            bail!(
                "the dtype {dtype} is valid in safetensors, but zoo does not support it";
                "store this tensor in another dtype, such as BF16"
            );
        };
        Ok(entry.0)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.torch_name())
    }
}
