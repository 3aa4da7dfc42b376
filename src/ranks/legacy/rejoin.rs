//! Joins the shares of all ranks as Megatron cuts them, for the forward pass.
//!
//! [`join`](super::join) does the same by the mapping's marks. A wrong `@tp` would survive a round trip
//! through that, since writing made the same mistake. Here it gives wrong weights, which the pass shows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::Regex;

use super::held::{Held, copy_of, renumbered, tie_output_layer};
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result, ensure};
use crate::format::legacy::{ParallelSizes, Ranks};
use crate::model::hf::is_vision;
use crate::model::megatron::{Cut, Run, tower_cuts};
use crate::tensor::Tensor;

/// An expert's tensor with grouped GEMM, and without.
static GROUPED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^(?<module>.*\.experts\.)(?<tensor>linear_fc[12]\.(weight|bias))(?<expert>[0-9]{1,6})$")
});
static SEQUENTIAL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"^(?<module>.*\.experts\.)local_experts\.(?<expert>[0-9]{1,6})\.(?<tensor>.*)$")
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// What the files hold of one key, by the number that a rank gives the expert.
type ByExpert = BTreeMap<Option<usize>, Vec<Held>>;

/// The key of `torch_dist` for a name in memory, and which of a rank's experts that is.
fn key_of(name: &str) -> (String, Option<usize>) {
    // From Megatron 0.17 on, this module has another name in memory than on disk, unless it is a `HybridModel`'s.
    let name = match name.contains(".mtp_model_layer.layers.") {
        true => name.to_owned(),
        false => name.replace(".mtp_model_layer.", ".transformer_layer."),
    };
    let name = name.replace("mixer.conv1d_", "mixer.conv1d.");
    let of_expert = || GROUPED.captures(&name).or_else(|| SEQUENTIAL.captures(&name));
    match name.contains(".experts.").then(of_expert).flatten() {
        Some(found) => {
            (format!("{}experts.{}", &found["module"], &found["tensor"]), found["expert"].parse().ok())
        }
        None => (name, None),
    }
}

/// The language model's tensors, under the per-layer keys of `torch_dist`.
pub fn rejoin(ranks: &Ranks, run: &Run) -> Result<Tensors> {
    check_names_of_experts(ranks, run)?;
    let (grid, mut held) = (ranks.grid, renumbered(ranks, BTreeSet::new()));
    let is_tied = grid.pp > 1 && run.ties_output_layer()?;
    tie_output_layer(&mut held, |_| is_tied);
    let mut by_key = BTreeMap::<String, ByExpert>::new();
    for (name, held) in held {
        let (key, expert) = key_of(&name);
        by_key.entry(key).or_default().entry(expert).or_default().extend(held);
    }
    let mut tensors = Tensors::new();
    for (name, held) in by_key {
        let Some(Held { tensor: any, .. }) = held.values().flatten().next() else { continue };
        // The language model only asks whether there is a tower.
        if is_vision(&name) {
            tensors.insert(name, any.clone());
            continue;
        }
        let cut = run.cut(&name, any.shape().first().copied().unwrap_or(0))?;
        let whole = join_parameter(grid, &name, &cut, &held).map_err(Error::into_damaged).context(&name)?;
        let Cut::Parts(parts) = cut else {
            tensors.insert(name, whole);
            continue;
        };
        let mut start = 0;
        for (part, rows) in parts {
            tensors.insert(format!("{name}.{part}"), whole.slice(0, start..start + rows)?);
            start += rows;
        }
    }
    Ok(tensors)
}

/// The vision tower's tensors.
pub fn rejoin_tower(ranks: &Ranks) -> Result<Tensors> {
    let (grid, held) = (ranks.grid, renumbered(ranks, BTreeSet::new()));
    let cut_of = tower_cuts(held.keys());
    let join = |(name, held): (&String, &Vec<Held>)| {
        let whole = join_shares(grid, grid.tp, name, &cut_of(name), &Vec::from_iter(held));
        Ok((name.clone(), whole.map_err(Error::into_damaged).context(name)?))
    };
    held.iter().filter(|(name, _)| is_vision(name)).map(join).collect()
}

