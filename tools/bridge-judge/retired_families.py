"""Gemma and Gemma 2, which Megatron-Bridge had until 0.6.

If ZOO_RETIRED_BRIDGE names a folder in which that version is installed, their files are imported from there.
"""

from __future__ import annotations

import importlib
import os
import runpy
from pathlib import Path
from typing import Any

import torch
from megatron.bridge.models import gemma
from megatron.bridge.models.gemma import modules


class _OnesOnCpu:
    """`torch`, for a module that makes its window's mask on a GPU."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def ones(self, *sizes: int, **options: Any) -> torch.Tensor:
        return torch.ones(*sizes, **options | dict(device="cpu"))


def register() -> None:
    if not (installed := os.environ.get("ZOO_RETIRED_BRIDGE")):
        return
    folder = Path(installed, "megatron", "bridge", "models", "gemma")
    gemma.__path__.append(str(folder))
    vars(modules)["EmbeddingScalingMixin"] = runpy.run_path(str(folder / "modules.py"))[
        "EmbeddingScalingMixin"
    ]
    for name in ("gemma_bridge", "gemma2_bridge"):
        importlib.import_module(f"{gemma.__name__}.{name}")
    provider = importlib.import_module(f"{gemma.__name__}.gemma2_provider")
    vars(provider).update(_HAVE_FLEX_ATTN=False, torch=_OnesOnCpu())
