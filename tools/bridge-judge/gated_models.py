"""What Muse Glimmer and Step need on CPU."""

from __future__ import annotations

from typing import Any

import torch
from megatron.bridge.models.muse_glimmer import modeling_muse_glimmer


class LayerNorm(torch.nn.LayerNorm):
    """In place of Transformer Engine's, in Muse Glimmer's tower."""

    def __init__(self, normalized_shape: int, eps: float, dtype: torch.dtype, **_options: Any) -> None:
        super().__init__(normalized_shape, eps, dtype=dtype)


def register() -> None:
    modeling_muse_glimmer.TELayerNorm = LayerNorm
