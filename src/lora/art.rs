//! ART's adapters, restated as PEFT's.
//!
//! ART saves two forms under PEFT's file names, and tells them apart by `art_lora_format`. The one for
//! *serving* is PEFT's. The *trainer's* has the rows of some factors in Megatron's order.

use serde::Deserialize;
use serde_json::Value;

use super::Adapter;
use super::experts::{ExpertPath, GATE_UP, settled_version};
use crate::checkpoint::Tensors;
use crate::config::{Config, Object};
use crate::error::{AddContext, Result, ensure};
use crate::settings::{same, shown};
use crate::tensor::Tensor;

const FORMAT: &str = "art_lora_format";
const TRAINERS: &str = "art-trainer-rank-v1";
const LAYOUT: &str = "art_lora_layout";
/// The base's sizes, which ART records under the names that they have in `config.json`.
const SIZES: [&str; 4] = ["num_attention_heads", "num_key_value_heads", "head_dim", "hidden_size"];
const WAY_OUT: &str = "give the adapter that ART exports for serving, whose art_lora_format is \"vllm\"";

/// `art.yaml`.
#[derive(Deserialize)]
struct Known {
    plain: Vec<String>,
    gated: Vec<String>,
    layout: Object,
}

/// Leaves an adapter that is not ART's as it is. The types of its settings must have been checked.
pub fn restate(adapter: &mut Adapter, base: &Config) -> Result<()> {
    check_sizes(adapter, base)?;
    let known: Known = serde_saphyr::from_str(include_str!("art.yaml")).expect("a valid list");
    let model_type = base.model_type().unwrap_or_default().to_owned();
    let is_gated = known.gated.contains(&model_type);
    let Some(format) = adapter.config.get(FORMAT).filter(|format| !format.is_null()).cloned() else {
        if is_gated && SIZES.iter().chain([&LAYOUT]).any(|key| adapter.config.contains_key(*key)) {
            adapter.warnings.push(format!(
                "adapter_config.json has ART's keys but no {FORMAT}, so its rows are taken to be in PEFT's \
                 order; if it is the trainer's own checkpoint, set that key to {TRAINERS:?}"
            ));
        }
        return Ok(());
    };
    // ART needs no peft_type, and packs experts in one way whichever PEFT is installed.
    adapter.config.entry("peft_type").or_insert("LORA".into());
    adapter.config.insert("peft_version".into(), settled_version().into());
    if format != TRAINERS {
        return Ok(());
    }
    check_layout(adapter.config.get(LAYOUT), &known.layout)?;
    ensure!(
        is_gated || known.plain.contains(&model_type),
        "{FORMAT} is {format}, and zoo does not know how ART's trainer lays out the factors of {model_type:?}";
        "{WAY_OUT}"
    );
    if is_gated {
        adapter.tensors = in_peft_order(&adapter.tensors, base)?;
        let note = "it is in the layout of ART's trainer, and its rows are put in PEFT's order";
        adapter.notes.push(note.into());
    }
    Ok(())
}

fn check_sizes(adapter: &Adapter, base: &Config) -> Result<()> {
    for key in SIZES {
        let ours = adapter.config.get(key).filter(|size| !size.is_null());
        let Some((ours, theirs)) = ours.zip(base.get(key)) else { continue };
        ensure!(
            same(ours, theirs),
            "{key} is {ours} in adapter_config.json, and {} in the base", shown(theirs);
            "give the base that the adapter was trained on"
        );
    }
    Ok(())
}

fn check_layout(layout: Option<&Value>, usual: &Object) -> Result<()> {
    for (key, value) in layout.and_then(Value::as_object).into_iter().flatten() {
        ensure!(
            key == "shared_outer_kernel" || usual.get(key) == Some(value),
            "{LAYOUT} has {key:?}: {}, which zoo does not read in a trainer's checkpoint", shown(value);
            "{WAY_OUT}"
        );
    }
    Ok(())
}

fn in_peft_order(tensors: &Tensors, base: &Config) -> Result<Tensors> {
    let mut restated = tensors.clone();
    for (key, factor) in tensors {
        let gate = key.replace(GATE_UP, "gate_proj");
        let is_of_one_expert = || gate.rsplitn(3, '.').nth(2).and_then(ExpertPath::parse).is_some();
        if key.ends_with(".self_attn.q_proj.lora_B.weight") {
            restated.insert(key.clone(), head_by_head(factor, base).context(key)?);
        } else if gate != *key && is_of_one_expert() {
            restated.remove(key);
            let parts = gate_and_up(factor, key.ends_with(".lora_B.weight")).context(key)?;
            for (name, part) in [gate, key.replace(GATE_UP, "up_proj")].into_iter().zip(parts) {
                ensure!(restated.insert(name.clone(), part).is_none(), "it has both {key} and {name}");
            }
        }
    }
    Ok(restated)
}

/// The rows of `B` with each head's query followed by its gate.
fn head_by_head(b: &Tensor, base: &Config) -> Result<Tensor> {
    let size =
        |key| base.size(key)?.filter(|&size| size > 0).with_context(|| format!("the base has no {key}"));
    let (heads, groups, head_dim) = (size(SIZES[0])?, size(SIZES[1])?, size(SIZES[2])?);
    let rows = heads.saturating_mul(head_dim).saturating_mul(2);
    ensure!(
        heads % groups == 0 && matches!(b.shape(), &[found, _] if found == rows),
        "it is {b:?}, and the base's {heads} gated heads in {groups} groups need {rows} rows"
    );
    let by_group = b.reshape(vec![groups, 2, heads / groups, head_dim * b.shape()[1]])?;
    by_group.permute(&[0, 2, 1, 3])?.reshape(b.shape().to_vec())
}

/// The two projections share `A`, and each has half of the rows of `B`.
fn gate_and_up(factor: &Tensor, is_b: bool) -> Result<[Tensor; 2]> {
    if !is_b {
        return Ok([factor.clone(), factor.clone()]);
    }
    let rows = factor.shape().first().copied().unwrap_or(0);
    ensure!(rows > 0 && rows % 2 == 0, "it is {factor:?}, which has no two halves");
    Ok([factor.slice(0, 0..rows / 2)?, factor.slice(0, rows / 2..rows)?])
}
