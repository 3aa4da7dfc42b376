"""Quantized outputs load in vLLM, SGLang and transformers, or the account says what each of them needs."""

import json
import re

import pytest
import torch

from engine_models import FAMILIES, WITH_EXPERTS, WITH_MTP, engine_model, with_config
from engines import cure_of, disagreements
from support import ROOT, ZOO, copy_of, read_hf, refused, write_hf, zoo, zoo_json

TEXT = "--calibration TEXT --samples 4 --seq-len 32"
SCHEMES = {
    "int4": "--int4",
    "fp8": "--fp8",
    "channel": "--fp8 --strategy channel",
    "tensor": "--fp8 --strategy tensor",
    "int8": "--int8",
    "mxfp8": "--mxfp8",
    "nvfp4": "--nvfp4",
    "mxfp4": "--mxfp4",
}
CHOICES = {"all": "", "experts": "--experts-only", "layer": "--ignore layers.1"}
# Each scheme of these meets the default choice, and each choice INT4 and FP8.
MORE_SCHEMES = {
    "asymmetric": "--int4 --asymmetric",
    "compressed": "--fp8 --container compressed-tensors",
    "static": f"--fp8 {TEXT}",
    "static_channel": f"--fp8 --strategy channel {TEXT}",
    "static_nvfp4": f"--nvfp4 {TEXT}",
    "cache": f"--int4 --kv-cache fp8 {TEXT}",
}
MORE_CHOICES = {"first": "--keep-first 1", "mtp": "--ignore mtp mtp_layers layers.2"}

