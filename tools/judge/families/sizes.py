"""config.json values that several tiny models share.

Sizes differ from one another wherever the architecture allows, so that confusing two fails.
"""

from typing import Any

Options = dict[str, Any]


def mrope(section: list[int], **more: Any) -> Options:
    """Rope over time, height and width. `section` sums to half the rotated size of a head."""
    return dict(rope_parameters=dict(rope_type="default", rope_theta=10000, mrope_section=section, **more))


COMMON: Options = dict(
    vocab_size=200,  # Not a multiple of 128, so Megatron pads it.
    hidden_size=48,
    intermediate_size=80,
    num_hidden_layers=4,
    num_attention_heads=6,
    num_key_value_heads=2,
    max_position_embeddings=256,
    rms_norm_eps=1e-6,
    tie_word_embeddings=False,
    bos_token_id=1,
    eos_token_id=2,
)
MOE: Options = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=20)
SHARED_MOE: Options = MOE | dict(shared_expert_intermediate_size=28)
LOCAL_MOE: Options = dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=20)
DEEPSEEK_MOE: Options = dict(
    first_k_dense_replace=1,
    n_routed_experts=8,
    n_shared_experts=2,
    num_experts_per_tok=4,
    n_group=4,
    topk_group=2,
    moe_intermediate_size=12,
    num_nextn_predict_layers=0,
)
GLM_MOE: Options = DEEPSEEK_MOE | dict(n_shared_experts=1, n_group=1, topk_group=1)
MLA: Options = dict(
    num_key_value_heads=6,
    q_lora_rank=28,
    kv_lora_rank=20,
    qk_nope_head_dim=12,
    qk_rope_head_dim=8,
    v_head_dim=10,
)
# slime's layout is defined only for an index head of 128, of which 64 are rotated.
# With few index heads, scores tie at zero at the top-k cut and the logits depend on how ties are broken.
SPARSE_MLA: Options = MLA | dict(index_head_dim=128, qk_rope_head_dim=64, index_n_heads=32, index_topk=8)
DELTA_NET: Options = dict(
    head_dim=32,
    full_attention_interval=2,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=8,
    linear_value_head_dim=12,
)
VISION: Options = dict(depth=2, hidden_size=16, intermediate_size=36, num_heads=2, patch_size=4)
VISION_TOKENS: Options = dict(
    image_token_id=3, video_token_id=4, vision_start_token_id=5, vision_end_token_id=6
)
