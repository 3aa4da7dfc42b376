"""Families whose releases are not what transformers saves: other names, other keys, or quantized weights."""

import json

import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file

from support import assert_same, copy_of, read_dist, read_hf, refused, tiny, write_hf, zoo, zoo_json
from test_forward import TOLERANCE, error, forward, reference  # noqa: F401
from verifying import verify

# ruff: noqa: F811

GROUP = 32
WEIGHTS = dict(num_bits=4, type="int", symmetric=True, strategy="group", group_size=GROUP, dynamic=False)
# As in Kimi K2.5's release: within text_config, and with no word of the tower.
KIMI_INT4 = dict(
    quant_method="compressed-tensors",
    format="pack-quantized",
    quantization_status="compressed",
    config_groups=dict(group_0=dict(targets=["Linear"], weights=WEIGHTS)),
    ignore=[
        "lm_head",
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
    ],
)


def to_dist(hf, out, *options):
    zoo("convert", "hf-to-dist", hf, out, "--no-sync", *options)
    return out


def with_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def kimi(tmp_path):
    """The INT4 form, packed by compressed-tensors, and the plain model of the same values."""
    source = tiny("kimi_k25", hidden_size=64, moe_intermediate_size=32)
    plain, packed = read_hf(source), read_hf(source)
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in plain if ".experts." in name]:
        rows, columns = packed.pop(name).shape
        codes = torch.randint(-7, 8, (rows, columns), generator=generator, dtype=torch.int8)
        scales = 2.0 ** torch.randint(-6, -3, (rows, columns // GROUP), generator=generator)
        plain[name] = (codes * scales.repeat_interleave(GROUP, 1)).bfloat16()
        packed[f"{name}_packed"] = pack_to_int32(codes, 4)
        packed[f"{name}_scale"] = scales.bfloat16()
        packed[f"{name}_shape"] = torch.tensor([rows, columns], dtype=torch.int32)
    release = write_hf(copy_of(source, tmp_path / "release"), packed)
    with_config(release, lambda config: config["text_config"].update(quantization_config=KIMI_INT4))
    return release, write_hf(copy_of(source, tmp_path / "plain"), plain)


def test_kimis_int4_is_sound_and_converts_as_its_values(kimi, tmp_path):
    release, plain = kimi
    verify(release)
    dist = to_dist(release, tmp_path / "dist")
    assert_same(read_dist(dist)[0], read_dist(to_dist(plain, tmp_path / "expected"))[0])
    verify(release, dist)


def test_a_block_for_the_whole_model_must_skip_the_tower(kimi):
    whole = with_config(kimi[0], lambda config: config.update(quantization_config=KIMI_INT4))
    assert "mm_projector.proj.0" in json.dumps(verify(whole, passes=False))


def test_kimis_int4_is_written_again(kimi, tmp_path):
    (release, plain), out = kimi, tmp_path / "out"
    zoo("quantize", plain, out, "--no-sync", "--like", release)
    assert {k: t.shape for k, t in read_hf(out).items()} == {k: t.shape for k, t in read_hf(release).items()}
    verify(out)


def test_minimax_m3_with_a_shared_expert_of_no_width(forward, tmp_path):
    made = tiny("minimax_m3_vl_text")
    shared = {name: tensor for name, tensor in read_hf(made).items() if ".shared_experts." in name}
    empty = {name: each[:, :0] if "down" in name else each[:0] for name, each in shared.items()}
    hf = write_hf(copy_of(made, tmp_path / "hf", shared_intermediate_size=0), read_hf(made) | empty)
    for model in (hf, to_dist(hf, tmp_path / "dist")):
        assert error(forward(model)["logits"], reference(hf)) <= TOLERANCE


def test_kimis_tower_is_compared_by_weight(tmp_path):
    hf, name = tiny("kimi_k25"), "vision_tower.encoder.blocks.1.wqkv.weight"
    other = write_hf(copy_of(hf, tmp_path / "other"), read_hf(hf) | {name: read_hf(hf)[name].flip(0)})
    report = verify(other, to_dist(hf, tmp_path / "dist"), passes=False)
    assert [one["name"] for one in report["weights"]["differing"]] == [name]


@pytest.mark.parametrize(
    ("auto", "original_format", "has"),
    [
        ("AutoModelForImageTextToText", True, "language_model.model.blocks.0.input_layernorm.weight"),
        ("AutoModelForImageTextToText", False, "model.vision_tower.layers.0.attn.q_proj.weight"),
        ("AutoModel", True, "vision_tower.blocks.0.wqkv.weight"),
        ("AutoModel", False, "vision_tower.layers.0.attn.q_proj.weight"),
    ],
)
@torch.no_grad()
def test_kimi_under_transformers_names_is_the_release(auto, original_format, has, tmp_path):
    release, hf, out, tokens = tiny("kimi_k25"), tmp_path / "hf", tmp_path / "out", list(range(10, 29))
    model = getattr(transformers, auto).from_pretrained(
        release, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    result = model(input_ids=torch.tensor([tokens]), use_cache=False)
    kind = "logits" if "logits" in result else "last_hidden_state"
    model = getattr(transformers, auto).from_pretrained(release, dtype=torch.bfloat16)
    model.save_pretrained(hf, save_original_format=original_format)
    assert has in read_hf(hf)

    dist = to_dist(hf, tmp_path / "dist")
    for folder in (hf, dist):
        zoo("forward", folder, "--tokens", tokens, "--out", out)
        assert (load_file(out)[kind] - result[kind][0]).abs().max() <= 1e-4 * result[kind].abs().max()
    expected = read_dist(to_dist(release, tmp_path / "expected"))[0]
    if kind != "logits":
        del expected["language_model.output_layer.weight"]
    assert_same(read_dist(dist)[0], expected)
    verify(hf, dist)
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync")
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))


@pytest.mark.parametrize("name", ["aic.moonshotai--Kimi-K2.5", "aic.nvidia--Kimi-K2.5-NVFP4"])
def test_kimis_published_configs_give_its_tower(name, published_configs):
    tensors = zoo_json("inspect", published_configs / "more" / f"{name}.json", "--tensors")["tensors"]
    assert tensors["vision_tower.encoder.blocks.26.mlp.fc0.weight"]["shape"] == [4304, 1152]
    assert tensors["mm_projector.proj.2.weight"]["shape"] == [7168, 4608]


def test_the_release_of_hy_v3_counts_its_dense_layers(tmp_path):
    listed = tiny("hy_v3", mlp_layer_types=["dense", "dense", "sparse", "sparse"])
    counted = copy_of(listed, tmp_path / "hf", mlp_layer_types=None, first_k_dense_replace=2)
    assert_same(*(read_dist(to_dist(hf, tmp_path / f"{i}"))[0] for i, hf in enumerate([listed, counted])))


@pytest.mark.parametrize(
    ("config", "saying"), [(dict(clip_qkv=8.0), "clip_qkv"), (dict(num_key_value_heads=2), "a KV head")]
)
def test_an_olmoe_that_bridge_cannot_build_is_refused(config, saying, tmp_path):
    hf, out = tiny("olmoe", **config), tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, "--trainer=bridge", output=out, saying=saying)
