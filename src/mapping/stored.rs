//! The sharded side as a checkpoint stores it: keys, `_extra_state` objects, and who reads which chunk.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::layout::{ExtraState, Layout, Rule};
use super::parallel::{Depth, Parallelism};
use super::terms::{Layer, Mark, Role, Segment, Side};
use crate::error::{Result, bail};
use crate::tensor::Region;

/// A tensor of the sharded side.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub role: Role,
    /// That of each layer that it holds.
    depths: Vec<Depth>,
    /// Its layer, or if it is a stack, the first of them.
    pub layer: Option<Layer>,
    /// Without the axis of stacked layers.
    pub axes: Vec<Vec<Segment>>,
}

impl Stored {
    pub fn stack(&self) -> Option<Layer> {
        self.layer.and_then(Layer::in_stack)
    }

    /// How many layers it holds.
    fn layers(&self) -> usize {
        self.stack().map_or(1, |layer| layer.count)
    }

    /// The stage that holds it; of a stack, that of the layer `index`.
    pub fn stage(&self, index: usize, parallelism: &Parallelism) -> Result<usize> {
        Ok(parallelism.place(self.depths[index], 1)?.pp)
    }

    /// How many elements of one layer of it a rank holds. Fails where Megatron could not cut it.
    pub fn elements_per_rank(&self, key: &str, parallelism: &Parallelism) -> Result<usize> {
        let share =
            |segment: &Segment| parallelism.divide(segment, key).map(|(whole, ways)| whole.div_ceil(ways));
        self.axes.iter().map(|axis| axis.iter().map(share).sum::<Result<usize>>()).product()
    }

    /// Boxes that cover it once, none shared by two layers, experts or ranks, each with its rank.
    pub fn chunks(&self, key: &str, parallelism: &Parallelism) -> Result<Vec<(Region, usize)>> {
        let per_stage = parallelism.tp.max(parallelism.ep * parallelism.etp);
        let mut chunks = Vec::new();
        for index in 0..self.layers() {
            let ranges = Vec::from_iter(self.stack().map(|_| index..index + 1));
            chunks.push((ranges, self.stage(index, parallelism)? * per_stage));
        }
        for axis in &self.axes {
            let pieces = pieces(axis, key, parallelism)?;
            let mut finer = Vec::with_capacity(chunks.len() * pieces.len());
            for (ranges, rank) in &chunks {
                for (range, within) in &pieces {
                    finer.push(([&ranges[..], std::slice::from_ref(range)].concat(), rank + within));
                }
            }
            chunks = finer;
        }
        Ok(chunks.into_iter().map(|(ranges, rank)| (Region::from_ranges(ranges), rank)).collect())
    }
}

/// The ranges that an axis is cut into, each with its rank within a stage. Each expert is one, and
/// padding is in none.
fn pieces(axis: &[Segment], key: &str, parallelism: &Parallelism) -> Result<Vec<(Range<usize>, usize)>> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    for segment in axis {
        for rank in 0..segment.mark.map_or(1, |mark| parallelism.ways(mark)) {
            let held = parallelism.cut(segment, rank, key)?;
            let held = start + held.start..start + held.end.min(segment.len);
            if segment.mark == Some(Mark::Ep) {
                pieces.extend(held.map(|expert| (expert..expert + 1, rank * parallelism.etp)));
            } else if !held.is_empty() {
                pieces.push((held, rank));
            }
        }
        start += segment.len;
    }
    let has_experts = axis.iter().any(|segment| segment.mark == Some(Mark::Ep));
    let is_one_piece = !has_experts && pieces.iter().all(|(_, rank)| *rank == 0);
    Ok(if is_one_piece { vec![(0..start, 0)] } else { pieces })
}

