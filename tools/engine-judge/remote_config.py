"""Stand-ins for the config classes that the releases of JoyAI and MiMo bring with them."""

import transformers


class JoyAIConfig(transformers.DeepseekV3Config):
    model_type = "joyai_llm_flash"


class MiMoConfig(transformers.Qwen2Config):
    model_type = "mimo"


def register() -> None:
    transformers.AutoConfig.register("joyai_llm_flash", JoyAIConfig)
    transformers.AutoConfig.register("mimo", MiMoConfig)
