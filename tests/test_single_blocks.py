"""Models with one block in each layer, such as Nemotron-H: Mamba-2, ungated MLPs and latent experts."""

import json

import pytest
import torch
from safetensors.torch import load_file

from adapters import TOKENS, assert_close, load, logits
from support import (
    MAPPINGS,
    assert_same,
    copy_of,
    read_dist,
    read_hf,
    refused,
    tiny,
    weights_dir,
    write_hf,
    zoo,
    zoo_json,
)
from verifying import edited, to_dist, verify

FAMILY = "nemotron_h"


def forward(model, tmp_path):
    out, tokens = tmp_path / "logits.safetensors", ",".join(map(str, TOKENS[0].tolist()))
    zoo("forward", model, "--tokens", tokens, "--device", "cpu", "--out", out)
    return load_file(out)["logits"].clone()


def expected(model):
    return logits(load(model), TOKENS[:1])[0]


def with_pattern(to, pattern):
    """The config as released: a pattern in place of the lists that transformers saves."""
    config = json.loads((to / "config.json").read_text())
    del config["layers_block_type"], config["mtp_layers_block_type"]
    config |= dict(hybrid_override_pattern=pattern, num_hidden_layers=len(pattern))
    (to / "config.json").write_text(json.dumps(config | dict(mtp_hybrid_override_pattern="*E")))
    return to


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("M*EMM-", dict(moe_latent_size=None, num_nextn_predict_layers=2, n_groups=2, mamba_head_dim=6)),
        pytest.param("M-M*-M", dict(num_nextn_predict_layers=0), marks=pytest.mark.slow),
        pytest.param("*-*E*-", {}, marks=pytest.mark.slow),
    ],
)
def test_other_patterns_and_sizes(pattern, options, tmp_path):
    made = tiny(FAMILY, hybrid_override_pattern=pattern, **options)
    hf = with_pattern(copy_of(made, tmp_path / "hf"), pattern)
    dist = to_dist(hf, tmp_path / "dist", "--trainer", "megatron", "--tp", 2, "--pp", 2)
    for model in (hf, dist):
        assert_close(forward(model, tmp_path), expected(hf))
    assert verify(hf, dist)["forward"]
    assert zoo_json("inspect", dist)["trainer"] == "megatron"


def test_the_names_that_transformers_has_in_memory(tmp_path):
    state = {name: tensor.bfloat16() for name, tensor in load(tiny(FAMILY)).state_dict().items()}
    assert "model.layers.1.mixer.experts.up_proj" in state
    hf = write_hf(copy_of(tiny(FAMILY), tmp_path / "hf", num_nextn_predict_layers=0), state)
    dist = to_dist(hf, tmp_path / "dist")
    for model in (hf, dist):
        assert_close(forward(model, tmp_path), expected(hf))
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync")
    assert_same(read_hf(tmp_path / "back"), state)


def test_only_transformers_has_a_floor_under_the_time_step(tmp_path):
    hf = copy_of(tiny(FAMILY), tmp_path / "hf", time_step_min=0.5)
    assert (expected(hf) - expected(tiny(FAMILY))).abs().max() > 0.01
    assert_close(forward(hf, tmp_path), expected(hf))
    dist = to_dist(hf, tmp_path / "dist")
    assert_close(forward(dist, tmp_path), expected(tiny(FAMILY)))
    assert "time_step_min" in str(verify(hf, dist))


def test_the_pass_finds_b_and_c_exchanged(tmp_path):
    wrong = tmp_path / "mamba.zoo"
    text = MAPPINGS["mamba"].read_text()
    wrong.write_text(text.replace("b:Mg*Ms + c:Mg*Ms", "c:Mg*Ms + b:Mg*Ms"))
    dist = to_dist(tiny(FAMILY), tmp_path / "dist", "--mapping", wrong)
    verify(tiny(FAMILY), dist, "--mapping", wrong, passes=False)


