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
  harmless: [dequantize]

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

# `quantization` in ModelOpt's hf_quant_config.json.
modelopt:
  understood:
    quant_algo: {type: text or null}
    kv_cache_quant_algo: {type: text or null}
    exclude_modules: {type: list of text or null}
