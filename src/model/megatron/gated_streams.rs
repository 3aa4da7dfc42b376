//! Megatron-Bridge's layers between gated residual streams, with their block indexers and n-gram tables.
//!
//! They lie in a `HybridModel` whose pattern has one letter for each, that of its attention. Their arguments
//! are fields of `run_config.yaml` for which Megatron-LM has no flags, so the mapping's stand behind them.

use serde_json::json;

use super::attention::Place;
use super::hybrid::{AttentionKind, Letter};
use super::{Reader, unfit};
use crate::config::{Settings, as_integer};
use crate::device::{Activation, BlockChoice, BlockScore};
use crate::error::Result;
use crate::mapping::primes;
use crate::model::blocks::block_indexer::BlockIndexer;
use crate::model::blocks::ngrams::{NGramSizes, NGrams};
use crate::model::blocks::{DeltaNet, GroupedAttention};
use crate::model::layer::{Block, Layer};
use crate::model::streams::gated::GateSizes;
use crate::model::streams::{Collapse, MOST_STREAMS, Streams};
use crate::model::weights::Scope;

/// A field's key among the arguments.
fn field(name: &str) -> String {
    format!("zoo_{name}|{name}")
}

impl Reader<'_> {
    /// None unless the run has gated streams.
    fn gate_sizes(&self) -> Result<Option<GateSizes>> {
        let (args, variant) = (self.args, field("mhc_variant"));
        if args.get(&variant).is_none() {
            return Ok(None);
        }
        args.allow(&variant, &[json!("gated_residual")])?;
        args.allow("enable_mhc_connections", &[json!(false)])?;
        args.allow("mtp_num_layers", &[json!(0)])?;
        Ok(Some(GateSizes {
            count: self.bounded("mhc_num_residual_streams", 4, MOST_STREAMS)?,
            hidden: self.hidden,
            rank: self.needed_size("mhc_gated_residual_rank")?,
            epsilon: self.norms.epsilon,
        }))
    }

    fn needed_size(&self, name: &str) -> Result<usize> {
        self.args.size(&field(name))?.ok_or_else(|| unfit(format!("{name} is missing")))
    }

    pub(super) fn gated_streams(&self, decoder: &Scope) -> Result<Option<Streams>> {
        let Some(sizes) = self.gate_sizes()? else { return Ok(None) };
        let collapse = Collapse::Gated(sizes.mixer(&decoder.at("final_norm"))?);
        Ok(Some(Streams { count: sizes.count, collapse }))
    }

    /// None unless the run has gated streams.
    pub(super) fn gated_layer(&self, scope: &Scope, index: usize) -> Result<Option<Layer>> {
        let Some(sizes) = self.gate_sizes()? else { return Ok(None) };
        let pattern = self.pattern.as_ref().filter(|pattern| pattern.per_layer == 1);
        let attention = scope.at("self_attention");
        let mixer = match pattern.map(|pattern| pattern.decoder[index]) {
            Some(Letter::Attention(AttentionKind::Delta)) => Block::Delta(self.gated_delta_net(&attention)?),
            Some(Letter::Attention(AttentionKind::Grouped)) => {
                Block::Grouped(self.indexed_attention(&attention, index)?)
            }
            _ => return Err(unfit("gated residual streams need a hybrid pattern of G and * alone")),
        };
        let mlp = self.feed_forward(&scope.at("mlp"), Place { index, is_mtp: false, letter: None })?;
        let blocks = [
            (sizes.gates(&scope.at("self_attention_hyper_connection"))?, mixer),
            (sizes.gates(&scope.at("mlp_hyper_connection"))?, mlp),
        ];
        let layer =
            Layer::between_gates(self.ngrams(&scope.at("per_layer_embedding"), index, sizes)?, blocks);
        self.check_keys(scope).map(|()| Some(layer))
    }

    fn gated_delta_net(&self, scope: &Scope) -> Result<DeltaNet> {
        let key = field("linear_attention_output_gate_activation");
        let gate_activation = match self.args.text(&key)? {
            Some("sigmoid") => Activation::Sigmoid,
            Some("silu") | None => Activation::Silu,
            Some(_) => return self.args.refuse(&key),
        };
        Ok(DeltaNet { gate_activation, ..self.delta_net(scope)? })
    }

    fn indexed_attention(&self, attention: &Scope, index: usize) -> Result<GroupedAttention> {
        let mut block = self.grouped_attention(attention, "linear_qkv", index)?;
        let Some(heads) = self.args.size(&field("qsa_indexer_n_heads"))? else { return Ok(block) };
        self.args.allow("qsa_indexer_kv_heads", &[json!(1)])?;
        let (scope, head_size) = (attention.at("indexer"), self.needed_size("qsa_indexer_head_dim")?);
        let (budget, size) =
            (self.needed_size("qsa_indexer_budget")?, self.needed_size("qsa_indexer_compress_ratio")?);
        if !budget.is_multiple_of(size) {
            return Err(unfit("qsa_indexer_budget is no multiple of qsa_indexer_compress_ratio"));
        }
        let norm = |name| scope.norm(name, head_size, self.norms);
        let indexer = BlockIndexer {
            input: scope.linear("index_qk_proj", (heads + 1) * head_size, self.hidden)?,
            norms: [norm("q_layernorm.weight")?, norm("k_layernorm.weight")?],
            choice: BlockChoice { size, keep: budget / size, score: BlockScore::MeanKey },
        };
        block.set_indexer(indexer).map_err(unfit)?;
        Ok(block)
    }

    /// The table of layer `index`, if it has one.
    fn ngrams(&self, scope: &Scope, index: usize, streams: GateSizes) -> Result<Option<NGrams>> {
        let args = self.args;
        let layers = args.read(&field("ple_layer_ids"), "a list", |value| value.as_array())?;
        let is_ours = |layer| as_integer(layer) == Some(index as i64 + 1);
        let Some(place) = layers.into_iter().flatten().position(is_ours) else { return Ok(None) };
        let size = |name, usual| args.size(&field(name)).map(|size| size.unwrap_or(usual));
        let sizes = NGramSizes {
            longest: size("ple_ngram_size", 3)?,
            heads_per_order: size("ple_heads_per_ngram", 8)?,
            width: size("ple_embed_dim", self.hidden)?,
            taps: size("ple_conv_kernel_size", 4)?,
            end_of_text: args.required(&field("ple_eos_token_id"), Settings::whole)? as i64,
        };
        // The heads of all tables have the primes from this one on, in turn.
        let [heads, width] = sizes.heads().map_err(unfit)?;
        let least = args.whole(&field("ple_ngram_vocab_size_base"))?.unwrap_or(20_000_000);
        let rows: usize = primes(least, (place + 1) * heads).map_err(unfit)?[place * heads..].iter().sum();
        let rows = rows.next_multiple_of(size("ple_ngram_vocab_divisible_by", 128)?);
        let table = scope.tensor("ple_embedding.ngram_embedding.weight", &[rows, width])?;
        sizes.read(scope, table, streams).map(Some)
    }
}
