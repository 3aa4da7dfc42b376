//! A family's rules for one config and setting, with real names and sizes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::algebra::Piece;
use super::memory::Memory;
use super::syntax::Spare;
use super::terms::{Framework, Head, Layer, LayerKeys, Role, Section, Segment, Side};
use crate::checkpoint::Tensors;
use crate::error::{Error, Result};
use crate::glob::matches;
use crate::tensor::Tensor;

/// Stands in a [`Slot`]'s name for the index along its first axis.
pub(super) const INDEX: char = '\0';

/// A tensor of a form, or several that differ by an index in their names.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub(super) pattern: String,
    /// With the axis in the name first, if there is one. Without the axis of stacked layers.
    pub axes: Vec<Vec<Segment>>,
}

impl Slot {
    /// Whether its first axis stands in the name.
    pub fn is_indexed(&self) -> bool {
        self.pattern.contains(INDEX)
    }

    /// How many tensors it is.
    pub fn count(&self) -> usize {
        if self.is_indexed() { self.whole_shape()[0] } else { 1 }
    }

    pub fn name(&self, index: usize) -> String {
        // Unlike `replace`, this allocates no more than the name needs.
        Vec::from_iter(self.pattern.split(INDEX)).join(&index.to_string())
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        (0..self.count()).map(|index| self.name(index))
    }

    /// The shape of each tensor.
    pub fn shape(&self) -> Vec<usize> {
        self.whole_shape().split_off(usize::from(self.is_indexed()))
    }

    /// With the axis in the name.
    pub fn whole_shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| Segment::total(axis)).collect()
    }
}

/// One way to store a rule's elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Form {
    pub slots: Vec<Slot>,
    pub(super) pieces: Vec<Piece>,
}

/// Some elements of the model, and the forms that they take on each side. The first form of a
/// side is the one written where nothing says otherwise.
#[derive(Clone, Debug)]
pub struct Rule {
    pub role: Role,
    pub section: Section,
    pub layer: Option<Layer>,
    pub hf: Vec<Form>,
    pub sharded: Vec<Form>,
    /// The sharded side holds each value minus 1.
    pub minus_one: bool,
    /// The parts that a Hugging Face form may lack.
    pub(super) spares: Vec<Spare>,
    /// Under `unchanged`: no Transformer Engine module holds it.
    pub(super) unchanged: bool,
}

impl Rule {
    pub fn forms(&self, side: Side) -> &[Form] {
        if side == Side::Hf { &self.hf } else { &self.sharded }
    }

    /// Whether any of its forms has a tensor among these.
    pub(super) fn is_in(&self, side: Side, tensors: &Tensors) -> bool {
        self.forms(side).iter().flat_map(|form| &form.slots).any(|slot| tensors.contains_key(&slot.name(0)))
    }

    /// The stack that this rule's tensors are a layer of, on that side.
    pub fn stack(&self, side: Side) -> Option<Layer> {
        self.layer.and_then(Layer::in_stack).filter(|_| side == Side::Sharded)
    }
}

/// A tensor that repeats another.
#[derive(Clone, Debug)]
pub struct Alias {
    pub side: Side,
    pub name: String,
    pub of: String,
    pub section: Section,
    pub(super) layer: Option<Layer>,
    /// Written only where the origin has it.
    pub optional: bool,
}

/// A tensor that only the sharded side has.
#[derive(Clone, Debug)]
pub(super) struct Initial {
    /// Has one tensor, and no Hugging Face form.
    pub rule: Rule,
    pub value: f32,
}

/// A module that has an `_extra_state`.
#[derive(Clone, Debug)]
pub(super) struct ExtraState {
    pub module: String,
    pub section: Section,
    pub layer: Option<Layer>,
    /// How many experts it holds, each with a state of its own.
    pub experts: Option<usize>,
}

/// Hugging Face tensors that have no place on the sharded side.
#[derive(Clone, Debug)]
pub(super) struct Ignored {
    pub pattern: String,
    pub section: Section,
    /// A language model's head, or a copy of it, in a model that has another.
    pub is_leftover: bool,
}

/// What a Hugging Face tensor is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub role: Role,
    pub section: Section,
    /// Its place in [`Layout::rules`]. That of its original, if it is a copy.
    pub rule: usize,
    pub is_copy: bool,
}

/// Whether a tensor is a router's selection bias. One that no rule knows goes by its usual name.
pub fn is_router_bias(name: &str, kind: Option<&Kind>) -> bool {
    kind.map_or_else(|| name.ends_with("e_score_correction_bias"), |kind| kind.role == Role::RouterBias)
}

#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub framework: Framework,
    pub head: Head,
    /// The checkpoint's tensors of a head that no rule knows, such as a reward model's two layers.
    pub own_head: BTreeSet<String>,
    pub rules: Vec<Rule>,
    pub aliases: Vec<Alias>,
    /// What the mapping wants a user of the sharded side to know.
    pub notes: Vec<String>,
    pub(super) initials: Vec<Initial>,
    pub(super) ignored: Vec<Ignored>,
    /// The modules that have an `_extra_state` and no weight.
    pub(super) states: Vec<ExtraState>,
    /// The message of the first `require` that failed in each section.
    pub(super) refusals: Vec<(Section, Error)>,
    pub(super) memory: Arc<Memory>,
    /// The parameters that have the parts `query` and `key`, for which no line is needed.
    pub(super) with_query_and_key: BTreeSet<String>,
}

