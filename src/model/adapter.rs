//! Runs a low-rank adapter beside the weights, without merging it.

use std::collections::{BTreeMap, BTreeSet};

use super::Network;
use super::blocks::{Bypass, Moe, Projection};
use super::layer::Block;
use super::streams::Streams;
use crate::device::Linear;
use crate::error::{Result, ensure, some_of};
use crate::tensor::{DType, Tensor};

/// Stands for `weight + up · down`.
#[derive(Clone)]
pub struct LowRank {
    /// [rank, columns of the weight].
    pub down: Tensor,
    /// [rows of the weight, rank].
    pub up: Tensor,
}

/// By the name of the weight that each changes.
pub type Factors = BTreeMap<String, LowRank>;

/// Gives each projection its adapters, and fails if one is left over.
pub(super) fn attach_all<'a>(
    projections: impl Iterator<Item = &'a mut Projection>,
    adapters: &Factors,
) -> Result<()> {
    let mut unused: BTreeSet<&str> = adapters.keys().map(String::as_str).collect();
    for projection in projections {
        projection.attach(adapters, &mut unused)?;
    }
    check_all_attached(unused)
}

fn check_all_attached(unused: BTreeSet<&str>) -> Result<()> {
    ensure!(unused.is_empty(), "the forward pass has no linear layer for the adapter of {}", some_of(unused));
    Ok(())
}

impl Network {
    /// Gives the named weights their adapters. Experts go by their names one by one, and a tied
    /// output layer by `lm_head.weight`.
    pub fn adapt(&mut self, adapters: &Factors) -> Result<()> {
        let mut unused: BTreeSet<&str> = adapters.keys().map(String::as_str).collect();
        let (vocab, width) = (self.vocab(), self.hidden_size());
        if let Some(factors) = adapters.get(&self.embedding.name) {
            factors.check(&self.embedding.name, vocab, width)?;
            unused.remove(self.embedding.name.as_str());
            self.embedding.low_rank = Some(factors.clone());
        }
        let mut attach = |projection: &mut Projection| projection.attach(adapters, &mut unused);
        self.output_layer
            .iter_mut()
            .chain(self.mtp.iter_mut().map(|mtp| &mut mtp.join))
            .try_for_each(&mut attach)?;
        let streams = self.mtp.iter_mut().flat_map(|mtp| &mut mtp.streams);
        let of_mtp =
            streams.flat_map(|mtp| mtp.streams.projections_mut().into_iter().chain([&mut mtp.hidden]));
        self.streams.iter_mut().flat_map(Streams::projections_mut).chain(of_mtp).try_for_each(&mut attach)?;
        for layer in self.layers.iter_mut().chain(self.mtp.iter_mut().map(|mtp| &mut mtp.layer)) {
            layer.projections_mut().into_iter().try_for_each(&mut attach)?;
            for block in layer.blocks_mut() {
                if let Block::Moe(Moe { ups, downs, .. }) = block {
                    level_ranks(ups)?;
                    level_ranks(downs)?;
                }
            }
        }
        check_all_attached(unused)
    }
}

impl LowRank {
    /// Fails unless the factors fit a weight of `columns` and at least `rows`.
    fn check(&self, name: &str, rows: usize, columns: usize) -> Result<()> {
        let Self { down, up } = self;
        let fits = match *up.shape() {
            [outputs, rank] => outputs >= rows && rank > 0 && down.shape() == [rank, columns],
            _ => false,
        };
        ensure!(fits, "the factors {up:?} and {down:?} do not fit {name}");
        Ok(())
    }
}

fn zeros(rows: usize, columns: usize) -> Tensor {
    Tensor::zeros(DType::F32, vec![rows, columns])
}

impl Bypass {
    fn new(down: Tensor, up: Tensor) -> Self {
        Self { down: Linear { weight: down, bias: None }, up: Linear { weight: up, bias: None } }
    }

    fn rank(&self) -> usize {
        self.down.weight.shape()[0]
    }
}

impl Projection {
    /// The parts' `down` factors are stacked, and their `up` factors form a block diagonal.
    fn attach(&mut self, adapters: &Factors, unused: &mut BTreeSet<&str>) -> Result<()> {
        let (mut downs, mut ups, mut above) = (Vec::new(), Vec::new(), 0);
        for part in &self.parts {
            if let Some(factors) = adapters.get(&part.name) {
                unused.remove(part.name.as_str());
                factors.check(&part.name, part.rows.end, self.inputs())?;
                let (rank, below) = (factors.down.shape()[0], self.outputs() - above - part.rows.len());
                let up = factors.up.slice(0, part.rows.clone())?.cast(DType::F32)?;
                ups.push(Tensor::concat(vec![zeros(above, rank), up, zeros(below, rank)], 0)?);
                downs.push(factors.down.cast(DType::F32)?);
            }
            above += part.rows.len();
        }
        if !downs.is_empty() {
            self.bypass = Some(Bypass::new(Tensor::concat(downs, 0)?, Tensor::concat(ups, 1)?));
        }
        Ok(())
    }
}

/// Pads the experts' adapters with zeros to one rank, so that they can run as a group.
fn level_ranks(experts: &mut [Projection]) -> Result<()> {
    let ranks = experts.iter().filter_map(|expert| expert.bypass.as_ref()).map(Bypass::rank);
    let Some(rank) = ranks.max() else { return Ok(()) };
    for expert in experts {
        let (outputs, inputs) = (expert.outputs(), expert.inputs());
        let own = expert.bypass.take().unwrap_or_else(|| Bypass::new(zeros(0, inputs), zeros(outputs, 0)));
        let more = rank - own.rank();
        let down = Tensor::concat(vec![own.down.weight, zeros(more, inputs)], 0)?;
        let up = Tensor::concat(vec![own.up.weight, zeros(outputs, more)], 1)?;
        expert.bypass = Some(Bypass::new(down, up));
    }
    Ok(())
}
