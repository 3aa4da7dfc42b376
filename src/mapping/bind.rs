//! Finds each rule's tensors on one side, and accounts for every tensor that is there.

use std::collections::BTreeSet;

use super::layout::{Form, Layout, Rule, Slot};
use super::terms::{Mark, Section, Segment, Side};
use crate::checkpoint::Tensors;
use crate::error::{Error, Result, ensure, some_of};
use crate::option::MAPPING_FILE;
use crate::tensor::{DType, Region, Tensor};

/// A rule's elements, in one of its forms.
pub struct Bound<'a> {
    pub form: &'a Form,
    /// One for each slot, with an axis in the name made its first.
    pub tensors: Vec<Tensor>,
}

/// Tensors of one float type that holds all their values.
pub fn widened(tensors: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let wider = |a: DType, b| match (a.holds(b), b.holds(a)) {
        (true, _) => a,
        (_, true) => b,
        _ => DType::F32,
    };
    let Some(dtype) = tensors.iter().map(Tensor::dtype).reduce(wider) else { return Ok(tensors) };
    tensors.iter().map(|tensor| tensor.cast(dtype)).collect()
}

/// How far some tensors are from being a form.
#[derive(Default)]
struct Survey {
    present: usize,
    missing: Vec<String>,
    /// The first that has another shape.
    misshapen: Option<Error>,
}

impl Rule {
    fn survey(&self, side: Side, form: &Form, tensors: &Tensors) -> Survey {
        let mut survey = Survey::default();
        let layers = self.stack(side).map(|layer| layer.count);
        for slot in &form.slots {
            let wanted: Vec<usize> = layers.into_iter().chain(slot.shape()).collect();
            // Megatron pads a vocabulary, so that axis may be longer.
            let is_padded = |axis: &Vec<Segment>| {
                side == Side::Sharded && axis.iter().all(|segment| segment.mark == Some(Mark::Vocab))
            };
            let own_axes = slot.axes[usize::from(slot.is_indexed())..].iter().map(is_padded);
            let padded: Vec<bool> = layers.map(|_| false).into_iter().chain(own_axes).collect();
            for name in slot.names() {
                let Some(shape) = tensors.get(&name).map(Tensor::shape) else {
                    survey.missing.push(name);
                    continue;
                };
                survey.present += 1;
                let fits = |axis| shape[axis] == wanted[axis] || (padded[axis] && shape[axis] > wanted[axis]);
                if survey.misshapen.is_none() && !(shape.len() == wanted.len() && (0..shape.len()).all(fits))
                {
                    let cause =
                        format!("{name} has the shape {shape:?}, but config.json calls for {wanted:?}");
                    survey.misshapen =
                        Some(Error::damaged(cause).hint("check that the config is this model's"));
                }
            }
        }
        survey
    }

    /// The form that these tensors are in; none if the rule has no tensor among them. If they fit no
    /// form, the error is about the one of which most are there.
    pub fn form_in(&self, side: Side, tensors: &Tensors) -> Result<Option<&Form>> {
        let mut nearest = Survey::default();
        for form in self.forms(side) {
            let survey = self.survey(side, form, tensors);
            if survey.missing.is_empty() && survey.misshapen.is_none() {
                return Ok(Some(form));
            }
            if survey.present > nearest.present {
                nearest = survey;
            }
        }
        if nearest.present == 0 {
            return Ok(None);
        }
        Err(nearest.misshapen.unwrap_or_else(|| lacking(&nearest.missing)))
    }

    pub(super) fn bind(&self, side: Side, tensors: &Tensors) -> Result<Option<Bound<'_>>> {
        let Some(form) = self.form_in(side, tensors)? else { return Ok(None) };
        let bound = form.slots.iter().map(|slot| {
            let mut each = Vec::with_capacity(slot.count());
            let wanted = Region::whole(&slot.shape());
            for name in slot.names() {
                let mut tensor = tensors[&name].clone();
                if let Some(layer) = self.stack(side) {
                    tensor = tensor.select(0, layer.index)?;
                }
                each.push(tensor.crop(&wanted)?);
            }
            if slot.is_indexed() { Tensor::stack(widened(each)?) } else { Ok(each.remove(0)) }
        });
        Ok(Some(Bound { form, tensors: bound.collect::<Result<_>>()? }))
    }
}

fn lacking(names: &[String]) -> Error {
    let count =
        if names.len() == 1 { "a tensor is".to_owned() } else { format!("{} tensors are", names.len()) };
    Error::damaged(format!("{count} missing: {}", some_of(names)))
}

impl Layout {
    /// The tensors, with an original put back where only its copy was stored.
    pub fn with_originals(&self, side: Side, tensors: &Tensors) -> Tensors {
        let mut all = tensors.clone();
        for alias in self.aliases_on(side).filter(|alias| alias.section == Section::Language) {
            if let Some(copy) = tensors.get(&alias.name).filter(|_| !all.contains_key(&alias.of)) {
                all.insert(alias.of.clone(), copy.clone());
            }
        }
        all
    }

    /// Checks that the tensors are exactly the model: none missing, misshapen or unknown, though a
    /// section may be absent as a whole. Lists those that the mapping leaves out.
    pub fn check(&self, side: Side, tensors: &Tensors) -> Result<Vec<String>> {
        let left_out = self.check_but_own_head(side, tensors)?;
        ensure!(
            !self.own_head.iter().any(|name| tensors.contains_key(name)),
            "the model has a head of its own, and zoo knows only one linear layer: no rule of the mapping knows {}",
            some_of(&self.own_head);
            "{MAPPING_FILE} can map or `ignore` those tensors"
        );
        Ok(left_out)
    }

    /// As [`Layout::check`], but passes over [`Layout::own_head`], which is no damage.
    pub fn check_but_own_head(&self, side: Side, tensors: &Tensors) -> Result<Vec<String>> {
        let tensors = &self.with_originals(side, tensors);
        let sections = self.sections_in(side, tensors);
        let mut unclaimed: BTreeSet<&str> = tensors.keys().map(String::as_str).collect();
        let mut missing = BTreeSet::new();
        for rule in &self.rules {
            match rule.form_in(side, tensors)? {
                Some(form) => {
                    form.slots.iter().flat_map(Slot::names).for_each(|name| _ = unclaimed.remove(&*name))
                }
                None if rule.section == Section::Language || sections.contains(&rule.section) => {
                    missing.extend(rule.forms(side)[0].slots.iter().flat_map(Slot::names));
                }
                None => {}
            }
        }
        for alias in self.aliases_on(side) {
            unclaimed.remove(&*alias.name);
        }
        for initial in &self.initials {
            if initial.rule.form_in(side, tensors)?.is_some() {
                unclaimed.remove(&*initial.key());
            }
        }
        unclaimed.retain(|name| !self.own_head.contains(*name));
        let (ignored, unknown): (Vec<&str>, Vec<&str>) =
            unclaimed.into_iter().partition(|name| side == Side::Hf && self.ignores(name).is_some());
        let mut faults = Vec::new();
        if !missing.is_empty() {
            faults.push(lacking(&Vec::from_iter(missing)).to_string());
        }
        if !unknown.is_empty() {
            faults.push(format!("no rule of the mapping knows {}", some_of(unknown)));
        }
        if faults.is_empty() {
            return Ok(ignored.into_iter().map(str::to_owned).collect());
        }
        let way_out = format!(
            "check that config.json is this model's; {MAPPING_FILE} can map or `ignore` other tensors"
        );
        Err(Error::damaged(faults.join("; and ")).hint(way_out))
    }
}
