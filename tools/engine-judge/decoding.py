"""The values of a quantized weight, from the parameters that an engine's loader filled.

vLLM and SGLang name these alike. Experts have them twice, after the prefixes `w13_` and `w2_`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# Above the rounding of bf16, and far below that of any quantization.
TOLERANCE = 0.01


def nibbles(packed: Tensor) -> Tensor:
    shifts = range(0, 8 * packed.element_size(), 4)
    return torch.stack([(packed >> shift) & 15 for shift in shifts], -1).flatten(-2)


def over_groups(scale: Tensor, codes: Tensor) -> Tensor:
    """A scale for each group of columns, repeated for each column. A byte is a power of two."""
    values = 2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    return values.repeat_interleave(codes.shape[-1] // scale.shape[-1], -1)


def over_parts(scale: Tensor, codes: Tensor, widths: list[int] | None) -> Tensor:
    """A scale for each fused part, such as q, k and v, repeated for each row."""
    scale = scale.float().reshape(*codes.shape[:-2], -1)
    if widths and len(widths) == scale.shape[-1]:
        return scale.repeat_interleave(torch.tensor(widths), -1)[..., None]
    return scale.repeat_interleave(codes.shape[-2] // scale.shape[-1], -1)[..., None]


def over_blocks(scale: Tensor, codes: Tensor, block: list[int]) -> Tensor:
    scale = scale.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return scale[..., : codes.shape[-2], : codes.shape[-1]]


def decode(layer: Any, prefix: str = "") -> Tensor:
    """In float32, rounded to bf16 as zoo reads a quantized weight."""

    def first(*names: str) -> Any:
        found = (getattr(layer, prefix + name, None) for name in names)
        parameter = next((it for it in found if it is not None), None)
        # SGLang keeps the INT4 weights of experts transposed.
        is_transposed = getattr(parameter, "is_transposed", False)
        return parameter.mT if parameter is not None and is_transposed else parameter

    codes, scale = first("weight_packed", "weight"), first("weight_scale", "weight_scale_inv")
    widths = getattr(layer, "logical_widths", None)
    if scale is None:
        return codes.float()
    if codes.dtype == torch.int32:
        codes, zero = nibbles(codes), first("weight_zero_point")
        if zero is not None:
            zero = over_groups(nibbles(zero.mT).mT[..., : codes.shape[-2], :], codes)
        values = (codes - (8 if zero is None else zero)) * over_groups(scale, codes)
    elif codes.dtype == torch.uint8:
        codes = E2M1[nibbles(codes).long()]
        scales = over_groups(scale, codes)
        if (divisor := first("weight_global_scale")) is not None:
            scales = scales / over_parts(divisor, codes, widths)
        values = codes * scales
    elif scale.ndim != codes.ndim:
        values = codes.float() * over_parts(scale, codes, widths)
    elif scale.dtype != torch.uint8 and (block := block_of(layer)):
        values = codes.float() * over_blocks(scale, codes, block)
    else:
        values = codes.float() * over_groups(scale, codes)
    return values.bfloat16().float()


def block_of(layer: Any) -> list[int] | None:
    """The block size of FP8, wherever the engine keeps it."""
    method = getattr(layer, "quant_method", None)
    holders = [layer, getattr(layer, "scheme", None), method, getattr(method, "quant_config", None)]
    sizes = (getattr(holder, "weight_block_size", None) for holder in holders)
    return next((size for size in sizes if size), None)


def differs(have: Tensor, want: Tensor) -> bool:
    """Whether any row is off. An engine may pad `have`."""
    if have.ndim != want.ndim or any(
        ours < theirs for ours, theirs in zip(have.shape, want.shape, strict=True)
    ):
        return True
    have, want = have[tuple(map(slice, want.shape))].float(), want.float()
    return not bool(((have - want).norm(dim=-1) <= TOLERANCE * want.norm(dim=-1)).all())


def differing(model: Any, plain: Any, skip: list[str]) -> list[str]:
    """The parameters of `plain`, but for those of `skip`, that have other values in the quantized `model`."""
    modules, names = dict(model.named_modules(remove_duplicate=False)), []
    for name, want in plain.named_parameters():
        if name in skip or want.is_meta or not want.numel():
            continue
        path, _, leaf = name.rpartition(".")
        if path not in modules and path.endswith("qkv_proj"):  # A model may join only plain projections.
            have = torch.cat([decode(modules[path.replace("qkv_", f"{part}_")]) for part in "qkv"])
        elif leaf in ("weight", "w13_weight", "w2_weight"):
            have = decode(modules[path], leaf.removesuffix("weight"))
        else:
            have = getattr(modules[path], leaf, None)
        if have is None or differs(have, want):
            names.append(name)
    return names
