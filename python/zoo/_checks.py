"""The calls that check. A difference or damage is a result; an `Error` means that there is no answer."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from . import _native
from ._options import Device, Json, Keywords, Path, Result, Trainer, Working, as_json

if TYPE_CHECKING:
    from typing import Unpack

VERIFY_FIELDS = """
    weights_only strict exact trainer seq_len seed text tolerance max_kl weight_tolerance device precision
    server server_model server_timeout
""".split()


class Verifying(Working, total=False):
    weights_only: bool
    strict: bool
    exact: bool
    trainer: Trainer
    seq_len: int
    seed: int
    text: str
    tolerance: float
    max_kl: float
    weight_tolerance: float
    device: Device
    precision: Literal["f32", "bf16"]
    lora: Path | Sequence[Path]
    lora_scale: float | Sequence[float]
    server: str
    server_model: str
    server_timeout: float


class Digesting(Working, total=False):
    logits: bool
    stored: bool
    device: Device


class Verification(Result):
    """What `verify` found. It is true if it `passed`."""

    summary: str
    not_proved: list[Json]

    @property
    def passed(self) -> bool:
        return bool(self.verdict == "PASS")

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<zoo.Verification {self.verdict}: {self.summary}>"


class DigestList(Result):
    """A digest of the model, and one of each tensor. `str` gives the text that `check_digest` reads."""

    digest: str | None
    tensors: dict[str, Json]

    def __init__(self, fields: Json, text: str) -> None:
        super().__init__(fields)
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DigestList) and self.json == other.json

    def __repr__(self) -> str:
        return f"<zoo.DigestList {self.digest}>"


class DigestCheck(Result):
    """How a checkpoint differs from a saved list. It is true if it `passed`."""

    def __init__(self, passed: bool, fields: Json) -> None:
        super().__init__(fields)
        self.passed = passed

    def __bool__(self) -> bool:
        return self.passed


def verify(a: Path, b: Path | None = None, **options: Unpack[Verifying]) -> Verification:
    """Checks that `a` is sound, or that `a` and `b` are the same model."""
    keywords = Keywords(options)
    request = keywords.fields(*VERIFY_FIELDS)
    request |= {"a": keywords.source(a), "b": b, "adapters": keywords.adapters(), "part": keywords.part()}
    return Verification(json.loads(_native.verify(as_json(request), keywords.end())))


def digest(source: Path, **options: Unpack[Digesting]) -> DigestList:
    """Digests the weights. The same model gives the same list in any format."""
    keywords = Keywords(options)
    fields, text = _native.digest(digest_request(source, keywords), keywords.end())
    return DigestList(json.loads(fields), text)


def check_digest(source: Path, file: Path, **options: Unpack[Digesting]) -> DigestCheck:
    """Compares a checkpoint with the list in a file."""
    keywords = Keywords(options)
    return DigestCheck(
        *json.loads(_native.check_digest(digest_request(source, keywords), file, keywords.end()))
    )


def digest_request(source: Path, keywords: Keywords) -> str:
    request = keywords.fields("logits", "stored", "device")
    return as_json(dict(request, source=keywords.source(source), part=keywords.part()))
