"""Qwen4: gated residual streams, the block indexer by mean keys, and the n-gram table."""

import json
import math
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

import adapters
from support import (
    MAPPINGS,
    assert_same,
    bridge_judge,
    copy_of,
    copy_of_mappings,
    newer_transformers,
    read_dist,
    read_hf,
    refused,
    tiny,
    write_hf,
    zoo,
    zoo_json,
)
from test_families import write_hollow
from test_forward import TOKENS, TOLERANCE, device, error, forward, reference  # noqa: F401
from test_scale import MIB, peak_memory
from verifying import edited, to_dist, verify

LAYER = "model.language_model.layers.0."
HASH = f"{LAYER}ple.ple_embedding."
TABLE = f"{HASH}ngram_embedding."
MTP = dict(mtp_num_hidden_layers=1)
# Those of Qwen3.8-Flash-Next's text model.
RELEASED = dict(
    vocab_size=248320,
    hidden_size=2560,
    num_hidden_layers=48,
    num_attention_heads=24,
    head_dim=256,
    layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 12,
    linear_num_value_heads=48,
    num_experts=512,
    moe_intermediate_size=640,
    shared_expert_intermediate_size=640,
    indexer_n_heads=4,
    indexer_kv_heads=1,
    indexer_head_dim=128,
    indexer_budget=2048,
    indexer_compress_ratio=4,
    ple_layer_ids=[2],
    split_ngram_parts=128,
    output_gate_type="sigmoid",
    partial_rotary_factor=0.25,
    eos_token_id=248044,
)


def with_text(model, to, **values):
    config = json.loads((model / "config.json").read_text())
    return copy_of(model, to, text_config=config["text_config"] | values)


def parts_of(tensors, table=TABLE):
    count = sum(name.startswith(f"{table}shard_") for name in tensors)
    return [f"{table}shard_{part}.weight" for part in range(count)]


def test_the_tokens_have_an_end_of_text_and_outrun_the_indexer():
    text = json.loads((tiny("qwen4_exp") / "config.json").read_text())["text_config"]
    assert text["eos_token_id"] in TOKENS[:-2] and len(TOKENS) > 4 * text["indexer_budget"]


@pytest.mark.parametrize("length", [1, 3, 15, 16])
def test_short_sequences(length, device, forward):  # noqa: F811
    hf = tiny("qwen4_exp")
    assert (
        error(forward(hf, tokens=TOKENS[:length], device=device)["logits"], reference(hf)[:length])
        <= TOLERANCE
    )


def test_every_new_tensor_moves_the_logits(forward, tmp_path):  # noqa: F811
    hf = tiny("qwen4_exp")
    new = re.compile(
        r"_mixer\.|layers\.0\.(ple\.(?!ple_embedding)|attn_hyper)|layers\.1\.(mlp_hyper|.*indexer)"
    )
    for index, name in enumerate([*filter(new.search, read_hf(hf)), parts_of(read_hf(hf))[-1]]):
        other = edited(hf, tmp_path / str(index), lambda tensors, name=name: {name: tensors[name].roll(1, 0)})
        assert error(forward(other)["logits"], reference(hf)) > 10 * TOLERANCE, name


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        (dict(eos_token_id=18), "ple_eos_token_id"),
        (dict(indexer_budget=16), "qsa_indexer_budget"),
        (dict(indexer_compress_ratio=2), "qsa_indexer_compress_ratio"),
        (dict(output_gate_type="silu"), "linear_attention_output_gate_activation"),
    ],
)
def test_a_setting_without_a_tensor_is_compared(setting, named, forward, tmp_path):  # noqa: F811
    hf, out = tiny("qwen4_exp"), tmp_path / "out"
    other, dist = (
        with_text(hf, tmp_path / "other", **setting),
        to_dist(hf, tmp_path / "dist", "--trainer=bridge"),
    )
    assert error(forward(other)["logits"], reference(hf)) > 10 * TOLERANCE
    assert next(iter(setting)) in json.dumps(verify(hf, other, passes=False)["settings"])
    refused("convert", "dist-to-hf", dist, out, "--origin", other, output=out, saying=named)


