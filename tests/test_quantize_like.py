"""`--like`: the scheme and the choice of tensors of a release."""

import pytest

from support import assert_same, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json
from test_quantize import MOE, QUANT, SIZES, config_of, quantized
from test_quantize_formats import BASE, layers_in, scheme_of


@pytest.mark.parametrize(
    ("source", "release"),
    [("base", name) for name in ["ct-nvfp4a16", "ct-mxfp8", "ct-w8a8"]]
    + [("hf", name) for name in ["int4-g128-experts", "int4-g32-all", "fp8-block", "fp8-channel"]],
)
def test_a_releases_own_source_gives_the_release(source, release, tmp_path):
    assert_same(
        quantized(QUANT / source, tmp_path / "out", "--like", QUANT / release), read_hf(QUANT / release)
    )
    ours, theirs = (
        config_of(folder)["quantization_config"] for folder in (tmp_path / "out", QUANT / release)
    )
    assert ours["quant_method"] == theirs["quant_method"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", "--int4 --method=mse --asymmetric --ignore o_proj --keep-first=1"),
        ("qwen3_vl_moe", "--nvfp4 --experts-only --keep-last=1"),
        ("gpt_oss", "--mxfp4"),
        ("qwen3_moe", "--fp8 --block-size 32 16 --scale-fmt ue8m0"),
    ],
)
def test_the_options_are_found_again(family, options, tmp_path):
    source = tiny(family, **SIZES if family == "gpt_oss" else MOE)
    release = quantized(source, tmp_path / "release", *options.split())
    assert_same(quantized(source, tmp_path / "out", "--like", tmp_path / "release"), release)
    assert config_of(tmp_path / "out") == config_of(tmp_path / "release")


def test_the_type_of_the_scales_is_followed(tmp_path):
    """Qwen's FP8 releases have scales in bf16."""
    tensors = {k: v.bfloat16() if "scale" in k else v for k, v in read_hf(QUANT / "fp8-block").items()}
    release = write_hf(copy_of(QUANT / "fp8-block", tmp_path / "release"), tensors)
    ours = quantized(QUANT / "hf", tmp_path / "out", "--like", release)
    assert {k: (v.dtype, v.shape) for k, v in ours.items()} == {
        k: (v.dtype, v.shape) for k, v in tensors.items()
    }


def test_a_weight_only_release_gives_no_quantized_inputs(tmp_path):
    config = config_of(QUANT / "ct-w8a8")["quantization_config"]
    (group,) = config["config_groups"].values()
    group["input_activations"] = None
    release = copy_of(QUANT / "ct-w8a8", tmp_path / "release", quantization_config=config)
    quantized(BASE, tmp_path / "out", "--like", release)
    assert scheme_of(tmp_path / "out") == scheme_of(release) != scheme_of(QUANT / "ct-w8a8")


def test_layers_that_the_release_lacks_follow_most_of_its_layers(tmp_path):
    small, large = (tiny("llama", **SIZES | dict(num_hidden_layers=count)) for count in (3, 5))
    zoo("quantize", small, tmp_path / "release", "--int8", "--keep-first=1", "--ignore=down_proj")
    account = zoo_json("quantize", large, tmp_path / "out", "--like", tmp_path / "release")
    assert layers_in(tmp_path / "out") == {1, 2, 3, 4}
    assert not any("down_proj.weight_scale" in name for name in read_hf(tmp_path / "out"))
    assert any("the release has 3 layers" in note for note in account["notes"])


@pytest.mark.parametrize(
    ("release", "options"),
    [
        ("awq", "--int4 --group-size=32 --asymmetric"),
        ("gptq", "--int4 --group-size=32 --method=minmax"),
        ("modelopt-nvfp4", "--nvfp4"),
    ],
)
def test_other_containers_become_compressed_tensors(release, options, tmp_path):
    account = zoo_json("quantize", BASE, tmp_path / "out", "--like", QUANT / release, "--no-input-scales")
    assert any("as compressed-tensors" in note for note in account["notes"])
    assert_same(read_hf(tmp_path / "out"), quantized(BASE, tmp_path / "direct", *options.split()))


@pytest.mark.parametrize(
    ("release", "options", "saying"),
    [
        ("base", [], "no quantized weights"),
        ("ct-cache-only", [], "no quantized weights"),
        ("ct-nvfp4", [], "--calibration"),
        ("gptq-reordered", [], "reordered"),
        ("ct-w8a8", ["--method=mse"], "no choice of method"),
        ("ct-w8a8", ["--int4"], "cannot be used with"),
    ],
)
def test_what_cannot_be_followed_is_refused(release, options, saying, tmp_path):
    out = tmp_path / "out"
    refused("quantize", BASE, out, "--like", QUANT / release, *options, output=out, saying=saying)
