//! Between Paddle's shards and the tensors of a layout. Paddle's global tensor is its shards side by
//! side, so the order within a fused one depends on their number. A layout's does not.

use std::collections::{BTreeMap, BTreeSet};

use super::shares::{Cut, equal_slices};
use crate::checkpoint::Tensors;
use crate::config::Config;
use crate::engine::Plan;
use crate::error::{AddContext, Result, ensure};
use crate::format::Saved;
use crate::format::paddle::{self, Flex, Sharded};
use crate::mapping::{Evidence, Family, Parallelism, Role, Setting, Stored, Target};
use crate::tensor::{DType, Tensor};

/// The checkpoint as one rank would have saved it.
pub fn join(Flex { mut saved, cuts }: Flex, family: &Family, config: &Config) -> Result<Saved> {
    family.check_target(Target::Paddle)?;
    let evidence =
        Evidence::Sharded { tensors: &saved.tensors, targets: &[Target::Paddle], origin: &Tensors::new() };
    let (_, layout) = family.detect(config, &Setting::default(), evidence)?;
    for (key, stored) in layout.stored()? {
        // What is missing or misshapen is left for the layout's check.
        if let Some(tensor) = saved.tensors.get_mut(&key).filter(|tensor| tensor.shape() == stored.shape()) {
            *tensor = reordered(&key, &stored, tensor, &cuts[&key]).context(&key)?;
        }
    }
    Ok(saved)
}

fn cut_of(stored: &Stored) -> Result<Option<Cut<'_>>> {
    let stacked = stored.stack().is_some();
    Ok(Cut::of(&stored.axes)?.map(|cut| Cut { axis: cut.axis + usize::from(stacked), ..cut }))
}

/// `cuts` has, for each axis, where the shards start along it.
fn reordered(key: &str, stored: &Stored, tensor: &Tensor, cuts: &[BTreeSet<usize>]) -> Result<Tensor> {
    let cut = cut_of(stored)?;
    for (segments, starts) in stored.axes.iter().rev().zip(cuts.iter().rev()) {
        ensure!(
            starts.len() == 1 || segments.len() == 1 || segments.iter().any(|part| part.mark.is_some()),
            "it is fused and stored in shards, which the mapping does not expect, so the order of its parts is not known";
            "load the checkpoint in PaddleFormers and save it without tensor parallelism"
        );
    }
    let Some(cut) = cut.filter(|cut| cut.segments.len() > 1) else { return Ok(tensor.clone()) };
    let (starts, len) = (&cuts[cut.axis], tensor.shape()[cut.axis]);
    ensure!(
        starts.iter().enumerate().all(|(rank, start)| start * starts.len() == rank * len),
        "its shards are of unequal widths, so the order of its fused parts is not known";
        "load the checkpoint in PaddleFormers and save it again"
    );
    cut.join(key, equal_slices(tensor, cut.axis, starts.len())?)
}

/// A checkpoint of the sharded side of a layout, as that many tensor-parallel ranks would save it.
pub fn plan(
    stored: BTreeMap<String, Stored>,
    sharded: &Tensors,
    parallelism: &Parallelism,
    extra: &Tensors,
) -> Result<Plan> {
    let mut tensors = Vec::new();
    for (key, stored) in stored {
        let mut tensor = sharded[&key].clone();
        // PaddleFormers keeps routers in fp32.
        if matches!(stored.role, Role::Router | Role::RouterBias) && DType::F32.holds(tensor.dtype()) {
            tensor = tensor.cast(DType::F32)?;
        }
        let (axis, shards) = match cut_of(&stored).context(&key)? {
            Some(cut) => (cut.axis, cut.split(&tensor, parallelism.tp).context(&key)?),
            None => (0, vec![tensor]),
        };
        tensors.push(Sharded { key, axis, shards });
    }
    paddle::plan(&tensors, extra)
}
