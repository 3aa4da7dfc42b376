//! The sharded side as a trainer's modules hold it.
//!
//! A [`Parameter`] is one tensor of one layer, as it would be on a single rank. It may be stored under
//! several keys, or be one layer of a stacked key. A rank holds a [`Share`] of it, and that consists of
//! [`Piece`]s: boxes of the stored tensors. At TP 2, the second rank's share of `linear_fc1.weight`
//! with 8 gate rows and 8 up rows is two pieces, the rows 4..8 and 12..16.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::layout::{Alias, ExtraState, Layout, Rule, Slot};
use super::memory::{MemoryName, QUERY, unnumbered};
use super::parallel::{Depth, Parallelism, Position};
use super::stored::Stored;
use super::terms::{Framework, Layer, Mark, Role, Section, Segment, Side};
use crate::error::{AddContext, Result, ensure};
use crate::tensor::Region;

#[derive(Clone, Debug)]
pub struct Parameter {
    pub name: MemoryName,
    pub role: Role,
    /// How many routed experts it holds. A rank has a tensor for each of its own.
    pub experts: Option<usize>,
    /// End to end along the first axis of those tensors.
    pub parts: Vec<StoredPart>,
}

/// A stored tensor, or one layer of it.
#[derive(Clone, Debug)]
pub struct StoredPart {
    pub key: String,
    /// Its index along the first axis, if the key is a stack of layers.
    layer: Option<usize>,
    /// Without those of layers and experts.
    pub axes: Vec<Vec<Segment>>,
}

/// One tensor in a rank's memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    pub shape: Vec<usize>,
    /// Together they fill it.
    pub pieces: Vec<Piece>,
    /// Whether it is less than all of its parameter or expert.
    pub is_cut: bool,
    /// Whether it is of a vocabulary, whose pieces may reach beyond the stored rows into padding.
    pub is_padded: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub key: String,
    /// The box of the stored tensor. Its axes for the layer and the expert, if any, are 1 long.
    pub of_stored: Region,
    /// Where that lies in the share.
    pub of_share: Region,
}

impl Parameter {
    /// Paddle's modules hold each key as it is stored. It has one kind of parallelism, and pads nothing.
    fn of_paddle(key: String, stored: Stored) -> Self {
        let stack =
            stored.stack().map(|layer| vec![Segment { len: layer.count, mark: None, grouped: false }]);
        let mut axes: Vec<_> = stack.into_iter().chain(stored.axes).collect();
        for segment in axes.iter_mut().flatten() {
            segment.mark = segment.mark.filter(|mark| *mark != Mark::Ep).map(|_| Mark::Tp);
        }
        let name = MemoryName::fixed(key.clone(), Depth::First);
        Self { name, role: stored.role, experts: None, parts: vec![StoredPart { key, layer: None, axes }] }
    }

    /// The marks by which ranks share it out.
    pub fn marks(&self) -> impl Iterator<Item = Mark> {
        let segments = self.parts.iter().flat_map(|part| &part.axes).flatten();
        segments.filter_map(|segment| segment.mark).chain(self.experts.map(|_| Mark::Ep))
    }

    /// The tensor that a rank holds of it. Of experts, that is the one which the rank numbers `expert`.
    pub fn share(&self, sizes: &Parallelism, at: Position, expert: usize) -> Result<Share> {
        let expert = at.ep * sizes.experts_per_rank(self.experts)? + expert;
        let is_padded = self.marks().any(|mark| mark == Mark::Vocab);
        let mut marks =
            self.parts.iter().flat_map(|part| &part.axes).flatten().filter_map(|segment| segment.mark);
        let is_cut = marks.any(|mark| sizes.ways(mark) > 1);
        let mut share = Share { shape: Vec::new(), pieces: Vec::new(), is_cut, is_padded };
        for (index, part) in self.parts.iter().enumerate() {
            let leading = part.layer.into_iter().chain(self.experts.map(|_| expert));
            let mut boxes = vec![(Vec::from_iter(leading.map(|index| index..index + 1)), Vec::new())];
            let mut ends = Vec::new();
            for (axis, segments) in part.axes.iter().enumerate() {
                let mut end = if axis == 0 { share.shape.first().copied().unwrap_or(0) } else { 0 };
                let mut finer = Vec::new();
                for range in held_ranges(segments, sizes, at, &part.key)? {
                    for (mut of_stored, mut of_share) in boxes.iter().cloned() {
                        of_stored.push(range.clone());
                        of_share.push(end..end + range.len());
                        finer.push((of_stored, of_share));
                    }
                    end += range.len();
                }
                boxes = finer;
                ends.push(end);
            }
            let fits = index == 0 || (!ends.is_empty() && ends.get(1..) == share.shape.get(1..));
            ensure!(
                fits,
                "a rank's piece of {} does not fit below its piece of {}",
                part.key,
                self.parts[0].key
            );
            share.shape = ends;
            share.pieces.extend(boxes.into_iter().map(|(of_stored, of_share)| Piece {
                key: part.key.clone(),
                of_stored: Region::from_ranges(of_stored),
                of_share: Region::from_ranges(of_share),
            }));
        }
        Ok(share)
    }
}

