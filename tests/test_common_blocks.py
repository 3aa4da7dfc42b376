"""The text families that are made of the common blocks, with their switches flipped and at other sizes."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import assert_same, bridge_judge, copy_of, judge, read_hf, refused, tiny, write_hf, zoo, zoo_json
from test_families import write_hollow
from test_forward import TOKENS, TOLERANCE, error, load, reference
from verifying import to_dist

FULL, SLIDING = "full_attention", "sliding_attention"
TIED, UNTIED = dict(tie_word_embeddings=True), dict(tie_word_embeddings=False)
BIASES = dict(attention_bias=True, mlp_bias=True)
WIDER = dict(
    hidden_size=64, num_attention_heads=4, num_key_value_heads=4, num_hidden_layers=3, vocab_size=130
)
YARN = dict(rope_type="yarn", rope_theta=5000.0, factor=4.0, original_max_position_embeddings=64)
LATENT_YARN = YARN | dict(mscale=0.707, mscale_all_dim=0.707)
LLAMA3 = YARN | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
V2_LITE = dict(q_lora_rank=None, topk_method="greedy", n_group=1, topk_group=1, routed_scaling_factor=1.0)

# Megatron-Core computes these, and so judges them too.
JUDGED = [
    ("arcee", BIASES | WIDER | dict(rope_parameters=YARN)),
    ("deepseek_v2", V2_LITE | dict(rope_parameters=LATENT_YARN)),
    ("deepseek_v2", TIED | dict(topk_method="greedy", norm_topk_prob=True, first_k_dense_replace=0)),
    ("dots1", WIDER | dict(sliding_window=5, max_window_layers=1, n_group=1, topk_group=1)),
    ("glm", WIDER | dict(attention_bias=False, partial_rotary_factor=0.25)),
    ("granite", BIASES | WIDER | UNTIED | dict(residual_multiplier=1.0, logits_scaling=1.0)),
    ("granitemoe", WIDER | TIED | dict(num_experts_per_tok=3, intermediate_size=32)),
    ("helium", WIDER | TIED | dict(head_dim=16, attention_bias=True)),
    ("ministral", WIDER | dict(layer_types=[FULL, SLIDING, SLIDING])),
    ("olmo2", WIDER | TIED),
    ("olmo3", WIDER | dict(layer_types=[FULL, SLIDING, FULL], head_dim=12)),
    ("seed_oss", BIASES | WIDER | dict(attention_out_bias=True)),
    (
        "smollm3",
        BIASES | UNTIED | dict(no_rope_layers=[0, 1, 1, 0], use_sliding_window=True, sliding_window=5),
    ),
    ("solar_open", WIDER | dict(attention_bias=True, rope_parameters=YARN, n_shared_experts=1)),
    ("youtu", WIDER | UNTIED | dict(q_lora_rank=None, rope_parameters=LATENT_YARN)),
]
OTHERS = [
    ("deepseek_v2", dict(num_experts_per_tok=4)),
    ("dots1", dict(norm_topk_prob=False)),
    ("exaone4", WIDER | TIED | dict(sliding_window=None, layer_types=[FULL] * 3, rope_parameters=LLAMA3)),
    ("exaone4", dict(sliding_window_pattern="LLLG", layer_types=[SLIDING] * 3 + [FULL])),
    ("exaone4", dict(layer_types=[FULL] * 4)),
    ("exaone_moe", WIDER | dict(mlp_layer_types=["sparse", "dense", "sparse"], n_group=2, topk_group=1)),
    ("exaone_moe", dict(norm_topk_prob=False, mtp_layer_types=[SLIDING], mtp_sliding_windows=[3])),
    ("granitemoe", dict(num_experts_per_tok=1)),
    ("olmo3", dict(rope_scaling=YARN | dict(attention_factor=1.2))),
    ("olmo3", dict(rope_theta=10000.0)),
]


def forward(model, tmp_path):
    out = tmp_path / "result.safetensors"
    zoo("forward", model, "--tokens", ",".join(map(str, TOKENS)), "--device", "cpu", "--out", out)
    return {name: tensor.clone() for name, tensor in load_file(out).items() if "logits" in name}


def assert_both_passes_give(expected, hf, tmp_path):
    dist = to_dist(hf, tmp_path / "dist")
    for model in (hf, dist):
        assert error(forward(model, tmp_path)["logits"], expected) <= TOLERANCE, model
    zoo("verify", hf, dist)
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync")
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))


@pytest.mark.parametrize(("family", "config"), JUDGED + OTHERS)
def test_both_passes_with_other_settings(family, config, tmp_path):
    hf = tiny(family, **config)
    assert zoo_json("args", hf)["warnings"] == []
    assert_both_passes_give(reference(hf), hf, tmp_path)


@pytest.mark.parametrize(("family", "config"), JUDGED)
def test_megatron_with_other_settings(family, config, tmp_path):
    hf = tiny(family, **config)
    judge(hf, to_dist(hf, tmp_path / "dist"), "--portable")


@pytest.mark.slow
def test_the_flags_of_mup_give_granites_logits_in_the_newer_megatron(bridge, tmp_path):
    """Bridge has no Granite, but builds a plain model from any flags. None states the residual multiplier."""
    hf, logits = tiny("granite", residual_multiplier=1.0), tmp_path / "logits.safetensors"
    tokens = TOKENS[:24]
    expected = reference(hf, tuple(tokens))
    save_file(dict(input_ids=torch.tensor(tokens), logits=expected.contiguous()), logits)
    for name, change in dict(right="", wrong="flag --mup-base-head-dim = 1").items():
        mapping = tmp_path / f"{name}.zoo"
        mapping.write_text(f"zoo 1\nfamily granite for bridge\ninclude granite\n{change}\n")
        dist = to_dist(hf, tmp_path / name, "--trainer", "bridge", "--mapping", mapping)
        printed = bridge_judge(bridge, "autoload", dist, "--logits", logits, passes=not change)
        assert ("logits differ" if change else "logits agree") in printed, printed


@pytest.mark.parametrize(
    "family",
    """arcee exaone4 exaone_moe glm granite granitemoe helium ministral olmo2 olmo3 seed_oss smollm3
    solar_open youtu""".split(),
)
def test_the_sizes_that_transformers_has_by_default_plan(family, tmp_path):
    """They are of the order of the releases'."""
    config = transformers.AutoConfig.for_model(family, **dict(ministral=dict(head_dim=128)).get(family, {}))
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    write_hollow(tmp_path / "hf", config.to_dict(), {name: tensor.shape for name, tensor in state.items()})
    plan = zoo_json("convert", "hf-to-dist", tmp_path / "hf", tmp_path / "out", "--dry-run", "--tp=2")
    assert [warning for warning in plan["warnings"] if "disk space" not in warning] == []


