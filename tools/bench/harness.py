"""Times commands in pairs with a baseline, and keeps the inputs that cases share."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAKE_MODEL = Path(__file__).resolve().parent.parent / "make_model.py"
Command = Sequence[str | Path]

# The layers that bring each preset nearest to about 1, 4 and 16 GB.
LAYERS = {
    "small": {"dense": 2, "moe": 1, "qwen3_5": 1, "gpt_oss": 1},
    "medium": {"dense": 4, "moe": 2, "qwen3_5": 2, "gpt_oss": 1},
    "large": {"dense": 36, "moe": 12, "qwen3_5": 8, "gpt_oss": 8},
}
SMALL_VOCABULARY = 16384
ROOM_NEEDED = {"small": 8e9, "medium": 20e9, "large": 52e9}


@dataclass
class Timing:
    seconds: float
    cpu_seconds: float = 0.0
    peak_mib: float = 0.0
    stdout: str = ""
    # From the disk, and not from the page cache.
    read_bytes: int = 0


@dataclass
class Row:
    """One result. `ratio` is the median over the pairs, and `limit` what it should not pass."""

    name: str
    seconds: float
    cpu_seconds: float = 0.0
    peak_mib: float = 0.0
    baseline: str = ""
    baseline_seconds: float | None = None
    ratio: float | None = None
    ratios: list[float] = field(default_factory=list)
    # Of each side's fastest run, which a slow spell of the baseline cannot flatter.
    fastest_ratio: float | None = None
    limit: float | None = None
    memory_limit_mib: float | None = None
    note: str = ""

    @property
    def met(self) -> bool:
        slow = self.limit is not None and self.ratio is not None and self.ratio > self.limit
        return not slow and (self.memory_limit_mib is None or self.peak_mib <= self.memory_limit_mib)


def compared(
    name: str,
    label: str,
    pairs: list[tuple[Timing, Timing]],
    limit: float | None,
    memory_limit_mib: float | None,
    note: str = "",
) -> Row:
    """The row for some runs of a baseline, each with a run of zoo."""
    ratios = [ours.seconds / theirs.seconds for theirs, ours in pairs]
    return Row(
        name,
        seconds=statistics.median(ours.seconds for _, ours in pairs),
        cpu_seconds=statistics.median(ours.cpu_seconds for _, ours in pairs),
        peak_mib=max(ours.peak_mib for _, ours in pairs),
        baseline=label,
        baseline_seconds=statistics.median(theirs.seconds for theirs, _ in pairs),
        ratio=statistics.median(ratios),
        ratios=ratios,
        fastest_ratio=min(ours.seconds for _, ours in pairs) / min(theirs.seconds for theirs, _ in pairs),
        limit=limit,
        memory_limit_mib=memory_limit_mib,
        note=note,
    )


def timed(command: Command) -> Timing:
    """Run a command, which must succeed, and measure its whole process."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(map(str, command))}: exit {process.returncode}\n{stderr.read()}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Timing(seconds, cpu_seconds, usage.ru_maxrss / 1024, stdout.read(), usage.ru_inblock * 512)


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def size_of(*folders: Path) -> int:
    return sum(path.stat().st_size for folder in folders for path in files_in(folder))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


