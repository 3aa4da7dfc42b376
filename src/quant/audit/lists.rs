//! Whether loaders will quantize exactly the modules that are stored quantized.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Faults;
use crate::checkpoint::module_of;
use crate::error::Result;
use crate::quant::modelopt;
use crate::quant::skip::{KEYS, LINEAR, Targets, is_compressed_tensors};
use crate::quant::{Engine, Loaders, Quantization, QuantizedWeight, SkipList};

/// The kinds of modules that a loader may quantize.
#[derive(Clone, Copy, PartialEq)]
pub enum Module {
    /// A linear layer that every loader quantizes, unless it is told not to.
    Linear,
    /// One that transformers quantizes and serving engines may not: the head, a gate, a tower's layer.
    Minor,
    /// One that transformers keeps in f32 of its own accord, except under compressed-tensors.
    Widened,
    Embedding,
    /// The projection of keys, whose parent holds the scales of the cache.
    Keys,
}

/// By the names of their weights. A tied head is among them, though it has no tensor.
pub type Modules<'a> = BTreeMap<&'a str, Module>;

/// The class by which compressed-tensors' targets may name the module of a weight.
pub fn class_of(weight: &str, modules: &Modules) -> &'static str {
    if modules.get(weight) == Some(&Module::Embedding) { "Embedding" } else { LINEAR }
}

/// The names under which a loader may meet a module. Stacked experts are loaded one by one.
fn names_of(module: &str, loaders: &Loaders) -> impl Iterator<Item = String> {
    let first_expert = module.ends_with("experts").then(|| format!("{module}.0.down_proj"));
    [module.to_owned()].into_iter().chain(first_expert).chain(loaders.loaded_names(module))
}

/// The names by which a target may mean a module. Some releases have only vLLM's.
pub fn targeted_names(module: &str, loaders: &Loaders) -> impl Iterator<Item = String> {
    names_of(module, loaders).chain([loaders.engine_name(Engine::Vllm, module)])
}

/// A skip list, and how its reader treats it.
struct Reader {
    key: &'static str,
    list: SkipList,
    /// Whether it quantizes every linear layer that is not listed, as transformers does.
    takes_all: bool,
}

/// transformers reads `modules_to_not_convert` first, and vLLM `ignored_layers`. Each falls back on the other.
fn readers(block: &Value, subject: &str) -> Result<Vec<Reader>> {
    let [ignore, usual, older] = KEYS;
    let reader =
        |key, takes_all| SkipList::of_keys(block, vec![key]).map(|list| Reader { key, list, takes_all });
    let has_older = block[older].as_array().is_some_and(|entries| !entries.is_empty());
    Ok(match (block[usual].is_array(), has_older) {
        _ if is_compressed_tensors(block) => vec![reader(ignore, true)?],
        _ if modelopt::is_modelopt(block) => {
            vec![Reader {
                key: modelopt::LISTS[usize::from(subject != modelopt::FILE)],
                ..reader(older, false)?
            }]
        }
        (true, true) if block[usual] != block[older] => vec![reader(usual, true)?, reader(older, false)?],
        (true, _) => vec![reader(usual, true)?],
        // With no list at all, transformers skips the head by itself.
        (false, _) => vec![reader(older, block[older].is_array())?],
    })
}

pub fn check(quantization: &Quantization, modules: &Modules, faults: &mut Faults) -> Result<()> {
    let (block, subject) = (&quantization.declaration.block, quantization.declaration.subject);
    let (targets, loaders) = (Targets::of(block)?, &quantization.loaders);
    let (compressed_tensors, only_experts) = (is_compressed_tensors(block), block["quant_method"] == "mxfp4");
    for Reader { key, list, takes_all } in readers(block, subject)? {
        let is_skipped = |name: &str| {
            // transformers meets a stack such as `moe.gate_proj.weight` only within its module of experts.
            let is_stack =
                |weight: &QuantizedWeight| name.ends_with(".weight") && weight.values.shape().len() == 3;
            let loosely = takes_all && !quantization.weights.get(name).is_some_and(is_stack);
            let is_listed = |module: String| list.skips(&module) || (loosely && list.skips_loosely(&module));
            names_of(module_of(name), loaders).any(is_listed)
                || (compressed_tensors && list.entries.contains(class_of(name, modules)))
        };
        let is_target = |name: &str| {
            targeted_names(module_of(name), loaders)
                .any(|module| targets.include(&module, class_of(name, modules)))
        };
        for (name, _) in quantization.declared_weights() {
            if is_skipped(name) {
                faults.add(name, format!("stored quantized, but {subject} skips them in {key}"));
            } else if !is_target(name) {
                let fault =
                    format!("stored quantized, but no group of {subject} has weights and targets for them");
                faults.add(name, fault);
            }
        }
        for (name, module) in modules.iter().filter(|(name, _)| !quantization.weights.contains_key(**name)) {
            let is_expected = match module {
                _ if only_experts => *module == Module::Linear && loaders.experts_of(name).is_some(),
                Module::Linear | Module::Keys => true,
                Module::Minor => takes_all,
                Module::Widened | Module::Embedding => compressed_tensors,
            };
            if is_expected && is_target(name) && !is_skipped(name) && !loaders.may_be_unlisted(name) {
                let key = if block[key].is_null() && key == KEYS[2] { KEYS[1] } else { key };
                faults
                    .add(name, format!("stored unquantized, but missing from {subject}'s skip list, {key}"));
            }
        }
    }
    Ok(())
}
