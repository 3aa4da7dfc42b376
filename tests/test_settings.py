"""Each setting of a config, a run or a launch script is understood, harmless, or named to the user."""

import json
import re
import shutil
import sys

import pytest
import torch
import yaml

from saved_args import PARSER, as_trained, read_args, with_args, write_args
from support import (
    FIXTURES,
    JUDGE,
    assert_same,
    copy_of,
    read_hf,
    refused,
    tiny,
    weights_dir,
    write_hf,
    zoo,
    zoo_json,
)
from verifying import OTHERS_CHECKPOINTS, to_dist, verify

sys.path.append(str(JUDGE))
from tiny_families import FAMILIES  # noqa: E402

DENSE = FIXTURES / "megatron" / "qwen3-tp2-pp2"
MOE = FIXTURES / "megatron" / "qwen3-moe-tp2-ep2"
LATENT = FIXTURES / "megatron" / "deepseek-v3-mtp-pp2-ep2"
LEGACY = FIXTURES / "megatron" / "qwen2-legacy-tp2-pp2"
BRIDGE = FIXTURES / "bridge" / "qwen3"


def export(run, origin, out, *options):
    return ["convert", "dist-to-hf", run, out, "--origin", origin, "--no-sync", *options]


def rope(kind, **more):
    return dict(rope_parameters=dict(rope_type=kind, rope_theta=10000.0, **more))


def windows(layers):
    return dict(use_sliding_window=True, sliding_window=5, layer_types=["sliding_attention"] * layers)


@pytest.mark.parametrize(
    "fixture, change, setting, values",
    [
        (MOE, dict(norm_topk_prob=False), "moe_router_pre_softmax", ("false", "true")),
        (LATENT, dict(norm_topk_prob=False), "router_weights", ('"Megatron\'s own"', '"raw"')),
        (LATENT, dict(routed_scaling_factor=1.5), "moe_router_topk_scaling_factor", ("2.5", "1.5")),
        (LATENT, dict(topk_group=3), "moe_router_group_topk", ("2", "3")),
        (LATENT, dict(rope_interleave=False), "rope_interleave", ('"neighbours"', '"halves"')),
        (DENSE, windows(4), "window_size", ("not set", '"4,0"')),
        (LEGACY, windows(4), "window_size", ("not set", '"4,0"')),
        (DENSE, rope("linear", factor=2), "rotary_seq_len_interpolation_factor", ("1", "2")),
        (DENSE, rope("dynamic", factor=2), "rope_scaling", ('"none"', '"dynamic 2"')),
        (DENSE, dict(hidden_act="gelu"), "swiglu", ("true", "false")),
    ],
)
def test_an_origin_of_another_model_stops_the_export_until_it_is_accepted(
    fixture, change, setting, values, tmp_path
):
    origin, out = copy_of(fixture / "hf", tmp_path / "origin", **change), tmp_path / "out"
    command = export(fixture / "megatron", origin, out)
    both = f"({setting}) is {values[0]} in the checkpoint and {values[1]} by config.json"
    refused(*command, output=out, saying=[both, f"--accept {setting}"])
    refused(*command, "--accept", "norm_epsilon", output=out, saying=both)
    verify(fixture / "megatron", "--origin", origin, passes=False)

    account = zoo_json(*command, "--accept", setting)
    assert any(both in warning for warning in account["warnings"])
    assert (out / "config.json").read_bytes() == (origin / "config.json").read_bytes()
    # No argument makes Megatron's pass rotate halves in latent attention.
    zoo(*account["next"].split()[1:], status=1 if setting == "rope_interleave" else 0)


@pytest.mark.parametrize(
    "change, setting",
    [
        (dict(layernorm_zero_centered_gamma=True), "apply_layernorm_1p"),
        (dict(rotary_interleaved=True), "rotary_interleaved"),
        (dict(use_mup=True), "use_mup"),
        (dict(softmax_scale=1.0), "query_pre_attn_scalar"),
        (dict(attn_logit_softcapping=30.0), "attn_logit_softcapping"),
    ],
)
def test_a_run_of_another_model_stops_the_export(change, setting, tmp_path):
    run, out = with_args(DENSE / "megatron", tmp_path / "run", **change), tmp_path / "out"
    refused(*export(run, DENSE / "hf", out), output=out, saying=f"({setting})")


