"""Reads lazy tensors into PyTorch's memory."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from . import _native
from ._native import Lazy

# Each of the two pinned buffers through which a GPU is filled.
STAGE_BYTES = 64 << 20


def dtype_of(lazy: Lazy) -> torch.dtype:
    return getattr(torch, lazy.dtype)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bytes_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def read(lazy: Lazy) -> torch.Tensor:
    tensor = torch.empty(lazy.shape, dtype=dtype_of(lazy), device="cpu")
    fill([(lazy, tensor)])
    return tensor


@torch.no_grad()
def fill(pairs: Iterable[tuple[Lazy, torch.Tensor]], threads: int | None = None) -> None:
    """Overwrites each tensor with the values of a lazy one of its shape."""
    on_host: list[tuple[Lazy, torch.Tensor]] = []
    on_gpu: list[tuple[Lazy, torch.Tensor]] = []
    for lazy, tensor in pairs:
        if list(tensor.shape) != lazy.shape:
            raise ValueError(f"{lazy.shape} does not fit {list(tensor.shape)}")
        # A subclass, such as Transformer Engine's FP8 tensor, has no plain memory.
        is_plain = type(tensor) is torch.Tensor and tensor.is_contiguous()
        if not is_plain or tensor.device.type not in ("cpu", "cuda"):
            tensor.copy_(read(lazy))
        else:
            (on_gpu if tensor.is_cuda else on_host).append((lazy.cast(name_of(tensor.dtype)), tensor))
    _native.fill([(lazy, 0, it.data_ptr(), bytes_of(it)) for lazy, it in on_host], (threads, None))
    if on_gpu:
        fill_through_stages(on_gpu, threads)


def fill_through_stages(pairs: list[tuple[Lazy, torch.Tensor]], threads: int | None) -> None:
    """Reads into one pinned buffer while the other is on its way."""
    stages = [torch.empty(STAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True) for _ in range(2)]
    sent: list[list[torch.cuda.Event]] = [[], []]
    for turn, load in enumerate(stage_loads(pairs)):
        stage = stages[turn % 2]
        for event in sent[turn % 2]:
            event.synchronize()
        reads = [(lazy, first, stage.data_ptr() + at, len(to)) for lazy, first, at, to in load]
        _native.fill(reads, (threads, None))
        for _, _, at, to in load:
            to.copy_(stage[at : at + len(to)], non_blocking=True)
        devices = {to.device for *_, to in load}
        sent[turn % 2] = [torch.cuda.current_stream(device).record_event() for device in devices]
    for event in sent[0] + sent[1]:
        event.synchronize()


def stage_loads(pairs: list[tuple[Lazy, torch.Tensor]]) -> list[list[tuple[Lazy, int, int, torch.Tensor]]]:
    """For each filling of a buffer: a tensor, its first element, the place there, and the bytes to fill."""
    loads: list[list[tuple[Lazy, int, int, torch.Tensor]]] = []
    at = STAGE_BYTES
    for lazy, tensor in pairs:
        to, done = tensor.view(-1).view(torch.uint8), 0
        while done < len(to):
            if at == STAGE_BYTES:
                loads.append([])
                at = 0
            part = to[done : done + STAGE_BYTES - at]
            loads[-1].append((lazy, done // tensor.element_size(), at, part))
            done += len(part)
            at += -(-len(part) // 64) * 64
    return loads
