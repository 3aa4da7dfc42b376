"""Stand-ins for the config classes that the releases of JoyAI, MiMo and Step 3.7 bring with them."""

import transformers


class JoyAIConfig(transformers.DeepseekV3Config):
    model_type = "joyai_llm_flash"


class MiMoConfig(transformers.Qwen2Config):
    model_type = "mimo"


class MiMoV2FlashConfig(transformers.PreTrainedConfig):
    model_type = "mimo_v2_flash"


# The keys of Step 3.7's tower, and transformers' for them.
TOWER_KEYS = dict(
    width="hidden_size",
    layers="num_hidden_layers",
    heads="num_attention_heads",
    ls_init_value="layer_scale_init_value",
)
TOWER_DEFAULTS = dict(
    output_dim=None,
    use_abs_posemb=True,
    use_cls_token=False,
    use_ln_post=False,
    use_ln_pre=True,
    use_rope2d=True,
)


def register() -> None:
    transformers.Step3p7VisionConfig.attribute_map = TOWER_KEYS
    for key, value in TOWER_DEFAULTS.items():
        setattr(transformers.Step3p7VisionConfig, key, value)
    transformers.AutoConfig.register("joyai_llm_flash", JoyAIConfig)
    transformers.AutoConfig.register("mimo_v2_flash", MiMoV2FlashConfig, exist_ok=True)
    transformers.AutoConfig.register("mimo", MiMoConfig)
