//! Hugging Face checkpoints with compressed attention, whose layers also have hash routers and clamped MLPs.
//!
//! Their tensors have other names in the releases than in transformers' memory, and SGLang mixes the two.

use serde_json::{Value, json};

use super::conventions::Conventions;
use super::{ConfigView, Reader};
use crate::config::{Object, Settings};
use crate::device::{Norm, Score};
use crate::error::{AddContext, Result, ensure};
use crate::model::MtpLayer;
use crate::model::blocks::compressed::{
    CompressedAttention, Compressor, CompressorNames, CompressorSizes, EntryIndexer,
};
use crate::model::blocks::rope::{Rotaries, Rotary};
use crate::model::layer::{Block, Layer, Sublayer};
use crate::model::streams::MtpStreams;
use crate::model::weights::Scope;

const ON_DISK: CompressorNames =
    CompressorNames { values: "wkv", scores: "wgate", bias: "ape", norm: "norm.weight" };
const IN_MEMORY: CompressorNames =
    CompressorNames { values: "kv_proj", scores: "gate_proj", bias: "position_bias", norm: "kv_norm.weight" };

/// What a layer's attention sees beyond its window.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Nothing,
    /// The entries that an indexer chooses, of short runs that overlap.
    Chosen,
    /// All the entries, of long runs.
    All,
}

impl ConfigView<'_> {
    pub(super) fn has_compressed_attention(&self) -> bool {
        self.conventions.compressed_attention
    }

    /// The RoPE of the layers with a compressor, and as `sliding` that of those with only the window.
    pub(super) fn compressed_rotaries(&self) -> Result<Rotaries> {
        let settings = &self.settings;
        let flat = settings.get("rope_parameters").and_then(Value::as_object).cloned().unwrap_or_default();
        let nested = |label: &str| flat.get(label).and_then(Value::as_object).cloned();
        let (main, compress) = match nested("main").zip(nested("compress")) {
            Some(both) => both,
            None => {
                // The scaling is for the layers with a compressor, and has no gain unless one is stated.
                let base = |key| {
                    settings
                        .required(key, Settings::positive)
                        .map(|base| ("rope_theta".to_owned(), json!(base)))
                };
                let mut compress = flat;
                compress.extend([base("compress_rope_theta")?]);
                compress.entry("attention_factor").or_insert(1.into());
                compress.shift_remove("partial_rotary_factor");
                (Object::from_iter([base("rope_theta")?]), compress)
            }
        };
        Ok(Rotaries { full: self.rotary_of(compress)?, sliding: self.rotary_of(main)? })
    }

    fn rotary_of(&self, mut parameters: Object) -> Result<Rotary> {
        let (settings, size) = (&self.settings, self.settings.required_size("head_dim")?);
        let by_size = settings.size("qk_rope_head_dim")?.map(|rotated| rotated as f64 / size as f64);
        let share = settings.positive("partial_rotary_factor")?.or(by_size).unwrap_or(0.125);
        parameters.entry("partial_rotary_factor").or_insert(share.into());
        let alone = Object::from_iter([
            ("rope_parameters".into(), parameters.into()),
            ("max_position_embeddings".into(), json!(settings.get("max_position_embeddings"))),
        ]);
        let settings = Settings::new(settings.subject, [&alone]);
        let view = ConfigView { settings, conventions: Conventions::default(), ..*self };
        let rotary = view.rotary(size, false)?;
        ensure!(rotary.size > 0, "config.json: RoPE would turn no entry of a head of {size}");
        Ok(rotary.placed(size - rotary.size, true))
    }

    /// A layer's entry in a list, if the config has the list.
    fn entry(&self, key: &str, layer: usize) -> Result<Option<&Value>> {
        let list = self.settings.read(key, "a list", Value::as_array)?;
        list.map(|list| list.get(layer).with_context(|| format!("config.json: {key} has no layer {layer}")))
            .transpose()
    }

    fn reach(&self, layer: usize) -> Result<Reach> {
        if let Some(kind) = self.entry("layer_types", layer)? {
            return match kind.as_str() {
                Some("sliding_attention") => Ok(Reach::Nothing),
                Some("compressed_sparse_attention") => Ok(Reach::Chosen),
                Some("heavily_compressed_attention") => Ok(Reach::All),
                _ => self.settings.refuse("layer_types"),
            };
        }
        match self.entry("compress_ratios", layer)?.map(Value::as_u64) {
            Some(Some(0)) => Ok(Reach::Nothing),
            Some(Some(4)) => Ok(Reach::Chosen),
            Some(Some(128)) => Ok(Reach::All),
            Some(_) => self.settings.refuse("compress_ratios"),
            None => Ok(if layer > 2 && layer % 2 == 1 { Reach::Chosen } else { Reach::All }),
        }
    }

    fn routes_by_table(&self, layer: usize) -> Result<bool> {
        match self.entry("mlp_layer_types", layer)?.map(Value::as_str) {
            Some(Some(kind @ ("hash_moe" | "moe"))) => Ok(kind == "hash_moe"),
            Some(_) => self.settings.refuse("mlp_layer_types"),
            None => Ok(layer < self.settings.whole("num_hash_layers")?.unwrap_or(3)),
        }
    }
}

