//! How a run spreads a model over its ranks: which stage holds a layer ([`Parallelism::place`]), and
//! which rank holds which part of an axis ([`Parallelism::cut`]). Every format goes by these two.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::terms::{Mark, Segment};
use crate::config::{Object, as_integer};
use crate::error::{Result, bail, ensure};
use crate::option::{FIRST_STAGE, LAST_STAGE};

/// How a run spreads a model over ranks. Every size is at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Parallelism {
    pub tp: usize,
    pub pp: usize,
    pub ep: usize,
    pub etp: usize,
    pub first_stage_layers: Option<usize>,
    pub last_stage_layers: Option<usize>,
    /// Megatron pads the vocabulary to a multiple of this times TP.
    pub vocab_multiple: usize,
}

impl Default for Parallelism {
    fn default() -> Self {
        Self {
            tp: 1,
            pp: 1,
            ep: 1,
            etp: 1,
            first_stage_layers: None,
            last_stage_layers: None,
            vocab_multiple: 128,
        }
    }
}

/// A rank's place in each kind of parallelism, and one of its virtual stages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Position {
    pub tp: usize,
    pub pp: usize,
    pub virtual_stage: usize,
    pub ep: usize,
    pub etp: usize,
}

impl Position {
    /// Its number among the ranks that share out what has this mark.
    pub fn rank(&self, mark: Option<Mark>) -> usize {
        match mark {
            Some(Mark::Tp | Mark::Vocab) => self.tp,
            Some(Mark::Etp) => self.etp,
            Some(Mark::Ep) => self.ep,
            None => 0,
        }
    }
}

/// How far along the pipeline a module lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Depth {
    First,
    Layer { index: usize, count: usize },
    Last,
}

/// The stage that holds a module.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub pp: usize,
    pub virtual_stage: usize,
    /// The layer's number within the stage: of 8 layers at PP 2, layer 5 is the second stage's layer 1.
    pub layer: Option<usize>,
}

impl Placement {
    pub fn is_at(&self, at: Position) -> bool {
        (self.pp, self.virtual_stage) == (at.pp, at.virtual_stage)
    }
}

impl Parallelism {
    /// The way out where a size does not fit a model.
    pub const SIZES_THAT_FIT: &str = "`zoo inspect MODEL` lists the sizes that fit";

    pub fn padded_vocab(&self, rows: usize) -> usize {
        rows.next_multiple_of(self.vocab_multiple * self.tp)
    }

    /// How many layers each stage has. Where none is given and they do not divide, the last stage
    /// differs: it has fewer if it can, since it also holds the head.
    pub fn stages(&self, layers: usize) -> Result<Vec<usize>> {
        let Self { pp, first_stage_layers: first, last_stage_layers: last, .. } = *self;
        let given = first.iter().chain(&last);
        let taken = given.clone().fold(0usize, |sum, layers| sum.saturating_add(*layers));
        let rest = layers.checked_sub(taken).zip(pp.checked_sub(given.count()));
        let Some((left, others)) = rest.filter(|&(left, others)| others > 0 || left == 0) else {
            bail!(
                "the first and last stages that are given do not fit {layers} layers at PP {pp}";
                "change {FIRST_STAGE} or {LAST_STAGE}"
            );
        };
        ensure!(left >= others, "PP {pp} leaves a stage without any of the {layers} layers"; "{}", Self::SIZES_THAT_FIT);
        if taken == 0 && !layers.is_multiple_of(pp) {
            let full = layers.div_ceil(pp);
            let share = if full * (pp - 1) < layers { full } else { layers / pp };
            return Ok([vec![share; pp - 1], vec![layers - share * (pp - 1)]].concat());
        }
        ensure!(
            left.is_multiple_of(others),
            "the {left} layers outside the first and last stages do not divide among {others} stages";
            "change {FIRST_STAGE} or {LAST_STAGE}"
        );
        Ok(first.into_iter().chain(vec![left / others.max(1); others]).chain(last).collect())
    }

    /// A `HybridModel` counts attention and its MLP as two layers, and Megatron-Bridge keeps them on one stage.
    pub fn check_whole_pairs(stages: &[usize]) -> Result<()> {
        ensure!(
            stages.iter().all(|layers| layers.is_multiple_of(2)),
            "stages of {stages:?} layers would part attention from its MLP, which a HybridModel counts as two";
            "give even numbers to {FIRST_STAGE} and {LAST_STAGE}"
        );
        Ok(())
    }

