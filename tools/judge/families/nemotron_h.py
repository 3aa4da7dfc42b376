"""Nemotron-H, each of whose layers is one block."""

from typing import Any

import torch

from .recipe import Recipe, Tensors, mtp_joint, numbered, under
from .sizes import Options

NEMOTRON_H: Options = dict(
    hybrid_override_pattern="ME*-ME",
    mtp_hybrid_override_pattern="*E",
    num_nextn_predict_layers=1,
    num_hidden_layers=6,
    head_dim=16,
    layer_norm_epsilon=1e-6,
    mamba_num_heads=16,  # Megatron wants a multiple of 16 rows of in_proj on each rank.
    mamba_head_dim=4,
    n_groups=4,
    ssm_state_size=10,
    n_routed_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=20,
    moe_shared_expert_intermediate_size=28,
    moe_latent_size=24,
    routed_scaling_factor=2.5,
)


class NemotronH(Recipe):
    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        """Each depth is several layers. Each of those repeats a layer of its kind."""
        kinds, hidden = config.mtp_layers_block_type, config.hidden_size
        found: Tensors = {}
        for place, kind in enumerate(kinds * config.num_nextn_predict_layers):
            layer = under(f"backbone.layers.{config.layers_block_type.index(kind)}.", tensors)
            if place % len(kinds) == 0:
                layer |= mtp_joint(hidden, "eh_proj", "enorm", "hnorm")
            if (place + 1) % len(kinds) == 0:
                layer["final_layernorm.weight"] = layer["norm.weight"]
            found |= numbered("mtp.layers", range(place, place + 1), layer)
        return found

    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        return {name.replace(".embedding.", ".embeddings."): like}


RECIPES = {
    "nemotron_h": NemotronH(NEMOTRON_H),
}
