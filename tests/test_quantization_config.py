"""Each field of a declared quantization is held against the tensors, since loaders go by it alone."""

import copy
import json

import pytest
import torch
import transformers

from support import FIXTURES, assert_same, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json
from verifying import edited, verify

QUANT = FIXTURES / "quant"
ABSENT = object()
Q = "model.layers.0.self_attn.q_proj"
STATIC = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Quantized models by zoo, slime and llm-compressor."""
    folder = tmp_path_factory.mktemp("quantized")
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4)
    untied, tied = (tiny("llama", **sizes, tie_word_embeddings=tie) for tie in (False, True))
    recipes = {
        "int4": (untied, "--int4", "--group-size=32"),
        "tied": (tied, "--int4", "--group-size=32"),
        "asymmetric": (untied, "--int4", "--group-size=32", "--asymmetric"),
        "channel": (untied, "--fp8", "--strategy=channel"),
        "block": (untied, "--fp8", "--block-size", 32, 32, "--container=fp8"),
    }
    for name, (source, *options) in recipes.items():
        zoo("quantize", source, folder / name, "--no-sync", *options)
    return {path.name: path for path in [*folder.iterdir(), *QUANT.glob("*/")]} | {"plain": untied}


def block_of(model):
    return json.loads((model / "config.json").read_text())["quantization_config"]


def changed(model, to, changes):
    """A copy with values changed by their paths. `group` stands for the first of `config_groups`."""
    block = copy.deepcopy(block_of(model))
    for path, value in changes.items():
        *parents, key = path.split(".")
        place = block
        for parent in parents:
            place = next(iter(block["config_groups"].values())) if parent == "group" else place[parent]
        place[key] = value
        if value is ABSENT:
            del place[key]
    return copy_of(model, to, quantization_config=block)


def problems(*args):
    return " ".join(problem["message"] for problem in verify(*args, passes=False)["problems"])


def logits(model):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    return loaded(torch.arange(3, 19)[None]).logits.detach().float()


def misloads(good, bad):
    expected = logits(good)
    try:
        return not torch.allclose(logits(bad), expected, atol=0.02 * expected.abs().max().item())
    except Exception:  # Each field has its own way to stop transformers.
        return True


# The model, the change, what the message names, and whether transformers is seen to misload it.
FAULTS = [
    ("int4", {"ignore": []}, "lm_head", True),
    ("tied", {"ignore": []}, "lm_head", True),
    ("int4", {"ignore": ["lm_*"]}, "lm_head", True),
    ("int4", {"ignore": ["lm_head", "Linear"]}, "skips them", True),
    ("int4", {"group.targets": ["Conv1D"]}, "targets", True),
    ("int4", {"group.targets": ["re:.*mlp.*"]}, "self_attn", True),
    ("int4", {"group.targets": ["Linear", "Embedding"], "ignore": ["lm_head"]}, "embed_tokens", True),
    ("int4", {"group.weights": None}, "weights", True),
    ("int4", {"config_groups": {}}, "no group", True),
    ("asymmetric", {"group.weights.symmetric": True}, "symmetric", True),
    ("asymmetric", {"group.weights.symmetric": ABSENT}, "symmetric", True),
    ("int4", {"group.weights.symmetric": False}, "zero_point", True),
    ("int4", {"group.weights.type": "float"}, "type", False),
    ("int4", {"group.weights.num_bits": 8}, "columns", True),
    ("int4", {"group.weights.group_size": 16}, "blocks of 1 x 16", True),
    ("int4", {"group.weights.strategy": "channel"}, "strategy", True),
    ("int4", {"group.weights.strategy": "tensor", "group.weights.group_size": None}, "strategy", True),
    ("int4", {"group.weights.strategy": "tensor_group"}, "global scale", False),
    ("int4", {"group.weights.actorder": "group"}, "actorder", True),
    ("int4", {"group.weights.dynamic": True}, "dynamic", True),
    ("int4", {"group.weights.block_structure": [32, 32]}, "block_structure", True),
    ("int4", {"group.format": "int-quantized"}, "format", True),
    ("int4", {"format": "float-quantized"}, "format", False),
    ("int4", {"quantization_status": "frozen"}, "quantization_status", True),
    ("int4", {"group.input_activations": STATIC}, "input_scale", False),
    ("int4", {"group.output_activations": STATIC}, "output_scale", False),
    ("int4", {"kv_cache_scheme": STATIC}, "kv_cache_scheme", False),
    ("channel", {"quantization_status": "frozen"}, "quantization_status", True),
    ("channel", {"group.weights.type": "int"}, "type", False),
    ("channel", {"group.weights.strategy": "tensor"}, "strategy", False),
    ("channel", {"group.weights.symmetric": False}, "symmetric", False),
    ("channel", {"group.input_activations.dynamic": False}, "input_scale", True),
    ("ct-w8a8", {"group.weights.num_bits": 4}, "num_bits", False),
    ("ct-w8a8", {"group.weights.type": "float"}, "type", False),
    ("ct-mxfp8", {"group.weights.scale_dtype": "torch.bfloat16"}, "scale_dtype", False),
    ("ct-mxfp8", {"group.weights.group_size": 64}, "blocks of 1 x 64", False),
    ("ct-nvfp4", {"group.input_activations": None}, "input_global_scale", False),
    ("ct-nvfp4", {"group.weights.strategy": "group"}, "global scale", False),
    ("ct-nvfp4", {"group.format": "mxfp4-pack-quantized"}, "format", False),
    ("block", {"modules_to_not_convert": []}, "lm_head", False),
    ("block", {"ignored_layers": ["lm_head", Q]}, "ignored_layers", False),
    ("block", {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]}, "gate_proj", False),
    ("block", {"weight_block_size": [64, 64]}, "blocks of 64 x 64", False),
    ("fp8-block", {"weight_block_size": ABSENT}, "weight_block_size", False),
    ("fp8-block", {"activation_scheme": "static"}, "input_scale", False),
    ("fp8-block", {"fmt": "e5m2"}, "fmt", False),
    ("fp8-block", {"scale_fmt": "ue8m0"}, "powers of two", False),
    ("fp8-block", {"quant_method": "mxfp8"}, "quant_method", False),
    ("fp8-block", {"kv_cache_scheme": "static"}, "kv_cache_scheme", False),
    ("fp8-tensor", {"quant_method": "fbgemm_fp8"}, "quant_method", False),
]


@pytest.mark.parametrize(("name", "changes", "named", "is_misloaded"), FAULTS)
def test_a_field_that_disagrees_with_the_tensors_fails(models, tmp_path, name, changes, named, is_misloaded):
    bad = changed(models[name], tmp_path / "bad", changes)
    assert named in problems(bad)
    if is_misloaded:
        assert misloads(models[name], bad)


def test_what_the_tools_wrote_has_no_fault_and_no_warning(models):
    for name in sorted(models):
        assert verify(models[name], "--strict")["notes"] == [], name


@pytest.mark.parametrize(
    "changes",
    [
        {"ignore": ["re:.*head$"]},
        {"group.targets": ["re:.*_proj$"], "ignore": []},
        {"group.weights.strategy": None, "group.weights.actorder": "weight", "group.weights.observer": "mse"},
    ],
)
def test_another_spelling_passes_and_loads_alike(models, tmp_path, changes):
    other = changed(models["int4"], tmp_path / "other", changes)
    verify(models["int4"], other, "--strict", "--exact", "--weights-only")
    assert not misloads(models["int4"], other)


def test_each_weight_follows_the_group_that_targets_it(models, tmp_path):
    [group] = block_of(models["int4"])["config_groups"].values()
    narrow = group | {"targets": ["re:.*q_proj"], "weights": group["weights"] | {"group_size": 16}}
    found = problems(changed(models["int4"], tmp_path / "bad", {"config_groups.narrow": narrow}))
    assert "narrow.weights.group_size = 16" in found and "q_proj" in found and "k_proj" not in found


def test_a_tower_that_left_the_skip_list_fails(tmp_path):
    good = tmp_path / "good"
    zoo("quantize", tiny("qwen3_5"), good, "--fp8", "--strategy=channel")
    verify(good, "--strict")
    ignore = [entry for entry in block_of(good)["ignore"] if "visual" not in entry]
    assert "visual.blocks.0" in problems(changed(good, tmp_path / "bad", {"ignore": ignore}))


def test_activations_are_compared_and_their_scales_checked(models, tmp_path):
    other = changed(models["channel"], tmp_path / "other", {"group.input_activations": None})
    verify(other)
    assert "activations" in verify(models["channel"], other, "--weights-only", passes=False)["summary"]

    nvfp4, scale = models["ct-nvfp4"], f"{Q}.input_global_scale"
    assert scale in problems(edited(nvfp4, tmp_path / "zero", lambda t: {scale: t[scale] * 0}))
    zoo("dequantize", nvfp4, tmp_path / "plain")
    assert "scales of activations" in verify(tmp_path / "plain", nvfp4, "--weights-only")["summary"]


def test_other_commands_warn_of_faults_and_unknown_keys(models, tmp_path):
    changes = {"ignore": [], "rotation": "hadamard", "group.weights.clip": 0.9, "unset": None}
    odd = changed(models["int4"], tmp_path / "odd", changes)
    for command in (["dequantize"], ["quantize", "--fp8", "--requantize"], ["convert", "hf-to-dist"]):
        said = zoo(*command, odd, tmp_path / "out", "--dry-run").stderr
        assert all(text in said for text in ["lm_head", 'rotation = "hadamard"', "clip = 0.9"]), said
        assert "unset" not in said
    unknown = changed(models["int4"], tmp_path / "unknown", {"rotation": "hadamard"})
    assert "rotation" in verify(unknown)["not_proved"][0]["why"]
    verify(unknown, "--strict", passes=False)


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("int4", "ignore", "lm_head"),
        ("int4", "group.targets", "Linear"),
        ("int4", "group.weights.symmetric", "false"),
        ("int4", "group.weights.num_bits", "4"),
        ("int4", "group.weights.group_size", 32.5),
        ("block", "activation_scheme", "sometimes"),
        ("block", "modules_to_not_convert", [1]),
    ],
)
def test_a_value_of_the_wrong_type_is_refused_by_its_key(models, tmp_path, name, path, value):
    bad, out = changed(models[name], tmp_path / "bad", {path: value}), tmp_path / "out"
    saying = f"{path.split('.')[-1]} must be"
    refused("dequantize", bad, out, output=out, saying=saying)
    refused("verify", bad, output=out, saying=saying)


def without_block(model, to):
    config = json.loads((copy_of(model, to) / "config.json").read_text())
    config.pop("quantization_config", None)
    (to / "config.json").write_text(json.dumps(config))
    return to


def declare(model, algorithm, excluded=("lm_head",)):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": excluded}
    (model / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return model


def test_fp8_that_only_modelopts_file_declares(models, tmp_path):
    source, model = models["fp8-tensor"], without_block(models["fp8-tensor"], tmp_path / "model")
    tensors = read_hf(model)
    scales = [name.replace("weight_scale", "input_scale") for name in tensors if "weight_scale" in name]
    declare(write_hf(model, tensors | dict.fromkeys(scales, torch.tensor(0.01))), "FP8")
    verify(model, "--strict")
    for folder, out in [(source, "expected"), (model, "actual")]:
        zoo("dequantize", folder, tmp_path / out)
    assert_same(read_hf(tmp_path / "actual"), read_hf(tmp_path / "expected"))
    assert "exclude_modules" in problems(declare(model, "FP8", ["lm_head", "model.layers.0.self_attn*"]))
    out = tmp_path / "out"
    refused("dequantize", declare(model, "W4A8_AWQ"), out, output=out, saying=["hf_quant_config", "W4A8_AWQ"])


def test_what_else_modelopts_file_declares_is_not_taken_for_plain(models, tmp_path):
    other, out = (
        declare(without_block(models["modelopt-nvfp4"], tmp_path / "other"), "NVFP4_AWQ"),
        tmp_path / "out",
    )
    refused("convert", "hf-to-dist", other, out, output=out, saying=["hf_quant_config.json", "NVFP4_AWQ"])
    stale = declare(copy_of(models["plain"], tmp_path / "stale"), "FP8")
    assert "hf_quant_config.json declares" in problems(stale)


def test_plain_weights_under_a_bitsandbytes_block_are_plain(models, tmp_path):
    block = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    stale, out = copy_of(models["plain"], tmp_path / "stale", quantization_config=block), tmp_path / "out"
    assert "bitsandbytes" in verify(models["plain"], stale, "--exact")["not_proved"][0]["why"]
    zoo_json("quantize", stale, tmp_path / "int4", "--int4", "--group-size=32")
    assert_same(read_hf(tmp_path / "int4"), read_hf(models["int4"]))
    assert block_of(tmp_path / "int4") == block_of(models["int4"])

    # With bnb_4bit_quant_storage, the codes may lie in a tensor of floats.
    for dtype in (torch.uint8, torch.bfloat16):
        codes = {f"{Q}.weight": torch.zeros(1024, 1, dtype=dtype), f"{Q}.weight.absmax": torch.ones(64)}
        real = edited(stale, tmp_path / str(dtype), lambda _, codes=codes: codes)
        refused("convert", "hf-to-dist", real, out, output=out, saying="bitsandbytes")
