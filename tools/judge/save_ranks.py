"""Saves a Hugging Face model as the ranks of a data-parallel run on the CPU would.

    save_ranks.py KIND HF OUT --ranks 3

PyTorch's own FSDP shards the model, or DeepSpeed, which must then be installed.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

FSDP_KINDS = ["fsdp2", "hsdp", "fsdp1", "fsdp1-without-mesh", "safetensors"]
ZERO_KINDS = ["zero1", "zero2", "zero3"]


def load(args: argparse.Namespace, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(args.hf, dtype=dtype)
    if args.adapter:
        from peft import PeftModel

        return PeftModel.from_pretrained(model, args.adapter, is_trainable=True)
    return model


def fsdp_state(args: argparse.Namespace) -> dict[str, Any]:
    from torch.distributed import fsdp

    model = load(args, torch.float32)
    if args.kind == "hsdp":
        mesh = init_device_mesh("cpu", (2, args.ranks // 2), mesh_dim_names=("ddp", "fsdp"))
    else:
        mesh = init_device_mesh("cpu", (args.ranks,), mesh_dim_names=("fsdp",))
    if not args.kind.startswith("fsdp1"):
        fsdp.fully_shard(model, mesh=mesh)
        return dict(model.state_dict())
    wrapper = fsdp.FullyShardedDataParallel
    model = wrapper(model, device_id=torch.device("cpu"), device_mesh=mesh if args.kind == "fsdp1" else None)
    with wrapper.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
        return dict(model.state_dict())


def save_fsdp(args: argparse.Namespace, rank: int) -> None:
    state = fsdp_state(args)
    if args.kind == "safetensors":
        from torch.distributed import checkpoint

        writer = checkpoint.HuggingFaceStorageWriter(str(args.out), save_distributed=True)
        checkpoint.save(state, storage_writer=writer)
        return
    torch.save(state, args.out / f"model_world_size_{args.ranks}_rank_{rank}.pt")
    if rank == 0:
        settings = {"FSDP_version": 1 if args.kind.startswith("fsdp1") else 2, "world_size": args.ranks}
        (args.out / "fsdp_config.json").write_text(json.dumps(settings))


def save_zero(args: argparse.Namespace) -> None:
    import deepspeed

    # Otherwise it compiles a faster all-reduce, which takes a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = load(args, torch.bfloat16)
    for name, parameter in model.named_parameters():
        if args.freeze and args.freeze in name:
            parameter.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[it for it in trained if (it.ndim > 1) == is_matrix] for is_matrix in (True, False)]
    optimizer = torch.optim.SGD([{"params": group} for group in groups if group], lr=args.rate)
    zero = {"stage": int(args.kind[-1]), "reduce_bucket_size": 100_000, "sub_group_size": args.sub_group}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero | {"allgather_bucket_size": 100_000},
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if args.rate:
        ids = torch.arange(8)[None]
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
    engine.save_checkpoint(args.out)


def run_rank(args: argparse.Namespace, rank: int, store: str, all_done: Any) -> None:
    # This replaces the thread pool that the fork broke. transformers' loading threads would race to do so.
    torch.set_num_threads(1)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(args.ranks)}
    dist.init_process_group("gloo", f"file://{store}", world_size=args.ranks, rank=rank)
    if args.kind in ZERO_KINDS:
        save_zero(args)
    else:
        save_fsdp(args, rank)
    dist.barrier()
    # A rank that left now could close its sockets while another is still within gloo's barrier.
    all_done.wait(timeout=120)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=FSDP_KINDS + ZERO_KINDS)
    parser.add_argument("hf", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--adapter", type=Path, help="a PEFT adapter to wrap the model with")
    parser.add_argument("--freeze", help="under ZeRO, freeze the parameters whose names hold this")
    parser.add_argument("--rate", type=float, default=0.0, help="under ZeRO, take one step at this rate")
    parser.add_argument("--sub-group", type=int, default=10**9, help="ZeRO-3's sub_group_size")
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        shared = f"{scratch}/store", fork.Barrier(args.ranks)
        ranks = [fork.Process(target=run_rank, args=(args, n, *shared)) for n in range(args.ranks)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    return int(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    raise SystemExit(main())
