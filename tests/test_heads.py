"""Classifiers and backbones, against transformers, PEFT and a critic that Megatron saved."""

import json
import shutil
import sys
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from adapters import assert_one_rounding, edit
from support import (
    FIXTURES,
    JUDGE,
    assert_same,
    bridge_judge,
    copy_of,
    judge,
    read_dist,
    read_hf,
    refused,
    run_judge_script,
    tiny,
    usual_tp,
    weights_dir,
    write_hf,
    zoo,
    zoo_json,
)
from test_legacy import models, weights

sys.path.append(str(JUDGE))
import newer_transformers  # noqa: E402
from language_models import load_language_model  # noqa: E402
from tiny_families import FAMILIES  # noqa: E402

CRITIC = FIXTURES / "trainers" / "critic"
TOKENS = [15, 13, 11, 17, 59, 10, 42, 13, 50, 9, 27, 21]
AUTO = dict(
    backbone=transformers.AutoModel,
    sequence=transformers.AutoModelForSequenceClassification,
    token=transformers.AutoModelForTokenClassification,
)
TIED = dict(tie_word_embeddings=True)
# Only eager attention caps its scores.
EAGER = dict(attn_implementation="eager", experts_implementation="eager")


def load(kind, folder, **options):
    """The model in f32, which must find every weight that it has."""
    model, report = AUTO[kind].from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **EAGER, **options
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.eval()


@torch.no_grad()
def from_causal(kind, base, labels):
    torch.manual_seed(0)
    options = dict(num_labels=labels) if kind != "backbone" else {}
    model = AUTO[kind].from_pretrained(base, dtype=torch.float32, **EAGER, **options)
    for parameter in model.score.parameters() if options else []:
        parameter.copy_(torch.randn_like(parameter).bfloat16())
    return model.eval()


def saved_as(kind, base, to, labels=1):
    """What transformers saves of a language model that it has loaded as another kind."""
    from_causal(kind, base, labels).bfloat16().save_pretrained(to)
    return to


@torch.no_grad()
def outputs(model):
    """The last hidden states, or the scores of every token."""
    hidden = model.base_model(input_ids=torch.tensor([TOKENS]), use_cache=False).last_hidden_state[0]
    return model.score(hidden) if hasattr(model, "score") else hidden


def assert_runs_as(folder, expected, tmp_path, *options):
    out = tmp_path / "result.safetensors"
    report = zoo_json("forward", folder, "--tokens", TOKENS, "--out", out, *options)
    result = load_file(out)
    actual = result["last_hidden_state" if report["scores"] is None else "logits"]
    assert actual.shape == expected.shape and report["next_token"] is None
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()
    return report


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def to_dist(hf, out, *options):
    trainer = "slime" if config_of(hf)["model_type"] == "glm4" else "megatron"
    zoo("convert", "hf-to-dist", hf, out, "--no-sync", "--trainer", trainer, *options)
    return out


def exported(dist, out, *options):
    zoo("convert", "dist-to-hf", dist, out, "--no-sync", *options)
    return read_hf(out)


def goes_everywhere(hf, expected, tmp_path, *options):
    """Both passes give `expected`, the conversion verifies, and its export is the source."""
    description = zoo_json("inspect", hf)
    assert description["problems"] == [] and description["labels"] in (0, expected.shape[1])
    zoo("verify", hf)
    assert_runs_as(hf, expected, tmp_path)
    dist = to_dist(hf, tmp_path / "dist", *options)
    assert assert_runs_as(dist, expected, tmp_path)["pass"] == "megatron"
    zoo("verify", dist)
    zoo("verify", hf, dist)
    assert_same(exported(dist, tmp_path / "back"), read_hf(hf))
    assert config_of(tmp_path / "back")["architectures"] == config_of(hf)["architectures"]
    return dist


def has_class(kind, family):
    if family in newer_transformers.MODEL_TYPES:
        return False
    if (kind, family) == ("backbone", "llama4"):  # Its AutoModel is the whole model, with the output layer.
        return False
    return type(transformers.AutoConfig.for_model(family)) in AUTO[kind]._model_mapping


SAMPLE = {("backbone", "qwen3_vl"), ("backbone", "gemma3"), ("sequence", "gemma3"), ("sequence", "mixtral")}
SAMPLE |= {("token", "qwen3_5"), ("backbone", "qwen3_moe")}
EVERY_CLASS = [
    pytest.param(kind, family, marks=[] if (kind, family) in SAMPLE else pytest.mark.slow)
    for family in FAMILIES
    for kind in AUTO
    if family != "mimo" and has_class(kind, family)
]


