//! How Megatron's modules cut their tensors among tensor-parallel ranks.

use super::Run;
use super::attention::{DeltaSizes, latent_rank};
use super::channel_delta::LOW_RANK_GATES;
use super::mamba::state_sizes;
use super::positions::head_size;
use crate::error::Result;

/// What each rank holds of a tensor. Shares are equal in size, and in the order of the ranks.
pub enum Cut {
    /// A copy.
    Whole,
    Rows,
    Columns,
    /// Its share of the gate's rows, and then its share of the up projection's.
    Gated,
    /// Its share of each of these parts in turn. Each has its name in `torch_dist`, and all its rows.
    Parts(Vec<(&'static str, usize)>),
}

impl Run<'_> {
    /// The cut of the tensor that has this name in a rank's file, and there has this many rows.
    pub fn cut(&self, name: &str, rows: usize) -> Result<Cut> {
        // A spec's copy of transformers' module knows nothing of tensor parallelism.
        if name.contains(".linear_attn.") {
            return Ok(Cut::Whole);
        }
        // Of an n-gram table's module, only the table is cut.
        if name.contains(".per_layer_embedding.") {
            return Ok(if name.ends_with(".ngram_embedding.weight") { Cut::Rows } else { Cut::Whole });
        }
        let mut names = name.rsplit('.');
        let (tensor, module) = (names.next().unwrap_or(name), names.next().unwrap_or_default());
        let is_mamba = name.contains(".mixer.") || name.contains(".mamba_mixer.");
        let is_compressed = self.args.text("experimental_attention_variant")? == Some("dsv4");
        Ok(match (module, tensor) {
            (_, "D") | ("norm", "weight") if is_mamba => Cut::Rows,
            ("in_proj", "weight") if is_mamba => Cut::Parts(state_sizes(&self.args)?.parts().into()),
            ("conv1d", _) if is_mamba => Cut::Parts(state_sizes(&self.args)?.parts()[1..4].into()),
            ("linear_fc1", "weight" | "bias") if self.args.is_set("squared_relu")? => Cut::Rows,
            ("output_layer", _) if self.source.head.is_scores() => Cut::Whole,
            (_, "A_log" | "dt_bias" | "softmax_offset") => Cut::Rows,
            ("word_embeddings" | "output_layer" | "eh_proj", "weight") => Cut::Rows,
            ("per_layer_embedding" | "per_layer_model_proj", "weight") => Cut::Rows,
            ("e_proj" | "h_proj" | "beta_proj" | "f_b_proj" | "g_b_proj", "weight") => Cut::Rows,
            ("linear_qkv" | "linear_qgkv", "weight" | "bias") => Cut::Rows,
            ("linear_q_proj" | "linear_q_up_proj" | "linear_kv_up_proj", "weight") => Cut::Rows,
            ("wq_b" | "wo_a", "weight") | (_, "attn_sink") if is_compressed => Cut::Rows,
            ("wo_b", "weight") => Cut::Columns,
            ("linear_fc1", "weight" | "bias") => Cut::Gated,
            ("linear_proj" | "linear_fc2" | "out_proj", "weight") => Cut::Columns,
            ("in_proj", "weight") if self.args.is_set(LOW_RANK_GATES)? => {
                Cut::Parts(DeltaSizes::of(&self.args)?.parts()[..3].into())
            }
            ("in_proj", "weight") => Cut::Parts(DeltaSizes::of(&self.args)?.parts().into()),
            ("conv1d", "weight") => Cut::Parts(DeltaSizes::of(&self.args)?.parts()[..3].into()),
            // Some models keep these whole.
            ("q_layernorm" | "k_layernorm", "weight")
                if self.args.is_set("zoo_qk_norm_across_heads")? && rows < self.all_heads(module)? =>
            {
                Cut::Rows
            }
            // Transformer Engine keeps these whole, and the layers without it cut them.
            ("linear_q_down_proj" | "linear_kv_down_proj", "weight")
                if !self.source.usual_names && rows < latent_rank(&self.args, module)? =>
            {
                Cut::Rows
            }
            _ => Cut::Whole,
        })
    }

    /// The width of all query heads or of all key heads, by the name of their norm.
    fn all_heads(&self, norm: &str) -> Result<usize> {
        let are_groups = norm == "k_layernorm" && self.args.flag("group_query_attention")? != Some(false);
        let groups = self.args.size("num_query_groups")?.filter(|_| are_groups);
        Ok(groups.unwrap_or(self.args.required_size("num_attention_heads")?) * head_size(&self.args)?)
    }

    /// Whether the last pipeline stage's output layer is a copy of the embedding.
    pub fn ties_output_layer(&self) -> Result<bool> {
        Ok(!self.source.head.is_scores() && !self.args.is_set("untie_embeddings_and_output_weights")?)
    }

    /// Whether a rank holds its experts as one module, and not as `local_experts`. None if it may be either.
    pub fn groups_experts(&self) -> Result<Option<bool>> {
        self.source.usual_names.then(|| self.args.is_set("moe_grouped_gemm")).transpose()
    }
}
