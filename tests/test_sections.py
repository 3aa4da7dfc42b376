"""MTP layers, vision towers and a mapping's own sections, which a Megatron checkpoint may lack."""

import json

import pytest
import torch

from support import (
    FIXTURES,
    assert_same,
    copy_of,
    dist_metadata,
    read_hf,
    refused,
    tiny,
    write_hf,
    zoo,
    zoo_json,
)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def keys_for(hf, out, *options):
    zoo("convert", "hf-to-dist", hf, out, "--force", *options)
    return set(dist_metadata(out))


def has(keys, word):
    return any(word in key for key in keys)


def test_each_trainer_has_its_custom_and_options_override_it(tmp_path):
    hf, out = tiny("qwen3_5"), tmp_path / "out"
    native = keys_for(hf, out, "--trainer", "megatron")
    assert has(native, "vision_model.") and has(native, "language_model.mtp.")
    slime = keys_for(hf, out, "--trainer", "slime")
    assert has(slime, "mtp.") and not has(slime, "visual") and not has(slime, "language_model.")
    assert has(keys_for(hf, out, "--trainer", "slime", "--vision"), "model.visual.")
    bare = keys_for(hf, out, "--trainer", "megatron", "--text-only", "--no-mtp")
    assert not has(bare, "vision_model.") and not has(bare, "mtp.")
    assert keys_for(tiny("llama"), out, "--vision") == keys_for(tiny("llama"), out, "--text-only")


def test_an_absent_tower_is_an_error_unless_the_origin_gives_it(tmp_path):
    folder, out = FIXTURES / "slime" / "qwen3_5", tmp_path / "out"
    export = ["convert", "dist-to-hf", folder / "megatron", out, "--origin", folder / "hf"]
    refused(*export, output=out, saying=["vision tower", "--add-missing"])
    added = zoo_json(*export, "--add-missing")["added"]
    assert set(added) == {name for name in read_hf(out) if name.startswith(("mtp.", "model.visual."))}
    assert_same(read_hf(out), read_hf(folder / "hf"))


def test_add_missing_needs_real_weights(tmp_path):
    dist, out = tmp_path / "dist", tmp_path / "out"
    zoo("convert", "hf-to-dist", tiny("qwen3_5"), dist, "--trainer", "slime")
    refused("convert", "dist-to-hf", dist, out, "--add-missing", output=out, saying="--origin")


def test_absent_mtp_is_switched_off_or_taken_with_fresh_copies(tmp_path):
    hf = tiny("deepseek_v3", num_nextn_predict_layers=1)
    trained, dist = read_hf(hf), tmp_path / "dist"
    left_out = zoo_json("convert", "hf-to-dist", hf, dist, "--trainer", "megatron", "--no-mtp")["left_out"]
    assert set(left_out) == {name for name in trained if ".layers.4." in name}

    done = zoo("convert", "dist-to-hf", dist, tmp_path / "off")
    assert "switched off" in done.stdout
    assert config_of(tmp_path / "off") == config_of(hf) | {"num_nextn_predict_layers": 0}
    assert_same(read_hf(tmp_path / "off"), {name: t for name, t in trained.items() if name not in left_out})

    stale = {name: torch.zeros_like(t) for name, t in trained.items() if t.shape[0] == 200}
    origin = write_hf(copy_of(hf, tmp_path / "origin"), trained | stale)
    zoo("convert", "dist-to-hf", dist, tmp_path / "on", "--origin", origin, "--add-missing")
    assert_same(read_hf(tmp_path / "on"), trained)

    # The other way round: the checkpoint has MTP, and its origin has none.
    zoo("convert", "hf-to-dist", hf, dist, "--trainer", "megatron", "--force")
    zoo("convert", "dist-to-hf", dist, tmp_path / "found", "--origin", tmp_path / "off")
    assert_same(read_hf(tmp_path / "found"), trained)
    assert config_of(tmp_path / "found") == config_of(hf)


def test_a_section_whose_rules_always_stand_may_be_absent(tmp_path):
    mapping = tmp_path / "mine.zoo"
    mapping.write_text(
        "zoo 1\nfamily llama for megatron\ninclude llama\nblock mtp { norm draft.weight [H] }\n"
    )
    usual = keys_for(tiny("llama"), tmp_path / "out")
    assert keys_for(tiny("llama"), tmp_path / "out", "--mapping", mapping) == usual


def test_no_other_tensor_comes_from_the_origin(tmp_path):
    folder, out = FIXTURES / "megatron" / "qwen3-tp2-pp2", tmp_path / "out"
    origin = copy_of(folder / "hf", tmp_path / "origin", attention_bias=True)
    biases = {
        name.replace("weight", "bias"): t[:, 0]
        for name, t in read_hf(origin).items()
        if "_proj" in name and "attn" in name
    }
    write_hf(origin, read_hf(origin) | biases)
    export = ["convert", "dist-to-hf", folder / "megatron", out, "--origin", origin, "--add-missing"]
    refused(*export, output=out, saying="linear_qkv.bias")


def test_a_router_bias_is_never_narrowed(tmp_path):
    hf = tiny("deepseek_v3", num_nextn_predict_layers=1)
    zoo("convert", "hf-to-dist", hf, tmp_path / "dist", "--trainer", "megatron", "--dtype", "bf16")
    origin = write_hf(
        copy_of(hf, tmp_path / "origin"), {name: t.bfloat16() for name, t in read_hf(hf).items()}
    )
    zoo("convert", "dist-to-hf", tmp_path / "dist", tmp_path / "back", "--origin", origin)
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))


