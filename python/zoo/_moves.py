"""Where the elements of a trainer's tensor lie in Hugging Face's."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ._options import Json

if TYPE_CHECKING:
    import torch


class Piece:
    """Some elements of a trainer's tensor, and their places in the Hugging Face tensor `name` of `shape`.

    They are a strided view of `sizes` on each side. `box` is the slices that they fill in Hugging Face's
    tensor, or None if they leave gaps. If `minus_one`, the trainer holds each value less 1. If `is_repeat`,
    another piece holds the same elements.
    """

    __slots__ = ("name", "shape", "sizes", "box", "minus_one", "is_repeat", "_of_shard", "_of_hf")

    def __init__(self, move: Json) -> None:
        self.name: str = move["name"]
        self.shape: tuple[int, ...] = tuple(move["shape"])
        self.sizes: tuple[int, ...] = tuple(move["sizes"])
        fills = move["fills"]
        self.box = fills and tuple(slice(start, start + length) for start, length in zip(*fills))
        self.minus_one: bool = move["minus_one"]
        self.is_repeat: bool = move["is_repeat"]
        self._of_shard, self._of_hf = move["from"], move["to"]

    def of_shard(self, shard: torch.Tensor) -> torch.Tensor:
        """The piece, as a view of the trainer's contiguous tensor."""
        return self._view(shard, *self._of_shard)

    def of_hf(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same elements in the same order, as a view of Hugging Face's contiguous tensor."""
        return self._view(tensor, *self._of_hf)

    def indices(self, device: torch.device | str | None = None) -> torch.Tensor:
        """The flat index of each element in Hugging Face's tensor, in the shape of those views."""
        import torch

        strides, offset = self._of_hf
        indices = torch.tensor(offset, device=device)
        for size, stride in zip(self.sizes, strides):
            indices = indices.unsqueeze(-1) + torch.arange(size, device=device) * stride
        return indices

    def _view(self, tensor: torch.Tensor, strides: list[int], offset: int) -> torch.Tensor:
        end = offset + sum((size - 1) * stride for size, stride in zip(self.sizes, strides))
        if not tensor.is_contiguous() or end >= tensor.numel():
            raise ValueError(f"a piece of {self.name} needs a contiguous tensor of the layout's shape")
        return tensor.as_strided(self.sizes, strides, tensor.storage_offset() + offset)

    @property
    def _is_all(self) -> bool:
        return math.prod(self.sizes) == math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<zoo.Piece of {self.name}: {self.box or self.sizes}>"
