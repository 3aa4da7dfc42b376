#!/usr/bin/env python3
"""Run a zoo command that writes as parts on a Ray cluster.

    zoo_ray.py --parts 64 convert hf-to-dist /shared/DeepSeek-V3 /shared/dist --trainer slime

Every node must see the binary, the source and the destination under the same paths.
The HF_* variables that are set here, such as HF_TOKEN and HF_HOME, hold for zoo on every node.
If this script is stopped, run it again: finished work is kept.
"""

import argparse
import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

Account = dict[str, Any]
PART_BYTES = 8e9
PR_SET_PDEATHSIG = 1


class Failed(Exception):
    """zoo's own message."""


@dataclass(frozen=True)
class Job:
    zoo: str
    words: list[str]
    folder: str
    hub_variables: dict[str, str] = field(repr=False)  # They may hold a token.

    def run(self, *options: str) -> Account:
        # What follows `--` is Megatron's.
        end = self.words.index("--") if "--" in self.words else len(self.words)
        command = [self.zoo, *self.words[:end], *options, *self.words[end:]]
        libc = ctypes.CDLL(None)

        def die_with_worker() -> None:
            if sys.platform == "linux":
                libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

        try:
            done = subprocess.run(
                command,
                cwd=self.folder,
                env=os.environ | self.hub_variables,
                capture_output=True,
                text=True,
                preexec_fn=die_with_worker,
            )
        except OSError as error:
            raise Failed(f"error: cannot run {self.zoo} on {os.uname().nodename}: {error}") from None
        if done.returncode:
            raise Failed(done.stderr.strip() or f"error: zoo ended with status {done.returncode}")
        account: Account = json.loads(done.stdout)
        return account


def inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


@dataclass(frozen=True)
class Plan:
    account: Account
    destination: Path
    earlier_output: int | None  # The inode of what was at the destination before the first part.


def make_plan(job: Job) -> Plan:
    """Checks everything that can be checked beforehand."""
    account = job.run("--json", "--dry-run")
    destination = Path(job.folder, account["destination"]).resolve()
    return Plan(account, destination, inode(destination))


def write_part(job: Job, plan: Plan, options: list[str]) -> bool:
    """Returns whether the output is in place."""
    work = plan.destination.with_name(f".{plan.destination.name}.zoo-work")
    # A worker may have died between the commit and its answer.
    if inode(plan.destination) not in (None, plan.earlier_output) and not work.exists():
        return True
    return bool(job.run("--json", *options)["committed"])


def show_progress(done: int, parts: int, size: int, seconds: float) -> None:
    share = done / parts
    pace = (
        f", {size * share / seconds / 1e9:.2f} GB/s, {seconds / share - seconds:.0f} s left" if done else ""
    )
    line = f"[{'#' * round(30 * share):30}] {done} of {parts} parts, {size * share / 1e9:.1f} GB{pace}"
    if sys.stderr.isatty():
        print(f"\r\033[K{line}", end="" if done < parts else "\n", file=sys.stderr, flush=True)
    else:
        print(line, file=sys.stderr, flush=True)


def run(job: Job, parts: int | None, cpus: int, retries: int) -> Account:
    plan = ray.get(ray.remote(make_plan).options(max_retries=retries).remote(job))
    account = plan.account
    for warning in account["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    cpus = max(1, min(cpus, max(nodes)))
    parts = parts or max(1, sum(node // cpus for node in nodes), round(account["bytes"] / PART_BYTES))
    threads = [] if any(word.startswith("--threads") for word in job.words) else [f"--threads={cpus}"]

    task = ray.remote(write_part).options(
        num_cpus=cpus, max_retries=retries, retry_exceptions=True, scheduling_strategy="SPREAD"
    )
    shared_plan = ray.put(plan)
    waiting = [task.remote(job, shared_plan, [f"--part={i}/{parts}", *threads]) for i in range(parts)]
    start, committed = time.monotonic(), False
    while waiting:
        show_progress(parts - len(waiting), parts, account["bytes"], time.monotonic() - start)
        (finished,), waiting = ray.wait(waiting)
        committed |= ray.get(finished)
    seconds = time.monotonic() - start
    show_progress(parts, parts, account["bytes"], seconds)
    if not committed:
        raise Failed(
            "error: every part ran, but none saw the others' work\n"
            "hint: all nodes must share the destination's folder, and see the same source and the same zoo"
        )
    # What the parts wrote and reused is not added up, as one that is retried would count twice.
    unknown = dict.fromkeys(["bytes_written", "bytes_reused", "bytes_per_second"])
    return account | unknown | {"dry_run": False, "committed": True, "parts_done": parts, "seconds": seconds}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--address", default=os.environ.get("RAY_ADDRESS", "auto"), help="the cluster")
    parser.add_argument("--zoo", default="zoo", help="the binary on the nodes; default: %(default)s")
    parser.add_argument(
        "--parts", type=int, help="default: one for every 8 GB, and enough to fill the cluster"
    )
    parser.add_argument("--cpus-per-part", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--retries", type=int, default=3, help="for each part; default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the account as JSON")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="zoo's arguments")
    args = parser.parse_args()
    if args.command[:1] == ["--"]:
        del args.command[0]
    if not args.command or any(word.partition("=")[0] in ("--part", "--dry-run") for word in args.command):
        parser.error("give zoo's arguments, without --part and --dry-run")
    if args.parts is not None and args.parts < 1:
        parser.error("--parts must be at least 1")
    return args


def main() -> int:
    args = parse_args()
    hub_variables = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    job = Job(args.zoo, [word for word in args.command if word != "--json"], os.getcwd(), hub_variables)
    try:
        # Ray prints the news of a dead worker on stdout.
        with (
            contextlib.redirect_stdout(sys.stderr),
            ray.init(address=args.address, log_to_driver=False, logging_level="ERROR"),
        ):
            account = run(job, args.parts, args.cpus_per_part, args.retries)
    except (Failed, ConnectionError, ray.exceptions.RayError) as error:
        print(getattr(error, "cause", error), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nerror: interrupted\nhint: run the same command again to continue", file=sys.stderr)
        return 2
    if args.json or "--json" in args.command:
        print(json.dumps(account, indent=2))
        return 0
    print(f"Wrote {account['destination']}: {account['bytes'] / 1e9:.2f} GB in {account['seconds']:.1f} s")
    for label, text in [*(("Note", note) for note in account["notes"]), ("Next", account["next"])]:
        if text:
            print(f"{label}: {text}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
