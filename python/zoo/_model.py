"""An opened checkpoint."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from . import _native
from ._errors import warn
from ._options import Json, Keywords, Path, Reading, as_json

if TYPE_CHECKING:
    from typing import Unpack

    import torch


class Model(Mapping[str, "torch.Tensor"]):
    """A checkpoint of any format: tensors under their Hugging Face names, quantized ones as their values.

    `config` is its config.json, and `quantization_config` that block of it, if the model is quantized.
    """

    def __init__(self, source: Path, origin: Path | None = None, **options: Unpack[Reading]) -> None:
        keywords = Keywords({**options, "origin": origin})
        request = as_json(keywords.source(source))
        keywords.end()
        self._source = os.fspath(source)
        self._native = _native.Model(request)
        self._tensors = dict(self._native.tensors())
        config, block = self._native.config()
        self.config: Json = json.loads(config)
        self.quantization_config: Json | None = json.loads(block) if block else None
        warn(self._native.warnings())

    def __getitem__(self, key: str | tuple[Any, ...]) -> torch.Tensor:
        """A tensor on the CPU. A large one is read when it is first used, so a slice reads only its bytes.

        `model[name, 2:4]` is `model[name][2:4]`.
        """
        name, *index = key if isinstance(key, tuple) else (key,)
        lazy = self._tensors[name]
        from . import _unread

        return _unread.read_slice(lazy, tuple(index)) if index else _unread.tensor_of(lazy)

    def shape(self, name: str) -> tuple[int, ...]:
        """Reads nothing, and needs no PyTorch."""
        return tuple(self._tensors[name].shape)

    def dtype(self, name: str) -> str:
        """As PyTorch calls it, such as "bfloat16". Reads nothing, and needs no PyTorch."""
        return self._tensors[name].dtype

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    # A mapping's own would read and compare every tensor.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"<zoo.Model {self._source!r}: {self.config.get('model_type')}, {len(self)} tensors>"


def open(source: Path, origin: Path | None = None, **options: Unpack[Reading]) -> Model:
    """Opens a folder or a Hub id, and reads no weights.

    `origin` is the Hugging Face model that a trainer's checkpoint came from. One that zoo wrote needs none.
    """
    return Model(source, origin, **options)
