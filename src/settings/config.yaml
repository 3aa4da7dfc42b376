# The keys of a model's config.json. Those of text_config and thinker_config count as its own, and the keys of
# rope_scaling as those of rope_parameters.
#
# A key is known for a model if its family's mapping reads it. The types here are checked before that
# happens. A key that the mapping does not read must be harmless, or at its default.
#
# `when: any_family` marks a key that zoo itself reads. Spellings under `also` should agree.

# Some switches may not be null, which transformers takes for false and engines for their default of true.
understood:
  model_type: {type: name, when: any_family}
  text_config: {type: object or null, when: any_family}
  thinker_config: {type: object or null, when: any_family}

  num_hidden_layers: {type: size}
  hidden_size: {type: size}
  vocab_size: {type: size}
  intermediate_size: {type: count or null}
  num_attention_heads: {type: size}
  num_key_value_heads: {type: size or null, also: [num_attention_groups]}
  head_dim: {type: count or null}
  max_position_embeddings: {type: size}
  tie_word_embeddings: {type: flag or bit or null}
  rms_norm_eps: {type: number}
  hidden_act: {type: name, also: [hidden_activation]}
  attention_bias: {type: flag or bit or null}
  qkv_bias: {type: flag or bit or null}
  attention_out_bias: {type: flag or bit or null}
  mlp_bias: {type: flag or bit or null}
  use_bias: {type: flag or bit or null}
  use_qk_norm: {type: flag or bit or null}
  swiglu_limit: {type: positive}
  swiglu_alpha: {type: positive}
  query_pre_attn_scalar: {type: positive}
  attention_multiplier: {type: positive}
  embedding_multiplier: {type: positive}
  residual_multiplier: {type: positive}
  logits_scaling: {type: positive}
  final_logit_softcapping: {type: positive or null}
  use_bidirectional_attention: {type: flag or bit or 'vision' or 'all' or null}
  attn_logit_softcapping: {type: positive or null}
  attention_value_scale: {type: positive or null}
  global_head_dim: {type: size}
  num_global_key_value_heads: {type: size or null}
  attention_k_eq_v: {type: flag or bit or null}
  num_kv_shared_layers: {type: count}
  use_double_wide_mlp: {type: flag or bit or null}
  hidden_size_per_layer_input: {type: count or null}
  vocab_size_per_layer_input: {type: count or null}
  enable_moe_block: {type: flag or bit or null}
  top_k_experts: {type: count or null}

  post_norm_eps: {type: number}
  qk_scale_factor: {type: positive}
  output_multiplier: {type: positive}
  attention_chunk_size: {type: size or null}
  attn_temperature_tuning: {type: flag or count}
  attn_scale: {type: number}
  floor_scale: {type: size}
  num_sliding_attention_heads: {type: size or null}
  swiglu_limits: {type: list or null}
  swiglu_limits_shared: {type: list or null}

  layer_types: {type: list of name or null}
  sliding_window: {type: count or null}
  use_sliding_window: {type: flag or bit or null}
  max_window_layers: {type: count or null}
  sliding_window_pattern: {type: count or name or null}
  sliding_windows: {type: list of count or null}
  no_rope_layers: {type: list of count or null}
  no_rope_layer_interval: {type: size}

  rope_parameters: {type: object or null, when: any_family}
  rope_scaling: {type: object or null, when: any_family}
  rope_parameters.rope_theta: {type: positive, also: [rope_theta]}
  rope_parameters.partial_rotary_factor: {type: positive or null, also: [partial_rotary_factor]}
  rope_parameters.rope_type: {type: name or null}
  rope_parameters.type: {type: name or null, when: any_family}
  rope_parameters.factor: {type: positive or null}
  rope_parameters.original_max_position_embeddings:
    {type: size or null, also: [original_max_position_embeddings]}
  rope_parameters.low_freq_factor: {type: positive or null}
  rope_parameters.high_freq_factor: {type: positive or null}
  rope_parameters.beta_fast: {type: number or null}
  rope_parameters.beta_slow: {type: number or null}
  rope_parameters.mscale: {type: number or null}
  rope_parameters.mscale_all_dim: {type: number or null}
  rope_parameters.attention_factor: {type: number or null}
  rope_parameters.truncate: {type: flag or bit}
  rope_parameters.llama_4_scaling_beta: {type: number or null}
  rope_parameters.mrope_section: {type: list of count or null}
  rope_parameters.short_factor: {type: list of positive or null, when: any_family}
  rope_parameters.long_factor: {type: list of positive or null, when: any_family}
  layer_rope_theta: {type: list of number or null}
  partial_rotary_factors: {type: list of positive or null}
  rope_local_base_freq: {type: positive}
  rotary_dim: {type: count or null}

  q_lora_rank: {type: count or null}
  kv_lora_rank: {type: size}
  qk_nope_head_dim: {type: count}
  qk_rope_head_dim: {type: count}
  v_head_dim: {type: size or null}
  rope_interleave: {type: flag or bit}
  index_n_heads: {type: size}
  index_head_dim: {type: size}
  index_topk: {type: size}
  index_topk_freq: {type: count or null}
  index_skip_topk_offset: {type: count or null}
  index_topk_pattern: {type: name or list of name or null}
  indexer_types: {type: list of name or null}
  index_kpool: {type: size}
  index_kpool_always_select_tail: {type: flag or bit}
  indexer_rope_interleave: {type: flag or bit or null}

  compress_ratios: {type: list of count or null}
  compress_rates: {type: object or null}
  compress_rate_csa: {type: size or null}
  compress_rate_hca: {type: size or null}
  compress_rope_theta: {type: positive}
  o_groups: {type: size}
  o_lora_rank: {type: size}
  num_hash_layers: {type: count or null}

  full_attention_interval: {type: size or null}
  linear_num_key_heads: {type: size}
  linear_num_value_heads: {type: size}
  linear_key_head_dim: {type: size}
  linear_value_head_dim: {type: size}
  linear_conv_kernel_dim: {type: size}
  linear_num_heads: {type: size}
  linear_head_dim: {type: size}
  linear_attn_config: {type: object or null}

  hc_mult: {type: size}
  hc_sinkhorn_iters: {type: size}
  hc_eps: {type: number}

  output_gate_type: {type: name or null}
  hc_count: {type: size}
  hc_lowrank: {type: size}
  indexer_n_heads: {type: size or null}
  indexer_kv_heads: {type: size or null}
  indexer_head_dim: {type: size or null}
  indexer_budget: {type: size or null}
  indexer_compress_ratio: {type: size or null}
  ple_layer_ids: {type: list of size or null}
  ple_embed_dim: {type: size or null}
  ple_conv_kernel_size: {type: size}
  ngram_size: {type: size}
  heads_per_ngram: {type: size}
  split_ngram_parts: {type: size}
  make_ngram_vocab_size_divisible_by: {type: size}

  layers_block_type: {type: list of name or null}
  hybrid_override_pattern: {type: text or null}
  mtp_layers_block_type: {type: list of name or null}
  mtp_hybrid_override_pattern: {type: text or null}
  layer_norm_epsilon: {type: number}
  mlp_hidden_act: {type: name}
  mamba_hidden_act: {type: name}
  mamba_num_heads: {type: size}
  mamba_head_dim: {type: size}
  ssm_state_size: {type: size}
  n_groups: {type: size}
  conv_kernel: {type: size}
  mamba_n_heads: {type: size}
  mamba_n_groups: {type: size}
  mamba_d_state: {type: size}
  mamba_d_conv: {type: size}
  mamba_d_ssm: {type: size or null}
  mamba_expand: {type: size}
  mamba_rms_norm: {type: flag or bit or null}
  mamba_norm_before_gate: {type: flag or bit or null}
  lm_head_multiplier: {type: number}
  key_multiplier: {type: number}
  attention_in_multiplier: {type: number}
  attention_out_multiplier: {type: number}
  ssm_in_multiplier: {type: number}
  ssm_out_multiplier: {type: number}
  ssm_multipliers: {type: list of number or null}
  mlp_multipliers: {type: list of number or null}
  moe_latent_size: {type: size or null}
  moe_shared_expert_intermediate_size: {type: count or null}

  num_experts:
    {type: count or null, also: [num_local_experts, n_routed_experts, moe_num_experts, num_routed_experts]}
  num_experts_per_tok: {type: count, also: [moe_k, experts_per_token, moe_top_k]}
  moe_intermediate_size: {type: count or null, also: [expert_hidden_dim]}
  n_shared_experts: {type: count or null, also: [moe_num_shared_experts, num_shared_experts]}
  shared_expert_intermediate_size: {type: count or null}
  norm_topk_prob: {type: flag or bit, default: true}
  routed_scaling_factor: {type: positive or null, default: 1}
  router_scaling_factor: {type: positive, default: 1}
  moe_router_scaling_factor: {type: positive}
  scoring_func: {type: name or null}
  topk_method: {type: name or null, default: noaux_tc}
  n_group: {type: count or null, default: 1}
  topk_group: {type: count or null, default: 1}
  mlp_layer_types: {type: list of name or null}
  moe_layers: {type: list of count or null}
  moe_layers_enum: {type: text or list of count or null}
  interleave_moe_layer_step: {type: size}
  mlp_only_layers: {type: list of count or null}
  decoder_sparse_step: {type: size or null, default: 1}
  first_k_dense_replace: {type: count or null}
  moe_layer_start_index: {type: count}
  moe_layer_end_index: {type: integer}
  moe_layer_interval: {type: size}

  num_nextn_predict_layers: {type: count or null, default: 0}
  mtp_num_hidden_layers: {type: count or null, default: 0}
  mtp_sliding_windows: {type: list of count or null}

