//! PEFT's tensor names, sorted into what the adapter holds for each module.

use std::collections::BTreeMap;

use super::vocabulary::same_values;
use crate::checkpoint::Tensors;
use crate::error::{AddContext, Result, bail, ensure};
use crate::tensor::{Region, Tensor};

/// Every key starts with this.
pub const ROOT: &str = "base_model.model.";

/// The level that torch.compile adds.
const COMPILED: &str = "_orig_mod";

/// Parts of a key that wrap a module without being on its path.
const WRAPPERS: [&str; 7] = [
    "base_layer",
    "token_adapter",
    "modules_to_save",
    "original_module",
    COMPILED,
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
];

/// Despite its name, it holds the rows themselves.
const TRAINED_ROWS: &str = "trainable_tokens_delta";

/// State that some variants keep for training alone.
const TRAINING_STATE: [&str; 2] = ["lora_velora_", "lora_monteclora_"];

/// What an adapter holds for one module.
#[derive(Default)]
pub struct AdaptedModule {
    /// One of its keys, for messages.
    pub key: String,
    /// Its name in the base's checkpoint. Empty until the base has been searched.
    pub name: String,
    /// Its path within the model that PEFT wrapped, which is what the config's patterns match.
    pub path: String,
    /// The same with `_orig_mod` kept, as PEFT saw it if torch.compile wrapped the base first.
    pub compiled_path: String,
    /// One pair, or one for each targeted parameter: the innermost wrapper comes first.
    pub pairs: Vec<Pair>,
    /// Whole parameters, by name.
    pub whole: BTreeMap<String, Whole>,
    /// Trained rows of the weight.
    pub tokens: Option<Tensor>,
}

impl AdaptedModule {
    /// The one whose weight has this name in the checkpoint.
    pub fn of_weight<'a>(targets: &'a [Self], weight: &str) -> Option<&'a Self> {
        targets.iter().find(|target| weight.strip_suffix(".weight") == Some(&target.name))
    }
}

/// The two factors of a low-rank change, and what comes with them.
pub struct Pair {
    pub a: Tensor,
    pub b: Tensor,
    pub is_embedding: bool,
    pub magnitude: Option<Tensor>,
    pub bias: Option<Tensor>,
}

impl Pair {
    pub fn check_shapes(&self, a: &[usize], b: &[usize], rank: usize) -> Result<()> {
        ensure!(
            self.a.shape() == a && self.b.shape() == b,
            "its factors have the shapes {:?} and {:?}, and the base at rank {rank} needs {a:?} and {b:?}",
            self.a.shape(), self.b.shape();
            "check that this is the base it was trained on, and r and rank_pattern in adapter_config.json"
        );
        Ok(())
    }

    /// The pair for the first or the second half of the outputs.
    pub fn half(&self, index: usize) -> Result<Self> {
        let half = |all: &Tensor| {
            let rows = all.shape().first().copied().filter(|rows| rows.is_multiple_of(2));
            let rows = rows.with_context(|| format!("{all:?} has no two halves for gate and up"))? / 2;
            all.slice(0, index * rows..(index + 1) * rows)
        };
        Ok(Self {
            a: self.a.clone(),
            b: half(&self.b)?,
            is_embedding: self.is_embedding,
            magnitude: self.magnitude.as_ref().map(half).transpose()?,
            bias: self.bias.as_ref().map(half).transpose()?,
        })
    }

    /// Whether either factor is all zeros.
    pub fn is_zero(&self) -> Result<bool> {
        Ok(is_zero(&self.b)? || is_zero(&self.a)?)
    }
}

