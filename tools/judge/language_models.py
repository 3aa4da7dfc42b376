"""Loads the part of a model that turns tokens into logits, with the class that transformers has for it."""

import json
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import load_file

from text_models import Step3p5ForCausalLM

# Megatron-Bridge gives these model types config classes of its own, which the Auto classes do not know.
_BY_TYPE = dict(step3p5=Step3p5ForCausalLM, step3p7=transformers.Step3p7ForConditionalGeneration)


def config_of(folder: Path) -> Any:
    """Also of Qwen3-ASR's first release, which transformers knows only without the level of its thinker."""
    stated = json.loads((folder / "config.json").read_text())
    if stated["model_type"] != "qwen3_asr" or "thinker_config" not in stated:
        return transformers.AutoConfig.from_pretrained(folder)
    text, audio = (stated["thinker_config"][key] for key in ("text_config", "audio_config"))
    del audio["model_type"]
    tied = text.get("tie_word_embeddings", False)
    return transformers.Qwen3ASRConfig(text_config=text, audio_config=audio, tie_word_embeddings=tied)


def _without_thinker(name: str) -> str:
    name = name.replace("thinker.model.", "model.language_model.").replace("thinker.lm_head", "lm_head")
    name = name.replace("thinker.audio_tower.proj", "model.multi_modal_projector.linear_")
    return name.replace("thinker.", "model.")


def load_language_model(folder: Path, **options: Any) -> Any:
    if own := _BY_TYPE.get(json.loads((folder / "config.json").read_text())["model_type"]):
        return own.from_pretrained(folder, **options)
    config = config_of(folder)
    if hasattr(config, "thinker_config"):
        name = type(config.thinker_config).__name__.replace("Config", "ForConditionalGeneration")
        return getattr(transformers, name).from_pretrained(folder, config=config.thinker_config, **options)
    if config.model_type == "qwen3_asr":
        tensors = {_without_thinker(name): t for name, t in load_file(folder / "model.safetensors").items()}
        load = transformers.Qwen3ASRForConditionalGeneration.from_pretrained
        return load(None, config=config, state_dict=tensors, **options)
    auto: Any = transformers.AutoModelForCausalLM
    if hasattr(config, "vision_config"):
        auto = transformers.AutoModelForImageTextToText
    elif hasattr(config, "audio_config"):
        auto = transformers.AutoModelForMultimodalLM
    return auto.from_pretrained(folder, **options)
