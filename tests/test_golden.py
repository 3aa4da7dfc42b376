"""Golden digests of each family, and of each layout that zoo writes for it.

`golden/FAMILY.txt` lists the model's digests and logits, which every layout must give back. A mapping
that is wrong in both directions would do that too, so `golden/FAMILY.stored.txt` has the digest of
the tensors as each layout stores them.

After a change that is meant: ZOO_RENEW_GOLDEN=1 tools/test tests/test_golden.py
"""

import hashlib
import os
import re

import pytest
import torch

from support import ROOT, copy_of, read_hf, tiny, usual_tp, write_hf, zoo, zoo_json

GOLDEN = ROOT / "tests" / "golden"
RENEW = os.environ.get("ZOO_RENEW_GOLDEN") == "1"


def targets_by_family():
    """From each mapping's `family a, b for megatron, slime`."""
    text = "".join(path.read_text() for path in sorted((ROOT / "mappings").glob("*.zoo")))
    found = {
        family: targets.split(", ")
        for family, targets in re.findall(r"(?m)^family (\w+).*? for (\w+(?:, \w+)*)", text)
    }
    return found | {"gemma3_text": found["gemma3"]}


TARGETS = targets_by_family()


def values(name, like):
    """Values that depend on nothing but the name and the shape, through exact arithmetic."""
    if not like.is_floating_point() and not name.endswith("tid2eid"):  # A hash's constants.
        return like
    stream = bytearray(hashlib.shake_128(name.encode()).digest(2 * like.numel()))
    noise = torch.frombuffer(stream, dtype=torch.int16).reshape(like.shape).float() / 2**15
    if not like.is_floating_point():  # A table that names different experts for each token.
        first = (noise[:, :1].abs() * 2**15).long()
        return (first + torch.arange(like.shape[1])) % (like.max() + 1)
    if like.ndim > 1:
        return (noise * 2 / 2 ** (like.shape[-1].bit_length() // 2)).to(like.dtype)
    return (noise / 2 + ("norm" in name and name.endswith("weight"))).to(like.dtype)


def model_of(family, folder):
    """The family's tiny model, with values that no version of PyTorch's generator can change."""
    shapes = read_hf(tiny(family))
    tensors = {name: values(name, like) for name, like in shapes.items()}
    for name in tensors:
        for copy, original in [
            (r"\d\.shared_head\.head\.", "lm_head"),
            (r"\d\.embed_tokens\.", re.sub(r"layers\..*", "embed_tokens", name)),
        ]:
            if re.search(copy, name):
                tensors[name] = tensors[f"{original}.weight"]
    return write_hf(copy_of(tiny(family), folder), tensors)


def layouts(family, has_experts):
    """The arguments of `zoo convert` for each layout."""
    ranks = ["--tp", str(usual_tp(family)), "--pp", "2", *["--ep", "2"] * has_experts]
    for target in TARGETS[family]:
        if target == "torchtitan":  # Only read.
            continue
        if target in ("bridge", "miles"):  # Held to the trainers' own files, in tests of their own.
            continue
        if target == "paddle":
            yield from (["hf-to-paddle", "--tp", size] for size in "12")
            continue
        # slime leaves the tower out unless asked, and the model would then have another digest.
        trainer = ["hf-to-dist", "--trainer", target, "--vision"]
        yield [*trainer, *ranks]
        yield [*trainer, "--format", "legacy", *ranks]


def compare(path, text):
    if RENEW:
        path.write_text(text)
    assert text.splitlines() == path.read_text().splitlines()


@pytest.mark.parametrize("family", TARGETS)
def test_every_layout_has_its_golden_digests(family, tmp_path):
    model, listed = model_of(family, tmp_path / "hf"), GOLDEN / f"{family}.txt"
    # The logits' last digits vary by machine, so a list that still holds is kept.
    if RENEW and zoo("digest", model, "--check", listed, status=None).returncode:
        listed.write_text(zoo("digest", model, "--logits").stdout)
    assert "main" in zoo_json("digest", model, "--check", listed, "--device", "cpu")["logit_errors"]

    lines = []
    for index, (direction, *options) in enumerate(layouts(family, ".experts." in listed.read_text())):
        written = tmp_path / str(index)
        zoo("convert", direction, model, written, "--no-sync", *options)
        zoo("digest", written, "--check", listed, "--device", "cpu")
        lines.append(f"{zoo_json('digest', written, '--stored')['digest']} {direction} {' '.join(options)}\n")
    compare(GOLDEN / f"{family}.stored.txt", "".join(lines))


def test_no_golden_file_is_left_over():
    assert {path.name.split(".")[0] for path in GOLDEN.iterdir()} <= set(TARGETS)
