"""The GPU kernels of KDA and Mamba-2 that Megatron calls, in plain PyTorch.

The recurrences are transformers' own. Megatron's code around them cuts, scales and orders their inputs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.falcon_h1.modeling_falcon_h1 import causal_conv1d_fn, mamba2_chunk_scan
from transformers.models.glm5_next.modeling_glm5_next import recurrent_kimi_delta_attention


def chunk_kda(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
    use_qk_l2norm_in_kernel: bool,
    **_options: Any,
) -> Any:
    rate, g = A_log.exp()[:, None], g + dt_bias.view(g.shape[-2:])
    g = -rate * functional.softplus(g) if lower_bound is None else lower_bound * torch.sigmoid(rate * g)
    return recurrent_kimi_delta_attention(q, k, v, g, beta, None, False, use_qk_l2norm_in_kernel)


def rms_norm_gated(
    x: Tensor, gate: Tensor, weight: Tensor, _bias: None, *, activation: str, eps: float
) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, eps) * getattr(functional, activation)(gate)


def mamba_split_conv1d_scan_combined(
    rows: Tensor,
    taps: Tensor,
    taps_bias: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    *,
    D: Tensor,
    chunk_size: int,
    activation: str,
    headdim: int,
    ngroups: int,
    **_options: Any,
) -> Tensor:
    inner = len(A) * headdim
    shared = (len(taps) - inner) // 2
    z, mixed, dt = rows.split([inner, len(taps), len(A)], dim=-1)
    x, b, c = causal_conv1d_fn(mixed.mT, taps, taps_bias, activation).mT.split(
        [inner, shared, shared], dim=-1
    )
    x, b, c = x.unflatten(-1, (-1, headdim)), b.unflatten(-1, (ngroups, -1)), c.unflatten(-1, (ngroups, -1))
    y = mamba2_chunk_scan(x, dt, A, b, c, chunk_size, D=D, dt_bias=dt_bias, dt_softplus=True)
    return y.flatten(-2) * functional.silu(z)


BY_MODULE: dict[str, dict[str, Any]] = {
    "core.ssm.gated_delta_net.kda": dict(
        HAVE_FLA=True, HAVE_FLA_KDA=True, chunk_kda=chunk_kda, rms_norm_gated=rms_norm_gated
    ),
    "core.ssm.mamba_mixer": dict(mamba_split_conv1d_scan_combined=mamba_split_conv1d_scan_combined),
}
