//! Rearranges tensors from one form to another, lazily.

use std::collections::BTreeMap;

use super::bind::{Bound, widened};
use super::layout::{Alias, Form, Layout, Rule, Slot};
use super::syntax::Spare;
use super::terms::Side;
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Error, Result, ensure};
use crate::tensor::{DType, Lattice, Tensor};

/// Which Hugging Face form to give a rule that has several.
#[derive(Clone, Copy)]
pub enum FormChoice<'a> {
    /// Experts one by one.
    Split,
    /// The form that these tensors have, by their names and shapes; else the mapping's first.
    Like(&'a Tensors),
    /// The form that these tensors have, unless it has experts one by one; else the mapping's first.
    Unsplit(&'a Tensors),
}

impl Form {
    /// How each piece moves to another form of the same rule: the slot here, the slot there, and
    /// the lattice between their [`Slot::whole_shape`]s. A spare part that either lacks does not move.
    /// Of a piece with copies, the first moves.
    pub fn lattices<'a>(&'a self, to: &'a Self) -> impl Iterator<Item = (usize, usize, Lattice)> {
        self.pieces.iter().filter_map(|from| {
            let to = to.pieces.iter().find(|piece| piece.label == from.label)?;
            Some((from.slot, to.slot, from.lattice(to)))
        })
    }

    /// Whether it holds some elements several times, as `~D` says.
    pub fn has_copies(&self) -> bool {
        self.pieces.iter().any(|piece| piece.copies.is_some())
    }
}

impl Bound<'_> {
    /// One slot of another form, made from one copy of each piece that has several here.
    fn gathered(&self, form: &Form, index: usize, copy: usize, spares: &[Spare]) -> Result<Tensor> {
        let (mut sources, mut lattices) = (Vec::new(), Vec::new());
        for to in form.pieces.iter().filter(|piece| piece.slot == index) {
            let (source, mut lattice) = self.source(&to.label, to, spares)?;
            if let Some(from) = self.form.pieces.iter().find(|piece| piece.label == to.label) {
                lattice.from = from.start_of(copy);
            }
            for place in 0..to.count() {
                sources.push(source.clone());
                lattices.push(Lattice { to: to.start_of(place), ..lattice.clone() });
            }
        }
        let slot = &form.slots[index];
        let sources = widened(sources).with_context(|| slot.name(0))?;
        Tensor::gather(slot.whole_shape(), sources.into_iter().zip(lattices).collect())
    }

    /// The same from all copies. Reading it fails where they differ.
    fn agreed(&self, form: &Form, index: usize, spares: &[Spare]) -> Result<Tensor> {
        let is_wanted = |label: &str| form.pieces.iter().any(|to| to.slot == index && to.label == label);
        let copied = self.form.pieces.iter().filter(|from| from.count() > 1 && is_wanted(&from.label));
        let Some(piece) = copied.max_by_key(|from| from.count()) else {
            return self.gathered(form, index, 0, spares);
        };
        let (count, ours, theirs) =
            (piece.count(), self.form.slots[piece.slot].name(0), form.slots[index].name(0));
        let copies =
            (0..count).map(|copy| self.gathered(form, index, copy, spares)).collect::<Result<_>>()?;
        let differs = Error::new(format!("{ours} holds {count} copies of {theirs}, and they differ"))
            .hint("training has moved them apart, and Hugging Face's model has room for only one");
        Ok(Tensor::first_of_equal(copies, move |_| differs.clone()))
    }

    /// The tensors of another form of the same rule, by name.
    fn restated(&self, form: &Form, spares: &[Spare]) -> Result<Vec<(String, Tensor)>> {
        let mut named = Vec::new();
        for (index, slot) in form.slots.iter().enumerate() {
            let whole = self.agreed(form, index, spares)?;
            for (index, name) in slot.names().enumerate() {
                named.push((name, if slot.is_indexed() { whole.select(0, index)? } else { whole.clone() }));
            }
        }
        Ok(named)
    }

    /// In f32, where a narrower type would round.
    fn plus(mut self, amount: f32) -> Result<Self> {
        for tensor in &mut self.tensors {
            *tensor =
                tensor.map(DType::F32, move |values| values.iter_mut().for_each(|value| *value += amount))?;
        }
        Ok(self)
    }
}

impl Rule {
    pub fn hf_form(&self, storage: FormChoice) -> &Form {
        let is_split = |form: &&Form| form.slots.iter().any(Slot::is_indexed);
        let chosen = match storage {
            FormChoice::Split => self.hf.iter().find(is_split),
            FormChoice::Unsplit(tensors) => {
                self.form_in(Side::Hf, tensors).ok().flatten().filter(|form| !is_split(form))
            }
            FormChoice::Like(tensors) => self.form_in(Side::Hf, tensors).ok().flatten().or_else(|| {
                self.hf.iter().find(|form| form.slots.iter().all(|slot| tensors.contains_key(&slot.name(0))))
            }),
        };
        chosen.unwrap_or(&self.hf[0])
    }
}

