//! An adapted model in the form that a forward pass runs: each linear layer with one pair of factors.

use std::collections::BTreeMap;

use super::Adapted;
use super::delta::{Delta, Gain, times};
use crate::checkpoint::Checkpoint;
use crate::error::{AddContext, Result};
use crate::tensor::{DType, Region, Scratch, Tensor};

/// A base, and what a pass adds to the result of each of its weights.
pub struct Unmerged {
    pub checkpoint: Checkpoint,
    /// In f32, at scale 1 and with no gain, by the weight's name with experts one by one.
    pub deltas: BTreeMap<String, Delta>,
}

impl Adapted {
    /// No product of two factors is formed here, except for DoRA's norms.
    pub fn unmerged(&self) -> Result<Unmerged> {
        let mut unmerged = Unmerged { checkpoint: self.checkpoint.clone(), deltas: BTreeMap::new() };
        for name in self.deltas.names() {
            let mut weight = self.tensor(name)?.clone();
            let deltas = self.deltas.of(name, None);
            if deltas.is_empty() {
                let split = self.experts.splitter(name).context(name)?;
                let each = (0..weight.shape()[0]).map(|expert| (expert, self.deltas.of(name, Some(expert))));
                for (expert, deltas) in each.filter(|(_, deltas)| !deltas.is_empty()) {
                    let parts = split(expert, &joined(deltas)?)?;
                    unmerged.deltas.extend(parts.into_iter().map(|part| (part.name, part.delta)));
                }
            } else if weight.shape().len() == 2 && name.ends_with(".weight") {
                for gain in deltas.iter().filter_map(|delta| delta.gain.as_ref()) {
                    weight = rescaled(&weight, gain);
                }
                unmerged.deltas.insert(name.clone(), joined(deltas)?);
            } else {
                // A convolution or a table of biases is no linear layer.
                weight = self.sum(name, DType::F32)?;
            }
            unmerged.checkpoint.tensors.insert(name.clone(), weight);
        }
        Ok(unmerged)
    }
}

/// Deltas side by side along the rank, each with its scale and with every gain that follows it.
fn joined(deltas: &[Delta]) -> Result<Delta> {
    // The left factors have the matrix's axis 0, and the right ones its axis 1.
    let mut sides: [Vec<Tensor>; 2] = Default::default();
    for Delta { left, right, scale, gain } in deltas {
        sides[0].push(times(left, *scale)?);
        sides[1].push(right.cast(DType::F32)?);
        if let Some(gain) = gain {
            sides[gain.axis].iter_mut().for_each(|factor| *factor = rescaled(factor, gain));
        }
    }
    let [lefts, rights] = sides;
    Ok(Delta::new(Tensor::concat(lefts, 1)?, Tensor::concat(rights, 0)?, 1.0))
}

fn rescaled(matrix: &Tensor, gain: &Gain) -> Tensor {
    let (input, Gain { axis, values: gains, .. }) = (matrix.clone(), gain.clone());
    let inputs = vec![input.clone(), gains.clone()];
    Tensor::computed(DType::F32, matrix.shape().to_vec(), inputs, move |region: &Region, out| {
        let gains = gains.slice(0, region.range(axis))?.to_f32()?;
        let mut values = Scratch::new(region.elements());
        input.read_f32(region, &mut values)?;
        for (row, values) in values.chunks_mut(region.shape[1]).enumerate() {
            values.iter_mut().enumerate().for_each(|(column, value)| *value *= gains[[row, column][axis]]);
        }
        out.copy_from_slice(bytemuck::cast_slice(&values));
        Ok(())
    })
}
