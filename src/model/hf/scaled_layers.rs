//! [Scaled layers](crate::model::layer::scaled_layers), as transformers has them.

use serde_json::json;

use super::head_sizes::HeadSizes;
use super::{Reader, activation};
use crate::config::Settings;
use crate::device::{Activation, HeadLayout, Norm};
use crate::error::Result;
use crate::model::blocks::keys_values::{Sharing, Values};
use crate::model::blocks::layer_inputs::LayerInputs;
use crate::model::blocks::{GroupedAttention, Projection};
use crate::model::layer::scaled_layers::{mlp_beside_experts, share_keys};
use crate::model::layer::{Block, Layer, Sublayer};
use crate::model::weights::Scope;

impl Reader<'_> {
    pub(super) fn scaled_layers(&self, decoder: &Scope, count: usize) -> Result<Vec<Layer>> {
        let settings = &self.config.settings;
        // Only the tokens of an image then see later ones.
        settings.allow("use_bidirectional_attention", &[json!(false), json!("vision")])?;
        let shared = settings.whole("num_kv_shared_layers")?.unwrap_or(0);
        let inputs = self.layer_inputs(decoder, count)?;
        let layer = |index: usize| {
            let scope = decoder.at(format_args!("layers.{index}"));
            let attention =
                self.unscaled_attention(&scope.at("self_attn"), index, count - index <= shared)?;
            let mut sublayers = vec![
                self.between(&scope, Some("input"), Block::Grouped(attention), "post_attention")?,
                self.mlp_and_experts(&scope)?,
            ];
            sublayers.extend(inputs.as_ref().map(|inputs| inputs.sublayer(&scope, index)).transpose()?);
            Ok(Layer { scale: Some(scope.tensor("layer_scalar", &[1])?), ..Layer::new(sublayers) })
        };
        let mut layers = (0..count).map(layer).collect::<Result<Vec<_>>>()?;
        share_keys(&mut layers, shared)?;
        Ok(layers)
    }

    fn layer_inputs(&self, decoder: &Scope, layers: usize) -> Result<Option<LayerInputs>> {
        let settings = &self.config.settings;
        if settings.whole("hidden_size_per_layer_input")?.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let size = settings.required_size("hidden_size_per_layer_input")?;
        let vocab = settings.required("vocab_size_per_layer_input", Settings::whole)?;
        let names = ["embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"];
        let activation = activation(settings, "hidden_activation")?.unwrap_or(Activation::GeluTanh);
        LayerInputs::read(decoder, names, [vocab, layers, size, self.hidden], activation, self.norms)
            .map(Some)
    }

    /// A block between the norms whose names start so.
    fn between(&self, layer: &Scope, before: Option<&str>, block: Block, after: &str) -> Result<Sublayer> {
        let norm = |start| layer.norm(&format!("{start}_layernorm.weight"), self.hidden, self.norms);
        Ok(Sublayer {
            connection: None,
            before: before.map(norm).transpose()?,
            block,
            after: Some(norm(after)?),
        })
    }

    fn unscaled_attention(&self, scope: &Scope, index: usize, shares: bool) -> Result<GroupedAttention> {
        let window = self.config.window(index)?;
        let HeadSizes { heads, groups, key_size: size, .. } = self.sizes_of_layer(index, window)?;
        let keys_are_values = window.is_none() && self.config.settings.is_set("attention_k_eq_v")?;
        // A layer that shares keys and values may have weights for its own, whose results nothing reads.
        let has = |module: &str| !shares || scope.has(&format!("{module}.weight"));
        let mut parts = vec![scope.linear("q_proj", heads * size, self.hidden)?];
        for module in ["k_proj", "v_proj"].into_iter().take(if keys_are_values { 1 } else { 2 }) {
            parts.extend(has(module).then(|| scope.linear(module, groups * size, self.hidden)).transpose()?);
        }
        let key_norm = if has("k_norm") { "k_norm.weight" } else { "q_norm.weight" };
        let mut layout = HeadLayout::end_to_end(heads, groups, size, size);
        layout.norms =
            Some([scope.norm("q_norm.weight", size, self.norms)?, scope.norm(key_norm, size, self.norms)?]);
        if keys_are_values {
            layout.values.clone_from(&layout.keys);
        }
        Ok(GroupedAttention {
            qkv: Projection::packed(&parts)?,
            layout,
            wide_norms: None,
            gates: None,
            values: Values::Normalised(Norm::weightless(size, self.norms.epsilon)?),
            sharing: Sharing::Own,
            rotary: self.rotaries.for_window(window).clone(),
            query_scale: None,
            scale: 1.0,
            score_cap: None,
            window,
            chunk: None,
            sinks: None,
            indexer: None,
            output: scope.linear("o_proj", self.hidden, heads * size)?,
        })
    }

    fn mlp_and_experts(&self, layer: &Scope) -> Result<Sublayer> {
        let mlp = self.mlp(&layer.at("mlp"), self.hidden, None)?;
        if !self.config.settings.is_set("enable_moe_block")? {
            return self.between(layer, Some("pre_feedforward"), Block::Mlp(mlp), "post_feedforward");
        }
        let norm = |name| layer.norm(name, self.hidden, self.norms);
        let mut moe = self.moe(layer, &layer.at("experts"))?;
        moe.expert_scales = Some(layer.tensor("router.per_expert_scale", &[moe.router.experts])?);
        let both = mlp_beside_experts(
            (mlp, [norm("pre_feedforward_layernorm.weight")?, norm("post_feedforward_layernorm_1.weight")?]),
            (
                moe,
                [norm("pre_feedforward_layernorm_2.weight")?, norm("post_feedforward_layernorm_2.weight")?],
            ),
            norm("router.scale")?,
        )?;
        self.between(layer, None, both, "post_feedforward")
    }
}
