# transformers' defaults, by model type. Written by tools/transformers_defaults.py.
arcee: {vocab_size: 32000, hidden_size: 2560, num_hidden_layers: 32, num_attention_heads: 32,
  rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: relu2, max_position_embeddings: 4096,
  rope_theta: 10000.0}
deepseek_v2: {vocab_size: 102400, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu, max_position_embeddings: 2048,
  q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128,
  topk_method: greedy, norm_topk_prob: false, routed_scaling_factor: 1.0, rope_theta: 10000.0}
deepseek_v3: {vocab_size: 129280, hidden_size: 7168, num_hidden_layers: 61, num_attention_heads: 128,
  num_key_value_heads: 128, rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 4096, q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128,
  qk_rope_head_dim: 64, v_head_dim: 128, rope_interleave: true, num_experts_per_tok: 8, n_group: 8,
  topk_group: 4, norm_topk_prob: true, routed_scaling_factor: 2.5, rope_theta: 10000.0}
deepseek_v32: {vocab_size: 129280, hidden_size: 7168, num_hidden_layers: 61, num_attention_heads: 128,
  num_key_value_heads: 128, head_dim: 64, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 163840, q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128,
  qk_rope_head_dim: 64, v_head_dim: 128, index_n_heads: 64, index_head_dim: 128, index_topk: 2048,
  num_experts_per_tok: 8, n_group: 8, topk_group: 4, norm_topk_prob: true, routed_scaling_factor: 2.5,
  rope_theta: 10000.0}
deepseek_v4: {vocab_size: 129280, hidden_size: 4096, num_hidden_layers: 43, num_attention_heads: 64,
  num_key_value_heads: 1, head_dim: 512, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, swiglu_limit: 10.0, max_position_embeddings: 1048576, sliding_window: 128,
  q_lora_rank: 1024, index_n_heads: 64, index_head_dim: 128, index_topk: 512, hc_mult: 4, hc_eps: 1.0e-06,
  hc_sinkhorn_iters: 20, o_groups: 8, o_lora_rank: 1024, compress_rope_theta: 160000.0, num_experts_per_tok: 6,
  norm_topk_prob: true, routed_scaling_factor: 1.5, rope_theta: 10000.0}
dots1: {vocab_size: 152064, hidden_size: 4608, num_hidden_layers: 62, num_attention_heads: 32,
  num_key_value_heads: 32, rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 2048, sliding_window: 4096, max_window_layers: 62, n_group: 1, topk_group: 1,
  norm_topk_prob: false, routed_scaling_factor: 1.0, rope_theta: 10000.0}
ernie4_5: {vocab_size: 103424, hidden_size: 1024, num_hidden_layers: 18, num_attention_heads: 16,
  num_key_value_heads: 2, head_dim: 128, rms_norm_eps: 1.0e-05, tie_word_embeddings: true, hidden_act: silu,
  max_position_embeddings: 131072, rope_theta: 500000.0}
ernie4_5_moe: {vocab_size: 103424, hidden_size: 2560, num_hidden_layers: 28, num_attention_heads: 20,
  num_key_value_heads: 4, rms_norm_eps: 1.0e-05, tie_word_embeddings: true, hidden_act: silu,
  max_position_embeddings: 131072, moe_k: 6, rope_theta: 500000.0}
exaone4: {vocab_size: 102400, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 32, rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 2048, sliding_window: 4096, sliding_window_pattern: 4, rope_theta: 10000.0}
exaone4_5: {vocab_size: 102400, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 32, rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 2048, sliding_window: 4096, sliding_window_pattern: 4, rope_theta: 10000.0}
exaone_moe: {vocab_size: 102400, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 32, rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 2048, sliding_window: 4096, sliding_window_pattern: 4, num_experts_per_tok: 8,
  n_group: 1, topk_group: 1, norm_topk_prob: true, routed_scaling_factor: 2.5, rope_theta: 10000.0}
falcon_h1: {vocab_size: 128000, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 8, rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 8192, embedding_multiplier: 1.0, mamba_n_heads: 128, mamba_n_groups: 1,
  mamba_d_state: 256, mamba_d_conv: 4, mamba_d_ssm: 1024, mamba_expand: 2, mamba_norm_before_gate: true,
  rope_theta: 10000.0}
