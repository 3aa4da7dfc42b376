#!/usr/bin/env python3
"""Print src/model/hf/defaults.yaml: what the installed transformers assumes where config.json is silent.

It covers the model types of conventions.yaml, and the settings that the Hugging Face pass reads.
"""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import transformers
import yaml

sys.path.append(str(Path(__file__).resolve().parent / "judge"))
import newer_transformers

FOLDER = Path(__file__).resolve().parent.parent / "src" / "model" / "hf"
HEADER = "# transformers' defaults, by model type. Written by tools/transformers_defaults.py.\n"
READ_BY_THE_PASS = """
    vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads head_dim rms_norm_eps
    tie_word_embeddings hidden_act hidden_activation swiglu_alpha swiglu_limit final_logit_softcapping
    max_position_embeddings original_max_position_embeddings query_pre_attn_scalar
    attn_logit_softcapping attention_value_scale hidden_size_per_layer_input vocab_size_per_layer_input
    sliding_window use_sliding_window max_window_layers sliding_window_pattern no_rope_layer_interval
    q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim rope_interleave
    index_n_heads index_head_dim index_topk index_block_size index_topk_blocks index_local_blocks
    linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim
    linear_conv_kernel_dim linear_num_heads linear_head_dim linear_lower_bound
    hc_mult hc_eps hc_sinkhorn_iters index_kpool o_groups o_lora_rank compress_rope_theta
    hc_count hc_lowrank ngram_size heads_per_ngram ple_conv_kernel_size
    indexer_n_heads indexer_head_dim indexer_budget indexer_compress_ratio
    layer_norm_epsilon mlp_hidden_act mamba_num_heads mamba_head_dim n_groups ssm_state_size conv_kernel
    time_step_min topk_method embedding_multiplier attention_multiplier residual_multiplier logits_scaling
    post_norm_eps qk_scale_factor output_multiplier
    attention_chunk_size attn_temperature_tuning attn_scale floor_scale
    mamba_n_heads mamba_n_groups mamba_d_state mamba_d_conv mamba_d_ssm mamba_expand mamba_norm_before_gate
    num_experts_per_tok moe_k n_group topk_group norm_topk_prob routed_scaling_factor router_scaling_factor
""".split()


def declared(config: Any) -> dict[str, Any]:
    """The defaults of a config's class. None stands for a value that follows from the others."""
    fields = {field.name: field.default for field in dataclasses.fields(config)}
    return {key: fields[key] for key in READ_BY_THE_PASS if fields.get(key) is not None}


def rope(parameters: dict[str, Any]) -> dict[str, Any]:
    """Under the keys of transformers 4, which still count beside a config's own `rope_parameters`."""
    if "sliding_attention" in parameters:
        local = parameters["sliding_attention"]["rope_theta"]
        return rope(parameters["full_attention"]) | {"rope_local_base_freq": local}
    if "main" in parameters:  # The rotated share follows from qk_rope_head_dim, where a config has that.
        return {"rope_theta": parameters["main"]["rope_theta"]}
    scaling = dict(parameters.get("full_attention", parameters))
    found = {"rope_theta": scaling.pop("rope_theta")}
    if (share := scaling.pop("partial_rotary_factor", 1)) != 1:
        found["partial_rotary_factor"] = share
    if scaling["rope_type"] != "default":
        found["rope_parameters"] = scaling
    return found


def defaults_of(model_type: str, conventions: dict[str, Any]) -> dict[str, Any]:
    config = transformers.AutoConfig.for_model(model_type)
    text = config.get_text_config()
    # The outer model of a multimodal one owns the output layer.
    found = declared(text) | declared(getattr(config, "thinker_config", config))
    if conventions.get("no_rope"):
        return found
    found |= rope(text.rope_parameters)
    # The default scaling may have a base of its own, which a config's scaling does not inherit.
    if "factor" in text.rope_parameters and found["rope_theta"] != text.default_theta:
        found["rope_parameters"]["rope_theta"] = found["rope_theta"]
        found["rope_theta"] = text.default_theta
    return found


def defaults() -> dict[str, dict[str, Any]]:
    found = {}
    for model_type, conventions in yaml.safe_load((FOLDER / "conventions.yaml").read_text()).items():
        if model_type in newer_transformers.MODEL_TYPES:
            found[model_type] = newer_transformers.call(
                "transformers_defaults.defaults_of", model_type, conventions
            )
        elif not {"defaults_of", "text_types"} & conventions.keys():
            found[model_type] = defaults_of(model_type, conventions)
    return found


if __name__ == "__main__":
    print(HEADER + yaml.dump(defaults(), default_flow_style=None, width=90, sort_keys=False), end="")
