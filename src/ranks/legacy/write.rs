//! Writes each rank's view as its file.

use super::read::position_of;
use crate::checkpoint::Tensors;
use crate::config::Object;
use crate::engine::Plan;
use crate::error::{Result, ensure};
use crate::format::legacy::{self, ParallelSizes, Rank, StateDict};
use crate::mapping::{Layout, Mark, Parallelism};
use crate::ranks::view::{EMBEDDING, Spread};

/// How many virtual stages a run with these `args` has on each rank.
pub fn virtual_stages(layout: &Layout, sizes: &Parallelism, args: &Object) -> Result<usize> {
    for name in [
        "pipeline_model_parallel_layout",
        "account_for_embedding_in_pipeline_split",
        "account_for_loss_in_pipeline_split",
    ] {
        ensure!(
            args.get(name).is_none_or(|value| value.is_null() || value == false),
            "per-rank files cannot be written for --{}", name.replace('_', "-");
            "write torch_dist, which serves any pipeline"
        );
    }
    ensure!(args.contains_key("num_layers"), "the mapping has no flag --num-layers");
    Parallelism::virtual_stages(&sizes.stages(layout.pipeline_layers())?, args)
}

/// Per-rank files for the sharded side of a layout.
pub fn plan(spread: &Spread, sharded: &Tensors, mut args: Object, extra: &Tensors) -> Result<Plan> {
    let Parallelism { tp, pp, ep, etp, .. } = spread.sizes;
    let mut marks = spread.parameters.iter().flat_map(|(_, parameter)| parameter.marks());
    let has_experts = marks.any(|mark| matches!(mark, Mark::Ep | Mark::Etp));
    let grid = ParallelSizes { tp, pp, ep, etp: if has_experts { etp } else { tp } }.check()?;
    let rank = |position| {
        let chunk = |virtual_stage| {
            let view = spread.rank(position_of(ParallelSizes { etp, ..grid }, position, virtual_stage))?;
            Ok(StateDict { tensors: view.load(sharded)?, objects: view.extra_states })
        };
        Ok(Rank { position, chunks: (0..spread.virtual_stages).map(chunk).collect::<Result<_>>()? })
    };
    let embedding = sharded.iter().rfind(|(key, _)| key.ends_with(EMBEDDING));
    if let Some(&rows) = embedding.and_then(|(_, tensor)| tensor.shape().first()) {
        args.insert("padded_vocab_size".into(), spread.sizes.padded_vocab(rows).into());
    }
    args.insert("expert_tensor_parallel_size".into(), grid.etp.into());
    let virtual_stages = Some(spread.virtual_stages).filter(|count| *count > 1);
    args.insert("virtual_pipeline_model_parallel_size".into(), virtual_stages.into());
    legacy::plan(grid, grid.positions().into_iter().map(rank), &args, extra)
}