def test_a_whole_table_is_the_same_model_as_its_parts(tmp_path):
    hf = tiny("qwen4_exp")
    parts = parts_of(read_hf(hf))
    assert len({len(read_hf(hf)[name]) for name in parts}) == 2

    def join(tensors):
        return dict.fromkeys(parts) | {f"{TABLE}weight": torch.cat([tensors[name] for name in parts])}

    whole = edited(hf, tmp_path / "whole", join)
    verify(hf, whole)
    dist = to_dist(whole, tmp_path / "dist", "--tp", 2)
    key = "language_model.decoder.layers.0.per_layer_embedding.ple_embedding.ngram_embedding.weight"
    assert torch.equal(read_dist(dist)[0][key], read_hf(whole)[f"{TABLE}weight"])
    for origin in (hf, whole):
        zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--origin", origin, "--no-sync", "--force")
        assert_same(read_hf(tmp_path / "back"), read_hf(origin))


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("ngram_table", "(Full*Each + last:Rest) @tp", "(last:Rest + Full*Each) @tp"),
        ("ngram_table", "(Full*Each + last:Rest) @tp", "(Each*Full + last:Rest) @tp"),
        ("qwen4", "Di, H]\n", "Di, H] <=> index_qk_proj.weight [k:Di + q:IndexHeads*Di, H]\n"),
        (
            "qwen4",
            "[Rank, Streams*H]",
            "[Rank, Streams*H] <=> input_mix_weight_down.weight [Rank, H*Streams]",
        ),
    ],
)
def test_a_wrong_layout_fails(file, right, wrong, tmp_path):
    folder, hf, text = copy_of_mappings(tmp_path / "mappings"), tiny("qwen4_exp"), MAPPINGS[file].read_text()
    assert text.count(right) == 1
    (folder / f"{file}.zoo").write_text(text.replace(right, wrong))
    mapping = ["--mapping", folder / "qwen4_exp.zoo"]
    report = verify(hf, to_dist(hf, tmp_path / "dist", *mapping), *mapping, passes=False)
    assert report["weights"]["differing"] == []


@pytest.mark.parametrize(
    ("name", "change", "saying"),
    [
        ("ngram_heads_offsets", lambda values: values + 100, "has 456 rows, and a head takes"),
        ("ngram_heads_offsets", lambda values: values - 2**63, "has 456 rows, and a head takes"),
        ("ngram_heads_vocab_sizes", torch.zeros_like, "a head takes 0"),
        ("layer_multipliers", torch.Tensor.int, "for 64-bit integers"),
        ("layer_multipliers", torch.Tensor.float, "as integers"),
    ],
)
def test_a_damaged_hash_is_refused(name, change, saying, tmp_path):
    hf = edited(
        tiny("qwen4_exp"), tmp_path / "hf", lambda tensors: {HASH + name: change(tensors[HASH + name])}
    )
    out = tmp_path / "out"
    refused("forward", hf, "--tokens", "1,2", "--out", out, output=out, saying=saying)


@pytest.mark.parametrize(
    ("config", "options", "saying"),
    [
        ({}, ["--trainer=bridge", "--pp=2"], "only at PP 1"),
        (dict(ple_layer_ids=[3, 1]), [], "ple_layer_ids must rise"),
        (dict(eos_token_id=None), [], "needs an eos_token_id"),
        (dict(indexer_budget=10), [], "indexer_budget"),
        (dict(indexer_kv_heads=2), [], "indexer_kv_heads"),
        (dict(output_gate_type="gelu"), [], "output_gate_type"),
        (dict(ngram_vocab_size_base=2**50), [], "limit"),
        (dict(ngram_vocab_size_base=131), [], "ngram_embedding.shard_0.weight has the shape"),
        (dict(ngram_size=1), [], "config.json"),
    ],
)
def test_what_bridge_cannot_build_is_refused(config, options, saying, tmp_path):
    hf, out = with_text(tiny("qwen4_exp"), tmp_path / "hf", **config), tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, *options, output=out, saying=saying)


def test_a_cast_keeps_the_hash(tmp_path):
    hf = tiny("qwen4_exp")
    zoo(
        "convert", "dist-to-hf", to_dist(hf, tmp_path / "dist"), tmp_path / "back", "--dtype=f32", "--no-sync"
    )
    assert_same(
        read_hf(tmp_path / "back"),
        {k: t.float() if t.is_floating_point() else t for k, t in read_hf(hf).items()},
    )


def test_mtp_logits_are_those_of_transformers_draft(device, forward):  # noqa: F811
    hf = tiny("qwen4_moe", **MTP)
    expected = newer_transformers.call("families.qwen4.mtp_logits", hf, TOKENS)
    assert error(forward(hf, device=device)["mtp_logits.0"], expected) <= TOLERANCE