@pytest.mark.parametrize(("kind", "family"), EVERY_CLASS)
def test_what_transformers_saves(kind, family, request, tmp_path):
    if family == "minimax_m3_vl":
        request.applymarker(pytest.mark.xfail(strict=True, reason="zoo reads only the release's names"))
    base = tiny(family)
    if family == "qwen3_asr":  # transformers reads only its own form of it.
        load_language_model(base).save_pretrained(base := tmp_path / "base")
    hf = saved_as(kind, base, tmp_path / "hf", labels=2)
    goes_everywhere(hf, outputs(load(kind, hf)), tmp_path, "--tp", usual_tp(family), "--pp", 2)


JUDGED = [
    ("token", "qwen3", TIED, 1),
    pytest.param("sequence", "qwen3_moe", {}, 3, marks=pytest.mark.slow),
    pytest.param("sequence", "llama", TIED, 2, marks=pytest.mark.slow),
    pytest.param("backbone", "qwen3", {}, 0, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("kind", "family", "config", "labels"), JUDGED)
def test_against_megatron_core(kind, family, config, labels, tmp_path):
    """It runs what zoo writes, zoo reads its save, and its per-rank files are zoo's."""
    hf, sizes = saved_as(kind, tiny(family, **config), tmp_path / "hf", labels), ["--tp", 2, "--pp", 2]
    dist, saved, ranks = to_dist(hf, tmp_path / "dist"), tmp_path / "saved", tmp_path / "ranks"
    judge(hf, dist, *sizes, "--portable", "--resave", saved)
    done = run_judge_script("megatron_ranks", hf, dist, ranks, *sizes)
    assert done.returncode == 0, done.stdout
    assert_same(exported(saved, tmp_path / "a", "--origin", hf), read_hf(hf))
    assert_same(exported(ranks, tmp_path / "b", "--origin", hf), read_hf(hf))
    ours, theirs = models(to_dist(hf, tmp_path / "ours", "--format", "legacy", *sizes)), models(ranks)
    assert ours.keys() == theirs.keys()
    for rank, model in theirs.items():
        assert ours[rank].keys() == model.keys()
        assert_same(weights(ours[rank], torch.float32), weights(model))


def test_a_wrong_head_survives_the_round_trip_and_fails_both_judges(tmp_path):
    mapping = tmp_path / "wrong.zoo"
    mapping.write_text(
        """zoo 1
        family llama for megatron
        include llama
        block head_of_classifier(Labels, Width, has_bias) {
          let Half = Width / 2
          head score.weight [Labels, a:Half + b:Half] <=> output_layer.weight [Labels, b:Half + a:Half]
        }
        """
    )
    hf, wrong = saved_as("sequence", tiny("llama"), tmp_path / "hf"), ["--mapping", mapping]
    dist = to_dist(hf, tmp_path / "dist", *wrong)
    assert_same(exported(dist, tmp_path / "back", *wrong), read_hf(hf))
    assert "scores" in zoo("verify", hf, dist, *wrong, status=1).stdout
    assert "relative_error" in judge(hf, dist, passes=False)


@pytest.mark.parametrize("tied", [{}, TIED], ids=["untied", "tied"])
@pytest.mark.parametrize(("kind", "labels"), [("backbone", 0), ("sequence", 3), ("token", 1)])
def test_per_rank_files(kind, labels, tied, tmp_path):
    hf = saved_as(kind, tiny("qwen3", **tied), tmp_path / "hf", labels)
    dist = goes_everywhere(hf, outputs(load(kind, hf)), tmp_path, "--format", "legacy", "--tp", 2, "--pp", 2)
    if kind == "backbone":
        return
    head = {name.replace("score", "output_layer"): it for name, it in read_hf(hf).items() if "score" in name}
    for rank in weights_dir(dist).glob("mp_rank_*"):
        state = torch.load(rank / "model_optim_rng.pt", weights_only=False)["model"]
        held = {name: tensor for name, tensor in state.items() if "output_layer" in name}
        assert_same(held, head if rank.name.endswith("_001") else {})


@pytest.mark.parametrize("tied", [{}, TIED], ids=["untied", "tied"])
@pytest.mark.parametrize("format", ["torch_dist", "legacy"])
def test_an_embedding_model_under_a_language_models_class(format, tied, tmp_path):
    """As Qwen3-Embedding is published, with sentence-transformers' files."""
    causal = tiny("qwen3", **tied)
    hf = saved_as("backbone", causal, tmp_path / "hf")
    shutil.copy(causal / "config.json", hf)
    (hf / "1_Pooling").mkdir()
    side_files = ["modules.json", "1_Pooling/config.json", "config_sentence_transformers.json"]
    for name in side_files:
        (hf / name).write_text(json.dumps({"name": name}))
    options = ["--format", format, "--pp", 2]
    goes_everywhere(hf, outputs(load("backbone", hf)), tmp_path, *options)
    assert all((tmp_path / "back" / name).read_text() == (hf / name).read_text() for name in side_files)
    flags = zoo_json("args", hf)["words"]
    assert "--untie-embeddings-and-output-weights" not in flags
    zoo("convert", "hf-to-dist", hf, tmp_path / "by-flags", "--", *flags)


def test_a_backbones_own_code_is_named(tmp_path):
    plain = saved_as("backbone", tiny("llama"), tmp_path / "plain")
    hf = copy_of(plain, tmp_path / "hf", architectures=["LlamaBiModel"], auto_map={"AutoModel": "bi.Model"})
    assert "auto_map" in str(assert_runs_as(hf, outputs(load("backbone", plain)), tmp_path)["notes"])


def test_a_classifier_with_mtp_layers_and_a_leftover_head(tmp_path):
    causal = tiny("deepseek_v3", num_nextn_predict_layers=1)
    model = from_causal("sequence", causal, 1)
    hf = copy_of(causal, tmp_path / "hf", architectures=[type(model).__name__], num_labels=1)
    write_hf(hf, read_hf(causal) | {"score.weight": model.score.weight.detach().bfloat16()})
    assert_runs_as(hf, outputs(model), tmp_path)
    account = zoo_json("convert", "hf-to-dist", hf, tmp_path / "dist", "--trainer", "megatron")
    assert account["left_out"] == ["lm_head.weight", "model.layers.4.shared_head.head.weight"]
    zoo("verify", hf, tmp_path / "dist")


def test_a_sequence_is_scored_by_its_last_token_that_is_no_padding(tmp_path):
    hf = saved_as("sequence", tiny("llama", pad_token_id=TOKENS[-1]), tmp_path / "hf", labels=3)
    model = load("sequence", hf)
    scores = assert_runs_as(hf, outputs(model), tmp_path)["scores"]
    assert scores == pytest.approx(model(torch.tensor([TOKENS])).logits[0].tolist(), abs=1e-4)


def test_a_sequence_classifier_with_a_bias(tmp_path):
    token = saved_as("token", tiny("llama"), tmp_path / "token")
    hf = copy_of(token, tmp_path / "hf", architectures=["LlamaForSequenceClassification"])
    goes_everywhere(hf, outputs(load("token", token)), tmp_path)
    assert "passes over score.bias" in zoo("convert", "hf-to-dist", hf, tmp_path / "again").stdout


def test_slimes_critic(tmp_path):
    checkpoint, hf = CRITIC / "checkpoint", CRITIC / "hf"
    assert_same(exported(checkpoint, tmp_path / "out", "--origin", hf), read_hf(hf))
    assert_runs_as(checkpoint, outputs(load("token", hf)), tmp_path, "--origin", hf)
    zoo("verify", hf, checkpoint)
    ours, theirs = read_dist(to_dist(hf, tmp_path / "dist", "--tp", 2))[0], read_dist(checkpoint)[0]
    assert_same(ours, theirs)
    (tmp_path / "list").write_text(zoo("digest", hf, "--logits").stdout)
    zoo("digest", checkpoint, "--origin", hf, "--check", tmp_path / "list")


@pytest.mark.parametrize("tied", [False, True])
def test_a_critic_whose_origin_is_its_actor(tied, tmp_path):
    critic = read_hf(CRITIC / "hf")
    config = dict(architectures=["Qwen3ForCausalLM"], tie_word_embeddings=tied, id2label=None, label2id=None)
    actor = copy_of(CRITIC / "hf", tmp_path / "actor", **config)
    tensors = {name: tensor for name, tensor in critic.items() if "score" not in name}
    write_hf(actor, tensors | ({} if tied else {"lm_head.weight": critic["model.embed_tokens.weight"]}))
    ranks = to_dist(CRITIC / "hf", tmp_path / "ranks", "--format", "legacy", "--tp", 2, "--pp", 2)
    for index, checkpoint in enumerate([CRITIC / "checkpoint", ranks]):
        out = tmp_path / f"out{index}"
        assert_same(exported(checkpoint, out, "--origin", actor), critic)
        assert config_of(out)["architectures"] == ["Qwen3ForTokenClassification"]
        assert torch.equal(outputs(load("token", out)), outputs(load("token", CRITIC / "hf")))
        zoo("verify", out, checkpoint, "--origin", actor)


@pytest.mark.parametrize("kind", ["token", "sequence"])
def test_a_classifiers_state_dict(kind, tmp_path):
    """verl saves fp32, under the config of the language model that the critic started from."""
    from torch.distributed import checkpoint

    actor = tiny("qwen3", **TIED)
    model = from_causal(kind, actor, 1)
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "run", no_dist=True)
    expected = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    assert_same(exported(tmp_path / "run", tmp_path / "out", "--origin", actor), expected)
    assert config_of(tmp_path / "out")["architectures"] == [type(model).__name__]
    assert torch.equal(outputs(load(kind, tmp_path / "out")), outputs(model))


