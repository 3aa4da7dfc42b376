//! The attention blocks of Megatron checkpoints: Megatron-Core's own, and slime's.

use serde_json::json;

use super::gated_attention::WEIGHTLESS;
use super::hybrid::{AttentionKind, Letter};
use super::positions::{Mark, rotated_size};
use super::spec::IndexerHeads;
use super::{Reader, SUBJECT, unfit};
use crate::config::Settings;
use crate::device::{Activation, DeltaRule, HeadLayout, Norm};
use crate::error::{Result, ensure};
use crate::model::blocks::key_pools::KeyPooling;
use crate::model::blocks::keys_values::{Sharing, Values};
use crate::model::blocks::rope::yarn_gain;
use crate::model::blocks::{
    DeltaNet, GroupedAttention, Indexer, Keys, LatentAttention, LatentSizes, Projection, starts,
};
use crate::model::disagreements::FIXED_EPSILON;
use crate::model::hf;
use crate::model::layer::Block;
use crate::model::weights::{HeadNorms, NormStyle, Scope};
use crate::tensor::{DType, Tensor};

const VARIANT: &str = "experimental_attention_variant";
/// Where a layer's first norm is, unless a linear layer holds it.
const INPUT_NORM: &str = "input_layernorm.weight";

/// Which layer is being built.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// The decoder layer whose arguments it has. An MTP layer with arguments of its own counts on from the last.
    pub index: usize,
    pub is_mtp: bool,
    /// That of the block, in a `HybridModel`.
    pub letter: Option<Letter>,
}

/// The sizes of Megatron-Core's Gated DeltaNet.
#[derive(Clone, Copy)]
pub(super) struct DeltaSizes {
    pub key_heads: usize,
    pub key_size: usize,
    pub value_heads: usize,
    pub value_size: usize,
}

impl DeltaSizes {
    pub fn of(args: &Settings) -> Result<Self> {
        let size = |key, usual| args.size(key).map(|size| size.unwrap_or(usual));
        Ok(Self {
            key_heads: size("linear_num_key_heads", 16)?,
            key_size: size("linear_key_head_dim", 128)?,
            value_heads: size("linear_num_value_heads", 32)?,
            value_size: size("linear_value_head_dim", 128)?,
        })
    }

    /// The parts of `in_proj`, with their rows. The convolution has the first three.
    pub fn parts(&self) -> [(&'static str, usize); 6] {
        let (keys, values) = (self.key_heads * self.key_size, self.value_heads * self.value_size);
        let rates = self.value_heads;
        [("query", keys), ("key", keys), ("value", values), ("z", values), ("beta", rates), ("alpha", rates)]
    }
}

fn latent_sizes(args: &Settings) -> Result<LatentSizes> {
    Ok(LatentSizes {
        heads: args.required_size("num_attention_heads")?,
        latent: args.size("kv_lora_rank")?.unwrap_or(32),
        plain: args.size("qk_head_dim")?.unwrap_or(128),
        rotated: rotated_size(args)?,
        value: args.size("v_head_dim")?.unwrap_or(128),
    })
}

/// The outputs of one of latent attention's two down projections.
pub(super) fn latent_rank(args: &Settings, module: &str) -> Result<usize> {
    match module {
        "linear_q_down_proj" => Ok(args.size("q_lora_rank")?.unwrap_or(0)),
        _ => latent_sizes(args).map(|sizes| sizes.latent + sizes.rotated),
    }
}

impl Reader<'_> {
    /// A layer's first norm, and the block after it.
    pub(super) fn mixer(&self, layer: &Scope, place: Place) -> Result<(Norm, Block)> {
        let scope = layer.at("self_attention");
        if let Some(ratio) = self.compression(place)? {
            let block = self.compressed_attention(&scope, ratio)?;
            return Ok((self.hidden_norm(layer, &[INPUT_NORM])?, Block::Compressed(block)));
        }
        self.args.allow(VARIANT, &[json!("gated_delta_net"), json!("gdn"), json!("dsa")])?;
        let norm_in = |linear: &str| {
            self.hidden_norm(layer, &[&format!("self_attention.{linear}.layer_norm_weight"), INPUT_NORM])
        };
        let kind = self.kind_of_attention(place)?;
        if kind == AttentionKind::ChannelDelta {
            return Ok((
                self.hidden_norm(layer, &[INPUT_NORM])?,
                Block::ChannelDelta(self.channel_delta_net(&scope)?),
            ));
        }
        if kind == AttentionKind::Delta {
            let Some(inputs) = self.spec.delta_net else {
                return Ok((norm_in("in_proj")?, Block::Delta(self.delta_net(&scope)?)));
            };
            let block = hf::delta_net(&scope.at("linear_attn"), inputs, &self.config, self.hidden)?;
            return Ok((self.hidden_norm(&scope, &[INPUT_NORM])?, Block::Delta(block)));
        }
        if kind != AttentionKind::Grouped {
            let block = self.latent_attention(&scope, place, kind)?;
            return Ok((self.hidden_norm(layer, &[INPUT_NORM])?, Block::Latent(block)));
        }
        if self.args.text(VARIANT)? == Some("dsa") || self.spec.indexer.is_some() {
            return Err(unfit("sparse attention needs multi_latent_attention"));
        }
        // Earlier versions of slime have another name for the gated projection.
        let qkv =
            self.spelling(&scope, &["linear_qkv.weight", "linear_qgkv.weight"]).trim_end_matches(".weight");
        Ok((norm_in(qkv)?, Block::Grouped(self.grouped_attention(&scope, qkv, place.index)?)))
    }

