"""The way from each whole parameter to Hugging Face's tensors, worked out once for every update."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

import torch

from . import _native
from ._encoders import Encoders
from ._errors import Error
from ._moves import Piece
from ._options import Json

# A Hugging Face name, the arguments of `as_strided`, and the shape to give that view unless it has it.
View = tuple[str, Sequence[int], Sequence[int], int, "Sequence[int] | None"]


class Route:
    """One parameter. Each of its `views` is all of a tensor. Its `pieces` are copied into theirs."""

    __slots__ = ("name", "shape", "is_padded", "cut", "views", "pieces", "is_needed")

    def __init__(self, whole: Json) -> None:
        self.name: str = whole["names"][0]
        self.shape = torch.Size(whole["shape"])
        self.is_padded: bool = whole["is_padded"]
        self.cut: Json | None = whole["cut"]
        pieces = [Piece(move) for move in whole["moves"]]
        # Without a piece of its own it is only the trainer's, or a copy of another parameter.
        self.is_needed = not all(piece.is_repeat for piece in pieces)
        repeated = {piece.name for piece in pieces if piece.is_repeat}
        self.views: list[View] = []
        self.pieces: list[Piece] = []
        pieces.sort(key=lambda piece: (piece.is_repeat, piece._of_shard[1]))
        for piece in pieces if self.is_needed else []:
            if piece._is_all and not piece.minus_one and piece.name not in repeated:
                self.views.append(view_of(piece))
            else:
                self.pieces.append(piece)

    def fitted(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor of another shape without its padding, if that is all that differs."""
        surplus = [have - want for have, want in zip(tensor.shape, self.shape)]
        axis = self.cut["axis"] if self.is_padded and self.cut else None
        if tensor.ndim != len(self.shape) or any(n < 0 or (n and at != axis) for at, n in enumerate(surplus)):
            raise Error(
                f"{name} has the shape {list(tensor.shape)}, and the whole of it is {list(self.shape)}",
                "gather its shards first: Layout.join puts them together",
            )
        return tensor[tuple(map(slice, self.shape))]


def view_of(piece: Piece) -> View:
    strides, offset = piece._of_shard
    if strides in ([], [1]):
        steps = [math.prod(piece.shape[axis + 1 :]) for axis in range(len(piece.shape))]
        return piece.name, piece.shape, steps, offset, None
    return piece.name, piece.sizes, strides, offset, piece.shape


class Routes:
    """Those of a model, for one `quantization_config` and one form of experts."""

    def __init__(self, layout: _native.Layout, encoders: Encoders | None, split_experts: bool) -> None:
        wholes, dtypes, copies, together = json.loads(
            layout.routes(encoders.native if encoders else None, split_experts)
        )
        self.encoders = encoders
        self.all = [Route(whole) for whole in wholes]
        # A name that is one parameter's first spelling may be another's second.
        self.by_name = {name: route for route, whole in zip(self.all, wholes) for name in whole["names"]}
        self.by_name |= {route.name: route for route in self.all}
        self.dtypes: dict[str, torch.dtype] = {name: getattr(torch, dtype) for name, dtype in dtypes.items()}

        # For each tensor, the parameters that it is made of, and the copies of it that the checkpoint has.
        self.sources: dict[str, set[str]] = {}
        for route in self.all:
            for name in [view[0] for view in route.views] + [piece.name for piece in route.pieces]:
                self.sources.setdefault(name, set()).add(route.name)
        self.copies: dict[str, list[str]] = {}
        for copy, original in copies.items():
            self.copies.setdefault(original, []).append(copy)

        # For each tensor that does not travel alone, all of its group.
        self.groups: dict[str, frozenset[str]] = {}
        for names in together + (encoders.shared_sets() if encoders else []):
            group = frozenset(name for name in names if name in self.sources)
            group = group.union(*(self.groups.get(name, ()) for name in group))
            self.groups |= dict.fromkeys(group, group) if len(group) > 1 else {}

    def find(self, name: str) -> Route | None:
        """By any spelling, after any of the prefixes that wrappers add. The next look is quicker."""
        route = self.by_name.get(unwrapped(name))
        if route:
            self.by_name[name] = route
        return route


def unwrapped(name: str) -> str:
    while name.startswith("module."):
        name = name.removeprefix("module.")
    return name
