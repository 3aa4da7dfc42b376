//! The folder that Megatron-Bridge saves: a `torch_dist` checkpoint with `run_config.yaml` and a train state.
//!
//! `AutoBridge.from_auto_config` looks only in `iter_N` folders, so this is iteration 0 and not `release`.

use serde_json::{Value, json};

use super::files::FileBuilder;
use super::megatron::{RELEASE, TRACKER};
use super::torch_save::save;
use crate::config::Object;
use crate::engine::{Plan, PlannedFile};
use crate::tensor::{DType, Tensor};

pub const FOLDER: &str = "iter_0000000/";
/// What a run has done so far.
const COUNTERS: [(&str, DType); 5] = [
    ("step", DType::I64),
    ("consumed_train_samples", DType::I64),
    ("skipped_train_samples", DType::I64),
    ("consumed_valid_samples", DType::I64),
    ("floating_point_operations_so_far", DType::F64),
];

/// Makes Bridge's folder of the plan of a `release` checkpoint. `model` is that section of `run_config.yaml`.
pub fn from_release(mut plan: Plan, model: Object) -> Plan {
    plan.files.retain(|file| file.path != TRACKER);
    for file in &mut plan.files {
        if let Some(name) = file.path.strip_prefix(RELEASE) {
            file.path = format!("{FOLDER}{name}");
        }
    }
    let run_config = json!({
        "checkpoint": {"ckpt_format": "torch_dist", "save_optim": false, "save_rng": false},
        "model": model,
    });
    let mut text = String::new();
    write_yaml(&mut text, &run_config, 0);
    plan.files.extend([
        PlannedFile::bytes(
            format!("{FOLDER}run_config.yaml"),
            format!("{}\n", text.trim_start()).into_bytes(),
        ),
        train_state(format!("{FOLDER}train_state.pt")),
        train_state("latest_train_state.pt".into()),
        PlannedFile::bytes(TRACKER, b"0".into()),
    ]);
    plan
}

fn train_state(path: String) -> PlannedFile {
    let mut file = FileBuilder::new(path);
    save(&mut file, |w, saver| {
        w.fields(|w| {
            for (name, dtype) in COUNTERS {
                saver.tensor(w.text(name), name, &Tensor::zeros(dtype, Vec::new()));
            }
            w
        })
    });
    file.finish()
}

/// Writes what follows a key's colon. JSON would not do: PyYAML reads `1e-6` as text, and needs `1.0e-6`.
fn write_yaml(text: &mut String, value: &Value, indent: usize) {
    let line = |text: &mut String, start: &str, inner: &Value| {
        text.push_str(&format!("\n{:indent$}{start}", ""));
        write_yaml(text, inner, indent + 2);
    };
    match value {
        Value::Object(entries) if !entries.is_empty() => {
            for (key, inner) in entries {
                let is_plain = !key.starts_with(|c: char| c.is_ascii_digit())
                    && !["", "y", "n", "yes", "no", "on", "off", "true", "false", "null"]
                        .contains(&&*key.to_lowercase())
                    && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
                let key = if is_plain { key.clone() } else { Value::from(key.as_str()).to_string() };
                line(text, &format!("{key}:"), inner);
            }
        }
        Value::Array(items) if !items.is_empty() => items.iter().for_each(|item| line(text, "-", item)),
        Value::Number(number) if number.is_f64() => {
            // With a point, and with a sign in any exponent.
            let digits = format!("{:?}", number.as_f64().unwrap_or_default());
            text.push_str(&match digits.split_once('e') {
                Some((mantissa, exponent)) => {
                    let point = if mantissa.contains('.') { "" } else { ".0" };
                    let sign = if exponent.starts_with('-') { "" } else { "+" };
                    format!(" {mantissa}{point}e{sign}{exponent}")
                }
                None => format!(" {digits}"),
            });
        }
        scalar => text.push_str(&format!(" {scalar}")),
    }
}
