"""Hugging Face folders as they really come, and destinations that must not be harmed."""

import json
import os
import shutil

import pytest

from runs import SMALL, alone, files_of, same_files, synthetic
from support import copy_of, refused, zoo, zoo_json

INDEX = "model.safetensors.index.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return synthetic(
        tmp_path_factory.mktemp("folders") / "hf", "dense", "--layers=2", "--shard-gb=0.0003", **SMALL
    )


def there_and_back(source, folder, *options):
    zoo("convert", "hf-to-dist", source, folder / "dist", "--no-sync")
    zoo("convert", "dist-to-hf", folder / "dist", folder / "back", "--no-sync", *options)
    return folder / "back"


@pytest.fixture(scope="module")
def single(sharded):
    return there_and_back(sharded, sharded.parent)


@pytest.fixture
def source(sharded, tmp_path):
    return copy_of(sharded, tmp_path / "mon modèle ü")


def same_weights(a, b):
    return (a / "model.safetensors").read_bytes() == (b / "model.safetensors").read_bytes()


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def test_shards_keep_to_their_size_and_the_index_is_true(sharded, tmp_path):
    from safetensors import deserialize

    def read(folder):
        paths = folder.glob("*.safetensors")
        return {name: (path.name, entry) for path in paths for name, entry in deserialize(path.read_bytes())}

    back = there_and_back(sharded, tmp_path, "--chunk-size=150000")
    ours, theirs, index = read(back), read(sharded), json.loads((back / INDEX).read_text())
    assert {name: entry for name, (_, entry) in ours.items()} == {name: e for name, (_, e) in theirs.items()}
    assert index["weight_map"] == {name: shard for name, (shard, _) in ours.items()}
    assert index["metadata"]["total_size"] == sum(len(entry["data"]) for _, entry in ours.values())
    for shard in set(index["weight_map"].values()):
        assert sum(len(entry["data"]) for place, entry in ours.values() if place == shard) <= 150000


