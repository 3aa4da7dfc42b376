//! The checks that must read the values of scales.

use super::Faults;
use crate::error::Result;
use crate::quant::{Quantization, QuantizedWeight};

/// Scales that are not what the declaration says, or that no loader can divide by.
pub fn scale_faults(quantization: &Quantization) -> Result<Vec<String>> {
    let mut faults = Faults::default();
    let is_scale = |name: &str| name.ends_with("_scale") || name.ends_with("_scale_inv");
    for (name, scale) in
        quantization.extras.iter().filter(|(name, it)| is_scale(name) && it.dtype().is_float())
    {
        if !scale.to_f32()?.iter().all(|value| value.is_finite() && *value > 0.0) {
            faults.add(name, "a scale of activations must be finite and above 0");
        }
    }
    if quantization.declaration.block["scale_fmt"] == "ue8m0" {
        let parts = quantization.weights.values().flat_map(QuantizedWeight::parts);
        for (name, scales) in parts.filter(|(name, it)| is_scale(name) && it.dtype().is_float()) {
            let has_fraction = |value: &f32| value.to_bits() << 9 != 0 && value.is_normal();
            if scales.to_f32()?.iter().any(has_fraction) {
                faults.add(&name, "not powers of two, but quantization_config has scale_fmt = \"ue8m0\"");
            }
        }
    }
    Ok(faults.into_lines())
}