    fn kind_of_attention(&self, place: Place) -> Result<AttentionKind> {
        Ok(match place.letter {
            Some(Letter::Attention(kind)) => kind,
            _ if self.has_linear_attention(place.index)? => AttentionKind::Delta,
            _ if !self.args.is_set("multi_latent_attention")? => AttentionKind::Grouped,
            _ if self.args.text(VARIANT)? == Some("dsa") => AttentionKind::Sparse,
            _ => AttentionKind::Latent,
        })
    }

    fn has_linear_attention(&self, layer: usize) -> Result<bool> {
        if self.spec.delta_net.is_some() {
            return self.config.has_linear_attention(layer);
        }
        if !matches!(self.args.text(VARIANT)?, Some("gated_delta_net" | "gdn")) {
            return Ok(false);
        }
        match self.mark("linear_attention_freq", layer)? {
            Some(Mark::Listed(is_linear)) => Ok(is_linear),
            Some(Mark::Periodic { last, .. }) => Ok(!last),
            None => Err(unfit("Gated DeltaNet needs linear_attention_freq")),
        }
    }

    fn head_norms(&self, scope: &Scope, sizes: [usize; 3]) -> Result<HeadNorms> {
        if self.spec.wide_norms {
            return scope.head_norms(["q_norm.weight", "k_norm.weight"], sizes, true, self.norms);
        }
        if !self.args.is_set("qk_layernorm")?
            || self.args.is_set("qk_l2_norm")?
            || self.args.is_set(WEIGHTLESS)?
        {
            return Ok(HeadNorms::default());
        }
        let across = self.args.is_set("zoo_qk_norm_across_heads")?;
        scope.head_norms(["q_layernorm.weight", "k_layernorm.weight"], sizes, across, self.norms)
    }

