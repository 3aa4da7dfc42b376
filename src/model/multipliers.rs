//! Constant factors on a model's embedding, attention scores, blocks and logits, as muP has them.

use super::Network;
use super::blocks::branches::Branch;
use super::layer::Block;

#[derive(Clone, Copy)]
pub(super) struct Multipliers {
    pub embedding: f64,
    /// In place of the usual scale of grouped attention.
    pub scores: Option<f64>,
    /// On what each block adds to the hidden state.
    pub residual: f64,
    pub logits: f64,
}

impl Multipliers {
    pub const NONE: Self = Self { embedding: 1.0, scores: None, residual: 1.0, logits: 1.0 };
}

impl Network {
    pub(super) fn multiply(&mut self, by: Multipliers) {
        self.embedding.scale *= by.embedding as f32;
        self.logit_scale *= by.logits as f32;
        for layer in self.layers.iter_mut().chain(self.mtp.iter_mut().map(|mtp| &mut mtp.layer)) {
            for block in layer.blocks_mut() {
                if let (Block::Grouped(attention), Some(scale)) = (block, by.scores) {
                    attention.scale = scale as f32;
                }
            }
            for sublayer in layer.sublayers.iter_mut().filter(|_| by.residual != 1.0) {
                let block = std::mem::replace(&mut sublayer.block, Block::Parallel(Vec::new()));
                let (after, output_scale) = (sublayer.after.take(), by.residual as f32);
                sublayer.block = Block::Parallel(vec![Branch { after, output_scale, ..Branch::new(block) }]);
            }
        }
    }
}
