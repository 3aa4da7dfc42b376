//! Megatron-Bridge's adapters, restated as PEFT's by the family's mapping.
//!
//! A rule moves a weight's rows and its columns apart from each other. So the rows of `B` go where
//! the weight's rows go, and the columns of `A` where its columns go.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::Adapter;
use super::experts::GATE_UP;
use super::keys::ROOT;
use crate::checkpoint::Tensors;
use crate::error::{Context, Result, bail, ensure, some_of};
use crate::mapping::{Form, Layout, Role, Rule, Side, Slot, Storage};
use crate::tensor::{DType, Factor, Lattice, Step, Tensor};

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

/// One adapter, with an axis for the experts first if its module has them.
struct Factors {
    a: Tensor,
    b: Tensor,
    magnitude: Option<Tensor>,
    scale: f64,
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
    let mut weights = BTreeMap::new();
    for rule in &layout.rules {
        for from in &rule.sharded {
            for (module, parts) in modules_of(from) {
                let weight = Weight { rule, form: from, module: &module, parts: &parts };
                weights.extend(reader.restate(&weight, base).context(&module)?);
            }
        }
    }
    ensure!(
        reader.unused.is_empty(),
        "nothing in the base matches {}", some_of(&reader.unused);
        "give the model that the adapter was trained on: checkpoint.pretrained_checkpoint in run_config.yaml"
    );
    peft_adapter(name, weights)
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
    module: &'a str,
    /// Its slots in the form.
    parts: &'a [usize],
}

