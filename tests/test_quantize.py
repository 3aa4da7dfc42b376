"""Codes and scales against slime's, compressed-tensors', PyTorch's and transformers'."""

import json
import os

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

from support import FIXTURES, assert_same, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json

QUANT = FIXTURES / "quant"
SLIME = {
    "int4-g128-experts": ["--qat", "--group-size", 128],
    "int4-g32-all": ["--int4", "--group-size", 32],
    "fp8-block": ["--fp8", "--strategy", "block"],
    "fp8-channel": ["--fp8", "--strategy", "channel"],
    "fp8-tensor": ["--fp8", "--strategy", "tensor", "--no-share-scales"],
}
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
Q = "model.layers.0.self_attn.q_proj.weight"
EXPERTS = "model.layers.0.mlp.experts"
SIZES = dict(hidden_size=64, intermediate_size=96, num_attention_heads=4, num_hidden_layers=2, head_dim=16)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def quantized(source, to, *options, env=None):
    zoo("quantize", source, to, "--no-sync", *options, env=env)
    return read_hf(to)


def dequantized(source, to, *options, env=None):
    zoo("dequantize", source, to, "--no-sync", *options, env=env)
    assert "quantization_config" not in config_of(to)
    return read_hf(to)


def in_dtype(dtype, to):
    return write_hf(copy_of(QUANT / "hf", to), {k: v.to(dtype) for k, v in read_hf(QUANT / "hf").items()})


@pytest.fixture(params=["avx2", "portable", "cuda"])
def on_path(request, tmp_path):
    """`quantized`, on each path that the arithmetic can take."""
    device = ["--device", "cuda" if request.param == "cuda" else "cpu"]
    if request.param == "cuda" and not os.environ.get("ZOO_REQUIRE_GPU"):
        probe = zoo("quantize", QUANT / "hf", tmp_path / "probe", "--fp8", "--dry-run", *device, status=None)
        if "needs a GPU" in probe.stderr:
            pytest.skip("there is no GPU")
    env = {"ZOO_SIMD": "off"} if request.param == "portable" else {}
    return lambda source, *options: quantized(source, tmp_path / "out", *options, *device, env=env)


def compress(weight, form="pack-quantized", **arguments):
    """A module's tensors as compressed-tensors writes them, with its min-max scales."""
    args = QuantizationArgs(**arguments)
    groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = (448 * 6 / weight.abs().max().float()).reshape(1)
    scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), args, state.get("weight_global_scale"))
    state |= {"weight_scale": scale, "weight_zero_point": zero}
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    return BaseCompressor.get_value_from_registry(form).compress(state, scheme)


def decompress(tensors, config):
    """Every quantized weight, by compressed-tensors' own decompression, multiplied in float32."""
    (group,) = config["config_groups"].values()
    scheme = QuantizationScheme(**group)
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    weights = {}
    for module in (name.removesuffix("weight_scale") for name in tensors if name.endswith(".weight_scale")):
        state = {k.removeprefix(module): v for k, v in tensors.items() if k.startswith(module + "weight")}
        if state["weight_scale"].dtype in DTYPES:
            state["weight_scale"] = state["weight_scale"].float()
        weights[module + "weight"] = compressor.decompress(state, scheme)["weight"]
    assert weights
    return weights


def assert_decodes(plain, expected):
    for name, weight in expected.items():
        assert torch.equal(plain[name], weight.to(plain[name].dtype)), name


@pytest.mark.parametrize("fixture", SLIME)
def test_every_byte_is_slimes(fixture, on_path):
    assert_same(on_path(QUANT / "hf", *SLIME[fixture]), read_hf(QUANT / fixture))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("group", "symmetric"), [(32, True), (64, False), (4, False), (-1, True)])
def test_minmax_is_compressed_tensors(dtype, group, symmetric, on_path, tmp_path):
    source = in_dtype(dtype, tmp_path / "hf")
    options = ["--int4", "--method", "minmax", "--group-size", group, *["--asymmetric"] * (not symmetric)]
    ours, expected = on_path(source, *options), {}
    grouping = dict(strategy="group", group_size=group) if group > 0 else dict(strategy="channel")
    for name, weight in read_hf(source).items():
        parts = {"weight": weight}
        if name.endswith("_proj.weight"):
            parts = compress(weight, num_bits=4, symmetric=symmetric, **grouping)
        expected |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    assert_same(ours, expected)


