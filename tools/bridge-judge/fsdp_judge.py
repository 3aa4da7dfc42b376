#!/usr/bin/env python3
"""Megatron-FSDP as a judge, on CPU: it shards Bridge's import of a model, which Bridge then saves.

Each line of standard input is a job, `HF OUT` with options, and is answered with `PASS: …` or `FAIL: …`.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from cpu_bridge import TorchOnCpu
from jobs import answer_jobs

# isort: split
import torch
from megatron.bridge import AutoBridge
from megatron.bridge.training import config as training
from megatron.bridge.training.checkpointing import save_checkpoint
from megatron.core.distributed import FullyShardedDataParallel
from megatron.core.distributed.fsdp.src.megatron_fsdp import megatron_fsdp
from megatron.core.transformer.module import Float16Module
from megatron.core.utils import get_model_config, unwrap_model
from torch.distributed import DeviceMesh

from bridge_model import Ranks, build, global_state


def keep_on_cpu() -> None:
    """Megatron-FSDP names CUDA as the device of its meshes and its buffers."""
    real = DeviceMesh.from_group

    def from_group(group: Any, device_type: str, *args: Any, **options: Any) -> DeviceMesh:
        return real(group, "cpu", *args, **options)

    DeviceMesh.from_group = staticmethod(from_group)
    megatron_fsdp.torch = TorchOnCpu()


def on_each_rank(job: argparse.Namespace, ranks: Ranks) -> None:
    keep_on_cpu()
    config, [module] = build(AutoBridge.from_hf_pretrained(job.hf), ranks, torch.bfloat16, weights=True)
    ddp = training.DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        use_distributed_optimizer=True,
        data_parallel_sharding_strategy="optim_grads_params",
    )
    settings, module = get_model_config(module), unwrap_model(module)
    model = FullyShardedDataParallel(
        settings, ddp, Float16Module(settings, module), device=torch.device("cpu")
    )
    checkpoint = training.CheckpointConfig(save=str(job.out), ckpt_format="fsdp_dtensor", async_save=False)
    optimizer = training.OptimizerConfig(use_distributed_optimizer=True)
    save_checkpoint(global_state(config, checkpoint, optimizer, ddp=ddp), [model], None, None, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hf", type=Path)
    parser.add_argument("out", type=Path)
    return answer_jobs(parser, on_each_rank)


if __name__ == "__main__":
    sys.exit(main())
