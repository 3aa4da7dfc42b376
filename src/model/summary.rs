//! The settings that a network computes with, in one spelling for both layouts.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::Network;
use super::blocks::keys_values::{Sharing, Values};
use super::blocks::rope::{Rotary, Scaling};
use super::blocks::{Keys, Nonlinearity};
use super::layer::{Block, Layer};
use super::streams::Connection;
use crate::device::{Activation, Groups, Router};

/// The value of one setting.
#[derive(Debug, PartialEq)]
pub struct Stated {
    /// Where layers differ, this lists each value with its layers.
    pub value: String,
    /// The layers that have the setting, where they all have one value.
    pub layers: Vec<usize>,
}

impl Stated {
    fn of_layers(by_value: BTreeMap<String, Vec<usize>>) -> Self {
        let mut each: Vec<Self> =
            by_value.into_iter().map(|(value, layers)| Self { value, layers }).collect();
        if each.len() == 1 {
            return each.remove(0);
        }
        Self::from(each.iter().map(Self::with_layers).collect::<Vec<_>>().join("; "))
    }

    pub fn with_layers(&self) -> String {
        format!("{} in layers {:?}", self.value, self.layers)
    }
}

impl From<String> for Stated {
    fn from(value: String) -> Self {
        Self { value, layers: Vec::new() }
    }
}

pub type Summary = BTreeMap<String, Stated>;

impl Network {
    /// Those of [`Network::settings`] that one layer has.
    pub fn settings_of(&self, layer: usize) -> Vec<(&'static str, String)> {
        self.layers.get(layer).map(layer_settings).unwrap_or_default()
    }

    /// Each setting that affects the result and is not a weight, under config.json's name where it has one.
    pub fn settings(&self) -> Summary {
        let mut by_value: BTreeMap<&str, BTreeMap<String, Vec<usize>>> = BTreeMap::new();
        for (index, layer) in self.layers.iter().enumerate() {
            for (key, value) in layer_settings(layer) {
                by_value.entry(key).or_default().entry(value).or_default().push(index);
            }
        }
        let whole = [
            ("num_hidden_layers", self.layers.len().to_string()),
            ("hidden_size", self.hidden_size().to_string()),
            ("vocab_size", self.vocab().to_string()),
            ("embedding_scale", self.embedding.scale.to_string()),
            ("final_logit_softcapping", or_none(self.logit_cap)),
        ];
        let scaled = (self.logit_scale != 1.0).then(|| ("logit_scale", self.logit_scale.to_string()));
        let whole = whole.into_iter().chain(scaled).map(|(key, value)| (key, Stated::from(value)));
        let of_layers = by_value.into_iter().map(|(key, values)| (key, Stated::of_layers(values)));
        of_layers.chain(whole).map(|(key, value)| (key.to_owned(), value)).collect()
    }
}

fn or_none(value: Option<impl Display>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}

fn layer_settings(layer: &Layer) -> Vec<(&'static str, String)> {
    let mut all = norm_settings(layer);
    let connection = layer.sublayers.iter().find_map(|sublayer| sublayer.connection.as_ref());
    all.extend(connection.into_iter().flat_map(Connection::settings));
    all.extend(branch_factors(layer));
    all.extend(layer.blocks().flat_map(block_settings));
    all.extend(layer.blocks().filter_map(output_factors));
    // An MLP beside experts has their settings.
    all.sort();
    all.dedup();
    all
}

fn norm_settings(layer: &Layer) -> Vec<(&'static str, String)> {
    let before = layer.epsilon().map(|epsilon| ("rms_norm_eps", epsilon));
    let after = layer.sublayers.iter().filter_map(|sublayer| Some(sublayer.after.as_ref()?.epsilon));
    let own =
        after.filter(|&epsilon| Some(epsilon) != layer.epsilon()).map(|epsilon| ("post_norm_eps", epsilon));
    before.into_iter().chain(own).map(|(key, epsilon)| (key, format!("{epsilon:e}"))).collect()
}

/// The factors before and after each of a layer's parallel branches.
fn branch_factors(layer: &Layer) -> Option<(&'static str, String)> {
    let mut factors = Vec::new();
    for sublayer in &layer.sublayers {
        if let Block::Parallel(branches) = &sublayer.block {
            factors.extend(branches.iter().map(|branch| [branch.input_scale, branch.output_scale]));
        }
    }
    factors.iter().any(|pair| *pair != [1.0; 2]).then(|| ("block_multipliers", format!("{factors:?}")))
}

/// The factors on the outputs of a block's first linear layer, in words that no layout changes.
fn output_factors(block: &Block) -> Option<(&'static str, String)> {
    let (key, factors) = match block {
        Block::Grouped(block) => {
            ("key_multiplier", vec![block.qkv.factors.as_ref()?[*block.layout.keys.first()? as usize]])
        }
        Block::Mamba(block) => {
            let (factors, mut end) = (block.input.factors.as_ref()?, 0);
            let last_of_part = |(_, width): (&str, usize)| {
                end += width;
                factors[end - 1]
            };
            ("ssm_multipliers", block.space.sizes.parts().map(last_of_part).into())
        }
        Block::Mlp(mlp) => ("gate_multiplier", vec![mlp.up.factors.as_ref()?[0]]),
        _ => return None,
    };
    Some((key, format!("{factors:?}")))
}

