"""The sizes and tensor names of real models, for make_model.py."""

from typing import Any, NamedTuple

Config = dict[str, Any]


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "BF16"


Entries = dict[str, Entry]

QWEN3: Config = {
    "attention_bias": False,
    "bos_token_id": 151643,
    "eos_token_id": 151645,
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
}
PRESETS: dict[str, Config] = {
    "dense": QWEN3
    | {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    },
    "moe": QWEN3
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    "qwen3_5": {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "dtype": "bfloat16",
        "full_attention_interval": 4,
        "head_dim": 256,
        "hidden_act": "silu",
        "hidden_size": 2048,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "moe_intermediate_size": 512,
        "num_attention_heads": 16,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "shared_expert_intermediate_size": 512,
        "tie_word_embeddings": False,
        "vocab_size": 248320,
    },
    "gpt_oss": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "attention_bias": True,
        "dtype": "bfloat16",
        "head_dim": 64,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 24,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "tie_word_embeddings": False,
        "vocab_size": 201088,
    },
    "deepseek_v3": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 3,
        "hidden_act": "silu",
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "kv_lora_rank": 512,
        "max_position_embeddings": 4096,
        "moe_intermediate_size": 2048,
        "n_group": 8,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_attention_heads": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 61,
        "num_key_value_heads": 128,
        "num_nextn_predict_layers": 1,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        },
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "tie_word_embeddings": False,
        "topk_group": 4,
        "torch_dtype": "bfloat16",
        "v_head_dim": 128,
        "vocab_size": 129280,
    },
}


def weights(prefix: str, **shapes: tuple[int, ...]) -> Entries:
    return {f"{prefix}{name}.weight": Entry(shape) for name, shape in shapes.items()}


def mlp(prefix: str, hidden: int, width: int) -> Entries:
    return weights(prefix, gate_proj=(width, hidden), up_proj=(width, hidden), down_proj=(hidden, width))


def experts(count: int, hidden: int, width: int) -> Entries:
    entries: Entries = {}
    for expert in range(count):
        entries |= mlp(f"mlp.experts.{expert}.", hidden, width)
    return entries