def test_a_runs_flags_settle_the_layout(tmp_path):
    folder, out = FIXTURES / "slime" / "qwen3_5_moe", tmp_path / "out"
    flags = (folder / "flags.txt").read_text().split()
    convert = ["convert", "hf-to-dist", folder / "hf", out]
    refused(*convert, "--tp", 1, "--", *flags, output=out, saying="--tp contradicts")
    refused(*convert, "--", *flags, "--rotary-base", 7, output=out, saying="--rotary-base")
    account = zoo_json(*convert, "--", *flags, "--lr", "1e-6")["layout"]
    settled = [account[key] for key in ("trainer", "layer_keys", "mtp_layers", "vision")]
    assert settled == ["slime", "per-layer", 1, False]
    assert [account["parallelism"][size] for size in ("tp", "pp", "ep", "etp")] == [2, 2, 2, 1]


AUDIO = """zoo 1
family llama for megatron
include llama
let megatron_prefix = "language_model"
block limits {
  section audio {
    require PP < 3, "the audio tower needs a shorter pipeline"
    for b in 2 {
      under audio.layers.{b} <=> audio_model.decoder.layers.{b @stack} { linear fc.weight [32 @tp, 128] }
    }
    unchanged { linear audio.out.weight [32, 128] }
  }
}
"""
AUDIO_TENSORS = ["audio.layers.0.fc.weight", "audio.layers.1.fc.weight", "audio.out.weight"]


@pytest.fixture
def audio(tmp_path):
    """A model with a section that zoo has never heard of, and the options that map it."""
    (tmp_path / "hearing.zoo").write_text(AUDIO)
    tensors = read_hf(tiny("llama"))
    tensors |= {name: torch.randn(32, 128).to(tensors["model.norm.weight"].dtype) for name in AUDIO_TENSORS}
    return write_hf(copy_of(tiny("llama"), tmp_path / "hf"), tensors), ["--mapping", tmp_path / "hearing.zoo"]


@pytest.mark.parametrize("form", ["torch_dist", "legacy"])
def test_a_named_section_is_converted_counted_and_compared_but_not_run(tmp_path, audio, form):
    (hf, mapping), dist = audio, tmp_path / "dist"
    zoo("convert", "hf-to-dist", hf, dist, *mapping, "--format", form, "--tp=2", "--pp=2")
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", *mapping)
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))
    assert zoo_json("inspect", dist, *mapping)["parameters_by_section"]["audio"] == 3 * 32 * 128
    digests = [zoo_json("digest", source, *mapping)["digest"] for source in (hf, dist, tiny("llama"))]
    assert digests[0] == digests[1] != digests[2]

    zoo("verify", dist, *mapping)
    report = zoo_json("verify", hf, dist, *mapping)
    assert report["forward"] and "the audio section" in [entry["what"] for entry in report["not_proved"]]
    tensors = read_hf(hf)
    tensors["audio.layers.1.fc.weight"][0, 0] += 1
    done = zoo("verify", write_hf(hf, tensors), dist, *mapping, status=1)
    assert "audio.layers.1.fc.weight" in done.stdout


def test_a_named_section_is_left_out_and_taken_back_as_a_tower_is(tmp_path, audio):
    (hf, mapping), dist, out = audio, tmp_path / "dist", tmp_path / "out"
    convert = ["convert", "hf-to-dist", hf, dist, *mapping, "--pp=4"]
    refused(*convert, output=dist, saying="shorter pipeline")
    assert zoo_json(*convert, "--text-only")["left_out"] == AUDIO_TENSORS
    assert not has(dist_metadata(dist), "audio")
    assert list(zoo_json("inspect", dist, *mapping)["parameters_by_section"]) == ["language"]
    for sources, side in [([dist], "A"), ([hf, dist], "B")]:
        report = zoo_json("verify", *sources, *mapping)
        assert report["absent_sections"] == [{"section": "audio", "absent_from": side}]

    export = ["convert", "dist-to-hf", dist, out, *mapping, "--origin", hf]
    refused(*export, output=out, saying=["audio section", "--add-missing"])
    assert zoo_json(*export, "--add-missing")["added"] == AUDIO_TENSORS
    assert_same(read_hf(out), read_hf(hf))


def test_a_named_section_is_whole_or_absent_and_a_runs_flags_keep_it(tmp_path, audio):
    (hf, mapping), dist = audio, tmp_path / "dist"
    flags = zoo("args", hf, *mapping).stdout.replace("\\", " ").split()
    assert zoo_json("convert", "hf-to-dist", hf, dist, *mapping, "--", *flags)["left_out"] == []
    write_hf(hf, {name: t for name, t in read_hf(hf).items() if name != "audio.out.weight"})
    out = tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, *mapping, output=out, saying="missing: audio.out.weight")


def test_a_named_section_is_not_quantized(tmp_path, audio):
    (hf, mapping), out = audio, tmp_path / "out"
    zoo("quantize", hf, out, "--fp8", *mapping)
    tensors = read_hf(out)
    assert tensors["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert_same(*({name: each[name] for name in AUDIO_TENSORS} for each in (tensors, read_hf(hf))))
    zoo("verify", out, *mapping)
