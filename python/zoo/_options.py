"""Keywords, and how they become the library's requests. Each is named after the command's flag."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Union

from ._errors import Error

Path = Union[str, "os.PathLike[str]"]
Trainer = Literal["megatron", "slime", "miles", "bridge"]
Method = Literal["rtn", "minmax", "mse", "gptq"]
Device = Literal["auto", "cpu", "cuda"]
Json = dict[str, Any]

FLOAT_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "fp16": "f16", "fp32": "f32"}


class Reading(TypedDict, total=False):
    """How to read a source."""

    mapping: Path | Sequence[Path]
    vocab_size: int
    accept: str | Sequence[str]
    glu_rows: Literal["plain", "interleaved"]
    source_trainer: Trainer
    stream: bool


class Working(Reading, total=False):
    """The same, and how much of the machine to use. `max_memory` is in bytes, and `part` is (I, N)."""

    origin: Path | None
    threads: int
    max_memory: int
    part: tuple[int, int]


class Writing(Working, total=False):
    """The same, and what every call that writes takes. `dtype` may be PyTorch's."""

    add_missing: bool
    mtp: Path
    lora: Path | Sequence[Path]
    lora_scale: float | Sequence[float]
    dtype: Any
    max_shard_size: int
    force: bool
    sync: bool
    dry_run: bool


class Sharding(TypedDict, total=False):
    """What a Megatron layout takes beside its trainer and its four sizes. `flags` are those of the run."""

    vision: bool | None
    no_mtp: bool
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    make_vocab_size_divisible_by: int | None
    flags: Sequence[str]


SHARDING_FIELDS = {
    "vision": "vision",
    "no_mtp": "no_mtp",
    "decoder_first_pipeline_num_layers": "first_stage_layers",
    "decoder_last_pipeline_num_layers": "last_stage_layers",
    "make_vocab_size_divisible_by": "vocab_multiple",
    "flags": "flags",
}


def listed(value: Any) -> list[Any]:
    """One value or several, as a list."""
    if value is None:
        return []
    return [value] if isinstance(value, (str, os.PathLike, int, float)) else list(value)


def given(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def as_json(request: Any) -> str:
    return json.dumps(request, default=os.fspath)


class Keywords:
    """The keywords of one call. Each is taken once, and `end` refuses any that is left."""

    def __init__(self, keywords: Mapping[str, Any]) -> None:
        self._left = dict(keywords)

    def take(self, key: str, default: Any = None) -> Any:
        value = self._left.pop(key, None)
        return default if value is None else value

    def fields(self, *keys: str, **renamed: str) -> Json:
        """Those of these keywords that were given, as the request's fields."""
        fields = {key: key for key in keys} | renamed
        return given(**{field: self.take(key) for key, field in fields.items()})

    def source(self, path: Path) -> Json:
        fields = self.fields("origin", "vocab_size", "glu_rows", "stream", source_trainer="trainer")
        return dict(
            fields, path=path, mappings=listed(self.take("mapping")), accept=listed(self.take("accept"))
        )

    def part(self) -> Json | None:
        part = self.take("part")
        return part and {"index": part[0], "count": part[1]}

    def adapters(self) -> list[Json]:
        paths, scales = listed(self.take("lora")), listed(self.take("lora_scale", 1.0))
        if len(scales) not in (1, len(paths)):
            raise Error(
                f"there are {len(scales)} scales for {len(paths)} adapters", "give one, or one for each"
            )
        return [{"path": path, "scale": scales[index % len(scales)]} for index, path in enumerate(paths)]

    def cast(self) -> str | None:
        dtype = self.take("dtype")
        name = str(dtype).removeprefix("torch.")
        return None if dtype is None else FLOAT_TYPES.get(name, name)

    def end(self) -> tuple[int | None, int | None]:
        """The threads and the memory."""
        resources = self.take("threads"), self.take("max_memory")
        if self._left:
            raise TypeError(f"unexpected keyword argument {next(iter(self._left))!r}")
        return resources


class Result:
    """Has the fields of the command's JSON as attributes, and all of them as the dict `json`."""

    def __init__(self, fields: Json) -> None:
        self.json = fields

    def __getattr__(self, field: str) -> Any:
        try:
            return vars(self)["json"][field]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no field {field!r}") from None
