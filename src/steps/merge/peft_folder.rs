//! Writes an adapter as PEFT saves one.

use serde_json::Value;

use crate::engine::{Plan, PlannedFile};
use crate::error::Result;
use crate::format::hf::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use crate::format::safetensors;
use crate::lora::Adapter;
use crate::open::OpenOptions;

/// The plan of the folder, the number of its tensors, and the adapter's warnings.
pub fn plan_adapter(adapter: Adapter, options: &OpenOptions) -> Result<(Plan, usize, Vec<String>)> {
    let Adapter { mut config, mut tensors, warnings, .. } = adapter;
    if let Some(dtype) = options.dtype {
        for tensor in tensors.values_mut() {
            *tensor = tensor.cast(dtype)?;
        }
    }
    let base_name = options.origin.as_ref().map(|path| path.display().to_string());
    if base_name.is_some() || !config.contains_key("base_model_name_or_path") {
        config.insert("base_model_name_or_path".into(), base_name.into());
    }
    let config = PlannedFile::bytes(ADAPTER_CONFIG, format!("{:#}\n", Value::Object(config)).into_bytes());
    let files = vec![config, safetensors::plan_file(ADAPTER_WEIGHTS, &tensors)];
    Ok((Plan { files }, tensors.len(), warnings))
}
