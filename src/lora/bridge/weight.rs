//! A Megatron module's weight, and the Hugging Face weights that its adapters become.

use std::collections::BTreeMap;

use super::MARK;
use super::factors::{
    Factors, Move, Named, block_diagonal, by_name, carry, parts_by_rank, without_swiglu_order,
};
use super::reader::{Expected, Reader};
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Result, ensure};
use crate::mapping::{Form, FormChoice, Layout, Role, Rule, Slot};
use crate::tensor::Tensor;

/// `CanonicalLoRA`'s separate adapters, in the order of the projections.
const QKV: [&str; 3] = ["adapter_q.", "adapter_k.", "adapter_v."];
const GATE_UP: [&str; 2] = ["adapter_gate.", "adapter_up."];

/// What one form of one rule holds of a module's weight.
pub struct FusedWeight<'a> {
    pub rule: &'a Rule,
    form: &'a Form,
    pub module: String,
    /// All of the module's parts, in the order that they have in memory. Most modules have one; some
    /// store `in_proj.weight.query` and so on, which may lie in several rules.
    parts: Vec<&'a Slot>,
}

/// A Hugging Face tensor that the weight goes to, and how.
struct Destination<'a> {
    slot: &'a Slot,
    moves: Vec<Move>,
}

/// The module, if a slot is its weight or a part of that.
fn module_of(slot: &Slot) -> Option<String> {
    let name = slot.name(0);
    let module = name.strip_suffix(".weight").or_else(|| Some(name.split_once(".weight.")?.0))?;
    (!slot.is_indexed() && slot.axes.len() >= 2).then(|| module.into())
}

impl<'a> FusedWeight<'a> {
    pub fn all(layout: &'a Layout) -> Vec<Self> {
        let (mut weights, mut parts) = (Vec::new(), BTreeMap::<String, Vec<&Slot>>::new());
        let forms = layout.rules.iter().flat_map(|rule| rule.sharded.iter().map(move |form| (rule, form)));
        for (rule, form) in forms {
            let mut modules = BTreeMap::new();
            for slot in &form.slots {
                let Some(module) = module_of(slot) else { continue };
                let known = parts.entry(module.clone()).or_default();
                if known.iter().all(|other| other.name(0) != slot.name(0)) {
                    known.push(slot);
                }
                modules.insert(module.clone(), Self { rule, form, module, parts: Vec::new() });
            }
            weights.extend(modules.into_values());
        }
        parts.values_mut().for_each(|parts| layout.sort_parts(parts));
        for weight in &mut weights {
            weight.parts = parts[&weight.module].clone();
        }
        weights
    }

    /// The module's adapters, by the name of the Hugging Face weight.
    pub fn restate(&self, reader: &mut Reader, base: &Tensors) -> Result<Named> {
        let (shape, axis) = (self.parts[0].shape(), self.row_axis());
        let expected = Expected { rule: self.rule, experts: shape[..axis].into(), inputs: shape[axis + 1] };
        let tp = if self.rule.role == Role::Expert { reader.run.expert_tp } else { reader.run.tp };
        let mut read = |adapter: &str| reader.factors(&format!("{}{MARK}{adapter}", self.module), &expected);

        let mut named = match read("")? {
            Some(whole) => self.split_whole(&whole, tp, base)?,
            None => Named::new(),
        };
        let qkv: Vec<_> = QKV.into_iter().map(&mut read).collect::<Result<_>>()?;
        ensure!(
            !self.form.has_copies() || (named.is_empty() && qkv.iter().all(Option::is_none)),
            "{} holds some rows several times, and an adapter changes each copy in its own way", self.module;
            "Hugging Face's model has room for only one: leave that module out of the adapter's targets"
        );
        let mut gate_up: Vec<_> = GATE_UP.into_iter().map(&mut read).collect::<Result<_>>()?;
        for factors in gate_up.iter_mut().flatten() {
            factors.b = without_swiglu_order(&factors.b, axis, tp)?;
        }
        named.extend(self.place_separate(qkv)?);
        named.extend(self.place_separate(gate_up)?);
        Ok(named)
    }

    /// The axis of the rows, which follows that of the experts if there is one.
    fn row_axis(&self) -> usize {
        self.parts[0].shape().len() - 2
    }

    fn destinations(&self, storage: FormChoice) -> Vec<Destination<'a>> {
        let to = self.rule.hf_form(storage);
        let mut all: Vec<_> = to.slots.iter().map(|slot| Destination { slot, moves: Vec::new() }).collect();
        for (from, index, lattice) in self.form.lattices(to) {
            let name = self.form.slots[from].name(0);
            let part = self.parts.iter().position(|part| part.name(0) == name);
            all[index].moves.extend(part.map(|part| Move { part, lattice }));
        }
        all.retain(|destination| !destination.moves.is_empty());
        all
    }

    /// One adapter on all of the module, cut as its weight is.
    fn split_whole(&self, whole: &Factors, tp: usize, base: &Tensors) -> Result<Named> {
        let axis = self.row_axis();
        let rows: Vec<usize> =
            self.parts.iter().map(|part| part.shape().get(axis).copied().unwrap_or(0)).collect();
        let (outputs, saved) = (rows.iter().sum::<usize>(), whole.b.shape()[axis]);
        // Megatron pads the rows of the output layer.
        let fits = saved == outputs || self.rule.role == Role::Head && saved > outputs;
        ensure!(fits, "linear_out.weight is {:?}, and the base has {outputs} rows", whole.b);
        let mut named = Named::new();
        for Destination { slot, moves } in self.destinations(FormChoice::Like(base)) {
            let move_rows =
                |tensor: &Tensor| carry(&parts_by_rank(tensor, axis, &rows, tp)?, &moves, slot, axis);
            let factors = Factors {
                a: carry(&vec![whole.a.clone(); rows.len()], &moves, slot, axis + 1)?,
                b: move_rows(&whole.b)?,
                magnitude: whole.magnitude.as_ref().map(move_rows).transpose()?,
                scale: whole.scale,
            };
            named.extend(by_name(slot, factors)?);
        }
        Ok(named)
    }

    /// An adapter or none for each projection that the module fuses.
    fn place_separate(&self, adapters: Vec<Option<Factors>>) -> Result<Named> {
        if adapters.iter().all(Option::is_none) {
            return Ok(Named::new());
        }
        let (destinations, axis) = (self.destinations(FormChoice::Split), self.row_axis());
        if destinations.len() != adapters.len() {
            let all: Option<Vec<Factors>> = adapters.into_iter().collect();
            let all = all.filter(|_| destinations.len() == 1 && axis == 0);
            let all = all.context("the base does not keep these projections as the adapter does")?;
            return by_name(destinations[0].slot, block_diagonal(&all)?);
        }
        let mut named = Named::new();
        for (Destination { slot, .. }, factors) in destinations.into_iter().zip(adapters) {
            let Some(factors) = factors else { continue };
            let fits = factors.b.shape()[axis] == slot.shape()[0];
            ensure!(fits, "{:?} does not fit {}", factors.b, slot.name(0));
            named.extend(by_name(slot, factors)?);
        }
        Ok(named)
    }
}