def test_fp8_of_every_bf16_is_pytorchs(on_path, tmp_path):
    """Each row holds 448, so that its scale is 1; what is larger is checked under its own scale."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    every = every[every.isfinite()]
    small, large = every[every.abs() <= 448], every[every.abs() > 448]
    tensors = read_hf(QUANT / "hf")
    tensors[Q][:, 0] = 448
    tensors[Q][:, 1:] = small.repeat(2)[: 192 * 255].view(192, 255)
    tensors[f"{EXPERTS}.0.up_proj.weight"].view(-1)[: len(large)] = large
    ours = on_path(write_hf(copy_of(QUANT / "hf", tmp_path / "hf"), tensors), *SLIME["fp8-channel"])
    assert (ours[Q + "_scale"] == 1).all()
    for name in [Q, f"{EXPERTS}.0.up_proj.weight"]:
        quotients = (tensors[name].float() / ours[name + "_scale"]).clamp(-448, 448)
        assert_same({name: ours[name]}, {name: quotients.to(torch.float8_e4m3fn)})


def by_block(scales, shape, block=(128, 128)):
    return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[
        ..., : shape[-2], : shape[-1]
    ]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ue8m0_scales_are_the_least_powers_of_two(dtype, on_path, tmp_path):
    source = in_dtype(dtype, tmp_path / "hf")
    ours = on_path(source, "--fp8", "--scale-fmt", "ue8m0", "--block-size", 128, 96)
    assert config_of(tmp_path / "out")["quantization_config"]["scale_fmt"] == "ue8m0"
    for name, weight in read_hf(source).items():
        if name.endswith("_proj.weight"):
            amax = torch.max_pool2d(weight.float().abs()[None], (128, 96), ceil_mode=True)[0]
            scales = (amax.clamp(min=1e-4) / 448).double().log2().ceil().exp2().float()
            codes = (weight.float() / by_block(scales, weight.shape, (128, 96))).to(torch.float8_e4m3fn)
            assert_same({0: ours[name], 1: ours[name + "_scale_inv"]}, {0: codes, 1: scales})


def test_fused_modules_share_a_tensor_scale(tmp_path):
    ours = quantized(QUANT / "hf", tmp_path / "out", "--fp8", "--strategy", "tensor")
    alone, source = read_hf(QUANT / "fp8-tensor"), read_hf(QUANT / "hf")
    sets = [[Q.replace("q_proj", f"{part}_proj") for part in parts] for parts in ["qkv", "o"]]
    for expert in range(2):
        sets += [
            [f"{EXPERTS}.{expert}.{p}_proj.weight" for p in parts] for parts in [["gate", "up"], ["down"]]
        ]
    for names in sets:
        largest = max(alone[name + "_scale"] for name in names)
        for name in names:
            assert ours[name + "_scale"] == largest
            codes = (source[name] / largest.bfloat16()).clamp(-448, 448).to(torch.float8_e4m3fn)
            assert_same({name: ours[name]}, {name: codes})


@pytest.mark.parametrize("simd", ["on", "off"])
@pytest.mark.parametrize("fixture", SLIME)
def test_slimes_files_are_multiplied_out_in_f32(fixture, simd, tmp_path):
    stored, env = read_hf(QUANT / fixture), {"ZOO_SIMD": simd}
    if fixture.startswith("int4"):
        expected = decompress(stored, config_of(QUANT / fixture)["quantization_config"])
    else:
        expected = {name: codes.float() for name, codes in stored.items() if codes.element_size() == 1}
        for name, codes in expected.items():
            blocks = stored.get(name + "_scale_inv")
            codes *= stored[name + "_scale"] if blocks is None else by_block(blocks, codes.shape)
    for dtype, options in [(torch.bfloat16, []), (torch.float32, ["--dtype", "float32"])]:
        plain = dequantized(QUANT / fixture, tmp_path / str(dtype), *options, env=env)
        assert_same(plain, {k: v.to(dtype) for k, v in (read_hf(QUANT / "hf") | expected).items()})


@pytest.mark.parametrize(
    ("form", "arguments"),
    [
        ("pack-quantized", dict(num_bits=4, strategy="group", group_size=32, symmetric=False)),
        ("pack-quantized", dict(num_bits=8, strategy="group", group_size=64, symmetric=False)),
        ("pack-quantized", dict(num_bits=4, strategy="channel")),
        ("int-quantized", dict(num_bits=8, strategy="channel")),
        ("float-quantized", dict(num_bits=8, type="float", strategy="channel")),
        ("mxfp4-pack-quantized", dict(num_bits=4, type="float", strategy="group", group_size=32)),
        ("nvfp4-pack-quantized", dict(num_bits=4, type="float", strategy="tensor_group", group_size=16)),
    ],
)
def test_what_compressed_tensors_writes_is_read(form, arguments, tmp_path):
    scale_dtype = {"mx": torch.uint8, "nv": torch.float8_e4m3fn}.get(form[:2])
    tensors = read_hf(QUANT / "hf")
    parts = compress(tensors.pop(Q), form, **arguments, scale_dtype=scale_dtype)
    tensors |= {Q.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    groups = {"group_0": {"targets": ["re:.*q_proj"], "weights": arguments}}
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
    source = write_hf(copy_of(QUANT / "hf", tmp_path / "ct", quantization_config=config), tensors)
    plain, expected = dequantized(source, tmp_path / "plain"), decompress(tensors, config)
    if form.startswith("nv"):  # compressed-tensors rounds this form's scales to bf16 on the way.
        torch.testing.assert_close(plain[Q], expected[Q], rtol=2**-6, atol=0)
    else:
        assert_decodes(plain, expected)


def test_reordered_groups_are_read(tmp_path):
    """Moving columns, and saying in weight_g_idx which group each came from, moves the values."""
    stored = read_hf(QUANT / "int4-g32-all")
    expected = decompress(stored, config_of(QUANT / "int4-g32-all")["quantization_config"])[Q]
    words = torch.randperm(32, generator=torch.Generator().manual_seed(0))
    columns = (words[:, None] * 8 + torch.arange(8)).flatten()
    stored |= {Q + "_packed": stored[Q + "_packed"][:, words], Q + "_g_idx": (columns // 32).int()}
    source = write_hf(copy_of(QUANT / "int4-g32-all", tmp_path / "reordered"), stored)
    assert_decodes(dequantized(source, tmp_path / "plain"), {Q: expected[:, columns]})


def test_stacked_fp8_experts_and_exponent_bytes_are_read(tmp_path):
    tensors = {k: v for k, v in read_hf(QUANT / "hf").items() if EXPERTS not in k}
    generator, expected = torch.Generator().manual_seed(0), {}
    for part, shape in [("gate_up_proj", (2, 256, 256)), ("down_proj", (2, 256, 128))]:
        name = f"{EXPERTS}.{part}"
        tensors[name] = torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
        scales = torch.randint(-9, 0, (2, 2, shape[2] // 128), generator=generator).float().exp2()
        tensors[name + "_scale_inv"] = scales.to(torch.float8_e8m0fnu)
        expected[name] = tensors[name].float() * by_block(scales, shape)
    source = write_hf(copy_of(QUANT / "fp8-block", tmp_path / "stacked"), tensors)
    assert_decodes(dequantized(source, tmp_path / "plain"), expected)


def test_quantizing_a_dequantized_rtn_model_restores_its_codes(tmp_path):
    first = read_hf(QUANT / "int4-g32-all")
    again = quantized(QUANT / "int4-g32-all", tmp_path / "again", *SLIME["int4-g32-all"], "--requantize")
    assert_same(*({k: v for k, v in side.items() if "scale" not in k} for side in (again, first)))


@pytest.mark.parametrize("options", ["--int4 --method=mse --asymmetric", "--fp8 --strategy=tensor"])
def test_bytes_depend_on_neither_threads_nor_instructions(options, tmp_path):
    one = quantized(QUANT / "hf", tmp_path / "one", *options.split(), "--threads=1", env={"ZOO_SIMD": "off"})
    assert_same(quantized(QUANT / "hf", tmp_path / "many", *options.split(), "--threads=5"), one)


@pytest.mark.parametrize("options", [[], ["--asymmetric"]], ids=str)
def test_mse_errs_less_than_rtn(options, tmp_path):
    tensors = quantized(QUANT / "hf", tmp_path / "mse", "--int4", "--method=mse", "--group-size=32", *options)
    assert all((scale > 0).all() for name, scale in tensors.items() if name.endswith("_scale"))
    mse = decompress(tensors, config_of(tmp_path / "mse")["quantization_config"])
    rtn = decompress(
        read_hf(QUANT / "int4-g32-all"), config_of(QUANT / "int4-g32-all")["quantization_config"]
    )
    for name, weight in read_hf(QUANT / "hf").items():
        if name in mse:
            assert (mse[name] - weight).norm() < (rtn[name] - weight).norm(), name
            assert (mse[name][weight == 0] == 0).all()


def test_mxfp4_is_what_transformers_decodes(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = tiny("gpt_oss", **SIZES)
    ours, original = quantized(source, tmp_path / "mx", "--mxfp4"), read_hf(source)
    plain = dequantized(tmp_path / "mx", tmp_path / "plain")
    assert sorted(plain) == sorted(original)
    for name, weight in original.items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            assert torch.equal(ours[name], weight)
            continue
        decoded = convert_moe_packed_tensors(ours[name + "_blocks"], ours[name + "_scales"])
        assert torch.equal(plain[name], decoded)
        # No two neighbouring values are more than 2 scales apart, and the largest weight is over 3.
        scales = (ours[name + "_scales"].float() - 127).exp2().repeat_interleave(32, 2).mT
        assert ((decoded.float() - weight.float()).abs() <= scales).all()
        assert (decoded.float() - weight.float()).norm() < 0.13 * weight.float().norm()
    quantized(tmp_path / "plain", tmp_path / "again", "--mxfp4")
    assert_same(dequantized(tmp_path / "again", tmp_path / "plain again"), plain)
    assert torch.equal(logits(tmp_path / "mx"), logits(tmp_path / "plain"))


def loaded(folder):
    import transformers

    loader = getattr(transformers, config_of(folder)["architectures"][0])
    model, loading = loader.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not loading["missing_keys"]
    assert not [key for key in loading["unexpected_keys"] if "mtp" not in key]
    return model


@torch.no_grad()
def logits(folder):
    return loaded(folder)(torch.arange(10, 26)[None]).logits


MOE = SIZES | dict(moe_intermediate_size=32)
LINEAR_ATTENTION = dict(head_dim=32, linear_value_head_dim=16, shared_expert_intermediate_size=64)


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("llama", SIZES | dict(tie_word_embeddings=True), "--int4 --method=mse --asymmetric"),
        ("llama", SIZES, "--fp8 --block-size 32 32 --container fp8"),
        ("qwen3_moe", MOE, "--int4"),
        ("qwen3_moe", MOE, "--int4 --experts-only --method=minmax"),
        ("qwen3_5_moe", MOE | LINEAR_ATTENTION, "--int4"),
        ("gpt_oss", SIZES, "--int4 --ignore experts"),
    ],
)
def test_transformers_loads_the_same_model(family, config, options, tmp_path):
    source = tiny(family, **config)
    tensors = quantized(source, tmp_path / "out", *options.split())
    plain = dequantized(tmp_path / "out", tmp_path / "plain")
    if "--int4" in options:
        assert_decodes(plain, decompress(tensors, config_of(tmp_path / "out")["quantization_config"]))
    expected = logits(tmp_path / "plain")
    assert torch.equal(logits(tmp_path / "out"), expected)
    assert not torch.equal(logits(source), expected)


def test_what_transformers_would_misread_is_refused_or_flagged(tmp_path):
    out = tmp_path / "out"
    for scheme in ["--int4", "--fp8"]:
        refused("quantize", tiny("gpt_oss", **SIZES), out, scheme, output=out, saying="--mxfp4")
    for source, options in [(QUANT / "hf", ["--strategy=tensor"]), (tiny("qwen3_vl_moe", **MOE), [])]:
        notes = zoo_json("quantize", source, out, "--fp8", "--dry-run", *options)["notes"]
        assert any("do not load it in transformers" in note for note in notes)


@pytest.mark.parametrize("width", [24, 32, 64])
def test_dequantized_experts_are_stacked_where_transformers_needs_that(width, tmp_path):
    """At two of the widths, one of an expert's matrices is square."""
    source = tiny("qwen3_vl_moe", **MOE | dict(moe_intermediate_size=width))
    quantized(source, tmp_path / "out", "--fp8", "--experts-only")
    plain, original = dequantized(tmp_path / "out", tmp_path / "plain"), read_hf(source)
    assert sorted(plain) == sorted(original)
    # transformers saves these transposed, and cannot itself load the square ones back.
    expected = {name: tensor.mT for name, tensor in original.items() if ".experts." in name}
    held = loaded(tmp_path / "plain").state_dict()
    assert expected
    for name, weight in expected.items():
        assert 0 < (held[name] - weight).norm() < 0.05 * weight.norm(), name
    zoo("verify", source, tmp_path / "out", "--weights-only")


def test_dequantizing_leaves_stacked_experts_as_they_are(tmp_path):
    source = tiny("qwen3_vl_moe", **MOE | dict(moe_intermediate_size=24))
    tensors = read_hf(source)
    for turn in ("first", "second"):
        experts = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
        tensors |= experts
        turned = write_hf(copy_of(source, tmp_path / turn), tensors)
        quantized(turned, tmp_path / f"{turn}-fp8", "--fp8", "--ignore=experts")
        plain = dequantized(tmp_path / f"{turn}-fp8", tmp_path / f"{turn}-plain")
        assert_same({name: plain[name] for name in experts}, experts)


@pytest.mark.slow
def test_transformers_loads_int4_smollm2(smollm2, tmp_path):
    account = zoo_json("quantize", smollm2, tmp_path / "int4", "--int4", "--no-sync")
    assert account["quantization"]["group_size"] == 64
    zoo("dequantize", tmp_path / "int4", tmp_path / "plain", "--no-sync")
    assert torch.equal(logits(tmp_path / "int4"), logits(tmp_path / "plain"))