@pytest.mark.slow
def test_the_classifier_that_bridge_builds(bridge, tmp_path):
    hf = saved_as("token", tiny("qwen3_5"), tmp_path / "hf", labels=3)
    # Bridge subtracts 1 from this norm in bf16, which is exact for such values.
    rounded = {name: (it * 64).round() / 64 for name, it in read_hf(hf).items() if "attn.norm" in name}
    write_hf(hf, read_hf(hf) | rounded)
    saved, dist, sizes = tmp_path / "saved", tmp_path / "dist", ["--tp", 2, "--pp", 2]
    bridge_judge(bridge, "import", hf, saved, *sizes)
    assert_same(exported(saved, tmp_path / "back", "--origin", hf), read_hf(hf))
    zoo("verify", hf, saved)
    zoo("convert", "hf-to-dist", hf, dist, "--trainer", "bridge", *sizes)
    assert "tensors equal Bridge's import" in bridge_judge(bridge, "check", hf, dist, *sizes)
    other = write_hf(copy_of(hf, tmp_path / "other"), changed("score.bias", torch.neg)(read_hf(hf)))
    assert "output_layer.bias" in bridge_judge(bridge, "check", other, dist, *sizes, passes=False)


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name])}


DAMAGE = {
    "no head": ("sequence", without("score.weight"), "score.weight"),
    "no bias": ("token", without("score.bias"), "score.bias"),
    "other labels": ("sequence", changed("score.weight", lambda it: it.repeat(2, 1)), "score.weight"),
    "not finite": ("sequence", changed("score.weight", lambda it: it * torch.nan), "score.weight"),
    "stray tensor": (
        "sequence",
        lambda it: it | {"classifier.weight": it["score.weight"]},
        "classifier.weight",
    ),
    "no embedding": ("backbone", without("embed_tokens.weight"), "embed_tokens.weight"),
}


