//! What `zoo forward` tells of its results.

use std::collections::BTreeMap;

use rayon::prelude::*;
use serde::Serialize;

use super::TensorType;

/// What `zoo forward` did.
#[derive(Serialize)]
pub struct ForwardReport {
    pub destination: String,
    /// `hf`, `megatron` or `diffusion`.
    pub pass: &'static str,
    pub device: String,
    pub tokens: usize,
    /// Those in the file.
    pub tensors: BTreeMap<String, TensorType>,
    /// The token with the largest logit at the last position. Only a language model has one.
    pub next_token: Option<usize>,
    /// A classifier's, at the last token that is not padding.
    pub scores: Option<Vec<f32>>,
    /// The first of the tensors to hold NaN or infinity.
    pub first_not_finite: Option<String>,
    pub seconds: f64,
    /// Each repeat of the pass alone, on resident weights.
    pub repeat_seconds: Vec<f64>,
    pub notes: Vec<String>,
}

pub(super) fn all_finite(values: &[f32]) -> bool {
    // A fold, unlike `all`, is vectorised.
    values.par_chunks(1 << 16).all(|run| run.iter().fold(true, |all, value| all & value.is_finite()))
}