NO_FUSION = "--disable-shared-experts-fusion"
# What CI runs: every family, scheme and choice. With each, all that the account may say of vLLM and SGLang.
SAMPLE = {
    "arcee fp8 all": [],
    "deepseek_v2 int4 all": [],
    "deepseek_v3 tensor all": [],
    "deepseek_v3 int4 experts": [],
    "deepseek_v32 int4 all": [],
    "deepseek_v4 fp8 mtp": [],
    "deepseek_v4 int4 experts": [],
    "dots1 int4 all": [("sglang", None)],
    "ernie4_5 fp8 all": [],
    "ernie4_5_moe int8 all": [("sglang", None)],
    "exaone4 fp8 all": [],
    "exaone4_5 fp8 all": [],
    "exaone_moe fp8 all": [],
    "falcon_h1 fp8 all": [],
    "gemma fp8 all": [],
    "gemma2 int4 all": [],
    "gemma3 int4 all": [],
    "gemma3_text mxfp8 all": [("sglang", "--blackwell")],
    "gemma4 fp8 all": [],
    "gemma4_text int4 all": [],
    "gemma4_unified fp8 all": [],
    "glm int4 layer": [("sglang", None)],
    "glm4 int8 layer": [],
    "glm4_moe int4 experts": [("sglang", NO_FUSION)],
    "glm4_moe_lite fp8 mtp": [],
    "glm4v fp8 layer": [],
    "glm4v_moe fp8 all": [],
    "glm5_next fp8 all": [],
    "glm5_next int4 experts": [("vllm", None)],
    "glm_moe_dsa nvfp4 all": [],
    "glm_ocr fp8 mtp": [],
    "gpt_oss mxfp4 all": [],
    "gpt_oss mxfp4 layer": [("vllm", None), ("sglang", None)],
    "granite fp8 all": [],
    "granitemoe int4 all": [],
    "helium int4 all": [("sglang", None)],
    "hy_v3 fp8 all": [],
    "internvl channel layer": [],
    "joyai_llm_flash fp8 all": [("vllm", None)],
    "kimi_k2 mxfp4 all": [],
    "kimi_k25 int4 experts": [],
    "llama fp8 all": [],
    "llama cache all": [],
    "llama4 fp8 all": [],
    "llama4_text int4 experts": [("sglang", None)],
    "mimo fp8 mtp": [("sglang", None)],
    "mimo_v2_flash fp8 all": [],
    "minimax_m2 int4 layer": [],
    "minimax_m3_vl fp8 all": [("vllm", None)],
    "ministral fp8 all": [],
    "ministral3 fp8 all": [],
    "mistral fp8 layer": [],
    "mistral3 int4 layer": [],
    "mixtral int4 layer": [],
    "muse_glimmer fp8 all": [],
    "muse_glimmer_text int4 all": [("sglang", None)],
    "nemotron_h fp8 all": [],
    "olmo2 fp8 all": [],
    "olmo3 int4 all": [],
    "olmoe int4 all": [],
    "phi3 fp8 all": [],
    "qwen2 static_nvfp4 all": [],
    "qwen2_5_omni fp8 all": [],
    "qwen2_5_vl int4 layer": [],
    "qwen2_audio int4 layer": [],
    "qwen2_moe asymmetric all": [("sglang", None)],
    "qwen2_vl int4 layer": [],
    "qwen3 static_channel all": [],
    "qwen3_5 channel all": [],
    "qwen3_5_moe fp8 first": [],
    "qwen3_5_moe_text nvfp4 experts": [],
    "qwen3_5_nested int4 all": [("sglang", None)],
    "qwen3_5_text compressed all": [],
    "qwen3_asr int4 layer": [],
    "qwen3_moe static all": [],
    "qwen3_next fp8 experts": [("sglang", NO_FUSION)],
    "qwen3_next int4 mtp": [("sglang", None)],
    "qwen3_omni_moe int4 experts": [("sglang", None)],
    "qwen3_vl channel layer": [],
    "qwen3_vl_moe int4 experts": [],
    "qwen4_exp fp8 all": [],
    "step3p5 fp8 all": [("sglang", None)],
    "step3p7 fp8 all": [("sglang", None)],
    "seed_oss fp8 all": [],
    "smollm3 int4 layer": [("sglang", None)],
    "solar_open fp8 all": [],
    "youtu fp8 all": [],
}
# Model types that one of the three judges cannot build.
NOT_JUDGED = ["qwen4", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text", "qwen4_text"]
NOT_JUDGED += ["gemma4_unified_text"]
NOT_JUDGED += ["minimax_m3", "minimax_m3_vl_text"]
NOT_JUDGED += ["deepseek_ref"]


def cases():
    pairs = [(scheme, choice) for scheme in SCHEMES for choice in CHOICES]
    pairs += [(scheme, "all") for scheme in MORE_SCHEMES]
    pairs += [(scheme, choice) for scheme in ["int4", "fp8"] for choice in MORE_CHOICES]
    for family in FAMILIES:
        for scheme, choice in pairs:
            if family not in WITH_EXPERTS and (scheme == "mxfp4" or choice == "experts"):
                continue
            if (family == "gpt_oss" and scheme != "mxfp4") or (choice == "mtp" and family not in WITH_MTP):
                continue
            if (scheme, choice) == ("mxfp4", "layer") and re.match(
                "deepseek_v2|dots|ernie4_5_moe|exaone_moe|glm4v|glm5|kimi|llama4|mimo_v2|minimax_m3|nemo|step",
                family,
            ):
                continue  # No other layer has experts.
            yield f"{family} {scheme} {choice}"


def quantize(model, options):
    """The output and the account."""
    out, text = model.with_name("out"), model.with_name("text.jsonl")
    text.write_text(
        "".join(f"{[(7 * i * i + i + 13 * n) % 180 + 10 for i in range(32)]}\n" for n in range(4))
    )
    options = [text if word == "TEXT" else word for word in options.split()]
    return out, zoo_json("quantize", model, out, "--no-sync", *options)


def served(judges, model, options):
    """Insists that the judges bear the account out. Returns what it says of vLLM and SGLang."""
    out, account = quantize(model, options)
    limits = account["quantization"]["serving"]
    assert disagreements(judges, out, limits) == []
    for limit in limits:
        said = [limit["engine"], limit["reason"], limit["flag"] or limit["hardware"] or "do not load"]
        assert any(all(text.lower() in note.lower() for text in said) for note in account["notes"])
    return [(limit["engine"], cure_of(limit)) for limit in limits if limit["engine"] != "transformers"]


def test_the_sample_covers_every_family_scheme_and_choice():
    assert set(SAMPLE) <= set(cases())
    families, schemes, choices = map(set, zip(*map(str.split, SAMPLE), strict=True))
    assert (schemes, choices) == ({*SCHEMES, *MORE_SCHEMES}, {*CHOICES, *MORE_CHOICES})
    mappings = "".join(path.read_text() for path in ROOT.glob("mappings/*.zoo"))
    model_types = re.findall(r"\w+", " ".join(re.findall(r"^family (.*?)(?: for .*)?$", mappings, re.M)))
    assert families == set(FAMILIES) >= set(model_types) - set(NOT_JUDGED)


@pytest.mark.parametrize(
    "case", [case if case in SAMPLE else pytest.param(case, marks=pytest.mark.slow) for case in cases()]
)
def test_an_output_is_served_as_its_account_says(case, judges, tmp_path):
    family, scheme, choice = case.split()
    options = f"{(SCHEMES | MORE_SCHEMES)[scheme]} {(CHOICES | MORE_CHOICES)[choice]}"
    limits = served(judges, engine_model(family, tmp_path / "model"), options)
    assert limits == SAMPLE.get(case, limits)


def test_gpt_oss_is_sent_to_mxfp4_alone(judges, tmp_path):
    model, out = engine_model("gpt_oss", tmp_path / "model"), tmp_path / "out"
    done = refused("quantize", model, out, "--int4", output=out, saying="use --mxfp4")
    assert "--ignore" not in done.stderr
    assert served(judges, model, "--fp8 --ignore experts") == [("sglang", None)]


# Three heads of 64, as in SmolLM2, end within a block.
ODD_HEADS = dict(hidden_size=384, num_attention_heads=6, num_key_value_heads=3, head_dim=64)


def test_fp8_goes_by_channel_where_blocks_would_straddle(judges, tmp_path):
    assert served(judges, engine_model("llama", tmp_path / "model", **ODD_HEADS), "--fp8") == []
    assert read_hf(tmp_path / "out")["model.layers.0.self_attn.k_proj.weight_scale"].shape == (192, 1)


def test_blocks_that_straddle_are_reported_where_they_are_asked_for(judges, tmp_path):
    model = engine_model("qwen3", tmp_path / "model", **ODD_HEADS)
    assert served(judges, model, "--fp8 --strategy block") == [("vllm", None), ("sglang", None)]


def test_fp8_goes_by_channel_where_columns_end_within_a_block(tmp_path):
    model = engine_model("qwen3", tmp_path / "model", hidden_size=192)
    assert quantize(model, "--fp8")[1]["quantization"]["strategy"] == "channel"


def test_slimes_line_keeps_slimes_names_and_says_what_sglang_does_with_them(judges, tmp_path):
    model, out = engine_model("llama", tmp_path / "model"), tmp_path / "out"
    line = ["--model-dir", model, "--save-dir", out, "--strategy", "block", "--block-size", 128, 128]
    limits = zoo_json("quantize", *line)["quantization"]["serving"]
    assert "model.layers.0.mlp.up_proj.weight_scale_inv" in read_hf(out)
    assert [(limit["engine"], limit["flag"]) for limit in limits] == [("sglang", None)]
    assert disagreements(judges, out, limits) == []


@pytest.mark.parametrize(("group", "sizes"), [(32, [1, 2, 4]), (128, [1])])
def test_the_accounts_tp_sizes_are_those_that_load(group, sizes, judges, tmp_path):
    out, account = quantize(engine_model("qwen3", tmp_path / "model"), f"--int4 --group-size {group}")
    assert account["quantization"]["tp_sizes"] == sizes
    for engine in ["vllm", "sglang"]:
        assert judges.verdict(engine, out, "--tp", 2).startswith("PASS" if 2 in sizes else "FAIL")


def test_scales_that_are_not_shared_are_not_passed_off_as_one(judges, tmp_path):
    model = engine_model("kimi_k2", tmp_path / "model")
    assert served(judges, model, "--fp8 --strategy tensor --no-share-scales") == [("sglang", None)]


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "limits"), [("--fp8", [("sglang", NO_FUSION)]), ("--int4", [])])
def test_sglang_joins_deepseeks_shared_expert_to_256_routed_ones(scheme, limits, judges, tmp_path):
    sizes = dict(n_routed_experts=256, n_shared_experts=1, hidden_size=128, num_nextn_predict_layers=0)
    model = engine_model("deepseek_v3", tmp_path / "model", **sizes)
    assert served(judges, model, f"{scheme} --experts-only") == limits


