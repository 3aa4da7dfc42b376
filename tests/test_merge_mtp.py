"""`zoo merge mtp`."""

import json
import re

import pytest
import torch
import transformers

from adapters import train
from support import FIXTURES, assert_same, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json

ONE = dict(num_nextn_predict_layers=1)
# The options of a model with MTP, the pattern of those tensors' names, and the config's key for their count.
MODELS = {
    "deepseek_v3": (ONE, r"model\.layers\.4\.", "num_nextn_predict_layers"),
    "glm4_moe": (dict(num_nextn_predict_layers=2), r"model\.layers\.[45]\.", "num_nextn_predict_layers"),
    "mimo": ({}, r"model\.mtp_layers\.", "num_nextn_predict_layers"),
    "qwen3_next": ({}, r"mtp\.", None),
    "qwen3_5_moe": ({}, r"mtp\.", "mtp_num_hidden_layers"),
}
COPIES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
SCHEMES = {"fp8": ["--fp8", "--strategy=block", "--container=fp8"], "int4": ["--int4", "--group-size", 8]}
# Every linear layer's columns are whole groups.
WIDE = ONE | dict(q_lora_rank=32, kv_lora_rank=16, v_head_dim=12, moe_intermediate_size=16)


def mtp(*args):
    zoo("merge", "mtp", *args, "--no-sync")
    return args[-1]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def digest(folder):
    return zoo_json("digest", folder)["digest"]


def split(folder, pattern):
    tensors = read_hf(folder)
    layers = {name: tensor for name, tensor in tensors.items() if re.match(pattern, name)}
    assert layers
    return {name: tensors[name] for name in tensors.keys() - layers.keys()}, layers


@pytest.mark.parametrize("family", MODELS)
def test_stripped_and_grafted_again_is_the_first_model(family, tmp_path):
    options, pattern, key = MODELS[family]
    model = tiny(family, **options)
    stripped = mtp("--strip", model, tmp_path / "stripped")
    assert_same(read_hf(stripped), split(model, pattern)[0])
    assert key is None or config_of(stripped).get("text_config", config_of(stripped))[key] == 0
    grafted = mtp(stripped, model, tmp_path / "grafted")
    assert_same(read_hf(grafted), read_hf(model))
    assert config_of(grafted) == config_of(model)
    assert digest(grafted) == digest(model) != digest(stripped)


def test_stale_layers_are_replaced_and_their_copies_come_from_the_base(tmp_path):
    base, donor = tiny("deepseek_v3", num_nextn_predict_layers=2), tiny("deepseek_v3", "--seed", 1, **ONE)
    out = mtp("--max-shard-size", "100KB", base, donor, tmp_path / "out")
    decoder = split(base, r"model\.layers\.[45]\.")[0]
    copies = {f"model.layers.4.{copy}": decoder[name] for copy, name in COPIES.items()}
    assert_same(read_hf(out), decoder | split(donor, r"model\.layers\.4\.")[1] | copies)
    assert config_of(out)["num_nextn_predict_layers"] == 1
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == read_hf(out).keys()


