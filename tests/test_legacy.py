"""Megatron's per-rank files, against those that Megatron saves."""

import argparse
import pickle
import shutil
import types

import pytest
import torch

from support import (
    FIXTURES,
    ROOT,
    assert_same,
    copy_of,
    judge,
    read_dist,
    read_hf,
    refused,
    run_judge_script,
    tiny,
    weights_dir,
    write_hf,
    zoo,
    zoo_json,
)

FIXTURE = FIXTURES / "megatron" / "qwen2-legacy-tp2-pp2"
FILE = "model_optim_rng.pt"
slow = pytest.mark.slow


class Opaque:
    """Stands for the classes in Megatron-LM's args that Megatron-Core lacks."""

    def __init__(self, *_):
        pass


def load(path):
    """A file that these tests or the fixtures wrote."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return Opaque if module.startswith("megatron") else super().find_class(module, name)

    return torch.load(
        path, weights_only=False, pickle_module=types.SimpleNamespace(Unpickler=Unpickler, __name__="")
    )


def models(root):
    """Each state dict, by folder and key."""
    files = {path.parent.name: load(path) for path in weights_dir(root).glob(f"*/{FILE}")}
    return {
        (rank, key): value for rank, saved in files.items() for key, value in saved.items() if "model" in key
    }


def weights(model, dtype=None):
    return {name: t.to(dtype or t.dtype) for name, t in model.items() if "_extra_state" not in name}


def blank_origin(hf, to):
    return write_hf(copy_of(hf, to), {name: torch.zeros_like(t) for name, t in read_hf(hf).items()})


def edited(tmp_path, rank, change):
    """The fixture with one rank's saved dict changed."""
    root = tmp_path / "edited"
    zoo("convert", "hf-to-dist", FIXTURE / "hf", root, "--format=legacy", "--tp=2", "--pp=2")
    saved = load(weights_dir(root) / rank / FILE)
    change(saved)
    torch.save(saved, weights_dir(root) / rank / FILE)
    return root


def test_the_fixture_gives_its_model(tmp_path):
    origin = blank_origin(FIXTURE / "hf", tmp_path / "origin")
    zoo("convert", "dist-to-hf", FIXTURE / "megatron", tmp_path / "hf", "--origin", origin)
    assert_same(read_hf(tmp_path / "hf"), read_hf(FIXTURE / "hf"))


def test_written_ranks_equal_those_of_megatron_lm(tmp_path):
    zoo("convert", "hf-to-dist", FIXTURE / "hf", tmp_path / "out", "--format=legacy", "--tp=2", "--pp=2")
    ours, theirs = models(tmp_path / "out"), models(FIXTURE / "megatron")
    assert ours.keys() == theirs.keys()
    for rank, model in theirs.items():
        assert {name for name, value in ours[rank].items() if value is None} <= {"output_layer._extra_state"}
        present = [{name: t for name, t in each.items() if t is not None} for each in (ours[rank], model)]
        assert ours[rank].keys() == model.keys()
        assert_same(*present)
    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(tmp_path / "out/release/mp_rank_01_001" / FILE, weights_only=True, mmap=True)
    assert (saved["checkpoint_version"], saved["args"].padded_vocab_size) == (3.0, 256)