impl Layout {
    /// Fails if a `require` did: the sharded side cannot hold this model at this parallelism.
    pub fn admissible(&self) -> Result<()> {
        self.refusals.first().map_or(Ok(()), |(_, refusal)| Err(refusal.clone()))
    }

    /// The layout without the sections that `is_left_out` picks. The language model always stays.
    pub fn without(mut self, is_left_out: impl Fn(Section) -> bool) -> Self {
        let stays = |section| section == Section::Language || !is_left_out(section);
        self.rules.retain(|rule| stays(rule.section));
        self.aliases.retain(|alias| stays(alias.section));
        self.ignored.retain(|ignored| stays(ignored.section));
        self.initials.retain(|initial| stays(initial.rule.section));
        self.states.retain(|state| stays(state.section));
        self.refusals.retain(|(section, _)| stays(*section));
        self
    }

    /// The sections that a checkpoint may lack: all that are mapped or ignored, but the language model.
    pub fn optional_sections(&self) -> BTreeSet<Section> {
        let ignored = self.ignored.iter().map(|ignored| ignored.section);
        let all = self.rules.iter().map(|rule| rule.section).chain(ignored);
        all.filter(|section| *section != Section::Language).collect()
    }

    pub fn has_named_section(&self) -> bool {
        self.rules.iter().any(|rule| rule.section.is_named())
    }

    /// A layer that pipeline stages share out, if there are any.
    pub(super) fn pipelined_layer(&self) -> Option<Layer> {
        self.rules.iter().filter_map(|rule| rule.layer).find(|layer| layer.pipelined)
    }

    pub fn layer_keys(&self) -> LayerKeys {
        let stacked = self.pipelined_layer().is_some_and(|layer| layer.stacked);
        if stacked { LayerKeys::Stacked } else { LayerKeys::PerLayer }
    }

    /// How many layers the pipeline stages share out.
    pub fn pipeline_layers(&self) -> usize {
        self.pipelined_layer().map_or(1, |layer| layer.count)
    }

    pub fn aliases_on(&self, side: Side) -> impl Iterator<Item = &Alias> {
        self.aliases.iter().filter(move |alias| alias.side == side)
    }

    /// Every Hugging Face name, in any of its forms.
    pub fn kinds(&self) -> HashMap<String, Kind> {
        let mut kinds = HashMap::new();
        self.each_kind(|name, kind| _ = kinds.insert(name, kind));
        kinds
    }

    /// The same for the names among these tensors, in a third of the memory.
    pub fn kinds_in<'a>(&self, tensors: &'a Tensors) -> HashMap<&'a str, Kind> {
        let mut kinds = HashMap::with_capacity(tensors.len());
        self.each_kind(|name, kind| {
            kinds.extend(tensors.get_key_value(&name).map(|(name, _)| (name.as_str(), kind)));
        });
        kinds
    }

    fn each_kind(&self, mut take: impl FnMut(String, Kind)) {
        let mut originals: BTreeMap<&str, Option<Kind>> =
            self.aliases_on(Side::Hf).map(|alias| (alias.of.as_str(), None)).collect();
        for (index, rule) in self.rules.iter().enumerate() {
            let kind = Kind { role: rule.role, section: rule.section, rule: index, is_copy: false };
            for name in rule.hf.iter().flat_map(|form| &form.slots).flat_map(Slot::names) {
                if let Some(original) = originals.get_mut(name.as_str()) {
                    *original = Some(kind);
                }
                take(name, kind);
            }
        }
        for alias in self.aliases_on(Side::Hf) {
            if let Some(kind) = originals[alias.of.as_str()] {
                take(alias.name.clone(), Kind { section: alias.section, is_copy: true, ..kind });
            }
        }
    }

    /// The section of a Hugging Face tensor that the mapping leaves out.
    pub fn ignores(&self, name: &str) -> Option<Section> {
        self.ignored.iter().find(|ignored| matches(&ignored.pattern, name)).map(|ignored| ignored.section)
    }

    /// Whether a tensor is left over from the language model that a classifier was made of.
    pub fn is_leftover(&self, name: &str) -> bool {
        self.ignored.iter().any(|ignored| ignored.is_leftover && ignored.pattern == name)
    }

    /// The sections of which a rule has a tensor here.
    pub fn sections_in(&self, side: Side, tensors: &Tensors) -> BTreeSet<Section> {
        self.rules.iter().filter(|rule| rule.is_in(side, tensors)).map(|rule| rule.section).collect()
    }

    /// The Hugging Face tensors of a section, with its copies and what it leaves out.
    pub fn tensors_of<'a>(
        &self,
        section: Section,
        tensors: &'a Tensors,
    ) -> impl Iterator<Item = (&'a String, &'a Tensor)> {
        let kinds = self.kinds_in(tensors);
        let section_of =
            move |name: &str| kinds.get(name).map(|kind| kind.section).or_else(|| self.ignores(name));
        tensors.iter().filter(move |(name, _)| section_of(name) == Some(section))
    }
}