impl Layout {
    /// The tensors that the sharded side is written as, by key. Fails if a stack would not be whole.
    pub fn stored(&self) -> Result<BTreeMap<String, Stored>> {
        // What each rule says of a key: one rule for each layer of a stack.
        let mut by_key = BTreeMap::<String, Vec<Stored>>::new();
        for rule in self.sharded_rules() {
            let layer = rule.layer;
            for slot in &rule.sharded[0].slots {
                let axes = slot.axes[usize::from(slot.is_indexed())..].to_vec();
                let depth = self.memory.depth(&slot.pattern, Some(rule.role), rule.section, layer);
                let stored = Stored { role: rule.role, depths: vec![depth], layer, axes };
                slot.names().for_each(|key| by_key.entry(key).or_default().push(stored.clone()));
            }
        }
        let mut all = BTreeMap::new();
        for (key, mut layers) in by_key {
            layers.sort_by_key(|stored| stored.layer.map(|layer| layer.place));
            let first = &layers[0];
            let is_alike = |stored: &Stored| {
                (stored.role, &stored.axes, stored.layers()) == (first.role, &first.axes, layers.len())
            };
            if !layers.iter().all(is_alike) {
                bail!(
                    "{key} is not alike in every layer, so the layers cannot be stacked";
                    "this model needs per-layer keys"
                );
            }
            let depths = layers.iter().map(|stored| stored.depths[0]).collect();
            all.insert(key, Stored { depths, ..layers.swap_remove(0) });
        }
        for alias in self.aliases_on(Side::Sharded) {
            all.extend(all.get(&alias.of).map(|stored| (alias.name.clone(), stored.clone())));
        }
        Ok(all)
    }

    /// Every module of Transformer Engine's, and so with an `_extra_state`.
    pub(super) fn stateful_modules(&self) -> Vec<ExtraState> {
        let mut all = self.states.clone();
        let has_state = |role| matches!(role, Role::Linear | Role::Precise | Role::Expert | Role::Norm);
        for rule in self.rules.iter().filter(|rule| has_state(rule.role) && !rule.unchanged) {
            for slot in &rule.sharded[0].slots {
                // A weight that is stored in parts has keys such as `in_proj.weight.query`.
                let key = format!("{}.", slot.name(0));
                let Some((module, _)) = key.rsplit_once(".weight.") else { continue };
                let experts = slot.axes.iter().flatten().find(|segment| segment.mark == Some(Mark::Ep));
                let experts = experts.map(|segment| segment.len);
                let Rule { section, layer, .. } = *rule;
                all.push(ExtraState { module: module.into(), section, layer, experts });
            }
        }
        all
    }

    /// The keys of the `_extra_state` objects. Each ends in its place among the stacked layers and the
    /// experts, and in how many those are: `shard_3.5_48.128`.
    pub fn extra_states(&self) -> BTreeSet<String> {
        let mut keys = BTreeSet::new();
        for ExtraState { module, layer, experts, .. } in self.stateful_modules() {
            let stack = layer.and_then(Layer::in_stack);
            let key = |expert| match (stack, experts) {
                (Some(Layer { index, count, .. }), Some(experts)) => {
                    format!("{index}.{expert}_{count}.{experts}")
                }
                (Some(Layer { index, count, .. }), None) => format!("{index}_{count}"),
                (None, _) => format!("{expert}_{}", experts.unwrap_or(1)),
            };
            let shards = (0..experts.unwrap_or(1)).map(key);
            keys.extend(shards.map(|shard| format!("{module}._extra_state/shard_{shard}")));
        }
        keys
    }

    /// Whether the two write the same checkpoint.
    pub fn writes_as(&self, other: &Self) -> bool {
        let same = |(a, b): (&Rule, &Rule)| {
            (&a.sharded[0], a.layer, a.minus_one) == (&b.sharded[0], b.layer, b.minus_one)
        };
        self.rules.len() == other.rules.len()
            && self.rules.iter().zip(&other.rules).all(same)
            && self.extra_states() == other.extra_states()
    }
}
