//! How a checkpoint stores its quantized weights.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::config::Declared;
use super::decode::Decoder;
use super::{Code, Method, Scheme, skip};
use crate::checkpoint::Tensors;
use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// How a checkpoint was quantized.
#[derive(Clone, Debug)]
pub struct Quantization {
    /// Its `quantization_config`, or null.
    pub config: Value,
    /// By the names that they have when dequantized.
    pub weights: BTreeMap<String, QuantizedWeight>,
    /// Scales of activations and caches.
    pub extras: Tensors,
    /// The names of the tensors that were not quantized.
    pub(super) plain: BTreeSet<String>,
}

/// One weight of a quantized checkpoint.
#[derive(Clone, Debug)]
pub struct QuantizedWeight {
    /// `None` for a form that zoo reads but does not write.
    pub scheme: Option<Scheme>,
    /// The stored tensors, by name.
    pub parts: Tensors,
    /// The tensor that [`super::dequantize`] put in the checkpoint.
    pub values: Tensor,
    pub(super) matrices: Matrices,
}

#[derive(Clone, Debug)]
pub(super) enum Matrices {
    One(Box<Decoder>),
    Stacked(Vec<Decoder>),
    /// Each matrix is stored transposed.
    Transposed(Vec<Decoder>),
}

impl Matrices {
    fn first(&self) -> &Decoder {
        match self {
            Self::One(decoder) => decoder,
            Self::Stacked(decoders) | Self::Transposed(decoders) => &decoders[0],
        }
    }

    pub fn values(&self, dtype: DType) -> Result<Tensor> {
        let matrix = |decoder: &Decoder| decoder.values(dtype);
        let stack = |parts: Result<Vec<Tensor>>| Tensor::stack(parts?);
        match self {
            Self::One(decoder) => matrix(decoder),
            Self::Stacked(decoders) => stack(decoders.iter().map(matrix).collect()),
            Self::Transposed(decoders) => {
                stack(decoders.iter().map(|one| matrix(one)?.permute(&[1, 0])).collect())
            }
        }
    }
}

impl QuantizedWeight {
    pub fn code(&self) -> Code {
        self.matrices.first().code
    }

    /// The rows and columns of a stored matrix that share a scale.
    pub fn block(&self) -> [usize; 2] {
        self.matrices.first().block
    }

    /// The values in a float type; in f32 they are the exact products.
    pub fn decode(&self, dtype: DType) -> Result<Tensor> {
        self.matrices.values(dtype)
    }

    /// The weight's form, in words.
    pub fn describe(&self) -> String {
        match (self.scheme, self.code()) {
            (Some(scheme), _) => scheme.to_string(),
            (None, Code::Int4) => "INT4 with reordered groups".into(),
            (None, Code::Int8 | Code::PackedInt8) => "INT8".into(),
            (None, Code::E4M3) => "FP8".into(),
            (None, Code::E2M1) if self.matrices.first().global_scale.is_some() => "NVFP4".into(),
            (None, Code::E2M1) => "compressed-tensors' MXFP4".into(),
        }
    }
}

impl Quantization {
    /// The weights' forms, in words.
    pub fn describe(&self) -> String {
        let mut forms: Vec<String> = self.weights.values().map(QuantizedWeight::describe).collect();
        forms.sort();
        forms.dedup();
        forms.join(" and ")
    }

    /// Whether the two configs say the same, but for their skip lists.
    pub fn has_scheme_of(&self, other: &Self) -> bool {
        let scheme = |config: &Value| {
            let mut config = config.as_object().cloned().unwrap_or_default();
            config.retain(|key, _| !skip::KEYS.contains(&key.as_str()));
            config
        };
        scheme(&self.config) == scheme(&other.config)
    }

    /// The INT4 method, where zoo wrote the checkpoint.
    pub fn method(&self) -> Option<Method> {
        Declared::method(&self.config)
    }
}
