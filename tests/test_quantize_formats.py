"""NVFP4, MXFP4, MXFP8 and INT8 against llm-compressor's files and compressed-tensors' arithmetic."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from support import assert_same, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json
from test_quantize import (
    DTYPES,
    EXPERTS,
    MOE,
    QUANT,
    SIZES,
    Q,
    config_of,
    decompress,
    dequantized,
    in_dtype,
    logits,
    quantized,
)
from verifying import verify

BASE = QUANT / "base"
LLM_COMPRESSORS = {"--nvfp4": "ct-nvfp4a16", "--mxfp8": "ct-mxfp8", "--int8": "ct-w8a8"}
FORMATS = [*LLM_COMPRESSORS, "--mxfp4"]
FUSED = [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]]


def scheme_of(folder):
    """What compressed-tensors makes of a config, without the notes on how scales were found."""
    config = QuantizationConfig.model_validate(config_of(folder)["quantization_config"])
    (group,) = config.config_groups.values()
    unused = {"observer", "observer_kwargs", "zp_dtype"}
    sides = [side and side.model_dump(exclude=unused) for side in (group.weights, group.input_activations)]
    cache = config.kv_cache_scheme and config.kv_cache_scheme.model_dump(exclude=unused)
    return config.format, group.targets, sides, cache


@pytest.mark.parametrize("simd", ["on", "off"])
@pytest.mark.parametrize("option", LLM_COMPRESSORS)
def test_every_byte_is_llm_compressors(option, simd, tmp_path):
    theirs = QUANT / LLM_COMPRESSORS[option]
    assert_same(quantized(BASE, tmp_path / "out", option, env={"ZOO_SIMD": simd}), read_hf(theirs))
    assert scheme_of(tmp_path / "out") == scheme_of(theirs)


def compressed(name, tensors, config):
    """A weight's parts by compressed-tensors, with the global scale of the weights that it is fused with."""
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    weight, args = tensors[name], scheme.weights
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        leaf = name.split(".")[-2]
        parts = next((parts for parts in FUSED if leaf in parts), [leaf])
        amax = max(tensors[name.replace(leaf, part)].abs().max() for part in parts)
        state["weight_global_scale"] = generate_gparam(-amax, amax)
    groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), args, state.get("weight_global_scale"))
    state |= {"weight_scale": scale, "weight_zero_point": zero}
    return BaseCompressor.get_value_from_registry(config["format"]).compress(state, scheme)


# In float16, compressed-tensors' own MX scales underflow for the smallest groups, which it then zeroes.
TYPED = [(it, dtype) for it in FORMATS for dtype in DTYPES if not ("mx" in it and dtype == torch.float16)]


@pytest.mark.parametrize(("option", "dtype"), TYPED, ids=str)
def test_awkward_values_are_encoded_as_compressed_tensors_does(option, dtype, tmp_path):
    """The model has zeros of both signs, ties, outliers and rows near 1e-12."""
    source = in_dtype(dtype, tmp_path / "hf")
    ours, tensors, expected = quantized(source, tmp_path / "out", option), read_hf(source), {}
    config = config_of(tmp_path / "out")["quantization_config"]
    for name, weight in tensors.items():
        is_chosen = name.endswith("_proj.weight") and (option != "--mxfp4" or EXPERTS in name)
        parts = compressed(name, tensors, config) if is_chosen else {"weight": weight}
        expected |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    assert_same(ours, expected)
    verify(source, tmp_path / "out", "--weights-only")


def test_small_float16_weights_get_a_finite_global_scale(tmp_path):
    """2688 over their largest magnitude is beyond float16."""
    tensors = {name: (weight / 64).half() for name, weight in read_hf(BASE).items()}
    source = write_hf(copy_of(BASE, tmp_path / "hf"), tensors)
    assert quantized(source, tmp_path / "out", "--nvfp4")[Q + "_global_scale"] > 65504
    error = dequantized(tmp_path / "out", tmp_path / "plain")[Q] - tensors[Q]
    assert error.float().norm() < 0.11 * tensors[Q].float().norm()