def test_a_rank_holds_its_share_of_each_part_in_turn(tmp_path):
    hf, options = tiny(FAMILY), ["--trainer", "megatron", "--tp", 2, "--pp", 2, "--ep", 2]
    ranks = to_dist(hf, tmp_path / "ranks", "--format", "legacy", *options)
    assert verify(hf, ranks)["forward"]
    path = weights_dir(ranks) / "mp_rank_01_000_000" / "model_optim_rng.pt"
    held, stored = torch.load(path, weights_only=False)["model"], read_hf(hf)
    for ours, theirs, rows in [
        ("in_proj.weight", "in_proj.weight", [64, 64, 40, 40, 16]),
        ("conv1d_weight", "conv1d.weight", [64, 40, 40]),
        ("conv1d_bias", "conv1d.bias", [64, 40, 40]),
    ]:
        parts = stored[f"backbone.layers.0.mixer.{theirs}"].split(rows)
        assert torch.equal(held[f"decoder.layers.0.mixer.{ours}"], torch.cat([p.chunk(2)[1] for p in parts]))


def test_stages_need_not_be_even(tmp_path):
    hf = tiny(FAMILY)
    stages = ["--pp", 2, "--decoder-last-pipeline-num-layers", 1]
    assert read_dist(to_dist(hf, tmp_path / "dist", "--trainer", "bridge", *stages))[0]


def test_what_megatron_cannot_hold_is_refused(tmp_path):
    out = tmp_path / "out"
    gelu = copy_of(tiny(FAMILY), tmp_path / "gelu", mlp_hidden_act="gelu")
    refused("convert", "hf-to-dist", gelu, out, output=out, saying="gelu")
    refused("forward", gelu, "--tokens", 1, "--out", out, output=out, saying="mlp_hidden_act")

    def narrowed(tensors):
        return {name: tensor[..., 1:] for name, tensor in tensors.items() if name.endswith("conv1d.weight")}

    short = copy_of(edited(tiny(FAMILY), tmp_path / "edited", narrowed), tmp_path / "short", conv_kernel=3)
    refused("convert", "hf-to-dist", short, out, output=out, saying="width 4")
    assert_close(forward(short, tmp_path), expected(short))


def test_modelopts_fp8_converts_as_its_values(tmp_path):
    """As in NVIDIA's releases: one scale for each matrix, and a declaration only in hf_quant_config.json."""
    plain, stored, skipped = read_hf(tiny(FAMILY)), read_hf(tiny(FAMILY)), []
    for name, weight in read_hf(tiny(FAMILY)).items():
        module = name.removesuffix(".weight")
        if name.startswith("backbone") and module.endswith(("in_proj", "out_proj", "up_proj", "down_proj")):
            stored[name] = (weight.float() * 256).to(torch.float8_e4m3fn)
            plain[name] = (stored[name].float() / 256).bfloat16()
            stored[f"{module}.weight_scale"] = torch.tensor(1 / 256)
            stored[f"{module}.input_scale"] = torch.tensor(0.1)
        elif module.endswith(("_proj", "lm_head")):
            skipped.append(module)
            if module.endswith(("k_proj", "v_proj")):
                stored[f"{module}.{module[-6]}_scale"] = torch.tensor(1.0)
    release = write_hf(copy_of(tiny(FAMILY), tmp_path / "release"), stored)
    declared = dict(quant_algo="FP8", kv_cache_quant_algo="FP8", exclude_modules=skipped)
    file = dict(producer=dict(name="modelopt", version="0.41.0"), quantization=declared)
    (release / "hf_quant_config.json").write_text(json.dumps(file))
    values = write_hf(copy_of(tiny(FAMILY), tmp_path / "plain"), plain)
    dist = to_dist(release, tmp_path / "dist")
    assert_same(read_dist(dist)[0], read_dist(to_dist(values, tmp_path / "expected"))[0])
    verify(release, dist, "--weights-only")