gemma: {vocab_size: 256000, hidden_size: 3072, num_hidden_layers: 28, num_attention_heads: 16,
  num_key_value_heads: 16, head_dim: 256, rms_norm_eps: 1.0e-06, tie_word_embeddings: true,
  hidden_act: gelu_pytorch_tanh, max_position_embeddings: 8192, rope_theta: 10000.0}
gemma2: {vocab_size: 256000, hidden_size: 2304, num_hidden_layers: 26, num_attention_heads: 8,
  num_key_value_heads: 4, head_dim: 256, rms_norm_eps: 1.0e-06, tie_word_embeddings: true, hidden_activation: gelu_pytorch_tanh,
  final_logit_softcapping: 30.0, max_position_embeddings: 8192, query_pre_attn_scalar: 256,
  attn_logit_softcapping: 50.0, sliding_window: 4096, rope_theta: 10000.0}
gemma3: {vocab_size: 262208, hidden_size: 2304, num_hidden_layers: 26, num_attention_heads: 8,
  num_key_value_heads: 4, head_dim: 256, rms_norm_eps: 1.0e-06, tie_word_embeddings: true, hidden_activation: gelu_pytorch_tanh,
  max_position_embeddings: 131072, query_pre_attn_scalar: 256, sliding_window: 4096, rope_theta: 1000000.0,
  rope_local_base_freq: 10000.0}
gemma4:
  vocab_size: 262144
  hidden_size: 2304
  num_hidden_layers: 30
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  rms_norm_eps: 1.0e-06
  tie_word_embeddings: true
  hidden_activation: gelu_pytorch_tanh
  max_position_embeddings: 131072
  hidden_size_per_layer_input: 256
  vocab_size_per_layer_input: 262144
  sliding_window: 512
  rope_theta: 1000000.0
  partial_rotary_factor: 0.25
  rope_parameters: {rope_type: proportional}
  rope_local_base_freq: 10000.0
gemma4_unified:
  vocab_size: 262144
  hidden_size: 2304
  num_hidden_layers: 30
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  rms_norm_eps: 1.0e-06
  tie_word_embeddings: true
  hidden_activation: gelu_pytorch_tanh
  max_position_embeddings: 262144
  sliding_window: 1024
  rope_theta: 1000000.0
  partial_rotary_factor: 0.25
  rope_parameters: {rope_type: proportional}
  rope_local_base_freq: 10000.0
glm: {vocab_size: 151552, hidden_size: 4096, num_hidden_layers: 40, num_attention_heads: 32,
  num_key_value_heads: 2, head_dim: 128, rms_norm_eps: 1.5625e-07, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 131072, rope_theta: 10000.0, partial_rotary_factor: 0.5}
glm4: {vocab_size: 151552, hidden_size: 4096, num_hidden_layers: 40, num_attention_heads: 32,
  num_key_value_heads: 2, head_dim: 128, rms_norm_eps: 1.5625e-07, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 131072, rope_theta: 10000.0, partial_rotary_factor: 0.5}
glm4_moe: {vocab_size: 151552, hidden_size: 4096, num_hidden_layers: 46, num_attention_heads: 96,
  num_key_value_heads: 8, rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 131072, num_experts_per_tok: 8, n_group: 1, topk_group: 1, norm_topk_prob: true,
  routed_scaling_factor: 1.0, rope_theta: 10000.0, partial_rotary_factor: 0.5}
glm4_moe_lite: {vocab_size: 154880, hidden_size: 2048, num_hidden_layers: 47, num_attention_heads: 20,
  num_key_value_heads: 20, rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 202752, q_lora_rank: 768, kv_lora_rank: 512, qk_nope_head_dim: 192,
  qk_rope_head_dim: 64, v_head_dim: 256, rope_interleave: true, num_experts_per_tok: 4, n_group: 1,
  topk_group: 1, norm_topk_prob: true, routed_scaling_factor: 1.8, rope_theta: 10000.0}
glm4v: {vocab_size: 151552, hidden_size: 4096, num_hidden_layers: 40, num_attention_heads: 32,
  num_key_value_heads: 2, rms_norm_eps: 1.0e-05, hidden_act: silu, max_position_embeddings: 32768,
  tie_word_embeddings: false, rope_theta: 10000.0}
glm4v_moe: {vocab_size: 151424, hidden_size: 4096, num_hidden_layers: 46, num_attention_heads: 96,
  num_key_value_heads: 8, rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 65536, num_experts_per_tok: 8, n_group: 1, topk_group: 1, norm_topk_prob: true,
  routed_scaling_factor: 1.0, rope_theta: 10000.0, partial_rotary_factor: 0.5}
