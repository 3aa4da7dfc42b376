//! The weights and configs that lie beside an adapter. A file of weights is *used*, *carried* into the
//! output, named as another model's, or refused.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::checkpoint::Tensors;
use crate::config::{Config, THINKER};
use crate::error::{Result, ensure, some_of};
use crate::format::file_names::Names;
use crate::format::hf::{self, ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Folder, PICKLED_ADAPTER_WEIGHTS};
use crate::format::{safetensors, torch_save};
use crate::lora::Adapter;
use crate::open::Model;
use crate::option::ADAPTER;
use crate::settings::config::is_harmless;
use crate::settings::{Stated, same};

const GENERATION: &str = "generation_config.json";

/// Where ms-swift, LLaVA, LongLoRA and others save the tensors that they train whole beside the factors.
static USED: Names =
    Names::new(r"(vit|non_lora_trainables|mm_projector|trainable_params|embeddings)\.(safetensors|bin|pt)");
/// Heads that are no part of the model, and that their trainers load from beside it.
static CARRIED: Names = Names::new(r"(value_head|custom_tensors)\.(safetensors|bin)");
/// sentence-transformers' modules after the transformer, and the files that list them.
static SENTENCE_MODULES: Names =
    Names::new(r"\d+_\w+/.* | (modules|config_sentence_transformers|sentence_bert_config)\.json");
static TRAINING_STATE: Names = Names::new(r"optimizer(_\d+)?/.*");
/// Formats in which no model is published, but in which some trainers save a part of one.
static ARRAYS: Names = Names::new(r".*\.(npy|npz|pkl)");

/// Gives `adapter` what its folder holds besides its own two files. `merged` are all adapters of the command.
pub fn read(folder: &Folder, base: &Model, merged: &[PathBuf], adapter: &mut Adapter) -> Result<()> {
    let is_bases = is_same_folder(&folder.path, &base.stored.dir);
    let has_modules = folder.has("modules.json") && !is_bases;
    let is_module = |path: &str| has_modules && SENTENCE_MODULES.is_match(path);
    let is_weights = |path: &str| hf::is_other_weights(path) || ARRAYS.is_match(path);
    let is_own = |path: &str| [ADAPTER_WEIGHTS, PICKLED_ADAPTER_WEIGHTS].contains(&path);
    let wanted =
        |path: &str| is_module(path) || is_weights(path) && !is_own(path) && !TRAINING_STATE.is_match(path);

    let (mut others, mut unknown) = (Vec::new(), Vec::new());
    for (path, bytes) in hf::read_side_files(folder, wanted)? {
        if USED.is_match(&path) {
            adapter.beside.insert(path.clone(), read_tensors(folder, &path)?);
        } else if is_bases {
            // It travels with the base.
        } else if CARRIED.is_match(&path) || is_module(&path) {
            adapter.carried.insert(path, bytes);
        } else if let Some(other) = folder_of_another(folder, &path) {
            others.push(other);
        } else {
            unknown.push(path);
        }
    }
    ensure!(
        unknown.is_empty(),
        "it has weights beside the adapter whose place zoo does not know: {}", some_of(&unknown);
        "if they replace tensors of the base, put them in one file named non_lora_trainables.safetensors; if \
         they are no part of the model, move them out of the folder"
    );

    others.dedup();
    let is_given = |other: &Path| {
        is_same_folder(other, &base.stored.dir) || merged.iter().any(|given| is_same_folder(other, given))
    };
    others.retain(|other| !is_given(&folder.path.join(other)));
    if !others.is_empty() {
        adapter.warnings.push(format!(
            "the adapters or models in its folders {} are not merged; {ADAPTER} merges a further adapter",
            some_of(others)
        ));
    }
    if !is_bases {
        adapter.warnings.extend(other_settings(folder, base));
    }
    if !is_bases && hf::has_weights(folder) {
        adapter.warnings.push(format!(
            "it also holds a whole model's weights, which are not read: {}",
            some_of(hf::weight_files(folder)?)
        ));
    }
    Ok(())
}

/// Trainers leave copies of the base's configs beside an adapter. The output has the base's, so a copy that
/// says something else is named.
fn other_settings(folder: &Folder, base: &Model) -> Vec<String> {
    let parse = |bytes: Result<Vec<u8>>| bytes.and_then(|bytes| Config::parse(&bytes)).ok();
    let generation = base.checkpoint.side_files.get(GENERATION).and_then(|file| parse(file.to_bytes()));
    let mut warnings = Vec::new();
    for (file, bases) in [(CONFIG, Some(&base.checkpoint.config)), (GENERATION, generation.as_ref())] {
        let Some(theirs) = parse(folder.read(file)) else { continue };
        let differs = |(key, value): &(&String, &Value)| {
            let ours = bases.and_then(|config| config.get(key));
            if key.ends_with("eos_token_id") {
                return !ours.is_some_and(|ours| same(ours, value));
            }
            let matters = match file {
                CONFIG => !is_harmless(key) && !["text_config", THINKER].contains(&key.as_str()),
                _ => !key.starts_with('_') && !key.ends_with("_version"),
            };
            matters && ours.is_some_and(|ours| !same(ours, value))
        };
        let stated = theirs.settings().iter().filter(|(_, value)| !value.is_null());
        let others: Vec<Stated> = stated.filter(differs).map(Stated::from).collect();
        if !others.is_empty() {
            let others = some_of(others);
            warnings.push(format!("the output keeps the base's {file}, and the adapter's has {others}"));
        }
    }
    warnings
}

/// The folder that holds a file, if that is another adapter or a whole model.
fn folder_of_another(folder: &Folder, path: &str) -> Option<String> {
    let mut folders = path.match_indices('/').map(|(end, _)| &path[..=end]);
    let is_model = |inner: &str| {
        let config = folder.read(&format!("{inner}{CONFIG}")).and_then(|bytes| Config::parse(&bytes));
        config.is_ok_and(|config| config.model_type().is_ok())
    };
    folders.find(|inner| folder.has(&format!("{inner}{ADAPTER_CONFIG}")) || is_model(inner)).map(String::from)
}

fn is_same_folder(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

pub fn read_tensors(folder: &Folder, name: &str) -> Result<Tensors> {
    match name.ends_with(".safetensors") {
        true => safetensors::read(folder.open(name)?),
        false => torch_save::read_state_dict(folder.open(name)?),
    }
}
