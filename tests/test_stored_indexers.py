"""MiniMax-M3, whose block indexers Megatron-Bridge stores beside the language model."""

import json

import pytest
import torch
import yaml
from safetensors.torch import save_file

import adapters
from support import (
    MAPPINGS,
    assert_same,
    bridge_judge,
    copy_of,
    copy_of_mappings,
    read_dist,
    read_hf,
    refused,
    tiny,
    write_hf,
    zoo,
    zoo_json,
)
from test_forward import TOKENS, TOLERANCE, device, error, forward, reference  # noqa: F401
from verifying import edited, to_dist, verify

FAMILY = "minimax_m3_vl"
ATTENTION = "language_model.model.layers.1.self_attn."
EXPERTS = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
KEPT_TOKENS = 20


def text_config(model):
    return json.loads((model / "config.json").read_text())["text_config"]


def as_released(text):
    """The release's keys, in place of those that transformers saves."""
    text = dict(text)
    sparse = dict(
        sparse_attention_freq=[int(kind != "full_attention") for kind in text.pop("layer_types")],
        sparse_num_index_heads=text.pop("index_n_heads"),
        sparse_index_dim=text.pop("index_head_dim"),
        sparse_block_size=text.pop("index_block_size"),
        sparse_topk_blocks=text.pop("index_topk_blocks"),
        sparse_local_block=text.pop("index_local_blocks"),
        sparse_init_block=0,
        sparse_score_type="max",
    )
    experts = [int(kind == "sparse") for kind in text.pop("mlp_layer_types")]
    more = dict(hidden_act="swigluoai", use_gemma_norm=True, num_nextn_predict_layers=1, n_shared_experts=1)
    return text | more | dict(sparse_attention_config=sparse, moe_layer_freq=experts)


def flat(to):
    """The text model as published: one config of the type minimax_m3, and no tower."""
    hf = copy_of(tiny(FAMILY), to)
    config = as_released(text_config(hf)) | dict(
        model_type="minimax_m3", architectures=["MiniMaxM3ForCausalLM"]
    )
    (hf / "config.json").write_text(json.dumps(config))
    text = {name: tensor for name, tensor in read_hf(hf).items() if name.startswith("language_model.")}
    return write_hf(hf, {name.removeprefix("language_model."): tensor for name, tensor in text.items()})


@pytest.mark.parametrize("form", ["nested", "flat"])
def test_the_releases_keys(form, forward, tmp_path):  # noqa: F811
    source, hf = tiny(FAMILY), tmp_path / "hf"
    flat(hf) if form == "flat" else copy_of(source, hf, text_config=as_released(text_config(source)))
    dist = to_dist(hf, tmp_path / "dist", "--trainer=bridge", "--tp=2", "--pp=2", "--ep=2")
    for model in (hf, dist):
        assert error(forward(model)["logits"], reference(source)) <= TOLERANCE
    assert [entry["what"] for entry in verify(hf, dist)["not_proved"]] in ([], ["the vision tower"])
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync")
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))


def test_dense_mlps_under_the_name_that_transformers_saves(forward, tmp_path):  # noqa: F811
    source, hf = tiny(FAMILY), tmp_path / "hf"
    adapters.load(source, torch.bfloat16).save_pretrained(hf)
    assert any("block_sparse_moe.fc1" in name for name in read_hf(hf))
    dist = to_dist(hf, tmp_path / "dist")
    assert read_dist(dist)[0].keys() == read_dist(to_dist(source, tmp_path / "expected"))[0].keys()
    verify(hf, dist)


@pytest.mark.parametrize("length", [1, 4, KEPT_TOKENS, KEPT_TOKENS + 1])
def test_short_sequences(length, device, forward):  # noqa: F811
    logits = forward(tiny(FAMILY), tokens=TOKENS[:length], device=device)["logits"]
    assert error(logits, reference(tiny(FAMILY))[:length]) <= TOLERANCE


@pytest.mark.parametrize("module", ["q_proj", "k_proj", "q_norm", "k_norm"])
def test_each_tensor_of_an_indexer_moves_the_logits(module, forward, tmp_path):  # noqa: F811
    hf, name = tiny(FAMILY), f"{ATTENTION}index_{module}.weight"
    other = edited(hf, tmp_path / "other", lambda tensors: {name: tensors[name].roll(1, 0)})
    assert error(forward(other)["logits"], reference(hf)) > 10 * TOLERANCE


def test_exchanged_norms_of_the_indexer_fail(tmp_path):
    folder, hf, text = copy_of_mappings(tmp_path / "mappings"), tiny(FAMILY), MAPPINGS[FAMILY].read_text()
    wrong = text.replace("{index}q_norm", "{index}x_norm").replace("{index}k_norm", "{index}q_norm")
    (folder / f"{FAMILY}.zoo").write_text(wrong.replace("{index}x_norm", "{index}k_norm"))
    mapping = ["--mapping", folder / f"{FAMILY}.zoo"]
    report = verify(hf, to_dist(hf, tmp_path / "dist", *mapping), *mapping, passes=False)
    assert report["weights"]["differing"] == []


def test_bridge_is_told_of_the_indexers_and_the_user_that_it_runs_none(tmp_path):
    account = zoo_json("convert", "hf-to-dist", tiny(FAMILY), tmp_path / "dist", "--trainer=bridge")
    assert any(f"no indexer: beyond {KEPT_TOKENS} tokens" in note for note in account["notes"])
    model = yaml.safe_load((tmp_path / "dist/iter_0000000/run_config.yaml").read_text())["model"]
    assert model["transformer"]["lightning_indexer_layers"] == [1, 3]


