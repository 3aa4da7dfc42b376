"""A tiny model of every family, at sizes that serving engines take: multiples of 128."""

import json
import re

from support import copy_of, read_hf, tiny, write_hf


def mrope(section, **more):
    return dict(rope_parameters=dict(rope_type="default", rope_theta=10000, mrope_section=section, **more))


COMMON = dict(
    vocab_size=512,
    hidden_size=256,
    intermediate_size=384,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
HEADS = dict(head_dim=64)
EXPERTS = dict(moe_intermediate_size=128)
SHARED = dict(shared_expert_intermediate_size=128)
NARROW = dict(intermediate_size=128)
MTP = dict(num_nextn_predict_layers=1)
TOWER = dict(vision_config=dict(hidden_size=128, intermediate_size=256, num_heads=2))
SOUND = dict(audio_config=dict(d_model=128, encoder_ffn_dim=256))
MOONVIT = dict(vision_config=dict(vt_hidden_size=128, vt_intermediate_size=256))
ENCODER = dict(vision_config=dict(hidden_size=128, intermediate_size=256))
CLIP_3D = dict(
    hidden_size=128,
    intermediate_size=256,
    position_embedding_type="rope",
    rope_mode="3d",
    vision_segment_max_frames=4,
    img_token_compression_config=dict(
        image_token_compression_method="patch_merge", spatial_merge_size=2, temporal_patch_size=2
    ),
)
DELTA = dict(
    linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=64, linear_value_head_dim=64
)
LATENT = dict(
    num_key_value_heads=4,
    q_lora_rank=128,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
)
YARN = dict(
    rope_type="yarn",
    rope_theta=10000,
    factor=4.0,
    original_max_position_embeddings=64,
    mscale=1.0,
    mscale_all_dim=1.0,
    beta_fast=32.0,
    beta_slow=1.0,
)
# vLLM does not scale queries by their position, so the judge's tokens stay within the first period.
MINISTRAL = HEADS | dict(rope_parameters=YARN | dict(llama_4_scaling_beta=0.1))
SIGMOID = dict(topk_method="noaux_tc", scoring_func="sigmoid")
DEEPSEEK = LATENT | EXPERTS | MTP | SIGMOID | dict(rope_parameters=YARN)
EVERY_TOKEN = dict(index_topk=2048)  # The vLLM judge does not run the indexer.
QWEN3_5 = HEADS | DELTA | TOWER | mrope([4, 2, 2], mrope_interleaved=True, partial_rotary_factor=0.25)
QWEN3_VL = HEADS | TOWER | mrope([16, 8, 8], mrope_interleaved=True)
GATED = QWEN3_5 | dict(
    hc_count=4, hc_lowrank=128, indexer_n_heads=4, indexer_head_dim=128, indexer_budget=2048
)
N_GRAMS = dict(make_ngram_vocab_size_divisible_by=128)  # SGLang would pad any other table.
N_GRAMS |= dict(ple_layer_ids=[1], ple_embed_dim=256, ple_conv_kernel_size=4, split_ngram_parts=4)
QWEN4_MOE = GATED | N_GRAMS | EXPERTS | SHARED | dict(num_experts=4, mtp_num_hidden_layers=1)
LLAMA4 = (
    HEADS
    | NARROW
    | dict(intermediate_size_mlp=384, no_rope_layer_interval=2, attention_chunk_size=8192, floor_scale=8192)
)
LLAMA4_TOWER = dict(hidden_size=128, intermediate_size=512) | dict.fromkeys(
    ["projector_input_dim", "projector_output_dim", "vision_output_dim"], 128
)
STEP = (HEADS | EXPERTS | MTP) | dict(
    layer_types=["full_attention", "sliding_attention", "sliding_attention"],
    attention_other_setting=dict(attention_type="sliding_attention", num_attention_heads=6),
    rope_theta=[50000.0, 1000.0, 1000.0],
    partial_rotary_factors=[0.5, 1.0, 1.0],
    yarn_only_types=["full_attention"],
    moe_layers_enum="1",
    share_expert_dim=128,
    swiglu_limits=[0.0] * 3,
    swiglu_limits_shared=[0.0] * 3,
)
OTHER_HEADS = dict(attention_type="sliding_attention", num_attention_heads=4)
GEMMA4 = HEADS | dict(global_head_dim=128, layer_types=["sliding_attention", "full_attention"])
GEMMA4_TOWER = dict(hidden_size=128, intermediate_size=256, head_dim=64)
GEMMA4_AUDIO = dict(hidden_size=128, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=128)
CHANNEL_DELTA = dict(
    layer_types=["linear_attention", "deepseek_sparse_attention"],
    mlp_layer_types=["dense", "sparse"],
    linear_attn_config=dict(num_heads=2, head_dim=128, short_conv_kernel_size=4, gate_lower_bound=-5.0)
    | dict(kda_layers=[0], full_attn_layers=[1]),
    qk_rope_head_dim=0,
    index_head_dim=128,
    index_kpool=4,
    hc_mult=4,
    swiglu_limit=10.0,
    rms_norm_eps=1e-5,  # vLLM has no other in KDA.
)
COMPRESSED = dict(
    num_key_value_heads=1,
    head_dim=512,
    qk_rope_head_dim=64,
    q_lora_rank=128,
    o_lora_rank=128,
    sliding_window=128,
    compress_ratios=[128, 4, 0],
    num_hash_layers=1,
    index_n_heads=64,
    index_head_dim=128,
    index_topk=512,
    hc_mult=4,
    rope_scaling=dict(type="yarn", factor=16, original_max_position_embeddings=2048),
)
SIZES = {
    "arcee": HEADS,
    "deepseek_v2": LATENT | EXPERTS | dict(rope_parameters=YARN, scoring_func="softmax"),
    "deepseek_v3": DEEPSEEK,
    "deepseek_v32": DEEPSEEK | EVERY_TOKEN,
    "deepseek_v4": COMPRESSED | NARROW | EXPERTS | MTP,
    "dots1": HEADS | EXPERTS,
    "ernie4_5": HEADS,
    "ernie4_5_moe": EXPERTS,
    "exaone4": HEADS,
    "exaone4_5": HEADS | TOWER,
    "exaone_moe": HEADS | EXPERTS | SIGMOID,
    "falcon_h1": HEADS | dict(mamba_d_ssm=512, mamba_n_heads=128, mamba_n_groups=8, mamba_d_state=16),
    "gemma": HEADS,
    "gemma2": HEADS,
    "gemma3": HEADS | TOWER,
    "gemma3_text": HEADS,
    "gemma4": GEMMA4 | EXPERTS | dict(vision_config=GEMMA4_TOWER, audio_config=GEMMA4_AUDIO),
    "gemma4_text": GEMMA4
    | dict(
        num_hidden_layers=4,
        layer_types=GEMMA4["layer_types"] * 2,
        hidden_size_per_layer_input=128,
        vocab_size_per_layer_input=512,
    ),
    "gemma4_unified": GEMMA4,
    "glm": HEADS,
    "glm4": HEADS,
    "glm4_moe": HEADS | EXPERTS | MTP,
    "glm4_moe_lite": LATENT | EXPERTS | MTP,
    "glm4v": TOWER | mrope([8, 4, 4], partial_rotary_factor=0.5),
    "glm4v_moe": HEADS | EXPERTS | TOWER | mrope([8, 4, 4], partial_rotary_factor=0.5),
    "glm5_next": LATENT | EXPERTS | SIGMOID | EVERY_TOKEN | TOWER | CHANNEL_DELTA,
    "glm_moe_dsa": DEEPSEEK | EVERY_TOKEN,
    "glm_ocr": HEADS | TOWER | mrope([16, 8, 8], partial_rotary_factor=1.0),
    "gpt_oss": HEADS | NARROW | dict(rms_norm_eps=1e-5),
    "granite": {},
    "granitemoe": NARROW,
    "helium": HEADS,
    "hy_v3": HEADS | EXPERTS | dict(expert_hidden_dim=128),
    "internvl": ENCODER,
    "kimi_k25": DEEPSEEK | MOONVIT | dict(num_nextn_predict_layers=0),
    "llama": {},
    "llama4": LLAMA4 | dict(vision_config=LLAMA4_TOWER),
    "llama4_text": LLAMA4,
    "mimo": {},
    "mimo_v2_flash": EXPERTS
    | dict(head_dim=192, v_head_dim=128, layer_types=["full_attention", "sliding_attention"]),
    "minimax_m2": HEADS | NARROW | dict(rotary_dim=32, scoring_func="sigmoid", use_routing_bias=True),
    "minimax_m3_vl": NARROW
    | dict(vision_config=CLIP_3D)
    | dict(head_dim=128, rotary_dim=64, dense_intermediate_size=384, shared_intermediate_size=128)
    | dict(mlp_layer_types=["dense", "sparse"], layer_types=["full_attention", "minimax_m3_sparse"])
    | dict(index_head_dim=128, index_block_size=128, index_topk_blocks=16),
    "ministral": HEADS,
    "ministral3": MINISTRAL,
    "mistral": {},
    "mistral3": MINISTRAL | ENCODER,
    "mixtral": NARROW,
    "muse_glimmer": HEADS | dict(vision_config=dict(hidden_size=128, intermediate_size=256)),
    "muse_glimmer_text": HEADS,
    "nemotron_h": HEADS
    | EXPERTS
    | dict(
        hybrid_override_pattern="ME*-",
        num_hidden_layers=4,
        mamba_num_heads=128,
        mamba_head_dim=4,
        n_groups=8,  # SGLang takes no other number from this key.
        ssm_state_size=16,
        moe_shared_expert_intermediate_size=256,
        moe_latent_size=128,
    ),
    "olmo2": {},
    "olmo3": {},
    "olmoe": NARROW | dict(num_key_value_heads=4),
    "phi3": {},
    "qwen2": {},
    "qwen2_5_omni": TOWER | SOUND | mrope([16, 8, 8]),
    "qwen2_5_vl": TOWER | mrope([16, 8, 8]),
    "qwen2_audio": SOUND,
    "qwen2_moe": EXPERTS | SHARED,
    "qwen2_vl": dict(vision_config=dict(embed_dim=128, in_chans=3)) | mrope([16, 8, 8]),
    "qwen3": HEADS,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5 | EXPERTS | SHARED,
    "qwen3_asr": HEADS | SOUND | mrope([16, 8, 8], mrope_interleaved=True),
    "qwen3_moe": HEADS | EXPERTS,
    "qwen3_next": HEADS | DELTA | EXPERTS | SHARED,
    "qwen3_omni_moe": QWEN3_VL
    | SOUND
    | EXPERTS
    | dict(vision_config=TOWER["vision_config"] | dict(image_size=20, apply_vit_abs_pos_embed=True)),
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL | dict(moe_intermediate_size=384, norm_topk_prob=True),
    "qwen4_exp": QWEN4_MOE,
    "step3p5": STEP,
    # Without the release's own config class, engines take it only with the same heads in every layer.
    "step3p7": STEP
    | dict(
        attention_other_setting=OTHER_HEADS, vision_config=dict(width=128, mlp_ratio=2.0, hidden_act="gelu")
    ),
    "seed_oss": HEADS,
    "smollm3": dict(no_rope_layer_interval=2),
    "solar_open": HEADS | EXPERTS,
    "youtu": LATENT,
}
FAMILIES = sorted(
    [*SIZES, "joyai_llm_flash", "kimi_k2", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_5_nested"]
)
WITH_EXPERTS = [
    family
    for family in FAMILIES
    if re.search("deepseek|dots|joyai|solar|moe|gpt_oss|hy_v3|kimi|minimax|mixtral|next|nemotron", family)
    or family in ("gemma4", "mimo_v2_flash", "qwen4_exp")
    or family.startswith(("llama4", "step3"))
]
WITH_MTP = [
    family
    for family in FAMILIES
    if re.search(
        "deepseek_v[34]|exaone(4_5|_moe)|joyai|glm4?_moe|ocr|hy_v3|mimo|qwen3_5|qwen4|next|nemotron", family
    )
    or family.startswith("step3")
]
SPARSE_KEYS = dict(
    sparse_attention_config=dict(
        use_sparse_attention=True,
        sparse_attention_freq=[0, 1],
        sparse_disable_index_value=[0, 1],
        sparse_num_index_heads=2,
        sparse_index_dim=128,
        sparse_block_size=128,
        sparse_topk_blocks=16,
        sparse_init_block=0,
        sparse_local_block=1,
        sparse_score_type="max",
    )
)
# Released configs have these and engines need them, but transformers does not write them.
RELEASED_KEYS = {
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_next"], dict(full_attention_interval=2)),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"], dict(moe_layer_freq=1)),
    "deepseek_v4": COMPRESSED | dict(topk_method="noaux_tc"),
    "exaone4": dict(sliding_window_pattern="LG"),
    "exaone_moe": dict(sliding_window_pattern="LG", is_moe_layer=[False, True]),
    "glm4v": dict(attention_bias=True),
    "glm_ocr": dict(attention_bias=False),
    "gemma2": dict(hidden_act="gelu_pytorch_tanh"),
    "gemma4_unified": dict(hidden_size_per_layer_input=0),
    "glm5_next": dict(mhc=True, mla_use_nope=True, index_kpool_compress=True, indexer_rope_interleave=True),
    "kimi_k25": dict(moe_layer_freq=1, architectures=["DeepseekV3ForCausalLM"]),
    "qwen4_exp": dict(full_attention_interval=2),
    "step3p7": dict(architectures=["Step3p5ForCausalLM"]),
    "mimo_v2_flash": dict(
        swa_num_attention_heads=4, swa_head_dim=192, swa_v_head_dim=128, sliding_window_size=4
    )
    | dict(add_swa_attention_sink_bias=True, rope_parameters=None, topk_method="noaux_tc"),
    "minimax_m2": dict(use_qk_norm=True, qk_norm_type="per_layer"),
    "minimax_m3_vl": SPARSE_KEYS
    | dict(hidden_act="swigluoai", use_gemma_norm=True, use_qk_norm=True, qk_norm_type="per_head")
    | dict(moe_layer_freq=[0, 1], n_shared_experts=1, scoring_func="sigmoid", use_routing_bias=True)
    | dict(rope_theta=5e6, architectures=["MiniMaxM3SparseForCausalLM"]),
}