glm5_next: {vocab_size: 154880, hidden_size: 4096, num_hidden_layers: 45, num_attention_heads: 64,
  num_key_value_heads: 64, head_dim: 0, rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu,
  swiglu_limit: 10.0, max_position_embeddings: 1048576, q_lora_rank: 1536, kv_lora_rank: 512,
  qk_nope_head_dim: 256, qk_rope_head_dim: 0, v_head_dim: 256, index_n_heads: 32, index_head_dim: 128,
  index_topk: 2048, linear_conv_kernel_dim: 4, linear_num_heads: 64, linear_head_dim: 128, linear_lower_bound: -5.0,
  hc_mult: 4, hc_eps: 1.0e-06, hc_sinkhorn_iters: 20, index_kpool: 16, num_experts_per_tok: 8,
  n_group: 1, topk_group: 1, norm_topk_prob: true, routed_scaling_factor: 2.5}
glm_moe_dsa: {vocab_size: 154880, hidden_size: 6144, num_hidden_layers: 78, num_attention_heads: 64,
  num_key_value_heads: 64, head_dim: 64, rms_norm_eps: 1.0e-05, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 202752, q_lora_rank: 2048, kv_lora_rank: 512, qk_nope_head_dim: 192,
  qk_rope_head_dim: 64, v_head_dim: 256, index_n_heads: 32, index_head_dim: 128, index_topk: 2048,
  num_experts_per_tok: 8, n_group: 1, topk_group: 1, norm_topk_prob: true, routed_scaling_factor: 2.5,
  rope_theta: 10000.0}
glm_ocr: {vocab_size: 59392, hidden_size: 1024, num_hidden_layers: 16, num_attention_heads: 16,
  num_key_value_heads: 8, rms_norm_eps: 1.0e-05, hidden_act: silu, max_position_embeddings: 131072,
  tie_word_embeddings: false, rope_theta: 10000.0}
gpt_oss:
  vocab_size: 201088
  hidden_size: 2880
  num_hidden_layers: 36
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  rms_norm_eps: 1.0e-05
  tie_word_embeddings: false
  hidden_act: silu
  max_position_embeddings: 131072
  sliding_window: 128
  num_experts_per_tok: 4
  rope_theta: 150000.0
  rope_parameters: {rope_type: yarn, factor: 32.0, beta_fast: 32.0, beta_slow: 1.0, truncate: false,
    original_max_position_embeddings: 4096}
granite: {vocab_size: 32000, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu, max_position_embeddings: 2048,
  embedding_multiplier: 1.0, attention_multiplier: 1.0, residual_multiplier: 1.0, logits_scaling: 1.0,
  rope_theta: 10000.0}
granitemoe: {vocab_size: 32000, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu, max_position_embeddings: 2048,
  embedding_multiplier: 1.0, attention_multiplier: 1.0, residual_multiplier: 1.0, logits_scaling: 1.0,
  num_experts_per_tok: 2, rope_theta: 10000.0}
helium: {vocab_size: 48000, hidden_size: 2560, num_hidden_layers: 24, num_attention_heads: 20,
  num_key_value_heads: 20, head_dim: 128, rms_norm_eps: 1.0e-08, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 4096, rope_theta: 100000.0}
hy_v3: {vocab_size: 120832, hidden_size: 4096, num_hidden_layers: 80, num_attention_heads: 64,
  num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1.0e-05, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 131072, num_experts_per_tok: 8, router_scaling_factor: 2.826,
  rope_theta: 11158840.0}
kimi_k25: {vocab_size: 129280, hidden_size: 7168, num_hidden_layers: 61, num_attention_heads: 128,
  num_key_value_heads: 128, rms_norm_eps: 1.0e-06, tie_word_embeddings: true, hidden_act: silu,
  max_position_embeddings: 4096, q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128,
  qk_rope_head_dim: 64, v_head_dim: 128, rope_interleave: true, num_experts_per_tok: 8, n_group: 8,
  topk_group: 4, norm_topk_prob: true, routed_scaling_factor: 2.5, rope_theta: 10000.0}
llama: {vocab_size: 32000, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu, max_position_embeddings: 2048,
  rope_theta: 10000.0}
