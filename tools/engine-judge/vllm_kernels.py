"""Plain PyTorch in place of vLLM's kernels, which its wheel lacks for a CPU. Every patch of vLLM is here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.oracle import fp8, int8, int_wna16, mxfp4, mxfp8, nvfp4, unquantized
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from decoding import decode

CACHE: dict[str, tuple[Tensor, Tensor]] = {}  # Each layer's keys and values, which a later one may share.


class NoKernel:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def replace_everywhere(function: Any, replacement: Any) -> None:
    attribute = function.__name__
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm") and vars(module).get(attribute) is function:
            setattr(module, attribute, replacement)


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def dense(layer: Any, init: Any, *args: Any, **kwargs: Any) -> None:
    init(layer, *args, **kwargs | dict(use_sparse=False))


def one_group(router: Any, init: Any, **kwargs: Any) -> None:
    """The CPU's router adds the selection bias only among groups, where a GPU's always does."""
    if kwargs["e_score_correction_bias"] is not None and not kwargs["use_grouped_topk"]:
        kwargs |= dict(use_grouped_topk=True, num_expert_group=1, topk_group=1)
    init(router, **kwargs)


def choose_no_kernels() -> None:
    """Lets vLLM build its layers. Call it once, before any model."""
    # MiniMax-M3's module imports these, which need CUTLASS.
    for module in ("index_decode_score", "dense_gemm1_mxfp8"):
        sys.modules[f"vllm.models.minimax_m3.nvidia.ops.{module}"] = MagicMock(
            can_fuse_gemm1=returning(False)
        )
    CpuPlatform.check_and_update_config = staticmethod(
        returning(None)
    )  # It sets up the CPU's kernels and workers.
    registry._run_in_subprocess = lambda inspect: inspect()  # There is no CUDA to keep clean.
    torch.ops._C.gelu_quick = None  # A tower looks this kernel up as it is built.
    # The kernel for an FP8 cache needs AVX-512, but is never called. The inherited check lists the types.
    del CPUAttentionBackend.supports_kv_cache_dtype
    # Sparse attention has no CPU backend. Its indexer is still built and loaded.
    MLAAttention.__init__ = partialmethod(dense, MLAAttention.__init__)
    CPURouter.__init__ = partialmethod(one_group, CPURouter.__init__)
    replace_everywhere(kernels.choose_mp_linear_kernel, returning(NoKernel))
    for scheme in ["fp8", "int8", "mxfp4", "mxfp8", "nvfp4"]:
        replace_everywhere(getattr(kernels, f"init_{scheme}_linear_kernel"), NoKernel)
    experts = MagicMock(__name__="Reference", **{"is_monolithic.return_value": False})
    for select, backend in [
        (fp8.select_fp8_moe_backend, fp8.Fp8MoeBackend.TRITON),
        (int8.select_int8_moe_backend, int8.Int8MoeBackend.TRITON),
        # Most GPUs get Marlin for INT4, so its limits on shapes apply.
        (int_wna16.select_wna16_moe_backend, int_wna16.WNA16MoEBackend.MARLIN),
        (mxfp4.select_mxfp4_moe_backend, mxfp4.Mxfp4MoeBackend.EMULATION),
        (mxfp8.select_mxfp8_moe_backend, fp8.Fp8MoeBackend.MARLIN),
        (nvfp4.select_nvfp4_moe_backend, nvfp4.NvFp4MoeBackend.MARLIN),
        (unquantized.select_unquantized_moe_backend, unquantized.UnquantizedMoeBackend.TRITON),
    ]:
        replace_everywhere(select, returning((backend, experts)))


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, sinks: Tensor | None, cap: float = 0
) -> Tensor:
    """Causal attention. Each input is [tokens, heads, size]."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    behind = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    scores = scores.masked_fill((behind < 0) | (behind >= (window or len(q))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v).flatten(1)


