//! Joins the files of all ranks into global tensors, as the mapping says.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::held::{Held, HeldByName, copy_of, renumbered, tie_output_layer};
use crate::checkpoint::Tensors;
use crate::config::Config;
use crate::error::{AddContext, Error, Result};
use crate::format::Saved;
use crate::format::legacy::{FilePosition, ParallelSizes, Ranks};
use crate::mapping::{
    Evidence, Family, Head, Layout, Mark, Parallelism, Parameter, Position, Segment, Setting, unnumbered,
};
use crate::ranks::join::Joiner;

/// The checkpoint under the keys of `torch_dist`.
pub fn join(ranks: Ranks, family: &Family, config: &Config, origin: &Tensors) -> Result<Saved> {
    let chunks = ranks.ranks.iter().flat_map(|rank| &rank.chunks);
    let head = chunks.clone().find_map(|chunk| Head::of_critic(&chunk.tensors));
    let names: BTreeSet<&String> = chunks.flat_map(|chunk| chunk.tensors.keys()).collect();
    let names = names.into_iter().flat_map(|name| [name.clone(), unnumbered(name)]).collect();
    let setting = Setting { head, ..Setting::default() };
    let (_, layout) = family.detect(config, &setting, Evidence::Ranks { names: &names, origin })?;
    Ok(Saved {
        tensors: join_all(&ranks, &layout).context(ranks.dir.display())?,
        args: ranks.args.clone(),
        iteration: ranks.iteration,
        training_state_bytes: ranks.training_state_bytes,
        dir: ranks.dir.clone(),
        ranks: Some(Arc::new(ranks)),
        ..Saved::default()
    })
}

fn join_all(ranks: &Ranks, layout: &Layout) -> Result<Tensors> {
    let (grid, parameters) = (ranks.grid, layout.parameters()?);
    let mut held =
        renumbered(ranks, parameters.iter().flat_map(|parameter| parameter.name.layer_lists()).collect());
    tie_output_layer(&mut held, |head| {
        parameters.iter().all(|parameter| parameter.name.written(None, 0) != head)
    });
    let mut joiner = Joiner::default();
    for parameter in parameters {
        let key = parameter.parts[0].key.clone();
        add_shares(&mut joiner, grid, parameter, &mut held).map_err(Error::into_damaged).context(key)?;
    }
    let mut tensors = joiner.finish()?;
    // What no rule writes stays too: the check names it, or knows it as a form that is only read.
    for (name, copies) in held {
        if tensors.contains_key(&name) {
            return Err(Error::damaged(format!("the ranks hold {name} under two names")));
        }
        let tensor = copy_of(grid, &name, &copies).unwrap_or_else(|_| copies[0].tensor.clone());
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}

/// Moves all shares of a parameter from `held` to `joiner`.
fn add_shares(
    joiner: &mut Joiner,
    grid: ParallelSizes,
    mut parameter: Parameter,
    held: &mut HeldByName,
) -> Result<()> {
    let ParallelSizes { tp, pp, ep, etp } = grid;
    let sizes = Parallelism { tp, pp, ep, etp, ..Parallelism::default() };
    let take = |expert| {
        parameter.name.spellings(None, expert).find_map(|name| held.remove(&name)).unwrap_or_default()
    };
    let by_expert: Vec<Vec<Held>> = (0..sizes.experts_per_rank(parameter.experts)?).map(take).collect();
    // What is missing as a whole is left for the layout's check, which knows what may be.
    let Some(any) = by_expert.iter().flatten().next() else { return Ok(()) };
    mark_down_projection(&mut parameter, any, tp);

    // Files that differ only beyond these numbers of ranks hold copies.
    let ways = |is_ep: bool| {
        let marks = parameter.marks().filter(|mark| (*mark == Mark::Ep) == is_ep);
        marks.map(|mark| sizes.ways(mark)).max().unwrap_or(1)
    };
    let (expert_ranks, tensor_ranks) = (ways(true), ways(false));
    for (expert, files) in by_expert.iter().enumerate() {
        let mut lacking: BTreeSet<_> =
            (0..expert_ranks).flat_map(|ep| (0..tensor_ranks).map(move |tp| (ep, tp))).collect();
        for Held { at, tensor } in files {
            lacking.remove(&(at.ep % expert_ranks, at.tp % tensor_ranks));
            let share = parameter.share(&sizes, position_of(grid, *at, 0), expert)?;
            joiner.add(&grid.folder(*at), &share, tensor)?;
        }
        if let Some((ep, tp)) = lacking.first() {
            let expert = parameter.experts.map(|_| format!("expert {}: ", ep * by_expert.len() + expert));
            let cause = format!("{}no file holds the share of tensor rank {tp}", expert.unwrap_or_default());
            return Err(Error::damaged(cause).hint("check that the config is this model's"));
        }
    }
    Ok(())
}

pub fn position_of(grid: ParallelSizes, file: FilePosition, virtual_stage: usize) -> Position {
    let FilePosition { pp, ep, tp } = file;
    Position { tp, pp, virtual_stage, ep, etp: tp % grid.etp }
}

/// Without Transformer Engine, MLA's down projections are cut by rows. Only their shape shows it.
fn mark_down_projection(parameter: &mut Parameter, held: &Held, tp: usize) {
    let is_whole = parameter.marks().next().is_none();
    let part = &mut parameter.parts[0];
    let (Some(rows), Some(held_rows)) = (part.axes.first_mut(), held.tensor.shape().first()) else { return };
    let len = Segment::total(rows);
    if is_whole && part.key.ends_with("_down_proj.weight") && held_rows * tp == len {
        *rows = vec![Segment { len, mark: Some(Mark::Tp), grouped: false }];
    }
}
