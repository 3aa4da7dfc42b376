//! Reads a Hugging Face checkpoint as transformers does, driven by config.json.
//!
//! The tensors that are present choose the blocks, so a family that is new to zoo runs if it is
//! built of known ones.

mod attention;
mod beside_mamba;
mod block_indexer;
mod channel_delta;
mod compressed;
mod conventions;
mod gated_attention;
mod gated_streams;
mod head_sizes;
mod layer;
mod layer_lists;
mod mlp;
mod mtp;
mod multipliers;
mod names;
mod positions;
mod scaled_layers;
mod single_blocks;
mod streams;

use serde_json::json;

pub(super) use self::attention::{DeltaInputs, delta_net};
pub(super) use self::block_indexer::indexer_by_best_key;
pub(super) use self::conventions::with_own_defaults;
use self::conventions::{Conventions, Windows};
pub(super) use self::mlp::activation;
pub use self::names::is_vision;
use self::names::{EMBEDDINGS, OWN_MTP_HEAD, REDUNDANT, find_decoder, is_unknown_mtp};
use super::Network;
use super::blocks::rope::Rotaries;
use super::blocks::{Embedding, Keys, Projection};
use super::layer::{Block, Layer};
use super::weights::{NormStyle, Scope, WeightLoader};
use crate::checkpoint::Tensors;
use crate::config::{Config, Object, Settings};
use crate::error::{Result, ensure, some_of};
use crate::glob;
use crate::mapping::Head;
use crate::settings::config::is_harmless;
use crate::tensor::Tensor;

/// Settings of other architectures that leave no trace in the tensors, and are not computed here.
const FOREIGN: &[&str] = &[
    "attn_logit_softcapping",
    "attention_chunk_size",
    "use_bidirectional_attention",
    "clip_qkv",
    "alibi",
    "use_parallel_residual",
    "scale_depth",
];
/// More such settings, which do nothing at 1.
const FOREIGN_FACTORS: [&str; 2] = ["logit_scale", "scale_emb"];
/// Settings that the pass does not ask for: the tensors show them, or `Config` has gathered them elsewhere.
const IMPLIED_KEYS: &str = "model_type *intermediate_size* *_bias* *_config *_experts* *mtp* *nextn* \
    *max_position_embeddings *rope_theta rope_scaling partial_rotary_factor tie_word_embeddings";

/// config.json, and the conventions of its model type.
pub(super) struct ConfigView<'a> {
    pub settings: Settings<'a>,
    model_type: &'a str,
    conventions: Conventions,
    /// Whether the file itself has `rms_norm_eps`. Its default must not hide the releases' own key.
    states_epsilon: bool,
}

impl<'a> ConfigView<'a> {
    pub fn new(config: &'a Config, flags: &'a Object) -> Result<Self> {
        let model_type = config.model_type()?;
        let conventions = Conventions::of(model_type, &Settings::new("the mapping's flags", [flags]))?;
        let conventions = conventions.of_text_model(config)?;
        let states_epsilon = config.json().contains_key("rms_norm_eps");
        Ok(Self { settings: config.reader(), model_type, conventions, states_epsilon })
    }

    pub fn norm_style(&self) -> Result<NormStyle> {
        let keys = match self.single_blocks()? {
            // Such configs may have the other keys too, which their code does not read.
            Some(_) => "layer_norm_epsilon",
            None if self.conventions.windows == Windows::Inner && !self.states_epsilon => {
                "layernorm_epsilon|rms_norm_eps"
            }
            None => "rms_norm_eps|norm_eps|layer_norm_epsilon|layer_norm_eps",
        };
        let epsilon = self.settings.required(keys, Settings::number)?;
        Ok(NormStyle { epsilon: epsilon as f32, zero_centred: self.conventions.zero_centred_norms })
    }

    /// Whether layers with a window have a RoPE of their own.
    pub fn has_local_rope(&self) -> bool {
        self.conventions.windows == Windows::Local
    }