    pub(super) fn grouped_attention(
        &self,
        scope: &Scope,
        module: &str,
        index: usize,
    ) -> Result<GroupedAttention> {
        let (args, window) = (&self.args, self.window(index)?);
        let (own_groups, size, value_size) = self.heads_of_kind(window.is_some())?;
        let heads = args.size("zoo_window_heads")?.filter(|_| window.is_some());
        let heads = heads.unwrap_or(args.required_size("num_attention_heads")?);
        let grouped = args.flag("group_query_attention")? != Some(false);
        let groups = own_groups.or(args.size("num_query_groups")?.filter(|_| grouped)).unwrap_or(heads);
        if !heads.is_multiple_of(groups) {
            return Err(unfit(format!("{heads} heads do not form {groups} query groups")));
        }
        let (share, gated) =
            (heads / groups, args.is_set("attention_output_gate")? || args.is_set("use_gated_attention")?);

        // Each group holds its queries, their gates, its key and its value.
        let group = (share * (1 + usize::from(gated)) + 1) * size + value_size;
        let biased = self.biased || args.is_set("add_qkv_bias")?;
        // Gates that have one row for each head follow the last group.
        let by_head = !gated && args.is_set("zoo_head_wise_attn_gate")?;
        let qkv = scope.biased(module, groups * group + usize::from(by_head) * heads, self.hidden, biased)?;
        let per_query =
            |first| (0..groups).flat_map(|index| starts(index * group + first, share, size)).collect();
        let norms = self.head_norms(scope, [heads, groups, size])?;
        let layout = HeadLayout {
            queries: per_query(0),
            keys: starts(group - size - value_size, groups, group),
            values: starts(group - value_size, groups, group),
            key_size: size,
            value_size,
            norms: norms.each_head,
        };
        let sinks = match self.softmax_type(window.is_some())? {
            Some("learnable") => Some(scope.tensor("core_attention.softmax_offset", &[heads])?),
            Some("off-by-one") => Some(Tensor::zeros(DType::F32, vec![heads])),
            Some("vanilla") | None => None,
            Some(_) => return args.refuse("softmax_type"),
        };
        let usual_scale = args.positive("zoo_query_pre_attn_scalar")?.unwrap_or(size as f64).powf(-0.5);
        let value_scale = args.positive("zoo_attention_value_scale")?;
        let gates = if gated {
            Some(per_query(share * size))
        } else {
            by_head.then(|| layout.one_gate_each(groups * group))
        };
        let block = GroupedAttention {
            qkv,
            layout,
            query_scale: self.query_scale()?,
            wide_norms: norms.across_heads,
            gates,
            values: value_scale.map_or(Values::Plain, |factor| Values::Scaled(factor as f32)),
            sharing: Sharing::Own,
            rotary: self.rotary(index, window)?,
            scale: args.positive("softmax_scale")?.unwrap_or(usual_scale) as f32,
            score_cap: args.positive("attn_logit_softcapping")?.map(|cap| cap as f32),
            window,
            chunk: None,
            sinks,
            indexer: None,
            output: scope.biased("linear_proj", self.hidden, heads * value_size, self.biased)?,
        };
        self.with_extras(block, index)
    }

