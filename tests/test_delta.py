"""`zoo delta`, against what slime's sender wrote (tests/fixtures/weight-sync) and against vLLM."""

import json
import os
import subprocess
import sys

import pytest
import torch
import zstandard
from safetensors import safe_open
from safetensors.torch import save_file

import zoo as module
from engine_models import engine_model
from manual import blocks, run
from support import FIXTURES, ROOT, ZOO, assert_same, copy_of, read_hf, refused, tiny, write_hf, zoo, zoo_json

sys.path.append(str(ROOT / "tools" / "slime-judge"))
import slime_source  # noqa: E402

BASE = FIXTURES / "megatron" / "qwen3-tp2-pp2" / "hf"
KEPT = FIXTURES / "weight-sync" / "deltas"
ENCODINGS = [("xor", "xxh3-128"), ("overwrite", "blake3"), ("overwrite", "adler32")]
INDEX = "model.safetensors.index.json"
FORMATS = {"slime": "weight_v{:06}", "vllm": "patch-{:012}.safetensors"}


def stepped(old, new, step):
    """Every 47th value changes, but none of the norms."""
    tensors = {name: tensor.clone() for name, tensor in read_hf(old).items()}
    for name, tensor in tensors.items():
        if "norm" not in name:
            tensor.view(-1)[step::47] *= -1.5
    return write_hf(copy_of(old, new), tensors)


def versions(base, folder):
    first = stepped(base, folder / "step-1", 1)
    return [base, first, stepped(first, folder / "step-2", 2)]


def chain(models, folder, form, *options):
    for number in range(1, len(models)):
        pair = models[number - 1 : number + 1]
        zoo("delta", "make", *pair, folder, "--format", form, "--version", number, *options)
    return [folder / FORMATS[form].format(number) for number in range(1, len(models))]


def contents(version):
    """What slime's receiver reads of a version, with the frames unpacked."""
    index = json.loads((version / INDEX).read_text())
    entries = {}
    for name, file in index["weight_map"].items():
        with safe_open(version / file, "np") as opened:
            entries[name] = zstandard.decompress(opened.get_tensor(name).tobytes()), opened.metadata()[name]
    return index["metadata"], index["weight_map"], entries


def test_the_manual(tmp_path):
    versions(copy_of(BASE, tmp_path / "base"), tmp_path)
    assert "PASS" in run("".join(blocks("docs/deltas.md")), tmp_path)
    assert os.listdir(tmp_path / "patches") == ["patch-000000000001.safetensors"]


def test_ours_holds_what_slimes_does(tmp_path):
    (ours,) = chain([BASE, stepped(BASE, tmp_path / "new", 1)], tmp_path / "deltas", "slime")
    assert contents(ours) == contents(KEPT / "xor-xxh3-128" / ours.name)


@pytest.mark.parametrize("encoding, checksum", ENCODINGS)
def test_slimes_deltas_apply_and_only_to_their_base(tmp_path, encoding, checksum):
    kept, (_, new, other) = KEPT / f"{encoding}-{checksum}", versions(BASE, tmp_path)
    account = zoo_json("delta", "apply", BASE, kept, tmp_path / "out")
    assert_same(read_hf(tmp_path / "out"), read_hf(new))
    assert "only the tensors that changed" in str(account["notes"])
    refused("delta", "apply", other, kept, tmp_path / "bad", output=tmp_path / "bad", saying="checksum")


def test_against_slime_itself(tmp_path, slime):
    """With ZOO_RENEW=1, this writes the fixtures."""
    models = versions(tiny("qwen3_moe", vocab_size=65536), tmp_path)
    chain(models, tmp_path / "deltas", "slime", "--max-shard-size=20KB")
    slime_source.receiver(slime).pull(str(tmp_path / "local"), str(models[0]), str(tmp_path / "deltas"), 2)
    assert_same(read_hf(tmp_path / "local"), read_hf(models[2]))

    new = read_hf(stepped(BASE, tmp_path / "new", 1))
    for encoding, checksum in ENCODINGS:
        folder = (KEPT if os.environ.get("ZOO_RENEW") else tmp_path) / f"{encoding}-{checksum}"
        choices = dict(weight_version=1, delta_encoding=encoding, checksum_algorithm=checksum)
        slime_source.publish(slime, BASE, new, folder, **choices)
        assert contents(folder / "weight_v000001") == contents(KEPT / folder.name / "weight_v000001")


def test_against_vllm(judges, tmp_path):
    base, first, second = models = versions(engine_model("qwen3_moe", tmp_path / "base"), tmp_path)
    chain(models, tmp_path / "ours", "vllm")
    job = [base, "--patches", tmp_path / "ours", "--zoo", ZOO, "--reference", second]
    assert "log-probabilities agree" in judges.verdict("vllm", *job, "--version=2")
    assert "log-probabilities differ" in judges.verdict("vllm", *job, "--version=1")


def test_vllms_patch_applies_with_a_warning(tmp_path):
    account = zoo_json("delta", "apply", BASE, KEPT / "vllm", tmp_path / "out")
    assert_same(read_hf(tmp_path / "out"), read_hf(stepped(BASE, tmp_path / "new", 1)))
    assert "has no checksum" in str(account["warnings"])