impl StoredPart {
    /// The axis that tensor parallelism cuts, if any does.
    pub fn cut_axis(&self) -> Result<Option<usize>> {
        let is_cut = |segment: &Segment| segment.mark.is_some_and(|mark| mark != Mark::Ep);
        let mut axes = (0..self.axes.len()).filter(|&axis| self.axes[axis].iter().any(is_cut));
        let axis = axes.next();
        ensure!(
            axes.next().is_none(),
            "{}: the mapping cuts it along two axes, which ranks cannot hold",
            self.key
        );
        Ok(axis)
    }
}

/// What a rank holds of an axis: its range of each part, with neighbouring ranges as one.
fn held_ranges(axis: &[Segment], sizes: &Parallelism, at: Position, key: &str) -> Result<Vec<Range<usize>>> {
    // A vocabulary is padded and cut as a whole, whatever its parts are.
    let vocabulary = axis.iter().find(|segment| segment.mark == Some(Mark::Vocab));
    let vocabulary = vocabulary.map(|segment| [Segment { len: Segment::total(axis), ..*segment }]);
    let (mut ranges, mut start) = (Vec::<Range<usize>>::new(), 0);
    for segment in vocabulary.as_ref().map_or(axis, |whole| whole) {
        // A checkpoint's chunks may be uneven where they cut through groups. Tensors in memory may not.
        let held = sizes.cut(&Segment { grouped: false, ..*segment }, at.rank(segment.mark), key)?;
        match ranges.last_mut() {
            Some(last) if last.end == start + held.start => last.end += held.len(),
            _ => ranges.push(start + held.start..start + held.end),
        }
        start += segment.len;
    }
    Ok(ranges)
}

/// A key of the sharded side: a tensor of a rule, or a copy of one.
#[derive(Clone)]
struct Key<'a> {
    text: String,
    rule: &'a Rule,
    slot: &'a Slot,
    section: Section,
    layer: Option<Layer>,
}

impl Key<'_> {
    fn place_in_stack(&self) -> Option<usize> {
        self.layer.and_then(Layer::in_stack).map(|layer| layer.index)
    }

    fn experts(&self) -> Option<usize> {
        match self.slot.axes.get(usize::from(self.slot.is_indexed()))?[..] {
            [Segment { len, mark: Some(Mark::Ep), .. }] => Some(len),
            _ => None,
        }
    }

    fn stored_part(&self) -> StoredPart {
        let leading = usize::from(self.slot.is_indexed()) + usize::from(self.experts().is_some());
        let axes = self.slot.axes[leading..].into();
        StoredPart { key: self.text.clone(), layer: self.place_in_stack(), axes }
    }
}

fn keys_of<'a>(rule: &'a Rule, slot: &'a Slot) -> impl Iterator<Item = Key<'a>> {
    slot.names().map(move |text| Key { text, rule, slot, section: rule.section, layer: rule.layer })
}

impl Layout {
    /// Every parameter of the sharded side.
    pub fn parameters(&self) -> Result<Vec<Parameter>> {
        let all: Vec<Parameter> = if self.framework == Framework::Paddle {
            self.stored()?.into_iter().map(|(key, stored)| Parameter::of_paddle(key, stored)).collect()
        } else {
            let mut by_parameter = BTreeMap::<_, Vec<Key>>::new();
            for key in self.written_keys()? {
                let parameter = (self.parameter_of(&key).to_owned(), key.place_in_stack());
                by_parameter.entry(parameter).or_default().push(key);
            }
            by_parameter.iter().map(|((name, _), keys)| self.parameter(name, keys)).collect::<Result<_>>()?
        };
        all.iter().flat_map(|parameter| &parameter.parts).try_for_each(|part| part.cut_axis().map(drop))?;
        Ok(all)
    }

