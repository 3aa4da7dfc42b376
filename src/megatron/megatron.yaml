# Megatron's arguments: its flags, the `args` that a run saves, and the model of Bridge's run_config.yaml.
# A key is a flag, with underscores. arguments.json, which is derived from Megatron's parser, adds the
# defaults of the rest and the arguments that only say how to run.
#
# default   Megatron's. A switch has false.
# when      the models in which it has an effect: a name of `When` in table.rs.
# also      its other spellings. Where a run saved several, these count first.
# opposite  the field of `args` that this switch turns off.

# `zoo args` prints flags in this order.
understood:
  spec: {meaning: layer spec, when: Never}
  num_layers: {meaning: layers, also: [encoder_num_layers]}
  hybrid_layer_pattern: {meaning: layers of a HybridModel, also: [hybrid_override_pattern]}
  hidden_size: {meaning: hidden size}
  ffn_hidden_size: {meaning: width of the MLP, when: DenseLayers}
  num_attention_heads: {meaning: attention heads}
  group_query_attention: {meaning: fewer KV heads than query heads, default: false}
  num_query_groups: {meaning: KV heads, default: 1}
  kv_channels: {meaning: head size, when: PlainAttention}
  vocab_size: {meaning: vocabulary}
  max_position_embeddings: {meaning: longest sequence, when: Never}
  untie_embeddings_and_output_weights: {meaning: untied output layer, default: false}
  swiglu: {meaning: gated SiLU, default: false}
  quick_geglu: {meaning: gated quick GELU, default: false}
  openai_gelu: {meaning: another activation, default: false}
  squared_relu: {meaning: squared ReLU without a gate, default: false}
  glu_linear_offset: {meaning: offset in the gated activation, default: 0}
  activation_func_clamp_value: {meaning: limit in the gated activation}
  disable_bias_linear: {meaning: linear layers without biases, default: false, opposite: add_bias_linear}
  add_qkv_bias: {meaning: biases on QKV, default: false, when: PlainAttention}
  qk_layernorm: {meaning: norms on queries and keys, default: false}
  qk_l2_norm: {meaning: L2 norms on queries and keys, default: false}
  normalization: {meaning: kind of norm, default: LayerNorm}
  norm_epsilon: {meaning: norm epsilon, default: 1.0e-5, also: [layernorm_epsilon]}
  apply_layernorm_1p: {meaning: zero-centred norms, default: false, also: [layernorm_zero_centered_gamma]}
  apply_residual_connection_post_layernorm: {meaning: residuals after the norms, default: false}
  post_self_attn_layernorm: {meaning: norm after attention, default: false}
  post_mlp_layernorm: {meaning: norm after the MLP, default: false}
  attention_output_gate: {meaning: gated attention, default: false}
  softmax_type: {meaning: attention sinks, default: vanilla}
  use_mup: {meaning: muP scaling, default: false}
  mup_embedding_mult: {meaning: factor on the embedding, default: 1, when: Mup}
  mup_output_mult: {meaning: factor on the logits, default: 1, when: Mup}
  mup_base_hidden_size: {meaning: muP's base width, when: Mup}
  mup_base_head_dim: {meaning: muP's base head size, when: Mup}
  mup_attn_scale_power: {meaning: muP's power of the head size, default: 1, when: Mup}
  attn_logit_softcapping: {meaning: cap on attention scores}
  window_size: {meaning: sliding window}
  window_attn_skip_freq: {meaning: layers with the window, when: Windows}
  position_embedding_type: {meaning: kind of positions, default: learned_absolute}
  mrope_section: {meaning: sections of M-RoPE, when: Mrope}
  rotary_base: {meaning: RoPE base, default: 10000}
  rotary_percent: {meaning: rotated share of a head, default: 1, when: PlainAttention}
  rotary_interleaved: {meaning: RoPE on neighbouring pairs, default: false}
  no_rope_freq: {meaning: layers without RoPE}
  no_rope_fusion: {meaning: RoPE kernel, default: false, when: Never, opposite: apply_rope_fusion}
  rotary_seq_len_interpolation_factor:
    {meaning: linear RoPE scaling, default: 1, when: PlainAttention, also: [seq_len_interpolation_factor]}
  use_rope_scaling: {meaning: RoPE scaling by wavelength, default: false, when: PlainAttention}
  rope_scaling_factor: {meaning: factor of RoPE scaling by wavelength, default: 8, when: ScaledRope}
  rotary_scaling_factor:
    {meaning: YaRN's factor, default: 1, when: Stretched, also: [yarn_rotary_scaling_factor]}
  mscale: {meaning: YaRN's mscale, default: 1, when: Stretched, also: [yarn_mscale]}
  mscale_all_dim: {meaning: YaRN's mscale_all_dim, default: 0, when: Stretched, also: [yarn_mscale_all_dim]}
  yarn_original_max_position_embeddings: {meaning: YaRN's original length, default: 4096, when: Yarn}
  yarn_beta_fast: {meaning: YaRN's beta_fast, default: 32, when: Yarn}
  yarn_beta_slow: {meaning: YaRN's beta_slow, default: 1, when: Yarn}
  no_yarn_correction_range_round_to_int:
    {meaning: YaRN without truncation, default: false, when: Yarn, opposite: yarn_correction_range_round_to_int}
  multi_latent_attention: {meaning: latent attention, default: false}
  q_lora_rank: {meaning: rank of the queries, when: LatentAttention}
  kv_lora_rank: {meaning: rank of the keys and values, default: 32, when: LatentAttention}
  qk_head_dim: {meaning: unrotated part of a head, default: 128, when: LatentAttention}
  qk_pos_emb_head_dim: {meaning: rotated part of a head, default: 64, when: LatentAttention}
  v_head_dim: {meaning: size of a value head, default: 128, when: LatentAttention}
  enable_experimental: {meaning: experimental features, default: false, when: Never}
  experimental_attention_variant: {meaning: kind of attention}
  linear_attention_freq: {meaning: layers of linear attention, when: DeltaNet}
  linear_conv_kernel_dim: {meaning: linear attention's kernel, default: 4, when: DeltaNet}
  linear_key_head_dim: {meaning: size of linear attention's key heads, default: 128, when: DeltaNet}
  linear_value_head_dim: {meaning: size of linear attention's value heads, default: 128, when: DeltaNet}
  linear_num_key_heads: {meaning: linear attention's key heads, default: 16, when: DeltaNet}
  linear_num_value_heads: {meaning: linear attention's value heads, default: 32, when: DeltaNet}
  mamba_num_heads: {meaning: Mamba's heads, when: Mamba}
  mamba_head_dim: {meaning: Mamba's head size, default: 64, when: Mamba}
  mamba_num_groups: {meaning: groups of Mamba's heads, default: 8, when: Mamba}
  mamba_state_dim: {meaning: Mamba's state size, default: 128, when: Mamba}
  dsa_indexer_n_heads: {meaning: the indexer's heads, when: Indexer}
  dsa_indexer_head_dim: {meaning: size of the indexer's heads, when: Indexer}
  dsa_indexer_topk: {meaning: tokens that the indexer picks, when: Indexer}
  dsa_indexer_topk_freq: {meaning: period of the layers with an indexer, default: 1, when: Indexer}
  dsa_indexer_skip_topk_offset: {meaning: offset of the layers with an indexer, default: 0, when: Indexer}
  dsa_indexer_rope_interleaved:
    {meaning: the indexer's RoPE on neighbouring pairs, default: false, when: Indexer}
  dsa_indexer_k_norm_epsilon: {meaning: the indexer's norm epsilon, when: Indexer}
  dsa_indexer_kpool: {meaning: pooled keys in the indexer, default: 1, when: Indexer}
  no_dsa_indexer_kpool_always_select_tail:
    meaning: indexer without the last pool
    default: false
    when: KeyPools
    also: [disable_dsa_indexer_kpool_always_select_tail]
    opposite: dsa_indexer_kpool_always_select_tail
  csa_window_size: {meaning: window of compressed attention, default: 128, when: Compressed}
  csa_compress_rotary_base: {meaning: RoPE base beside a compressor, default: 40000, when: Compressed}
  csa_dense_mode: {meaning: compressed attention without an indexer, default: false, when: Compressed}
  output_projection_groups: {meaning: groups of the output projection, default: 8, when: Compressed}
  output_projection_lora_rank: {meaning: rank of each output group, default: 1024, when: Compressed}
  dsv4_compress_ratios: {meaning: runs that each layer pools, when: CompressedBySpec}
  dsv4_window_size: {meaning: window of compressed attention, default: 4096, when: CompressedBySpec}
  dsv4_compress_rope_theta: {meaning: RoPE base beside a compressor, default: 40000, when: CompressedBySpec}
  dsv4_o_groups: {meaning: groups of the output projection, when: CompressedBySpec}
  dsv4_o_lora_rank: {meaning: rank of each output group, when: CompressedBySpec}
  dsv4_n_hash_layers: {meaning: layers that route by token, default: 0, when: CompressedBySpec}
  dsv4_hc_mult: {meaning: residual streams, when: CompressedBySpec}
  dsv4_hc_sinkhorn_iters: {meaning: Sinkhorn iterations, default: 20, when: CompressedBySpec}
  dsv4_hc_eps: {meaning: epsilon of the hyper-connections, default: 1.0e-6, when: CompressedBySpec}
  enable_mhc_connections: {meaning: hyper-connections, default: false}
  mhc_num_residual_streams: {meaning: residual streams, default: 4}
  mhc_sinkhorn_iterations: {meaning: Sinkhorn iterations, default: 20, when: Streams}
  mhc_norm_eps_inside_sqrt: {meaning: usual norm in hyper-connections, default: false, when: Streams}
  no_mhc_learned_output_contract:
    meaning: mean of the residual streams
    default: false
    when: Streams
    also: [disable_mhc_learned_output_contract]
    opposite: mhc_learned_output_contract
  num_experts: {meaning: experts, also: [num_moe_experts]}
  moe_ffn_hidden_size: {meaning: width of an expert, when: Experts}
  moe_layer_freq: {meaning: layers with experts, default: 1, when: Experts}
  moe_router_topk: {meaning: experts for each token, default: 2, when: Experts}
  moe_router_score_function: {meaning: router scores, default: softmax, when: Experts}
  moe_router_pre_softmax:
    {meaning: router weights that are not normalised, default: false, when: SoftmaxRouter}
  moe_router_enable_expert_bias: {meaning: expert bias, default: false, when: Experts}
  moe_router_num_groups: {meaning: groups of experts, when: Experts}
  moe_router_group_topk: {meaning: groups for each token, when: Experts}
  moe_router_topk_scaling_factor: {meaning: scale of the router weights, default: 1, when: Experts}
  moe_router_dtype: {meaning: the router's precision, when: Never}
  moe_shared_expert_intermediate_size: {meaning: width of the shared expert, when: Experts}
  moe_shared_expert_gate: {meaning: gate on the shared expert, default: false, when: SharedExpert}
  moe_apply_probs_on_input: {meaning: router weights before the experts, default: false, when: Experts}
  moe_num_hash_layers: {meaning: layers that route by token, default: 0, when: Experts}
  hash_moe_vocab_size: {meaning: rows of a hash router's table, when: Never}
  no_activation_func_clamp_shared_expert:
    {meaning: shared expert without a limit, default: false, when: Never, opposite: activation_func_clamp_shared_expert}
  moe_latent_size: {meaning: latent experts, when: Experts}
  moe_grouped_gemm: {meaning: expert kernel, default: false, when: Never}
  mtp_num_layers: {meaning: MTP layers, when: Never}
  mtp_use_repeated_layer: {meaning: one MTP layer for all depths, default: false}

  # These only help to read others.
  use_rotary_position_embeddings: {meaning: RoPE, default: false, when: Never}
  rope_type: {meaning: kind of RoPE in latent attention, when: Never}
  use_gated_attention: {meaning: slime's older flag for gated attention, default: false, when: Never}

  # Only some trainers have these flags, so a mapping states them with --zoo- in front.
  kda_two_stage_gates: {meaning: KDA's low-rank gates, default: false, also: [zoo_kda_two_stage_gates]}
  kda_lower_bound: {meaning: the floor of KDA's decay, also: [zoo_kda_lower_bound]}
  embedding_multiplier: {meaning: factor on the embedding, default: 1, also: [zoo_embedding_multiplier]}
  lm_head_multiplier: {meaning: factor on the logits, default: 1, also: [zoo_lm_head_multiplier]}
  key_multiplier: {meaning: factor on the keys, default: 1, also: [zoo_key_multiplier]}
  attention_in_multiplier: {meaning: factor on attention's input, default: 1, also: [zoo_attention_in_multiplier]}
  attention_out_multiplier: {meaning: factor on attention's output, default: 1, also: [zoo_attention_out_multiplier]}
  ssm_in_multiplier: {meaning: factor on Mamba's input, default: 1, also: [zoo_ssm_in_multiplier]}
  ssm_out_multiplier: {meaning: factor on Mamba's output, default: 1, also: [zoo_ssm_out_multiplier]}
  ssm_multipliers: {meaning: factors within Mamba, default: [1, 1, 1, 1, 1], also: [zoo_ssm_multipliers]}
  mlp_multipliers: {meaning: factors within the MLP, default: [1, 1], also: [zoo_mlp_multipliers]}
  d_conv: {meaning: width of Mamba's convolution, default: 4, when: Mamba, also: [zoo_d_conv]}
  beta_fast: {meaning: YaRN's beta_fast in latent attention, default: 32, also: [zoo_beta_fast]}
  beta_slow: {meaning: YaRN's beta_slow in latent attention, default: 1, also: [zoo_beta_slow]}
  original_max_position_embeddings:
    meaning: YaRN's original length in latent attention
    default: 4096
    when: LatentYarn
    also: [zoo_original_max_position_embeddings]

  # Fields of Bridge's gated residual streams, block indexer and n-gram table, which have no flags either.
  mhc_variant: {meaning: kind of residual streams, also: [zoo_mhc_variant]}
  mhc_gated_residual_rank: {meaning: rank of the streams' gates, also: [zoo_mhc_gated_residual_rank]}
  linear_attention_output_gate_activation:
    {meaning: linear attention's gate, default: silu, also: [zoo_linear_attention_output_gate_activation]}
  qsa_indexer_n_heads: {meaning: the block indexer's heads, also: [zoo_qsa_indexer_n_heads]}
  qsa_indexer_kv_heads: {meaning: the block indexer's key heads, default: 1}
  qsa_indexer_head_dim: {meaning: size of the block indexer's heads, also: [zoo_qsa_indexer_head_dim]}
  qsa_indexer_budget: {meaning: tokens that the block indexer picks, also: [zoo_qsa_indexer_budget]}
  qsa_indexer_compress_ratio: {meaning: tokens in an indexer's block, also: [zoo_qsa_indexer_compress_ratio]}
  ple_layer_ids: {meaning: layers with an n-gram table, also: [zoo_ple_layer_ids]}
  ple_embed_dim: {meaning: width of the n-grams' rows, also: [zoo_ple_embed_dim]}
  ple_conv_kernel_size: {meaning: the n-grams' kernel, default: 4, also: [zoo_ple_conv_kernel_size]}
  ple_ngram_size: {meaning: longest n-gram, default: 3, also: [zoo_ple_ngram_size]}
  ple_heads_per_ngram: {meaning: hashes of an n-gram, default: 8, also: [zoo_ple_heads_per_ngram]}
  ple_ngram_vocab_size_base: {meaning: rows for each hash, default: 20000000, also: [zoo_ple_ngram_vocab_size_base]}
  ple_ngram_vocab_divisible_by:
    {meaning: the n-gram table's padding, default: 128, also: [zoo_ple_ngram_vocab_divisible_by]}
  ple_eos_token_id: {meaning: token that ends n-grams, also: [zoo_ple_eos_token_id]}

  # Megatron has no flag for these, and always computes the default.
  zoo_router_weights: {meaning: "router weights, by norm_topk_prob", default: Megatron's own, when: Experts}
  zoo_rope_scaling: {meaning: RoPE scaling for which Megatron has no flags, default: none}
  zoo_hc_eps: {meaning: epsilon of the hyper-connections, default: 1.0e-6}
  zoo_swiglu_alpha: {meaning: slope in the gated activation, default: 1.702}
  zoo_rope_interleave: {meaning: rotated pairs in latent attention, default: neighbours}

  # The forward pass reads these. The tensors, or the flags above, show the same.
  zoo_rope_from_config: {meaning: RoPE as config.json has it, default: false, when: Never}
  zoo_mtp_one_stream: {meaning: MTP layers without hyper-connections, default: false, when: Never}
  zoo_mamba_beside_attention: {meaning: Mamba beside attention, default: false, when: Never}
  zoo_mamba_without_norm: {meaning: Mamba without a norm, default: false, when: Never, opposite: rmsnorm}
  zoo_post_layernorms: {meaning: norms after attention and the MLP, default: false, when: Never}
  zoo_only_post_layernorms: {meaning: norms after each block and none before, default: false, when: Never}
  zoo_dense_mtp_windows:
    {meaning: windows of MTP layers without experts, when: Never, also: [mtp_sliding_windows]}
  zoo_post_layernorms_in_blocks: {meaning: norms within attention and the MLP, default: false, when: Never}
  zoo_attention_layers_hold_mlps: {meaning: whole layers in a HybridModel, default: false, when: Never}
  zoo_head_wise_attn_gate: {meaning: one gate for each head, default: false, when: Never, also: [head_wise_attn_gate]}
  zoo_normalise_embedding: {meaning: a norm on the embedding, default: false, when: Never}
  zoo_weightless_qk_norms: {meaning: norms without weights on queries and keys, default: false, when: Never}
  zoo_qk_norm_across_heads: {meaning: one norm for all heads, default: false, when: Never}

  zoo_like_spec: {meaning: another trainer's module whose spec builds the same, default: false, when: Never}

  # A trainer's own code may build these, and its `args` do not show whether it did.
  zoo_activation: {meaning: the activation}
  zoo_attention_chunks: {meaning: each layer's chunk of attention}
  zoo_output_multiplier: {meaning: the factor on logits}
  zoo_post_norm_epsilon: {meaning: the epsilon of the norms after each block}
  zoo_qk_l2_norm_only_with_rope: {meaning: the layers with L2 norms}
  zoo_query_scale_without_rope: {meaning: the layers whose queries grow}
  zoo_rope_local_percent: {meaning: the rotated share in local layers}
  zoo_swiglu_limits: {meaning: each layer's limit in its routed experts}
  zoo_swiglu_limits_shared: {meaning: each layer's limit in its other MLP}
  zoo_window_heads: {meaning: the heads of layers with a window}
  zoo_scale_embedding: {meaning: the embedding's scale}
  zoo_query_pre_attn_scalar: {meaning: the attention's scale}
  zoo_query_scale_strength: {meaning: the scale of queries by position}
  zoo_query_scale_period: {meaning: the period of the queries' scale}
  zoo_final_logit_softcapping: {meaning: the cap on logits}
  zoo_rope_local_base_freq: {meaning: the RoPE base of local layers}
  zoo_rope_global_factor: {meaning: the RoPE scaling of global layers}
  zoo_sliding_windows: {meaning: each layer's window, also: [sliding_windows]}
  zoo_residual_multiplier: {meaning: the factor on each block's output}
  zoo_global_kv_channels: {meaning: the head size of global layers}
  zoo_global_query_groups: {meaning: the KV heads of global layers}
  zoo_global_rotary_percent: {meaning: the share of pairs that turn in global layers}
  zoo_keys_as_values: {meaning: keys that serve as values}
  zoo_kv_shared_layers: {meaning: the layers that share keys and values}
  zoo_double_wide_mlp: {meaning: wider MLPs in the layers that share keys and values}
  zoo_layer_input_size: {meaning: the size of per-layer embeddings}
  zoo_layer_input_vocab_size: {meaning: the vocabulary of per-layer embeddings}
  zoo_local_query_groups: {meaning: the KV heads of local layers}
  zoo_value_head_size: {meaning: the size of a value head}
  zoo_attention_value_scale: {meaning: the scale of values}
  zoo_router_score_function: {meaning: the router's scores}
  zoo_index_topk: {meaning: "index_topk, which is 2048 in slime"}
  zoo_indexer_rope_halves: {meaning: "indexer_rope_interleave, which is on in slime"}
  zoo_router_group_best: {meaning: the rating of expert groups}

  # No built-in family has these, so a run that sets one is another model.
  wide_residual: {meaning: several residual streams, also: [wide_residual_num_streams]}
  heterogeneous_layers_config_path: {meaning: layers that differ, also: [heterogeneous_layers_config_encoded_json]}
  attention_latent_norm_epsilon: {meaning: epsilon of the latent norms, when: LatentAttention}
  activation_func_tanh_clamp_scale: {meaning: soft limit in the activation}
  activation_func_tanh_clamp_scale_linear: {meaning: soft limit in the activation}
  dsa_indexer_mode: {meaning: kind of indexer, default: standard, when: Indexer}
  no_dsa_indexer_scoring_relu:
    meaning: indexer without ReLU
    default: false
    when: Indexer
    also: [disable_dsa_indexer_scoring_relu]
    opposite: dsa_indexer_scoring_relu
  moe_router_load_balancing_type: {meaning: Sinkhorn routing, default: aux_loss, when: Experts}
  moe_router_force_load_balancing: {meaning: random routing, default: false, when: Experts}
  moe_router_force_biased: {meaning: random routing, when: Experts}
  moe_shortcut_connection: {meaning: experts on a shortcut, default: false, when: Experts}
  moe_use_norm_before_up_proj: {meaning: norm after latent experts, default: false, when: Experts}
  moe_mlp_glu_interleave_size:
    {meaning: "gate and up rows in turns, which only Megatron 0.21 arranges as it loads", when: Experts}
  moe_shared_expert_glu_interleave_size:
    {meaning: "gate and up rows in turns, which only Megatron 0.21 arranges as it loads", when: SharedExpert}

# Of fields that Megatron's newest parser lacks.
defaults: {hybrid_attention_ratio: 0, hybrid_mlp_ratio: 0, lora_rank: 0, decoder_sparse_step: 1,
  falconh1_ratio: 1, use_mamba: true, use_attention: true, use_mlp: true, conv_bias: true, norm_before_gate: false,
  D_has_hdim: false}

harmless: [
  # Parallelism, and the overlap of its traffic.
  "*_parallel_size", "*_parallel_sizes", "*_context_parallel", tensor_parallel_*, expert_tensor_parallel_*,
  pipeline_*, sequence_parallel, account_for_*, num_layers_in_*, "*gtp_*", tp_comm_*, overlap_*, ep_overlap_*,
  batch_p2p_*, "*_cp_layout", linear_cp_mode, use_ring_exchange_p2p, microbatch_group_*, symmetric_ar_type,
  high_priority_*, nccl_*, "*_wgrad_compute", wgrad_deferral_limit, deallocate_pipeline_outputs,
  clone_scatter_output_in_embedding, scatter_*, async_tensor_model_parallel_allreduce, allgather_cp,
  create_all_gather_group, "*_gloo_process_groups", "*fsdp*", parallel_output, use_custom_*, init_model_*,
  make_vocab_size_divisible_by, should_pad_vocab, hetereogenous_dist_checkpoint, variable_seq_lengths,
  max_seq*, use_distributed_*,
  # A classifier's head shows this in its shape.
  num_labels,
  # Precision.
  fp16, bf16, fp8*, fp4*, fp32_residual_connection, "*_dtype", "*_in_bf16", "*_in_fp32", "*_layers_bf16",
  "*_use_quantization", dsa_indexer_k_norm_fp32, disable_bf16_*, enable_autocast, tp_only_amax_red, quant_recipe,
  "*kitchen*", apply_query_key_layer_scaling, cross_entropy_*, deterministic_mode, batch_invariant_*,
  use_precision_aware_optimizer, first_last_layers_bf16,
  # Kernels and memory.
  "*_fusion", "*_backend", "*_backend_config", use_fused_*, fused_*, use_te_*, use_transformer_engine_*,
  use_grouped_gemm_*, dense_grouped_gemm, transformer_impl, rmsnorm_impl, flash_*, fallback_to_eager_attn,
  "*persist_layer_norm", memory_efficient_layer_norm, "*cuda_graph*", "*recompute*", "*offload*", mlp_chunks_*,
  distribute_saved_activations, num_microbatches_with_*, disable_parameter_transpose_cache, cache_mla_latents,
  activation_func_fp8_input_store, gdn_conv_pad_alignment, dsa_indexer_rotate_activation, onnx_safe,
  "*inference*", disable_chunked_prefill,
  # How tokens reach the experts, and what keeps the load even in training.
  moe_token_*, moe_*deepep*, moe_*hybridep*, moe_flex_*, moe_ncclep_*, moe_paged_*, moe_pad_*, moe_ep_*,
  moe_router_padding_*, moe_expert_*capacity_factor, moe_shared_expert_overlap, moe_use_grouped_tensor,
  moe_single_grouped_*, moe_use_legacy_grouped_gemm, moe_extended_tp, moe_virtual_expert_load_balance,
  moe_router_bias_update_rate, moe_router_quantile_*, moe_router_qb_*, moe_input_jitter_eps, moe_*upcycling*,
  moe_per_layer_logging, "*_replay",
  # Initial values, losses and optimizers.
  "*init_method*", "*_initialization", "*_dropout", "*_loss", "*_loss_*", "*muon*", qk_clip*, freeze_*, mtp_kd_*,
  mtp_detach_heads, mtp_standalone, mtp_enabled, enable_mtp_training, dsa_reset_indexer_on_load,
  "*_sync_func", "*_grads_func", "*_scale_func",
  no_weight_decay_cond_type, kd_config, teacher*, distill_*, restore_modelopt_state,
  # Sizes of features that a setting above turns on.
  mup_width_mult, mhc_*, wide_residual_*, moe_shortcut_*, use_mamba_*, gdp_*, csa_compress_ratios, dsv4_mode,
  kda_safe_gate, kda_disable_fp8,
  A_init_*, conv_init, dt_min, dt_max, dt_init*, dt_scale, expand, chunk_size, d_inner, falconh1_stack_spec,
  ple_seed, ple_unigram_vocab_size, ple_freeze_*, ple_embedding_sharding, qsa_force_sparse, qwen4_mrope,
  mamba_chunk_size, mamba_replay_*, keep_mtp_spec_in_bf16,
  is_hybrid_model, heterogeneous_block_specs, mtp_hybrid_override_pattern,
  relative_attention_*, add_position_embedding, linear_attention_type,
  # Bridge's names for what each layer's window says too.
  layer_types, mtp_layer_types,
  # Other kinds of model, and what older versions saved.
  bert_*, biencoder_*, ict_*, retriever_*, retro_*, indexer_batch_size, indexer_log_interval, query_in_block_prob,
  encoder_*, decoder_num_layers, use_one_sent_docs, use_legacy_models, "*tokenizer*", tiktoken_*, rl_*, langrl_*,
  grpo_*, logits_save_*, logits_load_*, ckpt_*, dist_ckpt_*, s3_*, inprocess_*, straggler_*, one_logger_*, ddp_*, "*_data_path",
  # Bookkeeping.
  consumed_*, skipped_train_samples, iteration, curr_iteration, do_train, do_valid, do_test, embedding_path,
  num_floating_point_operations_so_far, modelopt_enabled, "*use_layer_wise_*", no_scatter_*,
  "*log_*", "*_logger_dir", barrier_with_L1_time, test_mode, timers, model_type, _*, hf_*,
  extra_checkpoint_metadata, pretrained_model_name, return_dict, "*_token_id", use_arbitrary_attention_mask,
  # Bridge's vision towers, which are checked by their tensors.
  vision_*, language_*, max_vision_*, use_hf_vision_model, "*patch_size", spatial_merge_size, in_channels,
  num_position_embeddings, out_hidden_size, deepstack_visual_indexes, is_vision_language, mm_tokens_per_image,
  vision, projector_*, understand_projector_stride,
  add_encoder, add_decoder, "*dist_train", modality_keys, head_dim, text_config, audio_config,
  projector_hidden_size, multimodal_projector_bias,
  # The shapes of indexers that Bridge stores and does not run.
  lightning_indexer_layers, index_n_heads, index_head_dim,
  # Its towers for sound, and the parts that speak, which it does not build.
  thinker_config, talker_config, token2wav_config, code2wav_config, position_id_per_seconds, seconds_per_chunk,
  multimodal_attn_impl, vit_gradient_checkpointing,
  # slime's and miles's own: rollouts, rewards and the way weights reach the engine.
  "*rollout*", sglang_*, no_sglang_*, router_*, "*miles_*", "*eval_*", actor_*, critic_*, ref_*, ci_*, debug_*,
  check_*, dump*, "*_debug_*", custom_*_function_path, custom_*_hook_path, custom_*_post_*, custom_rm_path,
  custom_async_*, custom_config_path, custom_convert_*, custom_megatron_init_path, update_weight*, "*wandb*",
  "*tensorboard*", tb_*, "*mlflow*", "*prometheus*", dashboard_*, memory_*, profile_*, "*opd*", "*opsm*", tis_*,
  use_tis, kl_*, use_*_kl, eps_clip*, "*_key", "*_keys", "*_url", "*_port", "*_ip", "*_batch_size", num_gpus_*,
  n_samples_*, num_epoch, num_critic_*, "*advantage*", "*_normalization", entropy_coef, gamma, lambd, value_clip,
  apply_chat_template*, chat_template_path, prompt_data, data_*, balance_*, buffer_*, dynamic_sampling_*, rm_*,
  group_rm, loss_*, colocate, max_tokens_per_gpu, train_*, megatron_*, model_name, save_*, keep_old_actor,
  release_train, reset_optimizer_states, only_train_params_name_list, get_mismatch_metrics, http_proxy,
  fetch_trajectory_retry_times, min_batch_collection_ratio, prefill_num_servers, use_fault_tolerance,
  use_stateless_adam, use_critic, async_*, fully_async, generate_*, "*session_*", mini_ft_*, ft_*, mooncake_*,
  p2p_transfer_*, stream_optimizer_*, "*witness*", enable_event_analyzer, env_report, indep_dp, qkv_format,
  lora_*, multi_lora_*, target_modules, exclude_modules, extra_high_precision_*, "*_mfu*", mfu_*, tito_*,
  allow_partial_train_step, delay_split_*, max_weight_staleness, observe_training_entropy, true_on_policy_mode,
  pause_generation_mode, rematerialize_*, skip_actor_forward_only, tool_call_*, "*_cpu_backup",
  use_sequence_parallel, indexer_rope_interleave, config,
]