def without(hf, to, *keys, **changes):
    config = json.loads((hf / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in keys}
    (copy_of(hf, to) / "config.json").write_text(json.dumps(kept))
    return to


@pytest.mark.parametrize(
    ("family", "keys", "changes"),
    [
        ("deepseek_v2", ["topk_method", "routed_scaling_factor"], dict(scoring_func="softmax")),
        ("dots1", ["layer_types"], dict(scoring_func="noaux_tc", sliding_window=5, max_window_layers=2)),
        ("exaone4", ["layer_types", "sliding_window_pattern"], {}),
        ("exaone_moe", ["layer_types", "mlp_layer_types"], dict(is_moe_layer=[False, True, True, True])),
        ("granite", ["attention_multiplier", "embedding_multiplier"], {}),
        ("olmo3", ["layer_types", "rope_parameters"], dict(rope_theta=5000.0, rope_scaling=YARN)),
        ("smollm3", ["layer_types", "no_rope_layers"], dict(use_sliding_window=True, sliding_window=5)),
    ],
)
def test_a_config_that_leaves_lists_and_settings_to_transformers(family, keys, changes, tmp_path):
    hf = without(tiny(family), tmp_path / "hf", *keys, **changes)
    assert zoo_json("args", hf)["warnings"] == []
    assert_both_passes_give(reference(hf), hf, tmp_path)


@pytest.mark.parametrize("family", ["deepseek_v2", "dots1", "exaone_moe", "granitemoe", "solar_open"])
def test_the_names_in_transformers_memory(family, tmp_path):
    on_disk = tiny(family, "--no-mtp")
    in_memory = load(on_disk).state_dict()
    assert in_memory.keys() != read_hf(on_disk).keys()
    hf = write_hf(copy_of(on_disk, tmp_path / "hf"), in_memory)
    assert_both_passes_give(reference(on_disk), hf, tmp_path)


@pytest.mark.parametrize(("family", "window"), [("exaone_moe", 0), ("exaone_moe", 3)])
@torch.no_grad()
def test_a_dense_mtp_layer_is_a_decoder_layer_with_rope_and_its_own_window(family, window, tmp_path):
    """transformers does not run it, so its weights go into a model of one layer."""
    hf = tiny(family, mtp_layer_types=[SLIDING if window else FULL], mtp_sliding_windows=[window])
    tensors, model = read_hf(hf), load(hf).model
    one = dict(num_hidden_layers=1, layer_types=[SLIDING], mlp_layer_types=["dense"])
    inner = {name.replace("mtp.", "model."): t for name, t in tensors.items() if name.startswith("mtp.")}
    folder = copy_of(hf, tmp_path / "inner", **one, sliding_window=window or len(TOKENS))
    draft = load(write_hf(folder, tensors | inner))

    def normed(x, name):
        return torch.rms_norm(x, x.shape[-1:], tensors[f"mtp.pre_fc_norm_{name}.weight"].float(), 1e-5)

    ahead = normed(model.embed_tokens(torch.tensor([TOKENS[1:] + [0]])), "embedding")
    hidden = normed(model(torch.tensor([TOKENS])).last_hidden_state, "hidden")
    joined = torch.cat([ahead, hidden], -1) @ tensors["mtp.fc.weight"].float().T
    expected = draft(inputs_embeds=joined, use_cache=False).logits[0]
    for source in (hf, to_dist(hf, tmp_path / "dist", "--trainer", "bridge")):
        assert error(forward(source, tmp_path)["mtp_logits.0"], expected) <= TOLERANCE


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("olmo2", "post_attention_layernorm", "post_feedforward_layernorm"),
        ("granitemoe", "input_layernorm", "post_attention_layernorm"),
    ],
)
def test_the_judge_with_added_modules_fails_two_swapped_norms(family, first, second, tmp_path):
    hf, tensors = tiny(family), read_hf(tiny(family))
    a, b = (f"model.layers.1.{name}.weight" for name in (first, second))
    swapped = write_hf(copy_of(hf, tmp_path / "hf"), tensors | {a: tensors[b], b: tensors[a]})
    assert "relative_error" in judge(hf, to_dist(swapped, tmp_path / "dist"), passes=False)


