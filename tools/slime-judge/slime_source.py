"""Imports slime's own code from a checkout, without the training stack that its packages import."""

from __future__ import annotations

import argparse
import functools
import importlib
import sys
import types
from pathlib import Path
from typing import Any
from unittest import mock

import torch

MEGATRON = "slime.backends.megatron_utils"
RECEIVER = "python/sglang/srt/weight_sync/local_checkpoint.py"


def _bare_packages(checkout: Path) -> None:
    for name in ("slime", "slime.utils", "slime.backends", MEGATRON, f"{MEGATRON}.update_weight"):
        package = sys.modules.setdefault(name, types.ModuleType(name))
        package.__path__ = [str(checkout.joinpath(*name.split(".")))]


@functools.cache
def converter(checkout: Path) -> Any:
    """The module of `convert_to_hf`. On a GPU, this compiles slime's INT4 kernel."""
    _bare_packages(checkout)
    # SGLang's functions are for Blackwell's scales.
    absent = ["quant_weight_ue8m0", "should_deepgemm_weight_requant_ue8m0", "transform_scale_ue8m0"]
    sys.modules[f"{MEGATRON}.sglang"] = mock.Mock(**dict.fromkeys(absent))
    if torch.cuda.is_available():
        from torch.utils.cpp_extension import load

        name = "fake_int4_quant_cuda"
        source = checkout.joinpath(*MEGATRON.split("."), "kernels", "int4_qat", f"{name}.cu")
        flags = ["-O3", "--expt-relaxed-constexpr"]
        sys.modules[name] = load(name, [str(source)], extra_cuda_cflags=flags)
    return importlib.import_module(f"{MEGATRON}.megatron_to_hf")


def arguments(folder: Path, config: dict[str, Any]) -> argparse.Namespace:
    """What `convert_to_hf` reads of a run's arguments."""
    text = config.get("text_config", config)
    return argparse.Namespace(
        hf_checkpoint=str(folder),
        hidden_size=text["hidden_size"],
        kv_channels=text.get("head_dim"),
        num_attention_heads=text["num_attention_heads"],
        num_layers=text["num_hidden_layers"],
        num_query_groups=text["num_key_value_heads"],
        q_lora_rank=text.get("q_lora_rank"),
        vocab_size=text["vocab_size"],
    )


def receiver(checkout: Path) -> Any:
    """The module that slime's patch adds to SGLang. Its `pull` applies deltas."""
    patch = (checkout / "docker/patch/latest/sglang-pull_weights.patch").read_text()
    lines = patch.split(f"+++ b/{RECEIVER}\n")[1].split("\ndiff --git")[0].splitlines()
    module = types.ModuleType("local_checkpoint")
    exec("\n".join(line[1:] for line in lines if line.startswith("+")), vars(module))
    return module


def publish(checkout: Path, old: Path, new: dict[str, torch.Tensor], folder: Path, **choices: Any) -> None:
    """slime's sender writes one delta. `choices` are its attributes, such as `delta_encoding`."""
    _bare_packages(checkout)
    stand_ins: dict[str, Any] = {
        name: mock.Mock() for name in ("ray", "ray.actor", "megatron", "megatron.core")
    }
    stand_ins["slime.utils.distributed_utils"] = mock.Mock(get_gloo_group=lambda: None)
    parent = mock.Mock(UpdateWeightFromDistributed=object)
    stand_ins[f"{MEGATRON}.update_weight.update_weight_from_distributed"] = parent
    with mock.patch.dict(sys.modules, stand_ins):
        module = importlib.import_module(f"{MEGATRON}.update_weight.update_weight_from_disk_delta")
    sender, read = object.__new__(module.UpdateWeightFromDiskDelta), module.make_tensor_reader(str(old))
    vars(sender).update(choices, delta_dir=str(folder), _is_pp_src_rank=True, _iter_hf_tensors=new.items)
    sender._snapshot = {name: read(name) for name in new}
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        sender._publish()
    finally:
        torch.distributed.destroy_process_group()
