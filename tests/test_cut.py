"""`zoo convert hf-to-hf`, and the cuts that `hf-to-dist` shares, against transformers."""

import json
import re

import pytest
import torch

import zoo as module
from engine_models import engine_model
from manual import blocks, run
from support import assert_same, copy_of, judge, read_hf, refused, tiny, zoo, zoo_json
from test_forward import FAMILIES, TOKENS, TOLERANCE, error, newer_transformers

EMBEDDING = "model.embed_tokens.weight"
MULTIMODAL = """gemma3 gemma4 glm4v glm4v_moe internvl llama4 mistral3 qwen2_5_vl qwen2_audio qwen2_vl qwen3_5
    qwen3_5_moe qwen3_vl qwen3_vl_moe""".split()


def cut(hf, out, *options):
    zoo("convert", "hf-to-hf", hf, out, "--no-sync", *options)
    return out


def config_of(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config", config)


def run_whole(folder):
    """What transformers computes: the output of each layer, and the logits. It must find every tensor."""
    if newer_transformers.is_needed_for(folder):
        return newer_transformers.call("layer_outputs.layer_outputs", folder, TOKENS)
    from layer_outputs import layer_outputs

    return layer_outputs(folder, TOKENS)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_first_layers_give_the_originals_hidden_states(tmp_path, family):
    whole, _ = run_whole(hf := tiny(family))
    count = 2 if len(whole) > 2 else 1
    layers, _ = run_whole(out := cut(hf, tmp_path / "cut", "--layers", count))
    assert len(layers) == count
    assert all(error(ours, theirs) <= TOLERANCE for ours, theirs in zip(layers, whole, strict=False))
    zoo("verify", out)


@pytest.mark.parametrize("family", FAMILIES)
def test_fewer_experts_and_more_tokens_load(tmp_path, family):
    model = module.open(hf := tiny(family))
    has_experts = any(re.search(r"\.(experts|moe|block_sparse_moe)\.", name) for name in model)
    rows = config_of(hf).get("vocab_size") or model.config["thinker_config"]["text_config"]["vocab_size"]
    out = cut(hf, tmp_path / "cut", "--vocab-size", rows + 5, *["--experts=2"] * has_experts)
    logits = run_whole(out)[1]
    assert logits.shape[-1] == rows + 5 and logits.isfinite().all()
    # Expert by expert, what is left is what was there.
    found = zoo_json("diff", hf, out)
    assert not found["tensors"] and not found["only_in_b"]
    assert {it["expert"] for it in found["experts"]} == ({0, 1} if has_experts else set())
    if not has_experts:
        assert error(logits[:, :rows], run_whole(hf)[1]) <= TOLERANCE


@pytest.mark.parametrize(
    "family, config, layers",
    [
        ("deepseek_v3", dict(num_nextn_predict_layers=1, first_k_dense_replace=2), [0, 3, 2]),
        ("gemma4_text", dict(num_kv_shared_layers=0), [2, 3, 0, 1]),
        ("gpt_oss", {}, [1, 2]),
        ("llama4_text", {}, [3, 0]),
        ("nemotron_h", {}, [2, 1, 1]),
        ("qwen3_moe", dict(mlp_only_layers=[2]), [2, 3, 2]),
        ("qwen3_next", {}, [3, 0]),
        ("step3p5", {}, [3, 0]),
    ],
)
def test_each_listed_layer_is_itself_in_its_new_place(tmp_path, family, config, layers):
    from layer_outputs import decoder_layers, load

    out = cut(hf := tiny(family, **config), tmp_path / "cut", "--layers", ",".join(map(str, layers)))
    ours, theirs = (decoder_layers(load(model)) for model in (out, hf))
    assert len(ours) == len(layers)
    for layer, old in zip(ours, layers, strict=True):
        assert_same(layer.state_dict(), theirs[old].state_dict())
    for key, values in config_of(hf).items():
        if key in ("layer_types", "no_rope_layers", "mlp_layer_types", "layers_block_type"):
            assert config_of(out)[key][: len(layers)] == [values[layer] for layer in layers]
    if family == "gemma4_text":
        table = "model.embed_tokens_per_layer.weight"
        assert torch.equal(
            read_hf(out)[table], read_hf(hf)[table].unflatten(1, (len(theirs), -1))[:, layers].flatten(1)
        )
    zoo("verify", out)


def test_layers_that_no_config_can_describe_are_refused(tmp_path):
    out, windows = tmp_path / "out", dict(use_sliding_window=True, sliding_window=5, max_window_layers=2)
    hf = copy_of(tiny("qwen2", **windows), tmp_path / "hf", layer_types=None)
    assert config_of(cut(hf, tmp_path / "fine", "--layers=0,3"))["max_window_layers"] == 1
    refused("convert", "hf-to-hf", hf, out, "--layers=3,0", output=out, saying="sliding_window")
    refused(
        "convert", "hf-to-hf", tiny("deepseek_v3"), out, "--layers=3,0", output=out, saying="cannot describe"
    )
    for options, saying in [
        ("--layers=5", "no layer 4"),
        ("--layers=0", "expected"),
        ("--experts=2", "no routed"),
    ]:
        refused("convert", "hf-to-hf", hf, out, options, output=out, saying=saying)
    refused(
        "convert", "hf-to-hf", tiny("qwen3_moe"), out, "--experts=99", output=out, saying="cannot keep 99"
    )


@pytest.mark.parametrize("scheme", ["--fp8", "--int4"])
def test_a_quantized_model_keeps_its_bytes(tmp_path, scheme):
    hf = engine_model("deepseek_v3", tmp_path / "hf", num_hidden_layers=3)
    zoo("quantize", hf, tmp_path / "quantized", scheme, "--keep-last=1")
    out = cut(tmp_path / "quantized", tmp_path / "cut", "--layers=0,2", "--experts=4")
    stored, kept = read_hf(tmp_path / "quantized"), read_hf(out)
    old = {name: re.sub(r"layers\.([12])\.", lambda it: f"layers.{int(it[1]) + 1}.", name) for name in kept}
    assert_same(kept, {name: stored[old[name]][: len(tensor)] for name, tensor in kept.items()})
    assert not zoo_json("verify", out)["problems"]


def test_new_rows_start_at_the_mean(tmp_path):
    stored = read_hf(hf := tiny("qwen3"))
    rows = len(stored[EMBEDDING])
    grown = read_hf(cut(hf, tmp_path / "grown", "--vocab-size", rows + 3))
    for name in (EMBEDDING, "lm_head.weight"):
        mean = stored[name].double().mean(0).float().to(stored[name].dtype)
        assert torch.equal(grown[name], torch.cat([stored[name], mean.expand(3, -1)]))
    assert_same(read_hf(cut(tmp_path / "grown", tmp_path / "back", "--vocab-size", rows)), stored)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_the_text_model_stands_alone(tmp_path, family):
    import transformers

    out = cut(tiny(family), tmp_path / "text", "--text-only")
    assert error(run_whole(out)[1], run_whole(tiny(family))[1]) <= TOLERANCE
    (name,) = config_of(out)["architectures"]
    assert type(transformers.AutoModelForCausalLM.from_pretrained(out)).__name__ == name
    assert not any(re.search("vis|audio|language_model", name) for name in read_hf(out))


def test_a_dtype_and_a_size_of_shards(tmp_path):
    out = cut(tiny("qwen3"), tmp_path / "out", "--dtype=f32", "--max-shard-size=100KB")
    assert_same(read_hf(out), {name: tensor.float() for name, tensor in read_hf(tiny("qwen3")).items()})
    assert len(list(out.glob("*.safetensors"))) > 2 and config_of(out)["dtype"] == "float32"


def test_megatron_loads_a_cut_model(tmp_path):
    options = ["--layers=0,2", "--experts=2"]
    hf = tiny("deepseek_v3", num_nextn_predict_layers=1)
    zoo("convert", "hf-to-dist", hf, tmp_path / "dist", *options, "--trainer=megatron", "--ep=2")
    judge(small := cut(hf, tmp_path / "cut", *options), tmp_path / "dist", "--ep", 2)
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back")
    assert_same(read_hf(tmp_path / "back"), read_hf(small))


def test_the_manual(tmp_path):
    copy_of(tiny("deepseek_v3", num_hidden_layers=5, n_routed_experts=16), tmp_path / "DeepSeek-V3")
    run("".join(blocks("docs/cut.md")).replace("60", "4"), tmp_path)
    assert config_of(tmp_path / "debug")["n_routed_experts"] == 8