@pytest.mark.parametrize("scheme", ["--int4", "--fp8"])
def test_plain_mtp_layers_load_when_grafted_onto_a_quantized_model(scheme, judges, tmp_path):
    model, bare, out = engine_model("glm4_moe", tmp_path / "model"), tmp_path / "bare", tmp_path / "grafted"
    zoo("merge", "mtp", "--strip", model, bare)
    zoo("merge", "mtp", quantize(bare, scheme)[0], model, out)
    assert read_hf(out)["model.layers.2.self_attn.q_proj.weight"].dtype == torch.bfloat16
    assert disagreements(judges, out, []) == []
    # Nothing stays behind that would skip quantized layers in their place.
    zoo("merge", "mtp", "--strip", out, tmp_path / "again")
    assert "model.decoder" in (out / "config.json").read_text()
    assert "model.decoder" not in (tmp_path / "again" / "config.json").read_text()


def test_a_graft_that_no_skip_list_can_describe_gets_a_warning(tmp_path):
    model, bare = engine_model("qwen3_next", tmp_path / "model"), tmp_path / "bare"
    zoo("merge", "mtp", "--strip", model, bare)
    account = zoo_json("merge", "mtp", quantize(bare, "--int4")[0], model, tmp_path / "grafted")
    assert "SGLang will take mtp.layers.0.mlp" in account["warnings"][0]


