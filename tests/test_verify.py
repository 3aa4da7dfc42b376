"""`zoo verify` of two checkpoints: what must pass, and that each fault fails and is named."""

import json
from html.parser import HTMLParser

import pytest
import torch
import transformers

from support import (
    FIXTURES,
    assert_same,
    copy_of,
    copy_of_mappings,
    read_hf,
    tiny,
    weights_dir,
    zoo,
    zoo_json,
)
from verifying import (
    GATE,
    LAYER,
    NORM,
    OTHERS_CHECKPOINTS,
    OUT,
    UP,
    K,
    Q,
    V,
    causes,
    edited,
    flipped,
    sensitive_to_latent_epsilon,
    to_dist,
    verify,
)


@pytest.mark.parametrize("folder", OTHERS_CHECKPOINTS, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_what_the_trainers_wrote_is_its_origin(folder):
    report = verify(folder.parent / "hf", folder, "--seq-len", 24)
    assert report["weights"]["equal"] == report["weights"]["compared"] > 10
    assert max(stage["error"] for stage in report["forward"]["stages"]) <= 1e-4


def test_the_verdict_is_the_last_line_in_either_order():
    pair = [FIXTURES / "megatron" / "qwen3-tp2-pp2" / name for name in ("hf", "megatron")]
    for sides in (pair, pair[::-1]):
        last = zoo("verify", *sides, "--seq-len", 8).stdout.splitlines()[-1]
        assert last.startswith("PASS") and "tolerance 1e-4" in last


def end_to_end(tensors):
    """What an export gives if Q, K and V were stored end to end: 2 groups of 3 + 1 + 1 heads of 8."""
    groups = torch.cat([tensors[Q], tensors[K], tensors[V]]).view(2, 40, 48)
    return {
        name: part.flatten(0, 1) for name, part in zip((Q, K, V), groups.split([24, 8, 8], 1), strict=True)
    }


def rank_by_rank(tensors):
    fused = torch.stack([tensors[GATE].view(2, 40, 48), tensors[UP].view(2, 40, 48)], 1)
    return dict(zip((GATE, UP), fused.view(2, 80, 48), strict=True))


MISTAKES = {
    "swapped": lambda t: {GATE: t[UP], UP: t[GATE]},
    "misplaced": lambda t: {Q: t[Q.replace(".2.", ".0.")]},
    "transposed": lambda t: {OUT: t[OUT].T},
    "qkv_order": end_to_end,
    "gate_up_order": rank_by_rank,
    "rope_order": lambda t: {K: t[K].view(2, 4, 2, 48).transpose(1, 2).reshape(16, 48)},
    "off_by_one": lambda t: {NORM: t[NORM] - 1},
    "zeros": lambda t: {V: torch.zeros_like(t[V])},
}


@pytest.mark.parametrize("kind", MISTAKES)
def test_a_usual_mistake_is_recognised_and_placed(kind, tmp_path):
    model = tiny("llama")
    report = verify(model, edited(model, tmp_path / "b", MISTAKES[kind]), "--seq-len", 8, passes=False)
    assert causes(report) == dict.fromkeys(MISTAKES[kind](read_hf(model)), kind)
    assert report["forward"]["first_divergent_layer"] == 2
    assert [one["name"] for one in report["weights"]["layers"] if one["error"]] == ["layer 2"]


def test_missing_renamed_and_misshapen_tensors_are_named(tmp_path):
    model = tiny("llama")
    b = edited(model, tmp_path / "b", lambda t: {NORM: None, "stray": t[NORM], GATE: t[GATE].T})
    report = verify(model, b, passes=False)
    assert causes(report) == {NORM: None, "stray": "renamed", GATE: "transposed"}
    assert report["forward"] is None


def test_one_flipped_bit_fails_and_is_named(tmp_path):
    model = tiny("llama")
    b = edited(model, tmp_path / "b", lambda t: {UP: flipped(t[UP], (7, 5))})
    for sides in ([model, b], [model, to_dist(b, tmp_path / "dist", "--tp", 2), "--weights-only"]):
        text = zoo("verify", *sides, status=1).stdout
        assert f"{UP}: one flipped bit, in element [7, 5]" in text
        assert text.splitlines()[-1].startswith(f"FAIL: {UP} differs")


@pytest.mark.parametrize("layout", ["torch_dist", "legacy"])
def test_a_bit_flipped_under_a_crc_is_named(layout, tmp_path):
    model = tiny("llama")
    dist = to_dist(model, tmp_path / "dist", "--format", layout)
    row = read_hf(model)[V][3].view(torch.uint8).numpy().tobytes()
    [shard] = [path for path in weights_dir(dist).rglob("*.*") if row in path.read_bytes()]
    shard.write_bytes(shard.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))
    report = verify(model, dist, "--weights-only", passes=False)
    assert causes(report) == {V: "flipped_bit"}
    [problem] = report["problems"]
    assert problem["side"] == "B" and "CRC" in problem["message"] and shard.name in problem["message"]

    (tmp_path / "list").write_text(zoo("digest", model).stdout)
    assert f"changed  {V}" in zoo("digest", dist, "--check", tmp_path / "list", status=1).stdout
    assert zoo("digest", dist, status=2).stdout == ""


