# What a model type's code in transformers fixes, and neither its config nor its tensors show.
# The fields are those of `Conventions` in conventions.rs. An entry also serves the type with `_text` added.
# The Hugging Face pass judges the mappings, so take these from transformers' source and not from a mapping.
# After adding a type, renew defaults.yaml with tools/transformers_defaults.py.

arcee: {ungated_mlps: true}
deepseek_ref:
  {defaults_of: deepseek_v4, compressed_attention: true, clamped_mlps: true, always_normalised_router: true}
deepseek_v2: {fixed: {norm_topk_prob: false, scoring_func: softmax, rope_interleave: true}}
deepseek_v3: {}
deepseek_v32: {}
deepseek_v4: {compressed_attention: true, clamped_mlps: true, always_normalised_router: true}
dots1: {windows: late, fixed: {scoring_func: sigmoid, topk_method: noaux_tc}}
ernie4_5: {interleaved_rope: true}
ernie4_5_moe: {interleaved_rope: true, always_normalised_router: true}
exaone4: {windows: periodic, rope_only_with_window: true}
exaone4_5: {windows: periodic, rope_only_with_window: true, mtp_like_first_layers: true}
exaone_moe: {windows: periodic, rope_only_with_window: true, mtp_has_own_window: true,
  refused: [swiglu_limits]}
falcon_h1: {beside_mamba: true}
gemma: {zero_centred_norms: true, scaled_embedding: true, gelu_is_tanh: true}
gemma2: {windows: alternate, zero_centred_norms: true, scaled_embedding: true,
  own_settings: [attn_logit_softcapping]}
gemma3: {windows: local, zero_centred_norms: true, scaled_embedding: true}
gemma4: {scaled_layers: true, windows: local, heads_by_kind: global_keys, scaled_embedding: true,
  always_normalised_router: true, own_settings: [use_bidirectional_attention]}
gemma4_unified: {scaled_layers: true, windows: local, heads_by_kind: global_keys, scaled_embedding: true,
  own_settings: [use_bidirectional_attention]}
glm: {interleaved_rope: true}
glm4: {interleaved_rope: true}
glm4_moe: {}
glm4_moe_lite: {}
glm4v: {interleaved_rope: true}
glm4v_moe: {}
glm5_next: {no_rope: true, clamped_mlps: true, usual_latent_norms: true}
glm_moe_dsa: {interleaved_indexer: true}
glm_ocr: {interleaved_rope: true}
gpt_oss: {windows: alternate, clamped_experts: true, always_normalised_router: true}
granite: {multipliers: true}
granitemoe: {multipliers: true, always_normalised_router: true}
helium: {interleaved_rope: true}
hy_v3: {always_normalised_router: true}
internvl: {text_types: [qwen2, qwen3]}
joyai_llm_flash: {defaults_of: deepseek_v3}
kimi_k2: {defaults_of: deepseek_v3}
kimi_k25: {}
llama: {}
llama4: {interleaved_rope: true, chunks: true, weightless_norms: rotated_heads, weighted_expert_inputs: true,
  own_settings: [attention_chunk_size]}
mimo: {defaults_of: qwen2, windows: late, windows_are_opt_in: true}
mimo_v2_flash: {windows: inner, heads_by_kind: twice_local,
  own_settings: [attention_chunk_size, attention_value_scale]}
minimax_m2: {always_normalised_router: true}
minimax_m3: {defaults_of: minimax_m3_vl, zero_centred_norms: true, clamped_experts: true,
  gate_before_up: true, always_normalised_router: true,
  fixed: {hidden_act: silu, rotary_dim: null, scoring_func: sigmoid}}
minimax_m3_vl: {zero_centred_norms: true, clamped_experts: true,
  gate_before_up: true, always_normalised_router: true,
  fixed: {hidden_act: silu, rotary_dim: null, scoring_func: sigmoid}}
ministral: {windows: listed}
ministral3: {windows: always, query_scale_key: llama_4_scaling_beta}
# transformers loads a Mistral that has `layer_types` as Ministral, which follows them.
mistral: {windows: listed}
mistral3: {text_types: [mistral, ministral3], windows: always}
mixtral: {windows: always, always_normalised_router: true}
muse_glimmer:
  {windows: from_last, zero_centred_norms: true, plain_last_norm: true, weightless_norms: embedding_and_heads}
nemotron_h: {no_rope: true, ungated_mlps: true}
olmo2: {}
olmo3: {windows: local, fixed: {sliding_window_pattern: 4, rope_local_base_freq: 500000}}
olmoe: {}
phi3: {windows: always, yarn_is_long: true}
qwen2: {windows: late, windows_are_opt_in: true}
qwen2_5_omni: {windows: late, windows_are_opt_in: true}
qwen2_5_vl: {windows: late, windows_are_opt_in: true}
qwen2_audio: {text_types: [qwen2]}
qwen2_moe: {windows: alternate, windows_are_opt_in: true}
qwen2_vl: {windows: late, windows_are_opt_in: true}
qwen3: {windows: late, windows_are_opt_in: true}
qwen3_5: {zero_centred_norms: true}
qwen3_5_moe: {zero_centred_norms: true, always_normalised_router: true}
qwen3_asr: {defaults_of: qwen3, text_types: [qwen3, qwen3_asr_text]}
qwen3_moe: {windows: always, windows_are_opt_in: true}
qwen3_next: {zero_centred_norms: true}
qwen3_omni_moe: {}
qwen3_vl: {}
qwen3_vl_moe: {always_normalised_router: true}
qwen4: {zero_centred_norms: true}
qwen4_exp: {zero_centred_norms: true}
qwen4_moe: {zero_centred_norms: true}
seed_oss: {}
smollm3: {windows: without_rope}
solar_open: {}
step3p5: &step
  {windows: local, layer_lists: true, heads_by_kind: more_local, zero_centred_norms: true,
   always_normalised_router: true}
step3p7: *step
youtu: {}
