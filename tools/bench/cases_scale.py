"""Planning and one part of DeepSeek-V3 and Kimi-K2, and time against the number of tensors."""

import json
import math
import struct
from array import array
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from runpy import run_path

from harness import MAKE_MODEL, Bench, Command

LAYOUTS = {"plain": "", "TP 8, PP 4, EP 32": "--tp=8 --pp=4 --ep=32 --etp=1", "expert TP 8": "--tp=8"}
DEEPSEEK_V3 = run_path(str(MAKE_MODEL.with_name("model_shapes.py")))["PRESETS"]["deepseek_v3"]
# Where Kimi-K2 differs from DeepSeek-V3.
KIMI_K2 = dict(
    first_k_dense_replace=1,
    n_group=1,
    topk_group=1,
    n_routed_experts=384,
    num_attention_heads=64,
    num_key_value_heads=64,
    num_nextn_predict_layers=0,
    vocab_size=163840,
)
KIMI_EXPERTS = range(1, 61), 384, 7168, 2048
KIMI_LAYOUT = "--trainer=slime --tp=8 --pp=8 --ep=16 --etp=1 --decoder-last-pipeline-num-layers=5".split()
TINY = dict(
    hidden_size=32,
    intermediate_size=32,
    moe_intermediate_size=16,
    kv_lora_rank=16,
    q_lora_rank=16,
    vocab_size=1024,
)
RANK = 16


def case_deepseek(bench: Bench) -> None:
    """All of DeepSeek-V3 in FP8, as files of holes."""
    model = bench.model("deepseek_v3", 61, sparse=True)
    command: Command = [bench.zoo, "convert", "hf-to-dist", model, bench.out, "--trainer=slime", "--no-sync"]
    for name, options in LAYOUTS.items():
        bench.within(f"DeepSeek-V3: plan, {name}", [*command, "--dry-run", *options.split()], 2.0, 300)
    bench.alone("DeepSeek-V3: part 200 of 512", [*command, "--part=200/512"], 1024)


def case_many_tensors(bench: Bench) -> None:
    """92,000 tensors against 9,000, all tiny, with 256 open files at most."""

    def convert(layers: int) -> Command:
        sizes = {"hidden_size": 64, "head_dim": 8, "moe_intermediate_size": 16, "vocab_size": 256}
        model = bench.model("moe", layers, sparse=True, **sizes)
        limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
        return [
            *limited,
            bench.zoo,
            "convert",
            "hf-to-dist",
            model,
            bench.out,
            "--trainer=slime",
            "--no-sync",
        ]

    bench.against("ten times the tensors", convert(240), "a tenth", convert(24), limit=12)


def kimi(bench: Bench, in_fp8: bool, **sizes: object) -> Path:
    """Kimi-K2 as files of holes: 70,000 weights, and in FP8 as many scales."""
    if in_fp8:
        return bench.model("deepseek_v3", 61, True, **KIMI_K2, **sizes)
    config = DEEPSEEK_V3 | KIMI_K2 | sizes
    del config["quantization_config"]
    return bench.model_of(config, sparse=True)


def write_adapter(folder: Path, factors: Iterable[tuple[str, list[int]]], **config: object) -> None:
    """Rank 16 in f32, and zeros but for one value in each of its first factors.

    It holds no list of them, since every command that the harness starts would seem to have that memory.
    """
    folder.mkdir()
    config |= dict(peft_type="LORA", peft_version="0.19.1", r=RANK, lora_alpha=2 * RANK)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    offsets = array("Q", [0])
    with (folder / "adapter_model.safetensors").open("wb") as file:
        file.write(bytes(8) + b'{"__metadata__":{}')
        for name, shape in factors:
            offsets.append(offsets[-1] + 4 * math.prod(shape))
            entry = json.dumps(dict(dtype="F32", shape=shape, data_offsets=list(offsets[-2:])))
            file.write(f',"base_model.model.{name}.weight":{entry}'.encode())
        file.write(b"}")
        start = file.tell()
        file.truncate(start + offsets[-1])
        # zoo would read all of an adapter of zeros, to warn of it.
        for offset in offsets[:-1][:2500]:
            file.seek(start + offset)
            file.write(struct.pack("<f", 1))
        file.seek(0)
        file.write(struct.pack("<Q", start - 8))


def split_adapter(folder: Path, layers: range, experts: int, hidden: int, width: int) -> None:
    """A pair of factors for each projection of each expert."""
    shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    factors = (
        (f"model.layers.{layer}.mlp.experts.{expert}.{part}.{factor}", shape)
        for layer, expert, (part, (rows, columns)) in product(layers, range(experts), shapes.items())
        for factor, shape in (("lora_A", [RANK, columns]), ("lora_B", [rows, RANK]))
    )
    write_adapter(folder, factors, target_modules=r".*\.experts\.\d+\.\w+_proj")


