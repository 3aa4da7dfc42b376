"""The Megatron pass goes by Megatron's arguments and rules, so that a wrong mapping cannot pass `verify`."""

import json
import random
import shutil

import pytest
import torch

from mutations import Mutation, contents, mutations, outcome, without_key
from support import FIXTURES, copy_of, judge, tiny, usual_tp, weights_dir
from test_golden import TARGETS
from test_legacy import FILE, load, megatron_ranks
from verifying import to_dist, verify

slow = pytest.mark.slow
LEGACY = ["--format=legacy", "--tp=2"]
MEGATRON, SLIME = ["--trainer=megatron"], ["--trainer=slime"]
PAIRS = [(family, it) for family, targets in TARGETS.items() for it in targets if it in ("megatron", "slime")]


def faults(report):
    """Everything that a report holds against the checkpoints, as one text."""
    divergence = (report["forward"] or {}).get("first_divergent_stage")
    return json.dumps([report["problems"], report["settings"], divergence])


def not_proved(report):
    return {entry["what"] for entry in report["not_proved"]}


@pytest.mark.parametrize(("family", "trainer"), PAIRS)
def test_every_right_conversion_passes(family, trainer, tmp_path):
    hf = tiny(family)
    experts = ["--ep=2"] * ("experts" in (hf / "config.json").read_text())
    for name, layout in dict(
        dist=[], ranks=["--format=legacy", f"--tp={usual_tp(family)}", "--pp=2", *experts]
    ).items():
        dist = to_dist(hf, tmp_path / name, "--trainer", trainer, "--vision", *layout)
        report = verify(hf, dist, "--trainer", trainer, "--seq-len", 12)
        assert not_proved(report) <= {"the vision tower", "the audio section", "what a training run computes"}
        assert report["forward"]


def flag(family, line):
    return Mutation(family, f"flag {line}")


def rule(file, old, new):
    return Mutation(file, new, old)


