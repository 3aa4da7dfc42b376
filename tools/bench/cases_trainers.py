"""Exports of verl's and ZeRO's checkpoints, beside their own tools from the folder that ZOO_PEERS names."""

import os
import shutil
import sys
from pathlib import Path

from harness import Bench, Command

PEER = Path(__file__).with_name("trainer_peer.py")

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


def saved_by(bench: Bench, kind: str) -> Path:
    """The dense model as 2 ranks save it in fp32."""
    return bench.derived([sys.executable, "-c", SAVE, kind, bench.model("dense"), bench.out])


def export(bench: Bench, source: Path) -> Command:
    origin = bench.model("dense")
    return [bench.zoo, "convert", "dist-to-hf", source, bench.out, "--origin", origin, "--no-sync"]


def time_peer(bench: Bench, name: str, trainer: str, arguments: Command) -> None:
    if peers := os.environ.get("ZOO_PEERS"):
        bench.alone(name, [sys.executable, PEER, peers, trainer, *arguments])
    else:
        print(f"{name}: skipped, since ZOO_PEERS is not set; see {PEER.name}", flush=True)


def case_verl(bench: Bench) -> None:
    source = saved_by(bench, "verl")
    shutil.copytree(bench.model("dense"), source / "huggingface", ignore=shutil.ignore_patterns("model*"))
    bench.against_copy("dense, from verl's 2 FSDP ranks", export(bench, source), source, 1.0)
    merge = ["merge", "--backend=fsdp", f"--local_dir={source}", f"--target_dir={bench.out}"]
    time_peer(bench, "the same by verl's model_merger", "verl", merge)


def case_zero(bench: Bench) -> None:
    source = saved_by(bench, "zero3")
    bench.against_copy("dense, from 2 ranks of ZeRO-3", export(bench, source), source, 1.0)
    # DeepSpeed's script writes only fp32.
    bench.against_copy("the same in fp32", [*export(bench, source), "--dtype=f32"], source)
    time_peer(bench, "the same by zero_to_fp32.py", "deepspeed", [source, bench.out, "--safe_serialization"])
