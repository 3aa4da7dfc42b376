"""Merging into, quantizing and converting Qwen-Image 2.1's transformer, against a file copy, and its step."""

import json
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from cases_gpu import on_gpu
from cases_merge import merge, write_ones
from cases_quantize import quantize
from harness import Bench, Command, Row, timed

# All 32 blocks are 7.1 billion values, or 14.2 GB.
BLOCKS = {"small": 2, "medium": 8, "large": 32}
RANK = 16


def transformer(bench: Bench) -> Path:
    return bench.model_of({"_class_name": "QwenImage21Transformer2DModel", "num_layers": BLOCKS[bench.size]})


def write_lora(bench: Bench, model: Path, folder: Path) -> None:
    """In kohya's spelling, on every matrix of the blocks."""
    listing = json.loads(subprocess.check_output([bench.zoo, "--json", "inspect", model, "--tensors"]))
    shapes = {}
    for name, tensor in listing["tensors"].items():
        if name.startswith("transformer_blocks.") and len(tensor["shape"]) == 2:
            rows, columns = tensor["shape"]
            module = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            shapes[f"{module}.lora_down.weight"] = [RANK, columns]
            shapes[f"{module}.lora_up.weight"] = [rows, RANK]
            shapes[f"{module}.alpha"] = []
    folder.mkdir()
    write_ones(folder / "lora.safetensors", shapes)


def case_lora(bench: Bench) -> None:
    model = transformer(bench)
    lora = bench.derived(partial(write_lora, bench, model)) / "lora.safetensors"
    bench.against_copy("diffusion: merge lora", merge(bench, model, lora), model, bench.by_cores(2.0, 0.6))


def case_fp8(bench: Bench) -> None:
    model = transformer(bench)
    command = quantize(bench, model, "--fp8")
    bench.against_copy("diffusion: quantize, FP8", command, model, bench.by_cores(1.0, 0.35))


def case_comfyui(bench: Bench) -> None:
    """Without a limit: the threads that write one file wait for its lock."""
    model = transformer(bench)
    file = bench.out / "model.safetensors"
    command: Command = [bench.zoo, "convert", "hf-to-comfyui", model, file, "--no-sync"]
    bench.against_copy("diffusion: to ComfyUI's file", command, model)


@on_gpu
def case_step(bench: Bench) -> None:
    """One step at 4,096 image tokens, with the weights resident on both sides."""
    model, peer = transformer(bench), Path(__file__).parent / "gpu_diffusers.py"
    inputs = bench.derived([sys.executable, peer, "inputs", bench.out])
    forward: Command = [bench.zoo, "forward", model, "--inputs", inputs, "--device=cuda", "--out", bench.out]
    in_bf16: Command = [*forward, "--precision=bf16"]
    results = [bench.derived(forward), bench.derived(in_bf16)]
    theirs = json.loads(timed([sys.executable, peer, "run", model, inputs, *results]).stdout)
    account = json.loads(bench.run([*in_bf16, "--repeat=10", "--json"]).stdout)
    ours = statistics.median(account["repeat_seconds"])
    note = f"{ours * 1e3:.1f} against {theirs['pass'] * 1e3:.1f} ms; error {theirs['zoo_bf16']:.1e}"
    note += f", theirs {theirs['own_bf16']:.1e}; in f32 {theirs['zoo_f32']:.1e}"
    row = Row("diffusion: resident bf16 step", ours, ratio=ours / theirs["pass"], limit=1.0)
    row.baseline, row.baseline_seconds, row.note = (
        "diffusers",
        theirs["pass"],
        "; ".join([note, *account["notes"]]),
    )
    bench.record(row)
