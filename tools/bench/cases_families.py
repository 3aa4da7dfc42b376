"""What planning costs for the largest family."""

from harness import Bench, Command, Row

SECONDS, MEMORY_MIB = 2.0, 300


def case_planning(bench: Bench) -> None:
    """All of DeepSeek-V3 in FP8, as files of holes. The limit is absolute, so the ratio is over 2 s."""
    model = bench.model("deepseek_v3", 61, sparse=True)
    for name, options in [("plain", []), ("TP 8, PP 4, EP 32", ["--tp=8", "--pp=4", "--ep=32", "--etp=1"])]:
        command: Command = [bench.zoo, "convert", "hf-to-dist", model, bench.out, "--dry-run", *options]
        runs = sorted((bench.run(command) for _ in range(bench.repeats)), key=lambda run: run.seconds)
        median = runs[len(runs) // 2]
        row = Row(
            f"planning DeepSeek-V3, {name}",
            median.seconds,
            median.cpu_seconds,
            max(run.peak_mib for run in runs),
            ratio=median.seconds / SECONDS,
            limit=1.0,
            memory_limit_mib=MEMORY_MIB,
            note=f"ratio over {SECONDS:g} s",
        )
        bench.record(row)
