"""Merging a rank-16 adapter on all projections, against a file copy and beside PEFT."""

import json
import math
import struct
import sys
from functools import partial
from pathlib import Path

from harness import Bench, Command, Row

PEER = Path(__file__).with_name("peft_peer.py")


def adapter_for(bench: Bench, model: Path, *options: str) -> Path:
    return bench.derived([sys.executable, PEER, "make", model, bench.out, *options])


def merge(bench: Bench, model: Path, adapter: Path) -> Command:
    return [bench.zoo, "merge", "lora", model, adapter, bench.out, "--no-sync"]


def case_lora(bench: Bench) -> None:
    model = bench.model("dense")
    adapter = adapter_for(bench, model)
    ours = bench.against_copy("merge lora", merge(bench, model, adapter), model, bench.by_cores(2.0, 0.6))
    run = bench.run([sys.executable, PEER, "merge", model, bench.out, f"--adapter={adapter}"])
    copy = ours.baseline_seconds
    ratio = run.seconds / copy if copy else None
    bench.record(
        Row("merge lora: PEFT", run.seconds, run.cpu_seconds, run.peak_mib, ours.baseline, copy, ratio)
    )


def case_dora(bench: Bench) -> None:
    model = bench.model("dense")
    bench.against_copy("merge lora, DoRA", merge(bench, model, adapter_for(bench, model, "--dora")), model)


def case_experts(bench: Bench) -> None:
    model = bench.model("moe")
    bench.against_copy("merge lora, fused experts", merge(bench, model, adapter_for(bench, model)), model)


def write_many_modules(folder: Path, with_patterns: bool) -> None:
    """A model of 4,800 small experts' projections, and in `adapter/` factors for each."""
    modules = [
        f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj"
        for layer in range(25)
        for expert in range(64)
        for part in ("gate", "up", "down")
    ]
    config = dict(peft_type="LORA", r=2, lora_alpha=4, target_modules=modules)
    if with_patterns:
        config |= dict(r=8, rank_pattern=dict.fromkeys(modules, 2), alpha_pattern=dict.fromkeys(modules, 4))
    factors = {"lora_A": [2, 16], "lora_B": [16, 2]}
    (folder / "adapter").mkdir(parents=True)
    (folder / "base").mkdir()
    (folder / "base/config.json").write_text(json.dumps(dict(model_type="many")))
    (folder / "adapter/adapter_config.json").write_text(json.dumps(config))
    write_ones(folder / "base/model.safetensors", {f"{module}.weight": [16, 16] for module in modules})
    write_ones(
        folder / "adapter/adapter_model.safetensors",
        {f"base_model.model.{module}.{name}.weight": factors[name] for module in modules for name in factors},
    )


def write_ones(path: Path, shapes: dict[str, list[int]]) -> None:
    """Without torch, whose memory every command that the harness starts would seem to have."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = dict(dtype="F32", shape=shape, data_offsets=[start, end])
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(struct.pack("<f", 1) * math.prod(shape) for shape in shapes.values())


def case_patterns(bench: Bench) -> None:
    """A rank and an alpha for each module, as adaptive methods save them, should cost little."""
    folders = [bench.derived(partial(write_many_modules, with_patterns=on)) for on in (True, False)]
    patterned, uniform = (merge(bench, folder / "base", folder / "adapter") for folder in folders)
    bench.against("merge lora, a pattern for each of 4,800 modules", patterned, "no patterns", uniform)