llama4: {vocab_size: 202048, hidden_size: 5120, num_hidden_layers: 48, num_attention_heads: 40,
  num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1.0e-05, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 131072, no_rope_layer_interval: 4, attention_chunk_size: 8192,
  attn_temperature_tuning: true, attn_scale: 0.1, floor_scale: 8192, num_experts_per_tok: 1,
  rope_theta: 500000.0}
mimo_v2_flash: {vocab_size: 152576, hidden_size: 4096, num_hidden_layers: 48, num_attention_heads: 64,
  num_key_value_heads: 4, head_dim: 192, rms_norm_eps: 1.0e-05, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 131072, attention_value_scale: 0.707, sliding_window: 128,
  v_head_dim: 128, num_experts_per_tok: 8, n_group: 1, topk_group: 1, norm_topk_prob: true,
  routed_scaling_factor: 1.0, rope_theta: 5000000.0, partial_rotary_factor: 0.334, rope_local_base_freq: 10000.0}
minimax_m2: {vocab_size: 200064, hidden_size: 3072, num_hidden_layers: 62, num_attention_heads: 48,
  num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 196608, num_experts_per_tok: 8, rope_theta: 5000000.0}
minimax_m3_vl: {vocab_size: 200064, hidden_size: 6144, num_hidden_layers: 60, num_attention_heads: 64,
  num_key_value_heads: 4, head_dim: 128, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, swiglu_alpha: 1.702, swiglu_limit: 7.0, max_position_embeddings: 524288,
  index_n_heads: 4, index_head_dim: 128, index_block_size: 128, index_topk_blocks: 16, index_local_blocks: 1,
  num_experts_per_tok: 4, routed_scaling_factor: 2.0, rope_theta: 5000000.0}
ministral: {vocab_size: 32000, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 8, rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 131072, sliding_window: 4096, rope_theta: 10000.0}
ministral3:
  vocab_size: 131072
  hidden_size: 4096
  num_hidden_layers: 34
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  rms_norm_eps: 1.0e-05
  tie_word_embeddings: false
  hidden_act: silu
  max_position_embeddings: 262144
  rope_theta: 10000.0
  rope_parameters: {type: yarn, factor: 16.0, original_max_position_embeddings: 16384, max_position_embeddings: 262144,
    beta_fast: 32.0, beta_slow: 1.0, mscale_all_dim: 1.0, mscale: 1.0, llama_4_scaling_beta: 0.1,
    rope_type: yarn, rope_theta: 1000000.0}
mistral: {vocab_size: 32000, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 8, rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 131072, sliding_window: 4096, rope_theta: 10000.0}
mixtral: {vocab_size: 32000, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 8, rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 131072, num_experts_per_tok: 2, rope_theta: 1000000.0}
muse_glimmer: {vocab_size: 202048, hidden_size: 6656, num_hidden_layers: 52, num_attention_heads: 32,
  num_key_value_heads: 2, head_dim: 128, rms_norm_eps: 1.0e-05, tie_word_embeddings: false,
  hidden_activation: silu, final_logit_softcapping: 20.0, max_position_embeddings: 131072, sliding_window: 2048,
  post_norm_eps: 1.0e-08, qk_scale_factor: 3.87, output_multiplier: 0.19611613513818404, rope_theta: 10000.0}
nemotron_h: {vocab_size: 131072, hidden_size: 4096, num_attention_heads: 32, num_key_value_heads: 8,
  head_dim: 128, tie_word_embeddings: false, max_position_embeddings: 4096, layer_norm_epsilon: 1.0e-05,
  mlp_hidden_act: relu2, mamba_num_heads: 128, mamba_head_dim: 64, n_groups: 8, ssm_state_size: 128,
  conv_kernel: 4, time_step_min: 0.001, num_experts_per_tok: 2, n_group: 1, topk_group: 1, norm_topk_prob: true,
  routed_scaling_factor: 1.0}
olmo2: {vocab_size: 50304, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu, max_position_embeddings: 2048,
  rope_theta: 10000.0}
olmo3: {vocab_size: 50304, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu, max_position_embeddings: 2048,
  sliding_window: 4096, rope_theta: 500000.0, rope_local_base_freq: 500000.0}
olmoe: {vocab_size: 50304, hidden_size: 2048, num_hidden_layers: 16, num_attention_heads: 16,
  rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu, max_position_embeddings: 4096,
  num_experts_per_tok: 8, norm_topk_prob: false, rope_theta: 10000.0}
