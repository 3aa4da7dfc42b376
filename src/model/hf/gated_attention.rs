//! What some model types add to grouped attention: a gate of its own, norms without weights, and chunks.

use serde::Deserialize;
use serde_json::Value;

use super::Reader;
use crate::config::Settings;
use crate::device::Norm;
use crate::error::{Result, ensure};
use crate::mapping::Head;
use crate::model::Network;
use crate::model::blocks::query_scale::QueryScale;
use crate::model::blocks::rope::Scaling;
use crate::model::blocks::{GroupedAttention, Projection, starts};
use crate::model::weights::Scope;

/// Where a model has RMSNorms without weights.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WeightlessNorms {
    #[default]
    Nowhere,
    /// On the embedding, and on queries and keys. `qk_scale_factor` and `output_multiplier` set the scale
    /// of scores and logits, and `layer_rope_theta` has a 0 for each layer without RoPE.
    EmbeddingAndHeads,
    /// On queries and keys after RoPE, in the layers that have it, unless `use_qk_norm` is off.
    RotatedHeads,
}

impl Reader<'_> {
    pub(super) fn with_extras(
        &self,
        mut block: GroupedAttention,
        scope: &Scope,
        index: usize,
    ) -> Result<GroupedAttention> {
        let (settings, conventions) = (&self.config.settings, &self.config.conventions);
        self.add_gate(&mut block, scope)?;
        let (size, has_rope) = (block.layout.key_size, block.rotary.size > 0);
        let weightless = || Norm::weightless(size, self.norms.epsilon).map(|norm| Some([norm.clone(), norm]));
        match conventions.weightless_norms {
            WeightlessNorms::EmbeddingAndHeads => {
                block.layout.norms = weightless()?;
                block.scale *= settings.required("qk_scale_factor", Settings::positive)? as f32;
                if !self.has_listed_base(index, block.rotary.base)? {
                    block.rotary = block.rotary.still();
                }
            }
            WeightlessNorms::RotatedHeads if has_rope && settings.flag("use_qk_norm")? != Some(false) => {
                // The pass normalises first, which is the same as long as RoPE keeps a head's length.
                if matches!(block.rotary.scaling, Scaling::Yarn { .. } | Scaling::Long { .. }) {
                    return settings.refuse("rope_parameters.rope_type");
                }
                block.layout.norms = weightless()?;
            }
            _ => {}
        }
        if conventions.chunks {
            let is_chunked = self.config.layer_type(index)?.map_or(has_rope, |kind| kind == CHUNKED);
            block.chunk = settings.size("attention_chunk_size")?.filter(|_| is_chunked);
            // Early configs have a number here.
            let is_on = |value: &Value| value.as_bool().or(value.as_u64().map(|number| number > 0));
            if !has_rope && settings.read("attn_temperature_tuning", "true or false", is_on)? == Some(true) {
                block.query_scale = QueryScale::read(settings, ["attn_scale", "floor_scale"], 1)?;
            }
        }
        Ok(block)
    }

    /// `gate_proj` has a gate for each of a head's values, and `g_proj` one for the whole head.
    fn add_gate(&self, block: &mut GroupedAttention, scope: &Scope) -> Result<()> {
        let (heads, size, first) = (block.layout.queries.len(), block.layout.value_size, block.qkv.outputs());
        let (gate, columns) = if scope.has("gate_proj.weight") {
            (scope.linear("gate_proj", heads * size, self.hidden)?, starts(first, heads, size))
        } else if scope.has("g_proj.weight") && self.config.conventions.layer_lists {
            (scope.linear("g_proj", heads, self.hidden)?, block.layout.one_gate_each(first))
        } else {
            return Ok(());
        };
        ensure!(block.gates.is_none(), "{} is a second gate of that attention", gate.parts[0].name);
        block.qkv = Projection::packed(&[block.qkv.clone(), gate])?;
        block.gates = Some(columns);
        Ok(())
    }

    /// Without the list, every fourth layer has no RoPE, counted back from the last.
    fn has_listed_base(&self, index: usize, base: f64) -> Result<bool> {
        let (settings, key) = (&self.config.settings, "layer_rope_theta");
        match settings.read(key, "a list with a number for each layer", |list| list.get(index)?.as_f64())? {
            // transformers would take the model's base, and engines the layer's.
            Some(own) if own != 0.0 && own != base => settings.refuse(key),
            Some(own) => Ok(own != 0.0),
            None => self.config.is_fourth_from_last(index).map(|is_it| !is_it),
        }
    }

    /// What `WeightlessNorms::EmbeddingAndHeads` changes outside the layers.
    pub(super) fn normalise_embedding(&self, network: &mut Network) -> Result<()> {
        if self.config.conventions.weightless_norms == WeightlessNorms::EmbeddingAndHeads {
            network.embedding.norm_epsilon = Some(self.norms.epsilon);
            let multiplier = self.config.settings.required("output_multiplier", Settings::positive)?;
            network.logit_scale *= if network.head == Head::Vocabulary { multiplier as f32 } else { 1.0 };
        }
        Ok(())
    }
}

/// The entry of `layer_types` for a layer with chunks.
pub(super) const CHUNKED: &str = "chunked_attention";
