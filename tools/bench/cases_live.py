"""Weights in a training job: sending beside slime, loading beside Megatron-Bridge, and making deltas.

The first two import the module from `python/`, where `tools/test` puts the release build.
"""

import json
import os
import statistics
import sys
from pathlib import Path

from cases_gpu import on_gpu
from harness import Bench, Command, Timing, compared, timed

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


def with_module(*command: str | Path) -> Command:
    paths = [os.environ.get("ZOO_MODULE", ROOT / "python"), os.environ.get("PYTHONPATH", "")]
    others = [ROOT / "tools" / judge for judge in ("slime-judge", "bridge-judge")]
    return ["env", f"PYTHONPATH={os.pathsep.join(map(str, [*paths, *others]))}", *command]


def pairs(theirs: list[float], ours: list[float], peak_mib: float = 0.0) -> list[tuple[Timing, Timing]]:
    return [(Timing(a), Timing(b, peak_mib=peak_mib)) for a, b in zip(theirs, ours, strict=True)]


@on_gpu
def case_send(bench: Bench) -> None:
    if not (slime := os.environ.get("ZOO_SLIME")):
        print("live.send skipped: ZOO_SLIME does not name a checkout of slime", flush=True)
        return
    command = with_module(sys.executable, HERE / "gpu_send.py", bench.model("moe", sparse=True), slime)
    found = json.loads(timed(command).stdout.splitlines()[-1])
    for scheme, times in found["schemes"].items():
        for way, limit in [("to_hf", 1.0 if scheme == "bf16" else 0.5), ("adapter", None)]:
            ours, theirs = statistics.median(times[way]), statistics.median(times["slime"])
            share = times["bytes"] / ours / found["copy_rate"]
            note = f"{ours * 1e3:.1f} against {theirs * 1e3:.1f} ms"
            note += f"; {share:.0%} of a copy's {found['copy_rate'] / 1e12:.2f} TB/s" * (scheme != "bf16")
            bench.record(
                compared(
                    f"moe: {way}, {scheme}", "slime", pairs(times["slime"], times[way]), limit, None, note
                )
            )


def case_load(bench: Bench) -> None:
    """The memory is what the first rank takes beyond its tensors."""
    python = Path(os.environ.get("ZOO_BRIDGE_PYTHON", ROOT / ".venv-bridge/bin/python"))
    if not python.exists():
        print("live.load skipped: Megatron-Bridge is not installed", flush=True)
        return
    for preset, sizes in [("dense", ["--tp=2"]), ("moe", ["--tp=2", "--ep=2"])]:
        script: Command = [
            python,
            HERE / "rank_peer.py",
            bench.model(preset),
            *sizes,
            f"--repeats={bench.repeats}",
        ]
        found = json.loads(timed(with_module(*script)).stdout.splitlines()[-1])
        runs, note = (
            pairs(found["bridge"], found["zoo"], found["zoo_mib"]),
            f"its {found['bridge_mib']:.0f} MiB",
        )
        bench.record(compared(f"{preset}: load ranks, {' '.join(sizes)}", "Bridge", runs, 1 / 3, 256, note))


def case_delta(bench: Bench) -> None:
    old = bench.model("dense")
    new = bench.derived([sys.executable, HERE / "stepped.py", old, bench.out, "0.02"])
    for form in ("slime", "vllm"):
        make: Command = [
            bench.zoo,
            "delta",
            "make",
            old,
            new,
            bench.out,
            f"--format={form}",
            "--version=1",
            "--no-sync",
        ]
        bench.against_copy(f"dense: delta make, {form}", make, old, bench.by_cores(1.5, 0.35))
        apply: Command = [bench.zoo, "delta", "apply", old, bench.derived(make), bench.out, "--no-sync"]
        bench.against_copy(f"dense: delta apply, {form}", apply, old)
