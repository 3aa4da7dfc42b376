//! Chooses the kind of a Hugging Face layer, and reads the usual one: a mixer and an MLP, with their norms.

use super::Reader;
use crate::error::Result;
use crate::model::layer::{Layer, Sublayer};
use crate::model::weights::{NormStyle, Scope};

impl Reader<'_> {
    /// `index` chooses among the config's per-layer settings.
    pub(super) fn layer(&self, scope: &Scope, index: usize) -> Result<Layer> {
        if self.config.single_blocks()?.is_some() {
            return Ok(Layer::new(vec![self.single_block(scope, index)?]));
        }
        if let Some(layer) = self.gated_layer(scope, index)? {
            return Ok(layer);
        }
        if self.config.has_compressed_attention() {
            return self.compressed_layer(scope, Some(index));
        }
        if self.config.conventions.beside_mamba {
            return self.layer_with_mamba(scope, index);
        }
        let norm = |module: &str| scope.norm(&format!("{module}.weight"), self.hidden, self.norms);
        let epsilon =
            self.config.settings.number("post_norm_eps")?.map_or(self.norms.epsilon, |own| own as f32);
        let after = NormStyle { epsilon, ..self.norms };
        let optional = |module: &str| scope.optional_norm(&format!("{module}.weight"), self.hidden, after);
        let has = |module: &str| scope.has(&format!("{module}.weight"));
        if has("post_feedforward_layernorm") && !has("pre_feedforward_layernorm") && !has("input_layernorm") {
            let before_norm = |block, module| {
                norm(module).map(|norm| Sublayer { connection: None, before: None, block, after: Some(norm) })
            };
            let mixer = before_norm(self.mixer(scope, index)?, "post_attention_layernorm")?;
            let mlp = before_norm(self.feed_forward(scope)?, "post_feedforward_layernorm")?;
            return Ok(Layer::new(vec![mixer, mlp]));
        }
        // `post_attention_layernorm` is the norm before the MLP, unless the layer has another for that.
        let [after_mixer, before_mlp, after_mlp] = if scope.has("pre_feedforward_layernorm.weight") {
            ["post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"]
        } else if scope.has("pre_mlp_layernorm.weight") {
            ["post_self_attn_layernorm", "pre_mlp_layernorm", "post_mlp_layernorm"]
        } else {
            ["post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm"]
        };
        let mixer = Sublayer {
            connection: self.connection(scope, "attn")?,
            before: Some(norm("input_layernorm")?),
            block: self.mixer(scope, index)?,
            after: optional(after_mixer)?,
        };
        let mlp = Sublayer {
            connection: self.connection(scope, "ffn")?,
            before: Some(norm(before_mlp)?),
            block: self.with_listed_limits(self.feed_forward(scope)?, index)?,
            after: optional(after_mlp)?,
        };
        Ok(Layer::new(vec![mixer, mlp]))
    }
}