impl Reader<'_> {
    /// A layer of the decoder, or without an `index` that of an MTP layer.
    pub(super) fn compressed_layer(&self, scope: &Scope, index: Option<usize>) -> Result<Layer> {
        let sublayer = |name: &str, norms: [&str; 2], block| -> Result<Sublayer> {
            let before = Some(scope.norm(scope.either(&norms), self.hidden, self.norms)?);
            Ok(Sublayer { connection: self.connection(scope, name)?, before, block, after: None })
        };
        let module = |names: [&str; 2]| scope.any(&names).unwrap_or_else(|| scope.at(names[0]));
        let reach = index.map_or(Ok(Reach::Nothing), |index| self.config.reach(index))?;
        let by_table = index.map_or(Ok(false), |index| self.config.routes_by_table(index))?;
        let attention = Block::Compressed(self.compressed_attention(&module(["attn", "self_attn"]), reach)?);
        let experts = self.hashed_experts(&module(["ffn", "mlp"]), by_table)?;
        Ok(Layer::new(vec![
            sublayer("attn", ["attn_norm.weight", "input_layernorm.weight"], attention)?,
            sublayer("ffn", ["ffn_norm.weight", "post_attention_layernorm.weight"], experts)?,
        ]))
    }

    /// transformers does not run these. They are computed as in the engines.
    pub(super) fn mtp_of_compressed_layers(&self, root: &Scope, vocab: usize) -> Result<Vec<MtpLayer>> {
        let hidden = self.hidden;
        let layer = |scope: Scope| {
            let norm = |name| scope.norm(name, hidden, self.norms);
            // These repeat the model's own.
            for copy in ["emb.tok_emb.weight", "head.weight"] {
                scope.optional(copy, &[vocab, hidden])?;
            }
            let streams = self.streams(&scope)?.context("config.json: hc_mult is missing")?;
            Ok(MtpLayer {
                embedding_norm: norm("enorm.weight")?,
                hidden_norm: norm("hnorm.weight")?,
                hidden_first: false,
                join: scope.linear("e_proj", hidden, hidden)?,
                streams: Some(MtpStreams { hidden: scope.linear("h_proj", hidden, hidden)?, streams }),
                layer: self.compressed_layer(&scope, None)?,
                norm: Some(norm("norm.weight")?),
            })
        };
        (0..).map(|index| root.at(format_args!("mtp.{index}"))).take_while(Scope::exists).map(layer).collect()
    }

    fn hashed_experts(&self, scope: &Scope, by_table: bool) -> Result<Block> {
        let settings = &self.config.settings;
        settings.allow("scoring_func", &[json!("sqrtsoftplus"), json!("sigmoid")])?;
        let mut moe = self.moe(scope, &scope.at("experts"))?;
        // On disk, `gate.bias` only helps to choose.
        moe.router.bias = moe.router.bias.or(moe.logits.linear.bias.take());
        moe.router.groups = None;
        if settings.get("scoring_func").is_none() {
            moe.router.score = Score::SqrtSoftplus;
        }
        if by_table {
            let (name, vocab) = (scope.either(&["gate.tid2eid", "topk.tid2eid"]), "vocab_size");
            moe.table = Some(scope.expert_table(name, settings.required_size(vocab)?, moe.router.top_k)?);
        }
        Ok(Block::Moe(moe))
    }

    fn compressed_attention(&self, scope: &Scope, reach: Reach) -> Result<CompressedAttention> {
        let (settings, hidden) = (&self.config.settings, self.hidden);
        let (heads, size) =
            (settings.required_size("num_attention_heads")?, settings.required_size("head_dim")?);
        let (rank, groups) = (settings.required_size("q_lora_rank")?, settings.required_size("o_groups")?);
        let group_rank = settings.required_size("o_lora_rank")?;
        let [query_down, query, key, grouped, output] = if scope.has("q_a_proj.weight") {
            ["q_a_proj", "q_b_proj", "kv_proj", "o_a_proj.weight", "o_b_proj"]
        } else {
            ["wq_a", "wq_b", "wkv", "wo_a.weight", "wo_b"]
        };
        let norm = |names: &[&str], size| scope.norm(scope.either(names), size, self.norms);
        let rotary = if reach == Reach::Nothing { &self.rotaries.sliding } else { &self.rotaries.full };
        let compressor = || self.compressor(&scope.at("compressor"), size, reach);
        Ok(CompressedAttention {
            query_down: scope.biased(query_down, rank, hidden, false)?,
            query_norm: norm(&["q_norm.weight", "q_a_norm.weight"], rank)?,
            query: scope.biased(query, heads * size, rank, false)?,
            head_norm: Norm::weightless(size, self.norms.epsilon)?,
            key: scope.biased(key, size, hidden, false)?,
            key_norm: norm(&["kv_norm.weight", "norm.weight"], size)?,
            rotary: rotary.clone(),
            window: settings.required_size("sliding_window")?,
            sinks: scope.tensor(scope.either(&["attn_sink", "sinks"]), &[heads])?,
            compressor: (reach != Reach::Nothing).then(compressor).transpose()?,
            indexer: (reach == Reach::Chosen).then(|| self.entry_indexer(scope, rank)).transpose()?,
            output_groups: scope.output_groups(grouped, groups, [group_rank, heads * size])?,
            output: scope.biased(output, hidden, groups * group_rank, false)?,
        })
    }

    fn compressor(&self, scope: &Scope, size: usize, reach: Reach) -> Result<Compressor> {
        let (key, usual) = match reach {
            Reach::Chosen => ("compress_rate_csa|compress_rates.compressed_sparse_attention", 4),
            _ => ("compress_rate_hca|compress_rates.heavily_compressed_attention", 128),
        };
        let ratio = self.config.settings.size(key)?.unwrap_or(usual);
        let sizes = CompressorSizes { hidden: self.hidden, size, ratio, overlaps: reach == Reach::Chosen };
        scope.compressor(if scope.has(IN_MEMORY.bias) { &IN_MEMORY } else { &ON_DISK }, sizes, self.norms)
    }

    fn entry_indexer(&self, attention: &Scope, rank: usize) -> Result<EntryIndexer> {
        let settings = &self.config.settings;
        let (heads, size) =
            (settings.required_size("index_n_heads")?, settings.required_size("index_head_dim")?);
        ensure!(
            self.rotaries.full.size <= size,
            "config.json: index_head_dim is below the rotated part of a head"
        );
        let (scope, pooled, query) = match attention.any(&["compressor.indexer"]) {
            Some(scope) => (scope.clone(), scope, "q_b_proj"),
            None => (attention.at("indexer"), attention.at("indexer.compressor"), "wq_b"),
        };
        let scorer = scope.any(&["scorer"]).unwrap_or_else(|| scope.clone());
        Ok(EntryIndexer {
            compressor: self.compressor(&pooled, size, Reach::Chosen)?,
            query: scope.biased(query, heads * size, rank, false)?,
            weights: scorer.biased("weights_proj", heads, self.hidden, false)?,
            keep: settings.required_size("index_topk")?,
        })
    }
}