def test_nan_on_both_sides_is_no_agreement(tmp_path):
    bad = edited(tiny("llama"), tmp_path / "bad", lambda t: {NORM: t[NORM] * float("nan")})
    assert NORM in verify(bad, bad, "--weights-only", passes=False)["problems"][0]["message"]


def replacing(old, new):
    """Changes the built-in mappings' text."""

    def change(folder, _):
        files = [path for path in folder.glob("*.zoo") if old in path.read_text()]
        assert files, f"no mapping has {old}"
        for path in files:
            path.write_text(path.read_text().replace(old, new))

    return change


def swap_gate_and_up_in_layer_2(folder, family):
    with open(folder / f"{family}.zoo", "a") as file:
        file.write("""
block feed_forward(l) {
  if l == 2 {
    norm post_attention_layernorm.weight <=> mlp.linear_fc1.layer_norm_weight [H]
    linear gate: mlp.gate_proj.weight [F, H], up: mlp.up_proj.weight [F, H]
      <=> mlp.linear_fc1.weight [up:F @tp + gate:F @tp, H]
    linear mlp.down_proj.weight <=> mlp.linear_fc2.weight [H, F @tp]
  } else { use dense_feed_forward }
}
""")


# The family, the wrong rule, the first stage that it reaches, and what the built-in mapping then sees.
WRONG_BOTH_WAYS = {
    "QKV end to end": (
        "qwen3",
        replacing("[G*(q:R*D + k:D + v:D) @tp, H]", "[q:G*R*D @tp + k:G*D @tp + v:G*D @tp, H]"),
        "layer 0",
        "QKV not interleaved",
    ),
    "gate and up swapped": ("qwen3", swap_gate_and_up_in_layer_2, "layer 2", "swapped with"),
    "experts' gate and up swapped": (
        "deepseek_v3",
        replacing("gate:X @etp + up:X @etp, H", "up:X @etp + gate:X @etp, H"),
        "layer 1",
        "swapped with",
    ),
    "beta and alpha swapped": (
        "qwen3_next",
        replacing("N*(b:M + a:M)", "N*(a:M + b:M)"),
        "layer 0",
        "in_proj_ba",
    ),
    "eh_proj halves swapped": (
        "qwen3_next",
        replacing(
            "fc.weight <=> eh_proj.weight [H @tp, embedding:H + hidden:H]",
            "fc.weight [H, hidden:H + embedding:H] <=> eh_proj.weight [H @tp, embedding:H + hidden:H]",
        ),
        "MTP layer 0",
        "halves of its columns are swapped",
    ),
}


@pytest.mark.parametrize("case", WRONG_BOTH_WAYS)
def test_a_mapping_that_is_wrong_both_ways_fails_at_its_layer(case, tmp_path):
    family, change, stage, cause = WRONG_BOTH_WAYS[case]
    model, folder = tiny(family), copy_of_mappings(tmp_path / "mappings")
    change(folder, family)
    mapping = ["--mapping", folder / f"{family}.zoo"]
    dist = to_dist(model, tmp_path / "dist", "--trainer", "megatron", *mapping)
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync", *mapping)
    assert_same(read_hf(tmp_path / "back"), read_hf(model))

    report = verify(model, dist, "--seq-len", 8, *mapping, passes=False)
    assert report["weights"]["differing"] == []
    assert report["forward"]["first_divergent_stage"] == stage
    assert cause in " ".join(report["forward"]["diagnosis"])


