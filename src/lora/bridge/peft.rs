//! Factors by weight, as the adapter that PEFT would have saved.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::factors::Factors;
use crate::checkpoint::Tensors;
use crate::error::{Context, Result};
use crate::lora::Adapter;
use crate::lora::experts::{self, DOWN, GATE_UP};
use crate::lora::keys::ROOT;
use crate::tensor::{DType, Tensor};

/// PEFT's keys and config. Serving engines read one rank and one alpha, so a smaller rank is padded
/// with zeros, and another scale goes into `B`.
pub fn peft_adapter(
    name: &str,
    weights: &BTreeMap<String, Factors>,
    routers: &BTreeSet<String>,
) -> Result<Adapter> {
    let rank_of = |factors: &Factors| factors.b.shape()[factors.b.shape().len() - 1];
    let widest = weights.values().max_by_key(|factors| rank_of(factors)).context("it holds no adapter")?;
    let (rank, scale) = (rank_of(widest), widest.scale);
    let (mut tensors, mut modules, mut parameters) = (Tensors::new(), BTreeSet::new(), BTreeSet::new());
    for (weight, factors) in weights {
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
        let leaf = module.rsplit('.').next().unwrap_or(module);
        let mut key = format!("{ROOT}{module}");
        if let (&[experts, _, inputs], &[_, outputs, _]) = (a.shape(), b.shape()) {
            a = a.reshape(vec![experts * rank, inputs])?;
            b = b.permute(&[1, 2, 0])?.reshape(vec![outputs, rank * experts])?;
            if parameter == GATE_UP && weights.contains_key(&format!("{module}.{}", DOWN)) {
                key.push_str(".base_layer");
            }
            parameters.insert(format!("experts.{parameter}"));
        } else if routers.contains(weight) {
            // transformers' routers are not linear layers.
            parameters.insert(format!("{leaf}.{parameter}"));
        } else {
            modules.insert(leaf);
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

/// Gives a pair of zeros to each expert's down projection that has none while its gate has one.
/// Otherwise PEFT, in fusing the experts as it loads them, drops the gate's and the up projection's.
pub fn complete_experts(adapter: &mut Adapter) {
    let mut zeros = Tensors::new();
    for (key, a) in &adapter.tensors {
        let Some(gate) = key.strip_suffix(".lora_A.weight") else { continue };
        let Some(down) = experts::down_beside_gate(gate) else { continue };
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
    zeros.append(&mut adapter.tensors);
    adapter.tensors = zeros;
}
