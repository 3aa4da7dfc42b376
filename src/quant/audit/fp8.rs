//! The fields of the methods that have one scheme for all weights: `fp8`, its relatives, `mxfp4` and ModelOpt.

use super::Faults;
use crate::checkpoint::module_of;
use crate::quant::{Code, Quantization, QuantizedWeight, modelopt};
use crate::settings::shown;
use crate::tensor::DType;

/// The names of a static scale of a layer's input, in serving engines and in transformers.
const INPUT_SCALES: [&str; 2] = ["input_scale", "activation_scale"];

pub fn check(quantization: &Quantization, faults: &mut Faults) {
    let (block, subject) = (&quantization.declaration.block, quantization.declaration.subject);
    for (name, weight) in quantization.declared_weights() {
        let mut differs = |stored: &str, key: &str| {
            faults.add(name, format!("stored {stored}, but {subject} has {key} = {}", shown(&block[key])));
        };
        if weight.code() == Code::E2M1 && block["quant_method"] == "fp8" && takes_fp4(quantization, name) {
            continue;
        }
        let fits_method = match block["quant_method"].as_str() {
            Some("mxfp4") => weight.scheme.is_some_and(|scheme| scheme.is_stacked()),
            Some("modelopt") => weight.has_global_scale(),
            Some("fp8") => {
                weight.code() == Code::E4M3
                    && (!is_by_channel(weight) || !block["weight_block_size"].is_null())
            }
            Some("fbgemm_fp8") => {
                weight.code() == Code::E4M3 && weight.scale_shape() == [weight.shape()[0], 1]
            }
            _ => weight.code() == Code::E4M3 && !weight.scale_dtype().is_float(),
        };
        if !fits_method {
            let key = if modelopt::is_modelopt(block) { "quant_algo" } else { "quant_method" };
            differs(&format!("as {}", weight.describe()), key);
        }
        if !fits_method || block["quant_method"] == "mxfp4" {
            continue;
        }
        if block["fmt"].as_str().is_some_and(|format| !["e4m3", "e4m3fn", "float8_e4m3fn"].contains(&format))
        {
            differs("as E4M3", "fmt");
        }
        if block["quant_method"] == "fp8" {
            // A stated size that does not fit the scales has already stopped the reading.
            if block["weight_block_size"].is_null() && weight.scale_shape() != [1, 1] {
                differs(&format!("as {}", weight.describe()), "weight_block_size");
            }
            let has_own_name =
                || weight.parts().contains_key(&quantization.loaders.part_name(format!("{name}_scale_inv")));
            if !block["weight_block_size"].is_null() && weight.part("_scale_inv").is_none() && !has_own_name()
            {
                differs("without the weight_scale_inv that blocks have", "weight_block_size");
            }
            if weight.scale_dtype() == DType::U8 && block["scale_fmt"] != "ue8m0" {
                differs("with exponents for scales", "scale_fmt");
            }
        }
        let has_scale =
            |last: &&str| quantization.extras.contains_key(&format!("{}.{last}", module_of(name)));
        match (block["activation_scheme"] == "static", INPUT_SCALES.iter().any(has_scale)) {
            // Stacked experts have no usual name for theirs.
            (true, false) if weight.values.shape().len() == 2 => {
                differs("without an input_scale", "activation_scheme")
            }
            (false, true) => differs("with an input_scale", "activation_scheme"),
            _ => {}
        }
    }
    let has_cache_scales = quantization.extras.keys().any(|name| name.ends_with(".k_scale"));
    if block["kv_cache_scheme"] == "static" && !has_cache_scales {
        faults.add("k_scale", format!("not stored, but {subject} has kv_cache_scheme = \"static\""));
    }
}

/// Whether the family's loaders take a weight in MXFP4 among others in FP8.
fn takes_fp4(Quantization { loaders, .. }: &Quantization, name: &str) -> bool {
    loaders.expert_dtype_key.is_some() && loaders.experts_of(name).is_some()
}

fn is_by_channel(weight: &QuantizedWeight) -> bool {
    weight.block()[0] == 1 && weight.scale_shape()[0] > 1
}
