//! The attention blocks of Hugging Face checkpoints.

use serde::Deserialize;

use super::head_sizes::HeadSizes;
use super::{ConfigView, Reader};
use crate::device::{Activation, DeltaRule, HeadLayout};
use crate::error::{Result, ensure};
use crate::model::blocks::key_pools::KeyPooling;
use crate::model::blocks::keys_values::{Sharing, Values};
use crate::model::blocks::{
    DeltaNet, GroupedAttention, Indexer, Keys, LatentAttention, LatentSizes, Projection, spans, starts,
};
use crate::model::disagreements::FIXED_EPSILON;
use crate::model::layer::Block;
use crate::model::weights::{HeadNorms, NormStyle, Scope};

/// How transformers' Gated DeltaNet has its input projections.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeltaInputs {
    /// `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    Apart,
    /// `in_proj_qkvz` and `in_proj_ba`, each grouped by key head.
    ByKeyHead,
}

impl Reader<'_> {
    pub(super) fn mixer(&self, layer: &Scope, index: usize) -> Result<Block> {
        let (window, attention) = (self.config.window(index)?, layer.at("self_attn"));
        Ok(if let Some(scope) = layer.any(&["linear_attn"]) {
            let inputs =
                if scope.has("in_proj_qkvz.weight") { DeltaInputs::ByKeyHead } else { DeltaInputs::Apart };
            Block::Delta(delta_net(&scope, inputs, &self.config, self.hidden)?)
        } else if attention.has("b_proj.weight") {
            Block::ChannelDelta(self.channel_delta_net(&attention)?)
        } else if attention.has("kv_b_proj.weight") {
            Block::Latent(self.latent_attention(&attention)?)
        } else {
            let block =
                self.with_extras(self.grouped_attention(&attention, index, window)?, &attention, index)?;
            Block::Grouped(self.with_block_indexer(&attention, block)?)
        })
    }

    pub(super) fn grouped_attention(
        &self,
        scope: &Scope,
        index: usize,
        window: Option<usize>,
    ) -> Result<GroupedAttention> {
        let (settings, hidden) = (&self.config.settings, self.hidden);
        let HeadSizes { heads, groups, key_size: size, value_size } = self.sizes_of_layer(index, window)?;
        let fused = scope.has("qkv_proj.weight");
        // A gated query head is followed by its gate.
        let gated = !fused && scope.linear_shape("q_proj")?[0] == 2 * heads * size;
        let step = if gated { 2 * size } else { size };
        let qkv = if fused {
            scope.linear("qkv_proj", (heads + groups) * size + groups * value_size, hidden)?
        } else {
            Projection::packed(&[
                scope.linear("q_proj", heads * step, hidden)?,
                scope.linear("k_proj", groups * size, hidden)?,
                scope.linear("v_proj", groups * value_size, hidden)?,
            ])?
        };
        let names = ["q_norm.weight", "k_norm.weight"];
        let norms = match scope.rows(names[0]) {
            Some(width) => scope.head_norms(names, [heads, groups, size], width != size, self.norms)?,
            None => HeadNorms::default(),
        };
        let layout = HeadLayout {
            queries: starts(0, heads, step),
            keys: starts(heads * step, groups, size),
            values: starts(heads * step + groups * size, groups, value_size),
            key_size: size,
            value_size,
            norms: norms.each_head,
        };
        let rotary = match self.config.has_rope(index, window)? {
            true => self.rotaries.for_window(window).placed(0, self.config.conventions.interleaved_rope),
            false => self.rotaries.full.still(),
        };
        let own = |key| match self.config.conventions.own_settings.iter().any(|own| own == key) {
            true => settings.positive(key),
            false => Ok(None),
        };
        let (value_scale, score_cap) = (own("attention_value_scale")?, own("attn_logit_softcapping")?);
        Ok(GroupedAttention {
            qkv,
            layout,
            query_scale: self.config.query_scale()?,
            wide_norms: norms.across_heads,
            gates: gated.then(|| starts(size, heads, step)),
            values: value_scale.map_or(Values::Plain, |factor| Values::Scaled(factor as f32)),
            sharing: Sharing::Own,
            rotary,
            scale: settings.positive("query_pre_attn_scalar")?.unwrap_or(size as f64).powf(-0.5) as f32,
            score_cap: score_cap.map(|cap| cap as f32),
            window,
            chunk: None,
            sinks: scope.optional(scope.either(&["sinks", "attention_sink_bias"]), &[heads])?,
            indexer: None,
            output: scope.linear("o_proj", hidden, heads * value_size)?,
        })
    }

    fn latent_attention(&self, scope: &Scope) -> Result<LatentAttention> {
        let (settings, hidden) = (&self.config.settings, self.hidden);
        let sizes = LatentSizes {
            heads: settings.required_size("num_attention_heads")?,
            latent: settings.required_size("kv_lora_rank")?,
            plain: settings.required_size("qk_nope_head_dim")?,
            rotated: self.head_size,
            value: settings.required_size("v_head_dim")?,
        };
        let LatentSizes { heads, latent, plain, rotated, value } = sizes;
        let rank = scope.has("q_a_proj.weight").then(|| settings.required_size("q_lora_rank")).transpose()?;
        ensure!(settings.get("qk_rope_head_dim").is_some(), "config.json: qk_rope_head_dim is missing");
        let has_fixed_epsilon = self.config.fixes_latent_epsilon();
        let style =
            if has_fixed_epsilon { NormStyle { epsilon: FIXED_EPSILON, ..self.norms } } else { self.norms };
        let keys = match (scope.any(&["indexer"]), settings.get("index_topk")) {
            (Some(scope), _) => Keys::Chosen(self.indexer(&scope, rank.unwrap_or(hidden), rotated)?),
            (None, Some(_)) => Keys::ChosenEarlier,
            (None, None) => Keys::All,
        };
        let query = if rank.is_some() { "q_b_proj" } else { "q_proj" };
        Ok(LatentAttention {
            sizes,
            query_down: rank.map(|rank| scope.linear("q_a_proj", rank, hidden)).transpose()?,
            query_norm: rank.map(|rank| scope.norm("q_a_layernorm.weight", rank, style)).transpose()?,
            query: scope.linear(query, heads * (plain + rotated), rank.unwrap_or(hidden))?,
            kv_down: scope.linear("kv_a_proj_with_mqa", latent + rotated, hidden)?,
            kv_norm: scope.norm("kv_a_layernorm.weight", latent, style)?,
            has_fixed_epsilon,
            kv_up: scope.linear("kv_b_proj", heads * (plain + value), latent)?,
            rotary: self.rotaries.full.placed(plain, settings.flag("rope_interleave")?.unwrap_or(true)),
            scale: (self.config.latent_gain()? / ((plain + rotated) as f64).sqrt()) as f32,
            keys,
            output: scope.linear("o_proj", hidden, heads * value)?,
        })
    }

    fn indexer(&self, scope: &Scope, query_inputs: usize, rotated: usize) -> Result<Indexer> {
        let settings = &self.config.settings;
        let (heads, size) =
            (settings.required_size("index_n_heads")?, settings.required_size("index_head_dim")?);
        ensure!(rotated <= size, "config.json: index_head_dim is below qk_rope_head_dim");
        let keep = settings.required_size("index_topk")?;
        let pool_size = settings.size("index_kpool")?;
        if pool_size > Some(1) {
            // Without the tail, the first queries would see no key at all.
            settings.allow("index_kpool_always_select_tail", &[true.into()])?;
        }
        if pool_size.is_some() {
            settings.allow("qk_rope_head_dim", &[0.into()])?;
        }
        let pooling = pool_size.map(|pool| KeyPooling::read(scope, [pool, keep], [size, self.hidden]));
        Ok(Indexer {
            query: scope.linear("wq_b", heads * size, query_inputs)?,
            key: scope.linear("wk", size, self.hidden)?,
            key_norm: scope.layer_norm("k_norm", size, FIXED_EPSILON)?,
            weights: scope.linear("weights_proj", heads, self.hidden)?,
            rotary: self.rotaries.full.placed(0, self.config.interleaves_indexer()?),
            keep,
            pooling: pooling.transpose()?,
        })
    }
}

