"""Scales of inputs and of the KV cache, against llm-compressor's and against transformers' activations."""

import pytest
import torch

from support import assert_same, read_hf, refused, tiny, zoo_json
from test_forward import device, load  # noqa: F401
from test_gptq import LATENT, MOE, SAMPLES, dequantized, samples, write_records  # noqa: F401
from test_quantize import QUANT, SIZES, quantized
from test_quantize_formats import BASE, scheme_of
from verifying import verify

# What llm-compressor was given for its fixtures.
THEIR_TOKENS = torch.randint(0, 128, (4, 32), generator=torch.Generator().manual_seed(1))
STATIC = ("input_scale", "input_global_scale", "k_scale", "v_scale")


def text(file, length=64):
    return ["--calibration", file, "--seq-len", length]


@pytest.mark.parametrize(
    ("theirs", "options"),
    [("ct-nvfp4", ["--nvfp4"]), ("ct-fp8-static", ["--fp8", "--kv-cache=fp8"]), ("ct-fp8-static", None)],
)
def test_scales_are_llm_compressors(theirs, options, tmp_path):
    file = write_records(tmp_path / "tokens.jsonl", THEIR_TOKENS.tolist())
    ours = quantized(BASE, tmp_path / "out", *options or ["--like", QUANT / theirs], *text(file, 32))
    expected = read_hf(QUANT / theirs)
    assert scheme_of(tmp_path / "out") == scheme_of(QUANT / theirs)
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in expected.items()}
    static = [name for name in expected if name.endswith(STATIC)]
    assert len(static) >= 7
    for name in static:
        # Its pass is in bf16.
        torch.testing.assert_close(ours.pop(name), expected.pop(name).float(), rtol=0.03, atol=0, msg=name)
    if theirs == "ct-nvfp4":
        assert_same(ours, expected)
    verify(BASE, tmp_path / "out", "--weights-only")


@torch.no_grad()
def ranges_in(model):
    """The largest input of each linear layer, and each layer's largest cached key and value."""
    inputs = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x, name=name: inputs.update({name: x[0].abs().max()}))
    layers = model(SAMPLES, use_cache=True).past_key_values.layers
    return inputs, [(layer.keys.abs().max(), layer.values.abs().max()) for layer in layers]


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_scales_cover_what_transformers_computes(family, device, samples, tmp_path):  # noqa: F811
    hf = tiny(family, **SIZES)
    options = ["--fp8", "--kv-cache=fp8", *text(samples), "--device", device]
    account = zoo_json("quantize", hf, tmp_path / "out", *options)["calibration"]
    assert (account["input_scales"], account["cache_scales"]) == (14, 2)
    ours, (inputs, caches) = read_hf(tmp_path / "out"), ranges_in(load(hf))
    expected = {f"{name}.input_scale": amax for name, amax in inputs.items() if name != "lm_head"}
    for index, pair in enumerate(caches):
        expected |= {
            f"model.layers.{index}.self_attn.{side}_scale": amax
            for side, amax in zip("kv", pair, strict=True)
        }
    assert sorted(expected) == sorted(name for name in ours if name.endswith(STATIC))
    for name, amax in expected.items():
        torch.testing.assert_close(ours[name][0] * 448, amax, rtol=1e-4, atol=0, msg=name)


