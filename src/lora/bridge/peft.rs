//! Factors by weight, as the adapter that PEFT would have saved.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::factors::{Factors, Named};
use crate::checkpoint::{Tensors, leaf_of, module_of};
use crate::config::Object;
use crate::error::{AddContext, Result};
use crate::lora::Adapter;
use crate::lora::delta::times;
use crate::lora::experts::{DOWN, ExpertPath, settled_version};
use crate::lora::keys::ROOT;
use crate::tensor::Tensor;

/// PEFT's keys and config. Serving engines read one rank and one alpha, so a smaller rank is padded
/// with zeros, and another scale goes into `B`. `stacked` names the experts' tensors in the mapping's order.
pub fn adapter(
    name: &str,
    weights: &Named,
    routers: &BTreeSet<String>,
    mut stacked: Vec<String>,
) -> Result<Adapter> {
    // The order in which `Experts` reads the wrappers back.
    stacked.retain(|weight| weights.contains_key(weight));
    stacked.sort_by_key(|weight| leaf_of(weight) == DOWN);
    let widest = weights.values().max_by_key(|factors| factors.rank()).context("it holds no adapter")?;
    let rank = widest.rank();
    let (mut tensors, mut modules, mut parameters) = (Tensors::new(), BTreeSet::new(), BTreeSet::new());
    for (weight, factors) in weights {
        let (mut a, mut b) = like(factors, widest)?;
        let (module, parameter) = weight.rsplit_once('.').unwrap_or_default();
        let leaf = leaf_of(module);
        let mut key = format!("{ROOT}{module}");
        if let (&[experts, _, inputs], &[_, outputs, _]) = (a.shape(), b.shape()) {
            a = a.reshape(vec![experts * rank, inputs])?;
            b = b.permute(&[1, 2, 0])?.reshape(vec![outputs, rank * experts])?;
            // PEFT wraps a module once for each adapted tensor, so earlier ones lie deeper.
            let later = stacked.iter().skip_while(|other| *other != weight).skip(1);
            key += &".base_layer".repeat(later.filter(|other| module_of(other) == module).count());
            parameters.insert(format!("{leaf}.{parameter}"));
        } else if routers.contains(weight) {
            // transformers' routers are not linear layers.
            parameters.insert(format!("{leaf}.{parameter}"));
        } else {
            modules.insert(leaf);
        }
        tensors.extend([(format!("{key}.lora_A.weight"), a), (format!("{key}.lora_B.weight"), b)]);
        if let Some(magnitude) = &factors.magnitude {
            let flat = magnitude.reshape(vec![magnitude.elements()])?;
            tensors.insert(format!("{key}.lora_magnitude_vector"), flat);
        }
    }
    let config = config(widest, &modules, &parameters);
    Ok(Adapter { name: name.into(), config, tensors, ..Adapter::default() })
}

/// `A` and `B` for the same change at the rank and the scale of `widest`.
fn like(factors: &Factors, widest: &Factors) -> Result<(Tensor, Tensor)> {
    let b = match factors.scale == widest.scale {
        true => factors.b.clone(),
        false => times(&factors.b, (factors.scale / widest.scale) as f32)?,
    };
    let last = b.shape().len() - 1;
    Ok((factors.a.padded(last - 1, widest.rank())?, b.padded(last, widest.rank())?))
}

fn config(widest: &Factors, modules: &BTreeSet<&str>, parameters: &BTreeSet<String>) -> Object {
    // The run's alpha again, without the error of dividing it by the rank.
    let alpha = (widest.scale * widest.rank() as f64 * 1e9).round() / 1e9;
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": widest.rank(),
        "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) },
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": true,
        "use_dora": widest.magnitude.is_some(),
        "target_modules": modules,
    });
    if !parameters.is_empty() {
        config["target_parameters"] = json!(parameters);
        config["peft_version"] = json!(settled_version());
    }
    config.as_object().cloned().unwrap_or_default()
}

/// Gives a pair of zeros to each expert's down projection that has none while its gate has one.
/// Otherwise PEFT, in fusing the experts as it loads them, drops the gate's and the up projection's.
pub fn complete_experts(adapter: &mut Adapter) {
    let mut zeros = Tensors::new();
    for (key, a) in &adapter.tensors {
        let Some(gate) = key.strip_suffix(".lora_A.weight") else { continue };
        let Some(down) = ExpertPath::parse(gate).and_then(|path| path.down_beside_gate()) else { continue };
        let b = adapter.tensors.get(&format!("{gate}.lora_B.weight")).map(Tensor::shape);
        if let (&[rank, hidden], Some(&[width, _])) = (a.shape(), b) {
            zeros.insert(format!("{down}.lora_A.weight"), Tensor::zeros(a.dtype(), vec![rank, width]));
            zeros.insert(format!("{down}.lora_B.weight"), Tensor::zeros(a.dtype(), vec![hidden, rank]));
        }
    }
    let leaf = zeros.keys().next().and_then(|key| key.rsplit('.').nth(2)).map(|leaf| json!(leaf));
    if let (Some(leaf), Some(Value::Array(modules))) = (leaf, adapter.config.get_mut("target_modules"))
        && !modules.contains(&leaf)
    {
        modules.push(leaf);
    }
    for (key, zeros) in zeros {
        adapter.tensors.entry(key).or_insert(zeros);
    }
}