    /// Whether the norms within latent attention have [`super::disagreements::FIXED_EPSILON`].
    pub fn fixes_latent_epsilon(&self) -> bool {
        !self.conventions.usual_latent_norms
    }

    pub fn interleaves_indexer(&self) -> Result<bool> {
        Ok(self.settings.flag("indexer_rope_interleave")?.unwrap_or(self.conventions.interleaved_indexer))
    }
}

struct Reader<'a> {
    config: ConfigView<'a>,
    hidden: usize,
    norms: NormStyle,
    head_size: usize,
    rotaries: Rotaries,
}

/// `flags` are the mapping's Megatron flags. They and the mapping's defaults behind `config` count
/// only where the model type is new to zoo, and there stand in for transformers' code.
pub fn read(tensors: &Tensors, config: &Config, flags: &Object, head: Head) -> Result<Network> {
    let config = with_own_defaults(config)?;
    let reader = Reader::new(ConfigView::new(&config, flags)?)?;
    let weights = WeightLoader::new(tensors);
    let mut network = reader.network(&weights.root(), head)?;
    network.multiply(reader.config.multipliers(head)?);
    reader.normalise_embedding(&mut network)?;
    network.check_streams()?;
    weights.check_all_used(|name| {
        is_vision(name)
            || is_unknown_mtp(name)
            || name.ends_with(OWN_MTP_HEAD)
            || REDUNDANT.iter().any(|end| name.ends_with(end))
    })?;
    if tensors.keys().any(|name| is_unknown_mtp(name)) {
        network.notes.push("the forward pass leaves out the MTP layers under model.mtp_*".into());
    }
    if tensors.keys().any(|name| name.ends_with(OWN_MTP_HEAD)) {
        let why =
            "the MTP layers have output layers of their own, and the pass uses the model's, as Megatron does";
        network.unproved.push(("the output layers of MTP", why.into()));
    }
    network.notes.extend(reader.caveat());
    let new_kinds = reader.config.new_layer_types();
    if !new_kinds.is_empty() {
        let kinds = some_of(new_kinds);
        let why =
            format!("zoo does not know the layer type {kinds}: the tensors chose the blocks of such layers");
        network.unproved.push(("the layer types", why));
    }
    Ok(network)
}

/// Whether the pass computes a config's model type by its own record of it, with no help from the mapping.
pub fn knows(config: &Config) -> bool {
    config.model_type().is_ok_and(|model_type| conventions::record(model_type).is_some())
}

pub(super) fn check_first_indexer(layers: &[Layer]) -> Result<()> {
    ensure!(
        !layers[0]
            .blocks()
            .any(|block| matches!(block, Block::Latent(block) if matches!(block.keys, Keys::ChosenEarlier))),
        "the model has sparse attention, but its first layer has no indexer"
    );
    Ok(())
}

impl<'a> Reader<'a> {
    fn new(config: ConfigView<'a>) -> Result<Self> {
        let settings = &config.settings;
        let is_foreign = |key: &&&str| !config.conventions.own_settings.iter().any(|own| own == **key);
        FOREIGN.iter().filter(is_foreign).try_for_each(|key| settings.allow(key, &[json!(false)]))?;
        settings.allow("is_causal", &[json!(true)])?;
        FOREIGN_FACTORS.iter().try_for_each(|key| settings.allow(key, &[json!(1)]))?;
        config.conventions.refused.iter().try_for_each(|key| settings.allow_only_zeros(key))?;
        let hidden = settings.required_size("hidden_size")?;
        let is_unrotated = settings.whole("qk_rope_head_dim")? == Some(0);
        let stated = if is_unrotated { Some(0) } else { settings.size("qk_rope_head_dim|head_dim")? };
        let head_size = match stated {
            Some(size) => size,
            None => hidden / settings.required_size("num_attention_heads")?,
        };
        let rotary = |sliding| config.rotary(config.head_size_of_kind(sliding, head_size)?, sliding);
        let rotaries = match config.has_compressed_attention() {
            true => config.compressed_rotaries()?,
            false => Rotaries { full: rotary(false)?, sliding: rotary(true)? },
        };
        Ok(Self { hidden, norms: config.norm_style()?, head_size, rotaries, config })
    }

