//! An adapted model in the form that a forward pass runs: each linear layer with one pair of factors.

use std::collections::BTreeMap;

use super::Adapted;
use super::delta::{Changes, Delta, Gain};
use super::experts::Experts;
use crate::checkpoint::Checkpoint;
use crate::error::{Context, Result};
use crate::tensor::{DType, Region, Scratch, Tensor};

/// A base, and what a pass adds to the result of each of its weights.
pub struct Unmerged {
    pub checkpoint: Checkpoint,
    /// `[outputs, rank]` and `[rank, inputs]` in f32, by the weight's name with experts one by one.
    pub factors: BTreeMap<String, (Tensor, Tensor)>,
}

impl Adapted {
    /// No product of two factors is formed here, except for DoRA's norms.
    pub fn unmerged(&self) -> Result<Unmerged> {
        let (mut checkpoint, mut factors) = (self.checkpoint.clone(), BTreeMap::new());
        for (name, changes) in &self.deltas.0 {
            let mut weight = self.checkpoint.tensors[name].clone();
            match changes {
                Changes::Matrix(deltas) if weight.shape().len() == 2 && name.ends_with(".weight") => {
                    for gain in deltas.iter().filter_map(|delta| delta.gain.as_ref()) {
                        weight = rescaled(&weight, gain);
                    }
                    factors.insert(name.clone(), joined(deltas)?);
                }
                // A convolution or a table of biases is no linear layer.
                Changes::Matrix(_) => weight = self.sum(name, DType::F32)?,
                Changes::Experts(each) => {
                    let (module, parameter) = name.rsplit_once('.').unwrap_or_default();
                    let experts = Experts::find(&self.checkpoint.tensors, module).context(name)?;
                    for (expert, deltas) in each.iter().enumerate().filter(|(_, deltas)| !deltas.is_empty()) {
                        let (left, right) = joined(deltas)?;
                        for (name, delta) in experts.split(parameter, expert, Delta::new(left, right, 1.0))? {
                            factors.insert(name, (delta.left, delta.right));
                        }
                    }
                }
            }
            checkpoint.tensors.insert(name.clone(), weight);
        }
        Ok(Unmerged { checkpoint, factors })
    }
}

/// Deltas side by side along the rank, each with its scale and with every gain that follows it.
fn joined(deltas: &[Delta]) -> Result<(Tensor, Tensor)> {
    let mut sides: [Vec<Tensor>; 2] = Default::default();
    for Delta { left, right, scale, gain } in deltas {
        let scale = *scale;
        sides[0]
            .push(left.map(DType::F32, move |values| values.iter_mut().for_each(|value| *value *= scale))?);
        sides[1].push(right.cast(DType::F32)?);
        if let Some(gain) = gain {
            sides[gain.axis].iter_mut().for_each(|factor| *factor = rescaled(factor, gain));
        }
    }
    let [lefts, rights] = sides;
    Ok((Tensor::concat(lefts, 1)?, Tensor::concat(rights, 0)?))
}

fn rescaled(matrix: &Tensor, gain: &Gain) -> Tensor {
    let (input, Gain { axis, values: gains, .. }) = (matrix.clone(), gain.clone());
    let inputs = vec![input.clone(), gains.clone()];
    Tensor::computed(DType::F32, matrix.shape().to_vec(), inputs, move |region: &Region, out| {
        let (gains, mut values) =
            (gains.slice(0, region.range(axis))?.to_f32()?, Scratch::new(region.elements()));
        input.read_f32(region, &mut values)?;
        for (row, values) in values.chunks_mut(region.shape[1]).enumerate() {
            values.iter_mut().enumerate().for_each(|(column, value)| *value *= gains[[row, column][axis]]);
        }
        out.copy_from_slice(bytemuck::cast_slice(&values));
        Ok(())
    })
}
