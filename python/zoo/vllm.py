"""A `WeightSource` for vLLM's weight transfer, over a Megatron model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource

from ._layout import Layout

__all__ = ["MegatronSource"]


class MegatronSource(WeightSource):
    """Gives an engine the tensors of `layout.model`, with the values of a running trainer.

    `gather` takes a global name and returns that whole parameter. Every rank calls it with the same names in
    the same order, so it may communicate. Tensors have the checkpoint's dtypes, or with a
    `quantization_config` are quantized. Every rank owns all of them.
    """

    def __init__(
        self, layout: Layout, gather: Callable[[str], torch.Tensor], quantization_config: Any = None
    ) -> None:
        self._layout, self._gather, self._config = layout, gather, quantization_config

    def _tensors(self, gather: Callable[[str], torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        # In the order of the names, so that an engine has few layers in hand at a time.
        pairs = ((name, gather(name)) for name in self._layout.parameters())
        return self._layout.to_hf(pairs, self._config, whole=True)

    @cached_property
    def metadata(self) -> list[ParamMeta]:
        shapes, dtypes = self._layout.parameters(), self._layout._routes(self._config).dtypes
        # No part of a quantized weight has this dtype, so it marks the plain tensors.
        tensors = self._tensors(lambda name: torch.empty(shapes[name], dtype=torch.float64, device="meta"))
        return [
            ParamMeta(name, dtypes[name] if it.dtype == torch.float64 else it.dtype, tuple(it.shape))
            for name, it in tensors
        ]

    def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
        dtypes = {meta.name: meta.dtype for meta in self.metadata}
        for name, tensor in self._tensors(self._gather):
            yield name, tensor.to(dtypes[name]).contiguous()
