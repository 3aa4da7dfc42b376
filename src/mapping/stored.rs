//! The sharded side as a checkpoint stores it: keys, `_extra_state` objects, and who reads which chunk.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::layout::{Layer, Layout, Mark, Role, Section, Segment, Side};
use super::parallel::Parallelism;
use crate::error::{Result, bail};
use crate::tensor::Region;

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

    /// How many layers it holds.
    fn layers(&self) -> usize {
        self.stack().map_or(1, |layer| layer.count)
    }

    /// Without padding.
    pub fn shape(&self) -> Vec<usize> {
        let lens = self.axes.iter().map(|axis| Segment::total(axis));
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

/// The ranges that an axis is cut into, each with its rank within a stage.
fn pieces(axis: &[Segment], key: &str, parallelism: &Parallelism) -> Result<Vec<(Range<usize>, usize)>> {
    let (mut pieces, mut start) = (Vec::new(), 0);
    for segment in axis {
        for (range, rank) in parallelism.cut(segment, key)? {
            pieces.push((start + range.start..start + range.end, rank));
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
        for rule in &self.rules {
            let layer =
                rule.layer.map(|layer| if layer.stacked { Layer { index: 0, ..layer } } else { layer });
            for slot in &rule.sharded[0].slots {
                let axes = slot.axes[usize::from(slot.is_indexed())..].to_vec();
                let stored = Stored { role: rule.role, section: rule.section, layer, axes };
                slot.names().for_each(|key| by_key.entry(key).or_default().push(stored.clone()));
            }
        }
        let mut all = BTreeMap::new();
        for (key, mut layers) in by_key {
            if layers.len() != layers[0].layers() || layers.iter().any(|layer| *layer != layers[0]) {
                bail!(
                    "{key} is not alike in every layer, so the layers cannot be stacked";
                    "this model needs per-layer keys"
                );
            }
            all.insert(key, layers.swap_remove(0));
        }
        for alias in self.aliases_on(Side::Sharded) {
            all.extend(all.get(&alias.of).map(|stored| (alias.name.clone(), stored.clone())));
        }
        Ok(all)
    }

    /// The keys of the `_extra_state` objects that Transformer Engine's modules ask for.
    pub fn extra_states(&self) -> BTreeSet<String> {
        let mut keys = BTreeSet::new();
        // Megatron names an object by its place in the grid of stacked layers and experts, and that grid.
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
