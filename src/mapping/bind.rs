//! Finds each rule's tensors on one side, and accounts for every tensor that is there.

use std::collections::BTreeSet;

use super::layout::{Form, Layout, Mark, Rule, Section, Side, Slot};
use crate::checkpoint::Tensors;
use crate::error::{Error, Result, some_of};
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

impl Rule {
    /// The shape in which a slot's tensors are stored.
    fn stored_shape(&self, side: Side, slot: &Slot) -> Vec<usize> {
        self.stack(side).map(|layer| layer.count).into_iter().chain(slot.shape()).collect()
    }

    /// What is wrong with the tensors of a form, and how many of them are there.
    fn survey(&self, side: Side, form: &Form, tensors: &Tensors) -> (usize, Vec<String>, Option<Error>) {
        let (mut present, mut missing, mut misshapen) = (0, Vec::new(), None);
        for slot in &form.slots {
            let wanted = self.stored_shape(side, slot);
            let padded = |axis: usize| {
                let segments = &slot.axes[slot.axes.len() + axis - wanted.len()..];
                side == Side::Sharded && segments[0].iter().all(|segment| segment.mark == Some(Mark::Vocab))
            };
            for name in slot.names() {
                let Some(tensor) = tensors.get(&name) else {
                    missing.push(name);
                    continue;
                };
                present += 1;
                let shape = tensor.shape();
                let in_stack = usize::from(self.stack(side).is_some());
                let fits = |axis| {
                    shape[axis] == wanted[axis]
                        || (shape[axis] > wanted[axis] && axis >= in_stack && padded(axis))
                };
                if misshapen.is_none() && !(shape.len() == wanted.len() && (0..shape.len()).all(fits)) {
                    let message =
                        format!("{name} has the shape {shape:?}, but config.json calls for {wanted:?}");
                    misshapen = Some(Error::damaged(message).hint("check that the config is this model's"));
                }
            }
        }
        (present, missing, misshapen)
    }

    /// The form that these tensors are in; none if the rule has no tensor among them.
    pub fn form_in(&self, side: Side, tensors: &Tensors) -> Result<Option<&Form>> {
        let mut nearest = (0, None);
        for form in self.forms(side) {
            match self.survey(side, form, tensors) {
                (_, missing, None) if missing.is_empty() => return Ok(Some(form)),
                (present, missing, misshapen) if present > nearest.0 => {
                    nearest = (present, Some(misshapen.unwrap_or_else(|| lacking(&missing))));
                }
                _ => {}
            }
        }
        nearest.1.map_or(Ok(None), Err)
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
        for alias in
            self.aliases.iter().filter(|alias| alias.side == side && alias.section == Section::Language)
        {
            if let Some(copy) = tensors.get(&alias.name) {
                all.entry(alias.of.clone()).or_insert_with(|| copy.clone());
            }
        }
        all
    }

    /// Checks that the tensors are exactly the model: none missing, misshapen or unknown, though MTP
    /// and the vision tower may be absent as a whole. Lists those that the mapping leaves out.
    pub fn check(&self, side: Side, tensors: &Tensors) -> Result<Vec<String>> {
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
        for alias in self.aliases.iter().filter(|alias| alias.side == side) {
            unclaimed.remove(&*alias.name);
        }
        let (ignored, unknown): (Vec<&str>, Vec<&str>) =
            unclaimed.into_iter().partition(|name| side == Side::Hf && self.ignores(name).is_some());
        let unknown =
            (!unknown.is_empty()).then(|| format!("no rule of the mapping knows {}", some_of(unknown)));
        let error = match (missing.is_empty(), unknown) {
            (true, None) => return Ok(ignored.into_iter().map(str::to_owned).collect()),
            (true, Some(unknown)) => Error::damaged(unknown),
            (false, None) => lacking(&Vec::from_iter(missing)),
            (false, Some(unknown)) => {
                Error::damaged(format!("{}; and {unknown}", lacking(&Vec::from_iter(missing))))
            }
        };
        Err(error
            .hint("check that config.json is this model's; --mapping FILE can map or `ignore` other tensors"))
    }
}
