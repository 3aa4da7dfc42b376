# The keys of adapter_config.json: every field of PEFT 0.22's LoraConfig, and what trainers add to them.
# tests/test_merge_settings.py holds this list against the installed PEFT.

understood:
  peft_type: {type: text}
  peft_version: {type: text or null}
  r: {type: size}
  lora_alpha: {type: number}
  rank_pattern: {type: object or null}
  alpha_pattern: {type: object or null}
  use_rslora: {type: flag or null}
  use_dora: {type: flag or null}
  lora_bias: {type: flag or null}
  fan_in_fan_out: {type: flag or null}
  init_lora_weights: {type: flag or text or null}
  target_modules: {type: text or list of text or null}
  exclude_modules: {type: text or list of text or null}
  target_parameters: {type: list of text or null}
  layers_to_transform: {type: count or list of count or null}
  layers_pattern: {type: text or list of text or null}
  bias: {type: "'none' or 'all' or 'lora_only' or null"}
  modules_to_save: {type: list of text or null}
  trainable_token_indices: {type: list of count or object or null}
  ensure_weight_tying: {type: flag or null}

  # ART's. It records the base's sizes, by which it orders the rows of a factor.
  art_lora_format: {type: "'vllm' or 'art-trainer-rank-v1' or null"}
  art_lora_layout: {type: object or null}
  num_attention_heads: {type: size or null}
  num_key_value_heads: {type: size or null}
  head_dim: {type: size or null}
  hidden_size: {type: size or null}

unsupported:
  layer_replication: {meaning: layers that are repeated}
  alora_invocation_tokens: {meaning: an adapter that acts only after these tokens}
  alora_invocation_string: {meaning: an adapter that acts only after this text}
  use_qalora: {meaning: factors on pooled inputs}
  use_bdlora: {meaning: block-diagonal factors}
  arrow_config: {meaning: routing among adapters}
  kasa_config: {meaning: a truncated base}
  enable_lora: {meaning: factors for parts of a fused layer}  # PEFT 0.2 and before

harmless:
  # Records.
  - base_model_name_or_path
  - revision
  - task_type
  - auto_mapping
  - inference_mode
  # These matter only in training.
  - lora_dropout
  - megatron_config
  - megatron_core
  - runtime_config
  - monteclora_config
  - velora_config
  # These only tune what init_lora_weights or use_qalora switches on.
  - astra_config
  - corda_config
  - eva_config
  - loftq_config
  - lora_ga_config
  - qalora_group_size
  # PEFT 0.2 and before.
  - merge_weights
  # ms-swift's.
  - lora_dtype
  - lorap_emb_lr
  - lorap_lr_ratio
  # How ART gets from an adapter for serving back to its own.
  - art_lora_native_config
  - art_lora_fused_projections
