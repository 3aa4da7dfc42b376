//! The fields of AWQ and GPTQ. Their loaders differ on which modules are quantized, so no list is checked.

use super::Faults;
use crate::quant::Quantization;
use crate::settings::shown;

pub fn check(quantization: &Quantization, faults: &mut Faults) {
    let (block, subject) = (&quantization.declaration.block, quantization.declaration.subject);
    // It gives single modules other settings.
    if block["dynamic"].as_object().is_some_and(|entries| entries.keys().any(|it| !it.starts_with("-:"))) {
        return;
    }
    for (name, weight) in quantization.declared_weights() {
        let mut differs = |stored: &str, key: &str| {
            faults.add(name, format!("stored {stored}, but {subject} has {key} = {}", shown(&block[key])));
        };
        let (_, bits) = weight.code().kind_and_bits();
        if block.get("bits").is_some_and(|stated| stated != bits) {
            differs(&format!("in {bits} bits"), "bits");
        }
        let groups = weight.scale_shape()[1];
        if block["group_size"] == -1 && groups > 1 {
            differs(&format!("with {groups} groups in a row"), "group_size");
        }
        if block["desc_act"] == true && groups > 1 && weight.decoder().group_index.is_none() {
            differs("without a g_idx", "desc_act");
        }
    }
}