# The family, the layout, the mistake, and what the report must name.
WRONG = {
    "gate and up cut as one": (
        "qwen3",
        LEGACY,
        rule("decoder", "[gate:F @tp + up:F @tp, H]", "[(gate:F + up:F) @tp, H]"),
        "layer 0",
    ),
    "linear_proj cut by rows": (
        "qwen3",
        LEGACY,
        rule("decoder", "[H, Width @tp]", "[H @tp, Width]"),
        "self_attention.linear_proj.weight",
    ),
    "a whole embedding on each rank": (
        "qwen3",
        LEGACY,
        rule("decoder", "word_embeddings.weight [V @vocab", "word_embeddings.weight [V"),
        "word_embeddings.weight",
    ),
    "experts cut by TP": (
        "qwen3_moe",
        [*LEGACY, "--etp=1"],
        rule("moe", "[E @ep, H, X @etp]", "[E @ep, H, X @tp]"),
        "experts.linear_fc2.weight",
    ),
    "experts' gate and up cut as one": (
        "qwen3_moe",
        LEGACY,
        rule("moe", "gate:X @etp + up:X @etp", "(gate:X + up:X) @etp"),
        "layer 0",
    ),
    "a whole part of Gated DeltaNet": (
        "qwen3_next",
        [*LEGACY, *MEGATRON],
        rule("qwen3_next", "in_proj.weight.beta [N*M @tp", "in_proj.weight.beta [N*M"),
        "in_proj.weight",
    ),
    "a down projection cut": (
        "deepseek_v3",
        LEGACY,
        rule("latent_attention", "linear_q_down_proj.weight [Q, H]", "linear_q_down_proj.weight [Q @tp, H]"),
        "linear_q_down_proj.weight",
    ),
    "whole sinks": ("gpt_oss", LEGACY, rule("gpt_oss", "[heads @tp]", "[heads]"), "softmax_offset"),
    "slime's norm cut": (
        "minimax_m2",
        [*LEGACY, *SLIME],
        rule("minimax_m2", "norm q_norm.weight [G*R*D]", "norm q_norm.weight [G*R*D @tp]"),
        "q_norm.weight",
    ),
    "experts not grouped": (
        "qwen3_moe",
        LEGACY,
        flag("qwen3_moe", "--moe-grouped-gemm = false"),
        "local_experts",
    ),
    "q_norm": (
        "qwen3",
        [],
        rule("decoder", "<=> q_layernorm.weight", "<=> q_norm.weight"),
        "q_layernorm.weight; and no module reads decoder.layers.self_attention.q_norm",
    ),
    "a norm that is not fused": (
        "llama",
        [],
        rule(
            "decoder",
            "mlp.linear_fc1.layer_norm_weight [H] or pre_mlp_layernorm.weight",
            "pre_mlp_layernorm.weight [H]",
        ),
        "linear_fc1.layer_norm_weight",
    ),
    "no _extra_state": (
        "llama",
        [],
        rule("decoder", "linear down_proj", "param down_proj"),
        "linear_fc2._extra",
    ),
    "no _extra_state in a rank": (
        "llama",
        LEGACY,
        rule("decoder", "linear down_proj", "param down_proj"),
        "linear_fc2._extra",
    ),
    "no --qk-layernorm": ("qwen3", [], flag("qwen3", "--qk-layernorm = false"), "q_layernorm.weight"),
    "no --add-qkv-bias": ("qwen2", [], flag("qwen2", "--add-qkv-bias = false"), "linear_qkv.bias"),
    "no --disable-bias-linear": (
        "llama",
        [],
        flag("llama", "--disable-bias-linear = false"),
        "linear_proj.bias",
    ),
    "no --normalization": ("llama", [], flag("llama", "--normalization = null"), "LayerNorm"),
    "no --swiglu": ("llama", [], flag("llama", "--swiglu = false"), "swiglu"),
    "a tied head": (
        "llama",
        [],
        flag("llama", "--untie-embeddings-and-output-weights = false"),
        "output_layer",
    ),
    "a doubled --ffn-hidden-size": (
        "qwen3",
        [],
        flag("qwen3", "--ffn-hidden-size = 2 * F"),
        "linear_fc1.weight",
    ),
    "no shared gate": (
        "qwen2_moe",
        MEGATRON,
        flag("qwen2_moe", "--moe-shared-expert-gate = false"),
        "gate_weight",
    ),
    "experts everywhere": (
        "deepseek_v3",
        [],
        flag("deepseek_v3", "--moe-layer-freq = 1"),
        "layers.0.mlp.router",
    ),
    "no MTP": ("mimo", [], flag("mimo", "--mtp-num-layers = null"), "mtp.layers.0"),
    "no spec": ("glm4", [], flag("glm4", "--spec = null"), "post_mlp_layernorm"),
    "a window that no token fills": (
        "llama",
        [],
        flag("llama", '--window-size = "4095,0"'),
        "sliding_window",
    ),
    "default rope_theta": (
        "qwen3",
        [],
        Mutation("qwen3", "default rope_theta = 1_000_000", without="rope_theta"),
        "rope_theta",
    ),
    "default index_topk": (
        "deepseek_v32",
        MEGATRON,
        Mutation("deepseek_v32", "default index_topk = 1024", without="index_topk"),
        "index_topk",
    ),
}


def written_wrongly(case, tmp_path):
    family, layout, mutation, _ = WRONG[case]
    hf, mapping = tiny(family), mutation.write(family, tmp_path / "mappings")
    if mutation.without:
        hf = without_key(hf, tmp_path / "hf", mutation.without)
    return hf, to_dist(hf, tmp_path / "dist", *layout, *mapping), mapping


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_mapping_fails_and_the_fault_is_named(case, tmp_path):
    hf, dist, mapping = written_wrongly(case, tmp_path)
    report = verify(hf, dist, "--seq-len", 12, *mapping, passes=False)
    assert WRONG[case][-1] in faults(report)
    assert report["weights"]["differing"] == []