/// transformers' Gated DeltaNet, which slime runs unchanged within Megatron.
pub fn delta_net(scope: &Scope, inputs: DeltaInputs, config: &ConfigView, hidden: usize) -> Result<DeltaNet> {
    let settings = &config.settings;
    settings.allow("hidden_act", &["silu".into(), "swish".into()])?;
    let (key_heads, key_size) =
        (settings.required_size("linear_num_key_heads")?, settings.required_size("linear_key_head_dim")?);
    let (value_heads, value_size) =
        (settings.required_size("linear_num_value_heads")?, settings.required_size("linear_value_head_dim")?);
    ensure!(
        value_heads.is_multiple_of(key_heads),
        "config.json: {value_heads} value heads cannot share {key_heads} key heads"
    );
    let (keys, values) = (key_heads * key_size, value_heads * value_size);
    let (mixed, all) = (2 * keys + values, 2 * keys + 2 * values);
    let linear = |module, outputs| scope.linear(module, outputs, hidden);

    let (input, qkv, gate, rates) = if inputs == DeltaInputs::ByKeyHead {
        let input =
            Projection::packed(&[linear("in_proj_qkvz", all)?, linear("in_proj_ba", 2 * value_heads)?])?;
        let (share, own_values) = (value_heads / key_heads, values / key_heads);
        let part = |first, size| spans(&starts(first, key_heads, all / key_heads), size);
        let rate = |first| spans(&starts(all + first, key_heads, 2 * share), share);
        let qkv = [part(0, key_size), part(key_size, key_size), part(2 * key_size, own_values)].concat();
        (input, qkv, part(2 * key_size + own_values, own_values), [rate(0), rate(share)].concat())
    } else {
        let input = Projection::packed(&[
            linear("in_proj_qkv", mixed)?,
            linear("in_proj_z", values)?,
            linear("in_proj_b", value_heads)?,
            linear("in_proj_a", value_heads)?,
        ])?;
        (input, starts(0, mixed, 1), starts(mixed, values, 1), starts(all, 2 * value_heads, 1))
    };
    let (a_log, dt_bias) = (scope.tensor("A_log", &[value_heads])?, scope.tensor("dt_bias", &[value_heads])?);
    let width = settings.required_size("linear_conv_kernel_dim")?;
    Ok(DeltaNet {
        input,
        qkv,
        rates,
        gate,
        gate_activation: Activation::Silu,
        taps: scope.tensor("conv1d.weight", &[mixed, 1, width])?.reshape(vec![mixed, width])?,
        rule: DeltaRule { key_heads, value_heads, key_size, value_size, a_log, dt_bias },
        norm: scope.norm(
            "norm.weight",
            value_size,
            NormStyle { zero_centred: false, ..config.norm_style()? },
        )?,
        output: scope.linear("out_proj", hidden, values)?,
    })
}
