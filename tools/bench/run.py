#!/usr/bin/env python3
"""Run the benchmarks: every function `case_NAME(bench)` of every `cases_TOPIC.py` beside this file.

    run.py target/release/zoo WORK                      # all of them
    run.py target/release/zoo WORK convert quantize.fp8 # a topic, and one case of another

WORK keeps the generated models for the next run. Exit 1 means that a case failed or missed its limit.
"""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from harness import HEADING, LAYERS, Bench


def all_cases() -> dict[str, Callable[[Bench], None]]:
    cases = {}
    for path in sorted(Path(__file__).parent.glob("cases_*.py")):
        for name, case in vars(importlib.import_module(path.stem)).items():
            if name.startswith("case_"):
                cases[f"{path.stem.removeprefix('cases_')}.{name.removeprefix('case_')}"] = case
    return cases


def main() -> int:
    cases = all_cases()
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="cases: " + " ".join(cases),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("zoo", type=Path, help="a release build")
    parser.add_argument("work", type=Path, help="a folder on the disk to measure")
    parser.add_argument("only", nargs="*", metavar="TOPIC[.CASE]")
    usual = "large" if len(os.sched_getaffinity(0)) >= 16 else "medium"
    parser.add_argument(
        "--size", choices=LAYERS, default=usual, help="about 1, 4 or 16 GB; here: %(default)s"
    )
    parser.add_argument("--repeats", type=int, default=3, help="pairs of runs; default: %(default)s")
    parser.add_argument(
        "--share-copies", action="store_true", help="time `cp -r` once for each size of input"
    )
    parser.add_argument("--before", type=Path, metavar="ZOO", help="pair each command with this build's")
    parser.add_argument("--json", type=Path, metavar="FILE", help="default: WORK/results.json")
    args = parser.parse_intermixed_args()

    chosen = []
    for wanted in args.only or cases:
        found = [name for name in cases if wanted in (name, name.partition(".")[0])]
        chosen += found or parser.error(f"there is no case {wanted}")
    before = args.before.resolve() if args.before else None
    bench = Bench(args.zoo.resolve(), args.work.resolve(), args.size, args.repeats, before)
    bench.shares_copies = args.share_copies
    machine = {
        "cores": bench.cores,
        "system": platform.platform(),
        "size": args.size,
        "repeats": args.repeats,
    }
    print(", ".join(f"{key} {value}" for key, value in machine.items()), HEADING, sep="\n", flush=True)

    failures = {}
    for name in chosen:
        try:
            cases[name](bench)
        except (RuntimeError, OSError) as error:
            failures[name] = str(error)
            print(f"{name} FAILED: {error}", flush=True)
        finally:
            bench.end_case()
        rows = [dataclasses.asdict(row) | {"met": row.met} for row in bench.rows]
        report = machine | {"results": rows, "failures": failures}
        (args.json or bench.work / "results.json").write_text(json.dumps(report, indent=1) + "\n")
    return int(bool(failures) or not all(row.met for row in bench.rows))


if __name__ == "__main__":
    sys.exit(main())