fn check_names_of_experts(ranks: &Ranks, run: &Run) -> Result<()> {
    let chunks = ranks.ranks.iter().flat_map(|rank| &rank.chunks);
    let mut names = chunks.flat_map(|chunk| chunk.tensors.keys()).filter(|name| name.contains(".experts."));
    let grouped = run.groups_experts()?;
    let fits = |name: &str| match GROUPED.is_match(name) {
        true => grouped != Some(false),
        false => grouped != Some(true) && name.contains(".experts.local_experts."),
    };
    let Some(name) = names.find(|name| !fits(name)) else { return Ok(()) };
    Err(Error::damaged(format!(
        "a rank holds {name}, but Megatron has experts.linear_fc1.weight0 with moe_grouped_gemm, \
         and experts.local_experts.0.linear_fc1.weight without"
    )))
}

fn join_parameter(grid: ParallelSizes, name: &str, cut: &Cut, held: &ByExpert) -> Result<Tensor> {
    let Some((&Some(last), _)) = held.last_key_value() else {
        return join_shares(grid, grid.tp, name, cut, &Vec::from_iter(held.values().flatten()));
    };
    // Expert rank 0 holds the first experts, and every rank as many.
    let join = |expert: usize| {
        let files = held.get(&Some(expert % (last + 1))).into_iter().flatten();
        let of_rank = Vec::from_iter(files.filter(|held| held.at.ep == expert / (last + 1)));
        join_shares(grid, grid.etp, name, cut, &of_rank)
    };
    Tensor::stack((0..(last + 1) * grid.ep).map(join).collect::<Result<Vec<_>>>()?)
}

fn join_shares(grid: ParallelSizes, ways: usize, name: &str, cut: &Cut, held: &[&Held]) -> Result<Tensor> {
    if matches!(cut, Cut::Whole) {
        return copy_of(grid, name, held.iter().copied());
    }
    let share = |rank: usize| {
        let copies = held.iter().copied().filter(|held| held.at.tp % ways == rank);
        copy_of(grid, name, copies).with_context(|| format!("the share of tensor rank {rank}"))
    };
    let shares = (0..ways).map(share).collect::<Result<Vec<_>>>()?;
    ensure!(
        shares.iter().all(|share| share.shape() == shares[0].shape()),
        "the ranks' shares differ in shape"
    );
    let pieces: Vec<Vec<Tensor>> = match cut {
        Cut::Whole | Cut::Rows => return Tensor::concat(shares, 0),
        Cut::Columns => return Tensor::concat(shares, 1),
        Cut::Gated => shares.iter().map(halves).collect::<Result<_>>()?,
        Cut::Parts(parts) => {
            shares.iter().map(|share| parts_of(share, parts, ways)).collect::<Result<_>>()?
        }
    };
    let part = |index: usize| pieces.iter().map(move |of_rank| of_rank[index].clone());
    Tensor::concat((0..pieces[0].len()).flat_map(part).collect(), 0)
}

fn halves(share: &Tensor) -> Result<Vec<Tensor>> {
    let rows = share.shape().first().copied().unwrap_or(0);
    ensure!(rows.is_multiple_of(2), "a rank holds {share:?}, which is not as many gate rows as up rows");
    Ok(vec![share.slice(0, 0..rows / 2)?, share.slice(0, rows / 2..rows)?])
}

/// One rank's piece of each part.
fn parts_of(share: &Tensor, parts: &[(&str, usize)], ways: usize) -> Result<Vec<Tensor>> {
    let total: usize = parts.iter().map(|(_, rows)| rows).sum();
    ensure!(
        parts.iter().all(|(_, rows)| rows.is_multiple_of(ways))
            && share.shape().first() == Some(&(total / ways)),
        "a rank holds {share:?}, but Megatron's arguments give {total} rows for {ways} ranks"
    );
    let mut end = 0;
    let piece = |(_, rows): &(&str, usize)| {
        end += rows / ways;
        share.slice(0, end - rows / ways..end)
    };
    parts.iter().map(piece).collect()
}
