"""How a tiny model is made. A family that differs overrides a step."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from .sizes import VISION_TOKENS, Options

Tensors = dict[str, torch.Tensor]


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The tensors whose names start so, without that start."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def last_attention_layer(tensors: Tensors) -> str:
    """The prefix of the last decoder layer that has ordinary attention, which an MTP layer repeats."""
    prefixes = {name.split("self_attn.")[0] for name in tensors if "self_attn." in name}
    return max(prefixes, key=lambda prefix: int(prefix.split(".")[-2]))


def mtp_joint(hidden: int, linear: str, *norms: str) -> Tensors:
    """What an MTP layer has beyond a decoder layer."""
    norm = torch.empty(hidden, dtype=torch.bfloat16)
    return {f"{linear}.weight": norm.repeat(hidden, 2)} | {f"{name}.weight": norm for name in norms}


def numbered(stack: str, numbers: range, layer: Tensors) -> Tensors:
    return {f"{stack}.{number}.{name}": tensor for number in numbers for name, tensor in layer.items()}


def replace_in_config(folder: Path, old: str, new: str) -> None:
    path = folder / "config.json"
    path.write_text(path.read_text().replace(old, new))


@dataclass
class Recipe:
    # Values of config.json over the common ones. With a `vision_config` the others are the text model's.
    options: Options = field(default_factory=dict)
    # Whether the text model's norms scale by 1 + weight.
    zero_centred: bool = False

    def nest(self, text: Options, vision: Options) -> Options:
        """The config of a multimodal model."""
        return VISION_TOKENS | dict(
            text_config=text,
            vision_config=vision | dict(out_hidden_size=text["hidden_size"]),
            tie_word_embeddings=text["tie_word_embeddings"],
        )

    def save_skeleton(self, family: str, options: Options, out: Path) -> Any:
        """Let transformers decide the names and shapes on disk, and return the text config."""
        auto: Any = transformers.AutoModelForCausalLM
        if "vision_config" in options:
            auto, text = transformers.AutoModelForImageTextToText, dict(options)
            outer = text.pop("outer", {})  # Values of the outermost config.
            options = self.nest(text, self.options["vision_config"] | text.pop("vision_config")) | outer
        config = transformers.AutoConfig.for_model(family, **options)
        auto.from_config(config, dtype=torch.bfloat16).save_pretrained(out)
        return config.get_text_config()

    def mtp(self, config: Any, tensors: Tensors) -> Tensors:
        """The multi-token-prediction layers, which transformers does not write. By default, DeepSeek's."""
        if not (count := getattr(config, "num_nextn_predict_layers", 0)):
            return {}
        last, first = last_attention_layer(tensors), config.num_hidden_layers
        layer = under(last, tensors)
        layer |= mtp_joint(config.hidden_size, "eh_proj", "enorm", "hnorm", "shared_head.norm")
        layer["embed_tokens.weight"] = layer["shared_head.head.weight"] = tensors["lm_head.weight"]
        return numbered(last.rsplit(".", 2)[0], range(first, first + count), layer)

    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        """What the released checkpoints hold in place of a tensor that transformers saved."""
        return {name: like}

    def randomise(self, name: str, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        noise = torch.randn(like.shape, generator=generator)
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            return 0.1 * noise  # Stays fp32, as in the released DeepSeek models.
        if name.endswith("bias"):
            values = 0.5 * noise
        elif name.endswith("A_log"):
            values = 0.5 * noise - 1.5  # A slow decay, so that earlier tokens matter.
        elif like.ndim == 1:
            zero_centred = self.zero_centred and not re.search(r"(visual|vision_tower|linear_attn)\.", name)
            values = (0 if zero_centred else 1) + 0.3 * noise
        else:
            values = noise / like.shape[-1] ** 0.5
        return values.to(like.dtype)

    def tie(self, tensors: Tensors) -> None:
        """Make equal what the release stores twice: an MTP layer's embedding and output layer."""
        for name in tensors:
            if name.endswith(".shared_head.head.weight"):
                tensors[name] = tensors["lm_head.weight"].clone()
            elif re.search(r"\d\.embed_tokens\.weight", name):
                tensors[name] = tensors[re.sub(r"layers\.\d+\.", "", name)].clone()