UP, GATE = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("up", "gate"))
DAMAGE = {
    "unfilled": lambda tensors: {name: t for name, t in tensors.items() if name != f"{UP}_scale"},
    "unread|exception": lambda tensors: tensors | {"model.layers.1.extra.weight": torch.ones(4)},
    "differ": lambda tensors: tensors | {UP: tensors[GATE], GATE: tensors[UP]},
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_each_judge_fails_a_damaged_output(fault, judges, tmp_path):
    out, _ = quantize(engine_model("qwen3", tmp_path / "model"), "--fp8 --strategy channel")
    zoo("dequantize", out, plain := tmp_path / "plain")
    damaged = write_hf(copy_of(out, tmp_path / "damaged"), DAMAGE[fault](read_hf(out)))
    for engine, options in [("vllm", ["--zoo", ZOO]), ("sglang", []), ("transformers", [])]:
        assert judges.verdict(engine, out, "--reference", plain, *options).startswith("PASS")
        verdict = judges.verdict(engine, damaged, "--reference", plain, *options)
        assert verdict.startswith("FAIL") and re.search(fault, verdict.partition("{")[2]), verdict


@pytest.mark.parametrize("scheme", ["--int4", "--fp8"])
def test_each_judge_fails_a_skip_list_that_lacks_a_layer(scheme, judges, tmp_path):
    out, _ = quantize(engine_model("qwen3", tmp_path / "model"), f"{scheme} --ignore layers.1")
    zoo("dequantize", out, plain := tmp_path / "plain")
    block = json.loads((out / "config.json").read_text())["quantization_config"]
    short = {key: ["lm_head"] for key, value in block.items() if key.startswith(("ignore", "modules_"))}
    with_config(out, quantization_config=block | short)
    for engine in ["vllm", "sglang", "transformers"]:
        assert judges.verdict(engine, out, "--reference", plain).startswith("FAIL")


def own_mapping(folder, line):
    (folder / "own.zoo").write_text(f"zoo 1\nfamily qwen3 for megatron\ninclude qwen3\nlet loaders.{line}\n")
    return folder / "own.zoo"


def test_a_mapping_states_its_own_limits_names_and_plain_modules(tmp_path):
    lines = [
        'limit_mine = ["vllm", "int8|int4 !asymmetric plain:o_proj", "stumbles", "--careful"]',
        'limit_not_mine = ["sglang", "int4 quantized:o_proj", "falls"]',
        'keep_mine = ["o_proj", "int4", "it is small"]',
        'engine_names = ["sglang self_attn attention"]',
    ]
    mapping = own_mapping(tmp_path, "\nlet loaders.".join(lines))
    out, account = quantize(engine_model("qwen3", tmp_path / "model"), f"--int4 --mapping {mapping}")
    limit = dict(engine="vllm", draft_only=False, flag="--careful", hardware=None, reason="stumbles")
    assert account["quantization"]["serving"] == [limit]
    assert any(note.startswith("kept plain, as it is small") for note in account["notes"])
    skipped = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"model.layers.0.self_attn.o_proj", "model.layers.0.attention.o_proj"} <= set(skipped)


@pytest.mark.parametrize(
    ("line", "saying"),
    [
        ('limit_x = ["tgi", "int4", "falls"]', "is no engine"),
        ('limit_x = ["vllm", "int5", "falls"]', "is no condition"),
        ('limit_x = ["vllm", "int4|", "falls"]', "is no condition"),
        ('limit_x = ["vllm", "int4"]', "loaders.limit_x"),
        ('keep_x = ["o_proj"]', "loaders.keep_x"),
        ('keep_x = ["k_proj", "int4", "it is small"]', "one fused module"),
        ('engine_names = ["vllm"]', "engine_names"),
    ],
)
def test_a_malformed_rule_is_refused(line, saying, tmp_path):
    model, out = engine_model("qwen3", tmp_path / "model"), tmp_path / "out"
    refused(
        "quantize", model, out, "--int4", "--mapping", own_mapping(tmp_path, line), output=out, saying=saying
    )