def fused_adapter(folder: Path, layers: range, experts: int, hidden: int, width: int) -> None:
    """Two pairs for all experts of a layer, as PEFT saves them with transformers 5."""
    shapes = {"experts.base_layer": (2 * width, hidden), "experts": (hidden, width)}
    factors = (
        (f"model.layers.{layer}.mlp.{wrapper}.{factor}", shape)
        for layer, (wrapper, (rows, columns)) in product(layers, shapes.items())
        for factor, shape in (("lora_A", [experts * RANK, columns]), ("lora_B", [rows, experts * RANK]))
    )
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    write_adapter(folder, factors, target_modules=[], target_parameters=parameters)


def case_kimi_plans(bench: Bench) -> None:
    """Planning alone should take at most 128 MiB."""
    fp8, bf16, out = kimi(bench, True), kimi(bench, False), bench.out
    adapter = bench.derived(lambda folder: split_adapter(folder, *KIMI_EXPERTS))
    copies = [bench.derived(["cp", "-rs", bf16, out]) for _ in range(2)]
    # Its files cannot have holes, so it has the real number of tensors and chunks, and tiny ones.
    dist = bench.derived([bench.zoo, "convert", "hf-to-dist", kimi(bench, False, **TINY), out, *KIMI_LAYOUT])
    plans: dict[str, Command] = {
        "bf16 to torch_dist": ["convert", "hf-to-dist", bf16, out, *KIMI_LAYOUT],
        "FP8 to torch_dist": ["convert", "hf-to-dist", fp8, out, *KIMI_LAYOUT],
        "FP8 to per-rank files": ["convert", "hf-to-dist", fp8, out, *KIMI_LAYOUT, "--format=torch"],
        "dist-to-hf": ["convert", "dist-to-hf", dist, out],
        "reshard": ["convert", "reshard", dist, out, "--tp=4", "--ep=8", "--etp=1"],
        "dequantize": ["dequantize", fp8, out],
        "quantize to FP8": ["quantize", bf16, out, "--fp8"],
        "quantize to INT4": ["quantize", bf16, out, "--int4"],
        "merge lora": ["merge", "lora", bf16, adapter, out],
        "merge models": ["merge", "models", bf16, *copies, out],
        "delta": ["delta", "make", fp8, fp8, out, "--format=slime", "--version=1"],
    }
    for name, command in plans.items():
        bench.alone(f"Kimi-K2: plan, {name}", [bench.zoo, *command, "--dry-run"], 128)
    bench.alone("Kimi-K2: inspect", [bench.zoo, "inspect", fp8], 128)


def case_kimi_parts(bench: Bench) -> None:
    """Any command should take at most 512 MiB."""
    fp8, bf16, part = kimi(bench, True), kimi(bench, False), "--part=2000/8192"
    adapter = bench.derived(lambda folder: fused_adapter(folder, *KIMI_EXPERTS))
    convert: Command = ["convert", "hf-to-dist", fp8, bench.out, "--no-sync", *KIMI_LAYOUT]
    with_expert_tp: Command = [word for word in convert if word != "--etp=1"]
    commands: dict[str, Command] = {
        "to torch_dist": convert,
        "the same, expert TP 8": with_expert_tp,
        "the same as per-rank files": [*with_expert_tp, "--format=torch"],
        "fused adapter": ["merge", "lora", bf16, adapter, bench.out, "--no-sync", "--threads=16"],
        "digest": ["digest", fp8],
        "verify": ["verify", fp8, bf16, "--weights-only"],
    }
    for name, command in commands.items():
        bench.alone(f"Kimi-K2: a part, {name}", [bench.zoo, *command, part], 512)


def case_fused_adapter(bench: Bench) -> None:
    """Threads work on different layers, and the factors that they hold must fit the budget together."""
    # The factors are as large as for Qwen3-30B-A3B's down projections. Narrow experts save the disk.
    layers, width = 16, 64
    model = bench.model("moe", layers, sparse=True, moe_intermediate_size=width, head_dim=8, vocab_size=256)
    adapter = bench.derived(lambda folder: fused_adapter(folder, range(layers), 128, 2048, width))
    merge: Command = [bench.zoo, "merge", "lora", model, adapter, bench.out, "--no-sync", "--threads=16"]
    for budget in (384, 64):
        command = [*merge, "--max-shard-size=100MB", f"--max-memory={budget}MiB"]
        bench.alone(f"fused adapter, 16 threads, {budget} MiB", command, budget + 64)
