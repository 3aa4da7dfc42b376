//! Joins the shares of all ranks as Megatron cuts them, for the forward pass.
//!
//! [`super::join`] does the same by the mapping's marks. Where those are wrong, what zoo wrote comes
//! back unharmed from there, and not from here.

use super::names::{EMBEDDING, head_of, is_grouped_expert};
use super::shares::{Share, by_expert, copy_of, of_each_rank, renumbered};
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result, ensure};
use crate::format::legacy::{ParallelSizes, Ranks};
use crate::model::hf::is_vision;
use crate::model::megatron::{Cut, Run};
use crate::ranks::shares::equal_slices;
use crate::tensor::Tensor;

/// The language model's tensors, under the per-layer keys of `torch_dist`.
pub fn rejoin(ranks: &Ranks, run: &Run) -> Result<Tensors> {
    check_names_of_experts(ranks, run)?;
    let (grid, mut shares) = (ranks.grid, renumbered(ranks));
    if grid.pp > 1
        && run.ties_output_layer()?
        && let Some(embedding) = shares.keys().find(|name| name.ends_with(EMBEDDING)).cloned()
        && let Some(copies) = head_of(&embedding).and_then(|head| shares.remove(&head))
    {
        shares.entry(embedding).or_default().extend(copies);
    }
    let mut tensors = Tensors::new();
    for (name, held) in shares {
        // The pass runs no tower, and only looks whether there is one.
        if is_vision(&name) {
            tensors.insert(name, held[0].tensor.clone());
            continue;
        }
        let cut = run.cut(&name, held[0].tensor.shape().first().copied().unwrap_or(0))?;
        let whole = join_parameter(grid, &name, &cut, held).map_err(Error::into_damaged).context(&name)?;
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

fn check_names_of_experts(ranks: &Ranks, run: &Run) -> Result<()> {
    let chunks = ranks.ranks.iter().flat_map(|rank| &rank.chunks);
    let mut names = chunks.flat_map(|chunk| chunk.tensors.keys()).filter(|name| name.contains(".experts."));
    let grouped = run.groups_experts()?;
    let fits = |name: &str| match is_grouped_expert(name) {
        true => grouped != Some(false),
        false => grouped != Some(true) && name.contains(".experts.local_experts."),
    };
    let Some(name) = names.find(|name| !fits(name)) else { return Ok(()) };
    Err(Error::damaged(format!(
        "a rank holds {name}, but Megatron has experts.linear_fc1.weight0 with moe_grouped_gemm, \
         and experts.local_experts.0.linear_fc1.weight without"
    )))
}

fn join_parameter(grid: ParallelSizes, name: &str, cut: &Cut, held: Vec<Share>) -> Result<Tensor> {
    if held[0].expert.is_none() {
        return join_shares(grid, grid.tp, name, cut, &held);
    }
    let join = |held: &Vec<Share>| join_shares(grid, grid.etp, name, cut, held);
    Tensor::stack(by_expert(grid, held).iter().map(join).collect::<Result<Vec<_>>>()?)
}

fn join_shares(grid: ParallelSizes, ways: usize, name: &str, cut: &Cut, held: &[Share]) -> Result<Tensor> {
    if matches!(cut, Cut::Whole) {
        return copy_of(grid, name, held);
    }
    let shares = of_each_rank(grid, ways, name, held)?;
    ensure!(
        shares.iter().all(|share| share.shape() == shares[0].shape()),
        "the ranks' shares differ in shape"
    );
    let pieces: Vec<Vec<Tensor>> = match cut {
        Cut::Whole | Cut::Rows => return Tensor::concat(shares, 0),
        Cut::Columns => return Tensor::concat(shares, 1),
        Cut::Gated => shares.iter().map(|share| equal_slices(share, 0, 2)).collect::<Result<_>>()?,
        Cut::Parts(parts) => {
            shares.iter().map(|share| parts_of(share, parts, ways)).collect::<Result<_>>()?
        }
    };
    let part = |index: usize| pieces.iter().map(move |of_rank| of_rank[index].clone());
    Tensor::concat((0..pieces[0].len()).flat_map(part).collect(), 0)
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