@pytest.mark.parametrize(
    "family, config, sizes",
    [
        ("qwen3_moe", {}, {"tp": 2, "ep": 2, "etp": 1}),
        ("llama", {"tie_word_embeddings": True}, {"pp": 2, "virtual": 2}),
        ("deepseek_v3", {"num_nextn_predict_layers": 1}, {"pp": 2, "ep": 2}),
        pytest.param("qwen3_moe", {}, {"tp": 2, "pp": 2, "ep": 2, "etp": 2}, marks=slow),
        pytest.param("qwen3_moe", {}, {"tp": 2, "ep": 4, "etp": 1}, marks=slow),
        pytest.param("qwen2_moe", {"num_attention_heads": 4}, {"tp": 4, "ep": 2, "etp": 1}, marks=slow),
        pytest.param("qwen2", {"num_hidden_layers": 7}, {"pp": 3, "first": 1, "last": 2}, marks=slow),
        pytest.param(
            "qwen3", {"num_hidden_layers": 6}, {"tp": 2, "pp": 2, "virtual": 2, "first": 2}, marks=slow
        ),
        pytest.param("qwen3", {"num_key_value_heads": 1}, {"tp": 2}, marks=slow),
        pytest.param("qwen3_next", {}, {"tp": 2, "pp": 2}, marks=slow),
        pytest.param("gpt_oss", {}, {"tp": 2, "ep": 2, "etp": 1}, marks=slow),
        pytest.param("glm4_moe", {"num_nextn_predict_layers": 1}, {"tp": 2, "pp": 2}, marks=slow),
    ],
)
def test_each_direction_against_the_ranks_of_megatron_core(tmp_path, family, config, sizes):
    hf, theirs = megatron_ranks(tmp_path, family, config, sizes)
    zoo("convert", "dist-to-hf", theirs, tmp_path / "back", "--origin", blank_origin(hf, tmp_path / "origin"))
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))

    names = {
        "first": "decoder-first-pipeline-num-layers",
        "last": "decoder-last-pipeline-num-layers",
    }
    options = [f"--{names.get(name, name)}={size}" for name, size in sizes.items() if name != "virtual"]
    if "virtual" in sizes:
        options += ["--", "--num-virtual-stages-per-pipeline-rank", sizes["virtual"]]
    zoo("convert", "hf-to-dist", hf, tmp_path / "ours", "--format=legacy", "--trainer=megatron", *options)
    ours, theirs = models(tmp_path / "ours"), models(theirs)
    assert ours.keys() == theirs.keys()
    for rank, model in theirs.items():
        # The judge is Megatron 0.16, and 0.17 renamed this module.
        model = {name.replace(".transformer_layer.", ".mtp_model_layer."): it for name, it in model.items()}
        assert_same(weights(ours[rank], torch.float32), weights(model))
        assert ours[rank].keys() == model.keys()


def megatron_ranks(tmp_path, family, config, sizes, *options):
    """A tiny model, and the per-rank files that Megatron-Core makes of it."""
    hf, dist, ranks = tiny(family, **config), tmp_path / "dist", tmp_path / "theirs"
    zoo("convert", "hf-to-dist", hf, dist, "--trainer=megatron")
    done = run_judge_script(
        "megatron_ranks", hf, dist, ranks, *options, *(f"--{k}={v}" for k, v in sizes.items())
    )
    assert done.returncode == 0, done.stdout
    return hf, ranks


@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("qwen3_next", marks=slow)])
def test_ranks_without_transformer_engine_are_read(tmp_path, family):
    hf, ranks = megatron_ranks(tmp_path, family, {}, {"tp": 2}, "--local-names")
    zoo("convert", "dist-to-hf", ranks, tmp_path / "back", "--origin", blank_origin(hf, tmp_path / "origin"))
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))


def test_reshard_takes_legacy_to_torch_dist_that_megatron_runs(tmp_path):
    zoo("convert", "reshard", FIXTURE / "megatron", tmp_path / "dist", "--origin", FIXTURE / "hf", "--pp=2")
    judge(FIXTURE / "hf", tmp_path / "dist", "--pp", 2, "--portable")


def test_reshard_takes_torch_dist_to_legacy_and_back(tmp_path):
    fixture = FIXTURES / "megatron" / "qwen3-moe-tp2-ep2"
    sizes = ["--tp=2", "--pp=2", "--ep=4", "--etp=1"]
    source = [fixture / "megatron", "--origin", fixture / "hf"]
    zoo("convert", "reshard", *source, tmp_path / "a", "--format=legacy", *sizes)
    zoo("convert", "reshard", tmp_path / "a", tmp_path / "b", "--trainer=megatron")
    (ours, our_states), (theirs, their_states) = read_dist(tmp_path / "b"), read_dist(fixture / "megatron")
    assert_same(ours, {key: t[:200] if len(t) == 256 else t for key, t in theirs.items()})
    assert their_states <= our_states


@pytest.mark.parametrize(
    "fixture",
    [path for kind in ("native", "slime") for path in sorted(FIXTURES.glob(f"{kind}/*/megatron"))],
    ids=lambda path: "-".join(path.parts[-3:-1]),
)
def test_every_layout_passes_through_per_rank_files(tmp_path, fixture):
    origin, ranks = fixture.parent / "hf", tmp_path / "ranks"
    zoo("convert", "reshard", fixture, ranks, "--origin", origin, "--format=legacy", "--tp=2", "--pp=2")
    for name, source in {"theirs": fixture, "ours": ranks}.items():
        zoo("convert", "dist-to-hf", source, tmp_path / name, "--origin", origin, "--add-missing")
    assert_same(read_hf(tmp_path / "ours"), read_hf(tmp_path / "theirs"))


