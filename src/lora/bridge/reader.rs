//! Takes the factors of one module and layer out of a checkpoint's tensors.

use std::collections::BTreeSet;

use super::Run;
use super::factors::Factors;
use crate::checkpoint::Tensors;
use crate::error::{Result, bail, ensure, some_of};
use crate::mapping::{Rule, Side};
use crate::tensor::Tensor;

const A: &str = "linear_in.weight";
const B: &str = "linear_out.weight";
const MAGNITUDE: &str = "weight_magnitude";

/// What the base's weight asks of an adapter.
pub struct Expected<'a> {
    /// It says which layer is meant, if they are stacked.
    pub rule: &'a Rule,
    /// The axes before its rows: one for the experts, or none.
    pub experts: Vec<usize>,
    pub inputs: usize,
}

pub struct Reader<'a> {
    tensors: &'a Tensors,
    pub run: &'a Run,
    unused: BTreeSet<&'a str>,
}

impl<'a> Reader<'a> {
    pub fn new(tensors: &'a Tensors, run: &'a Run) -> Self {
        Self { tensors, run, unused: tensors.keys().map(String::as_str).collect() }
    }

    /// The adapter whose keys start with `prefix`, if there is one.
    pub fn factors(&mut self, prefix: &str, expected: &Expected) -> Result<Option<Factors>> {
        let mut take = |suffix, axes| self.take(&format!("{prefix}{suffix}"), axes, expected);
        let magnitude = take(MAGNITUDE, 1)?;
        let (a, b) = match (take(A, 2)?, take(B, 2)?) {
            (None, None) if magnitude.is_none() => return Ok(None),
            (Some(a), Some(b)) => (a, b),
            (None, _) => bail!("{prefix}{A}, the partner of {B}, is missing"),
            (_, None) => bail!("{prefix}{B}, the partner of {A}, is missing"),
        };
        let (axis, inputs) = (expected.experts.len(), expected.inputs);
        let rank = a.shape()[axis];
        ensure!(
            a.shape()[axis + 1] == inputs && b.shape()[axis + 1] == rank,
            "its factors have the shapes {:?} and {:?}, and the base has {inputs} columns",
            a.shape(),
            b.shape()
        );
        ensure!(
            magnitude.is_none() || self.run.tp == 1 && expected.experts.is_empty(),
            "this is not a plain merge: with tensor parallelism or experts, Bridge's DoRA takes its norms shard by shard"
        );
        let magnitude = magnitude.map(|magnitude| magnitude.reshape(vec![b.shape()[0], 1])).transpose()?;
        Ok(Some(Factors { a, b, magnitude, scale: self.run.alpha / rank as f64 }))
    }

    /// One layer's share of a tensor with `axes` axes of its own, after one for the experts if any.
    fn take(&mut self, key: &str, axes: usize, expected: &Expected) -> Result<Option<Tensor>> {
        let Some(mut tensor) = self.tensors.get(key).cloned() else { return Ok(None) };
        self.unused.remove(key);
        if let Some(layer) = expected.rule.stack(Side::Sharded) {
            let count = layer.count;
            ensure!(
                tensor.shape().first() == Some(&count),
                "{key} is {tensor:?}, and the base has {count} layers"
            );
            tensor = tensor.select(0, layer.index)?;
        }
        ensure!(
            tensor.shape().len() >= axes && tensor.dtype().is_float() && tensor.elements() > 0,
            "{key} is {tensor:?}, which is no part of an adapter"
        );
        let (leading, own) = tensor.shape().split_at(tensor.shape().len() - axes);
        match (leading, expected.experts.as_slice()) {
            (leading, experts) if leading == experts => Ok(Some(tensor)),
            // All experts share it.
            ([] | [1], &[count]) => Tensor::stack(vec![tensor.reshape(own.to_vec())?; count]).map(Some),
            (_, experts) => {
                bail!("{key} is {tensor:?}, and the base has {} experts", experts.first().unwrap_or(&0))
            }
        }
    }

    /// Fails if any tensor was never taken.
    pub fn finish(self) -> Result<()> {
        ensure!(
            self.unused.is_empty(),
            "nothing in the base matches {}", some_of(&self.unused);
            "give the model that the adapter was trained on: checkpoint.pretrained_checkpoint in run_config.yaml"
        );
        Ok(())
    }
}
