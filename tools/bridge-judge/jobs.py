"""The loop of a judge that takes a job from each line of standard input, and runs it on CPU ranks."""

from __future__ import annotations

import argparse
import contextlib
import io
import shlex
import sys
from collections.abc import Callable
from functools import partial

from cpu_bridge import run_ranks

# isort: split
import transformers

from bridge_model import Ranks

Work = Callable[[argparse.Namespace, Ranks], None]


def _quietly(work: Work, job: argparse.Namespace, ranks: Ranks) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        ranks.join()
        work(job, ranks)


def answer_jobs(parser: argparse.ArgumentParser, on_each_rank: Work) -> int:
    """Answers each job with a line `PASS: …` or `FAIL: …`, and gives the exit status.

    `parser` has the job's own arguments, `out` among them, and gains the parallel sizes.
    """
    transformers.logging.disable_progress_bar()
    for size in ("--tp", "--pp", "--ep", "--etp", "--dp"):
        parser.add_argument(size, type=int, default=1)
    parser.add_argument("--vpp", type=int, help="virtual stages on each rank")
    failures = 0
    for line in sys.stdin:
        job = parser.parse_args(shlex.split(line))
        ranks = Ranks(job.tp, job.pp, job.ep, job.etp, job.vpp)
        passed = run_ranks(ranks.world * job.dp, partial(_quietly, on_each_rank, job, ranks))
        print(f"{'PASS' if passed else 'FAIL'}: {job.out}", flush=True)
        failures += not passed
    return 1 if failures else 0