@pytest.mark.parametrize("case", ["q_norm", "linear_proj cut by rows", "default rope_theta"])
def test_wrong_keys_and_flags_need_no_pass_and_no_original(case, tmp_path):
    hf, dist, mapping = written_wrongly(case, tmp_path)
    assert WRONG[case][-1] in faults(verify(dist, *mapping, passes=False))
    assert WRONG[case][-1] in faults(verify(hf, dist, "--weights-only", *mapping, passes=False))


@pytest.mark.parametrize(
    "case", ["gate and up cut as one", "q_norm", "no --qk-layernorm", "no --add-qkv-bias"]
)
def test_the_built_in_mapping_does_not_make_up_for_what_a_wrong_one_wrote(case, tmp_path):
    hf, dist, _ = written_wrongly(case, tmp_path)
    verify(hf, dist, "--seq-len", 12, passes=False)


@pytest.mark.parametrize("case", ["q_norm", pytest.param("no _extra_state", marks=slow)])
def test_megatron_core_cannot_load_those_either(case, tmp_path):
    hf, dist, _ = written_wrongly(case, tmp_path)
    judge(hf, dist, passes=False)


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("qwen3_next", dict(tp=2, ep=2), []),
        pytest.param("deepseek_v3", dict(tp=2), ["--local-names"], marks=slow),
        pytest.param("qwen3_next", dict(tp=2), ["--local-names"], marks=slow),
        pytest.param("gpt_oss", dict(tp=2, ep=2, etp=1), [], marks=slow),
        pytest.param("ernie4_5", dict(tp=2, pp=2, virtual=2), [], marks=slow),
    ],
)
def test_the_ranks_that_megatron_core_cuts_are_joined(family, sizes, options, tmp_path):
    hf, ranks = megatron_ranks(tmp_path, family, {}, sizes, *options)
    assert verify(hf, ranks, "--seq-len", 12)["forward"]


def test_a_runs_own_args_decide_its_blocks(tmp_path):
    fixture = FIXTURES / "megatron" / "qwen2-legacy-tp2-pp2"
    ranks = shutil.copytree(fixture / "megatron", tmp_path / "ranks")
    for path in weights_dir(ranks).glob(f"*/{FILE}"):
        saved = load(path)
        plain = {k: v for k, v in vars(saved["args"]).items() if isinstance(v, int | float | str | None)}
        saved["args"].__dict__ = plain | dict(qk_layernorm=True)
        torch.save({key: saved[key] for key in ("args", "model", "iteration")}, path)
    assert "q_layernorm.weight" in faults(verify(fixture / "hf", ranks, passes=False))


def test_ranks_that_hold_gate_and_up_in_turns_pass(tmp_path):
    hf = tiny("qwen3_moe")
    ranks = to_dist(hf, tmp_path / "ranks", *LEGACY)
    for path in weights_dir(ranks).glob(f"*/{FILE}"):
        saved = load(path)
        saved["args"].moe_mlp_glu_interleave_size = 5
        for name, tensor in saved["model"].items():
            if "linear_fc1.weight" in name:
                saved["model"][name] = tensor.view(2, -1, 5, 48).transpose(0, 1).reshape(-1, 48)
        torch.save(saved, path)
    assert verify(hf, ranks, "--glu-rows=interleaved", "--seq-len", 12)["forward"]


def test_layer_keys_that_the_trainers_flags_do_not_ask_for_fail(tmp_path):
    hf, mapping = (
        tiny("qwen3_moe"),
        flag("qwen3_moe", "--moe-layer-freq = 1").write("qwen3_moe", tmp_path / "m"),
    )
    dist = to_dist(hf, tmp_path / "dist", *SLIME, *mapping)
    assert "ask for stacked layers" in faults(verify(dist, *SLIME, *mapping, passes=False))
    assert "the trainer's keys" in not_proved(verify(dist, *mapping))