def engine_model(family, to, **sizes):
    """Writes the family's model to the folder `to`."""
    if family == "joyai_llm_flash":
        return with_config(engine_model("deepseek_v3", to, **sizes), model_type=family)
    if family == "kimi_k2":
        model = engine_model("deepseek_v3", to, num_nextn_predict_layers=0, **sizes)  # As released.
        return with_config(model, model_type=family)
    if family in ("qwen3_5_text", "qwen3_5_moe_text"):
        return text_half(engine_model(family.removesuffix("_text"), to, **sizes), "model.")
    if family == "qwen3_5_nested":  # A text model that keeps the multimodal one's names.
        return text_half(engine_model("qwen3_5", to, **sizes), "model.language_model.")
    model = copy_of(tiny(family, **COMMON | SIZES[family] | sizes), to)
    if family == "exaone4_5":  # As released. vLLM's draft reads it there.
        path = model / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | dict(vocab_size=COMMON["vocab_size"])))
    if family == "mimo_v2_flash":  # Engines draft with only the first.
        write_hf(model, {name: t for name, t in read_hf(model).items() if ".mtp.layers.1." not in name})
    if family == "gemma4_unified":  # SGLang needs these keys, which transformers derives.
        config = json.loads((model / "config.json").read_text())
        config["vision_config"]["model_patch_size"] = 6
        config["audio_config"]["output_proj_dims"] = 20
        (model / "config.json").write_text(json.dumps(config))
    if family == "deepseek_v4":  # Engines read the release's keys, which transformers replaces by these.
        config = json.loads((model / "config.json").read_text())
        for key in ["compress_rates", "layer_types", "mlp_layer_types", "rope_parameters"]:
            del config[key]
        (model / "config.json").write_text(json.dumps(config))
    if family == "gemma3":  # As released. SGLang does not know the shorter names of transformers 5.
        tower = {name.replace("tower.", "tower.vision_model."): t for name, t in read_hf(model).items()}
        write_hf(model, tower)
    return with_config(model, **RELEASED_KEYS.get(family, {}))


def with_config(model, **values):
    config = json.loads((model / "config.json").read_text())
    config.get("text_config", config).update(values)
    (model / "config.json").write_text(json.dumps(config))
    return model


def text_half(model, prefix):
    whole = json.loads((model / "config.json").read_text())
    architecture = whole["architectures"][0].replace("ConditionalGeneration", "CausalLM")
    (model / "config.json").write_text(json.dumps(whole["text_config"] | dict(architectures=[architecture])))
    text = {name: tensor for name, tensor in read_hf(model).items() if ".visual." not in name}
    return write_hf(model, {name.replace("model.language_model.", prefix): t for name, t in text.items()})
