"""Quantizing and dequantizing against a file copy, and against llm-compressor where it is installed."""

import importlib.util
import sys
from pathlib import Path

from harness import Bench, Command, remove

# zoo's options, and llm-compressor's name for the same layout.
FORMATS = {
    "INT4": ("--int4", "W4A16"),
    "FP8": ("--fp8", "FP8_BLOCK"),
    "NVFP4": ("--nvfp4", "NVFP4A16"),
    "MXFP8": ("--mxfp8", "MXFP8"),
    "INT8": ("--int8", "W8A8"),
}

LLM_COMPRESSOR = """
import os, sys
from llmcompressor import model_free_ptq
ignore = ["lm_head", "re:.*embed_tokens", "re:.*norm", "re:.*mlp.gate$"]
source, out, scheme = sys.argv[1:]
model_free_ptq(source, out, scheme, ignore=ignore, device="cpu", max_workers=len(os.sched_getaffinity(0)))
"""


def quantize(bench: Bench, model: Path, *options: str) -> Command:
    return [bench.zoo, "quantize", model, bench.out, "--no-sync", *options]


def both_ways(bench: Bench, preset: str) -> None:
    model, limit = bench.model(preset), bench.by_cores(1.0, 0.35)
    for name, (option, _) in FORMATS.items():
        there = quantize(bench, model, option)
        bench.against_copy(f"{preset}: quantize, {name}", there, model, limit)
        quantized = bench.derived(there)
        back: Command = [bench.zoo, "dequantize", quantized, bench.out, "--no-sync"]
        # The model is as large as what dequantizing writes.
        bench.against_copy(f"{preset}: dequantize, {name}", back, model, limit)
        # Together the formats would take more than twice the model's room.
        remove(quantized)


def case_dense(bench: Bench) -> None:
    both_ways(bench, "dense")


def case_moe(bench: Bench) -> None:
    both_ways(bench, "moe")
    model = bench.model("moe")
    bench.against_copy(
        "moe: quantize, MXFP4", quantize(bench, model, "--mxfp4"), model, bench.by_cores(1.0, 0.35)
    )


def case_mse(bench: Bench) -> None:
    model = bench.model("dense")
    command = quantize(bench, model, "--int4", "--method=mse")
    bench.against_copy("dense: --int4 --method=mse", command, model, bench.by_cores(2.0, 0.5))


def case_other_methods(bench: Bench) -> None:
    model = bench.model("dense")
    for options in ["--int4 --method=minmax", "--nvfp4 --method=mse", "--fp8 --strategy=tensor"]:
        bench.against_copy(f"dense: {options}", quantize(bench, model, *options.split()), model)


def case_llm_compressor(bench: Bench) -> None:
    if importlib.util.find_spec("llmcompressor") is None:
        print("llm-compressor is left out: `pip install llmcompressor` adds it")
        return
    model = bench.model("dense")
    for name, (option, scheme) in FORMATS.items():
        peer: Command = [sys.executable, "-c", LLM_COMPRESSOR, model, bench.out, scheme]
        bench.against(f"dense: quantize, {name}", quantize(bench, model, option), "llm-compressor", peer, 1.0)
