//! The sharded side as a checkpoint stores it: keys, `_extra_state` objects, and who reads which chunk.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::Serialize;

use super::layout::{Layer, Layout, Mark, Role, Section, Segment, Side};
use crate::error::{Result, bail, ensure};
use crate::tensor::Region;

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
    pub fn padded_vocab(&self, rows: usize) -> usize {
        rows.next_multiple_of(self.vocab_multiple * self.tp)
    }

    /// How many layers each stage has. Where none is given and they do not divide, the last stage
    /// has fewer, since it also holds the head.
    pub fn stages(&self, layers: usize) -> Result<Vec<usize>> {
        let Self { pp, first_stage_layers: first, last_stage_layers: last, .. } = *self;
        let given = first.iter().chain(&last);
        let (taken, others) =
            (given.clone().fold(0usize, |sum, n| sum.saturating_add(*n)), pp.checked_sub(given.count()));
        let (Some(left), Some(others)) = (layers.checked_sub(taken), others) else {
            bail!("the first and last stages that are given do not fit {layers} layers at PP {pp}");
        };
        ensure!(left >= others, "PP {pp} leaves a stage without any of the {layers} layers");
        let middle = if taken == 0 && !left.is_multiple_of(pp) {
            let full = left.div_ceil(pp);
            let share = if full * (pp - 1) < left { full } else { left / pp };
            [vec![share; pp - 1], vec![left - share * (pp - 1)]].concat()
        } else {
            ensure!(
                left.is_multiple_of(others),
                "the {left} layers outside the first and last stages do not divide among {others} stages";
                "change --decoder-first-pipeline-num-layers or --decoder-last-pipeline-num-layers"
            );
            vec![left / others.max(1); others]
        };
        Ok(first.into_iter().chain(middle).chain(last).collect())
    }

    /// The length of a part of an axis with its padding, and among how many ranks it is shared out.
    fn ways(&self, segment: &Segment, key: &str) -> Result<(usize, usize)> {
        let len = segment.len;
        let (ways, name) = match segment.mark {
            None => return Ok((len, 1)),
            Some(Mark::Tp | Mark::Vocab) => (self.tp, "TP"),
            Some(Mark::Etp) => (self.etp, "expert TP"),
            Some(Mark::Ep) => (self.ep, "EP"),
        };
        let whole = if segment.mark == Some(Mark::Vocab) { self.padded_vocab(len) } else { len };
        let what = if segment.mark == Some(Mark::Ep) {
            format!("{len} experts do")
        } else {
            format!("a width of {len} does")
        };
        ensure!(
            segment.grouped || whole.is_multiple_of(ways),
            "{key}: {what} not divide by {name} {ways}";
            "`zoo inspect` on the model lists the sizes that fit"
        );
        Ok((whole, ways))
    }

    /// The pieces of a part of an axis, each with its rank within a stage.
    fn cut(&self, segment: &Segment, key: &str) -> Result<Vec<(Range<usize>, usize)>> {
        let (len, (whole, ways)) = (segment.len, self.ways(segment, key)?);
        if segment.mark == Some(Mark::Ep) {
            return Ok((0..len)
                .map(|expert| (expert..expert + 1, expert / (len / ways) * self.etp))
                .collect());
        }
        let edge = |rank: usize| ((whole as u128 * rank as u128 / ways as u128) as usize).min(len);
        Ok((0..ways)
            .map(|rank| (edge(rank)..edge(rank + 1), rank))
            .filter(|(range, _)| !range.is_empty())
            .collect())
    }
}

/// A tensor of the sharded side.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub role: Role,
    pub section: Section,
    /// Its layer, or if it is a stack, the first of them.
    pub layer: Option<Layer>,
    /// Without the axis of stacked layers.
    pub axes: Vec<Vec<Segment>>,
}

impl Stored {
    pub fn stack(&self) -> Option<Layer> {
        self.layer.filter(|layer| layer.stacked)
    }

    /// Without padding.
    pub fn shape(&self) -> Vec<usize> {
        let lens = self.axes.iter().map(|axis| axis.iter().map(|segment| segment.len).sum());
        self.stack().map(|layer| layer.count).into_iter().chain(lens).collect()
    }

    /// The stage that holds it; of a stack, that of the layer `index`.
    pub fn stage(&self, index: usize, parallelism: &Parallelism) -> Result<usize> {
        let Some(layer) = self.layer.filter(|layer| layer.pipelined) else {
            let at_start = self.role == Role::Embedding || self.section == Section::Vision;
            return Ok(if at_start { 0 } else { parallelism.pp - 1 });
        };
        let mut end = 0;
        let before = parallelism.stages(layer.count)?.into_iter().take_while(|layers| {
            end += layers;
            end <= layer.index + index
        });
        Ok(before.count())
    }

