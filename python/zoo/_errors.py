"""The exception and the warning."""

from __future__ import annotations

import warnings
from collections.abc import Iterable


class Error(Exception):
    """zoo could not do it. `hint` is the way out, and `is_damage` says whether a checkpoint is at fault."""

    __module__ = "zoo"

    def __init__(self, message: str, hint: str | None = None, is_damage: bool = False) -> None:
        super().__init__(message, hint, is_damage)
        self.message, self.hint, self.is_damage = message, hint, is_damage

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class ModelWarning(UserWarning):
    """Something that may make a result other than what was meant, such as an unknown setting."""

    __module__ = "zoo"


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, ModelWarning, stacklevel=3)


def some_of(names: Iterable[str]) -> str:
    """A few of many names, for a message."""
    names = sorted(names)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
