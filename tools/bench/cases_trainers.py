"""Exports of verl's and ZeRO's checkpoints, beside their own tools where those are installed."""

import importlib.util
import shutil
import sys
from pathlib import Path

from harness import Bench, Command

# One rank after another, in one process: FSDP itself would need several times the model in memory.
# The DTensors are PyTorch's own, and the files have no optimizer moments, which no export reads.
SAVE = """
import json, sys, torch
from pathlib import Path
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

kind, hf, out, ranks = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), 2
weights = {name: t for path in sorted(hf.glob("*.safetensors")) for name, t in load_file(path).items()}
out.mkdir()

def verl(rank):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("fsdp",))
    share = lambda t: DTensor.from_local(t.chunk(ranks)[rank].float(), mesh, [Shard(0)], run_check=False)
    torch.save({name: share(t) for name, t in weights.items()}, out / f"model_world_size_2_rank_{rank}.pt")
    (out / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": ranks}))
    torch.distributed.destroy_process_group()

def zero3(rank):
    pieces = [t.flatten().chunk(ranks)[rank] for t in weights.values()]
    flat = torch.empty(sum(map(len, pieces)))
    for piece, place in zip(pieces, flat.split([len(piece) for piece in pieces])):
        place.copy_(piece)
    state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
    shapes = [{name: t.shape for name, t in weights.items()}]
    model = {"module": {}, "buffer_names": [], "shared_params": {}, "param_shapes": shapes}
    (step := out / "global_step1").mkdir(exist_ok=True)
    torch.save({"optimizer_state_dict": state}, step / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    torch.save(model | {"dp_world_size": ranks}, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    (out / "latest").write_text(step.name)

for rank in range(ranks):
    {"verl": verl, "zero3": zero3}[kind](rank)
"""


def export(bench: Bench, kind: str, name: str) -> Path:
    """Time the export of the dense model from 2 ranks in fp32, and give their folder."""
    model = bench.model("dense")
    source = bench.derived([sys.executable, "-c", SAVE, kind, model, bench.out])
    command: Command = [bench.zoo, "convert", "dist-to-hf", source, bench.out, "--origin", model, "--no-sync"]
    bench.against_copy(name, command, source, 1.0)
    return source


def case_verl(bench: Bench) -> None:
    source = export(bench, "verl", "dense, from verl's 2 FSDP ranks")
    if importlib.util.find_spec("verl"):
        shutil.copytree(bench.model("dense"), source / "huggingface", ignore=shutil.ignore_patterns("model*"))
        merge = ["merge", "--backend=fsdp", f"--local_dir={source}", f"--target_dir={bench.out}"]
        bench.alone("the same by verl's model_merger", [sys.executable, "-m", "verl.model_merger", *merge])


def case_zero(bench: Bench) -> None:
    source = export(bench, "zero3", "dense, from 2 ranks of ZeRO-3")
    if importlib.util.find_spec("deepspeed"):
        script: Command = [sys.executable, "-m", "deepspeed.utils.zero_to_fp32"]
        bench.alone("the same by zero_to_fp32.py", [*script, source, bench.out, "--safe_serialization"])
