"""What the judges' commands share: one job or a batch of them, each in processes of its own.

A job is a folder with its options. Its verdict is one line, `PASS: FOLDER {…}` or `FAIL: FOLDER {…}`.
"""

from __future__ import annotations

import argparse
import gc
import json
import multiprocessing
import shlex
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

SECONDS_FOR_A_JOB = 600


@dataclass
class Verdict:
    """`faults` holds what is wrong, by kind: {"unread": [the names of tensors]}. `facts` is only shown."""

    faults: dict[str, list[str]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    def passes(self) -> bool:
        return not any(self.faults.values())

    def line(self, folder: str) -> str:
        def shorten(names: list[str]) -> list[str]:
            return names if len(names) <= 3 else [*names[:3], f"{len(names)} in all"]

        faults = {kind: shorten(names) for kind, names in self.faults.items() if names}
        return f"{'PASS' if self.passes() else 'FAIL'}: {folder} {json.dumps(self.facts | faults)}"


# Takes the job, the rank, and the address at which the ranks meet.
Judge = Callable[[argparse.Namespace, int, str], Verdict]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", help="a Hugging Face folder, or - to read a job from each line of input")
    parser.add_argument("--traceback", action="store_true")
    parser.set_defaults(tp=1)
    return parser


def run_rank(judge: Judge, job: argparse.Namespace, rank: int, address: str, answer: Connection) -> None:
    try:
        verdict = judge(job, rank, address)
    except Exception as error:
        if job.traceback:
            traceback.print_exc()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        verdict = Verdict({"exception": [f"{error!r:.400}", f"{Path(frame.filename).name}:{frame.lineno}"]})
    answer.send(verdict)


def first_failure(answers: list[Connection]) -> Verdict:
    """Or the last pass. The other ranks may wait for ever for one that has failed."""
    verdict = Verdict()
    while answers and verdict.passes():
        ready = wait(answers, SECONDS_FOR_A_JOB)
        if not ready:
            return Verdict({"exception": ["no answer in time"]})
        try:
            verdict = answers.pop(answers.index(ready[0])).recv()  # type: ignore[arg-type]
        except EOFError:
            return Verdict({"exception": ["the process died"]})
    return verdict


def run(judge: Judge, job: argparse.Namespace) -> bool:
    """Each rank is a fork, since an engine's state is global and its import is slow."""
    context = multiprocessing.get_context("fork")
    ranks, answers = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for rank in range(job.tp):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(
                target=run_rank, args=(judge, job, rank, f"file://{scratch}/store", writer)
            )
            process.start()
            writer.close()
            ranks.append(process)
            answers.append(reader)
        verdict = first_failure(answers)
        for process in ranks:
            process.kill()
            process.join()
    print("\n" + verdict.line(job.folder), flush=True)  # An engine may have left a line unfinished.
    return verdict.passes()


def main(parser: argparse.ArgumentParser, judge: Judge, warm_up: Callable[[str], None] | None = None) -> int:
    """`warm_up` does a folder's imports before the fork, so that later jobs have them too."""
    command = parser.parse_args()
    # Each line is answered before the next is read, so a caller can keep one process at hand.
    lines = (parser.parse_args(shlex.split(line)) for line in sys.stdin if line.strip())
    passed = True
    for job in lines if command.folder == "-" else [command]:
        if warm_up:
            try:
                warm_up(job.folder)
            except Exception:  # The job meets the same error, and reports it.
                pass
        gc.freeze()  # A fork's collector would otherwise visit, and so copy, all that the imports made.
        passed &= run(judge, job)
    return 0 if passed else 1
