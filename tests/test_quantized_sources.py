"""Files of ModelOpt, AWQ and GPTQ, and compressed-tensors' rarer forms, against what their makers decode."""

import hashlib
import json

import pytest
import torch

from adapters import train
from support import assert_same, copy_of, read_hf, refused, write_hf, zoo, zoo_json
from test_quantize import QUANT, Q, config_of, dequantized, quantized
from test_quantize_formats import BASE
from verifying import verify

DECODED = json.loads((QUANT / "decoded.json").read_text())
MODULE = Q.removesuffix("weight")
WRITABLE = [
    "modelopt-nvfp4",
    "modelopt-fp8",
    "awq",
    "gptq",
    "ct-nvfp4",
    "ct-mxfp8",
    "ct-w8a8",
    "ct-fp8-static",
]


def digests(source, to):
    plain = dequantized(source, to, "--dtype", "float32")
    assert sorted(plain) == sorted(read_hf(BASE))
    weights = {name: weight + 0.0 for name, weight in plain.items() if name.endswith("_proj.weight")}
    return {name: hashlib.sha256(weight.numpy().tobytes()).hexdigest() for name, weight in weights.items()}


def with_block(name, to, **changes):
    return copy_of(
        QUANT / name, to, quantization_config=config_of(QUANT / name)["quantization_config"] | changes
    )


@pytest.mark.parametrize("name", DECODED)
def test_values_are_those_that_the_makers_decode(name, tmp_path):
    assert digests(QUANT / name, tmp_path / "plain") == DECODED[name]
    assert not (tmp_path / "plain" / "hf_quant_config.json").exists()
    assert not zoo_json("inspect", QUANT / name)["warnings"]
    verify(BASE, QUANT / name, "--weights-only", passes=name != "gptq-reordered")


@pytest.mark.parametrize(
    ("name", "file"),
    [("modelopt-nvfp4", None), ("gptq", "quantize_config.json"), ("awq", "quant_config.json")],
)
def test_a_declaration_in_a_file_of_its_own_is_read(name, file, tmp_path):
    source, config = copy_of(QUANT / name, tmp_path / "old"), config_of(QUANT / name)
    block = config.pop("quantization_config")
    (source / "config.json").write_text(json.dumps(config))
    if file:
        (source / file).write_text(json.dumps({k: v for k, v in block.items() if k != "quant_method"}))
    assert digests(source, tmp_path / "plain") == DECODED[name]
    assert not (file and (tmp_path / "plain" / file).exists())


def test_gptq_v2_stores_its_zero_points_as_they_are(tmp_path):
    tensors = {k: v + 0x11111111 if k.endswith("qzeros") else v for k, v in read_hf(QUANT / "gptq").items()}
    source = write_hf(with_block("gptq", tmp_path / "v2", checkpoint_format="gptq_v2"), tensors)
    assert digests(source, tmp_path / "plain") == DECODED["gptq"]


def test_autogptqs_biases_of_zeros_are_passed_over(adapter, tmp_path):
    tensors = read_hf(QUANT / "gptq")
    rows = {name: scales.shape[1] for name, scales in tensors.items() if name.endswith(".scales")}
    biases = {name.replace("scales", "bias"): torch.zeros(count).half() for name, count in rows.items()}
    source = write_hf(copy_of(QUANT / "gptq", tmp_path / "in"), tensors | biases)
    assert digests(source, tmp_path / "plain") == DECODED["gptq"]
    verify(QUANT / "gptq", source)
    zoo("merge", "lora", source, adapter, tmp_path / "merged")
    assert set(biases) < set(read_hf(tmp_path / "merged"))

    biases[MODULE + "bias"][3], out = 1, tmp_path / "out"
    refused(
        "convert", "hf-to-dist", write_hf(source, tensors | biases), out, output=out, saying=MODULE + "bias"
    )


@pytest.mark.parametrize("name", ["awq", "gptq-reordered", "modelopt-nvfp4", "ct-uncompressed"])
def test_shards_cut_them_anywhere(name, tmp_path):
    zoo("convert", "hf-to-dist", QUANT / name, tmp_path / "dist", "--dtype=bf16", "--no-sync")
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back", "--origin", BASE, "--no-sync")
    assert_same(read_hf(tmp_path / "back"), dequantized(QUANT / name, tmp_path / "plain", "--dtype=bf16"))