def attention(config: Config, gated: bool = False, normed: bool = True) -> Entries:
    hidden, head = config["hidden_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    entries = weights("self_attn.", q_proj=(q * (1 + gated), hidden), k_proj=(kv, hidden))
    entries |= weights("self_attn.", v_proj=(kv, hidden), o_proj=(hidden, q))
    return entries | (weights("self_attn.", q_norm=(head,), k_norm=(head,)) if normed else {})


def qwen3_layer(config: Config, _: int) -> Entries:
    hidden = config["hidden_size"]
    if count := config.get("num_experts"):
        router = weights("mlp.", gate=(count, hidden))
        return attention(config) | router | experts(count, hidden, config["moe_intermediate_size"])
    return attention(config) | mlp("mlp.", hidden, config["intermediate_size"])


def delta_net(config: Config) -> Entries:
    hidden, heads, head = (
        config[key] for key in ("hidden_size", "linear_num_value_heads", "linear_value_head_dim")
    )
    mixed = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * head
    return weights(
        "linear_attn.",
        in_proj_qkv=(mixed, hidden),
        in_proj_z=(heads * head, hidden),
        in_proj_a=(heads, hidden),
        in_proj_b=(heads, hidden),
        conv1d=(mixed, 1, config["linear_conv_kernel_dim"]),
        norm=(head,),
        out_proj=(hidden, heads * head),
    ) | {"linear_attn.A_log": Entry((heads,)), "linear_attn.dt_bias": Entry((heads,))}


def qwen3_5_layer(config: Config, layer: int) -> Entries:
    hidden, count, width = (config[key] for key in ("hidden_size", "num_experts", "moe_intermediate_size"))
    full = (layer + 1) % config["full_attention_interval"] == 0
    return (
        (attention(config, gated=True) if full else delta_net(config))
        | weights("mlp.", gate=(count, hidden), shared_expert_gate=(1, hidden))
        | mlp("mlp.shared_expert.", hidden, config["shared_expert_intermediate_size"])
        | {"mlp.experts.gate_up_proj": Entry((count, 2 * width, hidden))}
        | {"mlp.experts.down_proj": Entry((count, hidden, width))}
    )


def gpt_oss_layer(config: Config, _: int) -> Entries:
    hidden, count, width = (config[key] for key in ("hidden_size", "num_local_experts", "intermediate_size"))
    entries = attention(config, normed=False) | weights("mlp.", router=(count, hidden))
    entries |= {name.replace("weight", "bias"): Entry(entry.shape[:1]) for name, entry in entries.items()}
    return entries | {
        "self_attn.sinks": Entry((config["num_attention_heads"],)),
        "mlp.experts.gate_up_proj": Entry((count, hidden, 2 * width)),
        "mlp.experts.gate_up_proj_bias": Entry((count, 2 * width)),
        "mlp.experts.down_proj": Entry((count, width, hidden)),
        "mlp.experts.down_proj_bias": Entry((count, hidden)),
    }


def in_fp8_blocks(matrices: Entries) -> Entries:
    entries: Entries = {}
    for name, (shape, _) in matrices.items():
        entries[name] = Entry(shape, "F8_E4M3")
        entries[f"{name}_scale_inv"] = Entry(tuple(-(-length // 128) for length in shape), "F32")
    return entries


def deepseek_layer(config: Config, layer: int) -> Entries:
    hidden, heads, count = (config[key] for key in ("hidden_size", "num_attention_heads", "n_routed_experts"))
    plain, rotary, value = (config[f"{key}_head_dim"] for key in ("qk_nope", "qk_rope", "v"))
    q_rank, kv_rank, width = config["q_lora_rank"], config["kv_lora_rank"], config["moe_intermediate_size"]
    matrices = weights(
        "self_attn.",
        q_a_proj=(q_rank, hidden),
        q_b_proj=(heads * (plain + rotary), q_rank),
        kv_a_proj_with_mqa=(kv_rank + rotary, hidden),
        kv_b_proj=(heads * (plain + value), kv_rank),
        o_proj=(hidden, heads * value),
    )
    others = weights("self_attn.", q_a_layernorm=(q_rank,), kv_a_layernorm=(kv_rank,))
    if layer < config["first_k_dense_replace"]:
        matrices |= mlp("mlp.", hidden, config["intermediate_size"])
    else:
        matrices |= experts(count, hidden, width)
        matrices |= mlp("mlp.shared_experts.", hidden, width * config["n_shared_experts"])
        others |= weights("mlp.", gate=(count, hidden))
        others["mlp.gate.e_score_correction_bias"] = Entry((count,), "F32")
    if layer >= config["num_hidden_layers"]:
        table = (config["vocab_size"], hidden)
        others |= weights(
            "", enorm=(hidden,), hnorm=(hidden,), eh_proj=(hidden, 2 * hidden), embed_tokens=table
        )
        others |= weights("shared_head.", norm=(hidden,), head=table)
    return in_fp8_blocks(matrices) | others


LAYERS = {
    "qwen3": qwen3_layer,
    "qwen3_moe": qwen3_layer,
    "qwen3_5_moe_text": qwen3_5_layer,
    "gpt_oss": gpt_oss_layer,
    "deepseek_v3": deepseek_layer,
}


def tensors(config: Config) -> Entries:
    """Every tensor of a model, in the order of its layers."""
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    norms = weights("", input_layernorm=(hidden,), post_attention_layernorm=(hidden,))
    entries = weights("model.", embed_tokens=(vocabulary, hidden))
    for layer in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        own = norms | LAYERS[config["model_type"]](config, layer)
        entries |= {f"model.layers.{layer}.{name}": entry for name, entry in own.items()}
    entries |= weights("model.", norm=(hidden,))
    return entries | ({} if config["tie_word_embeddings"] else weights("", lm_head=(vocabulary, hidden)))
