"""Stand-ins for the classes that the releases of JoyAI, MiMo, Kimi K2 and Kimi K2.5 bring as remote code.

Bridge needs a config class to open a folder. Each model is one that transformers has, under another name.
Kimi K2.5's tower only holds weights, under the release's names.
"""

from __future__ import annotations

from typing import Any

import torch
from megatron.bridge.models.kimi_vl import modeling_kimi_k25_vl
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DeepseekV3Config,
    DeepseekV3ForCausalLM,
    Qwen2Config,
    Qwen2ForCausalLM,
)
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)


class MiMoConfig(Qwen2Config):
    model_type = "mimo"


class MiMoForCausalLM(Qwen2ForCausalLM):
    config_class = MiMoConfig


class JoyAIConfig(DeepseekV3Config):
    model_type = "joyai_llm_flash"


class JoyAIForCausalLM(DeepseekV3ForCausalLM):
    config_class = JoyAIConfig


class KimiK2Config(DeepseekV3Config):
    model_type = "kimi_k2"


class KimiK2ForCausalLM(DeepseekV3ForCausalLM):
    config_class = KimiK2Config


def group(**modules: nn.Module) -> nn.Module:
    return nn.ModuleDict(modules)


class MoonViT3dEncoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner = config.vt_hidden_size, config.vt_intermediate_size
        self.blocks = nn.ModuleList(
            group(
                norm0=nn.LayerNorm(width),
                wqkv=nn.Linear(width, 3 * width),
                wo=nn.Linear(width, width),
                norm1=nn.LayerNorm(width),
                mlp=group(fc0=nn.Linear(width, inner), fc1=nn.Linear(inner, width)),
            )
            for _ in range(config.vt_num_hidden_layers)
        )
        self.final_layernorm = nn.LayerNorm(width)


class MoonViT3dPretrainedModel(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, places = config.vt_hidden_size, (config.init_pos_emb_height, config.init_pos_emb_width)
        self.patch_embed = group(
            proj=nn.Conv2d(3, width, config.patch_size),
            pos_emb=nn.ParameterDict(dict(weight=torch.zeros(*places, width))),
        )
        self.encoder = MoonViT3dEncoder(config)


class PatchMergerMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        merged = config.mm_hidden_size * config.merge_kernel_size[0] * config.merge_kernel_size[1]
        self.pre_norm = nn.LayerNorm(config.mm_hidden_size)
        self.proj = nn.Sequential(
            nn.Linear(merged, merged), nn.GELU(), nn.Linear(merged, config.text_hidden_size)
        )


def tower_class(reference: str, *_: Any, **__: Any) -> Any:
    """What Bridge would take from the release's modeling_kimi_k25.py."""
    name = reference.split(".")[-1]
    return (lambda config: config) if name.endswith("Config") else globals()[name]


def register() -> None:
    modeling_kimi_k25_vl.get_class_from_dynamic_module = tower_class
    for model in (JoyAIForCausalLM, KimiK2ForCausalLM, MiMoForCausalLM):
        AutoConfig.register(model.config_class.model_type, model.config_class)
        AutoModelForCausalLM.register(model.config_class, model)
    # transformers fuses the experts as it loads them, by rules that it looks up by `model_type`.
    for model_type in ("joyai_llm_flash", "kimi_k2"):
        register_checkpoint_conversion_mapping(model_type, get_checkpoint_conversion_mapping("deepseek_v3"))
