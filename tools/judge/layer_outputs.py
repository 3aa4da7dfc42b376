"""What each of a model's layers gives in transformers, which must find every tensor that it asks for."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from language_models import load_language_model


def load(folder: Path) -> Any:
    options = dict(dtype=torch.float32, attn_implementation="eager", output_loading_info=True)
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "mimo":  # Unknown to transformers: Qwen2 with MTP layers.
        settings = transformers.Qwen2Config.from_dict(config | dict(model_type="qwen2"))
        model, report = transformers.Qwen2ForCausalLM.from_pretrained(folder, config=settings, **options)
    else:
        model, report = load_language_model(folder, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model


def decoder_layers(model: Any) -> Any:
    embedding = model.get_input_embeddings()
    return next(module.layers for module in model.modules() if embedding in module.children())


@torch.no_grad()
def layer_outputs(folder: Path, tokens: list[int]) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The hidden states after each layer, and the logits."""
    model, outputs = load(folder), []
    for layer in decoder_layers(model):
        layer.register_forward_hook(
            lambda _, __, it: outputs.append((it[0] if type(it) is tuple else it).clone())
        )
    logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
    return outputs, logits