@pytest.mark.parametrize(
    ("family", "config", "saying", "also_the_pass"),
    [
        ("arcee", dict(hidden_act="silu"), "hidden_act", True),
        ("deepseek_v2", dict(topk_method="noaux_tc"), "topk_method", False),
        ("deepseek_v2", dict(scoring_func="sigmoid"), "scoring_func", False),
        ("exaone_moe", dict(sliding_windows=[4, 0, 2, 0]), "sliding_windows", True),
        ("exaone_moe", dict(swiglu_limits=[0, 0, 7.0, 7.0]), "swiglu_limits", True),
        ("exaone_moe", dict(is_moe_layer=[True] * 4), "is_moe_layer", False),
        ("granite", dict(logits_scaling=0), "logits_scaling", True),
        ("smollm3", dict(no_rope_layers=[1]), "no_rope_layers", True),
        ("solar_open", dict(first_k_dense_replace=1), "first_k_dense_replace", False),
    ],
)
def test_what_is_not_computed_is_refused_by_name(family, config, saying, also_the_pass, tmp_path):
    hf, out = copy_of(tiny(family), tmp_path / "hf", **config), tmp_path / "out"
    refused("convert", "hf-to-dist", hf, out, output=out, saying=saying)
    if also_the_pass:
        refused("forward", hf, "--tokens", "1,2", "--out", out, output=out, saying=saying)


@pytest.mark.parametrize(
    ("family", "config", "saying"),
    [
        ("deepseek_v2", dict(num_experts_per_tok=4), "rates a group by 2 experts, not 1"),
        ("exaone4", {}, "load this with Megatron-Bridge"),
        ("granite", {}, "no flag for residual_multiplier"),
        ("olmo3", dict(rope_theta=10000.0), "place tokens otherwise"),
    ],
)
def test_what_megatron_lm_cannot_compute_gets_a_note(family, config, saying, tmp_path):
    account = zoo_json("convert", "hf-to-dist", tiny(family, **config), tmp_path / "dist", "--no-sync")
    assert any(saying in note for note in account["notes"]), account["notes"]


def test_a_period_of_layers_without_rope_equals_its_list():
    words = zoo_json("args", tiny("smollm3"))["words"]
    zoo("args", tiny("smollm3"), "--check", "--", *words, "--no-rope-freq", 3)
    assert (
        "--no-rope-freq"
        in zoo("args", tiny("smollm3"), "--check", "--", *words, "--no-rope-freq", 4, status=1).stdout
    )