phi3: {vocab_size: 32064, hidden_size: 3072, num_hidden_layers: 32, num_attention_heads: 32,
  rms_norm_eps: 1.0e-05, tie_word_embeddings: false, hidden_act: silu, max_position_embeddings: 4096,
  original_max_position_embeddings: 4096, rope_theta: 10000.0}
qwen2: {vocab_size: 151936, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 32, rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 32768, sliding_window: 4096, use_sliding_window: false, max_window_layers: 28,
  rope_theta: 10000.0}
qwen2_5_omni: {vocab_size: 152064, hidden_size: 3584, num_hidden_layers: 28, num_attention_heads: 28,
  num_key_value_heads: 4, rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 32768, sliding_window: 32768, use_sliding_window: false, max_window_layers: 28,
  rope_theta: 1000000.0}
qwen2_5_vl: {vocab_size: 152064, hidden_size: 8192, num_hidden_layers: 80, num_attention_heads: 64,
  num_key_value_heads: 8, rms_norm_eps: 1.0e-05, hidden_act: silu, max_position_embeddings: 32768,
  sliding_window: 4096, use_sliding_window: false, max_window_layers: 80, tie_word_embeddings: false,
  rope_theta: 1000000.0}
qwen2_moe: {vocab_size: 151936, hidden_size: 2048, num_hidden_layers: 24, num_attention_heads: 16,
  num_key_value_heads: 16, rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 32768, sliding_window: 4096, use_sliding_window: false, max_window_layers: 28,
  num_experts_per_tok: 4, norm_topk_prob: false, rope_theta: 10000.0}
qwen2_vl: {vocab_size: 152064, hidden_size: 8192, num_hidden_layers: 80, num_attention_heads: 64,
  num_key_value_heads: 8, rms_norm_eps: 1.0e-05, hidden_act: silu, max_position_embeddings: 32768,
  sliding_window: 4096, use_sliding_window: false, max_window_layers: 80, tie_word_embeddings: false,
  rope_theta: 1000000.0}
qwen3: {vocab_size: 151936, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 32, head_dim: 128, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 32768, sliding_window: 4096, use_sliding_window: false,
  max_window_layers: 28, rope_theta: 10000.0}
qwen3_5: {vocab_size: 248320, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 16,
  num_key_value_heads: 4, head_dim: 256, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 32768, linear_num_key_heads: 16, linear_num_value_heads: 32,
  linear_key_head_dim: 128, linear_value_head_dim: 128, linear_conv_kernel_dim: 4, rope_theta: 10000.0,
  partial_rotary_factor: 0.25}
qwen3_5_moe: {vocab_size: 248320, hidden_size: 2048, num_hidden_layers: 40, num_attention_heads: 16,
  num_key_value_heads: 2, head_dim: 256, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 32768, linear_num_key_heads: 16, linear_num_value_heads: 32,
  linear_key_head_dim: 128, linear_value_head_dim: 128, linear_conv_kernel_dim: 4, num_experts_per_tok: 8,
  rope_theta: 10000.0, partial_rotary_factor: 0.25}
qwen3_moe: {vocab_size: 151936, hidden_size: 2048, num_hidden_layers: 24, num_attention_heads: 32,
  num_key_value_heads: 4, rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 32768, sliding_window: 4096, use_sliding_window: false, num_experts_per_tok: 8,
  norm_topk_prob: false, rope_theta: 10000.0}
qwen3_next: {vocab_size: 151936, hidden_size: 2048, num_hidden_layers: 48, num_attention_heads: 16,
  num_key_value_heads: 2, head_dim: 256, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 32768, linear_num_key_heads: 16, linear_num_value_heads: 32,
  linear_key_head_dim: 128, linear_value_head_dim: 128, linear_conv_kernel_dim: 4, num_experts_per_tok: 10,
  norm_topk_prob: true, rope_theta: 10000.0, partial_rotary_factor: 0.25}
qwen3_omni_moe: {vocab_size: 3584, hidden_size: 2048, num_hidden_layers: 28, num_attention_heads: 28,
  num_key_value_heads: 4, rms_norm_eps: 1.0e-06, hidden_act: silu, max_position_embeddings: 32768,
  num_experts_per_tok: 8, norm_topk_prob: true, tie_word_embeddings: false, rope_theta: 1000000.0}
qwen3_vl: {vocab_size: 151936, hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32,
  num_key_value_heads: 32, head_dim: 128, rms_norm_eps: 1.0e-06, hidden_act: silu, max_position_embeddings: 128000,
  tie_word_embeddings: false, rope_theta: 500000.0}
