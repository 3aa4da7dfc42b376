"""MiMo-V2-Flash. Its config has both the release's keys, which Megatron-Bridge reads, and transformers'."""

from typing import Any

import torch

from .recipe import Recipe, Tensors, mtp_joint, numbered, under
from .sizes import Options

FLASH: Options = dict(
    num_key_value_heads=2,
    num_attention_heads=8,
    head_dim=24,
    v_head_dim=10,
    sliding_window=4,
    layer_types=["full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    n_routed_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=20,
    scoring_func="sigmoid",
)
MTP_LAYERS = 2


class Flash(Recipe):
    def save_skeleton(self, family: str, options: Options, out: Any) -> Any:
        layers, kinds = options["num_hidden_layers"], options["layer_types"]
        mlps = options.get("mlp_layer_types") or ["dense"] + ["sparse"] * (layers - 1)
        released = dict(
            hybrid_layer_pattern=[int(kind == "sliding_attention") for kind in kinds],
            moe_layer_freq=[int(kind == "sparse") for kind in mlps],
            swa_num_key_value_heads=2 * options["num_key_value_heads"],
            layernorm_epsilon=options["rms_norm_eps"],
        )
        if "rope_parameters" not in options:
            released |= dict(rope_theta=5_000_000, swa_rope_theta=10_000, partial_rotary_factor=0.334)
        return super().save_skeleton(family, released | options, out)

    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        """Each has the attention of a layer with a window, and the MLP of a dense one."""
        local = under(f"model.layers.{config.layer_types.index('sliding_attention')}.", tensors)
        layer = {name: tensor for name, tensor in local.items() if name.startswith(("self_attn.", "input_"))}
        matrix = torch.empty(config.intermediate_size, config.hidden_size, dtype=torch.bfloat16)
        layer |= {
            "mlp.gate_proj.weight": matrix,
            "mlp.up_proj.weight": matrix,
            "mlp.down_proj.weight": matrix.T,
        }
        layer |= mtp_joint(
            config.hidden_size, "eh_proj", "enorm", "hnorm", "pre_mlp_layernorm", "final_layernorm"
        )
        return numbered("model.mtp.layers", range(MTP_LAYERS), layer)


RECIPES = {"mimo_v2_flash": Flash(FLASH)}
