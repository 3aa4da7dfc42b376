# The `peft` section of run_config.yaml: the fields of Megatron-Bridge 0.8's LoRA, VLMLoRA, CanonicalLoRA and DoRA.

understood:
  _target_: {type: text or null}
  alpha: {type: number or null}
  dim: {type: size or null}
  normalize_moe_lora: {type: flag or null}
  target_modules: {type: list of text or null}

harmless:
  # These matter only in training.
  - dropout
  - dropout_position
  - lora_A_init_method
  - lora_B_init_method
  - lora_dtype
  - a2a_experimental
  - sequence_parallel_input_regather
  - use_transformer_engine_op_fuser
  # The tensors show what came of these.
  - exclude_modules
  - share_expert_adapters
  - experts_shared_outer_loras
  - freeze_language_model
  - freeze_vision_model
  - freeze_vision_projection
  # Bridge's own bookkeeping.
  - canonical_mapping
  - params_to_save
  - _pattern_to_alias
  - _alias_to_pattern
  - _alias_matches