def test_donor_that_megatron_saved(tmp_path):
    fixture = FIXTURES / "megatron/deepseek-v3-mtp-pp2-ep2"
    stripped = mtp("--strip", fixture / "hf", tmp_path / "stripped")
    assert_same(read_hf(mtp(stripped, fixture / "megatron", tmp_path / "out")), read_hf(fixture / "hf"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_base(scheme, tmp_path):
    model, quantized = tiny("deepseek_v3", **WIDE), tmp_path / "quantized"
    zoo("quantize", model, quantized, *SCHEMES[scheme])
    decoder = split(quantized, r"model\.layers\.4\.")[0]
    stripped = mtp("--strip", quantized, tmp_path / "stripped")
    assert "layers.4" not in json.dumps(config_of(stripped))
    again = mtp(stripped, quantized, tmp_path / "again")
    assert_same(read_hf(again), read_hf(quantized))
    assert digest(again) == digest(quantized)
    zoo("verify", again)

    for base in [stripped, quantized]:
        out = mtp("--force", base, model, tmp_path / "out")
        assert_same(read_hf(out), decoder | split(model, r"model\.layers\.4\.")[1])
        assert "model.layers.4.self_attn.o_proj" in json.dumps(config_of(out)["quantization_config"])
        zoo("verify", out)
    unlisted = copy_of(
        out, tmp_path / "unlisted", quantization_config=config_of(stripped)["quantization_config"]
    )
    zoo("verify", unlisted, status=1)

    draft = mtp("--extract", quantized, tmp_path / "draft")
    assert "layers.4" not in json.dumps(config_of(draft))
    assert_same(read_hf(mtp(stripped, draft, tmp_path / "from-draft")), read_hf(quantized))


@pytest.mark.parametrize("family", ["deepseek_v3", "mimo", "qwen3_5_moe"])
def test_extract_writes_sglangs_draft(family, tmp_path):
    options, pattern, _ = MODELS[family]
    model = tiny(family, **options)
    draft = mtp("--extract", model, tmp_path / "draft")
    layers, config = split(model, pattern)[1], config_of(model)
    if family == "deepseek_v3":  # As SGLang's export_deepseek_nextn.py leaves it.
        layers = {
            name.replace("layers.4.", "layers.0."): t
            for name, t in layers.items()
            if not name.endswith(tuple(COPIES))
        }
        config |= dict(num_hidden_layers=1, architectures=["DeepseekV3ForCausalLMNextN"])
        transformers.AutoConfig.from_pretrained(draft)
    assert_same(read_hf(draft), layers)
    assert config_of(draft) == config
    stripped = mtp("--strip", model, tmp_path / "stripped")
    assert_same(read_hf(mtp(stripped, draft, tmp_path / "again")), read_hf(model))


@pytest.mark.parametrize(
    ("family", "options", "saying"),
    [
        ("glm4_moe", dict(num_nextn_predict_layers=2), ["another architecture", "glm4_moe"]),
        ("deepseek_v3", ONE | dict(hidden_size=64), ["another architecture", "hidden_size"]),
        ("deepseek_v3", ONE | dict(moe_intermediate_size=16), "shape"),
        ("deepseek_v3", {}, "no MTP layers"),
    ],
)
def test_unfit_donor_is_refused(family, options, saying, tmp_path):
    out = tmp_path / "out"
    refused("merge", "mtp", tiny("deepseek_v3"), tiny(family, **options), out, output=out, saying=saying)


def test_incomplete_donor_is_refused(tmp_path):
    donor, out = copy_of(tiny("deepseek_v3", **ONE), tmp_path / "donor"), tmp_path / "out"
    write_hf(donor, {name: tensor for name, tensor in read_hf(donor).items() if "hnorm" not in name})
    refused("merge", "mtp", tiny("deepseek_v3"), donor, out, output=out, saying="hnorm")


def test_paths_must_fit_the_mode(tmp_path):
    model, out = tiny("mimo"), tmp_path / "out"
    refused("merge", "mtp", model, out, output=out, saying="BASE DONOR DST")
    refused("merge", "mtp", "--strip", model, model, out, output=out, saying="no donor")
    refused("merge", "mtp", "--extract", tiny("deepseek_v3"), out, output=out, saying="no MTP layers")
    account = zoo_json("merge", "mtp", "--strip", model, out, "--dry-run")
    assert account["left_out"] == sorted(split(model, MODELS["mimo"][1])[1]) and not out.exists()


def test_adapter_on_the_head_refreshes_its_copy(tmp_path):
    model = tiny("deepseek_v3", **ONE)
    train(model, tmp_path / "adapter", target_modules=["lm_head", "embed_tokens"])
    zoo("merge", "lora", model, tmp_path / "adapter", tmp_path / "out")
    before, after = read_hf(model), read_hf(tmp_path / "out")
    for copy, name in COPIES.items():
        assert torch.equal(after[f"model.layers.4.{copy}"], after[name])
        assert not torch.equal(after[name], before[name])
