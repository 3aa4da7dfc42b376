//! How the names of Megatron's modules in memory differ from the keys of `torch_dist`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use crate::error::{AddContext, Result};
use crate::mapping::{Mark, Segment, Stored};

pub const EMBEDDING: &str = "embedding.word_embeddings.weight";
const OUTPUT_LAYER: &str = "output_layer.weight";
/// Before every name of the text model, in a multimodal one.
pub const LANGUAGE_MODEL: &str = "language_model.";
/// `torch_dist` stores Gated DeltaNet's fused weights in parts, which lie in this order in memory.
pub const PARTS: [&str; 6] = ["query", "key", "value", "z", "beta", "alpha"];

/// Norms that Transformer Engine keeps in the next linear layer, and their names without it.
const UNFUSED_NORMS: [(&str, &str); 5] = [
    ("self_attention.linear_qkv.layer_norm_", "input_layernorm."),
    ("self_attention.in_proj.layer_norm_", "input_layernorm."),
    ("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."),
    ("linear_q_up_proj.layer_norm_", "q_layernorm."),
    ("linear_kv_up_proj.layer_norm_", "kv_layernorm."),
];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

static LAYER: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^((?:language_model\.)?(decoder|mtp)\.layers\.)([0-9]{1,6})(\..*)$"));
static GROUPED_EXPERT: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(.*\.experts\.)(linear_fc[12]\.(?:weight|bias))([0-9]{1,6})$"));
static SEQUENTIAL_EXPERT: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"^(.*\.experts\.)local_experts\.([0-9]{1,6})\.(.*)$"));

/// A name within a layer that pipeline stages number from 0.
pub struct InLayer<'a> {
    before: &'a str,
    pub is_mtp: bool,
    pub index: usize,
    after: &'a str,
}

impl<'a> InLayer<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (_, [before, kind, index, after]) = LAYER.captures(name)?.extract();
        Some(Self { before, is_mtp: kind == "mtp", index: index.parse().ok()?, after })
    }

    pub fn numbered(&self, index: usize) -> String {
        // From Megatron 0.17 on, this module has another name in memory than on disk.
        format!("{}{index}{}", self.before, self.after.replace(".mtp_model_layer.", ".transformer_layer."))
    }
}

/// The key that holds all experts, and which of a rank's experts this name is.
pub fn expert_of(name: &str) -> Option<(String, usize)> {
    if !name.contains(".experts.") {
        return None;
    }
    let [before, tensor, index] = match GROUPED_EXPERT.captures(name) {
        Some(found) => found.extract().1,
        None => {
            let (_, [before, index, tensor]) = SEQUENTIAL_EXPERT.captures(name)?.extract();
            [before, tensor, index]
        }
    };
    Some((format!("{before}experts.{tensor}"), index.parse().ok()?))
}

pub fn is_grouped_expert(name: &str) -> bool {
    GROUPED_EXPERT.is_match(name)
}

/// The name of the grouped GEMM's module or tensor. An expert's number goes after a tensor's.
pub fn grouped(key: &str) -> String {
    key.replace(".experts.experts.", ".experts.")
}

/// What Megatron's layers without Transformer Engine call a fused norm.
pub fn unfused(key: &str) -> Option<String> {
    let (fused, alone) = UNFUSED_NORMS.iter().find(|(fused, _)| key.contains(fused))?;
    Some(key.replace(fused, alone))
}

/// A key, cut after the list of layers that it is in.
fn after_list(key: &str) -> Option<(&str, &str)> {
    ["layers.", "_list."].iter().find_map(|list| Some(key.split_at(key.find(list)? + list.len())))
}

/// The name of one layer of a stacked key.
fn unstacked(key: &str, index: usize) -> Result<String> {
    let (list, rest) =
        after_list(key).with_context(|| format!("{key} is stacked, but in no list of layers"))?;
    Ok(format!("{list}{index}.{rest}"))
}

/// The name of an `_extra_state`, from its `KEY/shard_<position>_<grid>`. The position is that of the
/// layer in a stack, then that of the expert.
pub fn state_name(key: &str) -> Result<String> {
    let (name, shard) = key.split_once("/shard_").unwrap_or((key, ""));
    let is_stacked =
        after_list(name).is_some_and(|(_, rest)| !rest.starts_with(|c: char| c.is_ascii_digit()));
    match shard.split(['.', '_']).next().and_then(|layer| layer.parse().ok()) {
        Some(layer) if is_stacked => unstacked(name, layer),
        _ => Ok(name.into()),
    }
}

/// If this is an embedding, the name of the output layer that may be tied to it.
pub fn head_of(name: &str) -> Option<String> {
    name.strip_suffix(EMBEDDING).map(|prefix| format!("{prefix}{OUTPUT_LAYER}"))
}

/// A tensor of the whole model as its module has it, with all experts of a layer as one.
pub struct Parameter {
    /// The keys that it is stored under, end to end along the first axis, with their lengths.
    pub keys: Vec<(String, usize)>,
    /// Its place in those, if they are stacks of layers.
    pub layer: Option<usize>,
    pub experts: Option<usize>,
    /// Without those of layers and experts.
    pub axes: Vec<Vec<Segment>>,
}

/// Every parameter of a layout, by its name with the layers numbered through.
pub fn parameters(stored: BTreeMap<String, Stored>) -> Result<BTreeMap<String, Parameter>> {
    let part_of = |key: &str| PARTS.iter().position(|part| key.rsplit('.').next() == Some(part));
    let mut stored = Vec::from_iter(stored);
    stored.sort_by_key(|(key, _)| part_of(key));
    let mut all = BTreeMap::<String, Parameter>::new();
    for (key, stored) in stored {
        let name = key.rsplit_once('.').filter(|_| part_of(&key).is_some()).map_or(&*key, |(name, _)| name);
        let experts =
            stored.axes.first().and_then(|axis| axis.iter().find(|part| part.mark == Some(Mark::Ep)));
        let experts = experts.map(|part| part.len);
        let axes = &stored.axes[usize::from(experts.is_some())..];
        let rows = axes.first().map_or(0, |axis| Segment::total(axis));
        let layers = stored.stack().map_or(vec![None], |stack| (0..stack.count).map(Some).collect());
        for layer in layers {
            let name = layer.map_or_else(|| Ok(name.into()), |index| unstacked(name, index))?;
            let parameter =
                all.entry(name).or_insert(Parameter { keys: Vec::new(), layer, experts, axes: Vec::new() });
            parameter.keys.push((key.clone(), rows));
            match (parameter.axes.first_mut(), axes.first()) {
                (Some(earlier), Some(more)) => earlier.extend_from_slice(more),
                _ => parameter.axes = axes.into(),
            }
        }
    }
    Ok(all)
}
