"""Times the filling of Megatron's ranks on the CPU, by Bridge and by zoo. It needs Bridge's Python."""

import argparse
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cpu_bridge import run_ranks

# isort: split
import torch
import torch.distributed as dist
from megatron.bridge import AutoBridge

import zoo
from bridge_model import Ranks, build


def mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measured(load: Callable[[], object]) -> tuple[float, float]:
    """The seconds until every rank is done, and this one's memory beyond what it had."""
    Path("/proc/self/clear_refs").write_text("5")
    before = mib("VmRSS")
    dist.barrier()
    start = time.perf_counter()
    load()
    dist.barrier()
    return time.perf_counter() - start, mib("VmHWM") - before


def on_each_rank(args: argparse.Namespace, ranks: Ranks) -> None:
    logging.disable(logging.WARNING)
    ranks.join()
    threads = max(1, len(os.sched_getaffinity(0)) // ranks.world)
    torch.set_num_threads(threads)
    torch.nn.init.normal_ = lambda tensor, **_: (
        tensor.data.zero_()
    )  # Drawing them would take most of the run.
    bridge = AutoBridge.from_hf_pretrained(args.hf)
    _, model = build(bridge, ranks, torch.bfloat16, weights=False)
    ways: dict[str, Callable[[], object]] = {
        "zoo": lambda: zoo.load_megatron(model, args.hf, "bridge", threads),
        "bridge": lambda: bridge.load_hf_weights(model),
    }
    rounds = [{way: measured(load) for way, load in ways.items()} for _ in range(1 + args.repeats)]
    found: dict[str, Any] = {way: [each[way][0] for each in rounds[1:]] for way in ways}
    found |= {f"{way}_mib": max(each[way][1] for each in rounds) for way in ways}
    if dist.get_rank() == 0:
        print("\n" + json.dumps(found), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hf", type=Path)
    for name in ("--tp", "--ep", "--repeats"):
        parser.add_argument(name, type=int, default=1)
    args = parser.parse_args()
    ranks = Ranks(args.tp, 1, args.ep)
    return 0 if run_ranks(ranks.world, lambda: on_each_rank(args, ranks)) else 1


if __name__ == "__main__":
    sys.exit(main())
