//! What `torch_dist` makes of the modules' names: stacks of layers, and `_extra_state` objects.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Run;
use super::beside_mamba::BESIDE_MAMBA;
use super::hybrid::is_hybrid;
use super::scaled_layers::{is_of_one_kind, plain_modules};
use super::spec::Spec;
use crate::checkpoint::Tensors;
use crate::config::as_integer;
use crate::error::{Error, Result};
use crate::model::hf::is_vision;

const LAYERS: &str = "decoder.layers.";
/// Parts of the names of modules that are not Transformer Engine's, and so have no `_extra_state`.
const STATELESS: &[&str] = &[
    "word_embeddings",
    "output_layer",
    ".router",
    "_hyper_connection.",
    ".final_norm.",
    ".per_layer_embedding.",
    ".conv1d",
    ".mapping_proj",
    ".mamba_mixer.norm",
    ".mixer.norm",
    ".linear_attn.",
    "self_attention.input_layernorm",
    "self_attention.compressor.",
    "self_attention.indexer.compressor.",
];

/// What stands before and after the missing layer number, in the key of a stack of decoder layers.
fn stacked(key: &str) -> Option<(&str, &str)> {
    let (before, after) = key.split_once(LAYERS).filter(|_| !is_vision(key))?;
    (!after.starts_with(|c: char| c.is_ascii_digit())).then_some((before, after))
}

pub fn has_stacks(tensors: &Tensors) -> bool {
    tensors.keys().any(|key| stacked(key).is_some())
}

/// The tensors with a key for each of `count` layers.
pub(super) fn by_layer(tensors: &Tensors, count: usize) -> Result<Tensors> {
    let (mut all, has_stacks) = (Tensors::new(), has_stacks(tensors));
    for (key, tensor) in tensors {
        let Some((before, after)) = stacked(key) else {
            if has_stacks && key.contains(LAYERS) && !is_vision(key) {
                return Err(Error::damaged(format!("{key} is one layer's, but the other keys hold stacks")));
            }
            all.insert(key.clone(), tensor.clone());
            continue;
        };
        if is_of_one_kind(key) {
            all.insert(key.clone(), tensor.clone());
            continue;
        }
        if tensor.shape().first() != Some(&count) {
            return Err(Error::damaged(format!("{key} is {tensor:?}, but num_layers is {count}")));
        }
        for layer in 0..count {
            all.insert(format!("{before}{LAYERS}{layer}.{after}"), tensor.select(0, layer)?);
        }
    }
    Ok(all)
}

/// The modules that have an `_extra_state` on account of one tensor.
fn stateful(key: &str, all: &Tensors) -> Vec<String> {
    // Besides `weight`, there are `weight.query` for a part, and `weight3` for a rank's expert.
    let module = key.rsplit_once(".weight").map(|(module, _)| module);
    let has_state = |module: &&str| !is_vision(key) && !STATELESS.iter().any(|part| module.contains(part));
    let Some(module) = module.filter(has_state) else { return Vec::new() };
    // Compressed attention has a core of its own.
    let is_usual = |core: &String| !all.contains_key(&format!("{core}.attn_sink"));
    let attention = module.strip_suffix("linear_proj").map(|parent| format!("{parent}core_attention"));
    let attention = attention.filter(is_usual);
    [module.to_owned()].into_iter().chain(attention).collect()
}

/// The objects that Transformer Engine's modules ask `torch_dist` for, where the language model has these tensors.
pub fn extra_states(tensors: &Tensors) -> BTreeSet<String> {
    let (mut states, is_plain) = (BTreeSet::new(), plain_modules(tensors));
    for (key, tensor) in tensors {
        let axes = usize::from(stacked(key).is_some()) + usize::from(key.contains(".experts.experts."));
        let shards = shards(tensor.shape().get(..axes).unwrap_or_default());
        for module in stateful(key, tensors).into_iter().filter(|module| !is_plain(module)) {
            states.extend(shards.iter().map(|shard| format!("{module}._extra_state/shard_{shard}")));
        }
    }
    states
}

/// The same for the state dict of one rank.
pub fn rank_states(tensors: &Tensors) -> BTreeSet<String> {
    let is_plain = plain_modules(tensors);
    let modules = tensors.keys().flat_map(|key| stateful(key, tensors)).filter(|module| !is_plain(module));
    modules.map(|module| format!("{module}._extra_state")).collect()
}

/// Each place in a grid of layers and experts, as `PLACE_GRID`.
fn shards(grid: &[usize]) -> Vec<String> {
    match *grid {
        [count] => (0..count).map(|index| format!("{index}_{count}")).collect(),
        [layers, experts] => {
            let of_layer =
                |layer| (0..experts).map(move |expert| format!("{layer}.{expert}_{layers}.{experts}"));
            (0..layers).flat_map(of_layer).collect()
        }
        _ => vec!["0_1".into()],
    }
}

impl Run<'_> {
    /// Whether it asks `torch_dist` for stacks of layers. None if that depends on an unknown spec.
    pub fn stacks_layers(&self) -> Result<Option<bool>> {
        let spec = Spec::name(&self.args)?.map_or(Some(Spec::default()), |name| Spec::find(&name));
        // Any list counts, even one of like layers.
        let is_mixed = |value: &Value| value.is_array() || as_integer(value).is_some_and(|period| period > 1);
        let mixed = ["moe_layer_freq", "linear_attention_freq"]
            .iter()
            .any(|key| self.args.get(key).is_some_and(is_mixed));
        let has_own_stack = is_hybrid(&self.args) || self.args.is_set(BESIDE_MAMBA)?;
        Ok(spec.map(|spec| !mixed && !has_own_stack && spec.delta_net.is_none()))
    }
}
