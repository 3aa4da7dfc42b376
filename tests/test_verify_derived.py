"""`zoo verify` of a model against its quantized or merged form."""

import json

import pytest
import torch

from adapters import PROJECTIONS, train
from support import FIXTURES, copy_of, tiny, zoo, zoo_json
from verifying import causes, edited, flipped, verify

QUANT = FIXTURES / "quant"
ORIGINAL = QUANT / "hf"
EXPERT = "model.layers.0.mlp.experts.1.gate_proj.weight"
SHORT = ["--seq-len", 4]


def quantized(model, to, *options):
    zoo("quantize", model, to, "--no-sync", *options)
    return to


@pytest.mark.parametrize(
    "name", ["int4-g128-experts", "int4-g32-all", "fp8-block", "fp8-channel", "fp8-tensor"]
)
def test_what_slime_quantized_passes_in_either_order(name):
    report = verify(ORIGINAL, QUANT / name, "--weights-only")
    assert 0.01 < report["weights"]["tolerated"][0]["errors"]["relative_error"] < 0.2
    assert verify(QUANT / name, ORIGINAL, "--weights-only")["summary"] == report["summary"]


@pytest.mark.parametrize(
    "options",
    [
        "--int4 --method minmax",
        "--int4 --method minmax --asymmetric",
        "--int4 --method mse --group-size 32",
        "--int4 --method mse --asymmetric",
        "--fp8 --strategy block --scale-fmt ue8m0",
        "--fp8 --strategy tensor",
    ],
)
def test_each_of_our_schemes_passes(options, tmp_path):
    verify(ORIGINAL, quantized(ORIGINAL, tmp_path / "q", *options.split()), "--weights-only")


def test_mxfp4_passes_and_a_wrong_exponent_does_not(tmp_path):
    model = tiny("gpt_oss", hidden_size=64, intermediate_size=32, num_hidden_layers=2)
    good, scales = quantized(model, tmp_path / "q", "--mxfp4"), "model.layers.1.mlp.experts.down_proj_scales"
    verify(model, good, *SHORT)
    bad = edited(good, tmp_path / "bad", lambda t: {scales: changed(t[scales], (2, 5, 0), lambda x: x + 1)})
    [name] = causes(verify(model, bad, "--weights-only", passes=False))
    assert name.startswith("model.layers.1.mlp.experts") and "down_proj" in name


def test_gptq_passes_whether_or_not_the_config_says_so(tmp_path):
    model = tiny("llama", hidden_size=96, intermediate_size=128, num_hidden_layers=2)
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": [i * i % 199 for i in range(256)]}))
    good = quantized(
        model, tmp_path / "q", "--int4", "--method", "gptq", "--calibration", tmp_path / "ids.jsonl"
    )
    block = json.loads((good / "config.json").read_text())["quantization_config"]
    plain = json.loads(json.dumps(block).replace("gptq", "other"))
    assert plain != block
    for folder in (good, copy_of(good, tmp_path / "plain", quantization_config=plain)):
        assert "calibrated" in " ".join(verify(model, folder, "--weights-only")["weights"]["tolerances"])


def test_kl_is_reported_and_gates_only_when_asked():
    pair = [ORIGINAL, QUANT / "int4-g32-all", *SHORT]
    kl = verify(*pair)["forward"]["logits"][0]["kl"]
    assert kl > 1e-4
    text = zoo("verify", *pair, "--max-kl", kl * 1.01).stdout
    assert "top-1 agreement" in text and "worst: layer" in text
    assert "KL" in verify(*pair, "--max-kl", kl * 0.99, passes=False)["summary"]


def changed(tensor, index, change):
    tensor = tensor.clone()
    tensor[index] = change(tensor[index])
    return tensor


def nibbles_swapped(words):
    codes = words.view(torch.uint8)
    return (codes << 4 | codes >> 4).view(torch.int32)


