"""The Hugging Face pass reads a config as transformers does, whatever a mapping says of it."""

import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file

from mutations import Mutation, without_key
from support import ROOT, copy_of, refused, tiny, zoo
from test_forward import TOKENS, TOLERANCE, error, load, reference
from verifying import to_dist, verify

sys.path.append(str(ROOT / "tools"))
import transformers_defaults  # noqa: E402


def logits(model, tmp_path, *options):
    out = tmp_path / "logits.safetensors"
    zoo("forward", model, "--tokens", ",".join(map(str, TOKENS)), "--device=cpu", "--out", out, *options)
    return load_file(out)["logits"].clone()


def test_the_table_of_defaults_is_that_of_transformers():
    """After an upgrade: tools/transformers_defaults.py > src/model/hf/defaults.yaml"""
    table = yaml.safe_load((transformers_defaults.FOLDER / "defaults.yaml").read_text())
    assert table == transformers_defaults.defaults()


@pytest.mark.parametrize(
    ("family", "key", "wrong"),
    [
        ("mixtral", "rope_theta", 10_000),
        ("glm4", "partial_rotary_factor", 1),
        ("deepseek_v3", "routed_scaling_factor", 1),
        ("qwen3_moe", "norm_topk_prob", "true"),
        ("gemma3_text", "query_pre_attn_scalar", 16),
    ],
)
def test_a_mappings_default_does_not_reach_the_pass(family, key, wrong, tmp_path):
    hf, file = without_key(tiny(family), tmp_path / "hf", key), family.removesuffix("_text")
    mapping = Mutation(file, f"default {key} = {wrong}").write(file, tmp_path / "mappings")
    assert error(logits(hf, tmp_path, *mapping), reference(hf)) <= TOLERANCE


@pytest.mark.parametrize(
    "config",
    [dict(layer_types=["full_attention", "sliding_attention"] * 2), dict(use_sliding_window=False)],
    ids=["layer_types", "a switch that Mistral lacks"],
)
def test_mistral_has_its_window_where_transformers_has(config, tmp_path):
    hf = copy_of(tiny("mistral", sliding_window=5), tmp_path / "hf", **config)
    assert error(logits(hf, tmp_path), reference(hf)) <= TOLERANCE


def test_the_new_name_of_sparse_layers_is_the_same_model(tmp_path):
    original = tiny("glm_moe_dsa")
    hf = copy_of(original, tmp_path / "hf", layer_types=["indexed_attention"] * 4)
    assert error(logits(hf, tmp_path), reference(original)) <= TOLERANCE
    verify(original, to_dist(hf, tmp_path / "dist", "--trainer=slime"), "--seq-len", 12, "--strict")


def test_a_layer_type_that_is_new_to_zoo_is_named_and_stops_nothing(tmp_path):
    hf = copy_of(tiny("qwen3"), tmp_path / "hf", layer_types=["novel_attention"] * 4)
    report = verify(hf, to_dist(hf, tmp_path / "dist"), "--seq-len", 12)
    assert any("novel_attention" in entry["why"] for entry in report["not_proved"])
    assert report["forward"]


@torch.no_grad()
def test_gpt_oss_is_clamped_at_swiglu_limit(tmp_path):
    hf = copy_of(tiny("gpt_oss"), tmp_path / "hf", swiglu_limit=0.5, swiglu_alpha=1.702)
    model = load(hf)
    for layer in model.model.layers:
        layer.mlp.experts.limit = 0.5  # Later versions of transformers take it from the config.
    expected = model(torch.tensor([TOKENS])).logits[0]
    assert error(expected, reference(tiny("gpt_oss"))) > 0.01
    for source in (hf, to_dist(hf, tmp_path / "dist")):
        assert error(logits(source, tmp_path), expected) <= TOLERANCE


def test_another_swiglu_alpha_is_refused_and_is_another_model(tmp_path):
    hf, out = copy_of(tiny("gpt_oss"), tmp_path / "hf", swiglu_alpha=1.0), tmp_path / "out"
    refused("forward", hf, "--tokens", "1,2", "--out", out, output=out, saying="swiglu_alpha")
    assert "swiglu_alpha" in str(verify(tiny("gpt_oss"), hf, passes=False)["settings"])