# Published configs state these, and the code of their families has no other way.
defaults:
  att_impl_type: GQA
  attn_output_gate: true
  attn_type_list: 1
  full_attn_mod: 1
  index_kpool_compress: true
  interpolate_factor: 1
  is_causal: true
  mhc: true
  mla_use_nope: true
  moe_every_n_layer: 1
  moe_gate: topk
  moe_layer_freq: 1
  moe_norm_min: 1.0e-12
  moe_router_enable_expert_bias: true
  moe_router_use_sigmoid: true
  moe_use_aux_free: true
  qk_norm: true
  qk_norm_type: per_layer
  rope_parameters.mrope_interleaved: true
  rope_parameters.interleaved: true
  route_norm: true
  shared_intermediate_size: 0
  shared_moe_mode: sigmoid
  layernorm_full_attention_beta: 1
  layernorm_linear_attention_beta: 1
  layernorm_mlp_beta: 1
  use_head_wise_attn_gate: true
  use_moe: true
  use_moe_router_bias: true
  use_mrope: false
  rope_interleaved: false
  mtp_use_dedicated_embeddings: false
  lm_head_bias: false
  use_rmsnorm: true
  use_routing_bias: true
  use_qk_norm: true

harmless: [
  # Who wrote the file, and for which code.
  _*, architectures, auto_map, "*_version", transformers.js_config, unsloth_*, is_llama_config, tokenizer_class,
  processor_class, custom_pipelines, name_or_path, model_name, finetuning_task, task_specific_params,
  is_encoder_decoder, is_decoder, add_cross_attention, tie_encoder_decoder, tf_legacy_loss,
  # Parts that are checked elsewhere.
  quantization_config, vision_config, mm_tokens_per_image, projection_layer_norm_eps, use_unified_vision_chunk,
  video_placeholder, audio_config, vision_soft_tokens_per_image,
  # How images and sound become tokens, and text becomes speech. No pass computes these.
  talker_config, token2wav_config, code2wav_config, enable_audio_output, enable_talker,
  position_id_per_seconds, seconds_per_chunk, support_languages, projector_hidden_act, image_seq_length,
  vision_feature_layer, vision_feature_select_strategy,
  # Precision, kernels and caches.
  "*dtype", "*_in_fp32", use_bfloat16, use_cache, cache_implementation, "*_implementation", "*flash_att*",
  pretraining_tp, ep_size, chunk_size_feed_forward, torchscript, gradient_checkpointing, fuse_*, use_fused_*,
  enable_attention_fp32_softmax, enable_lm_head_fp32, enable_moe_fp32_combine, use_grouped_mm,
  need_fp32_gate, for_llm_compressor, use_mamba_kernels, chunk_size, moe_shared_expert_overlap,
  # Training.
  "*dropout*", "*_pdrop", "*initializer_range", init_std, "*_loss*", seq_aux, "*_jitter*", moe_capacity, mlp_lambda,
  multi_token_pred_lambda, sinkhorn_*, rescale_prenorm_residual, time_step_max, time_step_floor,
  time_step_rank, ignore_index,
  # What a call returns.
  output_attentions, output_hidden_states, output_router_logits, output_scores, output_past, return_dict*,
  id2label, label2id, num_labels, problem_type, keys_to_ignore_at_inference, num_logits_to_keep,
  # Tokens, and the settings for generating that transformers 4 kept here.
  "*_token_id", "*_token_ids", "*_token_index", "*suppress_tokens", bad_words_ids, prefix, max_length, min_length,
  do_sample, early_stopping, num_beam*, num_return_sequences, temperature, top_k, top_p, typical_p, "*_penalty",
  "*no_repeat_ngram_size", remove_invalid_values, max_sequence_length, max_seq_len, seq_length, model_max_length,
  # Left in the configs of diffusion models, whose classes no longer take it.
  pooled_projection_dim,
  # Numbers that follow from others.
  rope_parameters.max_position_embeddings,
  qk_head_dim, initial_context_length, num_mtp_layers, number_of_conv_states,
  # How an engine drafts. The tensors say which MTP layers there are.
  use_mtp, num_mtp_modules, mtp_transformer_layers, index_share_for_mtp_iteration, mtp, mtp_layer_types,
]