@pytest.mark.parametrize(("kind", "damage", "named"), DAMAGE.values(), ids=DAMAGE)
def test_damage(kind, damage, named, tmp_path):
    hf = saved_as(kind, tiny("qwen3", **TIED), tmp_path / "hf")
    write_hf(hf, damage(read_hf(hf)))
    assert named in zoo("verify", hf, status=1).stdout


def test_a_language_model_that_lost_its_head_is_damaged(tmp_path):
    hf = copy_of(tiny("qwen3"), tmp_path / "hf")
    write_hf(hf, without("lm_head.weight")(read_hf(hf)))
    assert "lm_head.weight" in zoo("verify", hf, status=1).stdout


def test_another_head_differs(tmp_path):
    hf = saved_as("sequence", tiny("qwen3"), tmp_path / "hf")
    other = write_hf(copy_of(hf, tmp_path / "other"), changed("score.weight", torch.neg)(read_hf(hf)))
    assert "score.weight" in zoo("verify", hf, other, status=1).stdout
    zoo("verify", hf, tiny("qwen3"), status=1)


TWO_LAYERS = {"score.0.weight": (64, 64), "score.2.weight": (1, 64)}
REMOTE = dict(auto_map={"AutoModel": "modeling.Model"})
# The class, more of the config, whether `lm_head` is still there, and the head.
OWN_HEADS = {
    "Qwen2.5-Math-RM": ("Qwen2ForRewardModel", REMOTE, True, TWO_LAYERS),
    "Skywork-o1-PRM": ("Qwen2ForRewardModel", REMOTE, True, {"v_head.summary.weight": (1, 64)}),
    "TRL": ("Qwen3ForCausalLM", {}, True, {"v_head.summary.weight": (1, 64)}),
    "OpenRLHF": ("CriticModel", {}, False, {"value_head.weight": (1, 64)}),
    "ArmoRM": ("LlamaForRewardModelWithGating", {}, False, {"regression_layer.weight": (19, 64)}),
    "INF-ORM": ("INFORMForSequenceClassification", {}, False, TWO_LAYERS),
    "URM": (
        "LlamaForSequenceClassification",
        REMOTE,
        False,
        {"score.weight": (2, 64), "fc.0.weight": (8, 64)},
    ),
}


