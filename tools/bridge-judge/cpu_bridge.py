"""Import Megatron-Bridge on a machine with no GPU and no Transformer Engine (TE).

Import this module before anything from `megatron`. No file of either package is changed.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import logging
import sys
import types
from pathlib import Path
from typing import Any

import absent_packages

sys.path.append(str(Path(__file__).resolve().parent.parent / "judge"))
from cpu_ranks import run_ranks  # noqa: E402 - it hides the GPUs, so it comes before torch.

# isort: split
import torch  # noqa: E402

__all__ = ["TorchOnCpu", "run_ranks"]

TE_MODULE = "megatron.core.extensions.transformer_engine"


class _Unfinished(torch.nn.Module):
    pass


# Megatron's layer specs take these classes while it is being imported, when the layers that they are to be
# made of do not exist yet. So they start empty, and get their bases afterwards.
TE_CLASSES = {
    name: type(name, (_Unfinished,), {"__module__": TE_MODULE})
    for name in (
        "TEColumnParallelLinear",
        "TEDotProductAttention",
        "TELMHeadColumnParallelLinear",
        "TELayerNormColumnParallelLinear",
        "TELinear",
        "TENorm",
        "TERowParallelLinear",
    )
}


class _TeLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        vars(module).update(TE_CLASSES)


class _TeFinder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == TE_MODULE else None
        if spec and spec.origin:
            spec.loader = _TeLoader(name, spec.origin)
        return spec


class TorchOnCpu:
    """`torch`, for a module that calls `torch.device("cuda", index)`."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *_: torch.device("cpu")) if name == "device" else getattr(torch, name)


def _set(module: str, **values: Any) -> None:
    vars(importlib.import_module(f"megatron.{module}")).update(values)


def _supply_te_layers() -> None:
    te_layers = importlib.import_module("te_layers")
    for name, layer in te_layers.BY_TE_NAME.items():
        TE_CLASSES[name].__bases__ = (layer,)
    te_layers.give_experts_grouped_names()
    _set("core.models.backends", require=lambda *_a, **_k: None)
    _set("core.transformer.transformer_block", LayerNormImpl=TE_CLASSES["TENorm"])  # The final norm.
    _set("core.transformer.moe.moe_layer", HAVE_TE=True)  # For latent MoE.
    _set(
        "core.extensions.transformer_engine_spec_provider",
        is_te_min_version=lambda *_a, **_k: True,
        TEColumnParallelGroupedLinear=None,  # Megatron then builds SequentialMLP.
    )


def _fill_names_left_empty() -> None:
    """Without TE, modules bind its names to None, and then build them or pass them to `isinstance`."""
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            vars(module).update({n: c for n, c in TE_CLASSES.items() if vars(module).get(n, c) is None})
    for name in ("multi_latent_attention", "experimental_attention_variant.absorbed_mla"):
        names = vars(importlib.import_module(f"megatron.core.transformer.{name}"))
        names.update(TE_CLASSES)
        for unused in [n for n, v in names.items() if v is None and n.startswith(("TE", "Linear"))]:
            names[unused] = type(unused, (), {})
        names["QuantizedTensor"] = type("QuantizedTensor", (), {})


def _replace_kernels() -> None:
    torch.cuda.set_device = lambda *_: None
    torch.cuda.is_current_stream_capturing = lambda: False
    _set("core.models.common.embeddings.rotary_pos_embedding", torch=TorchOnCpu())
    _set("core.ssm.gated_delta_net.common", HAVE_FLA=True)  # Its deterministic mode is plain PyTorch.
    # The Hadamard kernel turns both sides of a dot product alike, so leaving it out changes no score.
    _set("core.transformer.experimental_attention_variant.csa", rotate_activation=lambda x: x)
    for module, kernels in importlib.import_module("recurrent_kernels").BY_MODULE.items():
        _set(module, **kernels)
    gated_norm = importlib.import_module("te_layers").ExtendedRMSNorm
    _set("core.ssm.mamba_mixer", HAVE_MAMBA_SSM=True, ExtendedRMSNorm=gated_norm)


def _import_bridge() -> None:
    sys.meta_path.insert(0, _TeFinder())
    # These look for optional packages, and must find them missing.
    for name in ("megatron.core.models.gpt", "transformers.modeling_utils", "peft"):
        importlib.import_module(name)
    _supply_te_layers()
    _replace_kernels()
    absent_packages.install()
    importlib.import_module("megatron.bridge.training.checkpointing")
    _fill_names_left_empty()
    _set("bridge.models.minimax_m2.minimax_m2_bridge", torch=TorchOnCpu())
    _set("bridge.models.qwen_omni.qwen3_omni_provider", HAVE_TE=True)  # It would build layers of other keys.


logging.disable(logging.WARNING)
_import_bridge()
