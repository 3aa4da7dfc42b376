//! The multi-token-prediction layers of Hugging Face checkpoints.

use super::Reader;
use super::conventions::Conventions;
use crate::error::Result;
use crate::model::MtpLayer;
use crate::model::weights::Scope;

impl Reader<'_> {
    /// MTP layer `index`, under any of the sets of names that checkpoints use for it.
    pub(super) fn mtp<'w>(
        &self,
        root: &Scope<'w>,
        decoder: &Scope<'w>,
        layers: usize,
        index: usize,
    ) -> Result<Option<MtpLayer>> {
        if let Some(layer) = self.gated_mtp(&root.at("mtp"), index, layers - 1)? {
            return Ok(Some(layer));
        }
        let appended = decoder.at(format_args!("layers.{}", layers + index));
        let listed = decoder.at(format_args!("mtp_layers.{index}"));
        let windowed = decoder.at(format_args!("mtp.layers.{index}"));
        let apart = root.at(format_args!("mtp.layers.{index}"));
        let (layer, joint, [embedding, hidden, join, last]) = if appended.has("eh_proj.weight") {
            let names =
                ["shared_head.norm.weight", "final_layernorm.weight", "transformer.shared_head.norm.weight"];
            let last = appended.either(&names).trim_end_matches(".weight");
            (&appended, appended.clone(), ["enorm", "hnorm", "eh_proj", last])
        } else if windowed.exists() {
            (&windowed, windowed.clone(), ["enorm", "hnorm", "eh_proj", "final_layernorm"])
        } else if listed.exists() {
            (
                &listed,
                listed.clone(),
                ["token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"],
            )
        } else if apart.exists() {
            (&apart, root.at("mtp"), ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"])
        } else {
            return Ok(None);
        };
        let norm = |module: &str| joint.norm(&format!("{module}.weight"), self.hidden, self.norms);
        let like = match &self.config.conventions {
            Conventions { mtp_like_first_layers: true, .. } => index.min(layers - 1),
            Conventions { layer_lists: true, .. } => layers + index,
            _ => self.config.layer_like_mtp(layers)?,
        };
        let mut layer = self.layer(layer, like)?;
        if self.config.conventions.mtp_has_own_window {
            layer.set_positions(self.config.mtp_window(index)?, &self.rotaries.full);
        }
        Ok(Some(MtpLayer {
            embedding_norm: norm(embedding)?,
            hidden_norm: norm(hidden)?,
            hidden_first: listed.exists(),
            join: joint.linear(join, self.hidden, 2 * self.hidden)?,
            streams: None,
            layer,
            norm: Some(norm(last)?),
        }))
    }
}
