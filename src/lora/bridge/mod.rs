//! Megatron-Bridge's adapters, restated as PEFT's by the family's mapping.
//!
//! A rule moves a weight's rows and its columns apart from each other. So the rows of `B` go where
//! the weight's rows go, and the columns of `A` where its columns go.

mod factors;
mod peft;

use std::collections::{BTreeMap, BTreeSet};

use self::factors::{Factors, block_diagonal, by_name, carry, parts_by_rank, without_swiglu_order};
pub use self::peft::complete_experts;
use self::peft::peft_adapter;
use super::Adapter;
use crate::checkpoint::Tensors;
use crate::error::{Context, Result, bail, ensure, some_of};
use crate::mapping::{Form, Layout, Role, Rule, Side, Slot, Storage};
use crate::tensor::{Lattice, Tensor};

/// Stands between the wrapped module's key and the adapter's own.
pub const MARK: &str = ".adapter.";

/// `CanonicalLoRA`'s separate adapters, in the order of the projections.
const CANONICAL: [&[&str]; 2] =
    [&["adapter_q.", "adapter_k.", "adapter_v."], &["adapter_gate.", "adapter_up."]];

/// What the training run's configuration says.
pub struct Run {
    pub alpha: f64,
    pub tp: usize,
    pub expert_tp: usize,
}

/// How many of the checkpoint's tensors have a place in a layout.
pub fn fit(tensors: &Tensors, layout: &Layout) -> usize {
    let forms = layout.rules.iter().flat_map(|rule| &rule.sharded);
    let modules: BTreeSet<String> = forms.flat_map(|form| modules_of(form).into_keys()).collect();
    tensors
        .keys()
        .filter(|key| key.split_once(MARK).is_some_and(|(module, _)| modules.contains(module)))
        .count()
}

/// The adapter for the Hugging Face model whose experts are stored as in `base`.
pub fn to_peft(name: &str, tensors: &Tensors, run: &Run, layout: &Layout, base: &Tensors) -> Result<Adapter> {
    let mut reader = Reader { tensors, run, unused: tensors.keys().map(String::as_str).collect() };
    let mut all = Vec::new();
    for rule in &layout.rules {
        for form in &rule.sharded {
            all.extend(modules_of(form).into_iter().map(|(module, parts)| Weight {
                rule,
                form,
                module,
                parts,
            }));
        }
    }
    // One module's parts may lie in several rules, which list them in the order that they have in memory.
    let mut stored = BTreeMap::<&str, Vec<&Slot>>::new();
    for weight in &all {
        let known = stored.entry(&weight.module).or_default();
        for slot in weight.slots() {
            if known.iter().all(|other| other.name(0) != slot.name(0)) {
                known.push(slot);
            }
        }
    }
    let (mut weights, mut routers) = (BTreeMap::new(), BTreeSet::new());
    for weight in &all {
        let named = reader.restate(weight, &stored[&*weight.module], base).context(&weight.module)?;
        routers
            .extend(named.iter().filter(|_| weight.rule.role == Role::Router).map(|(name, _)| name.clone()));
        weights.extend(named);
    }
    ensure!(
        reader.unused.is_empty(),
        "nothing in the base matches {}", some_of(&reader.unused);
        "give the model that the adapter was trained on: checkpoint.pretrained_checkpoint in run_config.yaml"
    );
    peft_adapter(name, &weights, &routers)
}

/// The modules whose weights a form holds, each with its slots. Some store theirs in several parts, as
/// `in_proj.weight.query` and so on.
fn modules_of(form: &Form) -> BTreeMap<String, Vec<usize>> {
    let mut modules = BTreeMap::<String, Vec<usize>>::new();
    for (index, slot) in form.slots.iter().enumerate() {
        let name = slot.name(0);
        let module = name.strip_suffix(".weight").or_else(|| Some(name.split_once(".weight.")?.0));
        if let Some(module) = module.filter(|_| !slot.is_indexed() && slot.axes.len() >= 2) {
            modules.entry(module.into()).or_default().push(index);
        }
    }
    modules
}

/// A module's weight on the sharded side.
struct Weight<'a> {
    rule: &'a Rule,
    form: &'a Form,
    module: String,
    /// Its slots in the form.
    parts: Vec<usize>,
}

impl<'a> Weight<'a> {
    fn slots(&self) -> impl Iterator<Item = &'a Slot> {
        self.parts.iter().map(|&part| &self.form.slots[part])
    }

    /// The Hugging Face tensors that it goes to, each with the moves and the part that they start from.
    fn targets(&self, storage: Storage) -> Vec<(&'a Slot, Vec<(usize, Lattice)>)> {
        let to = self.rule.hf_form(storage);
        let mut targets: Vec<_> = to.slots.iter().map(|slot| (slot, Vec::new())).collect();
        for (from, index, lattice) in self.form.lattices(to) {
            targets[index]
                .1
                .extend(self.parts.iter().position(|part| *part == from).map(|part| (part, lattice)));
        }
        targets.retain(|(_, moves)| !moves.is_empty());
        targets
    }
}

struct Reader<'a> {
    tensors: &'a Tensors,
    run: &'a Run,
    unused: BTreeSet<&'a str>,
}

