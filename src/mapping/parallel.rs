//! How a run spreads layers and axes over its ranks.

use std::ops::Range;

use serde::Serialize;

use super::layout::{Mark, Segment};
use crate::config::{Object, as_integer};
use crate::error::{Result, bail, ensure};

const CHANGE_ENDS: &str = "change --decoder-first-pipeline-num-layers or --decoder-last-pipeline-num-layers";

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
                "{CHANGE_ENDS}"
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
            "{CHANGE_ENDS}"
        );
        Ok(first.into_iter().chain(vec![left / others.max(1); others]).chain(last).collect())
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
        ensure!(
            stages.iter().all(|layers| layers.is_multiple_of(chunks)),
            "stages of {stages:?} layers cannot be cut into {chunks} virtual stages each"
        );
        Ok(chunks)
    }

    /// Among how many ranks a marked part of an axis is shared out.
    pub fn ways(&self, mark: Mark) -> usize {
        match mark {
            Mark::Tp | Mark::Vocab => self.tp,
            Mark::Etp => self.etp,
            Mark::Ep => self.ep,
        }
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

    /// The pieces of a part of an axis, each with its rank within a stage. Each expert is a piece.
    pub(super) fn cut(&self, segment: &Segment, key: &str) -> Result<Vec<(Range<usize>, usize)>> {
        let (len, (whole, ways)) = (segment.len, self.divide(segment, key)?);
        if segment.mark == Some(Mark::Ep) {
            let rank_of = |expert: usize| expert / (len / ways) * self.etp;
            return Ok((0..len).map(|expert| (expert..expert + 1, rank_of(expert))).collect());
        }
        let edge = |rank: usize| ((whole as u128 * rank as u128 / ways as u128) as usize).min(len);
        let pieces = (0..ways).map(|rank| (edge(rank)..edge(rank + 1), rank));
        Ok(pieces.filter(|(range, _)| !range.is_empty()).collect())
    }
}
