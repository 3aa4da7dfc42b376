"""Conversion against a file copy, and its memory as models grow."""

from pathlib import Path

from harness import Bench, Command


def convert(bench: Bench, direction: str, source: Path, *options: str) -> Command:
    return [bench.zoo, "convert", direction, source, bench.out, *options]


def both_ways(
    bench: Bench, name: str, model: Path, limit: float, *options: str, other: str = "dist", sync: bool = False
) -> None:
    flags = [] if sync else ["--no-sync"]
    there = convert(bench, f"hf-to-{other}", model, *options, *flags)
    bench.against_copy(f"{name}: hf-to-{other}", there, model, limit, sync)
    converted = bench.derived(there)
    back = convert(bench, f"{other}-to-hf", converted, *flags)
    bench.against_copy(f"{name}: {other}-to-hf", back, converted, limit, sync)


def case_dense(bench: Bench) -> None:
    both_ways(bench, "dense", bench.model("dense"), bench.by_cores(1.0, 0.5))


def case_sharded(bench: Bench) -> None:
    both_ways(bench, "dense, TP 4, PP 2", bench.model("dense"), bench.by_cores(1.0, 0.5), "--tp=4", "--pp=2")


def case_sync(bench: Bench) -> None:
    both_ways(bench, "dense, synced", bench.model("dense"), 1.0, sync=True)


def case_paddle(bench: Bench) -> None:
    both_ways(bench, "dense", bench.model("dense"), bench.by_cores(2.0, 0.5), other="paddle")


def case_moe(bench: Bench) -> None:
    both_ways(bench, "moe", bench.model("moe"), bench.by_cores(1.0, 0.5), "--trainer=megatron")


def case_fused_experts(bench: Bench) -> None:
    # Megatron wants a layer of full attention among however few there are.
    model = bench.model("qwen3_5", full_attention_interval=min(4, bench.layers("qwen3_5")))
    both_ways(bench, "Qwen3.5", model, bench.by_cores(1.0, 0.5), "--trainer=megatron")


def case_transposed_experts(bench: Bench) -> None:
    both_ways(bench, "GPT-OSS", bench.model("gpt_oss"), bench.by_cores(1.5, 0.75), "--trainer=megatron")


def case_memory(bench: Bench) -> None:
    """The input is sparse, since its values have no bearing on memory."""
    for name, layers, vocabulary in [
        ("4 layers", 4, 16384),
        ("8 layers", 8, 16384),
        ("2 GB tensor", 1, 262144),
    ]:
        model = bench.model("dense", layers, sparse=True, vocab_size=vocabulary)
        there = convert(bench, "hf-to-dist", model, "--no-sync")
        bench.alone(f"memory, {name}: hf-to-dist", there, bench.memory_limit_mib)
        back = convert(bench, "dist-to-hf", bench.derived(there), "--no-sync")
        bench.alone(f"memory, {name}: dist-to-hf", back, bench.memory_limit_mib)
