//! Grouped attention in which an indexer chooses blocks of earlier tokens for each query.

use super::{GroupedAttention, Projection, starts};
use crate::device::{Attention, BlockChoice, BlockScore, HeadLayout, Matrix, Norm, Rope};
use crate::error::{Result, ensure};
use crate::model::pass::Pass;

/// It has the attention's RoPE.
pub struct BlockIndexer {
    /// Gives the queries, and then one key.
    pub input: Projection,
    /// Those of the queries and the key.
    pub norms: [Norm; 2],
    pub choice: BlockChoice,
}

impl GroupedAttention {
    pub(in crate::model) fn set_indexer(&mut self, indexer: BlockIndexer) -> Result<()> {
        let (size, choosers) = (indexer.head_size(), indexer.choosers().len());
        let (rotated, heads) = (self.rotary.size, self.layout.queries.len());
        ensure!(rotated <= size, "RoPE cannot turn {rotated} entries of an indexer's head of {size}");
        ensure!(heads.is_multiple_of(choosers), "{heads} heads cannot share {choosers} heads of an indexer");
        if let BlockChoice { keep, score: BlockScore::BestKey { local }, .. } = indexer.choice {
            ensure!(local <= keep, "an indexer cannot keep {local} local blocks among {keep}");
        }
        ensure!(
            self.wide_norms.is_none() && self.sinks.is_none() && self.window.is_none(),
            "the forward pass cannot compute a block indexer with sinks, a window or norms across heads"
        );
        self.indexer = Some(indexer);
        Ok(())
    }
}

impl BlockIndexer {
    fn head_size(&self) -> usize {
        self.norms[0].scale.elements()
    }

    /// The heads that make each choice. Each choice is for an equal share of the attention's heads.
    fn choosers(&self) -> Vec<HeadLayout> {
        let size = self.head_size();
        let heads = self.input.outputs() / size - 1;
        let all = HeadLayout { norms: Some(self.norms.clone()), ..HeadLayout::end_to_end(heads, 1, size, 0) };
        match self.choice.score {
            BlockScore::MeanKey => vec![all],
            BlockScore::BestKey { .. } => (0..heads)
                .map(|head| HeadLayout { queries: starts(head * size, 1, 0), ..all.clone() })
                .collect(),
        }
    }

    /// For [`crate::model::Network::settings`].
    pub(in crate::model) fn settings(&self) -> Vec<(&'static str, String)> {
        let BlockChoice { size, keep, score } = self.choice;
        match score {
            BlockScore::MeanKey => {
                vec![
                    ("indexer_compress_ratio", size.to_string()),
                    ("indexer_budget", (keep * size).to_string()),
                ]
            }
            BlockScore::BestKey { local } => vec![
                ("index_block_size", size.to_string()),
                ("index_topk_blocks", keep.to_string()),
                ("index_local_blocks", local.to_string()),
            ],
        }
    }
}

impl HeadLayout {
    /// Share `index` of `count` of the query heads, with the keys and values that they read.
    fn share(&self, index: usize, count: usize) -> Self {
        let (each, per_key) = (self.queries.len() / count, self.queries.len() / self.keys.len());
        let ours = index * each..(index + 1) * each;
        // The longest runs of queries that never straddle two keys.
        let run = (1..=each).rfind(|run| each.is_multiple_of(*run) && per_key.is_multiple_of(*run));
        let read =
            |all: &[u32]| ours.clone().step_by(run.unwrap_or(1)).map(|query| all[query / per_key]).collect();
        Self {
            queries: self.queries[ours.clone()].to_vec(),
            keys: read(&self.keys),
            values: read(&self.values),
            ..self.clone()
        }
    }
}

impl Pass<'_> {
    /// Attention over the heads in `qkv`, for the layer's input `x`. None if that is plain causal attention.
    pub(in crate::model) fn attend_to_blocks(
        &self,
        indexer: &BlockIndexer,
        x: &Matrix,
        (qkv, layout): (&Matrix, &HeadLayout),
        rope: &Rope,
        attention: &Attention,
    ) -> Result<Option<Matrix>> {
        // This runs even where every block is kept, so that a watcher sees its input.
        let (device, index) = (self.device, self.project(&indexer.input, x)?);
        if indexer.choice.keeps_all(self.length) {
            return Ok(None);
        }
        if let Some(watcher) = self.watcher {
            watcher.heads(qkv, layout, rope, self.length)?;
        }
        let (choosers, mut all) = (indexer.choosers(), None);
        for (number, chooser) in choosers.iter().enumerate() {
            let selected = device.choose_blocks(&index, chooser, rope, &indexer.choice, self.length)?;
            let heads = device.pack_heads(qkv, &layout.share(number, choosers.len()), rope, self.length)?;
            let mixed = device.attend(&heads, &Attention { selected: Some(&selected), ..*attention })?;
            all = Some(match all {
                Some(earlier) => self.beside(&earlier, &mixed)?,
                None => mixed,
            });
        }
        Ok(all)
    }
}
