//! Low-rank changes of a matrix.

use std::collections::BTreeMap;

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
    pub(super) magnitudes: Tensor,
}

impl Delta {
    pub(super) fn new(left: Tensor, right: Tensor, scale: f32) -> Self {
        Self { left, right, scale, gain: None }
    }

    pub(super) fn rank(&self) -> usize {
        self.right.shape()[0]
    }

    /// The same change of the transposed matrix.
    pub fn transposed(&self) -> Result<Self> {
        Ok(Self {
            left: self.right.permute(&[1, 0])?,
            right: self.left.permute(&[1, 0])?,
            scale: self.scale,
            gain: self.gain.clone().map(|gain| Gain { axis: 1 - gain.axis, ..gain }),
        })
    }

    /// The change of the rows that `cut` takes from the first axis of a tensor.
    pub fn rows(&self, cut: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let gain = match &self.gain {
            Some(Gain { axis: 0, values, magnitudes }) => {
                Some(Gain { axis: 0, values: cut(values)?, magnitudes: cut(magnitudes)? })
            }
            other => other.clone(),
        };
        Ok(Self { left: cut(&self.left)?, right: self.right.clone(), scale: self.scale, gain })
    }
}

/// The changes of one tensor, in the order in which they apply.
#[derive(Clone, Debug)]
pub(super) enum Changes {
    /// Any axes after the first count as the columns, as in a convolution.
    Matrix(Vec<Delta>),
    /// One list for each index of the first of three axes.
    Experts(Vec<Vec<Delta>>),
}

/// The low-rank changes of a model, by the name of the stored tensor.
#[derive(Clone, Debug, Default)]
pub struct Deltas(pub(super) BTreeMap<String, Changes>);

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

    pub(super) fn push(&mut self, name: &str, expert: Option<usize>, delta: Delta) {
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
