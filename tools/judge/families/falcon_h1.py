"""Falcon-H1, whose layers have Mamba-2 beside attention."""

from .recipe import Recipe
from .sizes import Options

# No two factors are alike, so that confusing them fails.
FALCON_H1: Options = dict(
    head_dim=16,
    rms_norm_eps=1e-5,  # The only one that Megatron's Mamba has.
    mamba_d_ssm=64,
    mamba_n_heads=16,
    mamba_n_groups=4,
    mamba_d_state=10,
    mamba_chunk_size=16,
    mamba_rms_norm=True,
    mamba_norm_before_gate=False,
    embedding_multiplier=5.5,
    lm_head_multiplier=0.45,
    key_multiplier=0.6,
    attention_in_multiplier=1.3,
    attention_out_multiplier=0.7,
    ssm_in_multiplier=1.25,
    ssm_out_multiplier=0.55,
    ssm_multipliers=[0.8, 1.4, 0.65, 1.2, 0.5],
    mlp_multipliers=[1.5, 0.75],
)

RECIPES = {
    "falcon_h1": Recipe(FALCON_H1),
}
