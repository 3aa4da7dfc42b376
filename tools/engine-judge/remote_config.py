"""A stand-in for the config class that MiMo's release brings with it, and that transformers does not have."""

import transformers


class MiMoConfig(transformers.Qwen2Config):
    model_type = "mimo"


def register() -> None:
    transformers.AutoConfig.register("mimo", MiMoConfig)
