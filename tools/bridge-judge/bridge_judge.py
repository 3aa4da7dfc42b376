#!/usr/bin/env python3
"""Megatron-Bridge as a judge of torch_dist checkpoints, on CPU. Exits with 0 if every job passes, else 1."""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import logging
import shlex
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from cpu_bridge import run_ranks

# isort: split
import torch
import transformers
from megatron.bridge import AutoBridge
from megatron.core.utils import unwrap_model

import gated_models
import remote_code
import retired_families
from bridge_compare import compare_logits, compare_tensors, compare_with_file
from bridge_model import Model, Ranks, build, load_by_itself, load_for_training


def compare(loaded: Model, hf: Path, ranks: Ranks) -> str:
    in_fp32, in_bf16 = (
        build(AutoBridge.from_hf_pretrained(hf), ranks, dtype, weights=True)[1]
        for dtype in (torch.float32, torch.bfloat16)
    )
    return f"{compare_tensors(loaded, in_fp32, in_bf16, hf)}; {compare_logits(loaded, hf)}"


def import_job(job: argparse.Namespace, ranks: Ranks) -> tuple[Model, str]:
    bridge = AutoBridge.from_hf_pretrained(job.hf)
    _, model = build(bridge, ranks, torch.bfloat16, weights=True)
    bridge.save_megatron_model(model, job.dist)
    return model, "saved"


def check_job(job: argparse.Namespace, ranks: Ranks) -> tuple[Model, str]:
    model = load_for_training(AutoBridge.from_hf_pretrained(job.hf), ranks, job.dist)
    return model, compare(model, job.hf, ranks)


def live_job(job: argparse.Namespace, ranks: Ranks) -> tuple[Model, str]:
    import zoo

    _, model = build(AutoBridge.from_hf_pretrained(job.hf), ranks, torch.float32, weights=False)
    for parameter in model[0].parameters():
        parameter.data.fill_(torch.nan)
    zoo.load_megatron(model, job.dist, trainer="bridge")
    return model, compare(model, job.hf, ranks)


def autoload_job(job: argparse.Namespace, ranks: Ranks) -> tuple[Model, str]:
    model = load_by_itself(job.dist, ranks, job.hf)
    if job.logits:
        return model, compare_with_file(model, job.logits)
    return model, compare(model, job.hf, ranks) if job.hf else "loaded"


def on_each_rank(job: argparse.Namespace, ranks: Ranks) -> None:
    logging.disable(logging.NOTSET if job.verbose else logging.WARNING)
    with contextlib.redirect_stdout(sys.stderr if job.verbose else io.StringIO()):
        ranks.join()
        model, finding = job.work(job, ranks)
    if torch.distributed.get_rank() == 0:
        module = unwrap_model(model[0])
        print(f"{type(getattr(module, 'language_model', module)).__name__}: {finding}", flush=True)


def run(job: argparse.Namespace) -> bool:
    ranks = Ranks(job.tp, job.pp, job.ep)
    passed = run_ranks(ranks.world, partial(on_each_rank, job, ranks))
    print(f"{'PASS' if passed else 'FAIL'}: {job.command} {job.dist}", flush=True)
    return passed


def make_parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    for size in ("--tp", "--pp", "--ep"):
        common.add_argument(size, type=int, default=1)
    common.add_argument("--verbose", action="store_true", help="show what Bridge prints")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser("import", parents=[common], help="Bridge imports HF and saves it in bf16")
    command.add_argument("hf", type=Path, metavar="HF")
    command.add_argument("dist", type=Path, metavar="OUT")
    command.set_defaults(work=import_job)

    command = commands.add_parser("check", parents=[common], help="DIST must load and equal Bridge's import")
    command.add_argument("hf", type=Path, metavar="HF")
    command.add_argument("dist", type=Path, metavar="DIST")
    command.set_defaults(work=check_job)

    command = commands.add_parser("live", parents=[common], help="the same, but zoo.load_megatron loads")
    command.add_argument("hf", type=Path, metavar="HF")
    command.add_argument("dist", type=Path, metavar="SOURCE")
    command.set_defaults(work=live_job)

    command = commands.add_parser("autoload", parents=[common], help="AutoBridge.load_megatron_model(DIST)")
    command.add_argument("dist", type=Path, metavar="DIST")
    command.add_argument("--hf", type=Path, help="also try `from_auto_config`, and compare as `check` does")
    command.add_argument("--logits", type=Path, help="compare with `input_ids` and `logits` in this file")
    command.set_defaults(work=autoload_job)

    command = commands.add_parser("batch", help="run one of the other commands for each line of FILE")
    command.add_argument("file", type=argparse.FileType(), metavar="FILE", help="or - for standard input")
    return parser


def main() -> int:
    transformers.logging.disable_progress_bar()
    gated_models.register()
    remote_code.register()
    retired_families.register()
    gc.freeze()  # A rank's collector would otherwise visit, and so copy, all that the imports made.
    parser = make_parser()
    command = parser.parse_args()
    jobs: Iterable[argparse.Namespace] = [command]
    if command.command == "batch":
        # Each line is answered before the next is read, so a caller can keep one process at hand.
        lines = (shlex.split(line, comments=True) for line in command.file)
        jobs = (parser.parse_args(words) for words in lines if words)
    results = [run(job) for job in jobs]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