def test_narrowing_does_not_hide_a_wrong_mapping(tmp_path):
    master = edited(tiny("qwen3"), tmp_path / "a", lambda t: {n: x.float() * 1.001 for n, x in t.items()})
    report = verify(master, to_dist(master, tmp_path / "right", "--dtype", "bf16"), "--seq-len", 8)
    assert report["weights"]["tolerances"] == ["rounded to nearest in the narrower type"]
    verify(master, tmp_path / "right", "--exact", "--weights-only", passes=False)

    folder = copy_of_mappings(tmp_path / "mappings")
    swap_gate_and_up_in_layer_2(folder, "qwen3")
    mapping = ["--mapping", folder / "qwen3.zoo"]
    wrong = to_dist(master, tmp_path / "wrong", "--dtype", "bf16", *mapping)
    report = verify(master, wrong, "--seq-len", 8, *mapping, passes=False)
    assert report["forward"]["controls"][0]["first_divergent_layer"] == 2


@pytest.mark.parametrize("trainer", ["megatron", "slime"])
def test_transformers_own_latent_epsilon_is_told_and_not_laid_to_the_conversion(trainer, tmp_path):
    model = sensitive_to_latent_epsilon(tmp_path / "hf")
    dist = to_dist(model, tmp_path / "dist", "--trainer", trainer)
    report = verify(model, dist, "--seq-len", 8)
    assert report["forward"]["tolerance"] == 1e-4
    [note] = [note for note in report["notes"] if "epsilon" in note]
    assert "1e-6 in transformers" in note and "1e-5 in Megatron" in note

    (tmp_path / "list").write_text(zoo("digest", model, "--logits").stdout)
    assert "1e-6 in transformers" in zoo("digest", dist, "--check", tmp_path / "list").stderr

    other = copy_of(model, tmp_path / "other", rms_norm_eps=1e-6)
    report = verify(other, dist, "--seq-len", 8, passes=False)
    assert report["settings"] and report["forward"]["first_divergent_layer"] == 0
    assert "epsilon" not in " ".join(verify(other, other, "--seq-len", 8)["notes"])


def test_the_tolerance_follows_the_precision_that_was_used():
    pair = [tiny("llama"), tiny("llama"), "--seq-len", 4, "--precision", "bf16"]
    report = zoo_json("verify", *pair, env=dict(CUDA_VISIBLE_DEVICES=""))
    assert (report["forward"]["device"], report["forward"]["tolerance"]) == ("CPU", 1e-4)


def test_a_rounded_router_bias_fails_unless_allowed(tmp_path):
    model, bias = tiny("deepseek_v3"), f"{LAYER}mlp.gate.e_score_correction_bias"
    b = edited(model, tmp_path / "b", lambda t: {bias: t[bias].bfloat16()})
    assert causes(verify(model, b, "--weights-only", passes=False)) == {bias: "rounded"}
    verify(model, b, "--weights-only", "--weight-tolerance", "4e-3")
    verify(model, b, "--weights-only", "--weight-tolerance", "1e-4", passes=False)


@pytest.mark.parametrize(
    "name, change",
    [
        ("rms_norm_eps", dict(rms_norm_eps=1e-5)),
        ("rope_theta", dict(rope_parameters=dict(rope_type="default", rope_theta=5e5))),
        ("rope_scaling", dict(rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=2))),
        ("hidden_act", dict(hidden_act="gelu_pytorch_tanh")),
        ("tie_word_embeddings", dict(tie_word_embeddings=True)),
        ("topk_method", dict(topk_method="group_limited_greedy")),
        # The pass refuses this one, and A does not state it.
        ("use_bidirectional_attention", dict(use_bidirectional_attention=True)),
    ],
)
def test_a_setting_that_differs_fails(name, change, tmp_path):
    model = tiny("deepseek_v3" if name == "topk_method" else "llama")
    report = verify(model, copy_of(model, tmp_path / "b", **change), "--weights-only", passes=False)
    assert [one["name"] for one in report["settings"]] == [name]


def test_another_spelling_of_the_config_passes(tmp_path):
    old = dict(rope_parameters=None, rope_theta=10000, head_dim=None, use_cache=False, torch_dtype="float16")
    verify(tiny("llama"), copy_of(tiny("llama"), tmp_path / "b", **old), "--seq-len", 4)


