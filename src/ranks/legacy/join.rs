//! Joins the shares of all ranks into global tensors.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::names::{PARTS, Parameter, head_of, parameters, unfused};
use super::shares::{Share, Shares, by_expert, copy_of, of_each_rank, renumbered};
use crate::checkpoint::Tensors;
use crate::config::Config;
use crate::error::{AddContext, Error, Result};
use crate::format::Saved;
use crate::format::legacy::{ParallelSizes, Ranks};
use crate::mapping::{Evidence, Family, Mark, Segment, Setting};
use crate::ranks::shares::Cut;
use crate::tensor::Tensor;

/// The checkpoint under the keys of `torch_dist`. The mapping says how each tensor is cut.
pub fn join(ranks: Ranks, family: &Family, config: &Config) -> Result<Saved> {
    let shares = renumbered(&ranks);
    let (tensors, targets, origin) = (&possible_keys(&shares), &family.trainers(), &Tensors::new());
    let (_, layout) =
        family.detect(config, &Setting::default(), Evidence::Sharded { tensors, targets, origin })?;
    let parameters = parameters(layout.stored()?)?;
    let tensors = join_all(ranks.grid, &parameters, shares).context(ranks.dir.display())?;
    Ok(Saved {
        tensors,
        args: ranks.args.clone(),
        iteration: ranks.iteration,
        training_state_bytes: ranks.training_state_bytes,
        dir: ranks.dir.clone(),
        ranks: Some(Arc::new(ranks)),
        ..Saved::default()
    })
}

/// Tensors of which only the names count, to find the layout by.
fn possible_keys(shares: &Shares) -> Tensors {
    let mut keys = Tensors::new();
    for (name, held) in shares {
        let parts = PARTS.iter().filter(|_| name.contains("in_proj.") || name.contains("conv1d."));
        let names = parts.map(|part| format!("{name}.{part}")).chain([name.clone()]);
        keys.extend(names.map(|name| (name, held[0].tensor.clone())));
    }
    keys
}

fn join_all(
    grid: ParallelSizes,
    parameters: &BTreeMap<String, Parameter>,
    mut shares: Shares,
) -> Result<Tensors> {
    // With tied embeddings, the last stage has a copy as its output layer.
    for name in parameters.keys() {
        if let Some(head) = head_of(name).filter(|head| !parameters.contains_key(head))
            && let Some(copies) = shares.remove(&head)
        {
            shares.entry(name.clone()).or_default().extend(copies);
        }
    }
    let (mut tensors, mut stacks) = (Tensors::new(), BTreeMap::<&str, Vec<(usize, Tensor)>>::new());
    for (name, parameter) in parameters {
        // What is missing is left for the layout's check, which knows what may be.
        let Some(held) = shares.remove(name).or_else(|| shares.remove(&unfused(name)?)) else { continue };
        let whole = join_parameter(grid, name, parameter, held).context(name)?;
        let mut start = 0;
        for (key, rows) in &parameter.keys {
            let part = match parameter.keys.len() {
                1 => whole.clone(),
                _ => whole.slice(0, start..start + rows).context(name)?,
            };
            start += rows;
            match parameter.layer {
                Some(layer) => stacks.entry(key).or_default().push((layer, part)),
                None => drop(tensors.insert(key.clone(), part)),
            }
        }
    }
    for (key, mut layers) in stacks {
        layers.sort_by_key(|layer| layer.0);
        tensors.insert(key.into(), Tensor::stack(layers.into_iter().map(|layer| layer.1)).context(key)?);
    }
    // What no rule writes stays too: the check names it, or knows it as a form that is only read.
    for (name, held) in shares {
        tensors.insert(name.clone(), copy_of(grid, &name, &held).unwrap_or_else(|_| held[0].tensor.clone()));
    }
    Ok(tensors)
}

fn join_parameter(
    grid: ParallelSizes,
    name: &str,
    parameter: &Parameter,
    held: Vec<Share>,
) -> Result<Tensor> {
    let Some(experts) = parameter.experts else { return join_shares(grid, name, &parameter.axes, &held) };
    let per_rank = held.iter().filter_map(|share| share.expert).max().map_or(0, |last| last + 1);
    if per_rank * grid.ep != experts || held.iter().any(|share| share.expert.is_none()) {
        let cause =
            format!("{} ranks hold {per_rank} experts each, but config.json calls for {experts}", grid.ep);
        return Err(Error::damaged(cause).hint("check that the config is this model's"));
    }
    let join = |(expert, held): (usize, &Vec<Share>)| {
        join_shares(grid, name, &parameter.axes, held).with_context(|| format!("expert {expert}"))
    };
    Tensor::stack(by_expert(grid, held).iter().enumerate().map(join).collect::<Result<Vec<_>>>()?)
}

fn join_shares(grid: ParallelSizes, name: &str, axes: &[Vec<Segment>], held: &[Share]) -> Result<Tensor> {
    let Some(cut) = Cut::of(axes)?.or_else(|| cut_down_projection(name, axes, held)) else {
        return copy_of(grid, name, held);
    };
    let ways = if cut.mark == Mark::Etp { grid.etp } else { grid.tp };
    cut.join(name, of_each_rank(grid, ways, name, held)?)
}

/// Without Transformer Engine, MLA's down projections are cut by rows. Only their shape shows it.
fn cut_down_projection<'a>(name: &str, axes: &'a [Vec<Segment>], held: &[Share]) -> Option<Cut<'a>> {
    let (rows, share) = (axes.first()?, held.first()?.tensor.shape().first()?);
    let is_cut = name.ends_with("_down_proj.weight") && *share < Segment::total(rows);
    // Marked as a vocabulary, it is joined as one: its shares end to end, whatever its parts are.
    is_cut.then_some(Cut { axis: 0, mark: Mark::Vocab, segments: rows })
}