    /// In the order of the rules, with the copies last.
    fn written_keys(&self) -> Result<Vec<Key<'_>>> {
        let slots =
            self.sharded_rules().flat_map(|rule| rule.sharded[0].slots.iter().map(move |slot| (rule, slot)));
        let mut keys: Vec<Key> = slots.flat_map(|(rule, slot)| keys_of(rule, slot)).collect();
        let originals: BTreeMap<_, _> =
            keys.iter().map(|key| ((&key.text, key.place_in_stack()), key)).collect();
        let mut copies = Vec::new();
        for &Alias { ref name, ref of, section, layer, .. } in self.aliases_on(Side::Sharded) {
            let place = layer.and_then(Layer::in_stack).map(|layer| layer.index);
            let original = originals.get(&(of, place));
            let original = original.with_context(|| format!("{name} copies {of}, which no rank holds"))?;
            copies.push(Key { text: name.clone(), section, layer, ..**original });
        }
        keys.append(&mut copies);
        Ok(keys)
    }

    fn parameter_of<'a>(&self, key: &'a Key) -> &'a str {
        match key.text.rsplit_once('.') {
            _ if key.rule.unchanged => &key.text,
            Some((parameter, _)) if self.with_query_and_key.contains(parameter) => parameter,
            _ => self.memory.parameter_of(&key.text),
        }
    }

    pub(super) fn find_queries_and_keys(&mut self) {
        let having = |part: &str| -> BTreeSet<String> {
            let slots = self.rules.iter().flat_map(|rule| &rule.sharded).flat_map(|form| &form.slots);
            slots
                .filter_map(|slot| Some(slot.pattern.strip_suffix(part)?.strip_suffix('.')?.into()))
                .collect()
        };
        self.with_query_and_key = &having(QUERY) & &having("key");
    }

    fn memory_name(&self, key: &Key) -> MemoryName {
        let (parameter, has_experts) = (self.parameter_of(key), key.experts().is_some());
        let depth = self.memory.depth(parameter, Some(key.rule.role), key.section, key.layer);
        let mut name = self.memory.name(parameter, key.layer, depth, has_experts);
        if has_experts {
            name.number_experts();
        }
        name
    }

    fn parameter(&self, name: &str, keys: &[Key]) -> Result<Parameter> {
        let first = &keys[0];
        let order = match keys {
            [whole] if whole.text == name => vec![0],
            _ => self.memory.in_order(name, &Vec::from_iter(keys.iter().map(|key| &*key.text)))?,
        };
        ensure!(
            keys.iter().all(|key| (key.layer, key.experts()) == (first.layer, first.experts())),
            "the parts of {name} are not of the same layer and experts"
        );
        let parts = order.into_iter().map(|index| keys[index].stored_part()).collect();
        let name = self.memory_name(first);
        Ok(Parameter { name, role: first.rule.role, experts: first.experts(), parts })
    }

    /// Puts the slots that hold the parts of one parameter in the order of memory, if the mapping gives it.
    pub fn sort_parts(&self, slots: &mut Vec<&Slot>) {
        let keys: Vec<&str> = slots.iter().map(|slot| &*slot.pattern).collect();
        if let Ok(order) = self.memory.in_order(self.memory.parameter_of(keys[0]), &keys) {
            *slots = order.into_iter().map(|index| slots[index]).collect();
        }
    }

    /// Fails if ranks would have to share out tensors that differ by a number in their keys.
    pub fn check_indexed_keys(&self, sizes: &Parallelism) -> Result<()> {
        for slot in self.rules.iter().flat_map(|rule| &rule.sharded[0].slots).filter(|slot| slot.is_indexed())
        {
            ensure!(
                slot.axes[0].iter().filter_map(|segment| segment.mark).all(|mark| sizes.ways(mark) == 1),
                "{}: ranks cannot share out an axis that stands in a key", slot.name(0);
                "make it the tensor's first axis, and name the experts with a `memory` line"
            );
        }
        Ok(())
    }

    /// The `_extra_state` of each module that has one, and how many experts that module holds.
    pub fn states_in_memory(&self) -> Vec<(MemoryName, Option<usize>)> {
        let state = |ExtraState { module, section, layer, experts }| {
            let depth = self.memory.depth(&module, None, section, layer);
            (self.memory.name(&format!("{module}._extra_state"), layer, depth, experts.is_some()), experts)
        };
        self.stateful_modules().into_iter().map(state).collect()
    }

    /// What ranks may call a rule's tensors, in any of its forms, with the layer's number in the whole model.
    fn names_in_memory(&self, rule: &Rule) -> Vec<String> {
        let slots = rule.sharded.iter().flat_map(|form| &form.slots);
        let names = slots.flat_map(|slot| keys_of(rule, slot).next()).map(|key| self.memory_name(&key));
        names.flat_map(|name| name.spellings(None, 0).collect::<Vec<_>>()).collect()
    }

    /// The keys of some sections and their names in memory, all [`unnumbered`].
    pub fn outlines(&self, is_wanted: impl Fn(Section) -> bool) -> BTreeSet<String> {
        let copies = self.aliases_on(Side::Sharded).filter(|alias| is_wanted(alias.section));
        let mut names: Vec<String> = copies.map(|alias| alias.name.clone()).collect();
        for rule in self.sharded_rules().filter(|rule| is_wanted(rule.section)) {
            names.extend(rule.sharded.iter().flat_map(|form| &form.slots).map(|slot| slot.name(0)));
            names.extend(self.names_in_memory(rule));
        }
        names.iter().map(|name| unnumbered(name)).collect()
    }

    /// Whether ranks with these names hold any of a rule's tensors.
    pub(super) fn is_in_memory(&self, rule: &Rule, names: &BTreeSet<String>) -> bool {
        // Each stage counts its layers from 0. MTP layers are counted by their numbers.
        let is_renumbered = rule.layer.is_some_and(|layer| layer.pipelined) && rule.section != Section::Mtp;
        let is_there = |name: String| names.contains(&if is_renumbered { unnumbered(&name) } else { name });
        self.names_in_memory(rule).into_iter().any(is_there)
    }
}