impl Reader<'_> {
    /// A module's adapters, by the name of the Hugging Face weight. `stored` is all parts of the module.
    fn restate(
        &mut self,
        weight: &Weight,
        stored: &[&Slot],
        base: &Tensors,
    ) -> Result<Vec<(String, Factors)>> {
        let (rule, module, shape) = (weight.rule, &weight.module, stored[0].shape());
        let (experts, inputs) = (&shape[..shape.len() - 2], shape[shape.len() - 1]);
        let axis = experts.len();
        let rows: Vec<usize> =
            stored.iter().map(|slot| slot.shape().get(axis).copied().unwrap_or(0)).collect();
        let place = |slot: &Slot| stored.iter().position(|other| other.name(0) == slot.name(0));
        let places: Vec<usize> = weight.slots().filter_map(place).collect();
        let tp = if rule.role == Role::Expert { self.run.expert_tp } else { self.run.tp };
        let mut named = Vec::new();

        if let Some(whole) = self.factors(rule, &format!("{module}{MARK}"), experts, inputs)? {
            // Megatron pads the rows of the output layer.
            let outputs = rows.iter().sum::<usize>();
            let fits = whole.b.shape()[axis] == outputs
                || rule.role == Role::Head && whole.b.shape()[axis] > outputs;
            ensure!(fits, "linear_out.weight is {:?}, and the base has {outputs} rows", whole.b);
            for (slot, lattices) in weight.targets(Storage::Like(base)) {
                let move_rows = |tensor: &Tensor| {
                    let parts = parts_by_rank(tensor, axis, &rows, tp)?;
                    carry(
                        &Vec::from_iter(places.iter().map(|&place| parts[place].clone())),
                        &lattices,
                        slot,
                        axis,
                    )
                };
                let magnitude = whole.magnitude.as_ref().map(move_rows).transpose()?;
                let a = carry(&vec![whole.a.clone(); rows.len()], &lattices, slot, axis + 1)?;
                named.extend(by_name(
                    slot,
                    Factors { a, b: move_rows(&whole.b)?, magnitude, scale: whole.scale },
                )?);
            }
        }

        for names in CANONICAL {
            let parts = names
                .iter()
                .map(|part| self.factors(rule, &format!("{module}{MARK}{part}"), experts, inputs));
            let mut parts = parts.collect::<Result<Vec<_>>>()?;
            if names == CANONICAL[1] {
                for part in parts.iter_mut().flatten() {
                    part.b = without_swiglu_order(&part.b, axis, tp)?;
                }
            }
            if parts.iter().all(Option::is_none) {
                continue;
            }
            let slots: Vec<&Slot> =
                weight.targets(Storage::Split).into_iter().map(|target| target.0).collect();
            if slots.len() == parts.len() {
                for (slot, part) in slots.iter().zip(parts).filter_map(|(slot, part)| Some((slot, part?))) {
                    ensure!(
                        part.b.shape()[axis] == slot.shape()[0],
                        "{:?} does not fit {}",
                        part.b,
                        slot.name(0)
                    );
                    named.extend(by_name(slot, part)?);
                }
            } else {
                let parts: Option<Vec<Factors>> = parts.into_iter().collect();
                let parts = parts.filter(|_| slots.len() == 1 && experts.is_empty());
                let parts = parts.context("the base does not keep these projections as the adapter does")?;
                named.push((slots[0].name(0), block_diagonal(&parts)?));
            }
        }
        Ok(named)
    }

    /// This layer's share of the adapter under a prefix.
    fn factors(
        &mut self,
        rule: &Rule,
        prefix: &str,
        experts: &[usize],
        inputs: usize,
    ) -> Result<Option<Factors>> {
        let mut take = |suffix: &str, axes: usize| -> Result<Option<Tensor>> {
            let Some((key, tensor)) = self.tensors.get_key_value(&format!("{prefix}{suffix}")) else {
                return Ok(None);
            };
            self.unused.remove(key.as_str());
            let mut tensor = tensor.clone();
            if let Some(layer) = rule.stack(Side::Sharded) {
                ensure!(
                    tensor.shape().first() == Some(&layer.count),
                    "{key} is {tensor:?}, and the base has {} layers",
                    layer.count
                );
                tensor = tensor.select(0, layer.index)?;
            }
            let split = tensor
                .shape()
                .len()
                .checked_sub(axes)
                .filter(|_| tensor.dtype().is_float() && tensor.elements() > 0);
            let (leading, own) =
                tensor.shape().split_at(split.with_context(|| format!("{key} is {tensor:?}"))?);
            match (leading, experts) {
                _ if leading == experts => Ok(Some(tensor)),
                // All experts share it.
                ([] | [1], &[count]) => Tensor::stack(vec![tensor.reshape(own.to_vec())?; count]).map(Some),
                _ => bail!("{key} is {tensor:?}, and the base has {} experts", experts.first().unwrap_or(&0)),
            }
        };
        let (a, b, magnitude) =
            (take("linear_in.weight", 2)?, take("linear_out.weight", 2)?, take("weight_magnitude", 1)?);
        let (a, b) = match (a, b) {
            (None, None) if magnitude.is_none() => return Ok(None),
            (Some(a), Some(b)) => (a, b),
            (None, _) => bail!("{prefix}linear_in.weight, the partner of linear_out.weight, is missing"),
            (_, None) => bail!("{prefix}linear_out.weight, the partner of linear_in.weight, is missing"),
        };
        let axis = experts.len();
        let rank = a.shape()[axis];
        ensure!(
            a.shape()[axis + 1] == inputs && b.shape()[axis + 1] == rank,
            "its factors have the shapes {:?} and {:?}, and the base has {inputs} columns",
            a.shape(),
            b.shape()
        );
        ensure!(
            magnitude.is_none() || self.run.tp == 1 && experts.is_empty(),
            "this is not a plain merge: with tensor parallelism or experts, Bridge's DoRA takes its norms shard by shard"
        );
        let magnitude = magnitude.map(|magnitude| magnitude.reshape(vec![b.shape()[0], 1])).transpose()?;
        Ok(Some(Factors { a, b, magnitude, scale: self.run.alpha / rank as f64 }))
    }
}
