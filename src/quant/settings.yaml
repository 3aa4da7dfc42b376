# The keys of `quantization_config`, as lists of `src/settings`. `zoo verify` holds the understood ones against the tensors.

# quant_method fp8, fbgemm_fp8 and mxfp8.
fp8:
  understood:
    quant_method: {type: text}
    fmt: {type: text or null}
    activation_scheme: {type: "'dynamic' or 'static'"}
    weight_block_size: {type: list of size or null}
    scale_fmt: {type: "'float' or 'ue8m0' or null"}
    kv_cache_scheme: {type: "'static' or 'dynamic' or null"}
    modules_to_not_convert: {type: list of text or null}
    ignored_layers: {type: list of text or null}
    activation_scale_ub: {type: positive or null}
  harmless: [dequantize, expert_dtype]

mxfp4:
  understood:
    quant_method: {type: text}
    modules_to_not_convert: {type: list of text or null}
    ignored_layers: {type: list of text or null}
  harmless: [dequantize]

compressed_tensors:
  understood:
    quant_method: {type: text}
    format: {type: text}
    quantization_status: {type: "'initialized' or 'calibration' or 'frozen' or 'compressed' or 'decompressed'"}
    config_groups: {type: object or null}
    kv_cache_scheme: {type: object or null}
    ignore: {type: list of text or null}
    sparsity_config: {type: object or null}
    transform_config: {type: object or null}
    zoo: {type: object}
  harmless: [version, global_compression_ratio, run_compressed, dequantize, use_optimized_inference]

# An entry of `config_groups`.
group:
  understood:
    targets: {type: list of text}
    format: {type: text or null}
    weights: {type: object or null}
    input_activations: {type: object or null}
    output_activations: {type: object or null}

# A group's `weights` or activations, or `kv_cache_scheme`.
arguments:
  understood:
    type: {type: "'int' or 'float'"}
    num_bits: {type: size}
    symmetric: {type: flag}
    strategy: {type: "'tensor' or 'channel' or 'group' or 'block' or 'token' or 'tensor_group' or 'attn_head' or null"}
    group_size: {type: integer or null}
    block_structure: {type: list of size or null}
    dynamic: {type: "flag or 'local'"}
    actorder: {type: "flag or 'weight' or 'static' or 'group' or 'dynamic' or null"}
    scale_dtype: {type: text or null}
  # How the scales were found, and the type of zero points before they were packed.
  harmless: [observer, observer_kwargs, zp_dtype]

# ModelOpt's, in config.json or under `quantization` in hf_quant_config.json.
modelopt:
  understood:
    quant_method: {type: text}
    quant_algo: {type: text or null}
    kv_cache_quant_algo: {type: text or null}
    group_size: {type: size or null}
    exclude_modules: {type: list of text or null}
    ignore: {type: list of text or null}
  # The tensors show what the last three say.
  harmless: [producer, quant_library, config_groups, quantized_layers, kv_cache_scheme]

awq:
  understood:
    quant_method: {type: text}
    bits: {type: size}
    w_bit: {type: size}
    group_size: {type: integer}
    q_group_size: {type: integer}
    zero_point: {type: flag}
    version: {type: text}
    format: {type: text}
    checkpoint_format: {type: text}
    modules_to_not_convert: {type: list of text or null}
  # Which kernel to load, and how the codes were found.
  harmless: [
    backend, do_fuse, fuse_max_seq_len, modules_to_fuse, exllama_config, sym, desc_act, meta, pack_dtype,
    amp, autoround_version, data_type, enable_quanted_input, provider, to_quant_block_names, iters, nsamples,
    seqlen, batch_size, lr, minmax_lr, enable_minmax_tuning, gradient_accumulate_steps, scale_dtype,
    low_gpu_mem_usage, dataset]

gptq:
  understood:
    quant_method: {type: text}
    bits: {type: size}
    group_size: {type: integer}
    sym: {type: flag}
    desc_act: {type: flag}
    format: {type: text or null}
    checkpoint_format: {type: text or null}
    is_marlin_format: {type: flag}
    dynamic: {type: object or null}
  # Which modules are quantized, as the tensors show; which kernel to load; and how the codes were found.
  harmless: [
    lm_head, modules_in_block_to_quantize, block_name_to_quantize, module_name_preceding_first_block,
    modules_to_not_convert, pack_dtype, backend, use_exllama, disable_exllama, exllama_config, use_cuda_fp16,
    max_input_length, model_file_base_name, model_name_or_path, meta, damp_percent, damp_auto_increment,
    true_sequential, static_groups, act_group_aware, batch_size, dataset, tokenizer, model_seqlen, pad_token_id,
    cache_block_outputs, amp, autoround_version, data_type, enable_quanted_input, provider, iters, nsamples,
    seqlen, lr, minmax_lr, enable_minmax_tuning, gradient_accumulate_steps, scale_dtype, low_gpu_mem_usage]
