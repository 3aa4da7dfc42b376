"""Merging into sharded and quantized bases, in one pass with other steps, and checked by `zoo verify`."""

import pytest
import torch

from adapters import PROJECTIONS, train
from support import FIXTURES, assert_same, read_dist, read_hf, tiny, zoo, zoo_json

SCHEMES = {"fp8": ["--fp8", "--strategy=block", "--container=fp8"], "int4": ["--int4", "--group-size", 16]}
EXPERTS = ["gate_up_proj", "down_proj"]


@pytest.mark.parametrize("name", ["qwen3-tp2-pp2", "qwen2-legacy-tp2-pp2", "qwen3-fsdp"])
def test_base_that_a_trainer_saved(name, tmp_path):
    fixture, adapter = FIXTURES / "megatron" / name, tmp_path / "adapter"
    saved = next(folder for folder in fixture.iterdir() if folder.is_dir() and folder.name != "hf")
    train(fixture / "hf", adapter, target_modules=PROJECTIONS)
    zoo("merge", "lora", fixture / "hf", adapter, tmp_path / "expected")
    zoo("merge", "lora", saved, adapter, tmp_path / "out", "--origin", fixture / "hf")
    assert_same(read_hf(tmp_path / "out"), read_hf(tmp_path / "expected"))


def test_one_pass_gives_what_separate_commands_do(tmp_path):
    options = dict(num_nextn_predict_layers=1, head_dim=16, moe_intermediate_size=16)
    model, adapter, dist = tiny("glm4_moe", **options), tmp_path / "adapter", tmp_path / "dist"
    train(model, adapter, target_modules=[*PROJECTIONS, "lm_head"], use_rslora=True)
    zoo("convert", "hf-to-dist", model, dist, "--trainer", "megatron", "--no-mtp", "--tp", 2)
    zoo("convert", "dist-to-hf", dist, tmp_path / "exported")
    zoo("merge", "lora", tmp_path / "exported", adapter, tmp_path / "adapted")
    zoo("merge", "mtp", tmp_path / "adapted", model, tmp_path / "whole")
    both = "--lora", adapter, "--mtp", model, "--force"
    zoo("convert", "dist-to-hf", dist, tmp_path / "one", *both)
    assert_same(read_hf(tmp_path / "one"), read_hf(tmp_path / "whole"))
    for scheme in SCHEMES.values():
        zoo("quantize", tmp_path / "whole", tmp_path / "separate", *scheme, "--force")
        for command in [["quantize"], ["convert", "dist-to-hf"]]:
            zoo(*command, dist, tmp_path / "one", *scheme, *both)
            assert_same(read_hf(tmp_path / "one"), read_hf(tmp_path / "separate"))
    sharding = "--trainer", "megatron", "--tp", 2
    zoo("convert", "hf-to-dist", tmp_path / "whole", tmp_path / "separate", *sharding, "--force")
    for command, source in [("hf-to-dist", tmp_path / "exported"), ("reshard", dist)]:
        zoo("convert", command, source, tmp_path / "one", *sharding, *both)
        assert_same(read_dist(tmp_path / "one")[0], read_dist(tmp_path / "separate")[0])


@pytest.mark.parametrize("noise", [0.1, 0.003])
@pytest.mark.parametrize("scheme", [*SCHEMES, "mxfp4"])
def test_quantized_base_stays_in_its_scheme(scheme, noise, tmp_path):
    base, plain, adapter, out = (tmp_path / name for name in ["base", "plain", "adapter", "out"])
    flags = SCHEMES.get(scheme, ["--mxfp4"])
    model = tiny("gpt_oss", hidden_size=64, intermediate_size=32) if scheme == "mxfp4" else tiny("llama")
    zoo("quantize", model, base, *flags)
    zoo("dequantize", base, plain)
    train(plain, adapter, noise=noise, target_parameters=EXPERTS if scheme == "mxfp4" else None)
    account = zoo_json("merge", "lora", base, adapter, out)

    zoo("merge", "lora", plain, adapter, tmp_path / "merged")
    zoo("quantize", tmp_path / "merged", tmp_path / "separate", *flags)
    touched = ("q_proj", "v_proj", ".experts.")
    changed = {
        name: t for name, t in read_hf(tmp_path / "separate").items() if any(map(name.__contains__, touched))
    }
    assert_same(read_hf(out), read_hf(base) | changed)
    assert (out / "config.json").read_text() == (base / "config.json").read_text()

    def values(command, *sources):
        zoo(*command.split(), *sources, tmp_path / "values", "--dtype", "f32", "--force")
        tensors = sorted(read_hf(tmp_path / "values").items())
        ends = ("gate_up_proj", "down_proj") if scheme == "mxfp4" else ("q_proj.weight", "v_proj.weight")
        return torch.cat([tensor.flatten() for name, tensor in tensors if name.endswith(ends)]).double()

    before = values("merge lora --scale 0", plain, adapter)
    wanted = values("merge lora", plain, adapter) - before
    written = values("dequantize", out) - values("dequantize", base)
    measured = account["requantization"]
    assert measured["survived"] == pytest.approx(float(written @ wanted / (wanted @ wanted)), abs=1e-3)
    assert measured["relative_error"] == pytest.approx(
        float((written - wanted).norm() / wanted.norm()), rel=1e-3
    )
    if noise < 0.01:
        assert any("small beside" in message for message in account["warnings"])
    zoo("verify", base, out, "--lora", adapter)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", dict(target_modules=[*PROJECTIONS, "embed_tokens"], use_dora=True, bias="all")),
        ("gemma3_text", dict(target_modules=["lm_head"], trainable_token_indices=[3, 5])),
        ("qwen3_moe", dict(target_modules=[*PROJECTIONS, "gate"])),
        ("qwen3_vl_moe", dict(target_modules=["q_proj", "qkv"], target_parameters=EXPERTS)),
        ("gpt_oss", dict(target_parameters=EXPERTS)),
    ],
)
def test_verify_runs_the_adapter_unmerged(family, options, tmp_path):
    base, adapter = tiny(family), tmp_path / "adapter"
    train(base, adapter, **options)
    zoo("merge", "lora", base, adapter, tmp_path / "right")
    zoo("verify", base, tmp_path / "right", "--lora", adapter)
    zoo("merge", "lora", base, adapter, tmp_path / "wrong", "--scale", 0.9)
    zoo("verify", base, tmp_path / "wrong", "--lora", adapter, status=1)