class Bench:
    """What a case is given. Commands write to `out`, which is removed around each run."""

    def __init__(self, zoo: Path, work: Path, size: str, repeats: int, before: Path | None) -> None:
        self.before = before
        self.zoo, self.work, self.size, self.repeats = zoo, work, size, repeats
        self.out = work / f"out-{os.getpid()}"
        self.cores = len(os.sched_getaffinity(0))
        self.memory_limit_mib = self.by_cores(256, 512)
        self.rows: list[Row] = []
        self.shares_copies = False
        # The runs of `cp -r`, by its label and the size that it copies.
        self._copies: dict[tuple[str, int], list[Timing]] = {}
        self._models = work / "models"
        self._in_use: set[Path] = set()
        self._derived: list[Path] = []
        self._models.mkdir(parents=True, exist_ok=True)

    def by_cores(self, few: float, many: float) -> float:
        """The target for 2 cores, or the one for 16."""
        return many if self.cores >= 16 else few

    def layers(self, preset: str) -> int:
        return LAYERS[self.size][preset]

    def model(self, preset: str, layers: int | None = None, sparse: bool = False, **config: object) -> Path:
        """A model from make_model.py, of this run's size unless `layers` is given. Later runs reuse it."""
        if self.size == "small" and not sparse:
            config.setdefault("vocab_size", SMALL_VOCABULARY)
        layers = layers or self.layers(preset)
        changes = [f"{key}={json.dumps(value)}" for key, value in config.items()]
        name = "-".join([preset, str(layers), *changes])
        return self._kept(name, sparse, preset, f"--layers={layers}", *(f"--set={it}" for it in changes))

    def model_of(self, config: dict[str, Any], sparse: bool = False) -> Path:
        """The same for any config, with the tensors that zoo expects of it."""
        text = json.dumps(config)
        with tempfile.NamedTemporaryFile("w") as file:
            print(text, file=file, flush=True)
            family = config.get("model_type") or config["_class_name"]
            name = f"{family}-{zlib.crc32(text.encode()):08x}"
            return self._kept(name, sparse, file.name, f"--zoo={self.zoo}")

    def _kept(self, name: str, sparse: bool, preset: str, *options: str) -> Path:
        path = self._models / (name + "-sparse" * sparse)
        self._in_use.add(path)
        if not path.exists():
            for other in set(self._models.iterdir()) - self._in_use:
                if shutil.disk_usage(self.work).free < ROOM_NEEDED[self.size]:
                    remove(other)
            remove(self.out)
            timed([sys.executable, MAKE_MODEL, preset, self.out, *options, *["--sparse"] * sparse])
            self.out.rename(path)
            os.sync()
        return path

    def derived(self, command: Command | Callable[[Path], object]) -> Path:
        """An input for this case alone, which a command writes to `out`, or a function to the path given."""
        remove(self.out)
        command(self.out) if callable(command) else timed(command)
        self._derived.append(self.out.rename(f"{self.out}-input-{len(self._derived)}"))
        os.sync()
        return self._derived[-1]

    def end_case(self) -> None:
        for path in [self.out, *self._derived]:
            remove(path)
        self._derived.clear()
        self._in_use.clear()

    def run(self, command: Command) -> Timing:
        """Time one run."""
        remove(self.out)
        try:
            return timed(command)
        finally:
            remove(self.out)
            remove(self.out.with_name(f".{self.out.name}.zoo-work"))

    def against_copy(
        self, name: str, command: Command, source: Path, limit: float | None = None, sync: bool = False
    ) -> Row:
        """Pair a command with `cp -r` of a folder, followed by `sync` if asked."""
        # A clone of the blocks would be no copy.
        script = 'cp -r --reflink=never "$0" "$1"' if clones_files(self.work) else 'cp -r "$0" "$1"'
        copy: Command = ["sh", "-c", script + " && sync" * sync, source, self.out]
        label = "cp -r; sync" if sync else "cp -r"
        if not self.shares_copies or self.before:
            return self.against(name, command, label, copy, limit, self.memory_limit_mib)
        self.run(command)
        key = label, round(size_of(source) / 1e8)
        if key not in self._copies:
            self._copies[key] = [self.run(copy) for _ in range(self.repeats)]
        pairs = [(theirs, self.run(command)) for theirs in self._copies[key]]
        return self.record(compared(name, label, pairs, limit, self.memory_limit_mib))

    def against(
        self,
        name: str,
        command: Command,
        label: str,
        baseline: Command,
        limit: float | None = None,
        memory_limit_mib: float | None = None,
    ) -> Row:
        """Run a command and a baseline in turn, after one run of the command that fills the page cache."""
        if row := self.against_before(name, command):
            return row
        self.run(command)
        pairs = [(self.run(baseline), self.run(command)) for _ in range(self.repeats)]
        return self.record(compared(name, label, pairs, limit, memory_limit_mib))

    def against_before(self, name: str, command: Command) -> Row | None:
        """Under --before, the baseline of a zoo command is the same command of that build."""
        if self.before is None or command[0] != self.zoo:
            return None
        earlier = [self.before, *command[1:]]
        self.run(command)
        # Going second is an advantage or a handicap, so the two take turns at it.
        pairs = []
        for turn in range(self.repeats):
            if turn % 2:
                ours = self.run(command)
                pairs.append((self.run(earlier), ours))
            else:
                pairs.append((self.run(earlier), self.run(command)))
        memory = f"{max(theirs.peak_mib for theirs, _ in pairs):.0f} MiB before"
        return self.record(compared(name, "before", pairs, None, None, memory))

    def within(
        self,
        name: str,
        command: Command,
        seconds: float,
        memory_limit_mib: float | None = None,
        note: str = "",
    ) -> Row:
        """Hold a command against a time allowed."""
        if row := self.against_before(name, command):
            return row
        pairs = [(Timing(seconds), self.run(command)) for _ in range(self.repeats)]
        return self.record(compared(name, "allowed", pairs, 1.0, memory_limit_mib, note))

    def alone(self, name: str, command: Command, memory_limit_mib: float | None = None) -> Row:
        """One run with no baseline, for its memory or for a peer's time."""
        run = self.run(command)
        return self.record(
            Row(name, run.seconds, run.cpu_seconds, run.peak_mib, memory_limit_mib=memory_limit_mib)
        )

    def record(self, row: Row) -> Row:
        self.rows.append(row)
        print(format_row(row), flush=True)
        return row


def clones_files(folder: Path) -> bool:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        Path(scratch, "a").write_text("a")
        clone = ["cp", "--reflink=always", f"{scratch}/a", f"{scratch}/b"]
        return subprocess.run(clone, capture_output=True, check=False).returncode == 0


HEADING = f"{'case':44} {'s':>7} {'CPU s':>7} {'MiB':>6} {'ratio':>6} {'limit':>6}  baseline"


def format_row(row: Row) -> str:
    ratio, limit = ("" if value is None else f"{value:.2f}" for value in (row.ratio, row.limit))
    remarks = [f"{row.baseline} {row.baseline_seconds:.2f} s" if row.baseline_seconds else ""]
    remarks.append(f"({min(row.ratios):.2f} to {max(row.ratios):.2f})" if len(row.ratios) > 1 else "")
    remarks.append(f"fastest {row.fastest_ratio:.2f}" if row.fastest_ratio and len(row.ratios) > 1 else "")
    remarks += [row.note, "" if row.met else "MISSED"]
    figures = f"{row.seconds:7.2f} {row.cpu_seconds:7.2f} {row.peak_mib:6.0f} {ratio:>6} {limit:>6}"
    return f"{row.name:44} {figures}  {' '.join(filter(None, remarks))}"
