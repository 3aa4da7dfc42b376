"""Merging whole models beside a copy of their inputs and beside mergekit, and `diff` beside `verify`."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from harness import Bench, Command, compared

HERE = Path(__file__).parent
MERGEKIT = Path(os.environ.get("ZOO_MERGEKIT", HERE.parent.parent / ".venv" / "merging"))
# About 4 GB, whatever the machine.
LAYERS = 4


def versions(bench: Bench, count: int) -> list[Path]:
    """A base, and models in which most values have moved."""
    base = bench.model("dense", min(LAYERS, bench.layers("dense")))
    step: Command = [sys.executable, HERE / "stepped.py", base, bench.out, "0.9"]
    return [base, *(bench.derived([*step, str(seed)]) for seed in range(1, count))]


def write_recipe(method: str, models: list[Path], path: Path) -> None:
    """For TIES, the first is the base."""
    recipe: dict[str, Any] = {"merge_method": method, "parameters": {"weight": 1}}
    if method == "ties":
        recipe |= {"base_model": str(models[0]), "parameters": {"weight": 1, "density": 0.5}}
    path.write_text(json.dumps(recipe | {"models": [{"model": str(model)} for model in models]}))


def case_methods(bench: Bench) -> None:
    models = versions(bench, 3)
    script = 'mkdir "$0" && cp -r --reflink=never "$@" "$0"'
    copy: Command = ["sh", "-c", script, bench.out, *models]
    for method, limit in [("linear", 0.7), ("ties", 2.0)]:
        file = bench.derived(partial(write_recipe, method, models))
        ours: Command = [bench.zoo, "merge", "recipe", file, bench.out, "--no-sync"]
        bench.against(f"dense: {method} of three", ours, "cp -r", copy, limit, bench.memory_limit_mib)
        if (MERGEKIT / "mergekit").exists():
            paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(MERGEKIT)]))
            theirs: Command = [
                "env",
                f"PYTHONPATH={paths}",
                sys.executable,
                "-m",
                "mergekit.scripts.run_yaml",
            ]
            peer = bench.run([*theirs, file, bench.out, "--no-copy-tokenizer", "--quiet"])
            note = f"its {peer.peak_mib:.0f} MiB"
            bench.record(
                compared(f"dense: {method} of three", "mergekit", [(peer, bench.run(ours))], 0.2, None, note)
            )


def case_diff(bench: Bench) -> None:
    base, model = versions(bench, 2)
    same = bench.derived([bench.zoo, "convert", "hf-to-hf", base, bench.out, "--no-sync"])
    for name, other in [("all moved", model), ("none moved", same)]:
        verify: Command = [
            "sh",
            "-c",
            '"$@"; [ $? -le 1 ]',
            "sh",
            bench.zoo,
            "verify",
            base,
            other,
            "--weights-only",
        ]
        bench.against(f"dense: diff, {name}", [bench.zoo, "diff", base, other], "verify", verify, 1.5)
        bench.against_copy(f"dense: verify --weights-only, {name}", verify, base, bench.by_cores(1.5, 0.5))
