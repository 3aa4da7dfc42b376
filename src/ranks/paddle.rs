//! Between Paddle's shards and the tensors of a layout. Paddle's global tensor is its shards side by
//! side, so the order within a fused one depends on their number. A layout's does not.

use std::collections::BTreeSet;

use super::join::Joiner;
use super::view::Spread;
use crate::checkpoint::Tensors;
use crate::config::Config;
use crate::engine::Plan;
use crate::error::{AddContext, Result, ensure};
use crate::format::Saved;
use crate::format::paddle::{self, Flex, Sharded};
use crate::mapping::{Evidence, Family, Framework, Parallelism, Parameter, Position, Role, Segment, Setting};
use crate::tensor::{DType, Tensor};

/// The checkpoint as one rank would have saved it.
pub fn join(Flex { mut saved, cuts }: Flex, family: &Family, config: &Config) -> Result<Saved> {
    family.check_framework(Framework::Paddle)?;
    let evidence = Evidence::Sharded {
        tensors: &saved.tensors,
        frameworks: &[Framework::Paddle],
        origin: &Tensors::new(),
    };
    let (_, layout) = family.detect(config, &Setting::default(), evidence)?;
    let mut joiner = Joiner::default();
    for parameter in layout.parameters()? {
        let (key, axes) = (&parameter.parts[0].key, &parameter.parts[0].axes);
        let shape: Vec<usize> = axes.iter().map(|axis| Segment::total(axis)).collect();
        // What is missing or misshapen is left for the layout's check.
        if let Some(tensor) = saved.tensors.get(key).filter(|tensor| tensor.shape() == shape) {
            add_shards(&mut joiner, &parameter, tensor, &cuts[key]).context(key)?;
        }
    }
    saved.tensors.extend(joiner.finish()?);
    Ok(saved)
}

/// Adds those of a fused tensor; any other is in order as it is. `cuts` has, for each axis, where shards start.
fn add_shards(
    joiner: &mut Joiner,
    parameter: &Parameter,
    tensor: &Tensor,
    cuts: &[BTreeSet<usize>],
) -> Result<()> {
    let part = &parameter.parts[0];
    for (segments, starts) in part.axes.iter().zip(cuts) {
        ensure!(
            starts.len() == 1 || segments.len() == 1 || segments.iter().any(|part| part.mark.is_some()),
            "it is fused and stored in shards, which the mapping does not expect, so the order of its parts is not known";
            "load the checkpoint in PaddleFormers and save it without tensor parallelism"
        );
    }
    let Some(axis) = part.cut_axis()?.filter(|&axis| part.axes[axis].len() > 1) else { return Ok(()) };
    let (tp, len) = (cuts[axis].len(), tensor.shape()[axis]);
    for (rank, &start) in cuts[axis].iter().enumerate() {
        ensure!(
            start * tp == rank * len,
            "its shards are of unequal widths, so the order of its fused parts is not known";
            "load the checkpoint in PaddleFormers and save it again"
        );
        let sizes = Parallelism { tp, ..Parallelism::default() };
        let share = parameter.share(&sizes, Position { tp: rank, ..Position::default() }, 0)?;
        joiner.add(&format!("rank {rank}"), &share, &tensor.slice(axis, start..start + len / tp)?)?;
    }
    Ok(())
}

/// A checkpoint of the sharded side of a layout, as its tensor-parallel ranks would save it.
pub fn plan(spread: &Spread, sharded: &Tensors, extra: &Tensors) -> Result<Plan> {
    let load = |tp| spread.rank(Position { tp, ..Position::default() })?.load(sharded);
    let ranks = (0..spread.sizes.tp).map(load).collect::<Result<Vec<_>>>()?;
    let mut tensors = Vec::new();
    for (_, Parameter { role, parts, .. }) in &spread.parameters {
        let (key, axis) = (&parts[0].key, parts[0].cut_axis()?);
        // What every rank holds whole is saved once.
        let holders = if axis.is_some() { &ranks[..] } else { &ranks[..1] };
        let shards = holders.iter().map(|rank| {
            // PaddleFormers keeps routers in fp32.
            let is_widened =
                matches!(role, Role::Router | Role::RouterBias) && DType::F32.holds(rank[key].dtype());
            if is_widened { rank[key].cast(DType::F32) } else { Ok(rank[key].clone()) }
        });
        tensors.push(Sharded {
            key: key.clone(),
            axis: axis.unwrap_or(0),
            shards: shards.collect::<Result<_>>()?,
        });
    }
    paddle::plan(&tensors, extra)
}
