//! The block indexers of Hugging Face checkpoints.

use serde_json::json;

use super::Reader;
use crate::config::Settings;
use crate::device::{BlockChoice, BlockScore};
use crate::error::{AddContext, Result, ensure};
use crate::model::blocks::block_indexer::BlockIndexer;
use crate::model::blocks::{GroupedAttention, Projection};
use crate::model::weights::{NormStyle, Scope};

impl Reader<'_> {
    /// Gives attention the indexer that lies in its scope, if one does.
    pub(super) fn with_block_indexer(
        &self,
        scope: &Scope,
        mut block: GroupedAttention,
    ) -> Result<GroupedAttention> {
        // Releases have `index_q_proj`, and transformers holds it as `indexer.q_proj`.
        let stem = ["index_", "indexer."].into_iter().find(|stem| scope.has(&format!("{stem}q_proj.weight")));
        let indexer = match stem {
            Some(stem) => indexer_by_best_key(scope, stem, &self.config.settings, self.hidden, self.norms)?,
            None if scope.has("indexer.index_qk_proj.weight") => {
                self.indexer_by_mean_key(&scope.at("indexer"))?
            }
            None => return Ok(block),
        };
        block.set_indexer(indexer).context("config.json")?;
        Ok(block)
    }

    fn indexer_by_mean_key(&self, scope: &Scope) -> Result<BlockIndexer> {
        let settings = &self.config.settings;
        settings.allow("indexer_kv_heads", &[json!(1)])?;
        let (heads, head_size) =
            (settings.required_size("indexer_n_heads")?, settings.required_size("indexer_head_dim")?);
        let (budget, size) =
            (settings.required_size("indexer_budget")?, settings.required_size("indexer_compress_ratio")?);
        ensure!(
            budget.is_multiple_of(size),
            "config.json: indexer_budget is no multiple of indexer_compress_ratio"
        );
        let norm = |name| scope.norm(name, head_size, self.norms);
        Ok(BlockIndexer {
            input: scope.linear("index_qk_proj", (heads + 1) * head_size, self.hidden)?,
            norms: [norm("q_layernorm.weight")?, norm("k_layernorm.weight")?],
            choice: BlockChoice { size, keep: budget / size, score: BlockScore::MeanKey },
        })
    }
}

/// The modules of `scope` whose names start with `stem`. `settings` are those of config.json.
pub fn indexer_by_best_key(
    scope: &Scope,
    stem: &str,
    settings: &Settings,
    hidden: usize,
    norms: NormStyle,
) -> Result<BlockIndexer> {
    settings.allow("sparse_attention_config.sparse_score_type", &[json!("max")])?;
    settings.allow("sparse_attention_config.sparse_init_block", &[json!(0)])?;
    // The release's keys come before those of transformers.
    let key = |released: &str, own: &str| format!("sparse_attention_config.sparse_{released}|index_{own}");
    let heads = settings.required_size(&key("num_index_heads", "n_heads"))?;
    let head_size = settings.required_size(&key("index_dim", "head_dim"))?;
    let linear = |name, outputs| scope.linear(&format!("{stem}{name}"), outputs, hidden);
    let norm = |name| scope.norm(&format!("{stem}{name}.weight"), head_size, norms);
    let local = settings.required(&key("local_block", "local_blocks"), Settings::whole)?;
    Ok(BlockIndexer {
        input: Projection::packed(&[linear("q_proj", heads * head_size)?, linear("k_proj", head_size)?])?,
        norms: [norm("q_norm")?, norm("k_norm")?],
        choice: BlockChoice {
            size: settings.required_size(&key("block_size", "block_size"))?,
            keep: settings.required_size(&key("topk_blocks", "topk_blocks"))?,
            score: BlockScore::BestKey { local },
        },
    })
}