    /// How many elements of one layer of it a rank holds. Fails where Megatron could not cut it.
    pub fn elements_per_rank(&self, key: &str, parallelism: &Parallelism) -> Result<usize> {
        let share =
            |segment: &Segment| parallelism.ways(segment, key).map(|(whole, ways)| whole.div_ceil(ways));
        self.axes.iter().map(|axis| axis.iter().map(share).sum::<Result<usize>>()).product()
    }

    /// Boxes that cover it once, none shared by two layers, experts or ranks, each with its rank.
    pub fn chunks(&self, key: &str, parallelism: &Parallelism) -> Result<Vec<(Region, usize)>> {
        let per_stage = parallelism.tp.max(parallelism.ep * parallelism.etp);
        let mut chunks = Vec::new();
        for index in 0..self.stack().map_or(1, |layer| layer.count) {
            let ranges = Vec::from_iter(self.stack().map(|_| index..index + 1));
            chunks.push((ranges, self.stage(index, parallelism)? * per_stage));
        }
        for axis in &self.axes {
            let (mut pieces, mut start) = (Vec::new(), 0);
            for segment in axis {
                let shifted =
                    |(range, rank): (Range<usize>, usize)| (start + range.start..start + range.end, rank);
                pieces.extend(parallelism.cut(segment, key)?.into_iter().map(shifted));
                start += segment.len;
            }
            if pieces.iter().all(|(_, rank)| *rank == 0)
                && axis.iter().all(|segment| segment.mark != Some(Mark::Ep))
            {
                pieces = vec![(0..start, 0)];
            }
            let pairs = chunks.iter().flat_map(|chunk| pieces.iter().map(move |piece| (chunk, piece)));
            chunks = pairs
                .map(|((ranges, rank), (range, more))| {
                    ([&ranges[..], std::slice::from_ref(range)].concat(), rank + more)
                })
                .collect();
        }
        Ok(chunks.into_iter().map(|(ranges, rank)| (Region::from_ranges(ranges), rank)).collect())
    }
}

impl Layout {
    /// The tensors that the sharded side is written as, by key.
    pub fn stored(&self) -> Result<BTreeMap<String, Stored>> {
        let mut all = BTreeMap::<String, (Stored, usize)>::new();
        let mut uneven = None;
        for rule in &self.rules {
            for slot in &rule.sharded[0].slots {
                let axes = slot.axes[usize::from(slot.is_indexed())..].to_vec();
                let layer =
                    rule.layer.map(|layer| if layer.stacked { Layer { index: 0, ..layer } } else { layer });
                let stored = Stored { role: rule.role, section: rule.section, layer, axes };
                for key in slot.names() {
                    let (first, layers) = all.entry(key.clone()).or_insert_with(|| (stored.clone(), 0));
                    *layers += 1;
                    if *first != stored {
                        uneven = Some(key);
                    }
                }
            }
        }
        let short =
            |(stored, layers): &(Stored, usize)| *layers != stored.stack().map_or(1, |layer| layer.count);
        if let Some(key) = uneven.or_else(|| Some(all.iter().find(|(_, entry)| short(entry))?.0.clone())) {
            bail!("{key} is not alike in every layer, so the layers cannot be stacked"; "this model needs per-layer keys");
        }
        for alias in self.aliases.iter().filter(|alias| alias.side == Side::Sharded) {
            all.extend(all.get(&alias.of).map(|entry| (alias.name.clone(), entry.clone())));
        }
        Ok(all.into_iter().map(|(key, (stored, _))| (key, stored)).collect())
    }

    /// The keys of the `_extra_state` objects that Transformer Engine's modules ask for.
    pub fn extra_states(&self) -> BTreeSet<String> {
        let mut keys = BTreeSet::new();
        let mut add = |module: &str, layer: Option<Layer>, expert: Option<(usize, usize)>| {
            let stack = layer.filter(|layer| layer.stacked).map(|layer| (layer.index, layer.count));
            let (at, of): (Vec<String>, Vec<String>) =
                stack.into_iter().chain(expert).map(|(at, of)| (at.to_string(), of.to_string())).unzip();
            let shard =
                if at.is_empty() { "0_1".to_owned() } else { format!("{}_{}", at.join("."), of.join(".")) };
            keys.insert(format!("{module}._extra_state/shard_{shard}"));
        };
        self.states.iter().for_each(|state| add(&state.module, state.layer, None));
        let has_state = |role| matches!(role, Role::Linear | Role::Precise | Role::Expert | Role::Norm);
        for rule in self.rules.iter().filter(|rule| has_state(rule.role) && !rule.unchanged) {
            for slot in &rule.sharded[0].slots {
                // A weight that is stored in parts has keys such as `in_proj.weight.query`.
                let key = format!("{}.", slot.name(0));
                let Some((module, _)) = key.rsplit_once(".weight.") else { continue };
                match slot.axes.iter().flatten().find(|segment| segment.mark == Some(Mark::Ep)) {
                    Some(&Segment { len, .. }) => {
                        (0..len).for_each(|expert| add(module, rule.layer, Some((expert, len))))
                    }
                    None => add(module, rule.layer, None),
                }
            }
        }
        keys
    }
}
