"""What a released zoo offered still works, and what it stored still opens."""

import itertools

import pytest

from support import FIXTURES, assert_same, copy_of, read_hf, tiny, zoo, zoo_json

RELEASED = FIXTURES / "released"
STORED = RELEASED / "stored"
SOURCE = FIXTURES / "megatron" / "qwen3-tp2-pp2" / "hf"


def test_every_option_is_still_offered():
    lines = [line.split() for line in (RELEASED / "options.txt").read_text().splitlines()]
    for command, options in itertools.groupby(lines, key=lambda words: words[1:-1]):
        offered = zoo(*command, "--help").stdout.replace(",", " ").split()
        assert [words[-1] for words in options if words[-1] not in offered] == [], command


def fields(value, at):
    if isinstance(value, list):
        return {at}.union(*(fields(item, at) for item in value))
    if isinstance(value, dict):
        return {at}.union(*(fields(inner, f"{at}.{key}") for key, inner in value.items()))
    return {at}


def test_every_json_field_is_still_printed(tmp_path):
    results = {
        "args": zoo_json("args", SOURCE),
        "convert": zoo_json("convert", "hf-to-dist", SOURCE, tmp_path / "dist"),
        "digest": zoo_json("digest", SOURCE),
        "inspect": zoo_json("inspect", tmp_path / "dist"),
        "models": zoo_json("models"),
        "quantize": [
            zoo_json("quantize", SOURCE, tmp_path / "int4", "--int4", "--group-size", 16),
            zoo_json("quantize", SOURCE, tmp_path / "fp8", "--fp8", "--strategy=block"),
        ],
        "verify": zoo_json("verify", SOURCE, tmp_path / "dist"),
    }
    printed = set().union(*(fields(result, command) for command, result in results.items()))
    assert set((RELEASED / "json-fields.txt").read_text().split()) - printed == set()


@pytest.mark.parametrize("name", ["torch_dist", "legacy", "paddle"])
def test_a_stored_checkpoint_opens_whole_and_without_warnings(name, tmp_path):
    command = "paddle-to-hf" if name == "paddle" else "dist-to-hf"
    assert zoo_json("convert", command, STORED / name, tmp_path / "hf")["warnings"] == []
    assert_same(read_hf(tmp_path / "hf"), read_hf(SOURCE))
    assert (tmp_path / "hf" / "config.json").read_bytes() == (SOURCE / "config.json").read_bytes()
    zoo("verify", SOURCE, STORED / name)
    zoo("digest", STORED / name, "--check", STORED / "model.digest")


def test_a_stored_quantized_model_and_the_other_digest_lists_check():
    zoo("verify", SOURCE, STORED / "int4")
    zoo("digest", SOURCE, "--check", STORED / "model.digest")
    zoo("digest", STORED / "int4", "--check", STORED / "int4.digest")
    zoo("digest", STORED / "torch_dist", "--check", STORED / "torch_dist.stored.digest")
    zoo("digest", STORED / "int4", "--check", STORED / "model.digest", status=1)


def test_a_stored_mapping_file_converts_and_verifies(tmp_path):
    model = copy_of(tiny("llama"), tmp_path / "hf", model_type="smollm3", no_rope_layers=[1, 1, 1, 0])
    mapping = ["--mapping", STORED / "smollm3.zoo"]
    assert zoo_json("convert", "hf-to-dist", model, tmp_path / "dist", *mapping)["warnings"] == []
    zoo("verify", model, tmp_path / "dist", *mapping)
    assert zoo_json("args", model, *mapping)["flags"]["--no-rope-freq"] == [0, 0, 0, 1]