@pytest.mark.parametrize("form", FORMATS)
def test_a_chain_applies_at_once_or_step_by_step(tmp_path, form):
    models = versions(tiny("qwen3_moe", vocab_size=65536), tmp_path)  # Its embedding has many tiles.
    one, two = chain(models, tmp_path / "deltas", form)
    assert sorted(os.listdir(tmp_path / "deltas")) == [one.name, two.name]
    zoo("delta", "apply", models[0], one, two, tmp_path / "both")
    module.apply_delta(models[0], one, tmp_path / "first")
    zoo("delta", "apply", tmp_path / "first", tmp_path / "deltas", tmp_path / "second")
    for ours, expected in [("both", 2), ("first", 1), ("second", 2)]:
        assert_same(read_hf(tmp_path / ours), read_hf(models[expected]))

    module.make_delta(*models[:2], tmp_path / "again", format=form, version=1, threads=1)
    assert subprocess.run(["diff", "-r", one, tmp_path / "again" / one.name]).returncode == 0


@pytest.mark.parametrize("form", FORMATS)
def test_a_step_that_changes_nothing_is_a_version_too(tmp_path, form):
    (empty,) = chain([BASE, BASE], tmp_path / "deltas", form)
    zoo("delta", "apply", BASE, empty, tmp_path / "out")
    assert_same(read_hf(tmp_path / "out"), read_hf(BASE))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("scheme", ["--fp8", "--int4"])
def test_trainers_checkpoints_are_quantized_on_the_way(tmp_path, form, scheme):
    old, new, _ = versions(engine_model("qwen3_moe", tmp_path / "base"), tmp_path)
    for model, name, tp in [(old, "old", 1), (new, "new", 2)]:
        zoo("quantize", model, tmp_path / f"{name}-served", scheme)
        zoo("convert", "hf-to-dist", model, tmp_path / f"{name}-dist", "--trainer=slime", "--tp", tp)
    for start in ("old-dist", "old-served"):
        (delta,) = chain([tmp_path / start, tmp_path / "new-dist"], tmp_path / f"from-{start}", form, scheme)
        zoo("delta", "apply", tmp_path / "old-served", delta, tmp_path / "out", "--force")
        assert_same(read_hf(tmp_path / "out"), read_hf(tmp_path / "new-served"))


@pytest.mark.parametrize("form", FORMATS)
def test_a_wrong_base_a_gap_or_damage_changes_nothing(tmp_path, form):
    models = [*versions(BASE, tmp_path), stepped(tmp_path / "step-2", tmp_path / "step-3", 3)]
    one, two, three = chain(models, tmp_path / "deltas", form)
    out = tmp_path / "out"

    def is_refused(*inputs, saying):
        refused("delta", "apply", *inputs, out, output=out, saying=saying)

    is_refused(BASE, one, three, saying="builds on version 2")
    is_refused(BASE, two, one, saying="builds on version 0")
    is_refused(BASE, two, saying="checksum")
    is_refused(tiny("qwen3_moe"), one, saying="first delta was made from")
    is_refused(BASE, BASE, saying="delta")
    # No delta touches this tensor.
    tensors, norm = read_hf(BASE), "model.norm.weight"
    is_refused(
        write_hf(copy_of(BASE, tmp_path / "near"), tensors | {norm: -tensors[norm]}), one, saying="checksum"
    )
    zoo("delta", "apply", BASE, one, tmp_path / "first")
    is_refused(tmp_path / "first", one, saying="is version 1")

    file = next(one.glob("*.safetensors")) if form == "slime" else one
    whole = file.read_bytes()
    file.write_bytes(whole[:-9] + bytes([whole[-9] ^ 4]) + whole[-8:])
    is_refused(BASE, one, saying=one.name)
    file.write_bytes(whole[:-9])
    is_refused(BASE, one, saying=one.name)


@pytest.mark.parametrize(
    "indices, saying", [([5, 4], "do not rise"), ([1, 48], "beyond"), ([-1, 2], "beyond")]
)
def test_wrong_indices_are_refused(tmp_path, indices, saying):
    patches = json.dumps([dict(name="model.norm.weight", shape=[48], group=0, count=2)])
    lists = {"0.indices": torch.tensor(indices, dtype=torch.int32), "0.values": torch.ones(2).bfloat16()}
    save_file(
        lists, file := tmp_path / FORMATS["vllm"].format(1), {"format": "sparse_disk/1", "patches": patches}
    )
    refused("delta", "apply", BASE, file, tmp_path / "out", output=tmp_path / "out", saying=saying)


@pytest.mark.parametrize("form", FORMATS)
def test_making_refuses_other_tensors_and_keeps_a_published_version(tmp_path, form):
    _, new, other = versions(BASE, tmp_path)
    (published,) = chain([BASE, new], tmp_path / "deltas", form)
    wide = write_hf(copy_of(BASE, tmp_path / "wide"), {name: t.float() for name, t in read_hf(new).items()})
    for model, number, saying in [
        (other, 1, "exists"),
        (wide, 2, "in the old version"),
        (new, 0, "version 0"),
    ]:
        command = ["delta", "make", BASE, model, tmp_path / "deltas", "--format", form, "--version", number]
        refused(*command, output=published, saying=saying)
    zoo("delta", "apply", BASE, published, tmp_path / "out")
    assert_same(read_hf(tmp_path / "out"), read_hf(new))
