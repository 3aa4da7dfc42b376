"""MiniMax-M3: a block indexer, GPT-OSS's activation, and norms that are stored minus 1."""

import re
from pathlib import Path
from typing import Any

import torch

from .recipe import Recipe, Tensors, replace_in_config
from .sizes import LOCAL_MOE, Options

# Each index head serves the query heads of one KV head. The limit is low enough to clamp.
TEXT: Options = LOCAL_MOE | dict(
    head_dim=16,
    rotary_dim=8,
    partial_rotary_factor=0.5,
    dense_intermediate_size=80,
    shared_intermediate_size=28,
    swiglu_limit=1.5,
    mlp_layer_types=["dense", "sparse", "sparse", "sparse"],
    layer_types=["full_attention", "minimax_m3_sparse", "full_attention", "minimax_m3_sparse"],
    index_n_heads=2,
    index_head_dim=14,
    index_block_size=5,
    index_topk_blocks=4,
    index_local_blocks=1,
)
TOWER: Options = dict(
    hidden_size=24, intermediate_size=36, num_hidden_layers=2, num_attention_heads=2, patch_size=4
)


class MiniMaxM3(Recipe):
    def nest(self, text: Options, vision: Options) -> Options:
        tokens = dict(image_token_index=3, video_token_index=4)
        return tokens | dict(text_config=text, vision_config=vision, projector_hidden_size=40)

    def save_skeleton(self, family: str, options: Options, out: Path) -> Any:
        config = super().save_skeleton(family, options, out)
        # The release's name of the class, which engines and Bridge look for.
        replace_in_config(out, "MiniMaxM3VLForConditional", "MiniMaxM3SparseForConditional")
        return config

    def as_released(self, name: str, like: torch.Tensor, config: Any) -> Tensors:
        # transformers saves dense MLPs under the experts' name too.
        return {re.sub(r"block_sparse_moe(?=\.(fc\d|[a-z]+_proj)\.)", "mlp", name): like}

    def randomise(self, name: str, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        values = super().randomise(name, like, generator)
        return values.float() if name.endswith(".gate.weight") else values  # As released.


RECIPES = {
    "minimax_m3_vl": MiniMaxM3(TEXT | dict(vision_config=TOWER), zero_centred=True),
    "minimax_m3_vl_text": MiniMaxM3(TEXT, zero_centred=True),
}
