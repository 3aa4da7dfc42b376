"""The GPU's passes beside transformers, its fused kernel beside a copy, and its encoders beside the CPU's."""

import functools
import json
import random
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from harness import Bench, Command, Row, timed

HERE = Path(__file__).parent
LENGTH = 2048
TOKENS = ",".join(map(str, random.Random(0).sample(range(16384), LENGTH)))


def on_gpu(case: Callable[[Bench], None]) -> Callable[[Bench], None]:
    @functools.wraps(case)
    def run(bench: Bench) -> None:
        if shutil.which("nvidia-smi"):
            case(bench)
        else:
            name = f"{case.__module__.removeprefix('cases_')}.{case.__name__.removeprefix('case_')}"
            print(f"{name} skipped: there is no NVIDIA GPU", flush=True)

    return run


def gpu_mib(command: Command) -> float:
    """The most GPU memory that a command adds, context and libraries included, sampled every 20 ms."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    before = float(timed(query).stdout)
    with subprocess.Popen([*query, "--loop-ms=20"], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            timed(command)
        finally:
            watcher.terminate()
        return max(map(float, watcher.communicate()[0].split())) - before


def beside_transformers(bench: Bench, name: str, model: Path) -> None:
    """zoo's whole process in f32 against theirs in bf16, which writes nothing. Then the passes alone."""
    forward: Command = [bench.zoo, "forward", model, "--tokens", TOKENS, "--device=cuda", "--out", bench.out]
    in_bf16: Command = [*forward, "--precision=bf16"]
    theirs: Command = [sys.executable, HERE / "gpu_transformers.py", model, TOKENS]
    peer = json.loads(timed([*theirs, bench.derived(forward), bench.derived(in_bf16)]).stdout)

    def error(whose: str) -> str:
        return f"error {peer[f'{whose}_worst']:.1e} (median token {peer[f'{whose}_median']:.1e})"

    print(f"{name}: in f32, {error('zoo_f32')}", flush=True)
    bench.against(f"{name}: forward", forward, "transformers", theirs, limit=0.25)

    ours = statistics.median(
        json.loads(bench.run([*in_bf16, "--repeat=10", "--json"]).stdout)["repeat_seconds"]
    )
    note = f"{ours * 1e3:.1f} against {peer['pass'] * 1e3:.1f} ms"
    note += f"; {error('zoo_bf16')}, theirs {error('own_bf16')}"
    row = Row(f"{name}: resident bf16 pass", ours, ratio=ours / peer["pass"], limit=1.25, note=note)
    row.baseline, row.baseline_seconds = "transformers", peer["pass"]
    bench.record(row)


def passes(bench: Bench, name: str, model: Path, *layout: str) -> None:
    beside_transformers(bench, name, model)
    dist = bench.derived([bench.zoo, "convert", "hf-to-dist", model, bench.out, "--no-sync", *layout])
    verify: Command = [bench.zoo, "verify", model, dist, "--device=cuda", f"--seq-len={LENGTH}"]
    bench.record(Row(f"{name}: verify, GPU memory", 0.0, peak_mib=gpu_mib(verify), memory_limit_mib=8192))
    bench.within(f"{name}: verify", verify, 8.0)


@on_gpu
def case_dense(bench: Bench) -> None:
    passes(bench, "dense", bench.model("dense"))


@on_gpu
def case_moe(bench: Bench) -> None:
    passes(bench, "moe", bench.model("moe", min(8, bench.layers("moe"))), "--trainer=megatron")


@on_gpu
def case_depth(bench: Bench) -> None:
    """The input is sparse, since its values have no bearing on memory."""
    for layers in (4, 108):
        model = bench.model("dense", layers, sparse=True)
        verify: Command = [bench.zoo, "verify", model, model, "--device=cuda", f"--seq-len={LENGTH}"]
        bench.record(
            Row(f"{layers} layers: verify, GPU memory", 0.0, 0.0, gpu_mib(verify), memory_limit_mib=8192)
        )


@on_gpu
def case_fused(bench: Bench) -> None:
    for form in (["bfloat16"], ["float32"], ["bfloat16", "diffusion"]):
        times = json.loads(timed([sys.executable, HERE / "gpu_fused.py", *form]).stdout)
        fused, copy = times["fused"], min(times["copy"], times["long_copy"])
        note = (
            f"{fused * 1e6:.1f} us, {copy / fused:.0%} of a copy's {times['bytes'] / copy / 1e12:.2f} TB/s;"
            f" a copy of its size {times['copy'] * 1e6:.1f} us; eager chain {times['eager'] * 1e6:.0f} us"
        )
        bench.record(
            Row(f"fused kernel, {', '.join(form)}", fused, ratio=fused / copy, limit=1 / 0.8, note=note)
        )


@on_gpu
def case_quantize(bench: Bench) -> None:
    for scheme in ("--int4", "--fp8"):
        command: Command = [bench.zoo, "quantize", bench.model("dense"), bench.out, scheme, "--no-sync"]
        bench.against(
            f"dense: {scheme} on the GPU", [*command, "--device=cuda"], "CPU", [*command, "--device=cpu"]
        )