def test_an_unknown_spec_runs_by_its_keys_and_is_not_proved(tmp_path):
    mapping = flag("glm4", '--spec = ["mine", "get_spec"]').write("glm4", tmp_path / "m")
    command = [tiny("glm4"), to_dist(tiny("glm4"), tmp_path / "dist", *mapping), "--seq-len", 12, *mapping]
    assert not_proved(verify(*command)) == {"the layer spec"}
    verify(*command, "--strict", passes=False)


def test_the_defaults_of_a_new_model_type_are_not_proved(tmp_path):
    hf, mapping = copy_of(tiny("llama"), tmp_path / "hf", model_type="mine"), tmp_path / "mine.zoo"
    mapping.write_text("zoo 1\nfamily mine for megatron\ninclude decoder\n")
    dist = to_dist(hf, tmp_path / "dist", "--mapping", mapping)
    assert not_proved(verify(hf, dist, "--seq-len", 12, "--mapping", mapping)) == {"the mapping's defaults"}


# Flags that a tiny model's mapping can get wrong, and still give the same model.
WITHOUT_EFFECT = {
    "--max-position-embeddings": "it only bounds a run's sequences",
    "--no-rope-fusion": "it chooses a kernel",
    "--moe-router-dtype": "it chooses a precision",
    "--enable-experimental": "it unlocks features",
    "--vocab-size = null": "Megatron then counts the tokenizer's tokens",
}
WITHOUT_EFFECT_IN = {
    "qwen3_next": ["--ffn-hidden-size", "--moe-layer-freq"],  # All its layers have experts.
    "deepseek_v32": ["--kv-channels", "--add-qkv-bias", "--use-rope-scaling", "--rotary-percent"],
    "gpt_oss": ["--ffn-hidden-size", "--moe-ffn-hidden-size = null", "--add-qkv-bias", "--use-rope-scaling"],
}
# Latent attention builds its own RoPE, whatever this says.
WITHOUT_EFFECT_IN["deepseek_v32"] += ['--position-embedding-type = "none"']
# Megatron fills these in after parsing, with GPT-OSS's values.
WITHOUT_EFFECT_IN["gpt_oss"] += [
    f"--yarn-{name} = null" for name in ("original-max-position-embeddings", "beta-fast", "beta-slow")
]
SWEPT = {
    "qwen3": [*MEGATRON],
    "qwen3_next": [*MEGATRON, *LEGACY, "--pp=2", "--ep=2", "--etp=1"],
    "deepseek_v32": [*MEGATRON, *LEGACY],
    "gpt_oss": [*MEGATRON, *LEGACY],
    "glm4": [*SLIME, *LEGACY],
}


@pytest.mark.parametrize("count", [8, pytest.param(None, marks=slow)], ids=["some", "all"])
@pytest.mark.parametrize("family", SWEPT)
def test_no_mutation_of_a_mapping_passes(family, count, tmp_path):
    layout = SWEPT[family]
    harmless = [*WITHOUT_EFFECT, *WITHOUT_EFFECT_IN.get(family, [])]
    wrong = mutations(family, layout[0].removeprefix("--trainer="))
    wrong = [one for one in wrong if not any(one.new.startswith(f"flag {it}") for it in harmless)]
    if LEGACY[0] not in layout:  # In torch_dist, marks only decide where chunks end.
        wrong = [one for one in wrong if "@" not in one.old]
    random.Random(0).shuffle(wrong)
    right = contents(to_dist(tiny(family), tmp_path / "right", *layout))
    outcomes = {
        str(one): outcome(family, layout, one, tmp_path / str(i), right)
        for i, one in enumerate(wrong[:count])
    }
    assert [one for one, result in outcomes.items() if result == "PASS"] == []
    assert "FAIL" in outcomes.values()