def test_zoos_own_checkpoint_is_held_against_another_origin(tmp_path):
    dist, out = to_dist(MOE / "hf", tmp_path / "dist", "--trainer=megatron"), tmp_path / "out"
    origin = copy_of(MOE / "hf", tmp_path / "origin", norm_topk_prob=False)
    refused(*export(dist, origin, out), output=out, saying="moe_router_pre_softmax")

    # No flag of Megatron's tells these two apart.
    first, second = (copy_of(DENSE / "hf", tmp_path / f"{n}", **rope("dynamic", factor=n)) for n in (2, 3))
    dist = to_dist(first, tmp_path / "dynamic")
    refused(*export(dist, second, out), output=out, saying=["dynamic 2", "dynamic 3"])
    assert zoo_json(*export(dist, first, out))["warnings"] == []


def test_what_a_run_could_not_state_gets_a_note_and_is_compared_where_it_could(tmp_path):
    yarn = rope("yarn", factor=4.0, original_max_position_embeddings=4096, beta_fast=1, beta_slow=1)
    model, out = copy_of(tiny("deepseek_v3"), tmp_path / "hf", **yarn), tmp_path / "out"
    run = as_trained(model, tmp_path / "run", "--trainer=megatron")
    assert "beta_fast" in " ".join(zoo_json(*export(run, model, out, "--dry-run"))["notes"])
    agreeing = with_args(run, tmp_path / "agreeing", beta_fast=1)
    assert "beta_fast" not in zoo(*export(agreeing, model, out, "--dry-run")).stdout
    other = with_args(run, tmp_path / "other", beta_fast=32)
    refused(*export(other, model, out), output=out, saying="(beta_fast) is 32 in the checkpoint and 1")

    flags = zoo_json("args", model)["words"]
    zoo("args", model, "--check", "--", *flags, "--beta-fast", 1)
    assert "calls for 1" in zoo("args", model, "--check", "--", *flags, "--beta-fast", 77, status=1).stdout


def test_an_unknown_argument_is_named_unless_it_is_at_its_default(tmp_path):
    def warnings(name, **change):
        run = with_args(DENSE / "megatron", tmp_path / name, **change)
        return zoo_json(*export(run, DENSE / "hf", tmp_path / "out", "--dry-run"))["warnings"]

    assert PARSER["defaults"]["mtp_hsm"] is False
    assert warnings("usual", mtp_hsm=False, next_years_switch=False, lr=3.0, rollout_batch_size=8) == []
    [warning] = warnings("new", mtp_hsm=True, next_years_factor=0.5, spec=["my.layers", "build"])
    assert all(text in warning for text in ("mtp_hsm = true", "next_years_factor = 0.5", "my.layers"))


def with_run_config(to, change):
    """Bridge's checkpoint, with `change` applied to the model of its run_config.yaml."""
    path = weights_dir(shutil.copytree(BRIDGE / "megatron", to)) / "run_config.yaml"
    content = yaml.safe_load(path.read_text())
    change(content["model"])
    path.write_text(yaml.safe_dump(content))
    return to


def as_before_0_8(model):
    """Earlier versions have no `transformer` section, and name functions by their path."""
    model |= model.pop("transformer") | {"activation_func": {"_target_": "torch.nn.functional.silu"}}


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    "field, value, saying",
    [
        ("rotary_base", 5000000, "(rotary_base) is 5000000 in the checkpoint and 10000"),
        ("layernorm_epsilon", 1e-5, "(norm_epsilon)"),
        ("gated_linear_unit", False, "(swiglu)"),
        ("rope_scaling", True, "(use_rope_scaling)"),
        ("window_size", [7, 0], "(window_size)"),
        ("share_embeddings_and_output_weights", True, "(untie_embeddings_and_output_weights)"),
    ],
)
def test_run_config_is_compared(field, value, saying, flat, tmp_path):
    def change(model):
        if flat:
            as_before_0_8(model)
        (model if field in model else model["transformer"])[field] = value

    run, out = with_run_config(tmp_path / "run", change), tmp_path / "out"
    refused(*export(run, BRIDGE / "hf", out), output=out, saying=saying)
    verify(BRIDGE / "hf", run, passes=False)


def test_run_config_in_both_forms_and_with_an_unknown_field(tmp_path):
    for run in (BRIDGE / "megatron", with_run_config(tmp_path / "flat", as_before_0_8)):
        assert zoo_json(*export(run, BRIDGE / "hf", tmp_path / "out", "-f"))["warnings"] == []
        verify(BRIDGE / "hf", run)
    run = with_run_config(tmp_path / "new", lambda model: model["transformer"].update(new_scale=3))
    [warning] = zoo_json(*export(run, BRIDGE / "hf", tmp_path / "out", "-f"))["warnings"]
    assert "run_config.yaml" in warning and "new_scale = 3" in warning
    (weights_dir(run) / "run_config.yaml").write_text("model: [")
    refused(*export(run, BRIDGE / "hf", tmp_path / "x"), output=tmp_path / "x", saying="run_config.yaml")