def test_nvfp4s_search_errs_less_and_shares_the_global_scale(tmp_path):
    tensors, source = quantized(BASE, tmp_path / "mse", "--nvfp4", "--method=mse"), read_hf(BASE)
    searched = decompress(tensors, config_of(tmp_path / "mse")["quantization_config"])
    plain = decompress(
        read_hf(QUANT / "ct-nvfp4a16"), config_of(QUANT / "ct-nvfp4a16")["quantization_config"]
    )
    for name, weight in searched.items():
        assert (weight - source[name]).float().norm() < 0.95 * (plain[name] - source[name]).float().norm(), (
            name
        )
    assert len({tensors[Q.replace("q_proj", part) + "_global_scale"].item() for part in FUSED[0]}) == 1
    verify(BASE, tmp_path / "mse", "--weights-only")
    one = quantized(BASE, tmp_path / "one", "--nvfp4", "--method=mse", "--threads=1", env={"ZOO_SIMD": "off"})
    assert_same(one, tensors)


@pytest.mark.parametrize(("family", "option"), [("llama", "--nvfp4"), ("qwen3_moe", "--mxfp4")])
def test_transformers_loads_four_bit_floats(family, option, tmp_path):
    source = tiny(family, **MOE if "moe" in family else SIZES)
    quantized(source, tmp_path / "out", option)
    dequantized(tmp_path / "out", tmp_path / "plain")
    ours, theirs, original = (
        logits(folder).float() for folder in (tmp_path / "plain", tmp_path / "out", source)
    )
    # compressed-tensors rounds NVFP4's scales to bf16 on the way.
    assert (theirs - ours).norm() < 0.2 * (original - ours).norm()


@pytest.mark.parametrize("option", FORMATS)
def test_a_nan_is_refused(option, tmp_path):
    tensors, name = read_hf(QUANT / "hf"), f"{EXPERTS}.1.down_proj.weight"
    tensors[name][5, 7] = torch.nan
    source, out = write_hf(copy_of(QUANT / "hf", tmp_path / "hf"), tensors), tmp_path / "out"
    refused("quantize", source, out, option, output=out, saying=[name, "NaN"])


def test_what_cannot_be_written_is_refused(tmp_path):
    out, odd = tmp_path / "out", tiny("llama", **SIZES | dict(intermediate_size=72))
    for option in ["--nvfp4", "--mxfp8"]:
        refused("quantize", odd, out, option, output=out, saying=["down_proj", "72", "--ignore"])
    refused("quantize", odd, out, "--mxfp4", output=out, saying="no routed experts")
    refused("quantize", odd, out, "--int8", "--method=mse", output=out, saying="--method belongs to")
    refused("quantize", odd, out, "--int8", "--nvfp4", output=out, saying="cannot be used with")
    refused("quantize", odd, out, "--nvfp4", "--group-size=32", output=out, saying="belongs to --int4")


def layers_in(folder):
    names = (
        name.split(".") for name in read_hf(folder) if "weight_scale" in name or name.endswith("_scales")
    )
    return {int(parts[2]) for parts in names}


@pytest.mark.parametrize(
    ("family", "options", "layers"),
    [
        ("llama", "--nvfp4 --keep-first=1 --keep-last=2", {1}),
        ("qwen3_moe", "--int4 --experts-only --keep-last=1", {0, 1, 2}),
        ("gpt_oss", "--mxfp4 --keep-first=3", {3}),
    ],
)
def test_first_and_last_layers_are_kept(family, options, layers, tmp_path):
    sizes = (MOE if "moe" in family else SIZES) | dict(num_hidden_layers=4)
    source = tiny(family, **sizes)
    quantized(source, tmp_path / "out", *options.split())
    assert layers_in(tmp_path / "out") == layers
    assert not zoo_json("inspect", tmp_path / "out")["warnings"]
    verify(source, tmp_path / "out", "--weights-only")


def test_the_last_layers_are_the_decoders_and_not_mtps(tmp_path):
    source = tiny("glm4_moe", **MOE | dict(num_hidden_layers=3, num_nextn_predict_layers=1))
    zoo("quantize", source, tmp_path / "out", "--int8", "--keep-last=1")
    assert layers_in(tmp_path / "out") == {0, 1, 3}
    out = tmp_path / "none"
    refused("quantize", BASE, out, "--int8", "--keep-last", 2**63, output=out, saying="nothing would be")