def test_the_uncompressed_form_is_rounded_as_its_compressed_one_is(tmp_path):
    assert read_hf(QUANT / "ct-uncompressed")[Q].dtype == torch.bfloat16
    ours, theirs = (dequantized(QUANT / name, tmp_path / name) for name in ["ct-uncompressed", "ct-nvfp4a16"])
    assert sorted(ours) == sorted(theirs) and all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert not zoo_json("inspect", QUANT / "ct-uncompressed")["warnings"]


def test_a_cache_only_config_leaves_the_weights_plain(tmp_path):
    source = QUANT / "ct-cache-only"
    assert_same(dequantized(source, tmp_path / "plain"), read_hf(BASE))
    assert_same(quantized(source, tmp_path / "int8", "--int8"), read_hf(QUANT / "ct-w8a8"))
    assert not zoo_json("inspect", source)["warnings"]
    verify(BASE, source)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    train(BASE, folder, noise=0.08, target_modules=["q_proj", "down_proj"])
    return folder


@pytest.mark.parametrize("name", [*WRITABLE, "ct-cache-only"])
def test_a_merge_keeps_what_it_does_not_touch(name, adapter, tmp_path):
    source, out = QUANT / name, tmp_path / "out"
    zoo("merge", "lora", source, adapter, out, "--no-sync")
    before, after = read_hf(source), read_hf(out)
    assert {k: (v.dtype, v.shape) for k, v in after.items()} == {
        k: (v.dtype, v.shape) for k, v in before.items()
    }
    # q_proj shares its global scale with k_proj and v_proj, which are not touched.
    kept = ("input_scale", "global_scale", "scale_2")
    untouched = [k for k in before if k.endswith(kept) or not ("q_proj" in k or "down_proj" in k)]
    assert_same({k: after[k] for k in untouched}, {k: before[k] for k in untouched})
    assert config_of(out) == config_of(source)
    assert (out / "hf_quant_config.json").exists() == name.startswith("modelopt")

    plain = dequantized(source, tmp_path / "plain")
    zoo("merge", "lora", tmp_path / "plain", adapter, tmp_path / "exact", "--no-sync")
    exact, merged = read_hf(tmp_path / "exact"), dequantized(out, tmp_path / "merged")
    for weight in [Q, "model.layers.0.mlp.down_proj.weight"]:
        assert (merged[weight] - exact[weight]).norm() < 0.7 * (plain[weight] - exact[weight]).norm()


def test_a_weight_that_outgrows_its_global_scale_is_refused(adapter, tmp_path):
    out = tmp_path / "out"
    refused("merge", "lora", QUANT / "ct-nvfp4", adapter, out, "--scale=20", output=out, saying="outgrown")


@pytest.mark.parametrize("name", ["gptq-reordered", "ct-uncompressed"])
def test_a_form_that_is_only_read_is_not_merged_into(name, adapter, tmp_path):
    out = tmp_path / "out"
    refused("merge", "lora", QUANT / name, adapter, out, output=out, saying="zoo dequantize")


@pytest.mark.parametrize(
    ("name", "block", "change", "saying"),
    [
        ("awq", dict(version="gemv"), {}, "only as gemm"),
        ("gptq", dict(checkpoint_format="marlin"), {}, "marlin"),
        ("gptq", dict(group_size=64), {}, "quantization_config"),
        ("gptq", {}, {"qzeros": None}, "qzeros is missing"),
        ("awq", {}, {"qweight": torch.zeros(3, 5, dtype=torch.int32)}, "cannot be its codes"),
        ("gptq-reordered", {}, {"g_idx": torch.full((128,), -1, dtype=torch.int32)}, "g_idx"),
        ("modelopt-nvfp4", {}, {"weight_scale_2": None}, "weight_scale_2 is missing"),
        ("modelopt-nvfp4", {}, {"pre_quant_scale": torch.ones(128)}, "pre_quant_scale"),
        ("modelopt-nvfp4", dict(quant_algo="W4A16_AWQ"), {}, "W4A16_AWQ"),
    ],
)
def test_what_would_be_misread_is_refused(name, block, change, saying, tmp_path):
    tensors = read_hf(QUANT / name) | {MODULE + part: tensor for part, tensor in change.items()}
    tensors = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    source, out = write_hf(with_block(name, tmp_path / "in", **block), tensors), tmp_path / "out"
    refused("dequantize", source, out, output=out, saying=saying)
