"""Gemma and Gemma 2."""

from .recipe import Recipe
from .sizes import Options

GEMMA: Options = dict(head_dim=16, tie_word_embeddings=True)
# The caps are low enough to change the logits.
CAPPED: Options = dict(attn_logit_softcapping=1.5, final_logit_softcapping=3.0)

RECIPES = {
    "gemma": Recipe(GEMMA, zero_centred=True),
    "gemma2": Recipe(GEMMA | CAPPED | dict(query_pre_attn_scalar=9, sliding_window=4), zero_centred=True),
}
