"""`zoo verify` of one checkpoint: damage is exit 1, and being unable to look is exit 2."""

import json
import pickle
import shutil

import pytest
import torch

from support import FIXTURES, copy_of, tiny, weights_dir, zoo
from verifying import NORM, OTHERS_CHECKPOINTS, UP, edited, to_dist, verify

MEGATRON = FIXTURES / "megatron" / "qwen3-tp2-pp2"


def problems(*args):
    return " ".join(problem["message"] for problem in verify(*args, passes=False)["problems"])


@pytest.mark.parametrize("folder", OTHERS_CHECKPOINTS, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_what_the_trainers_wrote_is_sound(folder):
    kind, name = folder.parts[-3:-1]
    trainer = {"slime": ["--trainer", "slime"], "native": ["--trainer", "megatron"]}.get(kind, [])
    verify(folder, "--origin", folder.parent / "hf", *trainer)
    report = verify(folder)
    assert "--origin" in " ".join(report["notes"]) and "were not checked" in report["summary"]


def with_value(tensor, value):
    tensor = tensor.clone()
    tensor[5, 6] = value
    return tensor


@pytest.mark.parametrize(
    "change, saying",
    [
        (
            lambda t: {UP: with_value(t[UP], float("nan"))},
            f"{UP}: NaN or infinity in 1 value, the first at [5, 6]",
        ),
        (lambda t: {UP: with_value(t[UP], float("-inf")).float()}, f"{UP}: NaN or infinity"),
        (lambda t: {UP: t[UP][:-1]}, f"{UP} has the shape [79, 48]"),
        (lambda t: {NORM: None}, f"missing: {NORM}"),
        (lambda t: {"model.layers.4.mlp.up_proj.weight": t[UP]}, "model.layers.4.mlp.up_proj.weight"),
    ],
)
def test_a_bad_tensor_is_named(change, saying, tmp_path):
    assert saying in problems(edited(tiny("llama"), tmp_path / "bad", change))


def test_a_tied_models_stored_head_must_be_its_embedding(tmp_path):
    model, table = tiny("llama", tie_word_embeddings=True), "model.embed_tokens.weight"
    verify(edited(model, tmp_path / "same", lambda t: {"lm_head.weight": t[table]}))
    verify(model, tmp_path / "same", "--weights-only")
    other = edited(model, tmp_path / "other", lambda t: {"lm_head.weight": -t[table]})
    assert "lm_head.weight" in problems(other)
    verify(model, other, "--weights-only", passes=False)


def test_lost_and_truncated_shards_are_damage(tmp_path):
    sharded = tmp_path / "sharded"
    dist = to_dist(tiny("llama"), tmp_path / "dist")
    zoo("convert", "dist-to-hf", dist, sharded, "--max-shard-size", "60KB")
    verify(sharded)
    shards = {
        sharded: sorted(sharded.glob("*.safetensors"))[1],
        dist: next(weights_dir(dist).glob("*.distcp")),
    }
    for folder, shard in shards.items():
        shard.write_bytes(shard.read_bytes()[:-100])
        assert shard.name in problems(folder)
        assert shard.name in problems(tiny("llama"), folder)
        shard.unlink()
        assert shard.name in problems(folder)


def test_a_bad_crc_is_found_without_a_config(tmp_path):
    dist = shutil.copytree(MEGATRON / "megatron", tmp_path / "dist")
    shard = max(weights_dir(dist).glob("*.distcp"), key=lambda path: path.stat().st_size)
    data = bytearray(shard.read_bytes())
    weights = [at for at in range(len(data) - 200) if data[at : at + 11] == b"BFloat16Sto"]
    data[data.index(b"/data/0", weights[0]) + 140] ^= 1
    shard.write_bytes(data)
    assert "CRC" in problems(dist) and shard.name in problems(dist)


def without_entries(root, lose):
    """Change the index of a torch_dist checkpoint, by PyTorch's own classes."""
    path = weights_dir(root) / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    lose(metadata)
    path.write_bytes(pickle.dumps(metadata))
    return root


def test_a_lost_chunk_or_extra_state_is_damage(tmp_path):
    state = "decoder.layers.mlp.linear_fc1._extra_state/shard_1_4"

    def lose_state(metadata):
        del metadata.state_dict_metadata[state]
        metadata.storage_data = {
            key: place for key, place in metadata.storage_data.items() if key.fqn != state
        }

    assert state in problems(without_entries(to_dist(tiny("llama"), tmp_path / "a"), lose_state))
    key = "decoder.layers.mlp.linear_fc2.weight"
    bad = without_entries(
        to_dist(tiny("llama"), tmp_path / "b"), lambda it: it.state_dict_metadata[key].chunks.pop()
    )
    assert key in problems(bad) and "covers" in problems(bad)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_a_trainer_loads_only_its_own_layout(family, tmp_path):
    for ours, other in [("megatron", "slime"), ("slime", "megatron")]:
        dist = to_dist(tiny(family), tmp_path / ours, "--trainer", ours)
        verify(dist, "--trainer", ours)
        assert f"{other} cannot load it" in problems(dist, "--trainer", other)
    verify(tiny(family), "--trainer", "slime", passes=False)


def test_the_trainer_need_load_only_the_megatron_side(tmp_path):
    model, paddle = tiny("llama"), tmp_path / "paddle"
    zoo("convert", "hf-to-paddle", model, paddle, "--no-sync")
    options = ["--trainer", "megatron", "--weights-only"]
    verify(paddle, to_dist(model, tmp_path / "dist", "--trainer", "megatron"), *options)
    assert "loads Megatron checkpoints" in problems(paddle, model, *options)


def test_slime_needs_common_pt():
    folder = FIXTURES / "megatron" / "llama-main-optimizer"
    verify(folder / "megatron", "--origin", folder / "hf", "--trainer", "megatron")
    assert "common.pt" in problems(folder / "megatron", "--origin", folder / "hf", "--trainer", "slime")


def test_the_skip_list_must_match_the_stored_types(tmp_path):
    good = tmp_path / "good"
    zoo("quantize", FIXTURES / "quant" / "hf", good, "--int4", "--experts-only", "--no-sync")
    verify(good)
    block = json.loads((good / "config.json").read_text())["quantization_config"]
    for name, ignore, saying in [
        ("short", [], "q_proj"),
        ("long", [*block["ignore"], "re:.*experts.1.*"], "experts.1"),
    ]:
        assert saying in problems(
            copy_of(good, tmp_path / name, quantization_config=block | {"ignore": ignore})
        )
    scale = "model.layers.0.mlp.experts.1.up_proj.weight_scale"
    assert "up_proj" in problems(edited(good, tmp_path / "nan", lambda t: {scale: t[scale] * torch.nan}))
    assert scale in problems(edited(good, tmp_path / "lost", lambda _: {scale: None}))


def test_being_unable_to_look_is_not_a_verdict(tmp_path):
    for args in [[tmp_path / "absent"], [tmp_path], [tiny("llama"), tmp_path / "absent"]]:
        assert zoo("verify", *args, status=2).stdout == ""