qwen3_vl_moe: {vocab_size: 151936, hidden_size: 2048, num_hidden_layers: 24, num_attention_heads: 16,
  num_key_value_heads: 16, rms_norm_eps: 1.0e-06, tie_word_embeddings: false, hidden_act: silu,
  max_position_embeddings: 128000, num_experts_per_tok: 4, rope_theta: 500000.0}
qwen4: {vocab_size: 248320, hidden_size: 2048, num_hidden_layers: 40, num_attention_heads: 16,
  num_key_value_heads: 2, head_dim: 256, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 32768, linear_num_key_heads: 16, linear_num_value_heads: 32,
  linear_key_head_dim: 128, linear_value_head_dim: 128, linear_conv_kernel_dim: 4, hc_count: 4,
  hc_lowrank: 320, indexer_n_heads: 16, indexer_head_dim: 256, indexer_budget: 2048, indexer_compress_ratio: 4,
  rope_theta: 10000.0}
qwen4_exp: {vocab_size: 248320, hidden_size: 2048, num_hidden_layers: 40, num_attention_heads: 16,
  num_key_value_heads: 2, head_dim: 256, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 32768, linear_num_key_heads: 16, linear_num_value_heads: 32,
  linear_key_head_dim: 128, linear_value_head_dim: 128, linear_conv_kernel_dim: 4, hc_count: 4,
  hc_lowrank: 320, ngram_size: 3, heads_per_ngram: 8, ple_conv_kernel_size: 4, num_experts_per_tok: 10,
  norm_topk_prob: true, rope_theta: 10000.0}
qwen4_moe: {vocab_size: 248320, hidden_size: 2048, num_hidden_layers: 40, num_attention_heads: 16,
  num_key_value_heads: 2, head_dim: 256, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 32768, linear_num_key_heads: 16, linear_num_value_heads: 32,
  linear_key_head_dim: 128, linear_value_head_dim: 128, linear_conv_kernel_dim: 4, hc_count: 4,
  hc_lowrank: 320, ngram_size: 3, heads_per_ngram: 8, ple_conv_kernel_size: 4, indexer_n_heads: 4,
  indexer_head_dim: 256, indexer_budget: 2048, indexer_compress_ratio: 4, num_experts_per_tok: 10,
  norm_topk_prob: true, rope_theta: 10000.0}
seed_oss: {vocab_size: 155136, hidden_size: 4096, num_hidden_layers: 64, num_attention_heads: 80,
  num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1.0e-06, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 524288, rope_theta: 10000.0}
smollm3: {vocab_size: 128256, hidden_size: 2048, num_hidden_layers: 36, num_attention_heads: 16,
  num_key_value_heads: 4, rms_norm_eps: 1.0e-06, tie_word_embeddings: true, hidden_act: silu,
  max_position_embeddings: 32768, use_sliding_window: false, no_rope_layer_interval: 4, rope_theta: 2000000.0}
solar_open: {vocab_size: 196608, hidden_size: 4096, num_hidden_layers: 48, num_attention_heads: 64,
  num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1.0e-05, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 131072, num_experts_per_tok: 8, n_group: 1, topk_group: 1,
  norm_topk_prob: true, routed_scaling_factor: 1.0, rope_theta: 1000000.0}
step3p5: {vocab_size: 128815, hidden_size: 4096, num_hidden_layers: 45, num_attention_heads: 64,
  num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1.0e-05, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 128000, num_experts_per_tok: 8, rope_theta: 10000.0}
step3p7: {vocab_size: 128815, hidden_size: 4096, num_hidden_layers: 45, num_attention_heads: 64,
  num_key_value_heads: 8, head_dim: 128, rms_norm_eps: 1.0e-05, tie_word_embeddings: false,
  hidden_act: silu, max_position_embeddings: 128000, num_experts_per_tok: 8, rope_theta: 10000.0}
youtu: {vocab_size: 128256, hidden_size: 2048, num_hidden_layers: 32, num_attention_heads: 16,
  num_key_value_heads: 16, rms_norm_eps: 1.0e-06, tie_word_embeddings: true, hidden_act: silu,
  max_position_embeddings: 131072, q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128,
  qk_rope_head_dim: 64, v_head_dim: 128, rope_interleave: true, rope_theta: 10000.0}