def test_replicas_that_differ_are_refused(tmp_path):
    root = edited(
        tmp_path, "mp_rank_01_001", lambda saved: saved["model"]["decoder.final_layernorm.weight"][3].add_(1)
    )
    out = tmp_path / "out"
    saying = ["final_layernorm", "differs", "mp_rank_01_001"]
    refused("convert", "dist-to-hf", root, out, output=out, saying=saying)


def test_per_rank_files_do_not_say_which_trainer_stacks_layers(tmp_path):
    ranks, out = tmp_path / "ranks", tmp_path / "out"
    zoo("convert", "hf-to-dist", tiny("qwen3_moe"), ranks, "--format=legacy")
    refused("convert", "reshard", ranks, out, output=out, saying="--trainer")


def test_virtual_stages_must_fill_a_stage(tmp_path):
    out, layout = tmp_path / "out", ["--format=legacy", "--pp=2"]
    command = ["convert", "hf-to-dist", tiny("qwen3", num_hidden_layers=6), out, *layout]
    refused(
        *command, "--", "--num-layers-per-virtual-pipeline-stage", 2, output=out, saying="does not divide"
    )


def test_a_tied_head_that_differs_from_the_embedding_is_refused(tmp_path):
    root, out = tmp_path / "ranks", tmp_path / "out"
    zoo("convert", "hf-to-dist", tiny("llama", tie_word_embeddings=True), root, "--format=legacy", "--pp=2")
    saved = load(path := root / "release/mp_rank_00_001" / FILE)
    saved["model"]["output_layer.weight"][-100, 0] += 1
    torch.save(saved, path)
    refused("convert", "dist-to-hf", root, out, output=out, saying=["word_embeddings", "differs"])


FC2 = "decoder.layers.1.mlp.linear_fc2.weight"


@pytest.mark.parametrize(
    "change, saying",
    [
        (lambda saved: saved["model"].pop(FC2), ["layers.3.mlp.linear_fc2", "tensor rank 1"]),
        (lambda saved: saved["model"].update({FC2: torch.zeros(48, 39)}), "config.json calls for"),
        (lambda saved: saved["model"].update(surprise=torch.zeros(1)), "surprise"),
        (lambda saved: saved.update(iteration=7), "another iteration"),
        (lambda saved: saved.update(model={"language_model": {}}), "older than Megatron-Core"),
    ],
)
def test_a_rank_that_does_not_fit_is_refused(tmp_path, change, saying):
    root, out = edited(tmp_path, "mp_rank_01_001", change), tmp_path / "out"
    refused("convert", "dist-to-hf", root, out, output=out, saying=saying)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage, saying",
    [
        (lambda path: shutil.rmtree(path.parent), "missing"),
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-999]), "truncated"),
        (flip, "CRC"),
    ],
)
def test_a_damaged_rank_is_named(tmp_path, damage, saying):
    root, out = copy_of(FIXTURE / "megatron", tmp_path / "ranks"), tmp_path / "out"
    damage(weights_dir(root) / "mp_rank_01_000" / FILE)
    command = ("convert", "dist-to-hf", root, out, "--origin", FIXTURE / "hf")
    refused(*command, output=out, saying=[saying, "mp_rank_01_000"])


@pytest.mark.parametrize("options", [[], ["--format=legacy", "--tp", 2, "--pp", 2]])
def test_a_head_of_another_name_needs_no_extra_state(options, tmp_path):
    """Only a spec of the user's own can build such a module."""
    decoder, own = tmp_path / "decoder.zoo", tmp_path / "okapi.zoo"
    decoder.write_text(
        (ROOT / "mappings/blocks/decoder.zoo").read_text().replace("output_layer.", "unembed.")
    )
    own.write_text('zoo 1\nfamily okapi for megatron\ninclude qwen3\nflag --spec = ["okapi", "spec"]\n')
    hf = copy_of(tiny("qwen3", tie_word_embeddings=False), tmp_path / "hf", model_type="okapi")
    mappings = ["--mapping", decoder, "--mapping", own]
    zoo("convert", "hf-to-dist", hf, tmp_path / "dist", *mappings, *options)
    assert "_extra_state objects" in zoo_json("verify", tmp_path / "dist", *mappings)["checked"]