/// Reads a batch at a time, as the factor of a layer's experts can have 40 million values.
fn is_zero(factor: &Tensor) -> Result<bool> {
    const BATCH: usize = 1 << 16;
    for first in (0..factor.elements()).step_by(BATCH) {
        for region in Region::covering(factor.shape(), first..factor.elements().min(first + BATCH)) {
            if factor.crop(&region)?.to_f32()?.iter().any(|&value| value != 0.0) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// A parameter that was saved whole.
pub struct Whole {
    pub tensor: Tensor,
    /// It lay under a wrapper of a module that `modules_to_save` had copied, and was not trained.
    pub is_original: bool,
    /// It comes from a file beside the adapter's own.
    pub is_beside: bool,
}

/// A tensor of a LoRA wrapper.
struct Part<'a> {
    /// PEFT's name for it, such as `lora_A`.
    name: &'a str,
    key: &'a str,
    tensor: &'a Tensor,
}

/// The modules by their path in the model that was trained.
pub fn modules(tensors: &Tensors) -> Result<BTreeMap<String, AdaptedModule>> {
    let mut modules = BTreeMap::<String, AdaptedModule>::new();
    // By the module's path, and by how many other wrappers lie around this one.
    let mut wrappers = BTreeMap::<(String, usize), Vec<Part>>::new();
    for (key, tensor) in tensors {
        let words: Vec<&str> = key.split('.').collect();
        let is_marker = |word: &&str| word.starts_with("lora_") || *word == TRAINED_ROWS;
        let at = words.iter().position(is_marker).unwrap_or(words.len() - 1);
        let (outer, word) = (&words[..at], words[at]);
        if TRAINING_STATE.iter().any(|state| word.starts_with(state)) {
            continue;
        }
        let (around, within) = around_and_within_peft(outer);
        let path = module_path(if around.iter().all(is_outer_wrapper) { within } else { outer }, false);
        let module = modules.entry(path.clone()).or_insert_with(|| AdaptedModule {
            key: key.clone(),
            path: module_path(within, false),
            compiled_path: module_path(within, true),
            ..AdaptedModule::default()
        });
        if word == TRAINED_ROWS {
            ensure!(module.tokens.replace(tensor.clone()).is_none(), "{key} is there twice");
        } else if is_marker(&word) {
            let Some(part) = part_name(word, words[words.len() - 1]) else {
                bail!("{key} is no part of a LoRA adapter that zoo knows"; "merge it with PEFT");
            };
            ensure!(tensor.dtype().is_float(), "{key} is {}, not a float", tensor.dtype());
            let depth = outer.iter().filter(|word| **word == "base_layer").count();
            let parts = wrappers.entry((path, depth)).or_insert_with(|| Vec::with_capacity(2));
            if let Some(other) = parts.iter().find(|other| other.name == part) {
                bail!("{} and {key} are the same factor", other.key; "save one adapter at a time");
            }
            parts.push(Part { name: part, key, tensor });
        } else {
            let whole = Whole {
                tensor: tensor.clone(),
                is_original: outer.contains(&"original_module"),
                is_beside: false,
            };
            // With a resized vocabulary, a copied module is saved under up to three names.
            if !whole.is_original || !module.whole.contains_key(word) {
                module.whole.insert(word.to_owned(), whole);
            }
        }
    }
    for ((path, _), parts) in wrappers.into_iter().rev() {
        let pairs = &mut modules.entry(path).or_default().pairs;
        pairs.reserve_exact(1);
        pairs.push(pair(parts)?);
    }
    ensure!(!modules.is_empty(), "the adapter holds no tensors"; "with ZeRO-3 or FSDP, gather it before saving");
    Ok(modules)
}

/// The parameters that an adapter holds whole for a module at the top of the model, such as `score.weight`.
pub fn whole_module(tensors: &Tensors, module: &str) -> Result<Tensors> {
    let mut candidates = tensors.clone();
    candidates.retain(|key, _| key.split('.').any(|word| word == module));
    if candidates.is_empty() {
        return Ok(candidates);
    }
    let whole = modules(&candidates)?.remove(module).map(|found| found.whole).unwrap_or_default();
    Ok(whole.into_iter().map(|(name, saved)| (format!("{module}.{name}"), saved.tensor)).collect())
}

/// Adds the modules of a file that lies beside an adapter's own.
pub fn add_whole(targets: &mut Vec<AdaptedModule>, beside: Vec<AdaptedModule>) -> Result<()> {
    let places: BTreeMap<String, usize> = targets.iter().map(|target| target.name.clone()).zip(0..).collect();
    for mut target in beside {
        ensure!(
            target.pairs.is_empty() && target.tokens.is_none(),
            "{} is a part of an adapter, and only whole tensors are read from this file",
            target.key
        );
        let whole = std::mem::take(&mut target.whole);
        let place = places.get(&target.name).copied().unwrap_or_else(|| {
            targets.push(target);
            targets.len() - 1
        });
        let AdaptedModule { name, whole: known, .. } = &mut targets[place];
        for (parameter, saved) in whole {
            // `modules_to_save` may leave both a trained copy and the untrained original. The copy wins.
            match known.get(&parameter) {
                Some(_) if saved.is_original => {}
                Some(other) if !other.is_original => {
                    ensure!(
                        same_values(&other.tensor, &saved.tensor)?,
                        "its {name}.{parameter} differs from the one in another of the adapter's files";
                        "remove the one that is out of date"
                    );
                }
                _ => drop(known.insert(parameter, Whole { is_beside: true, ..saved })),
            }
        }
    }
    Ok(())
}

/// Which of a wrapper's tensors a key is, by its word that starts with `lora_` and its last one.
fn part_name<'a>(marker: &'a str, last: &str) -> Option<&'a str> {
    match (marker, last) {
        ("lora_B", "bias") => Some("lora_B.bias"),
        ("lora_A" | "lora_B", "weight") => Some(marker),
        ("lora_embedding_A" | "lora_embedding_B" | "lora_magnitude_vector", _) => Some(marker),
        _ => None,
    }
}

