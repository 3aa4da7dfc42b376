//! Experts whose gate and up rows were saved in turns.
//!
//! With `moe_mlp_glu_interleave_size` 32, a rank keeps its `linear_fc1` as 32 gate rows, 32 up rows, 32 gate
//! rows and so on. Megatron 0.18 to 0.20 save them so. 0.21 and Megatron-Bridge save the usual order, and
//! still record the setting. No file states its version, so that is told from the fields of `args`.

use serde_json::Value;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Tensors;
use crate::config::{Object, as_integer};
use crate::error::{AddContext, Result, bail, ensure};
use crate::option::GLU_ROWS;
use crate::tensor::Tensor;

const ROUTED: &str = "moe_mlp_glu_interleave_size";
const SHARED: &str = "moe_shared_expert_glu_interleave_size";
pub const SETTINGS: [&str; 2] = [ROUTED, SHARED];

/// Some fields that came with 0.18.
const SINCE_0_18: &str = "use_transformer_engine_op_fuser moe_paged_stash mlp_chunks_for_training";
/// Fields that came between 0.20 and 0.21. A build from between the two has only some.
const SINCE_0_21: &str = "mtp_ce_loss_weight mtp_kl_loss_weight mtp_kd_loss_scale mtp_loss_early_backward \
    mtp_normalize_loss_by_main_tokens dsa_indexer_mode dsa_fwd_use_dense_attn dsa_reset_indexer_on_load \
    dsa_indexer_kpool gdn_conv_pad_alignment cross_entropy_mxfp8_grad rmsnorm_impl moe_shortcut_disable_mtp \
    moe_router_qb_num_bins moe_virtual_expert_load_balance cuda_graph_pair_hybrid_layers \
    mhc_norm_eps_inside_sqrt mhc_learned_output_contract batch_invariant_peer_tp_size moe_ep_invariant_combine \
    moe_training_matches_inference inference_moe_router_backend gdp_g_clamp_value mamba_kernel_backend \
    fine_grained_offloading_buffer_size_gib gtp_remat_nccl_ub max_seq_length_per_sample";

/// How a run that interleaves gate and up in memory has saved them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum GluRows {
    /// All gate rows, then all up rows.
    Plain,
    /// Blocks of gate and up rows in turns.
    Interleaved,
}

/// How the rows of a checkpoint were interleaved. Most have none of these.
#[derive(Clone, Debug, Default)]
pub struct Interleaved(Vec<Interleaving>);

/// The modules whose rows a run interleaves, and how.
#[derive(Clone, Debug)]
struct Interleaving {
    setting: &'static str,
    /// As it stands in their keys.
    module: &'static str,
    block: usize,
    /// Each of this many ranks interleaves its own share.
    ranks: usize,
}

impl Interleaved {
    /// Finds out how a run saved its rows, and takes the settings out of its `args`, being dealt with.
    pub fn take_from(args: &mut Object, given: Option<GluRows>) -> Result<Self> {
        let in_memory = interleavings(args)?;
        args.retain(|field, _| !SETTINGS.contains(&field.as_str()));
        let Some(Interleaving { setting, block, .. }) = in_memory.first() else { return Ok(Self::default()) };
        match given.or_else(|| by_version(args)) {
            Some(GluRows::Plain) => Ok(Self::default()),
            Some(GluRows::Interleaved) => Ok(Self(in_memory)),
            None => bail!(
                "the run has {setting} {block}, and its args do not show which Megatron saved it";
                "0.18 to 0.20 save gate and up rows in turns: give {GLU_ROWS} interleaved. \
                 From 0.21, give {GLU_ROWS} plain"
            ),
        }
    }

    /// Gives each `linear_fc1` among these whole tensors its usual order of rows.
    pub fn restore_order(&self, tensors: &mut Tensors) -> Result<()> {
        for interleaving in &self.0 {
            let is_meant = |key: &str| key.contains(interleaving.module) && key.contains(".linear_fc1.");
            for (key, tensor) in tensors.iter_mut().filter(|(key, _)| is_meant(key)) {
                *tensor = interleaving.undo(key, tensor).context(key)?;
            }
        }
        Ok(())
    }

    pub fn note(&self) -> Option<String> {
        let Interleaving { setting, block, .. } = self.0.first()?;
        Some(format!("the run saved gate and up rows in turns ({setting} {block}); they were put in order"))
    }
}

fn by_version(args: &Object) -> Option<GluRows> {
    let has = |field: &str| args.contains_key(field);
    if SINCE_0_21.split_whitespace().all(has) {
        return Some(GluRows::Plain);
    }
    let is_older = SINCE_0_18.split_whitespace().all(has) && !SINCE_0_21.split_whitespace().any(has);
    is_older.then_some(GluRows::Interleaved)
}

fn interleavings(args: &Object) -> Result<Vec<Interleaving>> {
    let size = |field: &str| -> Result<Option<usize>> {
        let Some(value) = args.get(field).filter(|value| !value.is_null()) else { return Ok(None) };
        let size = as_integer(value).and_then(|size| usize::try_from(size).ok()).filter(|size| *size > 0);
        size.map(Some).with_context(|| format!("the run's args: {field} is not a size"))
    };
    // Only the grouped layers heed the settings.
    let is_off = |field: &str| args.get(field) == Some(&Value::Bool(false));
    let mut found = Vec::new();
    let tp = || size("tensor_model_parallel_size").map(|tp| tp.unwrap_or(1));
    if let Some(block) = size(ROUTED)?.filter(|_| !is_off("moe_grouped_gemm")) {
        let ranks = size("expert_tensor_parallel_size")?.map_or_else(tp, Ok)?;
        found.push(Interleaving { setting: ROUTED, module: ".experts.", block, ranks });
    }
    if let Some(block) = size(SHARED)?.filter(|_| !is_off("use_grouped_gemm_for_shared_expert")) {
        found.push(Interleaving { setting: SHARED, module: ".shared_experts.", block, ranks: tp()? });
    }
    Ok(found)
}

impl Interleaving {
    fn undo(&self, key: &str, tensor: &Tensor) -> Result<Tensor> {
        let Self { block, ranks, .. } = *self;
        let shape = tensor.shape();
        let after_rows = usize::from(key.ends_with(".weight"));
        ensure!(
            shape.len() > after_rows && (after_rows == 1 || key.ends_with(".bias")),
            "zoo cannot put interleaved rows in order under this key"
        );
        let axis = shape.len() - 1 - after_rows;
        let (before, rows, after) =
            (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product());
        let unit = block.saturating_mul(ranks).saturating_mul(2);
        ensure!(
            rows.is_multiple_of(unit),
            "{rows} rows are not blocks of {block} for gate and up on {ranks} rank(s)"
        );
        // Saving takes the first half of each rank's rows for its gate, and gathers those before the rest.
        let by_rank =
            tensor.reshape(vec![before, 2, ranks, rows / ranks / 2, after])?.permute(&[0, 2, 1, 3, 4])?;
        let in_turns = by_rank.reshape(vec![before, rows / block / 2, 2, block, after])?;
        in_turns.permute(&[0, 2, 1, 3, 4])?.reshape(shape.to_vec())
    }
}
