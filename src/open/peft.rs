//! The state dict of a model that PEFT wrapped, taken apart into its *base* and its *adapter*.
//!
//! | In the state dict, after `base_model.model.` | Goes to | As |
//! |---|---|---|
//! | `q_proj.base_layer.weight` | the base | `q_proj.weight` |
//! | `q_proj.lora_A.default.weight` | the adapter | `base_model.model.q_proj.lora_A.weight` |
//! | `score.original_module.weight` | the base | `score.weight` |
//! | `score.modules_to_save.default.weight` | the adapter | `base_model.model.score.weight` |

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::checkpoint::Tensors;
use crate::config::{Object, parse_json};
use crate::error::{AddContext, Result, bail, ensure, some_of};
use crate::format::Saved;
use crate::format::files::read_short_text;
use crate::format::hf::ADAPTER_CONFIG;
use crate::lora::Adapter;

const ROOT: &str = "base_model.model.";
/// verl's record of the rank and alpha, which the tensors do not give.
const TRAIN_META: &str = "lora_train_meta.json";
/// The levels that PEFT puts between a module and the base's tensors.
const BASE_WRAPPERS: [&str; 3] = ["base_layer", "original_module", "token_adapter"];
const SAVED_WHOLE: &str = "modules_to_save";

pub struct Wrapped {
    /// Empty if the run saved only the adapter.
    pub base: Tensors,
    pub adapter: Adapter,
}

impl Wrapped {
    /// None if PEFT did not wrap the model.
    pub fn split(saved: &Saved) -> Result<Option<Self>> {
        if saved.tensors.is_empty() || !saved.tensors.keys().all(|key| key.starts_with(ROOT)) {
            return Ok(None);
        }
        let (mut base, mut tensors) = (Tensors::new(), Tensors::new());
        let mut adapters = BTreeSet::new();
        for (key, tensor) in &saved.tensors {
            let mut words: Vec<&str> = key[ROOT.len()..].split('.').collect();
            // The word after the marker is the adapter's name.
            let Some(at) = words[..words.len() - 1].iter().position(|word| is_marker(word)) else {
                words.retain(|word| !BASE_WRAPPERS.contains(word));
                base.insert(words.join("."), tensor.clone());
                continue;
            };
            adapters.insert(words.remove(at + 1));
            match words[at] {
                SAVED_WHOLE => drop(words.remove(at)),
                "lora_magnitude_vector" => words.truncate(at + 1),
                _ => {}
            }
            tensors.insert(format!("{ROOT}{}", words.join(".")), tensor.clone());
        }
        ensure!(!adapters.is_empty(), "PEFT wrapped its model, but not for LoRA"; "merge it with PEFT");
        ensure!(adapters.len() == 1, "it holds several adapters: {}", some_of(adapters); "merge it with PEFT");
        let mut adapter = Adapter { name: saved.dir.display().to_string(), tensors, ..Adapter::default() };
        read_settings(&saved.dir, &mut adapter)?;
        Ok(Some(Self { base, adapter }))
    }
}

fn is_marker(word: &str) -> bool {
    word.starts_with("lora_") || word == SAVED_WHOLE || word == "trainable_tokens_delta"
}

/// The file with the settings of the adapter whose tensors are in `dir`. PEFT's own says more than verl's.
pub fn adapter_settings(dir: &Path) -> Option<PathBuf> {
    let folders =
        [dir.to_owned(), dir.join("lora_adapter")].into_iter().chain(super::origin::trainers_step(dir));
    let files = folders.map(|folder| folder.join(ADAPTER_CONFIG)).chain([dir.join(TRAIN_META)]);
    files.into_iter().find(|file| file.exists())
}

fn read_settings(dir: &Path, adapter: &mut Adapter) -> Result<()> {
    let Some(file) = adapter_settings(dir) else {
        bail!(
            "it holds a LoRA adapter, and neither {ADAPTER_CONFIG} nor {TRAIN_META} gives its alpha";
            "write the run's values to {}, as {{\"r\": 32, \"lora_alpha\": 64}}", dir.join(TRAIN_META).display()
        );
    };
    let Value::Object(config) = parse_json(read_short_text(&file)?.as_bytes()).context(file.display())?
    else {
        bail!("{}: expected a JSON object", file.display());
    };
    adapter.config = config;
    if file.ends_with(TRAIN_META) {
        complete(&mut adapter.config, &adapter.tensors).context(file.display())?;
        adapter.notes.push(format!(
            "{TRAIN_META} gives the scale as lora_alpha / r; if the run had rsLoRA or an alpha_pattern, put its \
             {ADAPTER_CONFIG} beside the weights"
        ));
    }
    Ok(())
}

/// Makes PEFT's config of verl's record.
fn complete(config: &mut Object, tensors: &Tensors) -> Result<()> {
    for key in ["r", "lora_alpha"] {
        let value = config.get(key).and_then(Value::as_f64);
        ensure!(value.is_some_and(|value| value > 0.0), "it has no positive {key}"; "write the run's value there");
    }
    let modules = tensors.keys().filter_map(|key| Some(key[ROOT.len()..].split_once(".lora_")?.0));
    let modules: BTreeSet<&str> = modules.map(|module| module.trim_end_matches(".base_layer")).collect();
    config.entry("peft_type").or_insert("LORA".into());
    config.entry("target_modules").or_insert(Vec::from_iter(modules).into());
    Ok(())
}