def attention(layer: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q = q.reshape(len(q), layer.num_heads, -1)
    k, v = CACHE[layer.layer_name] = CACHE.get(layer.kv_sharing_target_layer_name, (k, v))
    k, v = (t.reshape(len(t), layer.num_kv_heads, -1) for t in (k, v))
    sinks, cap = getattr(layer.impl, "sinks", None), getattr(layer.impl, "logits_soft_cap", 0)
    return attend(q, k, v, layer.impl.scale, layer.sliding_window, sinks, cap)


def latent_attention(layer: Any, q: Tensor, latent: Tensor, k_rope: Tensor, **kwargs: Any) -> Tensor:
    heads = layer.kv_b_proj(latent)[0].view(len(q), layer.num_heads, -1)
    k, v = heads.split([layer.qk_nope_head_dim, layer.v_head_dim], -1)
    k = torch.cat([k, k_rope.expand(-1, layer.num_heads, -1)], -1)
    return attend(q, k, v, layer.scale, None, None)


def experts(layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **kwargs: Any) -> Tensor:
    weights = {name: decode(layer, f"{name}_") for name in ("w13", "w2")}

    def linear(x: Tensor, name: str, expert: int) -> Tensor:
        bias = getattr(layer, f"{name}_bias", None)
        return F.linear(x, weights[name][expert], None if bias is None else bias[expert].float())

    out = torch.zeros_like(x)
    for expert in topk_ids.unique().tolist():
        share = (topk_weights * (topk_ids == expert)).sum(-1, keepdim=True)
        on_input = layer.apply_router_weight_on_input
        hidden = linear(x * share if on_input else x, "w13", expert)
        if "oai" in str(layer.activation).lower():
            gate, up = hidden[:, ::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
            hidden = (up + 1) * gate * torch.sigmoid(1.702 * gate)
        elif "gelu_tanh" in str(layer.activation).lower():
            gate, up = hidden.chunk(2, -1)
            hidden = F.gelu(gate, approximate="tanh") * up
        elif "relu2" in str(layer.activation).lower():
            hidden = hidden.relu().square()
        else:
            gate, up = hidden.chunk(2, -1)
            hidden = F.silu(gate) * up
        out += linear(hidden, "w2", expert) * (share != 0 if on_input else share)
    return out


def delta_rule(layer: Any, qkv: Tensor, b: Tensor, a: Tensor, out: Tensor) -> None:
    """Gated DeltaNet's convolution and recurrence. `out` is [tokens, heads, size]."""
    heads = out.shape[1]

    def unit_heads(t: Tensor) -> Tensor:
        t = t.reshape(len(t), -1, layer.head_k_dim)
        t = t * (t.square().sum(-1, True) + 1e-6).rsqrt()
        return t.repeat_interleave(heads // t.shape[1], 1)

    kernel = layer.conv1d.weight.reshape(qkv.shape[-1], 1, -1)
    qkv = F.silu(F.conv1d(F.pad(qkv.T, (kernel.shape[-1] - 1, 0)), kernel, groups=len(kernel))).T
    q, k, v = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    q, k, v = unit_heads(q), unit_heads(k), v.reshape(out.shape)
    decay = (-layer.A_log.exp() * F.softplus(a + layer.dt_bias)).exp()
    state = torch.zeros(heads, layer.head_k_dim, layer.head_v_dim)
    for t in range(len(out)):
        state = state * decay[t, :, None, None]
        change = (v[t] - (state * k[t, :, :, None]).sum(1)) * b[t, :, None].sigmoid()
        state = state + k[t, :, :, None] * change[:, None]
        out[t] = (state * q[t, :, :, None]).sum(1) * layer.head_k_dim**-0.5


def channel_delta_rule(
    layer: Any, qkv_proj_states: Tensor, g1: Tensor, beta: Tensor, core_attn_out: Tensor, **kwargs: Any
) -> None:
    """KDA's convolution and recurrence. The last three are [1, tokens, heads, ...]."""
    kernel, out = layer.conv1d.weight.reshape(qkv_proj_states.shape[-1], 1, -1), core_attn_out[0]
    qkv = F.silu(F.conv1d(F.pad(qkv_proj_states.T, (kernel.shape[-1] - 1, 0)), kernel, groups=len(kernel))).T
    q, k, v = qkv.reshape(len(out), 3, *out.shape[1:]).unbind(1)
    q, k = (t * (t.square().sum(-1, True) + 1e-6).rsqrt() for t in (q, k))
    rates = layer.A_log.reshape(-1, 1).exp() * (g1[0] + layer.dt_bias.reshape(out.shape[1:]))
    decay, state = (layer.kda_lower_bound * rates.sigmoid()).exp(), torch.zeros(*out.shape[1:], out.shape[2])
    for t in range(len(out)):
        state = state * decay[t, :, :, None]
        change = (v[t] - (state * k[t, :, :, None]).sum(1)) * beta[0, t, :, None].sigmoid()
        state = state + k[t, :, :, None] * change[:, None]
        out[t] = (state * q[t, :, :, None]).sum(1) * out.shape[2] ** -0.5


class TorchInFp32:
    """`torch`, for vLLM's plain hyper-connections, which insist on bf16."""

    def __getattr__(self, name: str) -> Any:
        return torch.float32 if name == "bfloat16" else getattr(torch, name)


def plain_hyper_connection(op: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM's plain form leaves out the norm that its kernels apply to the last result."""
    result = op.forward_native(*args, **kwargs)
    if (weight := kwargs.get("norm_weight")) is None:
        return result
    return *result[:-1], F.rms_norm(result[-1], weight.shape, weight, kwargs["norm_eps"])


def state_space(layer: Any, projected: Tensor, out: Tensor) -> None:
    """Mamba-2's convolution and recurrence. `out` is [tokens, heads * size]."""
    heads, inner, kernel = layer.num_heads, out.shape[1], layer.conv1d.weight
    mixed, dt = projected[:, -heads - len(kernel) : -heads], projected[:, -heads:]
    padded = F.pad(mixed.T, (kernel.shape[-1] - 1, 0))
    mixed = F.silu(F.conv1d(padded, kernel, layer.conv1d.bias, groups=len(kernel))).T
    x, step = mixed[:, :inner].reshape(len(out), heads, -1, 1), F.softplus(dt + layer.dt_bias)
    shared = mixed[:, inner:].reshape(len(out), 2, layer.n_groups, 1, -1)
    b, c = shared.repeat_interleave(heads // layer.n_groups, 2).unbind(1)
    state = torch.zeros(heads, layer.head_dim, layer.ssm_state_size)
    for t in range(len(out)):
        state = state * (step[t] * layer.A).exp()[:, None, None] + step[t, :, None, None] * x[t] * b[t]
        out[t] = ((state * c[t]).sum(-1) + layer.D[:, None] * x[t, ..., 0]).flatten()


def product(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x.float(), decode(layer), bias)


def use_reference_kernels(model: Any, config: Any) -> None:
    """Lets a loaded model run."""
    Attention.forward = attention
    MLAAttention.forward = latent_attention
    RoutedExperts.forward_modular = experts
    RoutedExperts._ensure_moe_quant_config_init = returning(None)
    layers = config.compilation_config.static_forward_context
    torch.ops.vllm.cpu_gdn_attention_core = lambda qkv, b, a, out, name: delta_rule(
        layers[getattr(name, "value", name)], qkv, b, a, out
    )
    torch.ops.vllm.mamba_mixer2 = lambda projected, out, name: state_space(
        layers[getattr(name, "value", name)], projected, out
    )
    for module in model.modules():
        if isinstance(module, (LinearBase, VocabParallelEmbedding)):
            module.quant_method.apply = product
        if type(module).__name__.startswith("MHC"):
            module._forward_method = partial(plain_hyper_connection, module)
            vars(sys.modules["vllm.model_executor.kernels.mhc.torch"])["torch"] = TorchInFp32()
        if getattr(module, "fuse_qkv_rmsnorm", False):
            module.fuse_qkv_rmsnorm = False
        if hasattr(module, "in_proj_qkvbfg_a"):
            module._forward = partial(channel_delta_rule, module)
        if getattr(module, "is_sparse", False) is True:
            module.is_sparse = False  # The same result, while an indexer may pick every token.