fn block_settings(block: &Block) -> Vec<(&'static str, String)> {
    let mut all = Vec::new();
    match block {
        Block::Grouped(block) => {
            all.extend(rope_settings(&block.rotary));
            all.extend(block.indexer.iter().flat_map(|indexer| indexer.settings()));
            all.extend([
                ("num_attention_heads", block.layout.queries.len().to_string()),
                ("num_key_value_heads", block.layout.keys.len().to_string()),
                ("attention_scale", format!("{:.5e}", block.scale)),
                ("sliding_window", or_none(block.window)),
                ("query_scale_by_position", or_none(block.query_scale)),
            ]);
            let has_norms = block.layout.norms.is_some() || block.wide_norms.is_some();
            all.extend([
                ("use_qk_norm", has_norms.to_string()),
                ("attention_chunk_size", or_none(block.chunk)),
                ("attn_logit_softcapping", or_none(block.score_cap)),
                ("shares_keys_and_values", (block.sharing == Sharing::Reads).to_string()),
            ]);
            if let Values::Scaled(factor) = block.values {
                all.push(("attention_value_scale", factor.to_string()));
            }
        }
        Block::Latent(block) => {
            all.extend(rope_settings(&block.rotary));
            all.push(("num_attention_heads", block.sizes.heads.to_string()));
            all.push(("attention_scale", format!("{:.5e}", block.scale)));
            if let Keys::Chosen(indexer) = &block.keys {
                all.push(("index_topk", indexer.keep.to_string()));
                let pool_size = indexer.pooling.as_ref().map_or(1, |pooling| pooling.pools.size);
                all.extend((pool_size > 1).then(|| ("index_kpool", pool_size.to_string())));
                all.push(("indexer_norm_eps", format!("{:e}", indexer.key_norm.epsilon)));
                if indexer.rotary.size > 0 {
                    all.push(("indexer_rope_interleave", indexer.rotary.interleaved.to_string()));
                }
            }
        }
        Block::Compressed(block) => {
            all.extend(rope_settings(&block.rotary).into_iter().chain(block.settings()))
        }
        Block::ChannelDelta(block) => all.extend(block.settings()),
        Block::Delta(block) => {
            if block.gate_activation == Activation::Sigmoid {
                all.push(("output_gate_type", "sigmoid".into()));
            }
            all.push(("linear_num_key_heads", block.rule.key_heads.to_string()));
            all.push(("linear_num_value_heads", block.rule.value_heads.to_string()));
        }
        Block::NGrams(block) => all.extend(block.settings()),
        Block::Mamba(block) => {
            all.push(("mamba_num_heads", block.space.sizes.heads.to_string()));
            all.push(("n_groups", block.space.sizes.groups.to_string()));
            if block.space.norm_before_gate && block.space.norm_scale.is_some() {
                all.push(("mamba_norm_before_gate", true.to_string()));
            }
        }
        Block::Mlp(mlp) => all.extend(mlp_settings(mlp.nonlinearity)),
        Block::Moe(moe) => {
            all.extend(router_settings(&moe.router));
            all.extend(moe.table.as_ref().map(|_| ("mlp_layer_types", "hash_moe".to_owned())));
            all.extend(mlp_settings(moe.nonlinearity));
        }
        Block::LayerInput(_) | Block::Parallel(_) => {}
    }
    all
}

fn mlp_settings(nonlinearity: Nonlinearity) -> Vec<(&'static str, String)> {
    if let Nonlinearity::ClampedSwiglu(limit) = nonlinearity {
        return vec![
            ("hidden_act", "silu".into()),
            ("swiglu_limit", format!("{limit} after the activation")),
        ];
    }
    let Nonlinearity::Gated(glu) = nonlinearity else { return vec![("hidden_act", "relu2".into())] };
    vec![
        ("hidden_act", format!("{:?}", glu.activation).to_lowercase()),
        ("swiglu_limit", or_none(Some(glu.limit).filter(|limit| limit.is_finite()))),
    ]
}

fn router_settings(router: &Router) -> [(&'static str, String); 6] {
    let kept = |groups: Groups| format!("{} of {}", groups.kept, groups.count);
    let ranking = |groups: Groups| format!("groups by their best {}", groups.best);
    [
        ("num_experts_per_tok", router.top_k.to_string()),
        ("scoring_func", format!("{:?}", router.score).to_lowercase()),
        ("norm_topk_prob", router.normalise.to_string()),
        ("routed_scaling_factor", router.scale.to_string()),
        ("topk_group", or_none(router.groups.map(kept))),
        ("topk_method", router.groups.map_or("greedy".into(), ranking)),
    ]
}

fn rope_settings(rotary: &Rotary) -> Vec<(&'static str, String)> {
    if rotary.size == 0 {
        return vec![("rotary_dim", "0".into())];
    }
    let scaling = match &rotary.scaling {
        Scaling::None => "none".into(),
        other => format!("{other:?}"),
    };
    vec![
        ("rope_theta", rotary.base.to_string()),
        ("rope_scaling", scaling),
        ("rotary_dim", rotary.size.to_string()),
        ("rope_interleave", rotary.interleaved.to_string()),
    ]
}
