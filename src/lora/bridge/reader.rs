//! Takes the factors of one module and layer out of a checkpoint's tensors.

use std::collections::BTreeSet;

use super::factors::Factors;
use super::{MARK, Run};
use crate::checkpoint::{Tensors, leaf_of};
use crate::error::{Result, bail, ensure, some_of};
use crate::mapping::{Rule, Side};
use crate::tensor::Tensor;

const A: &str = "linear_in.weight";
const B: &str = "linear_out.weight";
const MAGNITUDE: &str = "weight_magnitude";

/// The shape that an adapter must have to fit a weight of the base.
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
        self.check_settings(prefix, rank, magnitude.is_some(), !expected.experts.is_empty())?;
        let magnitude = magnitude.map(|magnitude| magnitude.reshape(vec![b.shape()[0], 1])).transpose()?;
        Ok(Some(Factors { a, b, magnitude, scale: self.run.alpha / rank as f64 }))
    }

    /// Alpha comes from `run_config.yaml`. One with `dim: 16` beside factors of rank 8 is another run's.
    fn check_settings(&self, prefix: &str, rank: usize, has_magnitude: bool, is_expert: bool) -> Result<()> {
        const WAY_OUT: &str = "give it the run_config.yaml of the run that trained it";
        let Run { class, targets, shrinks_experts, .. } = self.run;
        if let Some(dim) = self.run.rank {
            ensure!(
                rank == dim || is_expert && *shrinks_experts && rank < dim,
                "peft.dim is {dim} in run_config.yaml, and its factors have the rank {rank}"; "{WAY_OUT}"
            );
        }
        if let Some(class) = class {
            let has = if has_magnitude { "has a" } else { "has no" };
            ensure!(
                has_magnitude == (class == "DoRA"),
                "peft._target_ is {class} in run_config.yaml, and the adapter {has} {MAGNITUDE}"; "{WAY_OUT}"
            );
        }
        let module = leaf_of(prefix.split(MARK).next().unwrap_or(prefix));
        // CanonicalLoRA names the parts of a fused module: linear_q of linear_qkv, linear_fc1_up of linear_fc1.
        let is_part = |target: &str| match module {
            "linear_qkv" => ["linear_q", "linear_k", "linear_v"].contains(&target),
            _ => ["_up", "_gate"].iter().any(|part| target.strip_suffix(part) == Some(module)),
        };
        ensure!(
            targets.is_empty() || targets.iter().any(|target| target == module || is_part(target)),
            "it has factors, and peft.target_modules in run_config.yaml has only {targets:?}"; "{WAY_OUT}"
        );
        Ok(())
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
