//! Block indexers that Megatron-Bridge stores beside the language model, and does not run.

use super::Reader;
use crate::error::{AddContext, Result};
use crate::model::hf::indexer_by_best_key;
use crate::model::layer::{Block, Layer};
use crate::model::weights::Scope;

const NOT_RUN: &str = "the forward pass runs the stored indexers as config.json says, while a training run attends to every token";

impl Reader<'_> {
    /// Gives each layer's attention the indexer of its number, if the checkpoint's `root` has one.
    pub(super) fn add_stored_indexers(&self, root: &Scope, layers: &mut [Layer]) -> Result<()> {
        for (number, layer) in layers.iter_mut().enumerate() {
            let scope = root.at(format_args!("lightning_indexers.{number}"));
            let Some(Block::Grouped(attention)) = layer.blocks_mut().next().filter(|_| scope.exists()) else {
                continue;
            };
            let indexer = indexer_by_best_key(&scope, "", &self.config.settings, self.hidden, self.norms)?;
            attention.set_indexer(indexer).context("config.json")?;
            self.notes.borrow_mut().insert(NOT_RUN);
        }
        Ok(())
    }
}
