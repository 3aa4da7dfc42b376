"""Quantizes weights where they lie: with zoo's kernels on a GPU, and with its CPU code otherwise."""

from __future__ import annotations

import ctypes
import functools
import json
import math
from collections import deque
from typing import NamedTuple

import torch

from . import _memory, _native
from ._errors import Error, warn
from ._options import Json

Pair = tuple[str, torch.Tensor]
# The matrices of one launch.
MOST_MATRICES = 64


class Part(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    # Among the kernel's results. None for the part that states the weight's shape.
    place: int | None


class Form:
    """What weights share that are encoded alike."""

    def __init__(self, described: Json, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.scheme: str = described["scheme"]
        self.has_kernel = described["kernel"] is not None and dtype != torch.float64
        self.takes_amaxes: bool = described["takes_amaxes"]
        self.parts = [
            Part(getattr(torch, kind), tuple(shape), at) for _, kind, shape, at in described["parts"]
        ]


class Weight(NamedTuple):
    form: Form
    part_names: list[str]


@functools.cache
def gpu_encoders(ordinal: int, dtype: torch.dtype) -> _native.GpuEncoders:
    return _native.GpuEncoders(ordinal, _memory.name_of(dtype))


@functools.cache
def stated_shape(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Kept, since sending even two numbers to a GPU waits for all its work."""
    return torch.tensor(shape, dtype=dtype, device=device)


class Encoders:
    """For one model and one `quantization_config`."""

    def __init__(self, model: _native.Model, options: str) -> None:
        self.native = _native.Quantizer(model, options)
        sets, warnings = self.native.sets()
        warn(warnings)
        self._sets = {name: names for names in sets for name in names}
        self._weights: dict[str, Weight] = {}
        self._forms: dict[str, Form] = {}
        self._alarm: Alarm | None = None

    def shared_sets(self) -> list[list[str]]:
        """The weights that have one scale between them."""
        return [names for name, names in self._sets.items() if len(names) > 1 and name == names[0]]

    def _describe(self, name: str, shape: torch.Size) -> Weight:
        described = json.loads(self.native.describe(name))
        key = str((shape, described["dtype"], described["kernel"], [part[1:] for part in described["parts"]]))
        form = self._forms.setdefault(key, Form(described, getattr(torch, described["dtype"])))
        self._weights[name] = Weight(form, [part[0] for part in described["parts"]])
        return self._weights[name]

    def encode(self, pairs: list[Pair]) -> list[Pair]:
        """The same with each chosen weight as its parts. Weights that share a scale must all be there."""
        weights, batches = {}, dict[tuple[Form, torch.device], list[str]]()
        for name, tensor in pairs:
            if name in self._sets:
                form = (self._weights.get(name) or self._describe(name, tensor.shape)).form
                # An export gives a weight the checkpoint's dtype before it quantizes that.
                weights[name] = (tensor if tensor.dtype is form.dtype else tensor.to(form.dtype)).contiguous()
                batches.setdefault((form, tensor.device), []).append(name)
        parts: dict[str, list[Pair]] = {}
        for (form, device), names in batches.items():
            if device.type == "meta":
                empty = [torch.empty(part.shape, dtype=part.dtype, device=device) for part in form.parts]
                parts |= {name: list(zip(self._weights[name].part_names, empty)) for name in names}
            elif device.type == "cuda" and form.has_kernel and not torch.version.hip:
                with torch.cuda.device(device):
                    for first in range(0, len(names), MOST_MATRICES):
                        parts |= self._on_gpu(form, device, names[first : first + MOST_MATRICES], weights)
            else:
                if device.type != "cpu":
                    warn([f"{form.scheme} has no kernel for {device.type}, so the CPU does the work"])
                for name in names:
                    parts |= {} if name in parts else self._on_host(self._sets[name], weights)
        self.check_finite(wait=False)
        return [pair for name, tensor in pairs for pair in parts.get(name) or ((name, tensor),)]

    def _on_host(self, names: list[str], weights: dict[str, torch.Tensor]) -> dict[str, list[Pair]]:
        held = [weights[name].cpu() for name in names]
        given = [(name, it.data_ptr(), _memory.bytes_of(it)) for name, it in zip(names, held)]
        return {
            name: [(part, _memory.read(lazy).to(weights[name].device)) for part, lazy in parts]
            for name, parts in zip(names, _native.encode(self.native, given))
        }

    def _on_gpu(
        self, form: Form, device: torch.device, names: list[str], weights: dict[str, torch.Tensor]
    ) -> dict[str, list[Pair]]:
        stacks, results = [], [0, 0, 0]
        for dtype, shape, place in form.parts:
            if place is None:
                stacks.append(stated_shape(weights[names[0]].shape, dtype, device).repeat(len(names), 1))
            else:
                stacks.append(torch.empty((len(names), *shape), dtype=dtype, device=device))
                results[place] = stacks[-1].data_ptr()
        amaxes = self._amaxes(names, weights) if form.takes_amaxes else None
        alarm = self._alarm = self._alarm or Alarm()
        stream = torch.cuda.current_stream(device)
        places = 0 if amaxes is None else amaxes.data_ptr(), alarm.address, stream.cuda_stream
        addresses = [weights[name].data_ptr() for name in names]
        encoders = gpu_encoders(device.index, form.dtype)
        _native.launch(
            self.native, encoders, names[0], addresses, results, places, alarm.watch(names, stream)
        )
        each = zip(names, zip(*[stack.unbind() for stack in stacks]))
        return {name: list(zip(self._weights[name].part_names, parts)) for name, parts in each}

    def _amaxes(self, names: list[str], weights: dict[str, torch.Tensor]) -> torch.Tensor:
        members = {member for name in names for member in self._sets[name]}
        own = {member: torch.linalg.vector_norm(weights[member], math.inf) for member in members}
        shared = [functools.reduce(torch.maximum, [own[it] for it in self._sets[name]]) for name in names]
        return torch.stack(shared).float()

    def check_finite(self, wait: bool) -> None:
        """Fails if a kernel has met a NaN. Without `wait`, only finished kernels count."""
        if self._alarm:
            self._alarm.check(wait)


class Alarm:
    """A number in pinned memory, which a kernel sets to that of a weight that is not finite.

    The host can look at it without waiting for the GPU.
    """

    def __init__(self) -> None:
        self._memory = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self.address = self._memory.data_ptr()
        self._number = ctypes.c_uint32.from_address(self.address)
        # The weights of the latest launches. The last has the number `_count`.
        self._names = deque[str](maxlen=1 << 18)
        self._count = 0
        self._streams: set[torch.cuda.Stream] = set()

    def watch(self, names: list[str], stream: torch.cuda.Stream) -> int:
        """Gives these weights numbers, and returns the first."""
        self._streams.add(stream)
        self._names.extend(names)
        self._count = self._count % (1 << 31) + len(names)
        return self._count - len(names) + 1

    def check(self, wait: bool) -> None:
        if wait or self._number.value:
            while self._streams:
                self._streams.pop().synchronize()
        if number := self._number.value:
            self._number.value, back = 0, self._count - number + 1
            name = self._names[-back] if 0 < back <= len(self._names) else "a weight"
            raise Error(f"{name} holds a NaN or an infinity", "do not serve this update", is_damage=True)