def test_the_text_model_has_no_indexers_and_an_export_takes_them_back(forward, tmp_path):  # noqa: F811
    hf, out = tiny(FAMILY), tmp_path / "out"
    dist = to_dist(hf, tmp_path / "dist", "--trainer=bridge", "--text-only")
    assert not any("indexer" in key for key in read_dist(dist)[0])
    logits = forward(dist)["logits"]
    assert error(logits[:KEPT_TOKENS], reference(hf)[:KEPT_TOKENS]) <= TOLERANCE
    assert error(logits, reference(hf)) > 10 * TOLERANCE
    refused("convert", "dist-to-hf", dist, out, output=out, saying=["no indexers", "--add-missing"])
    zoo("convert", "dist-to-hf", dist, out, "--no-sync", "--origin", hf, "--add-missing")
    assert_same(read_hf(out), read_hf(hf))


@pytest.mark.parametrize(
    "setting",
    [
        dict(swiglu_alpha=1.5),
        dict(attention_output_gate=True),
        dict(use_gemma_norm=False),
        dict(qk_norm_type="per_layer"),
        dict(n_shared_experts=2),
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_what_no_reference_computes_is_refused(setting, tmp_path):
    hf = copy_of(tiny(FAMILY), tmp_path / "hf", text_config=text_config(tiny(FAMILY)) | setting)
    refused("convert", "hf-to-dist", hf, tmp_path / "out", output=tmp_path / "out", saying=list(setting))


def test_the_releases_mxfp8_is_sound_and_converts_as_its_values(tmp_path):
    sizes = dict(
        hidden_size=64, intermediate_size=32, dense_intermediate_size=96, shared_intermediate_size=32
    )
    plain, coded = read_hf(tiny(FAMILY, **sizes)), read_hf(tiny(FAMILY, **sizes))
    for name, weight in coded.copy().items():
        if ".model.layers." in name and weight.ndim == 2 and not name.endswith(".gate.weight"):
            coded[name] = (weight * 64).to(torch.float8_e4m3fn)
            coded[f"{name}_scale_inv"] = torch.full_like(weight[:, ::32], 127 - 6, dtype=torch.uint8)
            plain[name] = coded[name].bfloat16() / 64
    skipped = ["lm_head", "vision_tower", "multi_modal_projector", "patch_merge_mlp"]
    skipped += [name.removesuffix(".weight") for name in plain if name.endswith(".gate.weight")]
    block = dict(
        quant_method="mxfp8", activation_scheme="dynamic", weight_block_size=[1, 32], ignored_layers=skipped
    )
    release = write_hf(copy_of(tiny(FAMILY, **sizes), tmp_path / "release", quantization_config=block), coded)
    values = write_hf(copy_of(tiny(FAMILY, **sizes), tmp_path / "plain"), plain)
    verify(release)
    dist = to_dist(release, tmp_path / "dist")
    assert_same(read_dist(dist)[0], read_dist(to_dist(values, tmp_path / "expected"))[0])
    zoo("quantize", values, tmp_path / "again", "--no-sync", "--like", release)
    assert read_hf(tmp_path / "again").keys() == coded.keys()


def test_an_indexer_is_quantized_like_its_layer(tmp_path):
    hf, out = tiny(FAMILY), tmp_path / "out"
    zoo("quantize", hf, out, "--no-sync", "--fp8", "--strategy=channel", "--keep-first=2")
    scaled = {name.removesuffix("_scale") for name in read_hf(out) if "index_" in name and "_scale" in name}
    assert scaled == {f"{ATTENTION}index_{part}_proj.weight".replace(".1.", ".3.") for part in "qk"}
    verify(hf, out)


@pytest.mark.parametrize(
    "options", [dict(target_parameters=EXPERTS), dict(use_dora=True)], ids=["lora", "dora"]
)
def test_an_adapter_on_every_linear_layer(options, tmp_path):
    """transformers has other names for the indexer, and joins gate and up."""
    base, adapter, out = tiny(FAMILY), tmp_path / "adapter", tmp_path / "out"
    tuned = adapters.train(base, adapter, noise=0.03, target_modules=r".*language_model.*_proj", **options)
    zoo("merge", "lora", base, adapter, out, "--dtype=f32", "--no-sync")
    adapters.assert_close(adapters.logits(adapters.load(out)), adapters.logits(tuned), 2e-4)
    verify(base, out, "--lora", adapter)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["flat", "saved", "text-only"])
def test_bridge_computes_the_text_model(form, bridge, tmp_path):
    """On so few tokens that an indexer keeps them all, as Bridge runs none."""
    source, expected = (
        tiny(f"{FAMILY}_text" if form == "saved" else FAMILY),
        tmp_path / "expected.safetensors",
    )
    hf = flat(tmp_path / "hf") if form == "flat" else source
    save_file(
        dict(input_ids=torch.tensor(TOKENS[:KEPT_TOKENS]), logits=reference(source)[:KEPT_TOKENS]), expected
    )
    dist = to_dist(hf, tmp_path / "dist", "--trainer=bridge", *["--text-only"] * (form == "text-only"))
    assert "logits agree" in bridge_judge(bridge, "autoload", dist, "--logits", expected)
