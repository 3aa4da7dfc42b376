"""DeepSeek-V4's quantized releases, which have one form for attention and another for the experts."""

import json
import re

import pytest
import torch
import transformers

from adapters import TOKENS, assert_close, load, logits, train
from support import assert_same, copy_of, read_dist, read_hf, tiny, write_hf, zoo
from verifying import to_dist, verify

SIZES = dict(hidden_size=256, moe_intermediate_size=128, intermediate_size=128, num_hidden_layers=2)
SIZES |= dict(num_attention_heads=4, head_dim=128, qk_rope_head_dim=16, q_lora_rank=128, o_lora_rank=128)
FP8 = dict(activation_scheme="dynamic", fmt="e4m3", quant_method="fp8", scale_fmt="ue8m0")
FP8 |= dict(weight_block_size=[128, 128])
QUANTIZED = re.compile(r"(\.w[123]|\.wq_[ab]|\.wo_[ab]|attn\.wkv|\.[eh]_proj)\.weight")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_fp8(shape, generator):
    """Codes, their scales, and the values that they stand for."""
    codes = (64 * torch.randn(shape, generator=generator)).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-11, -9, [length // 128 for length in shape], generator=generator)
    return codes, scales, codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


def in_fp4(shape, group, generator):
    codes = torch.randint(16, shape, generator=generator)
    scales = 2.0 ** torch.randint(-7, -4, (shape[0], shape[1] // group), generator=generator)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)
    return packed, scales, E2M1[codes] * scales.repeat_interleave(group, 1)


def of_deepseek(module, shape, generator):
    if ".experts." in module:
        codes, scales, values = in_fp4(shape, 32, generator)
        codes = codes.view(torch.int8)
    else:
        codes, scales, values = in_fp8(shape, generator)
    return dict(weight=codes, scale=scales.to(torch.float8_e8m0fnu)), values


def of_sglang(module, shape, generator):
    codes, scales, values = in_fp8(shape, generator)
    return None if "wo_a" in module else (dict(weight=codes, scale=scales), values)


def of_redhat(module, shape, generator):
    if ".attn." in module:
        codes, scales, values = in_fp8(shape, generator)
        return dict(weight=codes, weight_scale=scales), values
    if ".ffn." not in module:
        return None
    codes, scales, values = in_fp4(shape, 16, generator)
    parts = dict(weight_packed=codes, weight_scale=(scales * 256).to(torch.float8_e4m3fn))
    return parts | dict(weight_global_scale=torch.tensor([256.0]), input_global_scale=torch.ones(1)), values


def released(form, folder, **config):
    """A release, and the plain model of the same values."""
    source, generator = tiny("deepseek_v4", **SIZES), torch.Generator().manual_seed(0)
    plain, stored = read_hf(source), read_hf(source)
    for name in filter(QUANTIZED.search, plain):
        module = name.removesuffix(".weight")
        if made := form(module, stored[name].shape, generator):
            plain[name] = made[1].bfloat16()
            del stored[name]
            stored |= {f"{module}.{leaf}": part for leaf, part in made[0].items()}
    release = write_hf(copy_of(source, folder / "release", **config), stored)
    return release, write_hf(copy_of(source, folder / "plain"), plain)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return released(of_deepseek, tmp_path_factory.mktemp("v4"), quantization_config=FP8, expert_dtype="fp4")


def assert_converts_as_its_values(release, plain, tmp_path):
    dist = to_dist(release, tmp_path / "dist", "--trainer=megatron")
    assert_same(read_dist(dist)[0], read_dist(to_dist(plain, tmp_path / "expected", "--trainer=megatron"))[0])
    verify(release, dist, "--seq-len", 8)


def forms(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in read_hf(folder).items()}


def test_the_release_converts_as_its_values(deepseek, tmp_path):
    assert_converts_as_its_values(*deepseek, tmp_path)


@pytest.mark.slow
def test_transformers_decodes_the_same_values(deepseek):
    release, plain = deepseek
    decode = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        release, dtype=torch.float32, quantization_config=decode, experts_implementation="eager"
    )
    assert_close(logits(model.float()), logits(load(plain)))


@pytest.mark.slow
def test_sglangs_fp8_converts_as_its_values(tmp_path):
    pair = released(of_sglang, tmp_path, quantization_config=FP8, model_type="deepseek_ref")
    assert_converts_as_its_values(*pair, tmp_path)


@pytest.mark.slow
def test_redhats_nvfp4_and_fp8_convert_as_their_values(published_configs, tmp_path):
    path = published_configs / "more" / "aic.RedHatAI--DeepSeek-V4-Flash-NVFP4-FP8.json"
    block = json.loads(path.read_text())["quantization_config"]
    assert_converts_as_its_values(*released(of_redhat, tmp_path, quantization_config=block), tmp_path)


def test_the_release_is_written_again(deepseek, tmp_path):
    (release, plain), out, back = deepseek, tmp_path / "out", tmp_path / "back"
    zoo("quantize", plain, out, "--no-sync", "--like", release)
    assert forms(out) == forms(release)
    assert json.loads((out / "config.json").read_text())["expert_dtype"] == "fp4"
    verify(out, "--weights-only")
    zoo("dequantize", out, back, "--no-sync")
    values = read_hf(plain)
    assert all(torch.equal(tensor, values[name]) for name, tensor in read_hf(back).items())


def test_plain_fp8_has_the_releases_names_and_says_what_its_experts_are(deepseek, tmp_path):
    out = tmp_path / "out"
    zoo("quantize", copy_of(deepseek[1], tmp_path / "plain", expert_dtype="fp4"), out, "--no-sync", "--fp8")
    assert forms(out).keys() == forms(deepseek[0]).keys()
    assert json.loads((out / "config.json").read_text())["expert_dtype"] == "fp8"


@pytest.mark.slow
def test_a_merge_keeps_the_releases_forms(deepseek, tmp_path):
    (release, plain), adapter, out = deepseek, tmp_path / "adapter", tmp_path / "out"
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    expected = logits(
        train(plain, adapter, target_modules=["q_b_proj"], target_parameters=experts, noise=0.05)
    )
    zoo("merge", "lora", release, adapter, out, "--no-sync")
    assert forms(out) == forms(release)
    zoo("dequantize", out, tmp_path / "back", "--no-sync")
    distance = [(logits(load(model), TOKENS) - expected).norm() for model in (tmp_path / "back", plain)]
    assert distance[0] < distance[1]