FAULTS = {
    "one scale doubled": ("int4-g32-all", "_scale", lambda x: changed(x, (3, 1), lambda s: s * 2)),
    "one scale halved": ("int4-g128-experts", "_scale", lambda x: changed(x, (3, 0), lambda s: s / 2)),
    "one code's top bit": ("int4-g32-all", "_packed", lambda x: flipped(x, (9, 2), bit=3)),
    "nibbles in the wrong order": ("int4-g32-all", "_packed", nibbles_swapped),
    "scales 5% too large": ("fp8-block", "_scale_inv", lambda x: x * 1.05),
    "one row's scale": ("fp8-channel", "_scale", lambda x: changed(x, 5, lambda s: s * 0.8)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_not_taken_for_quantization_error(fault, tmp_path):
    name, suffix, change = FAULTS[fault]
    bad = edited(QUANT / name, tmp_path / "bad", lambda t: {EXPERT + suffix: change(t[EXPERT + suffix])})
    assert list(causes(verify(ORIGINAL, bad, "--weights-only", passes=False))) == [EXPERT]


def test_what_is_not_quantized_must_be_equal(tmp_path):
    name = "model.norm.weight"
    bad = edited(QUANT / "fp8-block", tmp_path / "bad", lambda t: {name: flipped(t[name], 3)})
    assert causes(verify(ORIGINAL, bad, "--weights-only", passes=False)) == {name: "flipped_bit"}


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_dequantized_model_must_be_equal(dtype, tmp_path):
    source, plain = QUANT / "fp8-block", tmp_path / "plain"
    zoo("dequantize", source, plain, "--no-sync", "--dtype", dtype)
    assert verify(source, plain, "--weights-only")["weights"]["tolerated"] == []
    bad = edited(plain, tmp_path / "bad", lambda t: {EXPERT: flipped(t[EXPERT], (1, 1))})
    assert causes(verify(source, bad, "--weights-only", passes=False)) == {EXPERT: "flipped_bit"}


def test_the_last_bit_of_a_scale_counts_between_equal_formats(tmp_path):
    source, name = QUANT / "fp8-block", EXPERT + "_scale_inv"
    bad = edited(source, tmp_path / "bad", lambda t: {name: flipped(t[name], (0, 0))})
    whole = verify(source, bad, "--weights-only", passes=False)
    assert causes(whole)[name] == "flipped_bit"
    parts = [
        zoo_json("verify", source, bad, "--weights-only", f"--part={i}/3", status=None) for i in range(3)
    ]
    assert sum(part["weights"]["compared"] for part in parts) == whole["weights"]["compared"]
    assert sum(name in causes(part) for part in parts) == 1


ADAPTERS = {
    "dora": ("qwen2", {}, dict(use_dora=True, target_modules=PROJECTIONS)),
    "tied head": ("llama", dict(tie_word_embeddings=True), dict(target_modules=["lm_head", "q_proj"])),
    "new tokens": ("llama", {}, dict(resize=208, target_modules=["embed_tokens", "lm_head", "v_proj"])),
    "fused experts": ("gpt_oss", {}, dict(target_parameters=["experts.down_proj", "experts.gate_up_proj"])),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_a_merge_passes_only_with_its_adapter_and_scale(case, tmp_path):
    family, config, options = ADAPTERS[case]
    base, adapter, merged = tiny(family, **config), tmp_path / "adapter", tmp_path / "merged"
    train(base, adapter, **options)
    zoo("merge", "lora", base, adapter, merged, "--no-sync")
    report = verify(base, merged, "--lora", adapter, *SHORT)
    assert 0 < max(stage["error"] for stage in report["forward"]["controls"][0]["stages"]) <= 1e-4
    verify(base, merged, "--weights-only", passes=False)
    verify(base, merged, "--lora", adapter, "--scale", 0.9, "--weights-only", passes=False)


def test_pefts_own_merge_passes_and_no_merge_fails(tmp_path):
    base, adapter = tiny("llama"), tmp_path / "adapter"
    train(base, adapter, target_modules=PROJECTIONS).merge_and_unload().bfloat16().save_pretrained(
        tmp_path / "m"
    )
    verify(base, tmp_path / "m", "--lora", adapter, *SHORT)
    assert set(causes(verify(base, base, "--lora", adapter, *SHORT, passes=False)).values()) == {"not_merged"}


def test_a_merge_into_a_quantized_base_passes(tmp_path):
    base, adapter, merged = QUANT / "fp8-block", tmp_path / "adapter", tmp_path / "merged"
    train(ORIGINAL, adapter)
    zoo("merge", "lora", base, adapter, merged, "--no-sync")
    verify(base, merged, "--lora", adapter, *SHORT)
    verify(base, base, "--lora", adapter, "--weights-only", passes=False)
