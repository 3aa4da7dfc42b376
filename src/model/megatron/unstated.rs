//! The settings that Megatron-LM has no argument for, and that the pass takes from the mapping.

use super::Reader;
use super::beside_mamba::BESIDE_MAMBA;
use super::gated_attention::WHOLE_LAYERS;

/// The mapping's flags for what Megatron-LM would compute otherwise.
const UNSTATED: &[(&str, &str)] = &[
    ("zoo_rope_from_config", "RoPE"),
    ("zoo_hc_eps", "epsilon of the hyper-connections"),
    (BESIDE_MAMBA, "layers and their factors"),
    ("zoo_activation", "activation"),
    ("zoo_attention_chunks", "chunked attention"),
    (WHOLE_LAYERS, "layers"),
    ("zoo_normalise_embedding", "norm of the embedding"),
    ("zoo_qk_l2_norm_only_with_rope", "layers without L2 norms"),
    ("zoo_swiglu_limits|zoo_swiglu_limits_shared", "limits after the activation"),
    ("zoo_window_heads", "heads of layers with a window"),
    ("zoo_scale_embedding", "embedding scale"),
    ("zoo_query_pre_attn_scalar", "attention scale"),
    ("zoo_query_scale_strength", "scale of queries by position"),
    ("zoo_qk_norm_across_heads", "norms across heads"),
    ("zoo_post_layernorms", "norms after each block"),
    ("zoo_only_post_layernorms", "norms after each block and none before"),
    ("zoo_dense_mtp_windows", "MTP layers"),
    ("zoo_residual_multiplier", "residual multiplier"),
    ("zoo_post_layernorms_in_blocks", "norms at the end of each block"),
    ("zoo_final_logit_softcapping", "logit cap"),
    ("zoo_global_kv_channels", "global heads"),
    ("zoo_local_query_groups", "local heads"),
    ("zoo_router_score_function", "router scores"),
    ("zoo_router_weights", "router weights"),
    ("zoo_router_group_best", "expert groups"),
];

impl Reader<'_> {
    /// Tells of the settings that come from the mapping alone, if there are any.
    pub(super) fn unstated(&self) -> Option<String> {
        let by_spec = |key: &str| key == "zoo_qk_norm_across_heads" && self.spec.wide_norms;
        let unstated = UNSTATED.iter().filter(|(key, _)| self.args.get(key).is_some() && !by_spec(key));
        let unstated: Vec<&str> = unstated.map(|(_, what)| *what).collect();
        (!unstated.is_empty()).then(|| {
            format!(
                "Megatron-LM has no arguments for this model's {}; the forward pass follows the mapping, \
                 so it checks the weights and not what a training run computes",
                unstated.join(", ")
            )
        })
    }
}
