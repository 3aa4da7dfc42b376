//! PaddleFormers' adapters, restated as PEFT's by the family's mapping.
//!
//! Paddle's weights are `[in, out]`, so `lora_A` is `[in, r]` and `lora_B` is `[r, out]`. The columns of
//! `lora_B` go where the mapping moves the weight's: those of a fused `qkv_proj` to `q_proj`, `k_proj` and
//! `v_proj`, which then share one `A`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::Adapter;
use super::config::is_set;
use super::keys::ROOT;
use crate::checkpoint::{Tensors, module_of};
use crate::config::Object;
use crate::error::{AddContext, Result, ensure, some_of};
use crate::mapping::{FormChoice, Layout, Rule, Slot};
use crate::tensor::{Lattice, Tensor};

/// The keys of `lora_config.json` that do not change a merge, or that [`peft_config`] reads.
const KNOWN: [&str; 16] = [
    "r",
    "lora_alpha",
    "rslora",
    "scaling",
    "tensor_model_parallel_size",
    "tensor_parallel_degree",
    "target_modules",
    "trainable_modules",
    "trainable_bias",
    "lora_dropout",
    "lora_plus_scale",
    "merge_weights",
    "dtype",
    "head_dim",
    "base_model_name_or_path",
    "use_quick_lora",
];
const WAY_OUT: &str = "merge it with PaddleFormers";

/// How many of the adapter's modules a layout has.
pub fn fit(tensors: &Tensors, layout: &Layout) -> usize {
    let slots = layout.rules.iter().flat_map(|rule| &rule.sharded[0].slots);
    slots.filter(|slot| tensors.contains_key(&key_of(slot, 0, "lora_A"))).count()
}

fn key_of(slot: &Slot, index: usize, factor: &str) -> String {
    format!("{}.{factor}", module_of(&slot.name(index)))
}

/// `config` is `lora_config.json`, and `layout` is Paddle's for the base.
pub fn to_peft(name: &str, config: &Object, mut tensors: Tensors, layout: &Layout) -> Result<Adapter> {
    let mut config = peft_config(config).context("lora_config.json")?;
    let mut restated = Tensors::new();
    for rule in &layout.rules {
        for slot in 0..rule.sharded[0].slots.len() {
            let module = || module_of(&rule.sharded[0].slots[slot].name(0)).to_owned();
            restate(rule, slot, &mut tensors, &mut restated).with_context(module)?;
        }
    }
    ensure!(
        tensors.is_empty(),
        "these are no factors of a linear layer of the base: {}", some_of(tensors.keys()); "{WAY_OUT}"
    );
    let modules = restated.keys().map(|key| module_of(module_of(&key[ROOT.len()..])));
    config.insert("target_modules".into(), Vec::from_iter(BTreeSet::from_iter(modules)).into());
    Ok(Adapter { name: name.into(), config, tensors: restated, ..Adapter::default() })
}

fn peft_config(config: &Object) -> Result<Object> {
    for (key, value) in config {
        ensure!(KNOWN.contains(&key.as_str()) || !is_set(value), "{key} is {value}, so this is not a plain merge"; "{WAY_OUT}");
    }
    for key in ["tensor_model_parallel_size", "tensor_parallel_degree"] {
        ensure!(
            config.get(key).and_then(Value::as_i64).is_none_or(|size| size <= 1),
            "{key} is above 1, and zoo does not read the order that this gives the columns of fused layers";
            "{WAY_OUT}"
        );
    }
    let mut peft = Object::from_iter([("peft_type".into(), json!("LORA"))]);
    for key in ["r", "lora_alpha"] {
        peft.insert(key.into(), config.get(key).cloned().with_context(|| format!("it has no {key}"))?);
    }
    peft.insert("use_rslora".into(), config.get("rslora").is_some_and(is_set).into());
    Ok(peft)
}

/// Moves the factors of one of a rule's Paddle weights, if it has any, from `tensors` to `restated`.
fn restate(rule: &Rule, slot: usize, tensors: &mut Tensors, restated: &mut Tensors) -> Result<()> {
    let (paddle, hf) = (&rule.sharded[0], rule.hf_form(FormChoice::Split));
    let weight = &paddle.slots[slot];
    let &[inputs, outputs] = weight.shape().as_slice() else { return Ok(()) };
    if !tensors.contains_key(&key_of(weight, 0, "lora_A")) {
        return Ok(());
    }
    let mut take = |factor: &str| -> Result<Vec<Tensor>> {
        let keys = (0..weight.count()).map(|index| key_of(weight, index, factor));
        keys.map(|key| tensors.remove(&key).with_context(|| format!("{key} is missing"))).collect()
    };
    let (all_a, all_b) = (take("lora_A")?, take("lora_B")?);
    let rank = all_a[0].shape().last().copied().unwrap_or(0);
    for (a, b) in all_a.iter().zip(&all_b) {
        ensure!(
            (1..=inputs).contains(&rank) && a.shape() == [inputs, rank] && b.shape() == [rank, outputs],
            "its factors are {a:?} and {b:?}, and the base's weight is [{inputs}, {outputs}]";
            "give the base that the adapter was trained on"
        );
    }
    // Padded to the weight's shape, `B` can be moved as the weight is.
    let padded = all_b.iter().map(|b| b.padded(0, inputs)).collect::<Result<Vec<_>>>()?;
    let padded = Tensor::stack(padded)?.reshape(weight.whole_shape())?;
    for (index, target) in hf.slots.iter().enumerate() {
        let moves = paddle.lattices(hf).filter(|(from, to, _)| (*from, *to) == (slot, index));
        let pieces: Vec<(Tensor, Lattice)> = moves.map(|(_, _, lattice)| (padded.clone(), lattice)).collect();
        if pieces.is_empty() {
            continue;
        }
        let axis = usize::from(weight.is_indexed());
        ensure!(
            target.count() == weight.count()
                && pieces.iter().all(|(_, lattice)| keeps_inputs(lattice, axis, inputs)),
            "zoo merges no factors of this kind of layer"; "{WAY_OUT}"
        );
        let moved = Tensor::gather(target.whole_shape(), pieces)?.slice(axis + 1, 0..rank)?;
        for (expert, a) in all_a.iter().enumerate() {
            let b = if weight.is_indexed() { moved.select(0, expert)? } else { moved.clone() };
            restated
                .insert(format!("{ROOT}{}", key_of(target, expert, "lora_A.weight")), a.permute(&[1, 0])?);
            restated.insert(format!("{ROOT}{}", key_of(target, expert, "lora_B.weight")), b);
        }
    }
    Ok(())
}

/// Whether the inputs, on `axis` of Paddle's weight, become the next axis of Hugging Face's in their order.
fn keeps_inputs(lattice: &Lattice, axis: usize, inputs: usize) -> bool {
    let factors = lattice.factors.iter().filter(|factor| factor.from.axis == axis && factor.len > 1);
    factors.clone().all(|factor| factor.to.axis == axis + 1 && factor.to.by == factor.from.by)
        && factors.map(|factor| factor.len).product::<usize>() == inputs
}
