"""Families with KDA, whose state decays by channel."""

from typing import Any

import torch

from .recipe import Recipe, Tensors, mtp_joint, numbered, under
from .sizes import GLM_MOE, MLA, VISION, Options

GLM5_NEXT: Options = dict(
    qk_rope_head_dim=0,
    layer_types=["linear_attention", "deepseek_sparse_attention"] * 2,
    mlp_layer_types=["dense", "sparse", "sparse", "sparse"],
    linear_attn_config=dict(num_heads=4, head_dim=14, short_conv_kernel_size=4, gate_lower_bound=-3.0),
    # With few index heads, scores tie at zero at the top-k cut.
    index_n_heads=32,
    index_head_dim=16,
    index_topk=9,
    index_kpool=3,
    hc_mult=3,
    hc_sinkhorn_iters=3,  # So few that one more or less shows.
    swiglu_limit=1.5,
    scoring_func="sigmoid",
    num_nextn_predict_layers=1,
    pad_token_id=0,
    vision_config=VISION | dict(projection_intermediate_size=40),
)


class Glm5Next(Recipe):
    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        """Sparse attention and experts, with no hyper-connections and no copy of the embedding."""
        stack, first = "model.language_model.layers", config.num_hidden_layers
        attention = max(i for i, kind in enumerate(config.layer_types) if kind != "linear_attention")
        layer = {f"mlp.{name}": t for name, t in under(f"{stack}.{first - 1}.mlp.", tensors).items()}
        own = under(f"{stack}.{attention}.", tensors)
        layer |= {name: t for name, t in own.items() if not name.startswith(("hc_", "mlp."))}
        layer |= mtp_joint(config.hidden_size, "eh_proj", "enorm", "hnorm", "shared_head.norm")
        return numbered(stack, range(first, first + config.num_nextn_predict_layers), layer)

    def randomise(self, name: str, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        values = super().randomise(name, like, generator)
        if name.endswith("A_log"):
            return values + 1.5
        # A slow decay, so that earlier tokens matter.
        return values - 2 if name.endswith("dt_bias") else values


RECIPES = {
    "glm5_next": Glm5Next(MLA | GLM_MOE | GLM5_NEXT),
}
