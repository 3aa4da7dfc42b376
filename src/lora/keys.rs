//! PEFT's tensor names, sorted into what the adapter holds for each module.

use std::collections::BTreeMap;

use crate::checkpoint::Tensors;
use crate::error::{Context, Result, bail, ensure};
use crate::tensor::Tensor;

/// Every key starts with this.
pub const ROOT: &str = "base_model.model.";

/// Parts of a key that wrap a module without being on its path.
const WRAPPERS: [&str; 7] = [
    "base_layer",
    "token_adapter",
    "modules_to_save",
    "original_module",
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
];

/// State that some variants keep for training alone.
const TRAINING_STATE: [&str; 2] = ["lora_velora_", "lora_monteclora_"];

/// What an adapter holds for one module.
#[derive(Default)]
pub struct Module {
    /// One of its keys, for messages.
    pub key: String,
    /// One pair, or one for each targeted parameter: the innermost wrapper comes first.
    pub pairs: Vec<Pair>,
    /// Whole parameters, by name.
    pub saved: BTreeMap<String, Saved>,
    /// Trained rows of the weight.
    pub tokens: Option<Tensor>,
}

pub struct Pair {
    pub a: Tensor,
    pub b: Tensor,
    pub is_embedding: bool,
    pub magnitude: Option<Tensor>,
    pub bias: Option<Tensor>,
}

pub struct Saved {
    pub tensor: Tensor,
    /// It lay under a wrapper of a module that `modules_to_save` had copied, and was not trained.
    pub is_original: bool,
}

/// The tensors of one LoRA wrapper: by PEFT's name for each, its key and value.
type Parts<'a> = BTreeMap<&'a str, (&'a str, Tensor)>;

/// The modules by their path in transformers' model.
pub fn modules(tensors: &Tensors) -> Result<BTreeMap<String, Module>> {
    let mut modules = BTreeMap::<String, Module>::new();
    let mut wrappers = BTreeMap::<(String, usize), Parts>::new();
    for (key, tensor) in tensors {
        let words: Vec<&str> = key.strip_prefix(ROOT).unwrap_or(key).split('.').collect();
        let is_marker = |word: &&str| word.starts_with("lora_") || *word == "trainable_tokens_delta";
        let at = words.iter().position(is_marker).unwrap_or(words.len() - 1);
        let (outer, word) = (&words[..at], words[at]);
        if TRAINING_STATE.iter().any(|state| word.starts_with(state)) {
            continue;
        }
        let path = module_path(outer);
        let module =
            modules.entry(path.clone()).or_insert_with(|| Module { key: key.clone(), ..Module::default() });
        if word == "trainable_tokens_delta" {
            ensure!(module.tokens.replace(tensor.clone()).is_none(), "{key} is there twice");
        } else if is_marker(&word) {
            let part = match (word, words[words.len() - 1]) {
                ("lora_B", "bias") => "lora_B.bias",
                ("lora_A" | "lora_B", "weight") => word,
                ("lora_embedding_A" | "lora_embedding_B" | "lora_magnitude_vector", _) => word,
                _ => bail!("{key} is no part of a LoRA adapter that zoo knows"; "merge it with PEFT"),
            };
            ensure!(tensor.dtype().is_float(), "{key} is {}, not a float", tensor.dtype());
            let depth = outer.iter().filter(|word| **word == "base_layer").count();
            if let Some((other, _)) =
                wrappers.entry((path, depth)).or_default().insert(part, (key, tensor.clone()))
            {
                bail!("{other} and {key} are the same factor"; "save one adapter at a time");
            }
        } else {
            let saved = Saved { tensor: tensor.clone(), is_original: outer.contains(&"original_module") };
            // With a resized vocabulary, a copied module is saved under up to three names.
            if !saved.is_original || !module.saved.contains_key(word) {
                module.saved.insert(word.to_owned(), saved);
            }
        }
    }
    for ((path, _), parts) in wrappers.into_iter().rev() {
        modules.entry(path).or_default().pairs.push(pair(parts)?);
    }
    ensure!(!modules.is_empty(), "the adapter holds no tensors"; "with ZeRO-3 or FSDP, gather it before saving");
    Ok(modules)
}

fn module_path(words: &[&str]) -> String {
    // A state dict that was saved without PEFT still has the adapter's name.
    let is_name = |at: usize| at > 0 && words[at - 1] == "modules_to_save" && words[at] == "default";
    let kept = (0..words.len()).filter(|&at| !WRAPPERS.contains(&words[at]) && !is_name(at));
    kept.map(|at| words[at]).collect::<Vec<_>>().join(".")
}

fn pair(mut parts: Parts) -> Result<Pair> {
    let key = parts.values().next().map_or("", |part| part.0);
    let is_embedding = parts.keys().any(|part| part.starts_with("lora_embedding"));
    let [a, b] = if is_embedding { ["lora_embedding_A", "lora_embedding_B"] } else { ["lora_A", "lora_B"] };
    let mut take = |part: &str| parts.remove(part).map(|(_, tensor)| tensor);
    let (magnitude, bias) = (take("lora_magnitude_vector"), take("lora_B.bias"));
    let mut factor = |part| take(part).with_context(|| format!("{key} lacks its partner {part}"));
    let pair = Pair { a: factor(a)?, b: factor(b)?, is_embedding, magnitude, bias };
    match parts.into_values().next() {
        Some((stray, _)) => bail!("{stray} stands beside the factors of an embedding"),
        None => Ok(pair),
    }
}
