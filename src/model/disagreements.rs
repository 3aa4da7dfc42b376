//! Where transformers and Megatron compute one model differently.
//!
//! - transformers fixes the epsilon of the norms within latent attention. vLLM takes the model's, and so
//!   does Megatron unless a newer run says otherwise.
//! - transformers alone puts a floor under Mamba's time step.
//!
//! No conversion can remove these differences, so comparisons leave them out and tell of them.

use super::Network;
use super::blocks::{LatentAttention, Mamba};
use super::layer::Block;

/// What transformers uses within latent attention and in the indexer, whatever `rms_norm_eps` is.
pub(super) const FIXED_EPSILON: f32 = 1e-6;

impl Network {
    /// Gives the norms within latent attention the model's epsilon and Mamba no floor, as the Megatron pass has it.
    pub fn side_with_megatron(&mut self) {
        for layer in self.layers.iter_mut().chain(self.mtp.iter_mut().map(|mtp| &mut mtp.layer)) {
            let Some(epsilon) = layer.epsilon() else { continue };
            for block in layer.blocks_mut() {
                if let Block::Mamba(block) = block {
                    block.space.least_step = 0.0;
                }
                if let Block::Latent(block) = block {
                    block
                        .query_norm
                        .iter_mut()
                        .chain([&mut block.kv_norm])
                        .for_each(|norm| norm.epsilon = epsilon);
                }
            }
        }
    }

    /// None where the implementations agree on this model.
    pub(super) fn disagreement(&self) -> Option<String> {
        let mut blocks = self.layers.iter().flat_map(|layer| layer.blocks().map(move |block| (layer, block)));
        blocks.find_map(|(layer, block)| {
            if let Block::Mamba(block @ Mamba { has_floor: true, .. }) = block {
                return Some(format!(
                    "transformers keeps Mamba's time step above time_step_min or time_step_limit and Megatron does \
                     not, so their results can differ however the model is converted. zoo computed with \
                     a floor of {}",
                    block.space.least_step
                ));
            }
            let Block::Latent(block @ LatentAttention { has_fixed_epsilon: true, .. }) = block else { return None };
            let (model, used) = (layer.epsilon()?, block.kv_norm.epsilon);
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