def test_an_origin_that_disagrees_with_the_run_fails(tmp_path):
    folder = FIXTURES / "megatron" / "qwen3-tp2-pp2"
    origin = copy_of(folder / "hf", tmp_path / "hf", rms_norm_eps=1e-3)
    [setting] = verify(origin, folder / "megatron", "--weights-only", passes=False)["settings"]
    assert "epsilon" in setting["name"] and setting["a"] == 1e-3
    assert "--origin" in zoo("verify", folder / "megatron", folder / "megatron", status=2).stderr


def test_absent_sections_are_left_out_unless_strict():
    pair = [FIXTURES / "slime" / "qwen3_5" / name for name in ("hf", "megatron")]
    last = zoo("verify", *pair, "--weights-only").stdout.splitlines()[-1]
    assert "B has no MTP layers" in last and "B has no vision tower" in last
    verify(*pair, "--weights-only", "--strict", passes=False)


def test_the_vision_tower_is_compared_and_run(tmp_path):
    model, name = tiny("qwen3_5"), "model.visual.blocks.1.attn.qkv.weight"
    report = verify(
        model, edited(model, tmp_path / "b", lambda t: {name: -t[name]}), "--seq-len", 4, passes=False
    )
    assert list(causes(report)) == [name] and report["forward"]["first_divergent_stage"] == "vision block 1"


def test_the_parts_share_out_the_tensors_and_one_finds_the_fault(tmp_path):
    model = tiny("qwen3_moe")
    b = edited(model, tmp_path / "b", lambda t: {K: flipped(t[K], (0, 0))})
    parts = [
        zoo_json("verify", model, b, "--weights-only", "--part", f"{i}/3", status=None) for i in range(3)
    ]
    assert sum(part["weights"]["compared"] for part in parts) == len(read_hf(model))
    assert [name for part in parts for name in causes(part)] == [K]
    assert sorted(part["verdict"] for part in parts) == ["FAIL", "PASS", "PASS"]
    assert "--weights-only" in zoo("verify", model, b, "--part", "0/2", status=2).stderr


def test_an_unknown_family_is_compared_as_it_is_named(tmp_path):
    a = copy_of(tiny("llama"), tmp_path / "a", model_type="novel", knob=1)
    verify(a, a, "--seq-len", 4)
    assert verify(a, copy_of(a, tmp_path / "b", knob=2), "--seq-len", 4, passes=False)["settings"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_page_in_which_names_stay_text(tmp_path):
    model, name = tiny("llama"), '<script>alert("&amp;")</script>'
    b = edited(model, tmp_path / "<img src=x>", lambda t: {name: t[NORM], NORM: t[NORM] + 1})
    report = verify(model, b, "--seq-len", 4, "--report", tmp_path / "new" / "report.html", passes=False)
    page = Page(tmp_path / "new" / "report.html")
    assert name in page.text and "<img src=x>" in page.text and "FAIL" in page.text
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert (
        page.tags.count("circle") == len(report["forward"]["stages"]) + len(report["weights"]["layers"]) == 12
    )

    config = (b / "config.json").read_text()
    zoo("verify", model, b, "--report", b / "config.json", status=2)
    assert (b / "config.json").read_text() == config


def test_kl_and_agreement_are_those_of_transformers(tmp_path):
    model = copy_of(tiny("llama"), tmp_path / "a")
    words = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(200)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    b = edited(model, tmp_path / "b", lambda t: {OUT: t[OUT] * 1.5})
    ids = [(7 * i * i + 3) % 200 for i in range(40)]
    report = verify(model, b, "--text", " ".join(f"w{i}" for i in ids), passes=False)

    load = transformers.AutoModelForCausalLM.from_pretrained
    p, q = (load(one, dtype=torch.float32)(torch.tensor([ids])).logits[0].detach() for one in (model, b))
    [logits] = report["forward"]["logits"]
    kl = (p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1).mean()
    assert logits["kl"] == pytest.approx(kl.item(), rel=1e-3)
    assert logits["top1_agreement"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item())
    assert logits["error"] == pytest.approx(((p - q).abs().max() / p.abs().max()).item(), rel=1e-3)
