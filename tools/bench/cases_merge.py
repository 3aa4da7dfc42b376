"""Merging a rank-16 adapter on all projections, against a file copy and beside PEFT."""

import sys
from pathlib import Path

from harness import Bench, Command, Row

PEER = Path(__file__).with_name("peft_peer.py")


def adapter_for(bench: Bench, model: Path, *options: str) -> Path:
    return bench.derived([sys.executable, PEER, "make", model, bench.out, *options])


def merge(bench: Bench, model: Path, adapter: Path) -> Command:
    return [bench.zoo, "merge", "lora", model, adapter, bench.out, "--no-sync"]


def case_lora(bench: Bench) -> None:
    model = bench.model("dense")
    adapter = adapter_for(bench, model)
    ours = bench.against_copy("merge lora", merge(bench, model, adapter), model, bench.by_cores(2.0, 0.6))
    run = bench.run([sys.executable, PEER, "merge", model, bench.out, f"--adapter={adapter}"])
    copy = ours.baseline_seconds
    ratio = run.seconds / copy if copy else None
    bench.record(
        Row("merge lora: PEFT", run.seconds, run.cpu_seconds, run.peak_mib, ours.baseline, copy, ratio)
    )


def case_dora(bench: Bench) -> None:
    model = bench.model("dense")
    bench.against_copy("merge lora, DoRA", merge(bench, model, adapter_for(bench, model, "--dora")), model)


def case_experts(bench: Bench) -> None:
    model = bench.model("moe")
    bench.against_copy("merge lora, fused experts", merge(bench, model, adapter_for(bench, model)), model)
