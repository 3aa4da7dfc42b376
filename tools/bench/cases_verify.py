"""Digests and weight comparisons against a file copy."""

from pathlib import Path

from harness import Bench, Command


def as_megatron(bench: Bench, model: Path) -> Path:
    return bench.derived(
        [bench.zoo, "convert", "hf-to-dist", model, bench.out, "--trainer=megatron", "--no-sync"]
    )


def read_both_layouts(bench: Bench, preset: str) -> None:
    model = bench.model(preset)
    converted = as_megatron(bench, model)
    bench.against_copy(f"{preset}: digest", [bench.zoo, "digest", model], model, 1.0)
    bench.against_copy(f"{preset}: digest of torch_dist", [bench.zoo, "digest", converted], converted, 1.0)
    weights: Command = [bench.zoo, "verify", model, converted, "--weights-only"]
    bench.against_copy(f"{preset}: verify --weights-only", weights, model, 1.5)
    bench.against_copy(f"{preset}: verify torch_dist alone", [bench.zoo, "verify", converted], converted)


def case_dense(bench: Bench) -> None:
    read_both_layouts(bench, "dense")


def case_moe(bench: Bench) -> None:
    read_both_layouts(bench, "moe")


def case_quantized(bench: Bench) -> None:
    model = bench.model("dense")
    for scheme in ("int4", "fp8"):
        quantized = bench.derived([bench.zoo, "quantize", model, bench.out, f"--{scheme}", "--no-sync"])
        weights: Command = [bench.zoo, "verify", model, quantized, "--weights-only"]
        bench.against_copy(f"dense: verify --weights-only, {scheme}", weights, model)
