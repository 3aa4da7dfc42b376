//! Chooses the kind of a Megatron layer, and reads those of `GPTModel` and `HybridModel`.

use super::Reader;
use super::attention::Place;
use super::beside_mamba::BESIDE_MAMBA;
use super::gated_attention::WHOLE_LAYERS;
use super::hybrid::{Letter, Pattern};
use crate::device::Norm;
use crate::error::Result;
use crate::model::layer::{Block, Layer, Sublayer};
use crate::model::weights::Scope;

impl Reader<'_> {
    /// The norm after a block: that of a spec, if `argument` asks for it, or else that of Megatron-Bridge.
    fn post_norm(&self, scope: &Scope, argument: &'static str, last_linear: &str) -> Result<Option<Norm>> {
        let name = if self.spec.post_norms && self.args.is_set(argument)? {
            format!("{argument}.weight")
        } else if self.args.is_set("zoo_post_layernorms")? {
            format!("{last_linear}.post_layernorm.weight")
        } else if self.args.is_set("zoo_post_layernorms_in_blocks")? {
            // ms-swift's are modules of the attention and of the MLP.
            format!("{}.{argument}.weight", last_linear.split('.').next().unwrap_or_default())
        } else {
            return Ok(None);
        };
        self.hidden_norm(scope, &[&name]).map(Some)
    }

    pub(super) fn decoder_layer(&self, root: &Scope, index: usize) -> Result<Layer> {
        let scope = |number: usize| root.at(format_args!("decoder.layers.{number}"));
        if let Some(layer) = self.gated_layer(&scope(index), index)? {
            return Ok(layer);
        }
        let place = Place { index, is_mtp: false, letter: None };
        if self.args.is_set(WHOLE_LAYERS)? {
            let layer = self.whole_layer(&scope(index), place)?;
            return self.check_keys(&scope(index)).map(|()| layer);
        }
        let Some(Pattern { decoder, per_layer, .. }) = &self.pattern else {
            let layer = self.layer(&scope(index), place)?;
            return self.check_keys(&scope(index)).map(|()| layer);
        };
        let numbers = index * per_layer..(index + 1) * per_layer;
        let sublayer = |number| self.lettered(&scope(number), decoder[number], place);
        let sublayers = numbers.clone().map(sublayer).collect::<Result<_>>()?;
        numbers.into_iter().try_for_each(|number| self.check_keys(&scope(number)))?;
        Ok(Layer::new(sublayers))
    }

    /// A layer of a `GPTModel`.
    pub(super) fn layer(&self, scope: &Scope, place: Place) -> Result<Layer> {
        if self.args.is_set(BESIDE_MAMBA)? {
            return self.layer_with_mamba(scope, place.index);
        }
        if self.args.is_set("zoo_only_post_layernorms")? {
            return self.layer_with_norms_after(scope, place);
        }
        let connected = |stem, sublayer| {
            self.spec_connection(scope, stem).map(|connection| Sublayer { connection, ..sublayer })
        };
        Ok(Layer::new(vec![
            connected("hc_attn", self.attention_sublayer(scope, place)?)?,
            connected("hc_ffn", self.mlp_sublayer(scope, place)?)?,
        ]))
    }

    /// A layer of a `HybridModel`.
    pub(super) fn lettered(&self, scope: &Scope, letter: Letter, place: Place) -> Result<Sublayer> {
        let place = Place { letter: Some(letter), ..place };
        let (connection, scope) = self.connection(scope)?;
        Ok(Sublayer { connection, ..self.unconnected(&scope, letter, place)? })
    }

    fn unconnected(&self, scope: &Scope, letter: Letter, place: Place) -> Result<Sublayer> {
        match letter {
            Letter::Attention(_) => self.attention_sublayer(scope, place),
            Letter::Mlp | Letter::Experts => self.mlp_sublayer(scope, place),
            Letter::Mamba => Ok(Sublayer {
                connection: None,
                before: Some(self.hidden_norm(scope, &["mixer.in_proj.layer_norm_weight", "norm.weight"])?),
                block: Block::Mamba(self.mamba(&scope.at("mixer"))?),
                after: None,
            }),
        }
    }

    fn attention_sublayer(&self, scope: &Scope, place: Place) -> Result<Sublayer> {
        let (before, block) = self.mixer(scope, place)?;
        let after = self.post_norm(scope, "post_self_attn_layernorm", "self_attention.linear_proj")?;
        Ok(Sublayer { connection: None, before: Some(before), block, after })
    }

    fn mlp_sublayer(&self, scope: &Scope, place: Place) -> Result<Sublayer> {
        let mut block = self.feed_forward(&scope.at("mlp"), place)?;
        block.limit_after_activation(
            self.args,
            ["zoo_swiglu_limits", "zoo_swiglu_limits_shared"],
            place.index,
        )?;
        // Transformer Engine keeps a norm in the next linear layer, where only one follows.
        let (fused, apart) = ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight");
        let names = if matches!(block, Block::Mlp(_)) { [fused, apart] } else { [apart, fused] };
        Ok(Sublayer {
            connection: None,
            before: Some(self.hidden_norm(scope, &names)?),
            block,
            after: self.post_norm(scope, "post_mlp_layernorm", "mlp.linear_fc2")?,
        })
    }
}