def with_own_head(case, to):
    name, config, keeps_head, shapes = OWN_HEADS[case]
    hf = copy_of(tiny("qwen3", **WIDE), to, architectures=[name], **config)
    head = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    return write_hf(hf, without("" if keeps_head else "lm_head.weight")(read_hf(hf)) | head), head


@pytest.mark.parametrize("case", OWN_HEADS)
def test_a_head_of_its_own_is_refused_by_name_and_is_no_damage(case, tmp_path):
    (hf, head), out = with_own_head(case, tmp_path / "hf"), tmp_path / "out"
    saying = ["a head of its own", list(head)[-1]]
    refused("convert", "hf-to-dist", hf, out, output=out, saying=saying)
    refused("forward", hf, "--tokens", TOKENS, "--out", out, output=out, saying=saying)
    zoo("quantize", hf, out, "--int4", "--group-size", 32)
    assert_same({name: read_hf(out)[name] for name in head}, head)
    for sides in [hf], [hf, out]:
        assert "the head" in [entry["what"] for entry in zoo_json("verify", *sides)["not_proved"]]
    write_hf(hf, without("model.norm.weight")(read_hf(hf)))
    assert "missing: model.norm.weight" in zoo("verify", hf, status=1).stdout


def test_a_linear_head_does_not_replace_another(tmp_path):
    (hf, _), out = with_own_head("Qwen2.5-Math-RM", tmp_path / "hf"), tmp_path / "out"
    train("sequence", tiny("qwen3", **WIDE), tmp_path / "adapter", 1)
    refused("merge", "lora", hf, tmp_path / "adapter", out, output=out, saying="another head")


def test_paddle_is_refused(tmp_path):
    hf, out = saved_as("sequence", tiny("qwen3"), tmp_path / "hf"), tmp_path / "out"
    refused("convert", "hf-to-paddle", hf, out, output=out, saying="only for Megatron's trainers")


WIDE = dict(hidden_size=64, intermediate_size=64, head_dim=32)


@pytest.mark.parametrize("kind", ["sequence", "backbone"])
def test_quantizing(kind, tmp_path):
    hf, out = saved_as(kind, tiny("qwen3", **WIDE), tmp_path / "hf", labels=32), tmp_path / "out"
    zoo("quantize", hf, out, "--int4", "--group-size", 32)
    if kind == "sequence":
        assert torch.equal(read_hf(out)["score.weight"], read_hf(hf)["score.weight"])
        assert "score" in config_of(out)["quantization_config"]["ignore"]
    plain = transformers.CompressedTensorsConfig(run_compressed=False)
    model = AUTO[kind].from_pretrained(out, quantization_config=plain).float()
    assert_runs_as(out, outputs(model), tmp_path)
    assert "differ by" in zoo("verify", hf, out).stdout
    if kind == "backbone":
        assert "KL" in zoo("verify", hf, out, "--max-kl", 0.1, status=2).stderr


@pytest.mark.parametrize("kind", ["sequence", "backbone"])
def test_calibrating(kind, tmp_path):
    """GPTQ's codes are those that it gives the language model."""
    causal, text = tiny("qwen3", **WIDE), tmp_path / "tokens.jsonl"
    text.write_text(json.dumps({"input_ids": list(range(128))}))
    options = ["--int4", "--group-size", 32, "--method", "gptq", "--calibration", text, "--seq-len", 128]
    codes = []
    for index, hf in enumerate([causal, saved_as(kind, causal, tmp_path / "hf")]):
        zoo("quantize", hf, tmp_path / f"out{index}", *options)
        tensors = read_hf(tmp_path / f"out{index}")
        codes.append({name.removeprefix("model."): it for name, it in tensors.items() if "layers." in name})
    assert_same(*codes)


