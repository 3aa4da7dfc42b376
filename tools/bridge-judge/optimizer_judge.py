#!/usr/bin/env python3
"""Megatron's distributed optimizer as a judge, on CPU: it trains, saves, and resumes at other sizes.

Each line of standard input is a job, and is answered with a line `PASS: …` or `FAIL: …`.

    train  HF OUT       takes a few steps, and saves OUT/dp_reshardable and OUT/fully_reshardable
    resume HF OUT DIST  resumes from DIST as a run does, and saves what it then holds as OUT/fully_reshardable

With `--not-distributed`, `train` saves only OUT/not_distributed.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from jobs import answer_jobs

# isort: split
import torch
from megatron.bridge import AutoBridge
from megatron.bridge.training import config as training
from megatron.bridge.training.checkpointing import load_checkpoint, save_checkpoint
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.utils import get_model_config

from bridge_model import Ranks, build, global_state

STEPS = 3
BATCH = 8


def pass_for_cuda() -> None:
    """The optimizer takes only parameters whose type is named like `torch.cuda.BFloat16Tensor`."""
    real = torch.Tensor.type

    def named(tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
        result = real(tensor, *args, **options)
        return "torch.cuda." + result.split(".")[-1] if isinstance(result, str) else result

    torch.Tensor.type = named


class Run:
    """A model with its optimizer, its scheduler and Bridge's state."""

    def __init__(self, job: argparse.Namespace, ranks: Ranks) -> None:
        bridge = AutoBridge.from_hf_pretrained(job.hf)
        config, modules = build(bridge, ranks, torch.bfloat16, weights=job.command == "train")
        ddp = training.DistributedDataParallelConfig(
            use_distributed_optimizer=not job.not_distributed,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=job.bucket_size is not None,
            bucket_size=job.bucket_size,
        )
        self.model = [DistributedDataParallel(get_model_config(module), ddp, module) for module in modules]
        adam = training.OptimizerConfig(
            lr=1e-3,
            min_lr=0.0,
            bf16=True,
            params_dtype=torch.bfloat16,
            clip_grad=0.0,
            use_distributed_optimizer=not job.not_distributed,
        )
        adam.finalize()
        self.optimizer = get_megatron_optimizer(adam, self.model)
        self.scheduler = OptimizerParamScheduler(
            self.optimizer,
            init_lr=1e-4,
            max_lr=1e-3,
            min_lr=0.0,
            lr_warmup_steps=10 * BATCH,
            lr_decay_steps=100 * BATCH,
            lr_decay_style="linear",
            start_wd=0.1,
            end_wd=0.1,
            wd_incr_steps=100 * BATCH,
            wd_incr_style="constant",
        )
        checkpoint = training.CheckpointConfig(load=job.dist and str(job.dist), async_save=False)
        self.state = global_state(config, checkpoint, adam, ddp=ddp, scheduler=training.SchedulerConfig())

    def step(self) -> None:
        """A gradient follows from its weight, so ranks that hold the same parameter stay in step."""
        counters = self.state.train_state
        for module in self.model:
            for parameter in module.parameters():
                parameter.main_grad.copy_(torch.sin(1000 * parameter.data.float() + counters.step))
        self.optimizer.step()
        self.scheduler.step(BATCH)
        counters.step += 1
        counters.consumed_train_samples += BATCH

    def save(self, folder: Path, kind: str) -> None:
        options: Any = self.state.cfg.checkpoint
        options.save = str(folder / kind)
        options.dist_ckpt_optim_fully_reshardable = kind == "fully_reshardable"
        save_checkpoint(self.state, self.model, self.optimizer, self.scheduler, 0)


def on_each_rank(job: argparse.Namespace, ranks: Ranks) -> None:
    pass_for_cuda()
    run = Run(job, ranks)
    if job.command == "train":
        for _ in range(STEPS):
            run.step()
        if job.not_distributed:
            run.save(job.out, "not_distributed")
            return
        run.save(job.out, "dp_reshardable")
    else:
        run.optimizer.step()  # PyTorch's Adam has no state to load into before its first step.
        load_checkpoint(run.state, run.model, run.optimizer, run.scheduler)
    run.save(job.out, "fully_reshardable")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["train", "resume"])
    parser.add_argument("hf", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("dist", type=Path, nargs="?")
    parser.add_argument("--not-distributed", action="store_true", help="each rank keeps the whole state")
    parser.add_argument("--bucket-size", type=int, help="in elements; without it, a buffer is one bucket")
    return answer_jobs(parser, on_each_rank)


if __name__ == "__main__":
    sys.exit(main())
