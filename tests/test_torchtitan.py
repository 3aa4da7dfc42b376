"""Checkpoints under torchtitan's own names. The slow test needs torchtitan 0.2 installed."""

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
