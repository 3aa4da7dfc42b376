//! Which files of a folder are its model, for an output that is to replace that and nothing else.
//!
//! The *model* is the weights and the files that a loader reads with them, since one of those that
//! stayed would pass for the new model's. A folder that a training run needs as it is, is refused.

use std::path::Path;

use serde::Deserialize;

use super::file_names::Names;
use super::hf::{self, Folder, MODEL_INDEX, is_diffusers_weights};
use super::megatron::TRACKER;
use crate::engine::{Belonging, Entry, Plan, Replaceable, Replacement, list, shown};
use crate::error::{Result, ensure};
use crate::option::FORCE;

const RELEASE: &str = "release";

// The name of a folder ends in a slash.

/// The weights of a Hugging Face model or of an adapter.
static WEIGHTS: Names =
    Names::new(r"(model|pytorch_model|adapter_model) (-\d+-of-\d+)? \.(safetensors|bin) (\.index\.json)?");
static PADDLE_WEIGHTS: Names = Names::new(r"\d+\.metadata | \d+_\d+\.(distcp|safetensors)");
/// What transformers, PEFT, sentence-transformers, the engines and Megatron read beside the weights.
static LOADED: Names = Names::new(
    r"(adapter_|generation_|tokenizer_|(video_)?preprocessor_|processor_|sentence_bert_)?config\.json
    | (hf_quant|quant|quantize|quantization)_config\.json | recipe\.yaml
    | (tokenizer|special_tokens_map|added_tokens|vocab|tekken|modules|config_sentence_transformers)\.json
    | (tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model | (vocab|merges)\.txt | .*\.tiktoken
    | chat_template\.(jinja|json) | additional_chat_templates/
    | \.weight_sync/ | zoo-origin\.json | latest_checkpointed_iteration\.txt | latest_train_state\.pt",
);
/// What Megatron reads in the folder of one save.
static IN_SAVE: Names = Names::new(
    r"__\d+_\d+\.distcp | \.metadata | metadata\.json | common\.pt | train_state\.pt | run_config\.yaml
    | model_optim_rng\.pt | (mp_rank_[\d_]+|origin|modelopt_state)/",
);
/// What a run resumes from, and would resume from wrongly beside other weights or another tracker.
static RUN_STATE: Names = Names::new(
    r"(iter_\d+|mp_rank_[\d_]+|global_step_?\d+|optimizer_state|master_weight)/ | __\d+_\d+\.distcp
    | (optimizer|scheduler|rng_state(_\d+)?)\.(pt|pth|bin|safetensors)",
);

/// Whether a loader reads a file of this name, if it lies in a checkpoint's folder.
pub fn is_loaded(name: &str) -> bool {
    [&WEIGHTS, &PADDLE_WEIGHTS, &LOADED, &IN_SAVE].iter().any(|names| names.is_match(name))
        || is_diffusers_weights(name)
}

/// The folders that sentence-transformers' `modules.json` lists, such as `2_Dense`. None if it cannot be read.
fn listed_modules(root: &Path) -> Vec<String> {
    #[derive(Deserialize)]
    struct Module {
        path: String,
    }
    let text = Folder::from(root).read("modules.json").unwrap_or_default();
    let modules: Option<Vec<Module>> = serde_json::from_slice(&text).ok();
    modules.into_iter().flatten().map(|module| module.path).collect()
}

/// The names at the top that belong to a diffusion model: a pipeline's components, or one component's weights.
fn of_diffusion_model(root: &Path) -> Vec<String> {
    let folder = Folder::from(root);
    if let Some(components) = hf::components(&folder).ok().filter(|components| !components.is_empty()) {
        return components.keys().map(|name| format!("{name}/")).chain([MODEL_INDEX.into()]).collect();
    }
    let mut names = folder.names().unwrap_or_default();
    let is_component = hf::read_config(&folder).is_ok_and(|config| config.is_diffusers());
    names.retain(|name| is_component && is_diffusers_weights(name));
    names
}

/// The folder in which zoo has put a Megatron checkpoint's weights. A run's saves carry no origin.
fn own_save(root: &Path) -> &'static str {
    let first = super::bridge::FOLDER.trim_end_matches('/');
    if root.join(first).join("origin/zoo-origin.json").exists() { first } else { RELEASE }
}

/// What an output may replace.
pub struct ModelFiles;

impl Replaceable for ModelFiles {
    fn check(&self, folder: &Path, name: &str) -> Result<()> {
        let top = list(folder, Path::new(""))?;
        let has = |wanted: &str| top.iter().any(|entry| entry.name == wanted);
        let has_any = |names: &Names| top.iter().any(|entry| names.is_match(&entry.name));
        let save = format!("{}/", own_save(folder));
        let state: Vec<&Entry> =
            top.iter().filter(|entry| RUN_STATE.is_match(&entry.name) && entry.name != save).collect();
        ensure!(
            state.is_empty(),
            "{name} already exists and holds what a training run saved ({}), so even {FORCE} will not replace it",
            shown(state);
            "choose another folder, or remove it yourself"
        );
        // Without a config, Paddle's files may be an optimizer's.
        let is_model = has_any(&WEIGHTS)
            || !of_diffusion_model(folder).is_empty()
            || (has(TRACKER) && has(&save))
            || (has_any(&PADDLE_WEIGHTS) && has("config.json"));
        ensure!(
            is_model,
            "{name} already exists and does not look like a checkpoint, so even {FORCE} will not replace it";
            "choose another folder, or remove it yourself"
        );
        Ok(())
    }

    fn sort(&self, folder: &Path, plan: &Plan, name: &str) -> Result<Replacement> {
        let (modules, of_diffusion) = (listed_modules(folder), of_diffusion_model(folder));
        let has_tracker = folder.join(TRACKER).symlink_metadata().is_ok();
        let save = Path::new(own_save(folder));
        let role = |entry: &Entry| {
            let (name, above) = (entry.name.as_str(), entry.path.parent());
            let is_model = match above == Some(Path::new("")) {
                true => {
                    [&WEIGHTS, &PADDLE_WEIGHTS, &LOADED].iter().any(|names| names.is_match(name))
                        || modules.iter().any(|module| name.strip_suffix('/') == Some(module))
                        || of_diffusion.iter().any(|own| own == name)
                }
                false => above == Some(save) && IN_SAVE.is_match(name),
            };
            match is_model {
                true => Belonging::Model,
                false if has_tracker && entry.path == save => Belonging::Mixed,
                false => Belonging::Other,
            }
        };
        let sorted = Replacement::of(folder, plan, &role)?;
        let is_adapter = |path: &Path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"adapter_model"))
        };
        ensure!(
            !sorted.goes.iter().any(|entry| is_adapter(&entry.path)) || plan.files.iter().any(|file| is_adapter(Path::new(&file.path))),
            "{name} holds an adapter, and the output has none to take its place";
            "choose another folder, or move the adapter away"
        );
        // Engines load every safetensors file of a folder that has no index.
        let is_stray =
            |entry: &&Entry| entry.path == Path::new(&entry.name) && entry.name.ends_with(".safetensors");
        let strays: Vec<&Entry> = sorted.stays.iter().filter(is_stray).collect();
        ensure!(
            strays.is_empty(),
            "{name} holds weights beside its model ({}), which would pass for the new model's", shown(strays);
            "move them out of that folder, or remove them"
        );
        Ok(sorted)
    }
}
