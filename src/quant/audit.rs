//! Holds a checkpoint's `quantization_config` against the tensors that it stores.

use super::config::quantization_of;
use super::skip::Targets;
use super::{Code, Quantization, SkipList};
use crate::checkpoint::module_of;
use crate::config::Config;
use crate::error::{Result, some_of};

/// The ways in which a stored config disagrees with the `quantization` found in its checkpoint.
/// `is_linear` tells, by a tensor's name, whether a loader would expect it to be quantized.
pub fn disagreements(
    config: &Config,
    quantization: Option<&Quantization>,
    is_linear: impl Fn(&str) -> bool,
) -> Result<Vec<String>> {
    let (block, quantization) = match (quantization_of(config), quantization) {
        (Some(block), Some(quantization)) => (block, quantization),
        (None, None) => return Ok(Vec::new()),
        (Some(_), None) => {
            return Ok(vec!["config.json has a quantization_config, but no weight is quantized".into()]);
        }
        (None, Some(_)) => {
            return Ok(vec!["weights are quantized, but config.json has no quantization_config".into()]);
        }
    };
    let (list, targets) = (SkipList::of(block)?, Targets::of(block)?);
    let (only_experts, fp8) = (block["quant_method"] == "mxfp4", block["quant_method"] == "fp8");
    let (mut skipped, mut unlisted, mut foreign) = (Vec::new(), Vec::new(), Vec::new());
    for name in quantization.weights.keys().chain(&quantization.plain) {
        let module = module_of(name);
        // Stacked experts are loaded one by one.
        let first_expert = || format!("{module}.0.down_proj");
        let is_skipped =
            || list.skips(module) || (module.ends_with("experts") && list.skips(&first_expert()));
        let expected = || !is_skipped() && (targets.include(module) || targets.include(&first_expert()));
        match quantization.weights.get(name) {
            Some(_) if !expected() => skipped.push(name),
            Some(weight)
                if (fp8 && weight.code() != Code::E4M3) || (only_experts && weight.code() != Code::E2M1) =>
            {
                foreign.push(name);
            }
            None if is_linear(name) && expected() && (!only_experts || module.contains("experts")) => {
                unlisted.push(name)
            }
            _ => {}
        }
    }
    let faults = [
        (skipped, "stored quantized, but quantization_config skips them"),
        (unlisted, "stored unquantized, but missing from quantization_config's skip list"),
        (foreign, "stored in another form than quantization_config's quant_method"),
    ];
    let faults = faults.into_iter().filter(|(names, _)| !names.is_empty());
    Ok(faults.map(|(names, fault)| format!("{}: {fault}", some_of(names))).collect())
}