    fn network(&self, root: &Scope, head: Head) -> Result<Network> {
        let (settings, hidden, decoder) = (&self.config.settings, self.hidden, find_decoder(root));
        let vocab = settings.required("vocab_size", Settings::whole)?;
        let embedding = decoder.either(&EMBEDDINGS);
        let table = decoder.tensor(embedding, &[vocab, hidden])?;
        let output_layer = self.output_layer(root, &table, head)?;
        let logit_cap = settings.positive("final_logit_softcapping")?.filter(|_| head == Head::Vocabulary);
        let scale = if self.config.conventions.scaled_embedding { (hidden as f32).sqrt() } else { 1.0 };

        let zero_centred = self.norms.zero_centred && !self.config.conventions.plain_last_norm;
        let last_norm = NormStyle { zero_centred, ..self.norms };

        let single_blocks = self.config.single_blocks()?;
        let count = single_blocks.map_or_else(|| settings.required_size("num_hidden_layers"), Ok)?;
        let list = decoder.any(&["layers", "blocks"]).unwrap_or_else(|| decoder.at("layers"));
        let layer = |index| self.layer(&list.at(index), index);
        let layers = match self.config.conventions.scaled_layers {
            true => self.scaled_layers(&decoder, count)?,
            false => (0..count).map(layer).collect::<Result<Vec<_>>>()?,
        };
        check_first_indexer(&layers)?;
        let mtp = match single_blocks {
            Some(_) => self.mtp_of_single_blocks(root),
            None if self.config.has_compressed_attention() => self.mtp_of_compressed_layers(root, vocab),
            None => (0..).map_while(|index| self.mtp(root, &decoder, count, index).transpose()).collect(),
        };
        let gated = self.gated_streams(&decoder)?;
        let norm = || {
            decoder.norm(
                decoder.either(&["norm.weight", "norm_f.weight", "final_layernorm.weight"]),
                hidden,
                last_norm,
            )
        };
        Ok(Network {
            embedding: Embedding::new(decoder.name(embedding), table, scale),
            layers,
            norm: gated.is_none().then(norm).transpose()?,
            streams: gated.or(self.streams(&decoder)?),
            head,
            output_layer,
            logit_cap: logit_cap.map(|cap| cap as f32),
            logit_scale: 1.0,
            mtp: mtp?,
            notes: Vec::new(),
            unproved: Vec::new(),
        })
    }

    /// `table` is the embedding, which a language model may use again.
    fn output_layer(&self, root: &Scope, table: &Tensor, head: Head) -> Result<Vec<Projection>> {
        let (output, rows) = match head {
            Head::Vocabulary => (
                root.any(&["language_model.lm_head", "thinker.lm_head", "head"])
                    .unwrap_or_else(|| root.at("lm_head")),
                table.shape()[0],
            ),
            Head::Scores { labels, .. } => (root.at("score"), labels),
            Head::Absent => return Ok(Vec::new()),
        };
        let may_be_tied = self.config.settings.flag("tie_word_embeddings")? != Some(false);
        let tied = head == Head::Vocabulary && may_be_tied && !output.has("weight");
        let weight = if tied { table.clone() } else { output.tensor("weight", &[rows, self.hidden])? };
        Projection::head(&output.name("weight"), &weight, output.optional("bias", &[rows])?)
    }

    /// For a model type that is new to zoo: how it was run, and the settings that had no effect.
    fn caveat(&self) -> Option<String> {
        if !self.config.conventions.inferred {
            return None;
        }
        let mut note = format!(
            "the forward pass has no record of {}: it infers the blocks from the tensors and flags",
            self.config.model_type
        );
        let mut unread = self.config.settings.unread();
        unread.retain(|key| !is_harmless(key) && !glob::any_matches(IMPLIED_KEYS, key));
        if !unread.is_empty() {
            note += &format!(", and does not use {}", unread.join(", "));
        }
        Some(note)
    }
}
