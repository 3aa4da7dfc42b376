//! Blocks side by side, and factors on what a block reads or gives.

use super::starts;
use crate::device::{Matrix, Norm};
use crate::error::{AddContext, Result};
use crate::model::layer::Block;
use crate::model::pass::Pass;

/// Gives `output_scale * after(block(input_scale * before(x)))`. A [`Block::Parallel`] sums some of these.
pub struct Branch {
    pub before: Option<Norm>,
    pub input_scale: f32,
    pub block: Block,
    pub after: Option<Norm>,
    pub output_scale: f32,
}

impl Branch {
    /// With no norms and no factors.
    pub fn new(block: Block) -> Self {
        Self { before: None, input_scale: 1.0, block, after: None, output_scale: 1.0 }
    }
}

impl Block {
    /// Itself, or the blocks of its branches.
    pub(in crate::model) fn leaves(&self) -> Vec<&Self> {
        match self {
            Self::Parallel(branches) => branches.iter().flat_map(|branch| branch.block.leaves()).collect(),
            _ => vec![self],
        }
    }

    pub(in crate::model) fn leaves_mut(&mut self) -> Vec<&mut Self> {
        match self {
            Self::Parallel(branches) => {
                branches.iter_mut().flat_map(|branch| branch.block.leaves_mut()).collect()
            }
            _ => vec![self],
        }
    }
}

impl Pass<'_> {
    /// `compute` gives what a block makes of its input.
    pub(in crate::model) fn branches(
        &self,
        branches: &[Branch],
        x: &Matrix,
        mut compute: impl FnMut(&Block, &Matrix) -> Result<Matrix>,
    ) -> Result<Matrix> {
        let mut sum: Option<Matrix> = None;
        for Branch { before, input_scale, block, after, output_scale } in branches {
            let mut input = before.as_ref().map(|norm| self.device.norm(x, norm)).transpose()?;
            if *input_scale != 1.0 {
                input = Some(self.scaled(input.as_ref().unwrap_or(x), *input_scale)?);
            }
            let mut output = compute(block, input.as_ref().unwrap_or(x))?;
            if let Some(norm) = after {
                output = self.device.norm(&output, norm)?;
            }
            if *output_scale != 1.0 {
                output = self.scaled(&output, *output_scale)?;
            }
            match &mut sum {
                Some(sum) => self.device.add(sum, &output)?,
                None => sum = Some(output),
            }
        }
        sum.context("a layer has no branches")
    }

    /// `factor * x`.
    pub fn scaled(&self, x: &Matrix, factor: f32) -> Result<Matrix> {
        self.device.mix_rows(x, &starts(0, x.rows, 1), &vec![factor; x.rows], 1)
    }
}
