//! What zoo knows of Megatron's command line: the flags that shape a model, their defaults and spellings.

use serde_json::Value;

use self::When::*;
use crate::config::as_integer;
use crate::mapping::{Flags, LayerKeys};

pub const SPEC: &str = "--spec";
pub const MOE_LAYERS: &str = "--moe-layer-freq";
pub const LINEAR_LAYERS: &str = "--linear-attention-freq";
pub const WINDOW_LAYERS: &str = "--window-attn-skip-freq";
/// Bounds the lists that have an item for each layer.
pub const MAX_LAYERS: usize = 1 << 16;

/// The models in which a flag has an effect.
#[derive(Clone, Copy, PartialEq)]
pub enum When {
    Always,
    /// It does not concern the weights or what is computed from them, or is checked apart.
    Never,
    DenseLayers,
    PlainAttention,
    LatentAttention,
    Windows,
    Llama3,
    Yarn,
    /// YaRN in either kind of attention, with a factor above 1.
    Stretched,
    Experts,
    SoftmaxRouter,
    SharedExpert,
    DeltaNet,
    Indexer,
}

pub struct Known {
    pub flag: &'static str,
    pub meaning: &'static str,
    /// As JSON. That of a switch is `false`.
    pub(super) default: &'static str,
    pub when: When,
}

const fn value(flag: &'static str, default: &'static str, when: When, meaning: &'static str) -> Known {
    Known { flag, meaning, default, when }
}

const fn switch(flag: &'static str, when: When, meaning: &'static str) -> Known {
    value(flag, "false", when, meaning)
}

pub const KNOWN: &[Known] = &[
    value(SPEC, "null", Never, "layer spec"),
    value("--num-layers", "null", Always, "layers"),
    value("--hidden-size", "null", Always, "hidden size"),
    value("--ffn-hidden-size", "null", DenseLayers, "width of the MLP"),
    value("--num-attention-heads", "null", Always, "attention heads"),
    switch("--group-query-attention", Always, "fewer KV heads than query heads"),
    value("--num-query-groups", "1", Always, "KV heads"),
    value("--kv-channels", "null", PlainAttention, "head size"),
    value("--vocab-size", "null", Always, "vocabulary"),
    value("--max-position-embeddings", "null", Never, "longest sequence"),
    switch("--untie-embeddings-and-output-weights", Always, "untied output layer"),
    switch("--swiglu", Always, "gated SiLU"),
    switch("--quick-geglu", Always, "gated quick GELU"),
    switch("--openai-gelu", Always, "another activation"),
    switch("--squared-relu", Always, "another activation"),
    value("--glu-linear-offset", "0", Always, "offset in the gated activation"),
    value("--activation-func-clamp-value", "null", Always, "limit in the gated activation"),
    switch("--disable-bias-linear", Always, "linear layers without biases"),
    switch("--add-qkv-bias", PlainAttention, "biases on QKV"),
    switch("--qk-layernorm", Always, "norms on queries and keys"),
    switch("--qk-l2-norm", Always, "L2 norms on queries and keys"),
    value("--normalization", "\"LayerNorm\"", Always, "kind of norm"),
    value("--norm-epsilon", "1e-5", Always, "norm epsilon"),
    switch("--apply-layernorm-1p", Always, "zero-centred norms"),
    switch("--apply-residual-connection-post-layernorm", Always, "residuals after the norms"),
    switch("--post-self-attn-layernorm", Always, "norm after attention"),
    switch("--post-mlp-layernorm", Always, "norm after the MLP"),
    switch("--attention-output-gate", Always, "gated attention"),
    value("--softmax-type", "\"vanilla\"", Always, "attention sinks"),
    value("--window-size", "null", Always, "sliding window"),
    value(WINDOW_LAYERS, "null", Windows, "layers with the window"),
    value("--position-embedding-type", "\"learned_absolute\"", Always, "kind of positions"),
    value("--mrope-section", "null", Never, "sections of M-RoPE"),
    value("--rotary-base", "10000", Always, "RoPE base"),
    value("--rotary-percent", "1", PlainAttention, "rotated share of a head"),
    switch("--rotary-interleaved", Always, "RoPE on neighbouring pairs"),
    value("--no-rope-freq", "null", Always, "layers without RoPE"),
    switch("--no-rope-fusion", Never, "RoPE kernel"),
    value("--rotary-seq-len-interpolation-factor", "1", PlainAttention, "linear RoPE scaling"),
    switch("--use-rope-scaling", PlainAttention, "Llama 3's RoPE scaling"),
    value("--rope-scaling-factor", "8", Llama3, "factor of Llama 3's RoPE scaling"),
    value("--rotary-scaling-factor", "1", Stretched, "YaRN's factor"),
    value("--mscale", "1", Stretched, "YaRN's mscale"),
    value("--mscale-all-dim", "0", Stretched, "YaRN's mscale_all_dim"),
    value("--yarn-original-max-position-embeddings", "4096", Yarn, "YaRN's original length"),
    value("--yarn-beta-fast", "32", Yarn, "YaRN's beta_fast"),
    value("--yarn-beta-slow", "1", Yarn, "YaRN's beta_slow"),
    switch("--no-yarn-correction-range-round-to-int", Yarn, "YaRN without truncation"),
    switch("--multi-latent-attention", Always, "latent attention"),
    value("--q-lora-rank", "null", LatentAttention, "rank of the queries"),
    value("--kv-lora-rank", "32", LatentAttention, "rank of the keys and values"),
    value("--qk-head-dim", "128", LatentAttention, "unrotated part of a head"),
    value("--qk-pos-emb-head-dim", "64", LatentAttention, "rotated part of a head"),
    value("--v-head-dim", "128", LatentAttention, "size of a value head"),
    switch("--enable-experimental", Never, "experimental features"),
    value("--experimental-attention-variant", "null", Always, "kind of attention"),
    value(LINEAR_LAYERS, "null", DeltaNet, "layers of linear attention"),
    value("--linear-conv-kernel-dim", "4", DeltaNet, "linear attention's kernel"),
    value("--linear-key-head-dim", "128", DeltaNet, "size of linear attention's key heads"),
    value("--linear-value-head-dim", "128", DeltaNet, "size of linear attention's value heads"),
    value("--linear-num-key-heads", "16", DeltaNet, "linear attention's key heads"),
    value("--linear-num-value-heads", "32", DeltaNet, "linear attention's value heads"),
    value("--dsa-indexer-n-heads", "null", Indexer, "the indexer's heads"),
    value("--dsa-indexer-head-dim", "null", Indexer, "size of the indexer's heads"),
    value("--dsa-indexer-topk", "null", Indexer, "tokens that the indexer picks"),
    value("--dsa-indexer-topk-freq", "1", Indexer, "period of the layers with an indexer"),
    value("--dsa-indexer-skip-topk-offset", "0", Indexer, "offset of the layers with an indexer"),
    switch("--dsa-indexer-rope-interleaved", Indexer, "the indexer's RoPE on neighbouring pairs"),
    value("--dsa-indexer-k-norm-epsilon", "null", Indexer, "the indexer's norm epsilon"),
    value("--num-experts", "null", Always, "experts"),
    value("--moe-ffn-hidden-size", "null", Experts, "width of an expert"),
    value(MOE_LAYERS, "1", Experts, "layers with experts"),
    value("--moe-router-topk", "2", Experts, "experts for each token"),
    value("--moe-router-score-function", "\"softmax\"", Experts, "router scores"),
    switch("--moe-router-pre-softmax", SoftmaxRouter, "router weights that are not normalised"),
    switch("--moe-router-enable-expert-bias", Experts, "expert bias"),
    value("--moe-router-num-groups", "null", Experts, "groups of experts"),
    value("--moe-router-group-topk", "null", Experts, "groups for each token"),
    value("--moe-router-topk-scaling-factor", "1", Experts, "scale of the router weights"),
    value("--moe-router-dtype", "null", Never, "the router's precision"),
    value("--moe-shared-expert-intermediate-size", "null", Experts, "width of the shared expert"),
    switch("--moe-shared-expert-gate", SharedExpert, "gate on the shared expert"),
    switch("--moe-apply-probs-on-input", Experts, "router weights before the experts"),
    value("--moe-latent-size", "null", Experts, "latent experts"),
    switch("--moe-grouped-gemm", Never, "expert kernel"),
    value("--mtp-num-layers", "null", Never, "MTP layers"),
    switch("--mtp-use-repeated-layer", Always, "one MTP layer for all depths"),
];