    fn latent_attention(&self, scope: &Scope, place: Place, kind: AttentionKind) -> Result<LatentAttention> {
        let (args, hidden) = (self.args, self.hidden);
        args.allow("rotary_interleaved", &[json!(false)])?;
        args.allow("window_size", &[])?;
        args.allow("attn_logit_softcapping", &[])?;
        args.allow("softmax_type", &[json!("vanilla")])?;
        args.allow("attention_output_gate", &[json!(false)])?;
        args.allow("no_rope_freq", &[])?;
        args.allow("qk_l2_norm", &[json!(false)])?;
        if !args.is_set("qk_layernorm")? {
            // The Hugging Face pass always has these norms, so this is never the same model.
            return Err(unfit("qk_layernorm is off, so no module reads linear_kv_up_proj.layer_norm_weight"));
        }
        let sizes = latent_sizes(args)?;
        let LatentSizes { heads, latent, plain, rotated, value } = sizes;
        let rank = args.size("q_lora_rank")?;
        // Comparisons leave this epsilon out, so it may only be one of the two that are known to be in use.
        let epsilon =
            args.number("attention_latent_norm_epsilon")?.map_or(self.norms.epsilon, |own| own as f32);
        if epsilon != self.norms.epsilon && epsilon != FIXED_EPSILON {
            return args.refuse("attention_latent_norm_epsilon");
        }
        let style = NormStyle { epsilon, ..self.norms };
        // Sparse attention keeps these norms apart from Megatron 0.19 on, and in the next linear layer before.
        let is_native_sparse = kind == AttentionKind::Sparse && self.spec.indexer.is_none();
        let norm = |names: &[&str], size| {
            let name = match is_native_sparse {
                true if place.letter.is_some() => names[1],
                true => scope.either(&[names[1], names[0]]),
                false => self.spelling(scope, names),
            };
            scope.norm(name, size, style)
        };
        let query_norm = |rank| norm(&["linear_q_up_proj.layer_norm_weight", "q_layernorm.weight"], rank);
        let query = if rank.is_some() { "linear_q_up_proj" } else { "linear_q_proj" };
        let factor = args.positive("rotary_scaling_factor")?.unwrap_or(1.0);
        let gain = yarn_gain(factor, args.number("mscale_all_dim")?.unwrap_or(0.0)).powi(2);
        Ok(LatentAttention {
            sizes,
            query_down: rank.map(|rank| scope.linear("linear_q_down_proj", rank, hidden)).transpose()?,
            query_norm: rank.map(query_norm).transpose()?,
            query: scope.linear(query, heads * (plain + rotated), rank.unwrap_or(hidden))?,
            kv_down: scope.linear("linear_kv_down_proj", latent + rotated, hidden)?,
            kv_norm: norm(&["linear_kv_up_proj.layer_norm_weight", "kv_layernorm.weight"], latent)?,
            has_fixed_epsilon: self.config.fixes_latent_epsilon(),
            kv_up: scope.linear("linear_kv_up_proj", heads * (plain + value), latent)?,
            rotary: self.rotaries.full.placed(plain, true),
            scale: (gain / ((plain + rotated) as f64).sqrt()) as f32,
            keys: self.keys(scope, place, rank.unwrap_or(hidden), rotated)?,
            output: scope.biased("linear_proj", hidden, heads * value, self.biased)?,
        })
    }

    fn keys(&self, attention: &Scope, place: Place, query_inputs: usize, rotated: usize) -> Result<Keys> {
        let (args, config) = (self.args, &self.config.settings);
        let (period, offset) = if self.spec.indexer.is_some() {
            (config.whole("index_topk_freq")?, config.whole("index_skip_topk_offset")?.unwrap_or(0))
        } else if self.kind_of_attention(place)? == AttentionKind::Sparse {
            // Megatron-Bridge counts pairs for these two, and doubles them for its `HybridModel`.
            let offset = args.whole("dsa_indexer_skip_topk_offset")?.unwrap_or(0);
            (args.whole("dsa_indexer_topk_freq")?, offset.max(1))
        } else {
            return Ok(Keys::All);
        };
        let is_on_period =
            (place.index + 1).saturating_sub(offset).is_multiple_of(period.unwrap_or(1).max(1));
        if !is_on_period && !place.is_mtp {
            return Ok(Keys::ChosenEarlier);
        }
        args.allow("dsa_indexer_scoring_relu", &[json!(true)])?;
        args.allow("dsa_indexer_mode", &[json!("standard")])?;
        if rotated > 0 || self.spec.indexer.is_some() {
            args.allow("dsa_indexer_kpool", &[json!(1)])?;
        }
        Ok(Keys::Chosen(match self.spec.indexer {
            Some(heads) => self.spec_indexer(attention, heads, query_inputs, rotated)?,
            None => self.native_indexer(&attention.at("core_attention.indexer"), query_inputs, rotated)?,
        }))
    }

