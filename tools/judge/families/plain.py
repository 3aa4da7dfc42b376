"""Families that transformers saves as they are released."""

from .recipe import Recipe
from .sizes import LOCAL_MOE

RECIPES = {
    "llama": Recipe(),
    "mistral": Recipe(dict(sliding_window=None)),
    "mixtral": Recipe(LOCAL_MOE),
    "olmoe": Recipe(dict(num_experts=4, num_experts_per_tok=2, intermediate_size=20, num_key_value_heads=6)),
    "glm4": Recipe(dict(head_dim=16, pad_token_id=None)),
    "gpt_oss": Recipe(LOCAL_MOE | dict(head_dim=16, sliding_window=4, max_position_embeddings=131072)),
    "phi3": Recipe(dict(pad_token_id=None, original_max_position_embeddings=256)),
    "ernie4_5": Recipe(dict(head_dim=16, tie_word_embeddings=True)),
    "ernie4_5_moe": Recipe(
        dict(moe_num_experts=4, moe_k=2, moe_intermediate_size=20, tie_word_embeddings=True)
    ),
}
