"""`zoo.slime.convert_to_hf` against what slime's own function gave (tests/fixtures/weight-sync)."""

import json
import os
import sys
import types
import zlib

import pytest
import torch

import zoo as module
import zoo.slime as adapter
from engine_models import engine_model
from manual import blocks
from support import FIXTURES, ROOT, tiny

sys.path.append(str(ROOT / "tools" / "slime-judge"))
import slime_source  # noqa: E402

KEPT = FIXTURES / "weight-sync" / "converted"
FAMILIES = """deepseek_v3 deepseek_v32 glm4 glm4_moe glm4_moe_lite glm_moe_dsa kimi_k2 llama mimo
    minimax_m2 qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl""".split()
# slime takes the indexer's heads for 128 wide.
SIZES = dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], dict(index_head_dim=128))
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
KEPT_PLAIN = r"embed_tokens lm_head mlp\.gate\b moe\.gate\b _gate conv1d eh_proj mtp\.fc input_proj visual"
KEPT_PLAIN += " weights_proj in_proj_[ab]"
CONFIGS = {
    "bf16": None,
    "fp8": FP8 | {"weight_block_size": [128, 128]},
    "fp8_tensor": FP8,
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
        "ignore": [f"re:.*{part}" for part in KEPT_PLAIN.split()],
    },
}
pytestmark = pytest.mark.filterwarnings("ignore::zoo.ModelWarning")


def seeded(name, shape):
    """Whole numbers times powers of two, which are the same on any machine.

    Each block's largest is a prime, so that no value lies midway between two FP8 codes.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    values = torch.randint(-251, 252, shape, generator=generator).float()
    values[..., ::32] = 251
    powers = torch.randint(8, 14, (shape[0] // 32 + 1,), generator=generator).repeat_interleave(32)[
        : shape[0]
    ]
    return (values / (1 << powers).view(-1, *[1] * (len(shape) - 1))).bfloat16()


def update(folder):
    """slime's arguments, and its gathered parameters in its order."""
    layout = module.Layout(folder, "slime", vision=False)
    prefix = "module.module." + "language_model." * (layout.model.config["model_type"] == "qwen3_vl")
    parameters = {}
    for name, shape in sorted(layout.parameters().items()):
        # slime does not cut the padding of a multimodal model.
        padding = 64 * (
            name.endswith(("word_embeddings.weight", "output_layer.weight")) and "language" not in prefix
        )
        # slime runs a Megatron from before this module was renamed.
        name = prefix + name.replace(".mtp_model_layer.", ".transformer_layer.")
        parameters[name] = seeded(name, (shape[0] + padding, *shape[1:]))
    return slime_source.arguments(folder, layout.model.config), parameters


def checksum(pairs):
    crc = 0
    for name, tensor in pairs:
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy(), crc)
    return f"{crc:08x}"


def converted(function, args, family, parameters, config, device):
    return {
        name: function(args, family, name, tensor.to(device), config) for name, tensor in parameters.items()
    }


def engines_config(scheme, plain):
    """slime quantizes a fixed list to FP8, so an engine that takes its updates has just the rest plain."""
    return CONFIGS[scheme] | {"modules_to_not_convert": plain} if "fp8" in scheme else CONFIGS[scheme]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_adapter_gives_what_slime_gave(tmp_path, family, torch_device):
    args, parameters = update(engine_model(family, tmp_path / "hf", **SIZES.get(family, {})))
    kept = json.loads((KEPT / f"{family}.json").read_text())
    for scheme in CONFIGS:
        ours = converted(
            adapter.convert_to_hf,
            args,
            family,
            parameters,
            engines_config(scheme, kept["plain"]),
            torch_device,
        )
        sums = dict(zip(parameters, kept[scheme].split(), strict=True))
        assert [name for name, pairs in ours.items() if checksum(pairs) != sums[name]] == [], scheme


@pytest.mark.parametrize("family", FAMILIES)
def test_against_slime_itself(tmp_path, slime, family, torch_device):
    """slime quantizes only on a GPU. With ZOO_RENEW=1, this writes the fixtures there."""
    args, parameters = update(engine_model(family, tmp_path / "hf", **SIZES.get(family, {})))
    theirs, kept = slime_source.converter(slime).convert_to_hf, {}
    usual = {name: (torch.randn(it.shape) * 0.02).bfloat16() for name, it in parameters.items()}
    for scheme in CONFIGS if torch_device == "cuda" else ["bf16"]:
        for values in (usual, parameters):
            expected = converted(theirs, args, family, values, CONFIGS[scheme], torch_device)
            if scheme == "fp8":
                weights = [
                    pair for pairs in expected.values() for pair in pairs if pair[0].endswith(".weight")
                ]
                plain = [name for name, it in weights if it.ndim > 1 and it.dtype == torch.bfloat16]
                kept["plain"] = [name.removesuffix(".weight") for name in plain]
            config = engines_config(scheme, kept.get("plain"))
            ours = converted(adapter.convert_to_hf, args, family, values, config, torch_device)
            for name, pairs in expected.items():
                described = [[(n, t.dtype, t.shape) for n, t in side] for side in (ours[name], pairs)]
                assert described[0] == described[1], (scheme, name)
                sums = [{pair[0]: checksum([pair]) for pair in side} for side in (ours[name], pairs)]
                assert sums[0] == sums[1], scheme
        kept[scheme] = " ".join(map(checksum, expected.values()))
    if os.environ.get("ZOO_RENEW") and torch_device == "cuda":
        KEPT.mkdir(parents=True, exist_ok=True)
        (KEPT / f"{family}.json").write_text(json.dumps(kept, indent=1) + "\n")


def test_the_recipe_replaces_slimes_function(monkeypatch):
    home = "slime.backends.megatron_utils"
    for name in ["slime", "slime.backends", home, f"{home}.megatron_to_hf", f"{home}.update_weight"]:
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    user = sys.modules[f"{home}.update_weight"]
    user.convert_to_hf = sys.modules[f"{home}.megatron_to_hf"].convert_to_hf = None
    exec(blocks("docs/weight-sync.md", "python")[4], names := {})
    names["init"](None)

    args, parameters = update(tiny("qwen3"))
    name = "module.module.output_layer.weight"
    ((sent, tensor),) = user.convert_to_hf(args, "qwen3config", name, parameters[name])
    assert sent == "lm_head.weight" and torch.equal(tensor, parameters[name][:-64])
    with pytest.raises(module.Error, match="no parameter"):
        user.convert_to_hf(
            args, "qwen3config", "module.module.decoder.layers.77.mlp.linear_fc1.weight", tensor
        )
