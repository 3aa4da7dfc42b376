//! Renames a model's tensors as its files hold them, so that quantized weights keep their bytes.

use serde_json::Value;

use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::open::{Model, OpenOptions};
use crate::steps::merge::as_stored;

/// `tensor` gives the new names of a tensor, and `entry` what an entry of the quantizer's lists becomes.
pub fn rename(
    model: &mut Model,
    options: &OpenOptions,
    tensor: impl Fn(&str) -> Vec<String>,
    entry: impl Fn(&str) -> Vec<String>,
) -> Result<()> {
    let Checkpoint { tensors, config, side_files } = as_stored(model)?;
    let renamed =
        tensors.iter().flat_map(|(name, it)| tensor(name).into_iter().map(|name| (name, it.clone())));
    let config = config
        .edit(|json| json.iter_mut().for_each(|(key, value)| rename_entries(key, value, false, &entry)));
    let was_sound = model.quantization_faults.is_empty();
    *model = model.with_files(Checkpoint { tensors: renamed.collect(), config, side_files }, options)?;
    ensure!(
        !was_sound || model.quantization_faults.is_empty(),
        "the quantization_config would not fit the cut model: {}", model.quantization_faults.join("; ");
        "run `zoo dequantize` on the model first"
    );
    Ok(())
}

fn rename_entries(key: &str, value: &mut Value, is_within: bool, entry: &impl Fn(&str) -> Vec<String>) {
    let is_within = is_within || key == "quantization_config";
    match value {
        Value::Object(inner) => {
            inner.iter_mut().for_each(|(key, value)| rename_entries(key, value, is_within, entry))
        }
        Value::Array(items) if is_within && items.iter().all(Value::is_string) => {
            *items = items.iter().filter_map(Value::as_str).flat_map(entry).map(Value::from).collect();
        }
        _ => {}
    }
}
