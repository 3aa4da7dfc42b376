#!/usr/bin/env python3
"""Put Paddle checkpoints before PaddleFormers' own models and Paddle's own loader, on CPU.

It holds no weight mapping. Run it in an environment made from requirements.txt beside it:

    paddle_judge.py logits HF CHECKPOINT OUT.npz   the model loads CHECKPOINT and computes fp32 logits
    paddle_judge.py save HF OUT                    the model loads HF by its own rules and saves itself
    paddle_judge.py fleet HF CHECKPOINT            CHECKPOINT equals HF under the rules for PaddleFleet
    paddle_judge.py lora HF OUT                    the model saves random LoRA factors and its logits

HF gives the config. A job prints PASS, or ends the program with status 1. The imports are slow, so
`paddle_judge.py -` takes one job after another from the lines of its input.
"""

from __future__ import annotations

import importlib
import json
import shlex
import shutil
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import make_replicated_sharded_weight

CLASS_PREFIXES = {
    "llama": "Llama",
    "ernie4_5": "Ernie4_5",
    "ernie4_5_moe": "Ernie4_5_Moe",
    "phi3": "Phi3",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "glm4_moe": "Glm4Moe",
}
CPU_SETTINGS = {"fuse_rms_norm": False, "apply_rope_fusion": False, "_attn_implementation": "eager"}


def stub_paddlefleet() -> None:
    """PaddleFleet needs a GPU. The models that are built from Paddle's own layers only import it."""
    provider = type("GPTModelProvider", (), {"transform_rules": {}})
    stubs: dict[str, dict[str, Any]] = {
        "paddleformers.transformers.gpt_provider": {"GPTModelProvider": provider},
        "paddlefleet_ops": {"is_deep_ep_available": lambda: False},
    }
    for name, members in stubs.items():
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)


def family(hf: Path, fleet: bool = False) -> tuple[Any, Any]:
    """The model's class and its config."""
    stub_paddlefleet()
    written = json.loads((hf / "config.json").read_text())
    model_type = written["model_type"]
    prefix, package = CLASS_PREFIXES[model_type], f"paddleformers.transformers.{model_type}"
    config = getattr(importlib.import_module(f"{package}.configuration"), f"{prefix}Config").from_pretrained(
        hf
    )
    for name, value in CPU_SETTINGS.items():
        setattr(config, name, value)
    config.dtype = "float32"
    config.num_nextn_predict_layers = written.get("num_nextn_predict_layers", 0)
    models = importlib.import_module(f"{package}.modeling")
    default = getattr(models, f"{prefix}ForCausalLM")
    return default if fleet else getattr(models, f"{prefix}ForCausalLMDeprecated", default), config


def stored_shards(checkpoint: Path) -> dict[str, list[Any]]:
    return dict(paddle.load(str(checkpoint / "0.metadata")).state_dict_metadata)


def load_global(checkpoint: Path, config: Any) -> dict[str, Any]:
    """Every tensor as one rank holds it. Paddle's macros undo the order by shard."""
    heads = f"num_heads={config.num_attention_heads}, num_key_value_groups={config.num_key_value_heads}"
    statements, state = [], {}
    for key, shards in stored_shards(checkpoint).items():
        shape, dtype = shards[0].global_shape, shards[0].dtype
        state[key] = make_replicated_sharded_weight(key, paddle.zeros(shape, dtype))
        if "up_gate_proj" in key or "gate_up_proj" in key:
            statements.append(f"{key} -> {key}, fused_ffn, axis={len(shape) - 1}")
        elif "qkv_proj" in key and config.model_type == "phi3":
            statements.append(f"{key} -> {key}, fused_qkv_old, {heads}")
    dist.load_state_dict(
        state, str(checkpoint), aoa_config={"aoa_statements": statements} if statements else None
    )
    return {key: weight.local_tensor.astype("float32") for key, weight in state.items()}


def logits(hf: Path, checkpoint: Path, out: Path) -> None:
    model_class, config = family(hf)
    model, tensors = model_class(config), load_global(checkpoint, config)
    wanted = model.sharded_state_dict()
    if differing := sorted(set(wanted) ^ set(tensors)):
        sys.exit(f"FAIL: the model and the checkpoint do not share {differing}")
    for key, weight in wanted.items():
        if list(weight.global_shape) != list(tensors[key].shape):
            sys.exit(f"FAIL: {key} is {tensors[key].shape}, not {weight.global_shape}")
        weight.local_tensor.set_value(tensors[key])
    save_logits(model, config, out)


def save_logits(model: Any, config: Any, out: Path) -> None:
    model.eval()
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(2, 32))
    with paddle.no_grad():
        output = model(input_ids=paddle.to_tensor(ids), return_dict=True).logits
    np.savez(out, input_ids=ids, logits=output.numpy())


def load_hf(hf: Path, state: dict[str, Any], model_class: Any, config: Any) -> None:
    """Fill `state` by the statements of the model's class, cast as `from_pretrained` casts."""
    statements = model_class._gen_aoa_config(config)["aoa_statements"]
    if not any("mtp_" in key for key in state):  # ERNIE's rules assume MTP layers.
        statements = [statement for statement in statements if "mtp_" not in statement]
    fp32 = [key for key, weight in state.items() if weight.local_tensor.dtype == paddle.float32]
    statements += [f"{key} -> {key}, dtype='float32'" for key in fp32]
    # The loader writes a file into the folder that it reads.
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(hf, Path(scratch) / "hf")
        dist.load_state_dict(state, str(copy), aoa_config={"aoa_statements": statements}, safetensors=True)


def save(hf: Path, out: Path) -> None:
    model_class, config = family(hf)
    state = model_class(config).sharded_state_dict()
    load_hf(hf, state, model_class, config)
    dist.save_state_dict(state, str(out))


def lora(hf: Path, out: Path) -> None:
    model_class, config = family(hf)
    from paddleformers.peft import LoRAConfig, LoRAModel  # Only now is PaddleFleet stubbed.

    base = model_class(config)
    load_hf(hf, base.sharded_state_dict(), model_class, config)
    model = LoRAModel(base, LoRAConfig(r=2, lora_alpha=6, target_modules=[".*_proj"], dtype="float32"))
    random = np.random.default_rng(0)
    for name, factor in model.named_parameters():
        if ".lora_" in name:
            factor.set_value(random.normal(scale=0.1, size=factor.shape).astype("float32"))
    model.save_pretrained(str(out / "adapter"))
    save_logits(model, config, out / "logits.npz")


def fleet(hf: Path, checkpoint: Path) -> None:
    model_class, config = family(hf, fleet=True)
    config.moe_expert_fusion = False
    ours = load_global(checkpoint, config)
    dtypes = {key: shards[0].dtype for key, shards in stored_shards(checkpoint).items()}
    theirs = {
        key: make_replicated_sharded_weight(key, paddle.zeros(t.shape, dtypes[key]))
        for key, t in ours.items()
    }
    load_hf(hf, theirs, model_class, config)
    for key, weight in theirs.items():
        if not np.array_equal(weight.local_tensor.astype("float32").numpy(), ours[key].numpy()):
            sys.exit(f"FAIL: {key} differs")


def run(job: str, *paths: str) -> None:
    jobs: dict[str, Any] = {"logits": logits, "save": save, "fleet": fleet, "lora": lora}
    jobs[job](*map(Path, paths))
    print("PASS", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["-"]:
        for line in sys.stdin:
            run(*shlex.split(line))
    elif sys.argv[2:]:
        run(*sys.argv[1:])
    else:
        sys.exit(__doc__)
