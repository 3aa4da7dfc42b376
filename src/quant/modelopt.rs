//! ModelOpt's declaration, which stands in `hf_quant_config.json`, in `config.json`, or in both.

use serde_json::{Value, json};

use super::PLAIN_WAY_OUT;
use crate::error::{Result, bail};
use crate::settings::shown;

pub(super) const FILE: &str = "hf_quant_config.json";
/// The skip list's key in that file, and in `config.json`.
pub(super) const LISTS: [&str; 2] = ["exclude_modules", "ignore"];
/// Under this `quant_algo`, each layer has its own.
pub(super) const MIXED: &str = "MIXED_PRECISION";

/// Whether a `quantization_config` is ModelOpt's, or was restated from one.
pub(super) fn is_modelopt(block: &Value) -> bool {
    match block["quant_method"].as_str() {
        Some(method) => method.starts_with("modelopt") || block.get("quant_algo").is_some(),
        None => block["producer"]["name"] == "modelopt" || block["quant_library"] == "modelopt",
    }
}

/// The file's settings. Newer versions write them at the top.
pub(super) fn settings_of(file: &Value) -> &Value {
    file.get("quantization").unwrap_or(file)
}

/// The settings as a `quantization_config` in the words of the `fp8` method, which the audit knows.
pub(super) fn restate(settings: &Value) -> Result<Value> {
    let algorithm = &settings["quant_algo"];
    let (method, activations) = match algorithm.as_str() {
        Some("FP8") => ("fp8", "static"),
        Some("FP8_PER_CHANNEL_PER_TOKEN") => ("fbgemm_fp8", "dynamic"),
        Some("NVFP4") => ("modelopt", "static"),
        // No algorithm at all goes with a quantized cache.
        Some("W4A16_NVFP4" | MIXED) | None => ("modelopt", "dynamic"),
        _ => {
            bail!("zoo does not read the quant_algo {}", shown(algorithm); "{PLAIN_WAY_OUT}")
        }
    };
    // Only serving engines read ModelOpt's list, so it gets their key.
    let skipped = LISTS.iter().find_map(|key| settings.get(key));
    Ok(json!({
        "quant_method": method, "quant_algo": algorithm, "activation_scheme": activations,
        "ignored_layers": skipped,
    }))
}

/// The settings, or the whole file, with more modules in the skip list under `key`.
pub(super) fn with_skipped(declaration: &Value, key: &str, modules: &[&str]) -> Value {
    let mut declaration = declaration.clone();
    let is_nested = declaration["quantization"].is_object();
    let settings = if is_nested { &mut declaration["quantization"] } else { &mut declaration };
    let key = LISTS.into_iter().find(|key| settings[key].is_array()).unwrap_or(key);
    let listed = settings[key].as_array().cloned().unwrap_or_default();
    settings[key] = listed.into_iter().chain(modules.iter().map(|module| json!(module))).collect();
    declaration
}
