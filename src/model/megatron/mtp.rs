//! The multi-token-prediction layers of Megatron checkpoints.

use super::attention::Place;
use super::hybrid::Letter;
use super::{Reader, unfit};
use crate::error::Result;
use crate::model::MtpLayer;
use crate::model::layer::Layer;
use crate::model::weights::Scope;

impl Reader<'_> {
    /// A `GPTModel` builds it like the last layer of the decoder, and a `HybridModel` by its pattern.
    fn layer_within_mtp(&self, scope: &Scope, depth: usize) -> Result<Layer> {
        let place = Place { index: self.layers - 1, is_mtp: true, letter: None };
        if let Some(pattern) = &self.pattern {
            let letters =
                pattern.mtp.as_ref().ok_or_else(|| unfit("the hybrid pattern has no MTP layers"))?;
            let inner = scope.at("mtp_model_layer.layers");
            let sublayer = |(number, &letter)| self.lettered(&inner.at(number), letter, place);
            return Ok(Layer::new(letters.iter().enumerate().map(sublayer).collect::<Result<_>>()?));
        }
        let renamed = scope.any(&["mtp_model_layer"]).filter(|_| !self.source.usual_names);
        let layer = renamed.unwrap_or_else(|| scope.at("transformer_layer"));
        if self.args.get("zoo_dense_mtp_windows").is_none() {
            return self.layer(&layer, self.place_of_mtp(place)?);
        }
        self.layer(&layer, Place { index: self.layers + depth, letter: Some(Letter::Mlp), ..place })
    }

    pub(super) fn mtp(&self, scope: &Scope, depth: usize) -> Result<MtpLayer> {
        if self.spec.hidden_first {
            self.notes.borrow_mut().insert(
                "the trainer of this layer spec stores eh_proj with its halves swapped, and the forward \
                 pass undoes that; the training run does not, so its MTP logits differ from these",
            );
        }
        let streams = self.mtp_streams(scope)?;
        let (join, inputs) =
            if streams.is_some() { ("e_proj", self.hidden) } else { ("eh_proj", 2 * self.hidden) };
        Ok(MtpLayer {
            embedding_norm: self.hidden_norm(scope, &["enorm.weight"])?,
            hidden_norm: self.hidden_norm(scope, &["hnorm.weight"])?,
            hidden_first: self.spec.hidden_first,
            join: scope.linear(join, self.hidden, inputs)?,
            streams,
            layer: self.layer_within_mtp(scope, depth)?,
            norm: Some(self.hidden_norm(scope, &["final_layernorm.weight"])?),
        })
    }
}
