"""Gemma 3, with and without its tower."""

from .recipe import Recipe
from .sizes import Options

GEMMA3: Options = dict(
    head_dim=16,
    query_pre_attn_scalar=16,
    sliding_window=4,
    sliding_window_pattern=2,
    tie_word_embeddings=True,
)
SIGLIP: Options = dict(
    num_hidden_layers=2,
    hidden_size=16,
    intermediate_size=36,
    num_attention_heads=2,
    image_size=64,
    patch_size=4,
)


RECIPES = {
    "gemma3": Recipe(GEMMA3 | dict(vision_config=SIGLIP | dict(vision_use_head=False)), zero_centred=True),
    "gemma3_text": Recipe(GEMMA3, zero_centred=True),
}
