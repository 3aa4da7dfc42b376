"""miles has slime's keys, and does not swap the halves that slime swaps."""

import shutil

import pytest
import torch

from saved_args import read_args, with_args
from support import FIXTURES, assert_same, copy_of, read_dist, read_hf, refused, zoo, zoo_json
from verifying import to_dist, verify

SLIME = FIXTURES / "slime"
INDEXER = {"wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias"}


def as_miles(words):
    return [word.replace("slime_plugins", "miles_plugins") for word in words]


def unswapped(theirs, hf):
    """slime's tensors, with those that it swaps as Hugging Face has them."""
    for key in theirs:
        module, _, name = key.partition(".self_attention.")
        if name in INDEXER:
            theirs[key] = hf[f"model.layers.{module.split('.')[-1]}.self_attn.indexer.{name}"]
        if key.endswith("eh_proj.weight"):
            theirs[key] = hf["mtp.fc.weight"]
    return theirs


@pytest.fixture(params=["qwen3_next", "glm_moe_dsa"])
def differing(request, tmp_path):
    """A model that the two trainers save differently, and slime's checkpoint of it."""
    folder = SLIME / request.param
    changes = dict(indexer_rope_interleave=None) if request.param == "glm_moe_dsa" else {}
    return copy_of(folder / "hf", tmp_path / "hf", **changes), folder / "megatron"


def floats(tensors):
    """Without the vocabulary's two matrices, which slime pads."""
    padded = ("embedding.", "output_layer.")
    return {key: tensor.float() for key, tensor in tensors.items() if not key.startswith(padded)}


def test_miles_gets_the_halves_as_hugging_face_has_them(differing, tmp_path):
    hf, slimes = differing
    flags = as_miles((slimes.parent / "flags.txt").read_text().split())
    want = unswapped(read_dist(slimes)[0], read_hf(hf))
    assert any(not torch.equal(want[key], tensor) for key, tensor in read_dist(slimes)[0].items())
    for name, options in dict(named=["--trainer", "miles"], by_spec=["--", *flags]).items():
        dist = to_dist(hf, tmp_path / name, *options)
        assert_same(floats(read_dist(dist)[0]), floats(want))
    assert read_args(dist)["spec"][0].startswith("miles_plugins.")
    verify(hf, dist, "--trainer", "miles", "--exact")
    verify(dist, "--trainer", "slime", passes=False)
    out = tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, "--trainer", "slime", "--", *flags, output=out, saying="--spec")


def test_an_export_goes_by_the_spec_and_asks_without_one(differing, tmp_path):
    hf, out = differing[0], tmp_path / "out"
    dist = to_dist(hf, tmp_path / "dist", "--trainer", "miles")
    zoo("convert", "dist-to-hf", dist, out, "--no-sync")
    assert_same(read_hf(out), read_hf(hf))
    shutil.rmtree(out)
    refused(
        "convert", "dist-to-hf", dist, out, "--source-trainer", "slime", output=out, saying="spec of miles"
    )

    fork = with_args(dist, tmp_path / "fork", spec=["my_plugins.model", read_args(dist)["spec"][1]])
    refused("convert", "dist-to-hf", fork, out, output=out, saying="--source-trainer miles")
    assert zoo_json("args", fork, "--source-trainer", "miles")["trainer"] == "miles"
    zoo("convert", "dist-to-hf", fork, out, "--trainer", "miles", "--no-sync")
    assert_same(read_hf(out), read_hf(hf))


def test_where_the_two_agree_nothing_is_asked(tmp_path):
    folder = SLIME / "glm_moe_dsa"
    hf = copy_of(folder / "hf", tmp_path / "hf", indexer_rope_interleave=True)
    dist = to_dist(hf, tmp_path / "dist", "--trainer", "miles")
    assert_same(floats(read_dist(dist)[0]), floats(read_dist(folder / "megatron")[0]))
    zoo("convert", "dist-to-hf", with_args(dist, tmp_path / "bare", spec=None), tmp_path / "out", "--dry-run")
    flags = as_miles((folder / "flags.txt").read_text().split())
    assert zoo_json("args", hf, "--trainer", "slime", "--check", "--", *flags)["warnings"] == []