@torch.no_grad()
def train(kind, base, folder, labels, vocabulary=None, **options):
    """Save an adapter for a language model that is loaded as a classifier, and return PEFT's merge."""
    task = dict(sequence="SEQ_CLS", token="TOKEN_CLS")[kind]
    config = peft.LoraConfig(task_type=task, r=4, **dict(target_modules=["q_proj", "v_proj"]) | options)
    with warnings.catch_warnings(action="ignore"):
        model = from_causal(kind, base, labels)
        if vocabulary:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        model = peft.get_peft_model(model, config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        return model.merge_and_unload().eval()


ADAPTERS = {
    "untied": ("sequence", "llama", {}, 1, {}),
    "tied embedding": ("sequence", "qwen3", TIED, 2, dict(target_modules=["embed_tokens", "q_proj"])),
    "tokens": ("token", "qwen2", {}, 3, dict(target_modules=["o_proj", "up_proj"])),
    "a new padding token": ("sequence", "llama", {}, 1, dict(vocabulary=201)),
    "a new padding token, tied": ("sequence", "qwen3", TIED, 1, dict(vocabulary=201)),
    "multimodal": ("sequence", "gemma3", {}, 1, {}),
    "text of a multimodal family": ("sequence", "gemma3_text", {}, 1, {}),
    "MTP layers": (
        "sequence",
        "deepseek_v3",
        dict(num_nextn_predict_layers=1),
        1,
        dict(target_modules=["o_proj"]),
    ),
    "backbone": ("sequence", "qwen3", {}, 1, {}),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_makes_a_classifier_of_its_base(case, tmp_path):
    kind, family, config, labels, options = ADAPTERS[case]
    base, adapter, out = tiny(family, **config), tmp_path / "adapter", tmp_path / "out"
    if case == "backbone":
        base = saved_as("backbone", base, tmp_path / "base")
    merged = train(kind, base, adapter, labels, **options)
    zoo("merge", "lora", base, adapter, out)
    assert config_of(out)["architectures"] == [type(merged).__name__]
    assert not any("head" in name for name in read_hf(out))
    ours = load(kind, out).state_dict()
    assert sorted(ours) == sorted(merged.state_dict())
    for name, exact in merged.state_dict().items():
        assert_one_rounding(ours[name].bfloat16(), exact)
    zoo("verify", base, out, "--lora", adapter)


def test_an_adapter_on_a_quantized_base(tmp_path):
    causal, base, out = tiny("qwen3", **WIDE), tmp_path / "base", tmp_path / "out"
    zoo("quantize", causal, base, "--int4", "--group-size", 32)
    train("sequence", causal, tmp_path / "adapter", 1)
    zoo("merge", "lora", base, tmp_path / "adapter", out)
    assert "score" in config_of(out)["quantization_config"]["ignore"]
    zoo("verify", out)


def test_an_adapter_without_its_head_says_so(tmp_path):
    train("sequence", tiny("llama"), tmp_path / "adapter", 1)
    edit(tmp_path / "adapter", without("base_model.model.score.weight"))
    done = zoo("merge", "lora", tiny("llama"), tmp_path / "adapter", tmp_path / "out")
    assert "no classifier" in done.stderr


def test_a_family_of_ones_own_gets_both(tmp_path):
    """Its file has a `block model` of its own, and says nothing of other heads."""
    mapping = tmp_path / "okapi.zoo"
    mapping.write_text(
        """zoo 1
        family okapi for megatron
        include llama
        block model {
          embedding model.embed_tokens.weight <=> embedding.word_embeddings.weight [V @vocab, H]
          for l in L {
            under model.layers.{l} <=> decoder.layers.{l @pp} { use layer(l) }
          }
          norm model.norm.weight <=> decoder.final_layernorm.weight [H]
          head lm_head.weight <=> output_layer.weight [V @vocab, H]
        }
        """
    )
    for kind in ["backbone", "token"]:
        llama = saved_as(kind, tiny("llama"), tmp_path / kind)
        hf = copy_of(llama, tmp_path / f"okapi-{kind}", model_type="okapi")
        dist = to_dist(hf, tmp_path / f"dist-{kind}", "--mapping", mapping)
        assert_runs_as(dist, outputs(load(kind, llama)), tmp_path, "--mapping", mapping)
        assert_same(exported(dist, tmp_path / f"back-{kind}", "--mapping", mapping), read_hf(hf))
