//! What a trainer's own code adds to Megatron's attention, and the whole layers that Megatron-Bridge puts
//! in a `HybridModel`.

use super::Reader;
use super::attention::Place;
use super::hybrid::Letter;
use crate::device::Norm;
use crate::error::Result;
use crate::model::blocks::GroupedAttention;
use crate::model::blocks::query_scale::QueryScale;
use crate::model::layer::{Block, Layer, Sublayer};
use crate::model::weights::{NormStyle, Scope};

/// Each `*` of the pattern has an MLP too, and the language model has no prefix beside a tower.
pub(super) const WHOLE_LAYERS: &str = "zoo_attention_layers_hold_mlps";
pub(super) const WEIGHTLESS: &str = "zoo_weightless_qk_norms";

impl Reader<'_> {
    pub(super) fn with_extras(&self, mut block: GroupedAttention, index: usize) -> Result<GroupedAttention> {
        let (args, has_rope) = (self.args, block.rotary.size > 0);
        // Despite its name, Megatron's L2 norm divides by the root of the mean square.
        let has_l2_norms =
            args.is_set("qk_l2_norm")? && (has_rope || !args.is_set("zoo_qk_l2_norm_only_with_rope")?);
        if has_l2_norms || args.is_set(WEIGHTLESS)? {
            let norm = Norm::weightless(block.layout.key_size, self.norms.epsilon)?;
            block.layout.norms = Some([norm.clone(), norm]);
        }
        if args.is_set("zoo_query_scale_without_rope")? {
            let from_next_position = |scale| QueryScale { offset: 1, ..scale };
            block.query_scale = block.query_scale.filter(|_| !has_rope).map(from_next_position);
        }
        block.chunk = args.whole_at("zoo_attention_chunks", index)?.filter(|chunk| *chunk > 0);
        Ok(block)
    }

    /// Its four norms are modules of their own, and the attention and the MLP hold those that follow them.
    pub(super) fn whole_layer(&self, scope: &Scope, place: Place) -> Result<Layer> {
        let epsilon = self.args.number("zoo_post_norm_epsilon")?.map_or(self.norms.epsilon, |own| own as f32);
        let sublayer = |before: &str, module: &Scope, block| -> Result<Sublayer> {
            let after =
                module.norm("post_layernorm.weight", self.hidden, NormStyle { epsilon, ..self.norms })?;
            let before = self.hidden_norm(scope, &[before])?;
            Ok(Sublayer { connection: None, before: Some(before), block, after: Some(after) })
        };
        let (attention, mlp) = (scope.at("self_attention"), scope.at("mlp"));
        let mixer = Block::Grouped(self.grouped_attention(&attention, "linear_qkv", place.index)?);
        let dense = self.feed_forward(&mlp, Place { letter: Some(Letter::Mlp), ..place })?;
        Ok(Layer::new(vec![
            sublayer("input_layernorm.weight", &attention, mixer)?,
            sublayer("pre_mlp_layernorm.weight", &mlp, dense)?,
        ]))
    }
}
