"""Stand-ins for the classes that MiMo's and Kimi K2's releases bring as remote code.

Bridge needs a config class to open a folder. Each model is one that transformers has, under another name.
"""

from __future__ import annotations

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


class KimiK2Config(DeepseekV3Config):
    model_type = "kimi_k2"


class KimiK2ForCausalLM(DeepseekV3ForCausalLM):
    config_class = KimiK2Config


def register() -> None:
    for config, model in ((MiMoConfig, MiMoForCausalLM), (KimiK2Config, KimiK2ForCausalLM)):
        AutoConfig.register(config.model_type, config)
        AutoModelForCausalLM.register(config, model)
    # transformers fuses the experts as it loads them, by rules that it looks up by `model_type`.
    register_checkpoint_conversion_mapping("kimi_k2", get_checkpoint_conversion_mapping("deepseek_v3"))
