"""A tensor that is read when it is first used, so that a slice of it reads only its own bytes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ._memory import dtype_of, read
from ._native import Lazy

# Up to here a tensor is read at once, which costs less than putting it off.
SMALL_BYTES = 1 << 20
# What PyTorch can answer without the values.
DESCRIPTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(
        getattr(torch.Tensor, name)
        for name in ("size", "dim", "numel", "element_size", "__len__", "__hash__")
    ),
}


class Unread(torch.Tensor):
    """Has no memory of its own. Any operation but a slice reads the whole, once, and works on that."""

    _lazy: Lazy
    _values: torch.Tensor | None

    def __new__(cls, lazy: Lazy) -> Unread:
        tensor = torch.Tensor._make_wrapper_subclass(cls, lazy.shape, dtype=dtype_of(lazy), device="cpu")
        tensor._lazy, tensor._values = lazy, None
        return tensor

    def _whole(self) -> torch.Tensor:
        if self._values is None:
            self._values = read(self._lazy)
        return self._values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], cls) and args[0]._values is None:
            if func is torch.Tensor.__getitem__:
                return read_slice(args[0]._lazy, args[1] if isinstance(args[1], tuple) else (args[1],))
            if func in DESCRIPTIONS:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    # `nn.Parameter` insists that these two keep the class.
    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:
        self._whole().requires_grad_(requires_grad)
        return self

    def detach(self) -> torch.Tensor:
        detached = Unread(self._lazy)
        detached._values = self._whole().detach()
        return detached


def tensor_of(lazy: Lazy) -> torch.Tensor:
    is_small = math.prod(lazy.shape) * dtype_of(lazy).itemsize <= SMALL_BYTES
    return read(lazy) if is_small else Unread(lazy)


def read_slice(lazy: Lazy, index: tuple[Any, ...]) -> torch.Tensor:
    """Reads the box around what integers and slices select. Any other index needs the whole."""
    if not all(type(item) in (int, slice) or item is Ellipsis for item in index):
        return read(lazy)[index]
    shape = lazy.shape
    torch.empty(shape, device="meta")[index]  # PyTorch's own errors, before anything is read.
    items, rest = list(index), [slice(None)] * (len(shape) - len(index) + index.count(Ellipsis))
    at = items.index(Ellipsis) if Ellipsis in items else len(items)
    items[at : at + 1] = rest
    bounds, within = [], []
    for item, length in zip(items, shape):
        chosen = range(length)[item if isinstance(item, slice) else slice(item, item + 1 or None)]
        bounds.append((chosen[0], chosen[-1] + 1) if chosen else (0, 0))
        within.append(slice(None, None, chosen.step) if isinstance(item, slice) else 0)
    return read(lazy.crop(bounds))[tuple(within)]