def test_side_files_travel_and_other_weights_do_not(source, tmp_path):
    copied = [
        "tokenizer.json",
        ".gitattributes",
        "modeling_x.py",
        "templates/é b.jinja",
        "original/params.json",
        "checkpoint-500.md",
    ]
    left = [
        ".git/HEAD",
        ".cache/huggingface/a",
        "__pycache__/a.pyc",
        "pytorch_model.bin",
        "original/c.00.pth",
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    for name in copied + left:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(b"\xff\r\n" + name.encode())
    (source / "empty.txt").touch()
    (source / "loop").symlink_to(source)
    os.mkfifo(source / "pipe")
    back = there_and_back(source, tmp_path)
    assert files_of(back) == sorted([*copied, "empty.txt", "config.json", "model.safetensors"])
    assert all((back / name).read_bytes() == (source / name).read_bytes() for name in copied)


def test_a_config_that_names_other_weights_is_refused(source, tmp_path):
    config = json.loads((source / "config.json").read_text()) | {"transformers_weights": "tuned.safetensors"}
    (source / "config.json").write_text(json.dumps(config))
    out = tmp_path / "out"
    refused("convert", "hf-to-dist", source, out, output=out, saying="transformers_weights")


@pytest.mark.parametrize("dtype_key", ["dtype", "torch_dtype"])
def test_a_config_from_another_editor(source, single, tmp_path, dtype_key):
    config = json.loads((source / "config.json").read_text())
    config[dtype_key] = config.pop("torch_dtype")
    config |= {
        "hidden_size": 128.0,
        "num_hidden_layers": 2.0,
        "rope_scaling": None,
        "limit": [0, float("inf")],
    }
    text = ("\ufeff" + json.dumps(config, indent=1).replace("\n", "\r\n")).encode()
    (source / "config.json").write_bytes(text)
    back = there_and_back(source, tmp_path)
    assert same_weights(back, single) and (back / "config.json").read_bytes() == text


@pytest.mark.parametrize(
    "level", ["", "hub", "hub/models--a--b", "hub/models--a--b/snapshots", "hub/models--a--b/snapshots/c2"]
)
def test_a_hub_cache_at_any_level(sharded, single, tmp_path, level):
    repository = tmp_path / "home/hub/models--a--b"
    for folder in ("blobs", "refs", "snapshots/c1", "snapshots/c2"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("c2")
    for number, path in enumerate(sharded.iterdir()):
        shutil.copy(path, repository / f"blobs/{number}")
        (repository / "snapshots/c2" / path.name).symlink_to(f"../../blobs/{number}")
    assert same_files(there_and_back(tmp_path / "home" / level, tmp_path), single)


@pytest.mark.parametrize("stale_shards", [False, True])
def test_a_single_file_wins_over_a_stale_index(single, tmp_path, stale_shards):
    source = synthetic(tmp_path / "source", "dense", "--layers=2", "--seed=1", **SMALL)
    if not stale_shards:
        next(source.glob("model-*")).unlink()
    shutil.copy(single / "model.safetensors", source)
    assert same_files(there_and_back(source, tmp_path), single)


def test_numbered_shards_need_no_index(source, single, tmp_path):
    (source / INDEX).unlink()
    assert same_files(there_and_back(source, tmp_path), single)


def test_a_tied_model_with_a_head_of_its_own_is_reported(sharded, tmp_path):
    source = copy_of(sharded, tmp_path / "source", tie_word_embeddings=True)
    out = tmp_path / "out"
    refused("convert", "hf-to-dist", source, out, output=out, saying=["lm_head.weight", "differs"])


FAULTS = {
    "git lfs pull": lambda shard: shard.write_text(POINTER),
    "is missing": lambda shard: shard.unlink(),
    "is truncated": lambda shard: os.truncate(shard, shard.stat().st_size - 1),
    "within its header": lambda shard: os.truncate(shard, 20),
    "limit is": lambda shard: shard.write_bytes(b"<!DOCTYPE html>"),
    "not a regular file": lambda shard: (shard.unlink(), os.mkfifo(shard)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_shard_is_named(source, tmp_path, cause):
    shard = sorted(source.glob("*.safetensors"))[1]
    FAULTS[cause](shard)
    refused(
        "convert", "hf-to-dist", source, tmp_path / "out", output=tmp_path / "out", saying=[cause, shard.name]
    )


def test_an_index_cannot_reach_outside_or_promise_too_much(source, sharded, tmp_path):
    command, out = ["convert", "hf-to-dist", source, tmp_path / "out"], tmp_path / "out"
    shard = max(sharded.glob("*.safetensors"))
    for outside in (str(shard), os.path.relpath(shard, source)):
        edit_index(source, lambda weights, outside=outside: weights.update({"lm_head.weight": outside}))
        refused(*command, output=out, saying="outside the checkpoint")
    edit_index(source, lambda weights: weights.update({"lm_head.weight": shard.name, "ghost": shard.name}))
    refused(*command, output=out, saying=["ghost", "missing"])


def test_a_destination_never_meets_its_source(source, sharded, tmp_path):
    (tmp_path / "link").symlink_to(source)
    places = {source: " is ", tmp_path / "link": " is ", source / "new/../": " is ", tmp_path: "holds"}
    places |= {source / "a/b": "lies inside", tmp_path / "link/a": "lies inside"}
    for place, relation in places.items():
        refused(
            "convert", "hf-to-dist", source, place, "--force", output=source, saying=[relation, "the source"]
        )
    linked = tmp_path / "linked"
    shutil.copytree(source, linked, copy_function=os.symlink)
    refused("convert", "hf-to-dist", linked, source, "--force", output=source, saying="holds")
    zoo("convert", "hf-to-dist", sharded, tmp_path / "dist", "--no-sync")
    refused(
        "convert",
        "dist-to-hf",
        tmp_path / "dist",
        source,
        "--origin",
        source,
        "-f",
        output=source,
        saying=" is ",
    )
    assert same_files(source, sharded)


def test_only_a_checkpoint_is_replaced_and_only_when_forced(sharded, tmp_path):
    out = tmp_path / "out"
    command = ["convert", "hf-to-dist", sharded, out, "--no-sync"]
    out.write_text("a file")
    refused(*command, "--force", output=out, saying="does not look like a checkpoint")
    out.unlink()
    out.mkdir()
    (out / "config.json").write_text("{}")
    (out / "thesis.tex").write_text("years of work")
    refused(*command, output=out, saying=["already exists", "--force"])
    refused(*command, "--force", output=out, saying="does not look like a checkpoint")
    assert files_of(out) == ["config.json", "thesis.tex"]
    shutil.rmtree(out)
    copy_of(sharded, out)
    zoo(*command, "-f")
    zoo(*command, "-f")
    assert alone(out) and not list(out.glob("*.safetensors"))


def test_a_link_as_destination_stays_a_link(sharded, tmp_path):
    (tmp_path / "link").symlink_to(copy_of(sharded, tmp_path / "real"))
    zoo("convert", "hf-to-dist", sharded, "link/", "--force", cwd=tmp_path)
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real/release").is_dir()


def test_a_dry_run_lists_the_files_and_writes_none(sharded, tmp_path):
    out = tmp_path / "new/out"
    planned = zoo_json("convert", "hf-to-dist", sharded, out, "--dry-run")
    assert not list(tmp_path.iterdir()) and not planned["committed"]
    zoo("convert", "hf-to-dist", sharded, out)
    assert {file["path"]: file["bytes"] for file in planned["files"]} == {
        name: (out / name).stat().st_size for name in files_of(out)
    }