/// The levels before and after [`ROOT`]. Whatever wraps PEFT's model comes before, and PEFT never sees it.
fn around_and_within_peft<'a>(words: &'a [&'a str]) -> (&'a [&'a str], &'a [&'a str]) {
    let levels: Vec<usize> = (0..words.len()).filter(|&at| !WRAPPERS.contains(&words[at])).collect();
    match levels.windows(2).find(|at| [words[at[0]], words[at[1]]] == ["base_model", "model"]) {
        Some(at) => (&words[..at[0]], &words[at[1] + 1..]),
        None => (&[], words),
    }
}

/// `module` is the level that DistributedDataParallel and DeepSpeed add.
fn is_outer_wrapper(word: &&str) -> bool {
    WRAPPERS.contains(word) || *word == "module"
}

fn module_path(words: &[&str], as_compiled: bool) -> String {
    let is_wrapper = |word| WRAPPERS.contains(&word) && !(as_compiled && word == COMPILED);
    // A state dict that was saved without PEFT still has the adapter's name.
    let is_name = |at: usize| at > 0 && words[at - 1] == "modules_to_save" && words[at] == "default";
    let kept = (0..words.len()).filter(|&at| !is_wrapper(words[at]) && !is_name(at));
    kept.map(|at| words[at]).collect::<Vec<_>>().join(".")
}

fn pair(mut parts: Vec<Part>) -> Result<Pair> {
    let key = parts.first().map_or("", |part| part.key);
    let is_embedding = parts.iter().any(|part| part.name.starts_with("lora_embedding"));
    let [a, b] = if is_embedding { ["lora_embedding_A", "lora_embedding_B"] } else { ["lora_A", "lora_B"] };
    let mut take =
        |name: &str| parts.extract_if(.., |part| part.name == name).next().map(|part| part.tensor.clone());
    let (magnitude, bias) = (take("lora_magnitude_vector"), take("lora_B.bias"));
    let mut factor = |part| take(part).with_context(|| format!("{key} lacks its partner {part}"));
    let pair = Pair { a: factor(a)?, b: factor(b)?, is_embedding, magnitude, bias };
    match parts.first() {
        Some(stray) => bail!("{} stands beside the factors of an embedding", stray.key),
        None => Ok(pair),
    }
}
