"""Checkpoints under torchtitan's own names. The slow test runs torchtitan itself."""

import json

import pytest
import torch
from torch.distributed import checkpoint as dcp

from support import assert_same, copy_of, read_hf, tiny, zoo

NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn": "attention",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
    **{f"{name}_proj": f"w{name}" for name in "qkvo"},
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def export(state, hf, tmp_path):
    dcp.save(state, checkpoint_id=tmp_path / "run/step-1", no_dist=True)
    (copy_of(hf, tmp_path / "origin") / "model.safetensors").unlink()
    zoo("convert", "dist-to-hf", tmp_path / "run", tmp_path / "out", "--origin", tmp_path / "origin")
    return tmp_path / "out"


def test_llamas_rows_go_from_neighbours_to_halves(tmp_path):
    weights, state = read_hf(tiny("llama")), {"freqs_cis": torch.ones(4, dtype=torch.complex64)}
    for name, tensor in weights.items():
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        if name.endswith(("wq.weight", "wk.weight")):
            tensor = torch.cat([head[[0, 4, 1, 5, 2, 6, 3, 7]] for head in tensor.split(8)])
        state[name] = tensor
    assert_same(read_hf(export(state, tiny("llama"), tmp_path)), weights)


def fused_as_in_version_4(weights, groups, interleaves):
    """What the `from_hf` of torchtitan 0.4's state dict adapters gives."""
    state = {}
    for name, tensor in weights.items():
        if interleaves and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = torch.cat([head[[0, 4, 1, 5, 2, 6, 3, 7]] for head in tensor.split(8)])
        for theirs, ours in (NAMES | {"lm_head": "lm_head", "gate.weight": "router.gate.weight"}).items():
            name = name.replace(theirs, ours)
        state[name] = tensor
    for at in [name.removesuffix("wq.weight") for name in state if name.endswith("wq.weight")]:
        parts = [state.pop(f"{at}w{part}.weight").unflatten(0, (groups, -1)) for part in "qkv"]
        state[f"{at}qkv_linear.wqkv.weight"] = torch.cat(parts, 1).flatten(0, 1)
    for at in [name.removesuffix("w1.weight") for name in state if name.endswith("w1.weight")]:
        state[f"{at}w13.weight"] = torch.stack([state.pop(f"{at}w{part}.weight") for part in "13"])
    for at, end in [name.split("experts.0.") for name in state if "experts.0." in name]:
        count = len(state[f"{at}router.gate.weight"])
        experts = [state.pop(f"{at}experts.{expert}.{end}") for expert in range(count)]
        state[f"{at}routed_experts.{end}"] = torch.stack(experts)
    return {"lm_head.weight": state["tok_embeddings.weight"]} | state


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_the_fused_layers_of_version_4_are_split(tmp_path, family):
    hf, weights = tiny(family), read_hf(tiny(family))
    groups = json.loads((hf / "config.json").read_text())["num_key_value_heads"]
    state = fused_as_in_version_4(weights, groups, interleaves=family == "llama")
    assert_same(read_hf(export(state, hf, tmp_path)), weights)


def torchtitan_model(config):
    rope = config.rope_parameters
    shared = dict(
        dim=config.hidden_size,
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_key_value_heads,
        vocab_size=config.vocab_size,
        norm_eps=config.rms_norm_eps,
        rope_theta=rope["rope_theta"],
        max_seq_len=64,
    )
    if config.model_type == "qwen3":
        qwen3 = pytest.importorskip("torchtitan.models.qwen3.model.model")
        sizes = dict(head_dim=config.head_dim, hidden_dim=config.intermediate_size)
        return qwen3.Qwen3Model(qwen3.Qwen3ModelArgs(**shared, **sizes))
    llama = pytest.importorskip("torchtitan.models.llama3.model.model")
    unscaled = llama.RoPEScalingArgs(scaling_factor=1)
    width = dict(multiple_of=config.intermediate_size, ffn_dim_multiplier=0.1)
    return llama.Transformer(llama.TransformerModelArgs(**shared, **width, rope_scaling_args=unscaled))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3"])
@torch.no_grad()
def test_the_export_computes_the_logits_of_torchtitan(tmp_path, family):
    from transformers import AutoConfig, AutoModelForCausalLM

    rope = {"rope_type": "default", "rope_theta": 10000.0}
    hf = copy_of(
        tiny(family), tmp_path / "hf", rope_parameters=rope, tie_word_embeddings=False, dtype="float32"
    )
    torch.manual_seed(0)
    theirs, ids = torchtitan_model(AutoConfig.from_pretrained(hf)), torch.randint(200, (2, 32))
    for parameter in theirs.parameters():
        parameter.normal_(mean=float(parameter.ndim == 1), std=0.2)
    ours = AutoModelForCausalLM.from_pretrained(
        export(theirs.state_dict(), hf, tmp_path), dtype=torch.float32
    )
    expected = theirs(ids)
    assert (ours(ids).logits - expected).abs().max() < 1e-4 * expected.abs().max()