    /// Into how many virtual stages a run's saved `args` cut each of its [`stages`](Self::stages).
    pub fn virtual_stages(stages: &[usize], args: &Object) -> Result<usize> {
        let size = |name: &str| usize::try_from(as_integer(args.get(name)?)?).ok();
        let by_length = size("num_layers_per_virtual_pipeline_stage");
        ensure!(
            by_length.is_none_or(|length| stages[0].is_multiple_of(length)),
            "a stage of {} layers does not divide by --num-layers-per-virtual-pipeline-stage",
            stages[0]
        );
        let chunks = size("num_virtual_stages_per_pipeline_rank");
        let chunks = chunks.or(by_length.map(|length| stages[0] / length)).unwrap_or(1);
        check_virtual_stages(stages, chunks)?;
        Ok(chunks)
    }

    /// A batch passes through virtual stage 0 of every stage, then through virtual stage 1. So of 8 layers
    /// at PP 2 with 2 virtual stages, stage 0 has the layers 0 and 1, and 4 and 5.
    pub fn place(&self, depth: Depth, virtual_stages: usize) -> Result<Placement> {
        let (mut index, count) = match depth {
            Depth::First => return Ok(Placement { pp: 0, virtual_stage: 0, layer: None }),
            Depth::Last => {
                return Ok(Placement { pp: self.pp - 1, virtual_stage: virtual_stages - 1, layer: None });
            }
            Depth::Layer { index, count } => (index, count),
        };
        let stages = self.stages(count)?;
        check_virtual_stages(&stages, virtual_stages)?;
        let per_turn = count / virtual_stages;
        let (virtual_stage, mut pp) = (index / per_turn, 0);
        index %= per_turn;
        while index >= stages[pp] / virtual_stages {
            index -= stages[pp] / virtual_stages;
            pp += 1;
        }
        Ok(Placement { pp, virtual_stage, layer: Some(index) })
    }

    /// Among how many ranks a marked part of an axis is shared out.
    pub fn ways(&self, mark: Mark) -> usize {
        match mark {
            Mark::Tp | Mark::Vocab => self.tp,
            Mark::Etp => self.etp,
            Mark::Ep => self.ep,
        }
    }

    /// How many of a module's experts each rank holds. A module without experts counts as one.
    pub fn experts_per_rank(&self, experts: Option<usize>) -> Result<usize> {
        let (Some(experts), ep) = (experts, self.ep) else { return Ok(1) };
        ensure!(experts.is_multiple_of(ep), "{experts} experts do not divide by EP {ep}");
        Ok(experts / ep)
    }

    /// The length of a part of an axis with its padding, and among how many ranks it is shared out.
    pub(super) fn divide(&self, segment: &Segment, key: &str) -> Result<(usize, usize)> {
        let Segment { len, mark: Some(mark), grouped } = *segment else { return Ok((segment.len, 1)) };
        let (whole, ways) = (if mark == Mark::Vocab { self.padded_vocab(len) } else { len }, self.ways(mark));
        let way_out = Self::SIZES_THAT_FIT;
        if mark == Mark::Ep {
            ensure!(len.is_multiple_of(ways), "{key}: {len} experts do not divide by EP {ways}"; "{way_out}");
        }
        ensure!(
            grouped || whole.is_multiple_of(ways),
            "{key}: a width of {len} does not divide by {} {ways}", mark.describe();
            "{way_out}"
        );
        Ok((whole, ways))
    }

    /// What one rank holds of a part of an axis. A vocabulary's range may reach into its padding.
    pub fn cut(&self, segment: &Segment, rank: usize, key: &str) -> Result<Range<usize>> {
        let (whole, ways) = self.divide(segment, key)?;
        let edge = |rank: usize| (whole as u128 * rank as u128 / ways as u128) as usize;
        Ok(edge(rank)..edge(rank + 1))
    }
}

fn check_virtual_stages(stages: &[usize], count: usize) -> Result<()> {
    ensure!(
        stages.iter().all(|layers| layers.is_multiple_of(count)),
        "stages of {stages:?} layers cannot be cut into {count} virtual stages each"
    );
    Ok(())
}
