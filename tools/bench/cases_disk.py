"""Jobs from a cold cache beside the disk's bound, and warm ones that write few files beside many."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

from cases_convert import convert
from cases_quantize import quantize
from cases_verify import as_megatron
from harness import Bench, Command, Row, Timing, clones_files, compared, files_in, size_of

BOUND = Path(__file__).parent / "disk_bound.py"


def cold(bench: Bench, command: Command, *sources: Path) -> Timing:
    os.sync()
    for path in (path for source in sources for path in files_in(source)):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return bench.run(command)


def against_the_disk(bench: Bench, name: str, command: Command, source: Path, written: int) -> None:
    bound: Command = [sys.executable, BOUND, source, bench.out, str(written)]
    pairs = [(cold(bench, bound, source), cold(bench, command, source)) for _ in range(bench.repeats)]
    bench.record(compared(f"cold: {name}", "direct I/O", pairs, 1.1, bench.memory_limit_mib))


def planned_bytes(bench: Bench, command: Command) -> int:
    account = json.loads(bench.run([*command, "--dry-run", "--json"]).stdout)
    return sum(file["bytes"] for file in account["files"])


def case_cold_convert(bench: Bench) -> None:
    model = bench.model("dense")
    against_the_disk(bench, "hf-to-dist", convert(bench, "hf-to-dist", model), model, size_of(model))


def case_cold_quantize(bench: Bench) -> None:
    model = bench.model("dense")
    command: Command = [bench.zoo, "quantize", model, bench.out, "--int4"]
    against_the_disk(bench, "INT4", command, model, planned_bytes(bench, command))


def case_cold_digest(bench: Bench) -> None:
    model = bench.model("dense")
    against_the_disk(bench, "digest", [bench.zoo, "digest", model], model, 0)


def case_cold_verify(bench: Bench) -> None:
    """The forward passes should find the weights where the comparison left them: in the page cache."""
    model = bench.model("dense")
    converted = as_megatron(bench, model)
    run = cold(
        bench, [bench.zoo, "verify", model, converted, "--seq-len=1", "--device=cpu"], model, converted
    )
    share = run.read_bytes / size_of(model, converted)
    row = Row("cold: verify, share of its inputs read", run.seconds, run.cpu_seconds, run.peak_mib)
    row.ratio, row.limit = share, 1.05
    bench.record(row)


def case_shards(bench: Bench) -> None:
    model = bench.model("dense")
    for name in ("int4", "fp8"):
        command = quantize(bench, model, f"--{name}")
        small: Command = [*command, "--max-shard-size=500MB"]
        bench.against(
            f"{name.upper()} in default shards", command, "in 500 MB", small, 1.25, bench.memory_limit_mib
        )


def case_export(bench: Bench) -> None:
    model = bench.model("dense")
    there = convert(bench, "hf-to-dist", model, "--no-sync")
    back = convert(bench, "dist-to-hf", bench.derived(there), "--no-sync")
    bench.against("dense: dist-to-hf", back, "hf-to-dist", there, 1.15, bench.memory_limit_mib)


def case_shared_blocks(bench: Bench) -> None:
    """The room that an output takes beside its source. It is less than a copy's on XFS and Btrfs only."""
    model = bench.model("moe")
    before = shutil.disk_usage(bench.work).used
    start = time.perf_counter()
    converted = bench.derived(convert(bench, "hf-to-dist", model, "--trainer=megatron"))
    row = Row("MoE: hf-to-dist, new room over size", time.perf_counter() - start)
    row.ratio = (shutil.disk_usage(bench.work).used - before) / size_of(converted)
    row.limit = 0.15 if clones_files(bench.work) else None
    bench.record(row)
