"""Gemma 4: with experts and a vision tower, dense with per-layer embeddings and shared KV, and unified."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .recipe import Recipe, Tensors
from .sizes import Options

DENSE: Options = dict(
    head_dim=16,
    global_head_dim=24,
    num_global_key_value_heads=1,
    attention_k_eq_v=True,
    sliding_window=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
    final_logit_softcapping=3.0,
    tie_word_embeddings=True,
)
MOE: Options = DENSE | dict(
    enable_moe_block=True,
    num_experts=4,
    top_k_experts=2,
    moe_intermediate_size=20,
    hidden_size_per_layer_input=0,
    use_bidirectional_attention="vision",
)
SMALL: Options = DENSE | dict(
    attention_k_eq_v=False,
    hidden_size_per_layer_input=10,
    vocab_size=256,  # Megatron-Bridge imports a dense model only if nothing needs padding.
    vocab_size_per_layer_input=256,
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
)
TOWER: Options = dict(
    num_hidden_layers=2,
    hidden_size=16,
    intermediate_size=36,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=12,
    patch_size=4,
    position_embedding_size=20,
    standardize=True,
)
EMBEDDER: Options = dict(patch_size=2, mm_embed_dim=16, output_proj_dims=16, mm_posemb_size=20)


@dataclass
class Gemma4(Recipe):
    # Whether config.json has the release's keys for the global layers, and not `per_layer_config`.
    global_keys: bool = False

    def nest(self, text: Options, vision: Options) -> Options:
        tokens = dict(image_token_id=3, video_token_id=4, audio_token_id=5)
        audio = text.pop("audio_config", None)
        tied = text["tie_word_embeddings"]
        return tokens | dict(
            text_config=text, vision_config=vision, audio_config=audio, tie_word_embeddings=tied
        )

    def save_skeleton(self, family: str, options: Options, out: Path) -> Any:
        config = super().save_skeleton(family, options, out)
        if self.global_keys:
            saved = json.loads((out / "config.json").read_text())
            del saved["text_config"]["per_layer_config"]
            saved["text_config"] |= {key: value for key, value in options.items() if "global_" in key}
            (out / "config.json").write_text(json.dumps(saved, indent=2))
        return config

    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        """Layers that share keys and values still have weights for their own, which transformers drops."""
        layer, _, module = name.partition(".self_attn.")
        if module != "q_norm.weight" or "tower" in name:
            return {name: like}
        number = int(layer.rpartition(".")[2])
        if number < config.num_hidden_layers - config.num_kv_shared_layers:
            return {name: like}
        rows = config.per_layer_config[number].num_key_value_heads * len(like)
        matrix = like.new_empty(rows, config.hidden_size)
        unused = dict(k_norm=like, k_proj=matrix, v_proj=matrix)
        if config.attention_k_eq_v and config.layer_types[number] == "full_attention":
            del unused["v_proj"]
        return {name: like} | {f"{layer}.self_attn.{key}.weight": tensor for key, tensor in unused.items()}

    def randomise(self, name: str, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        if like.ndim == 0:  # A tower's bounds on what a linear layer reads and gives.
            bound = 3 + torch.rand((), generator=generator)
            return (-bound if name.endswith("_min") else bound).to(like.dtype)
        values = super().randomise(name, like, generator)
        if name.endswith("q_norm.weight"):
            return values / 4  # Nothing else scales the scores down.
        # The router divides this by the root of its length.
        return values * 8 if name.endswith("router.scale") else values


RECIPES = {
    "gemma4": Gemma4(MOE | dict(vision_config=TOWER), global_keys=True),
    "gemma4_text": Gemma4(SMALL),
    "gemma4_unified": Gemma4(DENSE | dict(vision_config=EMBEDDER, audio_config=dict(audio_embed_dim=20))),
}
