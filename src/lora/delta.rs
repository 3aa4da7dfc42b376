//! Low-rank changes of a matrix.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::error::Result;
use crate::tensor::Tensor;

/// The change `W <- gain * (W + scale * left @ right)`, in the orientation in which `W` is stored.
#[derive(Clone, Debug)]
pub struct Delta {
    /// `[rows, rank]`.
    pub left: Tensor,
    /// `[rank, columns]`.
    pub right: Tensor,
    pub scale: f32,
    pub gain: Option<Gain>,
}

/// DoRA's rescaling: a factor for each index of one axis.
#[derive(Clone, Debug)]
pub struct Gain {
    pub axis: usize,
    /// The magnitudes over the norms of the sum, in f32. Reading them reads the matrix.
    pub values: Tensor,
    /// The norms that the result has.
    pub magnitudes: Tensor,
}

impl Delta {
    pub fn new(left: Tensor, right: Tensor, scale: f32) -> Self {
        Self { left, right, scale, gain: None }
    }

    pub fn rank(&self) -> usize {
        self.right.shape()[0]
    }

    /// The change of the transposed matrix, before any gain.
    pub fn transposed(&self) -> Result<Self> {
        Ok(Self::new(self.right.permute(&[1, 0])?, self.left.permute(&[1, 0])?, self.scale))
    }

    /// The change of some rows, before any gain.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        Ok(Self::new(self.left.slice(0, rows)?, self.right.clone(), self.scale))
    }
}

/// The changes of one tensor, in the order in which they apply.
#[derive(Clone, Debug)]
pub enum Changes {
    /// Any axes after the first count as the columns, as in a convolution.
    Matrix(Vec<Delta>),
    /// One list for each index of the first of three axes.
    Experts(Vec<Vec<Delta>>),
}

/// The low-rank changes of a model, by the name of the stored tensor.
#[derive(Clone, Debug, Default)]
pub struct Deltas(pub BTreeMap<String, Changes>);

impl Deltas {
    /// The changes of a matrix, or of one expert of a fused tensor, in order.
    pub fn of(&self, name: &str, expert: Option<usize>) -> &[Delta] {
        match (self.0.get(name), expert) {
            (Some(Changes::Matrix(deltas)), None) => deltas,
            (Some(Changes::Experts(experts)), Some(expert)) => experts.get(expert).map_or(&[], Vec::as_slice),
            _ => &[],
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn push(&mut self, name: &str, expert: Option<usize>, delta: Delta) {
        let empty = if expert.is_some() { Changes::Experts(Vec::new()) } else { Changes::Matrix(Vec::new()) };
        match self.0.entry(name.to_owned()).or_insert(empty) {
            Changes::Matrix(deltas) => deltas.push(delta),
            Changes::Experts(experts) => {
                let expert = expert.unwrap_or(0);
                experts.resize(experts.len().max(expert + 1), Vec::new());
                experts[expert].push(delta);
            }
        }
    }
}
