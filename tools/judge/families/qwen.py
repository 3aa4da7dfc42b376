"""Qwen up to 3.5, and MiMo, which is Qwen2 with MTP layers."""

import re
from pathlib import Path
from typing import Any

import torch

from .recipe import Recipe, Tensors, last_attention_layer, mtp_joint, numbered, replace_in_config, under
from .sizes import (
    DELTA_NET,
    MOE,
    SHARED_MOE,
    VISION,
    Options,
    mrope,
)

QWEN2_5_VL: Options = mrope([2, 1, 1]) | dict(
    vision_config=VISION | dict(window_size=16, fullatt_block_indexes=[1]),
)
QWEN3_VL: Options = mrope([4, 2, 2], mrope_interleaved=True) | dict(
    head_dim=16,
    vision_config=VISION | dict(depth=3, num_position_embeddings=25, deepstack_visual_indexes=[0, 1]),
)
QWEN3_5: Options = (
    DELTA_NET
    | mrope([2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25)
    | dict(
        attn_output_gate=True,
        mtp_num_hidden_layers=1,
        vision_config=VISION | dict(num_position_embeddings=25, deepstack_visual_indexes=[]),
    )
)


class Mimo(Recipe):
    def save_skeleton(self, family: str, options: Options, out: Path) -> Any:
        config = super().save_skeleton("qwen2", options, out)  # transformers does not know MiMo.
        replace_in_config(out, '"qwen2"', '"mimo"')
        replace_in_config(out, "Qwen2For", "MiMoFor")
        return config

    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        layer = under(last_attention_layer(tensors), tensors)
        layer |= mtp_joint(
            config.hidden_size, "input_proj", "token_layernorm", "hidden_layernorm", "final_layernorm"
        )
        return numbered("model.mtp_layers", range(config.num_nextn_predict_layers), layer)


class Qwen3Next(Recipe):
    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        # Qwen3-Next has one layer, which its config does not announce.
        if not (count := getattr(config, "mtp_num_hidden_layers", 1)):
            return {}
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
        layers = numbered("mtp.layers", range(count), under(last_attention_layer(tensors), tensors))
        return layers | mtp_joint(config.hidden_size, "mtp.fc", *norms)


class Qwen35(Qwen3Next):
    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        return {name: like.float() if name.endswith((".A_log", ".linear_attn.norm.weight")) else like}


class Qwen35Moe(Qwen35):
    def nest(self, text: Options, vision: Options) -> Options:
        del text["intermediate_size"]  # Its released configs have no dense width.
        return super().nest(text, vision)

    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        if not (match := re.fullmatch(r"(model\..*\.experts)\.\d+\.(\w+)\.weight", name)):
            return super().as_released(name, like, config)
        if match[2] == "down_proj":
            return {f"{match[1]}.down_proj": like.expand(config.num_experts, -1, -1)}
        return {f"{match[1]}.gate_up_proj": like.repeat(config.num_experts, 2, 1)}


class Qwen3VlMoe(Recipe):
    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        return {name: like.mT if ".experts." in name else like}


RECIPES = {
    "qwen2": Recipe(),
    "qwen2_moe": Recipe(SHARED_MOE),
    "qwen3": Recipe(dict(head_dim=16)),  # Not hidden_size / heads, as in the real ones.
    "qwen3_moe": Recipe(MOE | dict(head_dim=16, norm_topk_prob=True)),
    "qwen3_next": Qwen3Next(DELTA_NET | SHARED_MOE, zero_centred=True),
    "qwen3_5": Qwen35(QWEN3_5, zero_centred=True),
    "qwen3_5_moe": Qwen35Moe(QWEN3_5 | SHARED_MOE, zero_centred=True),
    "qwen2_5_vl": Recipe(QWEN2_5_VL),
    "qwen3_vl": Recipe(QWEN3_VL),
    "qwen3_vl_moe": Qwen3VlMoe(QWEN3_VL | MOE),
    "mimo": Mimo(dict(attention_bias=True, num_nextn_predict_layers=1)),
}
