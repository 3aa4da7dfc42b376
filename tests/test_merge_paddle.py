"""LoRA adapters that PaddleFormers saved, against the logits of its own model."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import FIXTURES, copy_of, refused, zoo

SAVED = FIXTURES / "paddle-lora"
BASES = {"qwen3": FIXTURES / "trainers/verl/hf", "qwen3_moe": FIXTURES / "megatron/qwen3-moe-tp2-ep2/hf"}


@torch.no_grad()
def error_after_merging(family, adapter, out):
    from transformers import AutoModelForCausalLM

    zoo("merge", "lora", BASES[family], adapter, out, "--dtype=f32")
    theirs = {name: torch.from_numpy(it) for name, it in np.load(SAVED / family / "logits.npz").items()}
    ours = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)(theirs["input_ids"]).logits
    return (ours - theirs["logits"]).abs().max() / theirs["logits"].abs().max()


@pytest.mark.parametrize("family", BASES)
def test_the_merge_computes_the_logits_of_paddleformers(tmp_path, family):
    assert error_after_merging(family, SAVED / family / "adapter", tmp_path / "out") < 1e-4


def test_gate_and_up_in_the_other_order_would_show(tmp_path):
    adapter = copy_of(SAVED / "qwen3/adapter", tmp_path / "adapter")
    [file] = adapter.glob("*.safetensors")
    tensors = load_file(file)
    for name in [name for name in tensors if name.endswith("up_gate_proj.lora_B")]:
        tensors[name] = torch.cat(tensors[name].chunk(2, 1)[::-1], 1)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    assert error_after_merging("qwen3", adapter, tmp_path / "out") > 1e-2


@pytest.mark.parametrize("key, value", [("loraga", True), ("tensor_model_parallel_size", 2), ("pissa", True)])
def test_what_is_no_plain_merge_is_refused(tmp_path, key, value):
    config, out = (
        copy_of(SAVED / "qwen3/adapter", tmp_path / "adapter") / "lora_config.json",
        tmp_path / "out",
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: value}))
    refused("merge", "lora", BASES["qwen3"], config.parent, out, output=out, saying=key)
