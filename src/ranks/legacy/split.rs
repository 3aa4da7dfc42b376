//! Gives each rank what its modules would hold.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::names::{EMBEDDING, InLayer, LANGUAGE_MODEL, Parameter, grouped, head_of, parameters, state_name};
use crate::checkpoint::Tensors;
use crate::config::{Object, as_integer};
use crate::engine::Plan;
use crate::error::{AddContext, Result, ensure};
use crate::format::legacy::{self, ParallelSizes, Position, Rank, StateDict};
use crate::mapping::{Mark, Parallelism, Stored};
use crate::ranks::shares::Cut;
use crate::tensor::Tensor;

/// The layers of each model chunk, in the order in which a batch passes through them.
struct Pipeline {
    blocks: Vec<Range<usize>>,
    stages: usize,
}

impl Pipeline {
    fn new(parallelism: &Parallelism, args: &Object) -> Result<Self> {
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
        let layers = args.get("num_layers").and_then(|layers| usize::try_from(as_integer(layers)?).ok());
        let stages = parallelism.stages(layers.context("the mapping has no flag --num-layers")?)?;
        let chunks = Parallelism::virtual_stages(&stages, args)?;
        let mut end = 0;
        let blocks = stages.iter().cycle().take(chunks * stages.len()).map(|layers| {
            end += layers / chunks;
            end - layers / chunks..end
        });
        Ok(Self { blocks: blocks.collect(), stages: stages.len() })
    }

    fn last(&self) -> usize {
        self.blocks.len() - 1
    }

    /// The block that holds a module, and what that block calls it.
    fn place(&self, name: &str) -> Result<(usize, String)> {
        if let Some(layer) = InLayer::parse(name).filter(|layer| !layer.is_mtp) {
            let block = self.blocks.iter().position(|layers| layers.contains(&layer.index));
            let block = block.with_context(|| format!("{name} is in no pipeline stage"))?;
            return Ok((block, layer.numbered(layer.index - self.blocks[block].start)));
        }
        let in_text = name.strip_prefix(LANGUAGE_MODEL).unwrap_or(name);
        let at_end = ["decoder.", "output_layer.", "mtp."].iter().any(|module| in_text.starts_with(module));
        Ok((if at_end { self.last() } else { 0 }, name.into()))
    }
}

struct Writer<'a> {
    parallelism: &'a Parallelism,
    pipeline: Pipeline,
    ranks: Vec<Rank>,
}

impl Writer<'_> {
    /// The state dicts of one block, on all its ranks.
    fn holders(&mut self, block: usize) -> impl Iterator<Item = (Position, &mut StateDict)> {
        let (stage, chunk) = (block % self.pipeline.stages, block / self.pipeline.stages);
        let ranks = self.ranks.iter_mut().filter(move |rank| rank.position.pp == stage);
        ranks.map(move |rank| (rank.position, &mut rank.chunks[chunk]))
    }

    /// The share of each tensor rank, or all of it once.
    fn shares(&self, parameter: &Parameter, tensor: Tensor) -> Result<Vec<Tensor>> {
        let Some(cut) = Cut::of(&parameter.axes)? else { return Ok(vec![tensor]) };
        let tensor = if cut.mark == Mark::Vocab {
            let mut padding = tensor.shape().to_vec();
            padding[cut.axis] = self.parallelism.padded_vocab(padding[cut.axis]) - padding[cut.axis];
            Tensor::concat(vec![tensor.clone(), Tensor::zeros(tensor.dtype(), padding)], cut.axis)?
        } else {
            tensor
        };
        cut.split(&tensor, self.parallelism.ways(cut.mark))
    }

    fn add(&mut self, block: usize, name: &str, parameter: &Parameter, whole: Tensor) -> Result<()> {
        let Some(experts) = parameter.experts else {
            let shares = self.shares(parameter, whole)?;
            for (at, chunk) in self.holders(block) {
                chunk.tensors.insert(name.into(), shares[at.tp % shares.len()].clone());
            }
            return Ok(());
        };
        let ep = self.parallelism.ep;
        ensure!(experts.is_multiple_of(ep), "{experts} experts do not divide by EP {ep}");
        let shares = (0..experts).map(|expert| self.shares(parameter, whole.select(0, expert)?));
        let (shares, name) = (shares.collect::<Result<Vec<_>>>()?, grouped(name));
        for (at, chunk) in self.holders(block) {
            for (index, shares) in shares[at.ep * (experts / ep)..][..experts / ep].iter().enumerate() {
                chunk.tensors.insert(format!("{name}{index}"), shares[at.tp % shares.len()].clone());
            }
        }
        Ok(())
    }

    fn add_state(&mut self, name: &str) -> Result<()> {
        let (block, name) = self.pipeline.place(name)?;
        for (_, chunk) in self.holders(block) {
            chunk.objects.insert(grouped(&name));
        }
        Ok(())
    }
}

/// Per-rank files for the sharded side of a layout. `args` gives the layers and any virtual stages.
pub fn plan(
    stored: BTreeMap<String, Stored>,
    extra_states: &BTreeSet<String>,
    sharded: &Tensors,
    parallelism: &Parallelism,
    mut args: Object,
    extra: &Tensors,
) -> Result<Plan> {
    let parameters = parameters(stored)?;
    let &Parallelism { tp, pp, ep, etp, .. } = parallelism;
    let has_experts = parameters.values().any(|parameter| parameter.experts.is_some());
    let grid = ParallelSizes { tp, pp, ep, etp: if has_experts { etp } else { tp } }.check()?;
    let pipeline = Pipeline::new(parallelism, &args)?;
    let chunks = vec![StateDict::default(); pipeline.blocks.len() / pp];
    let ranks = grid.positions().into_iter().map(|position| Rank { position, chunks: chunks.clone() });
    let last = pipeline.last();
    let mut writer = Writer { parallelism, pipeline, ranks: ranks.collect() };

    for (name, parameter) in &parameters {
        let whole = gather(sharded, parameter).context(name)?;
        let (block, local) = writer.pipeline.place(name)?;
        writer.add(block, &local, parameter, whole.clone()).context(name)?;
        let Some((prefix, head)) = name.strip_suffix(EMBEDDING).zip(head_of(name)) else { continue };
        // The last stage has its own copy of the embedding for a tied head, and for MTP.
        if last > 0 && !parameters.contains_key(&head) {
            writer.add(last, &head, parameter, whole.clone())?;
        }
        if parameters.keys().any(|other| other.starts_with(&format!("{prefix}mtp."))) {
            writer.add(last, name, parameter, whole.clone())?;
        }
        writer.add_state(&format!("{prefix}output_layer._extra_state"))?;
        args.insert("padded_vocab_size".into(), parallelism.padded_vocab(whole.shape()[0]).into());
    }
    for key in extra_states {
        writer.add_state(&state_name(key)?)?;
    }
    args.insert("expert_tensor_parallel_size".into(), grid.etp.into());
    args.insert("virtual_pipeline_model_parallel_size".into(), Some(chunks.len()).filter(|n| *n > 1).into());
    Ok(legacy::plan(grid, &writer.ranks, &args, extra))
}

fn gather(sharded: &Tensors, parameter: &Parameter) -> Result<Tensor> {
    let part = |(key, _): &(String, usize)| {
        let stored = sharded.get(key).context("it is missing")?;
        parameter.layer.map_or(Ok(stored.clone()), |layer| stored.select(0, layer))
    };
    Tensor::concat(parameter.keys.iter().map(part).collect::<Result<_>>()?, 0)
}