def test_mtp_is_left_out_and_comes_back_from_the_origin(tmp_path):
    hf, dist, out = tiny("qwen4_exp", **MTP), tmp_path / "dist", tmp_path / "out"
    flags = ["--accept=mtp_num_layers", "--", *zoo_json("args", hf)["words"], "--mtp-num-layers=1"]
    refused("convert", "hf-to-dist", hf, out, *flags, output=out, saying="builds no MTP layers")
    assert zoo_json("inspect", hf)["problems"] == []
    done = zoo("convert", "hf-to-dist", hf, dist, "--no-sync")
    assert "MTP" in done.stdout + done.stderr
    assert verify(hf, dist)["absent_sections"][0]["section"] == "mtp"
    zoo("convert", "dist-to-hf", dist, out, "--origin", hf, "--add-missing", "--no-sync")
    assert_same(read_hf(out), read_hf(hf))


def test_lora_on_every_linear_layer(tmp_path):
    base, adapter, out = tiny("qwen4_exp"), tmp_path / "adapter", tmp_path / "out"
    experts = ["experts.down_proj", "experts.gate_up_proj"]
    linear = r".*language_model.*(_proj\w*|_weight_down|_weight_up|_inject_weight)"
    tuned = adapters.train(base, adapter, noise=0.03, target_modules=linear, target_parameters=experts)
    zoo("merge", "lora", base, adapter, out, "--dtype=f32", "--no-sync")
    adapters.assert_close(adapters.logits(adapters.load(out)), adapters.logits(tuned), 2e-4)
    verify(base, out, "--lora", adapter)


@pytest.fixture
def fp8(tmp_path):
    """As released: blocks in the layers and one scale for all parts of a table. And the same values plain."""
    release = tmp_path / "release"
    zoo(
        "quantize", tiny("qwen4_exp"), release, "--fp8", "--strategy=block", "--block-size", 4, 4, "--no-sync"
    )
    zoo("dequantize", release, tmp_path / "plain", "--no-sync")
    coded, plain = read_hf(release), read_hf(tmp_path / "plain")
    coded[f"{TABLE}weight_scale"] = torch.tensor([2**-6], dtype=torch.bfloat16)
    for name in parts_of(plain):
        coded[name] = (plain[name] * 64).to(torch.float8_e4m3fn)
        plain[name] = coded[name].bfloat16() / 64
    return write_hf(release, coded), write_hf(tmp_path / "plain", plain)


def test_a_table_in_fp8_is_sound_and_converts_as_its_values(fp8, tmp_path):
    release, plain = fp8
    verify(release)
    assert_same(*(read_dist(to_dist(hf, tmp_path / f"{hf.name}-dist"))[0] for hf in fp8))
    account = zoo_json("quantize", plain, tmp_path / "like", "--like", release, "--no-sync")
    assert any("table in FP8" in note for note in account["notes"])
    assert read_hf(tmp_path / "like").keys() == read_hf(release).keys() - {f"{TABLE}weight_scale"}
    lacking = edited(release, tmp_path / "lacking", lambda _: {f"{TABLE}weight_scale": None})
    assert "weight_scale" in zoo("verify", lacking, status=1).stdout


def test_a_merge_keeps_a_table_in_fp8(fp8, tmp_path):
    (release, plain), out = fp8, tmp_path / "out"
    adapters.train(plain, tmp_path / "adapter")
    zoo("merge", "lora", release, tmp_path / "adapter", out, "--no-sync")
    assert_same(*({k: t for k, t in read_hf(hf).items() if ".ple." in k} for hf in (out, release)))


def test_gptq_calibrates_through_the_streams(forward, tmp_path):  # noqa: F811
    hf, text = (
        tiny("qwen4_exp", moe_intermediate_size=24, shared_expert_intermediate_size=32),
        tmp_path / "text.jsonl",
    )
    text.write_text("".join(f"{TOKENS[shift:] + TOKENS[:shift]}\n" for shift in range(0, 64, 8)))
    errors = []
    for method in (["gptq", "--calibration", text, "--samples=8", "--seq-len=71"], ["mse"]):
        zoo(
            "quantize",
            hf,
            tmp_path / "out",
            "--int4",
            "--group-size=8",
            "--force",
            "--no-sync",
            "--method",
            *method,
        )
        errors.append((forward(tmp_path / "out")["logits"] - reference(hf)).norm())
    assert errors[0] < errors[1]


