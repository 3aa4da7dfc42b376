#!/usr/bin/env python3
"""Megatron-Bridge's LoRA as a judge, on CPU: it gives a model random factors, saves those and runs it.

Each line of standard input is a job, `HF OUT` with options, and is answered with `PASS: …` or `FAIL: …`.
OUT is Bridge's checkpoint, and OUT/logits.pt has some tokens and the adapted model's logits for them.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from jobs import answer_jobs

# isort: split
import torch
from megatron.bridge import AutoBridge
from megatron.bridge.peft import utils
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import config as training
from megatron.bridge.training.checkpointing import save_checkpoint

from bridge_compare import megatron_logits, token_ids
from bridge_model import Ranks, build, global_state


def forget_absent_layers() -> None:
    """LoRA asks `isinstance` of each of Transformer Engine's classes, and the grouped ones are None here."""
    utils.TECL = tuple(filter(None, utils.TECL))
    utils.TERL = tuple(filter(None, utils.TERL))


@torch.no_grad()
def on_each_rank(job: argparse.Namespace, ranks: Ranks) -> None:
    forget_absent_layers()
    config, model = build(AutoBridge.from_hf_pretrained(job.hf), ranks, torch.float32, weights=True)
    lora = LoRA(target_modules=job.targets, dim=4, alpha=6)
    torch.manual_seed(0)
    model = lora(model)
    lora.set_params_to_save(model)
    torch.manual_seed(torch.distributed.get_rank() % ranks.tp)
    for name, parameter in model[0].named_parameters():
        if ".adapter.linear_out." in name:
            parameter += 0.1 * torch.randn_like(parameter)

    checkpoint = training.CheckpointConfig(save=str(job.out), async_save=False)
    optimizer = training.OptimizerConfig(use_distributed_optimizer=False)
    save_checkpoint(global_state(config, checkpoint, optimizer, peft=lora), model, None, None, 0)
    ids = token_ids(job.hf)
    logits = megatron_logits(model, ids)
    if torch.distributed.get_rank() == 0:
        torch.save((ids, logits), job.out / "logits.pt")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hf", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--targets", nargs="+", required=True, help="LoRA's target_modules")
    return answer_jobs(parser, on_each_rank)


if __name__ == "__main__":
    sys.exit(main())