impl<'a> Weight<'a> {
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
    /// A module's adapters, by the name of the Hugging Face weight.
    fn restate(&mut self, weight: &Weight, base: &Tensors) -> Result<Vec<(String, Factors)>> {
        let Weight { rule, form, module, parts } = *weight;
        let shapes: Vec<Vec<usize>> = parts.iter().map(|&part| form.slots[part].shape()).collect();
        let (experts, &[_, inputs]) = shapes[0].split_at(shapes[0].len() - 2) else { return Ok(Vec::new()) };
        let axis = experts.len();
        let rows: Vec<usize> = shapes.iter().map(|shape| shape[axis]).collect();
        let tp = if rule.role == Role::Expert { self.run.expert_tp } else { self.run.tp };
        let mut named = Vec::new();

        if let Some(whole) = self.factors(rule, &format!("{module}{MARK}"), experts, inputs)? {
            // Megatron pads the rows of the output layer.
            let outputs = rows.iter().sum::<usize>();
            let fits = whole.b.shape()[axis] == outputs
                || rule.role == Role::Head && whole.b.shape()[axis] > outputs;
            ensure!(fits, "linear_out.weight is {:?}, and the base has {outputs} rows", whole.b);
            for (slot, lattices) in weight.targets(Storage::Like(base)) {
                let move_rows =
                    |tensor: &Tensor| carry(&parts_by_rank(tensor, axis, &rows, tp)?, &lattices, slot, axis);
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

/// The rows of `B` for each stored part of a weight. Bridge does not take them apart when it saves, so
/// they lie as in memory: all parts of the first rank, then of the second.
fn parts_by_rank(b: &Tensor, axis: usize, rows: &[usize], tp: usize) -> Result<Vec<Tensor>> {
    if rows.len() == 1 {
        return Ok(vec![b.clone()]);
    }
    ensure!(rows.iter().all(|len| len % tp == 0), "{rows:?} rows cannot be shared by {tp} ranks");
    let per_rank = rows.iter().sum::<usize>() / tp;
    let part = |index: usize| {
        let start = rows[..index].iter().sum::<usize>() / tp;
        let of_rank =
            |rank| b.slice(axis, rank * per_rank + start..rank * per_rank + start + rows[index] / tp);
        Tensor::concat((0..tp).map(of_rank).collect::<Result<_>>()?, axis)
    };
    (0..rows.len()).map(part).collect()
}

/// Bridge saves every `B` on `linear_fc1` as if each rank held a gate half and an up half, even the `B`
/// of the gate alone.
fn without_swiglu_order(b: &Tensor, axis: usize, tp: usize) -> Result<Tensor> {
    if tp == 1 {
        return Ok(b.clone());
    }
    let leading = b.shape()[..axis].iter().product();
    let halves = b.reshape(vec![leading, 2, tp, b.elements() / (2 * tp * leading)])?;
    halves.permute(&[0, 2, 1, 3])?.reshape(b.shape().to_vec())
}

/// A factor for one Hugging Face tensor, `[experts,] outputs, rank` or `[experts,] rank, inputs`.
/// `kept` is the axis that the factor shares with the sharded weight, whose moves `lattices` are.
fn carry(sources: &[Tensor], lattices: &[(usize, Lattice)], slot: &Slot, kept: usize) -> Result<Tensor> {
    let whole = slot.whole_shape();
    let last = sources[0].shape().len() - 1;
    let rank_axis = if kept == last { last - 1 } else { last };
    let moves = || lattices.iter().flat_map(|(_, lattice)| &lattice.factors);
    let is_transposed = moves().any(|factor| factor.from.axis == last && factor.to.axis + 1 == last);
    let upright = |axis: usize| if is_transposed && axis + 1 >= last { 2 * last - 1 - axis } else { axis };
    ensure!(
        whole.len() == last + 1 && moves().all(|factor| upright(factor.to.axis) == factor.from.axis),
        "the mapping mixes the rows and columns of {}, so its change is not of low rank",
        slot.name(0)
    );
    let rank = sources[0].shape()[rank_axis];
    let mut pieces = BTreeMap::new();
    for (source, lattice) in lattices {
        let (mut from, mut to) =
            (lattice.from.clone(), Vec::from_iter((0..=last).map(|axis| lattice.to[upright(axis)])));
        (from[rank_axis], to[rank_axis]) = (0, 0);
        let shared = lattice.factors.iter().filter(|factor| factor.from.axis != rank_axis);
        let mut factors: Vec<Factor> = shared
            .map(|factor| Factor { to: Step { axis: factor.from.axis, ..factor.to }, ..*factor })
            .collect();
        let along_rank = Step { axis: rank_axis, by: 1 };
        factors.push(Factor { len: rank, from: along_rank, to: along_rank });
        // Parts that differ only on the other axis move this factor alike.
        pieces.entry(to.clone()).or_insert((sources[*source].clone(), Lattice { from, to, factors }));
    }
    let shape = (0..=last).map(|axis| if axis == rank_axis { rank } else { whole[upright(axis)] });
    Tensor::gather(shape.collect(), pieces.into_values().collect())
}

fn by_name(slot: &Slot, factors: Factors) -> Result<Vec<(String, Factors)>> {
    if !slot.is_indexed() {
        return Ok(vec![(slot.name(0), factors)]);
    }
    let Factors { a, b, scale, .. } = factors;
    let one = |(index, name)| {
        Ok((name, Factors { a: a.select(0, index)?, b: b.select(0, index)?, magnitude: None, scale }))
    };
    slot.names().enumerate().map(one).collect()
}

/// One adapter for projections that the base stores one above the other.
fn block_diagonal(parts: &[Factors]) -> Result<Factors> {
    let band = |(row, ours): (usize, &Factors)| {
        let block = |(column, theirs): (usize, &Factors)| match row == column {
            true => ours.b.clone(),
            false => Tensor::zeros(ours.b.dtype(), vec![ours.b.shape()[0], theirs.b.shape()[1]]),
        };
        Tensor::concat(parts.iter().enumerate().map(block).collect(), 1)
    };
    ensure!(parts.iter().all(|part| part.scale == parts[0].scale), "its adapters differ in rank");
    let a = Tensor::concat(parts.iter().map(|part| part.a.clone()).collect(), 0)?;
    let b = Tensor::concat(parts.iter().enumerate().map(band).collect::<Result<_>>()?, 0)?;
    Ok(Factors { a, b, magnitude: None, scale: parts[0].scale })
}

/// PEFT's keys and config. Serving engines read one rank and one alpha, so a smaller rank is padded
/// with zeros, and another scale goes into `B`.
fn peft_adapter(name: &str, weights: BTreeMap<String, Factors>) -> Result<Adapter> {
    let rank_of = |factors: &Factors| factors.b.shape()[factors.b.shape().len() - 1];
    let widest = weights.values().max_by_key(|factors| rank_of(factors)).context("it holds no adapter")?;
    let (rank, scale) = (rank_of(widest), widest.scale);
    let (mut tensors, mut modules, mut parameters) = (Tensors::new(), BTreeSet::new(), BTreeSet::new());
    for (weight, factors) in &weights {
        let padded = |factor: &Tensor, axis: usize| {
            let mut shape = factor.shape().to_vec();
            shape[axis] = rank - shape[axis];
            if shape[axis] == 0 {
                Ok(factor.clone())
            } else {
                Tensor::concat(vec![factor.clone(), Tensor::zeros(factor.dtype(), shape)], axis)
            }
        };
        let (axis, ratio) = (factors.a.shape().len() - 2, (factors.scale / scale) as f32);
        let b = match factors.scale == scale {
            true => factors.b.clone(),
            false => factors
                .b
                .map(DType::F32, move |values| values.iter_mut().for_each(|value| *value *= ratio))?,
        };
        let (mut a, mut b) = (padded(&factors.a, axis)?, padded(&b, axis + 1)?);
        let (module, parameter) = weight.rsplit_once('.').unwrap_or_default();
        let mut key = format!("{ROOT}{module}");
        if let (&[experts, _, inputs], &[_, outputs, _]) = (a.shape(), b.shape()) {
            a = a.reshape(vec![experts * rank, inputs])?;
            b = b.permute(&[1, 2, 0])?.reshape(vec![outputs, rank * experts])?;
            if parameter == GATE_UP && weights.contains_key(&format!("{module}.{}", super::experts::DOWN)) {
                key.push_str(".base_layer");
            }
            parameters.insert(format!("experts.{parameter}"));
        } else {
            modules.insert(module.rsplit('.').next().unwrap_or(module));
        }
        tensors.extend([(format!("{key}.lora_A.weight"), a), (format!("{key}.lora_B.weight"), b)]);
        if let Some(magnitude) = &factors.magnitude {
            tensors.insert(
                format!("{key}.lora_magnitude_vector"),
                magnitude.reshape(vec![magnitude.elements()])?,
            );
        }
    }
    let alpha = (scale * rank as f64 * 1e9).round() / 1e9;
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) },
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": true,
        "use_dora": widest.magnitude.is_some(),
        "target_modules": modules,
    });
    if !parameters.is_empty() {
        config["target_parameters"] = json!(parameters);
        // The first release with this layout of fused experts.
        config["peft_version"] = json!("0.19.1");
    }
    let config = config.as_object().cloned().unwrap_or_default();
    Ok(Adapter { name: name.into(), config, tensors, side_files: Tensors::new() })
}
