//! Low-rank changes of a matrix.

use std::collections::BTreeMap;

use crate::error::{AddContext, Result};
use crate::tensor::{DType, Tensor};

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

    /// The change of the transposed matrix, before any gain; or else the same change.
    pub fn transposed_if(&self, is_transposed: bool) -> Result<Self> {
        if !is_transposed {
            return Ok(self.clone());
        }
        Ok(Self::new(self.right.permute(&[1, 0])?, self.left.permute(&[1, 0])?, self.scale))
    }
}

/// A convolution's weight is a matrix with a row for each output.
pub fn as_matrix(tensor: &Tensor) -> Result<Tensor> {
    let (rows, rest) = tensor.shape().split_first().context("a scalar is no matrix")?;
    tensor.reshape(vec![*rows, rest.iter().product()])
}

/// A factor multiplied by a number, in f32.
pub fn times(factor: &Tensor, scale: f32) -> Result<Tensor> {
    factor.map(DType::F32, move |values| values.iter_mut().for_each(|value| *value *= scale))
}

/// A delta, and the stored tensor that it changes.
pub struct Placed {
    pub name: String,
    /// The index in that tensor, if it holds all experts of a layer.
    pub expert: Option<usize>,
    pub delta: Delta,
}

/// The deltas of a model: by the stored tensor, then by the expert if that tensor stacks them.
#[derive(Default)]
pub struct Deltas(BTreeMap<String, Vec<Vec<Delta>>>);

/// A tensor's own deltas come first in its list, and then those of each expert.
fn place_of(expert: Option<usize>) -> usize {
    expert.map_or(0, |expert| expert + 1)
}

impl Deltas {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    /// The deltas of a matrix, or of one expert of a stacked tensor, in the order in which they apply.
    pub fn of(&self, name: &str, expert: Option<usize>) -> &[Delta] {
        self.0.get(name).and_then(|each| each.get(place_of(expert))).map_or(&[], Vec::as_slice)
    }

    pub fn push(&mut self, Placed { name, expert, delta }: Placed) {
        // Nearly every list has one entry, and there can be 70,000 of them.
        let each = self.0.entry(name).or_insert_with(|| vec![Vec::new()]);
        each.resize(each.len().max(place_of(expert) + 1), Vec::new());
        let deltas = &mut each[place_of(expert)];
        deltas.reserve_exact(1);
        deltas.push(delta);
    }
}
