"""DeepSeek-V3, and the families that have its router."""

import re
from pathlib import Path
from typing import Any

import torch

from .recipe import Recipe, Tensors, last_attention_layer, mtp_joint, numbered, replace_in_config, under
from .sizes import (
    DEEPSEEK_MOE,
    GLM_MOE,
    LOCAL_MOE,
    MLA,
    MOE,
    SPARSE_MLA,
    VISION,
    Options,
    mrope,
)

GLM4V: Options = mrope([2, 1, 1], partial_rotary_factor=0.5) | dict(
    head_dim=16,
    routed_scaling_factor=2.5,
    use_qk_norm=False,
    vision_config=VISION | dict(image_size=20),
)
HY_V3: Options = dict(
    head_dim=16,
    num_shared_experts=2,
    num_nextn_predict_layers=1,
    first_k_dense_replace=1,
    route_norm=True,
    qk_norm=True,
)
# As the release spells them.
MOONVIT: Options = dict(
    vt_hidden_size=16,
    vt_intermediate_size=36,
    vt_num_hidden_layers=2,
    vt_num_attention_heads=2,
    init_pos_emb_height=5,
    init_pos_emb_width=7,
    patch_size=4,
)


class HyV3(Recipe):
    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        layer, first = under(last_attention_layer(tensors), tensors), config.num_hidden_layers
        layer |= mtp_joint(config.hidden_size, "eh_proj", "enorm", "hnorm", "final_layernorm")
        return numbered("model.layers", range(first, first + config.num_nextn_predict_layers), layer)


class KimiK25(Recipe):
    def nest(self, text: Options, vision: Options) -> Options:
        """The tower under the release's keys, and under those that transformers reads."""
        width = vision["vt_hidden_size"]
        renamed = {re.sub("^(vt|init)_", "", key): value for key, value in vision.items()}
        projector = dict(mm_hidden_size=width, text_hidden_size=text["hidden_size"])
        tower = dict(vision_config=vision | renamed | projector, projection_hidden_size=width)
        return super().nest(text, vision) | tower

    def save_skeleton(self, family: str, options: Options, out: Path) -> Any:
        config = super().save_skeleton(family, options, out)
        # The release's name of the class, which engines and Bridge look for.
        replace_in_config(out, "Kimi_K25For", "KimiK25For")
        return config

    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        name = name.replace("language_model.model.blocks.", "language_model.model.layers.")
        return {name.removeprefix("model.").replace("encoder.patch_embed", "patch_embed"): like}


RECIPES = {
    "deepseek_v3": Recipe(MLA | DEEPSEEK_MOE),
    "deepseek_v32": Recipe(SPARSE_MLA | DEEPSEEK_MOE),
    "kimi_k25": KimiK25(MLA | GLM_MOE | dict(scoring_func="sigmoid", vision_config=MOONVIT)),
    "hy_v3": HyV3(MOE | HY_V3),
    "glm4_moe": Recipe(
        GLM_MOE | dict(head_dim=16, attention_bias=True, use_qk_norm=True, routed_scaling_factor=2.5)
    ),
    "glm4_moe_lite": Recipe(MLA | GLM_MOE),
    "glm4v_moe": Recipe(GLM_MOE | GLM4V),
    "glm_moe_dsa": Recipe(SPARSE_MLA | GLM_MOE),
    "minimax_m2": Recipe(LOCAL_MOE | dict(head_dim=16, rotary_dim=8, partial_rotary_factor=0.5)),
}
