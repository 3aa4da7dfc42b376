"""Runs an engine's `load_weights`, and sees what it leaves out. Engines are silent about that."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Parameters that a checkpoint need not fill: the scales of a cache, and what only some schemes use.
OPTIONAL = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$|weight_shape$|g_idx")
# What a draft takes from the model that it serves.
BORROWED = r"embed_tokens|\.embeddings\.weight|lm_head|shared_head\.head"


@dataclass
class Load:
    unfilled: list[str]  # parameters
    unread: list[str]  # tensors
    cast: list[str]  # tensors that were copied between codes and values, with no scale

    def allow(self, *, unfilled: str = "$^", unread: str = "$^") -> None:
        """Forgets what matches these expressions."""
        self.unfilled = [name for name in self.unfilled if not re.search(unfilled, name)]
        self.unread = [name for name in self.unread if not re.search(unread, name)]

    def keep_to(self, depth: int, draft: bool) -> None:
        """Keeps what concerns the MTP layers if `draft`, and else what concerns the `depth` others."""
        self.unread = [name for name in self.unread if is_mtp(name, depth) == draft]
        if draft:
            self.allow(unfilled=BORROWED, unread=BORROWED)


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def holds_codes(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float8_e4m3fn, torch.int8)


class Reads(TorchDispatchMode):
    """Notes the storages whose values an operation reads."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()
        self.cast: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view:
            self.read |= {storage_of(leaf) for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        if op is torch.ops.aten.copy_.default and holds_codes(args[0]) != holds_codes(args[1]):
            self.cast.add(storage_of(args[1]))
        return op(*args, **(kwargs or {}))


def mark(parameter: torch.Tensor) -> None:
    if parameter.is_floating_point():
        parameter.fill_(torch.nan)
    else:
        parameter.fill_(255 if parameter.dtype == torch.uint8 else -1)


def is_marked(parameter: torch.Tensor) -> bool:
    """Whether it still has a NaN, or a whole row of set bits."""
    if parameter.is_floating_point():
        return bool(parameter.float().isnan().any())
    return bool((torch.atleast_1d(parameter).contiguous().view(torch.uint8) == 255).all(-1).any())


def watched_load(model: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> Load:
    parameters = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.numel() and not parameter.is_meta and not OPTIONAL.search(name)
    }
    for parameter in parameters.values():
        mark(parameter.data)
    tensors = {name: tensor.clone() for name, tensor in weights}  # Each gets a storage of its own.
    with Reads() as reads:
        model.load_weights(iter(tensors.items()))
    wanted = {name: storage_of(tensor) for name, tensor in tensors.items() if not name.endswith("_shape")}
    return Load(
        unfilled=[name for name, parameter in parameters.items() if is_marked(parameter.data)],
        unread=[name for name, storage in wanted.items() if storage not in reads.read],
        cast=[name for name, storage in wanted.items() if storage in reads.cast],
    )


def is_mtp(name: str, depth: int) -> bool:
    """Whether a tensor belongs to the MTP layers of a model of `depth` layers."""
    return (
        re.match(rf"mtp\.|model\.mtp[._]layers\.|model\.(language_model\.)?layers\.{depth}\.", name)
        is not None
    )
