//! A quantized checkpoint as a plain one.

use std::collections::BTreeMap;

use super::PLAIN_WAY_OUT;
use super::config::{quantization_of, with_quantization};
use super::declared::Declared;
use super::parts::{Form, Found, take_weight};
use super::{Declaration, Loaders, Quantization, QuantizedWeight, joint_blocks};
use crate::checkpoint::{Checkpoint, Tensors, leaf_of, module_of};
use crate::error::{AddContext, Error, Result, ensure};
use crate::tensor::{DType, Tensor};

/// Calibration of activations and caches, which means nothing once the weights are plain.
const ACTIVATION_SCALES: [&str; 15] = [
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    "output_global_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "k_bias",
    "v_bias",
    "q_zero_point",
    "k_zero_point",
    "v_zero_point",
];

/// Tensors of bitsandbytes, and of AWQ, GPTQ and ModelOpt in forms that nothing declares or zoo does not read.
const FOREIGN_PARTS: [&str; 6] = ["qweight", "qzeros", "SCB", "absmax", "weight_scale_2", "pre_quant_scale"];

/// A checkpoint in plain floats, and how it was stored.
#[derive(Clone, Debug)]
pub struct Dequantized {
    pub checkpoint: Checkpoint,
    /// `None` if nothing was quantized.
    pub quantization: Option<Quantization>,
}

/// Replaces each quantized weight by its values, and takes `quantization_config` out of the config.
///
/// The values get `dtype`, or else that of the largest tensor that is not quantized.
pub fn dequantize(checkpoint: Checkpoint, dtype: Option<DType>) -> Result<Dequantized> {
    let declaration = Declaration::of(&checkpoint)?;
    let Checkpoint { mut tensors, config, side_files } = checkpoint;
    let block = quantization_of(&config).cloned().unwrap_or_default();
    let declared = Declared::read(&declaration.block).context("config.json: quantization_config")?;

    let mut found = joint_blocks::take_all(&mut tensors, &declared, &config)?;
    let forms: Vec<_> = tensors.keys().filter_map(|name| Form::of(name, &tensors, &declared)).collect();
    found.reserve_exact(forms.len());
    for (name, form) in forms {
        let weight = take_weight(&name, form, &declared, &mut tensors)?;
        if tensors.contains_key(&name) {
            return Err(Error::damaged(format!("{name} is stored both quantized and plain")));
        }
        found.push((name, weight));
    }
    refuse_leftovers(&tensors)?;
    let config = with_quantization(&config, None);
    let is_extra = |name: &String| ACTIVATION_SCALES.contains(&leaf_of(name));
    if found.is_empty() && !(declared.allows_plain_weights && tensors.keys().any(is_extra)) {
        let checkpoint = Checkpoint { tensors, config, side_files };
        return Ok(Dequantized { checkpoint, quantization: None });
    }

    let extras = tensors.extract_if(.., |name, _| is_extra(name)).collect();
    let largest =
        tensors.values().filter(|tensor| tensor.dtype().is_float()).max_by_key(|tensor| tensor.elements());
    let dtype = dtype.or(largest.map(Tensor::dtype)).unwrap_or(DType::BF16);
    let plain = tensors.keys().cloned().collect();
    let mut weights = Vec::with_capacity(found.len());
    for (name, Found { scheme, parts, matrices }) in found {
        weights.push((name, QuantizedWeight { scheme, parts, values: matrices.values(dtype)?, matrices }));
    }
    // Maps that are built in one go have full nodes, and take half the room.
    let weights = BTreeMap::from_iter(weights);
    let values = weights.iter().map(|(name, weight)| (name.clone(), weight.values.clone()));
    let tensors = tensors.into_iter().chain(values).collect();
    let loaders = Loaders::new(None, &config)?;
    let quantization = Some(Quantization { config: block, declaration, loaders, weights, extras, plain });
    Ok(Dequantized { checkpoint: Checkpoint { tensors, config, side_files }, quantization })
}

/// Whatever is left of a quantized weight would be taken for plain values.
fn refuse_leftovers(tensors: &Tensors) -> Result<()> {
    for (name, tensor) in tensors {
        let last = leaf_of(name);
        ensure!(
            !FOREIGN_PARTS.contains(&last) && tensor.dtype() != DType::F8E5M2,
            "{name} belongs to a form of quantization that zoo does not read, or that the config does not declare";
            "{PLAIN_WAY_OUT}"
        );
        let is_part = |suffix: &&str| {
            last.strip_suffix(suffix).is_some_and(|stem| stem == "weight" || stem.ends_with("_proj"))
        };
        if ["_scale", "_scale_inv", "_scales", "_zero_point", "_shape"].iter().any(is_part) {
            let message = format!("{name} belongs to a quantized weight, but {} has none", module_of(name));
            return Err(Error::damaged(message).hint("copy or download the model again"));
        }
    }
    Ok(())
}