/// Spellings under which some versions save a flag's value, and that flag.
pub const RENAMED: [(&str, &str); 2] =
    [("--layernorm-epsilon", "--norm-epsilon"), ("--layernorm-zero-centered-gamma", "--apply-layernorm-1p")];

/// All other spellings, and the flag that each is.
pub const ALIASES: [(&str, &str); 3] = [RENAMED[0], RENAMED[1], ("--encoder-num-layers", "--num-layers")];

/// The switches that turn a field of the saved `args` off.
pub const NEGATIONS: [(&str, &str); 3] = [
    ("--disable-bias-linear", "add_bias_linear"),
    ("--no-rope-fusion", "apply_rope_fusion"),
    ("--no-yarn-correction-range-round-to-int", "yarn_correction_range_round_to_int"),
];

impl Known {
    pub fn find(flag: &str) -> Option<&'static Self> {
        KNOWN.iter().find(|known| known.flag == flag)
    }

    pub fn is_switch(&self) -> bool {
        self.default == "false"
    }

    pub fn default(&self) -> Value {
        serde_json::from_str(self.default).unwrap_or_default()
    }
}

/// A flag's name in the saved `args`.
pub fn field(flag: &str) -> String {
    flag.trim_start_matches('-').replace('-', "_")
}

/// Whether a mapping's flag states what Megatron has no flag for.
pub fn is_zoos_own(flag: &str) -> bool {
    flag.starts_with("--zoo-")
}

/// Whether slime's specs take this from config.json, for modules of their own.
pub fn is_read_by_slime_spec(flag: &str) -> bool {
    flag == "--experimental-attention-variant"
        || Known::find(flag).is_some_and(|known| matches!(known.when, DeltaNet | Indexer))
}

pub fn layers(flags: &Flags) -> usize {
    let count = flags.get("--num-layers").and_then(as_integer);
    count.and_then(|count| usize::try_from(count).ok()).unwrap_or(0).min(MAX_LAYERS)
}

/// The keys that Megatron asks for under these flags. Any list counts, even one of like layers.
pub fn layer_keys(flags: &Flags) -> LayerKeys {
    let is_mixed = |value: &Value| value.is_array() || as_integer(value).is_some_and(|period| period > 1);
    let per_layer = [MOE_LAYERS, LINEAR_LAYERS].iter().any(|flag| flags.get(*flag).is_some_and(is_mixed));
    if per_layer { LayerKeys::PerLayer } else { LayerKeys::Stacked }
}

/// Equal, or numbers that are equal in f32: some configs hold an epsilon that has been through it.
pub fn same(a: &Value, b: &Value) -> bool {
    match (as_integer(a).zip(as_integer(b)), a.as_f64().zip(b.as_f64())) {
        (Some((a, b)), _) => a == b,
        (_, Some((a, b))) => a as f32 == b as f32,
        _ => a == b,
    }
}
