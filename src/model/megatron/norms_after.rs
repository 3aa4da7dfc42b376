//! Layers whose norms only follow their blocks, as a spec of Megatron-Bridge builds them.
//!
//! `linear_qkv` and `linear_fc1` are plain linear layers there, and the last one of each block holds a norm.

use super::Reader;
use super::attention::Place;
use crate::error::Result;
use crate::model::layer::{Block, Layer, Sublayer};
use crate::model::weights::Scope;

impl Reader<'_> {
    pub(super) fn layer_with_norms_after(&self, scope: &Scope, place: Place) -> Result<Layer> {
        let sublayer = |block, last_linear: &str| -> Result<Sublayer> {
            let norm = self.hidden_norm(&scope.at(last_linear), &["post_layernorm.weight"])?;
            Ok(Sublayer { connection: None, before: None, block, after: Some(norm) })
        };
        let attention = self.grouped_attention(&scope.at("self_attention"), "linear_qkv", place.index)?;
        let sublayers = vec![
            sublayer(Block::Grouped(attention), "self_attention.linear_proj")?,
            sublayer(self.feed_forward(&scope.at("mlp"), place)?, "mlp.linear_fc2")?,
        ];
        Ok(Layer::new(sublayers))
    }
}