def test_rows_that_bridge_trained_are_not_cut_unasked(tmp_path):
    origin, out = copy_of(BRIDGE / "hf", tmp_path / "origin", vocab_size=92), tmp_path / "out"
    write_hf(origin, {name: t[:92] if len(t) == 100 else t for name, t in read_hf(origin).items()})
    command = export(BRIDGE / "megatron", origin, out)
    refused(*command, output=out, saying=["is 100 in the checkpoint and 92", "--vocab-size 100"])
    zoo(*command, "--vocab-size", 100)
    assert_same(read_hf(out), read_hf(BRIDGE / "hf"))
    zoo(*command, "--accept", "vocab_size", "--force")
    assert_same(read_hf(out), read_hf(origin))


def interleaved(tensors, module, block, ranks):
    """The gate and up that a checkpoint seems to hold, where each rank had them in turns."""
    changed = {}
    for name in (name for name in tensors if re.search(rf"\.{module}\.(\d+\.)?gate_proj", name)):
        names = [name, name.replace("gate_proj", "up_proj")]
        halves = []
        for gate, up in zip(*(tensors[name].chunk(ranks) for name in names), strict=True):
            turns = [rows for pair in zip(gate.split(block), up.split(block), strict=True) for rows in pair]
            halves.append(torch.cat(turns).chunk(2))
        changed |= {
            name: torch.cat(parts) for name, parts in zip(names, zip(*halves, strict=True), strict=True)
        }
    assert changed
    return tensors | changed


@pytest.mark.parametrize("ranks", [1, 2])
def test_interleaved_gate_and_up_rows_are_put_in_order_by_megatrons_version(ranks, tmp_path):
    model, out = tiny("deepseek_v3"), tmp_path / "out"
    saved = interleaved(interleaved(read_hf(model), "experts", 2, ranks), "shared_experts", 3, 2)
    scrambled = as_trained(
        write_hf(copy_of(model, tmp_path / "s"), saved), tmp_path / "a", "--trainer=megatron"
    )
    plain = as_trained(model, tmp_path / "b", "--trainer=megatron")
    in_0_21 = read_args(plain) | dict(
        moe_mlp_glu_interleave_size=2,
        expert_tensor_parallel_size=ranks,
        moe_shared_expert_glu_interleave_size=3,
        use_grouped_gemm_for_shared_expert=True,
        tensor_model_parallel_size=2,
    )
    oldest = read_args(LATENT / "megatron").keys() | {"use_grouped_gemm_for_shared_expert"}
    in_a_fork = {key: value for key, value in in_0_21.items() if key in oldest or "glu_interleave" in key}
    in_0_19 = in_a_fork | dict(
        use_transformer_engine_op_fuser=True, moe_paged_stash=False, mlp_chunks_for_training=1
    )

    for run, args, options in [
        (plain, in_0_21, []),
        (scrambled, in_0_19, []),
        (plain, in_a_fork, ["--glu-rows", "plain"]),
        (scrambled, in_a_fork, ["--glu-rows", "interleaved"]),
    ]:
        account = zoo_json(*export(write_args(run, args), model, out, "--force", *options))
        assert_same(read_hf(out), read_hf(model))
        zoo(*account["next"].split()[1:])
    refused(*export(scrambled, model, tmp_path / "x"), output=tmp_path / "x", saying="--glu-rows")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("keys", ["stacked", "per-layer"])
def test_the_saved_args_ask_for_the_layer_keys_that_were_written(family, keys, tmp_path):
    dist = to_dist(tiny(family), tmp_path / "dist", "--trainer=slime", "--layer-keys", keys)
    assert isinstance(read_args(dist).get("moe_layer_freq"), list) == (keys == "per-layer")
    verify(dist, "--strict")


def test_a_checkpoint_with_few_args_says_that_they_confirm_little(tmp_path):
    folder = FIXTURES / "native" / "deepseek_v3"
    notes = zoo_json(*export(folder / "megatron", folder / "hf", tmp_path / "out"))["notes"]
    assert any("cannot confirm" in note for note in notes)