    fn native_indexer(&self, scope: &Scope, query_inputs: usize, rotated: usize) -> Result<Indexer> {
        let args = self.args;
        let need = |key| args.size(key)?.ok_or_else(|| unfit(format!("sparse attention needs {key}")));
        let (heads, size) = (need("dsa_indexer_n_heads")?, need("dsa_indexer_head_dim")?);
        ensure!(rotated <= size, "{SUBJECT}: the indexer's heads are smaller than their rotated part");
        let epsilon = args.number("dsa_indexer_k_norm_epsilon")?.map_or(self.norms.epsilon, |own| own as f32);
        let (keep, pool_size) =
            (need("dsa_indexer_topk")?, args.size("dsa_indexer_kpool")?.filter(|size| *size > 1));
        if pool_size.is_some() {
            args.allow("dsa_indexer_kpool_always_select_tail", &[json!(true)])?;
        }
        let pooling = pool_size.map(|pool| KeyPooling::read(scope, [pool, keep], [size, self.hidden]));
        Ok(Indexer {
            query: scope.linear("linear_wq_b", heads * size, query_inputs)?,
            key: scope.linear("linear_wk", size, self.hidden)?,
            key_norm: scope.layer_norm("k_norm", size, epsilon)?,
            weights: scope.linear("linear_weights_proj", heads, self.hidden)?,
            rotary: self.rotaries.full.placed(0, args.is_set("dsa_indexer_rope_interleaved")?),
            keep,
            pooling: pooling.transpose()?,
        })
    }

    /// The indexer that a spec builds. Megatron has no arguments for it, so its sizes are config.json's.
    fn spec_indexer(
        &self,
        scope: &Scope,
        order: IndexerHeads,
        query_inputs: usize,
        rotated: usize,
    ) -> Result<Indexer> {
        let config = &self.config.settings;
        let (heads, size) = (config.required_size("index_n_heads")?, config.required_size("index_head_dim")?);
        ensure!(rotated <= size, "config.json: index_head_dim is below the rotated part of a head");
        let is_last = order == IndexerHeads::RotatedLast || config.is_set("indexer_rope_interleave")?;
        let start = if is_last { size - rotated } else { 0 };
        Ok(Indexer {
            query: scope.linear("wq_b", heads * size, query_inputs)?,
            key: scope.linear("wk", size, self.hidden)?,
            key_norm: scope.layer_norm("k_norm", size, FIXED_EPSILON)?,
            weights: scope.linear("weights_proj", heads, self.hidden)?,
            rotary: self.rotaries.full.placed(start, self.config.interleaves_indexer()?),
            keep: config.required_size("index_topk")?,
            pooling: None,
        })
    }

    pub(super) fn delta_net(&self, scope: &Scope) -> Result<DeltaNet> {
        let sizes @ DeltaSizes { key_heads, key_size, value_heads, value_size } = DeltaSizes::of(self.args)?;
        if !value_heads.is_multiple_of(key_heads) {
            return Err(unfit(format!("{value_heads} value heads cannot share {key_heads} key heads")));
        }
        let (keys, values, parts) = (key_heads * key_size, value_heads * value_size, sizes.parts());
        let width = self.args.size("linear_conv_kernel_dim")?.unwrap_or(4);
        let (mixed, input) = (2 * keys + values, scope.joined("in_proj.weight", &parts, &[self.hidden])?);
        let (a_log, dt_bias) =
            (scope.tensor("A_log", &[value_heads])?, scope.tensor("dt_bias", &[value_heads])?);
        Ok(DeltaNet {
            input: Projection::new(scope.name("in_proj.weight"), input, None),
            qkv: starts(0, mixed, 1),
            gate: starts(mixed, values, 1),
            gate_activation: Activation::Silu,
            rates: starts(mixed + values, 2 * value_heads, 1),
            taps: scope.joined("conv1d.weight", &parts[..3], &[1, width])?.reshape(vec![mixed, width])?,
            rule: DeltaRule { key_heads, value_heads, key_size, value_size, a_log, dt_bias },
            norm: scope.norm("out_norm.weight", value_size, self.norms)?,
            output: scope.linear("out_proj", self.hidden, values)?,
        })
    }
}
