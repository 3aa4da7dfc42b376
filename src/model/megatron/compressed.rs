//! Compressed attention and hash routers in Megatron checkpoints: Megatron-Core's own, and those of a spec.
//!
//! The spec's fork of Megatron builds a `GPTModel`, with other arguments and with hyper-connections of its own.

use serde_json::{Value, json};

use super::attention::Place;
use super::hybrid::{AttentionKind, Letter};
use super::{Reader, SUBJECT, unfit};
use crate::device::{Norm, StreamWeights};
use crate::error::{AddContext, Result};
use crate::model::blocks::Projection;
use crate::model::blocks::compressed::{CompressedAttention, CompressorNames, CompressorSizes, EntryIndexer};
use crate::model::blocks::expert_table::ExpertTable;
use crate::model::blocks::rope::{Rotary, Scaling};
use crate::model::streams::{Collapse, Connection, HyperConnection, MOST_ITERATIONS, MOST_STREAMS, Streams};
use crate::model::weights::{NormStyle, Scope};

const VARIANT: &str = "experimental_attention_variant";
/// Runs of this length overlap, and have an indexer.
const SHORT_RUN: usize = 4;

/// The keys and arguments of one implementation. Each argument has its default, if there is one.
struct Dialect {
    variant: &'static str,
    /// The projections of the query latent, the queries, the key and the output.
    linears: [&'static str; 4],
    /// Those of the query latent and of the key.
    norms: [&'static str; 2],
    grouped_output: &'static str,
    /// What stands before the sinks, the compressor and the indexer.
    core: &'static str,
    compressor: CompressorNames,
    head_size: (&'static str, Option<usize>),
    window: (&'static str, Option<usize>),
    groups: (&'static str, Option<usize>),
    group_rank: (&'static str, Option<usize>),
    rope_base: &'static str,
}

const NATIVE: Dialect = Dialect {
    variant: "dsv4_hybrid",
    linears: ["linear_q_down_proj", "linear_q_up_proj", "linear_kv_proj", "linear_proj"],
    norms: ["q_layernorm.weight", "kv_layernorm.weight"],
    grouped_output: "linear_o_group_proj",
    core: "core_attention.",
    compressor: CompressorNames {
        values: "linear_wkv",
        scores: "linear_wgate",
        bias: "ape",
        norm: "norm.weight",
    },
    head_size: ("v_head_dim", Some(128)),
    window: ("csa_window_size", Some(128)),
    groups: ("output_projection_groups", Some(8)),
    group_rank: ("output_projection_lora_rank", Some(1024)),
    rope_base: "csa_compress_rotary_base",
};
const OF_SPEC: Dialect = Dialect {
    variant: "dsv4",
    linears: ["wq_a", "wq_b", "wkv", "wo_b"],
    norms: ["q_norm.weight", "kv_norm.weight"],
    grouped_output: "wo_a.weight",
    core: "",
    compressor: CompressorNames { values: "wkv", scores: "wgate", bias: "ape", norm: "norm.weight" },
    head_size: ("kv_lora_rank", Some(32)),
    window: ("dsv4_window_size", Some(4096)),
    groups: ("dsv4_o_groups", None),
    group_rank: ("dsv4_o_lora_rank", None),
    rope_base: "dsv4_compress_rope_theta",
};

impl Reader<'_> {
    fn needed(&self, (key, usual): (&str, Option<usize>)) -> Result<usize> {
        self.args.size(key)?.or(usual).ok_or_else(|| unfit(format!("compressed attention needs {key}")))
    }

    /// How many tokens make an entry, or 0 where there is only the window. None for other kinds of attention.
    pub(super) fn compression(&self, place: Place) -> Result<Option<usize>> {
        if let Some(Letter::Attention(AttentionKind::Compressed(ratio))) = place.letter {
            return Ok(Some(ratio));
        }
        if !self.spec.compressed {
            return Ok(None);
        }
        let ratio = |list: &Value| match list.as_array()?.get(place.index)?.as_u64()? {
            ratio @ (0 | 4 | 128) => Some(ratio as usize),
            _ => None,
        };
        Ok(self.args.read("dsv4_compress_ratios", "0, 4 or 128 for each layer", ratio)?.or(Some(0)))
    }

    pub(super) fn compressed_attention(&self, scope: &Scope, ratio: usize) -> Result<CompressedAttention> {
        let (args, hidden) = (self.args, self.hidden);
        let dialect = if self.spec.compressed { &OF_SPEC } else { &NATIVE };
        if args.text(VARIANT)? != Some(dialect.variant) || !args.is_set("multi_latent_attention")? {
            return Err(unfit(format!(
                "this attention needs multi_latent_attention and the {VARIANT} {}",
                dialect.variant
            )));
        }
        if !self.spec.compressed && !args.is_set("qk_layernorm")? {
            // The Hugging Face pass always has these norms, so this is never the same model.
            return Err(unfit("qk_layernorm is off, so no module reads kv_layernorm.weight"));
        }
        args.allow("csa_dense_mode", &[json!(false)])?;
        args.allow("rotary_interleaved", &[json!(false)])?;
        args.allow("rotary_percent", &[json!(1)])?;
        let (heads, size) = (args.required_size("num_attention_heads")?, self.needed(dialect.head_size)?);
        let (rank, groups) = (self.needed(("q_lora_rank", None))?, self.needed(dialect.groups)?);
        let (group_rank, rotary) =
            (self.needed(dialect.group_rank)?, self.compressed_rotary(dialect, size, ratio)?);
        let own = args.number("attention_latent_norm_epsilon")?;
        let style = NormStyle { epsilon: own.map_or(self.norms.epsilon, |own| own as f32), ..self.norms };
        let ([query_down, query, key, output], core) = (dialect.linears, dialect.core);
        let compressor = |scope: &Scope, size| {
            let sizes = CompressorSizes { hidden, size, ratio, overlaps: ratio == SHORT_RUN };
            scope.compressor(&dialect.compressor, sizes, self.norms)
        };
        let indexer = || {
            let scope = scope.at(format_args!("{core}indexer"));
            let (heads, size) =
                (self.needed(("dsa_indexer_n_heads", None))?, self.needed(("dsa_indexer_head_dim", None))?);
            if size < rotary.size {
                return Err(unfit("the indexer's heads are smaller than their rotated part"));
            }
            Ok(EntryIndexer {
                compressor: compressor(&scope.at("compressor"), size)?,
                query: scope.linear("linear_wq_b", heads * size, rank)?,
                weights: scope.linear("linear_weights_proj", heads, hidden)?,
                keep: self.needed(("dsa_indexer_topk", None))?,
            })
        };
        let pooled = scope.at(format_args!("{core}compressor"));
        Ok(CompressedAttention {
            query_down: scope.linear(query_down, rank, hidden)?,
            query_norm: scope.norm(dialect.norms[0], rank, style)?,
            query: scope.linear(query, heads * size, rank)?,
            head_norm: Norm::weightless(size, self.norms.epsilon)?,
            key: scope.linear(key, size, hidden)?,
            key_norm: scope.norm(dialect.norms[1], size, style)?,
            window: self.needed(dialect.window)?,
            sinks: scope.tensor(&format!("{core}attn_sink"), &[heads])?,
            compressor: (ratio > 0).then(|| compressor(&pooled, size)).transpose()?,
            indexer: (ratio == SHORT_RUN).then(indexer).transpose()?,
            output_groups: scope.output_groups(dialect.grouped_output, groups, [group_rank, heads * size])?,
            output: scope.biased(
                output,
                hidden,
                groups * group_rank,
                self.biased && !self.spec.compressed,
            )?,
            rotary,
        })
    }

    /// Layers with a compressor have a base of their own, and YaRN without its gain, whatever `rope_type` says.
    fn compressed_rotary(&self, dialect: &Dialect, head_size: usize, ratio: usize) -> Result<Rotary> {
        let or = |key, usual| self.args.positive(key).map(|value| value.unwrap_or(usual));
        let size = self.needed(("qk_pos_emb_head_dim", Some(64)))?;
        let (base, scaling) = if ratio == 0 {
            (or("rotary_base", 10_000.0)?, Scaling::None)
        } else {
            let yarn = Scaling::Yarn {
                factor: or("rotary_scaling_factor", 1.0)?,
                original: or("original_max_position_embeddings", 4096.0)?,
                fast: or("zoo_beta_fast|beta_fast", 32.0)?,
                slow: or("zoo_beta_slow|beta_slow", 1.0)?,
                truncate: true,
                gain: 1.0,
            };
            (or(dialect.rope_base, 40_000.0)?, yarn)
        };
        Ok(Rotary::new(size, head_size, base, scaling).context(SUBJECT)?.placed(head_size - size, true))
    }

    /// The table of a layer that is among the first to have experts, if the run asks for hash routers.
    pub(super) fn expert_table(&self, mlp: &Scope, place: Place) -> Result<Option<ExpertTable>> {
        let key = if self.spec.compressed { "dsv4_n_hash_layers" } else { "moe_num_hash_layers" };
        let count = self.args.whole(key)?.unwrap_or(0);
        let earlier = self.pattern.as_ref().map_or(place.index, |pattern| {
            let before = &pattern.decoder[..place.index * pattern.per_layer];
            before.iter().filter(|letter| **letter == Letter::Experts).count()
        });
        if earlier >= count || place.is_mtp {
            return Ok(None);
        }
        let vocab = self.config.settings.required_size("vocab_size")?;
        mlp.expert_table("router.tid2eid", vocab, self.needed(("moe_router_topk", Some(2)))?).map(Some)
    }

    /// The spec's hyper-connection whose three tensors start with `stem`. `parts` is as in [`StreamWeights`].
    fn spec_hyper_connection(&self, scope: &Scope, stem: &str, parts: usize) -> Result<HyperConnection> {
        let count = self.needed(("dsv4_hc_mult", None))?;
        let count = self.bounded("dsv4_hc_mult", count, MOST_STREAMS)?;
        let (name, logits) = (format!("{stem}_fn"), if parts == 1 { count } else { (2 + count) * count });
        let weight = scope.tensor(&name, &[logits, count * self.hidden])?;
        Ok(HyperConnection {
            logits: Projection::new(scope.name(&name), weight, None),
            weights: StreamWeights {
                count,
                scales: scope.tensor(&format!("{stem}_scale"), &[parts])?,
                bias: scope.tensor(&format!("{stem}_base"), &[logits])?,
                under_root: self.norms.epsilon,
                beside_root: 0.0,
                epsilon: self.args.number("dsv4_hc_eps")?.unwrap_or(1e-6) as f32,
                iterations: self.bounded("dsv4_hc_sinkhorn_iters", 20, MOST_ITERATIONS)?,
            },
        })
    }

    /// That of a `GPTModel` layer's `hc_attn` or `hc_ffn`, under the spec.
    pub(super) fn spec_connection(&self, layer: &Scope, stem: &str) -> Result<Option<Connection>> {
        self.spec
            .compressed
            .then(|| self.spec_hyper_connection(layer, stem, 3).map(Connection::Hyper))
            .transpose()
    }

    pub(super) fn spec_streams(&self, decoder: &Scope) -> Result<Streams> {
        let head = self.spec_hyper_connection(&decoder.at("hc_head_params"), "hc_head", 1)?;
        Ok(Streams { count: head.weights.count, collapse: Collapse::Weighted(head) })
    }
}
