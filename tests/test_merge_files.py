"""Weights beside an adapter are used, carried, named or refused."""

# ruff: noqa: F811  (the fixtures are imported)

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from adapters import assert_close, edit, load, logits, train
from support import assert_same, copy_of, read_hf, tiny, zoo
from test_merge_lora import adapter, holding, merge, plain  # noqa: F401
from test_merge_settings import merge_is_refused, warnings_of

NORM = "base_model.model.model.norm.weight"


def put(tensors, path):
    path.parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)


@torch.no_grad()
def trained_whole(model, part):
    """Move the parameters whose names hold `part`, and return them as ms-swift and LLaVA save them."""
    chosen = {name: parameter for name, parameter in model.named_parameters() if part in name}
    for parameter in chosen.values():
        parameter += 0.1 * torch.randn_like(parameter)
    return {name: parameter.detach().clone() for name, parameter in chosen.items()}


def test_the_tower_of_ms_swift_is_used(tmp_path):
    base, folder = tiny("qwen2_5_vl"), tmp_path / "adapter"
    model = train(base, folder)
    put(trained_whole(model, ".visual."), folder / "vit.safetensors")
    assert not warnings_of(base, folder, tmp_path / "out", "--dtype", "f32")
    expected, actual = model.merge_and_unload().state_dict(), load(tmp_path / "out").state_dict()
    for name, tensor in expected.items():
        assert_close(actual[name], tensor, 1e-6)
    zoo("verify", base, tmp_path / "out", "--lora", folder)
    (folder / "vit.safetensors").rename(tmp_path / "vit.safetensors")
    without = merge(base, folder, tmp_path / "without")
    (tmp_path / "vit.safetensors").rename(folder / "vit.safetensors")
    zoo("verify", base, without, "--lora", folder, status=1)


@pytest.mark.parametrize(
    "file, part", [("non_lora_trainables.bin", "norm"), ("embeddings.safetensors", "embed_tokens")]
)
def test_tensors_that_were_trained_whole_are_used(file, part, tmp_path):
    base, folder = tiny("llama", tie_word_embeddings=True), tmp_path / "adapter"
    model = train(base, folder)
    put(trained_whole(model, part), folder / file)
    assert not warnings_of(base, folder, tmp_path / "out", "--dtype", "f32")
    assert_close(logits(load(tmp_path / "out")), logits(model))


@pytest.mark.parametrize(
    "file, key, saying",
    [
        ("non_lora_trainables.bin", "base_model.model.model.mm_projector.0.weight", "mm_projector"),
        ("vit.safetensors", NORM, "differs"),
        ("new_embeddings.safetensors", "input_embeddings", "move them out"),
        ("extra/head.pt", "weight", "move them out"),
        ("projector.npz", "weight", "move them out"),
    ],
)
def test_weights_that_have_no_place_are_refused(file, key, saying, adapter, tmp_path):
    edit(adapter, holding(NORM, torch.zeros(48)), modules_to_save=["norm"])
    put({key: torch.ones(48)}, adapter / file)
    merge_is_refused(tiny("llama"), adapter, tmp_path, [file, saying])


def test_heads_outside_the_model_are_carried(adapter, tmp_path):
    for file in ["value_head.safetensors", "2_Dense/model.safetensors"]:
        put({"weight": torch.ones(2, 48)}, adapter / file)
    (adapter / "2_Dense/config.json").write_text("{}")
    (adapter / "modules.json").write_text(json.dumps([dict(path="2_Dense")]))
    out = merge(tiny("llama"), adapter, tmp_path / "out")
    for file in [
        "value_head.safetensors",
        "2_Dense/model.safetensors",
        "2_Dense/config.json",
        "modules.json",
    ]:
        assert (out / file).read_bytes() == (adapter / file).read_bytes()


def test_other_adapters_and_models_are_named(plain, adapter, tmp_path):
    base = tiny("llama")
    shutil.copytree(plain, adapter / "reference")
    assert "reference/" in warnings_of(base, adapter, tmp_path / "one")
    assert not warnings_of(base, adapter, tmp_path / "both", "--lora", adapter / "reference")
    copy_of(base, adapter / "merged")
    shutil.copy(base / "model.safetensors", adapter)
    warnings = warnings_of(base, adapter, tmp_path / "models")
    assert "merged/" in warnings and "model.safetensors" in warnings


def test_configs_and_a_template_beside_an_adapter_are_named_where_they_are_not_used(adapter, tmp_path):
    base = tiny("llama")
    for name in ("config.json", "generation_config.json"):
        shutil.copy(base / name, adapter)
    assert not warnings_of(base, adapter, tmp_path / "same")
    config = json.loads((base / "config.json").read_text())
    (adapter / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5, "use_cache": False}))
    (adapter / "generation_config.json").write_text('{"eos_token_id": [2, 9]}')
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    said = zoo("merge", "lora", base, adapter, tmp_path / "other").stderr
    assert "rms_norm_eps = 0.5" in said and "eos_token_id = [2,9]" in said and "use_cache" not in said
    assert "chat template" in said


def test_the_state_of_training_is_no_part_of_the_model(plain, adapter, tmp_path):
    state = "optimizer.pt scheduler.pt rng_state_0.pth training_args.bin scaler.pt random_states_0.pkl"
    for file in [*state.split(), "optimizer/master-000000.safetensors", "global_step5/model_states.pt"]:
        put({"step": torch.ones(1)}, adapter / file)
    put({}, adapter / "non_lora_trainables.bin")
    shutil.copytree(plain, adapter / "checkpoint-500")
    assert not warnings_of(tiny("llama"), adapter, tmp_path / "out")
    assert_same(read_hf(tmp_path / "out"), read_hf(merge(tiny("llama"), plain, tmp_path / "expected")))
