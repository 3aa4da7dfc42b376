"""Have Megatron-Bridge's own LoRA code wrap the judge's model, run it and save its adapter.

Usage: bridge_adapter.py BRIDGE_SRC HF DIST OUT OPTIONS_JSON. It writes the checkpoint and `logits.pt` to OUT.
Only `megatron.bridge.peft` is imported: the rest of Bridge needs Transformer Engine and a GPU.
"""

import cpu_ranks  # isort: skip  (must come before megatron)

import argparse
import dataclasses
import importlib
import json
import math
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist
import yaml
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from torch.distributed.checkpoint import FileSystemReader

import megatron_checkpoint
import megatron_judge
from megatron_model import build_model


def import_peft(source, kind):
    """The class, imported without the packages' own __init__ files and with TE's names left empty."""
    for package in ["megatron.bridge", "megatron.bridge.utils"]:
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(Path(source, *package.split(".")))]
    # This one wants a newer Megatron-Core, and is used only to print.
    sys.modules["megatron.bridge.utils.common_utils"] = types.SimpleNamespace(print_rank_0=print)
    engine = types.SimpleNamespace(Linear=type("Linear", (), {}), ops=types.SimpleNamespace(Sequential=None))
    importlib.import_module("megatron.bridge.peft.utils").HAVE_TE = False  # It takes a mock for the real one.
    sys.modules["transformer_engine.pytorch"] = engine
    sys.modules["transformer_engine"] = types.SimpleNamespace(pytorch=engine)
    module = {"LoRA": "lora", "CanonicalLoRA": "canonical_lora", "DoRA": "dora"}[kind]
    found = getattr(importlib.import_module(f"megatron.bridge.peft.{module}"), kind)
    del sys.modules["transformer_engine"], sys.modules["transformer_engine.pytorch"]
    return found


def main():
    source, hf_dir, dist_dir, out = map(Path, sys.argv[1:5])
    options = json.loads(sys.argv[5])
    tp, ep, keys = options.pop("tp", 1), options.pop("ep", 1), options.pop("layer_keys", None)
    peft = import_peft(source, options.pop("kind", "LoRA"))(**options)
    hf, multimodal = megatron_judge.text_config(hf_dir)
    weights = megatron_checkpoint.weights_dir(dist_dir)
    metadata = FileSystemReader(weights).read_metadata()
    sizes = argparse.Namespace(tp=tp, pp=1, ep=ep, etp=1 if ep > 1 else None, layer_keys=keys)
    layout = megatron_judge.choose_layout(sizes, hf, multimodal, metadata)
    folder = out / "iter_0000010"
    folder.mkdir(parents=True)

    @torch.no_grad()
    def work():
        parallel_state.initialize_model_parallel(
            tp, expert_model_parallel_size=ep, expert_tensor_parallel_size=layout.etp
        )
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        torch.manual_seed(0)  # The adapter is initialised on the CPU.
        model = build_model(hf, layout)
        megatron_checkpoint.load(model, layout, weights, metadata)
        model = peft(model, training=False)
        torch.manual_seed(dist.get_rank())
        for name, parameter in model.named_parameters():
            if ".adapter." in name:
                parameter += 0.1 * torch.randn_like(parameter)
        state = megatron_checkpoint.sharded_state(model, layout)["model"]
        kept = {key: item for key, item in state.items() if peft.adapter_key_filter(key)}
        kept = {key: item for key, item in kept.items() if "_extra_state" not in key}
        dist_checkpointing.save({"model": kept, "iteration": 10}, str(folder))
        logits = megatron_judge.forward(model, megatron_judge.token_ids(hf.vocab_size))
        if dist.get_rank() == 0:
            torch.save(
                (megatron_judge.token_ids(hf.vocab_size), logits[0, ..., : hf.vocab_size]), out / "logits.pt"
            )

    fields = {field.name: getattr(peft, field.name) for field in dataclasses.fields(peft) if field.init}
    plain = {key: value for key, value in fields.items() if isinstance(value, int | float | str | list)}
    run = {
        "model": {"tensor_model_parallel_size": tp, "expert_tensor_parallel_size": layout.etp},
        "peft": {"_target_": f"{type(peft).__module__}.{type(peft).__name__}", **plain},
    }
    (folder / "run_config.yaml").write_text(yaml.safe_dump(run))
    (out / megatron_checkpoint.TRACKER).write_text("10")
    return 0 if cpu_ranks.run_ranks(math.lcm(tp, layout.etp * ep), work) else 1


if __name__ == "__main__":
    sys.exit(main())
