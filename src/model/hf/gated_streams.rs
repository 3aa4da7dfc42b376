//! Hugging Face layers between gated residual streams, with their n-gram tables and their MTP layers.

use serde_json::Value;

use super::{Reader, activation};
use crate::config::as_integer;
use crate::device::Activation;
use crate::error::{AddContext, Result, ensure};
use crate::model::MtpLayer;
use crate::model::blocks::ngrams::{NGramSizes, NGrams};
use crate::model::blocks::stack_rows;
use crate::model::layer::{Block, Layer};
use crate::model::streams::gated::GateSizes;
use crate::model::streams::{Collapse, MOST_STREAMS, MtpStreams, Streams};
use crate::model::weights::Scope;

const MIXER: &str = "hyper_connection_mixer";

impl Reader<'_> {
    fn gate_sizes(&self) -> Result<GateSizes> {
        let settings = &self.config.settings;
        let (count, rank) = (settings.required_size("hc_count")?, settings.required_size("hc_lowrank")?);
        ensure!(count <= MOST_STREAMS, "config.json: hc_count is above {MOST_STREAMS}");
        Ok(GateSizes { count, hidden: self.hidden, rank, epsilon: self.norms.epsilon })
    }

    /// Those of a decoder or of its MTP layers, if it has their mixer.
    pub(super) fn gated_streams(&self, scope: &Scope) -> Result<Option<Streams>> {
        let Some(mixer) = scope.any(&[MIXER]) else { return Ok(None) };
        let sizes = self.gate_sizes()?;
        Ok(Some(Streams { count: sizes.count, collapse: Collapse::Gated(sizes.mixer(&mixer)?) }))
    }

    /// None for a layer without gates.
    pub(super) fn gated_layer(&self, scope: &Scope, index: usize) -> Result<Option<Layer>> {
        let Some(first) = scope.any(&["attn_hyper_connection"]) else { return Ok(None) };
        let (settings, sizes) = (&self.config.settings, self.gate_sizes()?);
        let ngrams = scope.any(&["ple"]).map(|scope| self.ngrams(&scope, sizes)).transpose()?;
        let mut mixer = self.mixer(scope, index)?;
        if let Block::Delta(block) = &mut mixer {
            block.gate_activation = activation(settings, "output_gate_type")?.unwrap_or(Activation::Silu);
        }
        let blocks = [
            (sizes.gates(&first)?, mixer),
            (sizes.gates(&scope.at("mlp_hyper_connection"))?, self.feed_forward(scope)?),
        ];
        Ok(Some(Layer::between_gates(ngrams, blocks)))
    }

    fn ngrams(&self, scope: &Scope, streams: GateSizes) -> Result<NGrams> {
        let settings = &self.config.settings;
        let first = |value: &Value| as_integer(value.get(0).unwrap_or(value));
        let sizes = NGramSizes {
            longest: settings.required_size("ngram_size")?,
            heads_per_order: settings.required_size("heads_per_ngram")?,
            width: settings.size("ple_embed_dim")?.unwrap_or(self.hidden),
            taps: settings.required_size("ple_conv_kernel_size")?,
            end_of_text: settings
                .read("eos_token_id", "a token or a list of them", first)?
                .context("config.json: the n-gram table needs an eos_token_id")?,
        };
        let ([_, width], table) =
            (sizes.heads().context("config.json")?, scope.at("ple_embedding.ngram_embedding"));
        let numbered = (0..).map(|part| format!("shard_{part}.weight")).take_while(|name| table.has(name));
        let names: Vec<String> =
            if table.has("shard_0.weight") { numbered.collect() } else { vec!["weight".into()] };
        let parts = names.iter().map(|name| table.tensor(name, &[table.rows(name).unwrap_or(0), width]));
        sizes.read(scope, stack_rows(parts.collect::<Result<_>>()?)?, streams)
    }

    /// MTP layer `index` of those under `mtp`, if they take over gated streams.
    pub(super) fn gated_mtp(&self, mtp: &Scope, index: usize, last_layer: usize) -> Result<Option<MtpLayer>> {
        let Some(layer) = mtp.any(&[&format!("layers.{index}")]) else { return Ok(None) };
        let Some(streams) = self.gated_streams(mtp)? else { return Ok(None) };
        let hidden = self.hidden;
        Ok(Some(MtpLayer {
            embedding_norm: mtp.norm("pre_fc_norm_embedding.weight", hidden, self.norms)?,
            // One norm over all streams, as in vLLM and SGLang. transformers' drafts take each stream apart.
            hidden_norm: mtp.norm("pre_fc_norm_hidden.weight", streams.count * hidden, self.norms)?,
            hidden_first: false,
            join: mtp.linear("fc_embedding", hidden, hidden)?,
            streams: Some(MtpStreams { hidden: mtp.linear("fc_hidden", hidden, hidden)?, streams }),
            layer: self.layer(&layer, last_layer)?,
            norm: None,
        }))
    }
}