@pytest.mark.parametrize(
    "more",
    [
        "--use-mup",
        "--enable-mhc-connections",
        "--hybrid-layer-pattern M*M*",
        "--beta-fast 77",
        "--moe-mlp-glu-interleave-size 32",
        "--rotary-base 5",
    ],
)
def test_a_flag_of_another_model_fails_until_it_is_accepted(more, tmp_path):
    flags, flag = [*zoo_json("args", MOE / "hf")["words"], *more.split()], more.split()[0]
    checked = zoo_json("args", MOE / "hf", "--check", "--", *flags, status=1)
    assert [one["flag"] for one in checked["disagreements"]] == [flag]
    command = ["convert", "hf-to-dist", MOE / "hf", tmp_path / "dist", "--dry-run"]
    refused(*command, "--", *flags, output=tmp_path / "dist", saying=[flag, "--accept"])
    [warning] = zoo_json(*command, "--accept", flag[2:], "--", *flags)["warnings"]
    assert flag in warning
    zoo("args", MOE / "hf", "--check", "--accept", flag[2:].replace("-", "_"), "--", *flags)


def test_an_accepted_name_that_is_no_setting_is_refused(tmp_path):
    hf, words = MOE / "hf", zoo_json("args", MOE / "hf")["words"]
    accept = ["--accept", "rotary_bsae,rotary-base,num_moe_experts,beta_fast,vocab_size"]
    for command in [
        ["convert", "dist-to-hf", MOE / "megatron", tmp_path / "out", "--origin", hf, "--dry-run", *accept],
        ["convert", "hf-to-dist", hf, tmp_path / "out", "--dry-run", *accept, "--", *words],
        ["args", hf, "--check", *accept, "--", *words],
        ["verify", hf, MOE / "megatron", "--weights-only", *accept],
    ]:
        refused(*command, output=tmp_path / "out", saying="no setting that zoo knows: rotary_bsae\n")


def test_an_unknown_flag_is_named():
    check = ["args", MOE / "hf", "--check", "--", *zoo_json("args", MOE / "hf")["words"]]
    usual = "--lr 1e-6 --no-bias-gelu-fusion --recompute-granularity full --sglang-mem-fraction-static 0.7"
    assert zoo(*check, *usual.split()).stderr == ""
    said = zoo(*check, "--rotary-bse", 5, "--mtp-hsm", "--spec", "my.layers", "build").stderr
    assert all(text in said for text in ("--rotary-bse = 5", "--mtp-hsm", "my.layers"))


@pytest.mark.parametrize(
    "key, value",
    [
        ("rms_norm_eps", "1e-6 --save /x"),
        ("rms_norm_eps", None),
        ("hidden_act", "silu; reboot"),
        ("rope_parameters", {"rope_type": "yarn", "truncate": None}),
        ("tie_word_embeddings", "false"),
        ("vocab_size", [2]),
        ("num_attention_heads", 2.5),
        ("rope_parameters", {"rope_theta": None}),
        ("rope_parameters", {"rope_theta": "1e6"}),
        ("num_key_value_heads", 4),
        ("layer_types", ["sliding_attention"]),
    ],
)
def test_an_error_about_a_config_names_its_key(key, value, tmp_path):
    model = copy_of(DENSE / "hf", tmp_path / "hf", use_sliding_window=True, sliding_window=4, **{key: value})
    for command in (["args", model], ["convert", "hf-to-dist", model, tmp_path / "x", "--trainer=slime"]):
        done = refused(*command, output=tmp_path / "x", saying=["config.json", key])
        assert ".zoo" not in done.stderr and done.stdout == ""


def test_a_mapping_of_ones_own_puts_no_shell_words_into_the_flags(tmp_path):
    (tmp_path / "okapi.zoo").write_text(
        "zoo 1\nfamily okapi for megatron\ninclude decoder\nflag --a = config.a"
    )
    model = copy_of(tiny("llama"), tmp_path / "hf", model_type="okapi", a="1 --save /x")
    assert "no plain word" in zoo("args", model, "--mapping", tmp_path / "okapi.zoo", status=2).stderr


def test_an_unknown_key_of_a_config_is_named_by_every_command(tmp_path):
    more = dict(residual_gain=0.2, routed_scaling_factor=2.5, rope_theta=5e5, an_idle_switch=False)
    model = copy_of(DENSE / "hf", tmp_path / "hf", **more)
    for command in (
        ["args", model],
        ["inspect", model],
        ["inspect", model / "config.json"],
        ["digest", model],
        ["convert", "hf-to-dist", model, tmp_path / "out", "--dry-run"],
        ["quantize", model, tmp_path / "out", "--fp8", "--dry-run"],
        ["convert", "dist-to-hf", DENSE / "megatron", tmp_path / "out", "--origin", model, "--dry-run"],
        ["verify", model],
    ):
        done = zoo(*command)
        said = done.stdout + done.stderr
        assert "residual_gain = 0.2, routed_scaling_factor = 2.5" in said and "idle" not in said, command
        assert "both rope_parameters.rope_theta = 10000.0 and rope_theta = 500000.0" in said, command


