//! Linear layers whose inputs and outputs are clamped to stored bounds, as some towers have them.

use super::Projection;
use crate::device::{Linear, Matrix};
use crate::error::{AddContext, Result};
use crate::model::pass::Pass;
use crate::tensor::Tensor;

/// The least and the most of each, as tensors of one value.
#[derive(Clone)]
pub struct Bounds {
    pub input: [Tensor; 2],
    pub output: [Tensor; 2],
}

impl Pass<'_> {
    /// Each part sees the input within bounds of its own, so they cannot be one product.
    pub(in crate::model) fn project_within_bounds(
        &self,
        projection: &Projection,
        x: &Matrix,
    ) -> Result<Matrix> {
        let clamp = |x: &Matrix, [least, most]: &[Tensor; 2]| {
            self.device.clamp(x, [least.to_f32()?[0], most.to_f32()?[0]])
        };
        let mut all: Option<Matrix> = None;
        for (part, Bounds { input, output }) in projection.parts.iter().zip(&projection.bounds) {
            let linear = Linear { weight: part.weight.clone(), bias: None };
            let own = clamp(&self.device.linear(&clamp(x, input)?, &linear)?, output)?;
            all = Some(match all {
                Some(earlier) => self.beside(&earlier, &own)?,
                None => own,
            });
        }
        all.context("a linear layer has no weight")
    }
}
