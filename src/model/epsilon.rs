//! The epsilon of the norms within latent attention, on which implementations disagree.
//!
//! transformers fixes it. vLLM takes the model's, and so does Megatron unless a newer run says otherwise.
//! No conversion can remove that difference, so comparisons leave it out and tell of it.

use super::Network;
use super::blocks::Mixer;

/// What transformers uses there and in the indexer, whatever `rms_norm_eps` is.
pub(super) const FIXED_EPSILON: f32 = 1e-6;

impl Network {
    /// Gives the norms within latent attention the model's epsilon, as the Megatron pass has it.
    pub fn use_model_epsilon(&mut self) {
        for layer in self.layers.iter_mut().chain(self.mtp.iter_mut().map(|mtp| &mut mtp.layer)) {
            if let Mixer::Latent(block) = &mut layer.mixer {
                for norm in block.query_norm.iter_mut().chain([&mut block.kv_norm]) {
                    norm.epsilon = layer.before_mixer.epsilon;
                }
            }
        }
    }

    /// None where the implementations agree on this model.
    pub(super) fn epsilon_note(&self) -> Option<String> {
        self.layers.iter().find_map(|layer| {
            let Mixer::Latent(block) = &layer.mixer else { return None };
            let (model, used) = (layer.before_mixer.epsilon, block.kv_norm.epsilon);
            (model != FIXED_EPSILON).then(|| {
                format!(
                    "transformers and Megatron get different results from this model, however it is converted: \
                     the norms within latent attention have an epsilon of {FIXED_EPSILON:e} in transformers, \
                     and the model's {model:e} in Megatron and vLLM. zoo computed with {used:e}"
                )
            })
        })
    }
}
