"""The CPU's forward pass, against transformers' in float32."""

import json
import statistics
import sys
from pathlib import Path

from harness import Bench, Command, Row, timed

PEER = Path(__file__).with_name("cpu_transformers.py")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def token_ids(count: int) -> str:
    return ",".join(str(index * 7919 % 16000) for index in range(count))


def case_smollm2(bench: Bench) -> None:
    """zoo's whole process, which also writes the logits, and its pass, against the peer's pass."""
    tokens = token_ids(512)
    peer = json.loads(timed([sys.executable, PEER, SMOLLM2, tokens, str(bench.repeats)]).stdout)
    command: Command = [
        bench.zoo,
        "forward",
        peer["folder"],
        "--tokens",
        tokens,
        "--device=cpu",
        "--out",
        bench.out,
    ]
    runs = [bench.run(command) for _ in range(bench.repeats)]
    ours, theirs = statistics.median(run.seconds for run in runs), statistics.median(peer["seconds"])
    row = Row(
        "forward: SmolLM2, 512 tokens, whole process",
        seconds=ours,
        cpu_seconds=statistics.median(run.cpu_seconds for run in runs),
        peak_mib=max(run.peak_mib for run in runs),
        baseline="transformers' f32 pass",
        baseline_seconds=theirs,
        ratio=ours / theirs,
        ratios=[run.seconds / theirs for run in runs],
        note=f"(its CPU time: {statistics.median(peer['cpu_seconds']):.2f} s)",
    )
    bench.record(row)
    account = json.loads(bench.run([*command, "--json", f"--repeat={bench.repeats}"]).stdout)
    alone = statistics.median(account["repeat_seconds"])
    name = "forward: SmolLM2, 512 tokens, the pass"
    bench.record(
        Row(name, alone, baseline=row.baseline, baseline_seconds=theirs, ratio=alone / theirs, limit=1.0)
    )


def case_memory(bench: Bench) -> None:
    """The input is sparse, since its values have no bearing on memory."""
    for preset, layers in [("dense", 2), ("dense", 4), ("moe", 4)]:
        model = bench.model(preset, layers, sparse=True)
        command: Command = [
            bench.zoo,
            "forward",
            model,
            "--tokens",
            token_ids(64),
            "--device=cpu",
            "--out",
            bench.out,
        ]
        bench.alone(f"forward: {preset}, {layers} layers, 64 tokens", command, bench.memory_limit_mib)