def test_experts_share_a_scale_and_the_latent_is_covered(device, samples, tmp_path):  # noqa: F811
    hf = tiny("deepseek_v3", **MOE | LATENT | dict(num_nextn_predict_layers=1))
    options = ["--nvfp4", "--kv-cache=fp8", *text(samples), "--device", device]
    account = zoo_json("quantize", hf, tmp_path / "out", *options)
    ours, (inputs, _) = read_hf(tmp_path / "out"), ranges_in(load(hf))
    layer = "model.layers.1"
    scales = {
        part: {
            v.item() for k, v in ours.items() if k.startswith(f"{layer}.mlp.experts") and f"{part}.input" in k
        }
        for part in ["gate_proj", "up_proj", "down_proj"]
    }
    assert scales["gate_proj"] == scales["up_proj"] != scales["down_proj"] and len(scales["down_proj"]) == 1
    assert [2688 / scale for scale in scales["up_proj"]] == pytest.approx(
        [inputs[f"{layer}.mlp.shared_experts.up_proj"].item()], rel=1e-4
    )
    assert ours[f"{layer}.self_attn.k_scale"] * 448 > 0.9999 * inputs[f"{layer}.self_attn.kv_b_proj"]
    # The pass does not reach MTP, whose weights could not be served without scales of their inputs.
    mtp = [name for name in ours if name.startswith("model.layers.2.")]
    assert mtp and not any("scale" in name for name in mtp)
    assert any("calibration does not reach" in note for note in account["notes"])
    assert not zoo_json("inspect", tmp_path / "out")["warnings"]


@pytest.mark.parametrize("options", ["--int4", "--mxfp8", "--fp8 --strategy=channel --no-input-scales"])
def test_the_cache_alone_adds_only_its_scales(options, samples, tmp_path):  # noqa: F811
    hf = tiny("llama", **SIZES)
    ours = quantized(hf, tmp_path / "out", *options.split(), "--kv-cache=fp8", *text(samples))
    cache = [ours.pop(f"model.layers.{index}.self_attn.{side}_scale") for index in (0, 1) for side in "kv"]
    assert all(scale > 0 for scale in cache)
    assert_same(ours, quantized(hf, tmp_path / "without", *options.split()))
    assert not zoo_json("inspect", tmp_path / "out")["warnings"]


def test_a_dry_run_plans_the_same_files(samples, tmp_path):  # noqa: F811
    command = [
        "quantize",
        tiny("llama", **SIZES),
        tmp_path / "out",
        "--nvfp4",
        "--kv-cache=fp8",
        *text(samples),
    ]
    planned = zoo_json(*command, "--dry-run")
    assert planned["calibration"] is None
    assert planned["files"] == zoo_json(*command)["files"]


def test_gptq_brings_nvfp4s_outputs_closer(device, samples, tmp_path):  # noqa: F811
    hf, errors = tiny("llama", **SIZES), {}
    for method in ["mse", "gptq"]:
        calibration = [*text(samples), "--device", device, "--no-input-scales"] * (method == "gptq")
        ours = quantized(hf, tmp_path / method, "--nvfp4", "--method", method, *calibration)
        assert not any(name.endswith(STATIC) for name in ours)
        assert (
            len({ours[f"model.layers.1.self_attn.{it}_proj.weight_global_scale"].item() for it in "qkv"}) == 1
        )
        with torch.no_grad():
            errors[method] = (
                load(dequantized(tmp_path / method))(SAMPLES).logits - load(hf)(SAMPLES).logits
            ).norm()
        verify(hf, tmp_path / method, "--weights-only")
    assert errors["gptq"] < 0.95 * errors["mse"]


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ("--fp8 --kv-cache=fp8", "--kv-cache needs --calibration"),
        ("--kv-cache=fp8 --calibration FILE", "needs a format"),
        ("--nvfp4 --method=gptq", "needs --calibration"),
        ("--fp8 --strategy=block --calibration FILE", "no static scales of inputs"),
        ("--int8 --calibration FILE", "add --kv-cache, which learns"),
        ("--nvfp4 --no-input-scales --calibration FILE", "add --method gptq or"),
        ("--nvfp4 --calibration FILE --part 0/2", "cannot be split"),
    ],
)
def test_calibration_goes_just_where_it_is_needed(options, saying, samples, tmp_path):  # noqa: F811
    words, out = [samples if word == "FILE" else word for word in options.split()], tmp_path / "out"
    refused("quantize", BASE, out, *words, output=out, saying=saying)