def hollow(folder, text):
    """A text model whose shapes are transformers', with the table in parts, and whose file is one hole."""
    import transformers

    config = transformers.AutoConfig.for_model("qwen4_exp_text", **text)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes, hashes = {}, {}
    for name, tensor in model.state_dict().items():
        if name.endswith("ngram_embedding.weight"):
            parts = enumerate(tensor.chunk(config.split_ngram_parts))
            shapes |= {name.replace(".weight", f".shard_{part}.weight"): rows.shape for part, rows in parts}
        elif tensor.is_floating_point():
            shapes[name] = tensor.shape
    for name, module in model.named_modules():
        if name.endswith("ple_embedding"):
            hashes[f"{name}.ngram_heads_vocab_sizes"] = torch.tensor(module.head_vocab_sizes)
            hashes[f"{name}.ngram_heads_offsets"] = torch.tensor(module.head_offsets)
            hashes[f"{name}.layer_multipliers"] = torch.tensor([3**27, 5**19, 7**15])
    write_hollow(folder, dict(model_type="qwen4_exp_text") | text, shapes)
    save_file(hashes, folder / "hashes.safetensors")
    files = dict.fromkeys(shapes, "model-00001.safetensors") | dict.fromkeys(hashes, "hashes.safetensors")
    (folder / "model.safetensors").rename(folder / "model-00001.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(dict(weight_map=files)))
    return folder, 2 * sum(math.prod(shape) for name, shape in shapes.items() if ".shard_" in name)


def around_a_table(folder, **sizes):
    """A small model with a table of the release's width, and its size unless `sizes` has another."""
    text = json.loads((tiny("qwen4_exp") / "config.json").read_text())["text_config"]
    table = dict(ple_layer_ids=[1], ple_embed_dim=2560, heads_per_ngram=8, ngram_vocab_size_base=20_000_000)
    text |= table | dict(split_ngram_parts=128, make_ngram_vocab_size_divisible_by=128) | sizes
    return hollow(folder, {key: value for key, value in text.items() if key != "model_type"})


def test_the_release_plans_from_the_shapes_of_transformers(tmp_path):
    hf, size = hollow(tmp_path / "hf", RELEASED)
    assert size > 100e9 and zoo_json("args", hf)["warnings"] == []
    command = [
        "convert",
        "hf-to-dist",
        hf,
        tmp_path / "out",
        "--trainer=bridge",
        "--tp=2",
        "--ep=8",
        "--dry-run",
    ]
    assert peak_memory(*command)[0] <= 512 * MIB


def test_a_pass_reads_only_its_rows_of_100_gb(tmp_path):
    hf, size = around_a_table(tmp_path / "hf")
    assert size > 100e9
    tokens = ",".join(map(str, TOKENS))
    assert (
        peak_memory("forward", hf, "--tokens", tokens, "--device=cpu", "--out", tmp_path / "out")[0]
        <= 128 * MIB
    )


@pytest.mark.slow
def test_memory_does_not_grow_with_the_table(tmp_path):
    (hf, size), dist = around_a_table(tmp_path / "hf", ngram_vocab_size_base=400_000), tmp_path / "dist"
    assert size > 2e9
    for command in [
        ["convert", "hf-to-dist", hf, dist, "--no-sync"],
        ["verify", hf, dist, "--device=cpu"],
        ["digest", dist],
        ["convert", "dist-to-hf", dist, tmp_path / "out", "--no-sync"],
        ["quantize", hf, tmp_path / "out", "--fp8", "--no-sync", "--force"],
    ]:
        peak = peak_memory(*command, "--threads=2")[0]
        print(command[:2], peak // MIB)
        assert peak <= 128 * MIB, command
    shutil.rmtree(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen4", "qwen4_moe"])
@pytest.mark.parametrize("options", [[], ["--text-only"]], ids=["whole", "text"])
def test_bridge_computes_a_type_that_it_cannot_import(family, options, bridge, tmp_path):
    hf, expected = tiny(family), tmp_path / "expected.safetensors"
    save_file(dict(input_ids=torch.tensor(TOKENS[:24]), logits=reference(hf)[:24]), expected)
    dist = to_dist(hf, tmp_path / "dist", "--trainer=bridge", "--tp=2", *options)
    assert "logits agree" in bridge_judge(bridge, "autoload", dist, "--logits", expected, "--tp", 2)
    save_file(dict(input_ids=torch.tensor(TOKENS[1:25]), logits=reference(hf)[:24]), expected)
    assert "logits differ" in bridge_judge(bridge, "autoload", dist, "--logits", expected, passes=False)
