"""MTP layers and vision towers, which a Megatron checkpoint may lack."""

import json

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