def test_an_unknown_switch_that_is_off_is_not_taken_for_the_other_sides_default(tmp_path):
    model = DENSE / "hf"
    bidirectional = copy_of(model, tmp_path / "bidirectional", is_causal=False)
    assert "is_causal = false" in zoo("args", bidirectional).stderr
    verify(model, bidirectional, "--weights-only", passes=False)
    report = verify(model, copy_of(model, tmp_path / "new", use_rope=False), "--strict", passes=False)
    assert "use_rope" in report["not_proved"][0]["why"]
    verify(model, copy_of(model, tmp_path / "usual", mlp_bias=False, use_mrope=False), "--strict")


def test_0_and_1_stand_for_false_and_true(tmp_path):
    model = copy_of(DENSE / "hf", tmp_path / "hf", tie_word_embeddings=0, attention_bias=0)
    assert zoo("args", model).stdout == zoo("args", DENSE / "hf").stdout
    assert zoo_json("verify", model, DENSE / "hf", "--exact")["verdict"] == "PASS"


def test_code_that_is_not_megatrons_is_named_and_a_hybrid_model_refused(tmp_path):
    own = dict(_target_="my.Model", transformer_layer_spec={"_target_": "my.spec"})
    run, out = with_run_config(tmp_path / "own", lambda model: model.update(own)), tmp_path / "out"
    [warning] = zoo_json(*export(run, BRIDGE / "hf", out, "--dry-run"))["warnings"]
    assert "my.Model" in warning and "my.spec" in warning
    run = with_run_config(tmp_path / "hybrid", lambda model: model.update(hybrid_layer_pattern="*-*-"))
    refused(*export(run, BRIDGE / "hf", out), output=out, saying="HybridModel")


def test_a_run_with_fewer_tokens_or_a_fixed_indexer_gets_a_note(tmp_path):
    run, out = with_args(DENSE / "megatron", tmp_path / "run", vocab_size=190), tmp_path / "out"
    assert (
        "had 190 tokens, and the config has 200" in zoo(*export(run, DENSE / "hf", out, "--dry-run")).stdout
    )
    sparse = FIXTURES / "slime" / "glm_moe_dsa"
    assert "index_topk" in zoo(*export(sparse / "megatron", sparse / "hf", out, "--dry-run")).stdout
    usual = copy_of(sparse / "hf", tmp_path / "usual", index_topk=2048)
    assert "index_topk" not in zoo(*export(sparse / "megatron", usual, out, "--dry-run")).stdout


def test_mistral_with_layer_types_has_its_window_only_in_those_layers(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    flags = zoo_json("args", copy_of(tiny("mistral"), tmp_path / "hf", sliding_window=5, layer_types=kinds))[
        "flags"
    ]
    assert (flags["--window-size"], flags["--window-attn-skip-freq"]) == ("4,0", [1, 0, 1, 0])


def test_gpt_oss_with_another_slope_is_not_written_for_megatron(tmp_path):
    model, out = copy_of(tiny("gpt_oss"), tmp_path / "hf", swiglu_alpha=1.0), tmp_path / "dist"
    refused("convert", "hf-to-dist", model, out, output=out, saying="swiglu_alpha is 1")


@pytest.mark.parametrize("run", OTHERS_CHECKPOINTS, ids=lambda run: run.parent.name)
def test_real_runs_get_no_warning(run, tmp_path):
    command = "paddle-to-hf" if run.name == "paddle" else "dist-to-hf"
    options = ["--origin", run.parent / "hf", "--add-missing", "--dry-run"]
    assert zoo_json("convert", command, run, tmp_path / "out", *options)["warnings"] == []
    if (run.parent / "flags.txt").exists():
        flags = (run.parent / "flags.txt").read_text().split()
        assert zoo_json("args", run.parent / "hf", "--check", "--", *flags)["warnings"] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_what_transformers_saves_gets_no_warning(family):
    assert zoo_json("args", tiny(family))["warnings"] == []


def test_published_configs_get_no_warning(published_configs):
    faulty = {
        "aic.nvidia--GLM-5.3-NVFP4.json": "indexer_types",
        "infersim.deepseek_v3.json": "n_routed_experts",
    }
    known = {model["model_type"] for model in zoo_json("models")}
    paths = [
        p for p in published_configs.rglob("*.json") if json.loads(p.read_text()).get("model_type") in known
    ]
    assert len(paths) > 12
    for path in paths:
        if path.name in faulty:
            said = zoo("args", path, status=2).stderr
            assert faulty[path.name] in said and ".zoo" not in said
        else:
            assert zoo_json("args", path)["warnings"] == [], path
