# The layer specs that a run can name with `--spec MODULE FUNCTION`, and how the modules that they build differ
# from Megatron-Core's. The fields are those of `Spec` in spec.rs.
# The Megatron pass judges the mappings, so take these from the trainer's source and not from a mapping.

megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec: {}
megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec: {}

slime_plugins.models.glm4 get_glm_spec: {post_norms: true}
slime_plugins.models.glm5.glm5 get_glm5_spec: {indexer: rotated_last}
slime_plugins.models.minimax_m2 get_minimax_m2_layer_spec: {wide_norms: true}
slime_plugins.models.qwen3_5 get_qwen3_5_spec: {delta_net: apart}
slime_plugins.models.qwen3_5_vl get_qwen3_5_vl_model_provider: {delta_net: apart, multimodal: true}
slime_plugins.models.qwen3_next get_qwen3_next_spec: {delta_net: by_key_head, hidden_first: true}

miles_plugins.models.deepseek_v4.deepseek_v4 get_dsv4_spec: {compressed: true}
miles_plugins.models.glm4 get_glm_spec: {post_norms: true}
miles_plugins.models.glm5.glm5 get_glm5_spec: {indexer: rotated_last_if_interleaved}
miles_plugins.models.qwen3_5 get_qwen3_5_spec: {delta_net: apart}
miles_plugins.models.qwen3_next get_qwen3_next_spec: {delta_net: by_key_head}