impl Layout {
    /// The sharded side of tensors that have passed [`Layout::check`]. That its layers can be stacked
    /// is for [`Layout::stored`] to say.
    pub fn to_sharded(&self, hf: &Tensors) -> Result<Tensors> {
        let hf = self.with_originals(Side::Hf, hf);
        let (mut sharded, mut stacks) = (Tensors::new(), BTreeMap::<String, BTreeMap<usize, Tensor>>::new());
        for rule in &self.rules {
            let Some(bound) = rule.bind(Side::Hf, &hf)? else { continue };
            let bound = if rule.minus_one { bound.plus(-1.0)? } else { bound };
            for (key, tensor) in bound.restated(&rule.sharded[0], &rule.spares)? {
                match rule.stack(Side::Sharded) {
                    Some(layer) => stacks.entry(key).or_default().insert(layer.index, tensor),
                    None => sharded.insert(key, tensor),
                };
            }
        }
        for (key, layers) in stacks {
            let stack = widened(layers.into_values().collect()).and_then(Tensor::stack).context(&key)?;
            sharded.insert(key, stack);
        }
        for alias in self.aliases_on(Side::Sharded) {
            let copy = sharded.get(&alias.of).map(|tensor| (alias.name.clone(), tensor.clone()));
            sharded.extend(copy);
        }
        self.add_initials(&mut sharded)?;
        Ok(sharded)
    }

    /// The Hugging Face side of tensors that have passed [`Layout::check`], in their own dtypes and
    /// with the forms and copies that `origin` has.
    pub fn to_hf(&self, sharded: &Tensors, origin: &Tensors) -> Result<Tensors> {
        let sharded = self.with_originals(Side::Sharded, sharded);
        let mut hf = Tensors::new();
        for rule in &self.rules {
            let Some(bound) = rule.bind(Side::Sharded, &sharded)? else { continue };
            let bound = if rule.minus_one { bound.plus(1.0)? } else { bound };
            hf.extend(bound.restated(rule.hf_form(FormChoice::Like(origin)), &[])?);
        }
        self.restore_copies(&mut hf, origin);
        Ok(hf)
    }

    /// Writes the copies that `origin` has, such as a tied `lm_head.weight`, from their originals. For a
    /// section that `origin` lacks altogether, it writes those that are not optional.
    pub fn restore_copies(&self, hf: &mut Tensors, origin: &Tensors) {
        let (ours, theirs) = (self.sections_in(Side::Hf, hf), self.sections_in(Side::Hf, origin));
        for alias in self.aliases_on(Side::Hf).filter(|alias| ours.contains(&alias.section)) {
            let by_default = !alias.optional && !theirs.contains(&alias.section);
            if (origin.contains_key(&alias.name) || by_default)
                && let Some(original) = hf.get(&alias.of).cloned()
            {
                hf.insert(alias.name.clone(), original);
            }
        }
    }

    /// Hugging Face tensors with their experts stored in another way, and under the names of
    /// `layout`: this one, or another variant of it. Tensors that no rule knows stay as they are.
    pub fn restate(&self, hf: &Tensors, layout: &Self, storage: FormChoice) -> Result<Tensors> {
        let alike = |(a, b): (&Rule, &Rule)| a.hf[0].pieces.len() == b.hf[0].pieces.len() && a.role == b.role;
        ensure!(
            self.rules.len() == layout.rules.len() && self.rules.iter().zip(&layout.rules).all(alike),
            "the variants of the mapping do not have the same rules"
        );
        let (mut rest, mut restated) = (self.with_originals(Side::Hf, hf), Tensors::new());
        for (ours, theirs) in self.rules.iter().zip(&layout.rules) {
            let Some(form) = ours.form_in(Side::Hf, &rest)? else { continue };
            // Another form would gain or lose a spare part.
            let same = ours.hf.iter().zip(&theirs.hf).find(|(own, _)| std::ptr::eq(*own, form));
            let same = same.filter(|_| !ours.spares.is_empty());
            let wanted = same.map_or_else(|| theirs.hf_form(storage), |(_, same)| same);
            if form.slots == wanted.slots {
                continue;
            }
            if let Some(bound) = ours.bind(Side::Hf, &rest)? {
                restated.extend(bound.restated(wanted, &ours.spares)?);
            }
            form.slots.iter().flat_map(Slot::names).for_each(|name| drop(rest.remove(&name)));
        }
        let aliases = self.aliases_on(Side::Hf).zip(layout.aliases_on(Side::Hf));
        for (ours, theirs) in aliases.filter(|(ours, theirs)| ours.name != theirs.name) {
            restated.extend(rest.remove(&ours.name).map(|tensor| (theirs.name.clone(), tensor)));
        }
        if !restated.is_empty() {
            rest.append(&mut restated);
        }
        Ok(rest)
    }

    /// Each stored copy with its original, where they are not known to be one tensor.
    pub fn copies_in<'a>(
        &'a self,
        side: Side,
        tensors: &'a Tensors,
    ) -> impl Iterator<Item = (&'a Alias, &'a Tensor, &'a Tensor)> {
        let aliases = self.aliases_on(side);
        let pairs =
            aliases.filter_map(|alias| Some((alias, tensors.get(&alias.name)?, tensors.get(&alias.of)?)));
        pairs.filter(|(_, copy, original)| !copy.is(original))
    }
}
