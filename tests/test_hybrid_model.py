"""`--trainer bridge`, against the checkpoints that Megatron-Bridge wrote."""

import shutil

import pytest
import torch
import yaml

from support import (
    FIXTURES,
    ROOT,
    assert_same,
    read_dist,
    read_hf,
    refused,
    weights_dir,
    zoo,
    zoo_json,
)
from verifying import to_dist, verify

BRIDGE = FIXTURES / "bridge"
PATTERNS = dict(qwen3=None, qwen3_5="G-*-/*-", qwen3_5_moe="GE*E/*E", glm_moe_dsa="D-DE")
# Fields of run_config.yaml that choose kernels or pad, and those that Bridge fills where they have no effect.
FREE = {
    "apply_rope_fusion",
    "ffn_hidden_size",
    "make_vocab_size_divisible_by",
    "moe_grouped_gemm",
}


def fields_of(root):
    model = yaml.safe_load((weights_dir(root) / "run_config.yaml").read_text())["model"]
    return model | {f"transformer.{field}": value for field, value in model.pop("transformer").items()}


@pytest.mark.parametrize("name", PATTERNS)
def test_what_bridge_saved_exports_exactly_and_verifies(name, tmp_path):
    hf, dist = BRIDGE / name / "hf", BRIDGE / name / "megatron"
    account = zoo_json("convert", "dist-to-hf", dist, tmp_path / "out", "--origin", hf, "--no-sync")
    assert account["warnings"] == []
    assert_same(read_hf(tmp_path / "out"), read_hf(hf))
    assert zoo_json("inspect", dist, "--origin", hf)["trainer"] == "bridge"
    assert verify(hf, dist, "--trainer", "bridge")["forward"]


@pytest.mark.parametrize("name", PATTERNS)
def test_what_zoo_writes_is_what_bridge_saved(name, tmp_path):
    hf, theirs = BRIDGE / name / "hf", BRIDGE / name / "megatron"
    ours = to_dist(hf, tmp_path / "dist", "--trainer", "bridge", "--tp", 2, "--pp", 2)
    (have, our_states), (want, their_states) = read_dist(ours), read_dist(theirs)
    assert our_states == their_states
    assert_same(*({key: tensor.float() for key, tensor in it.items()} for it in (have, want)))
    for path in ("latest_train_state.pt", "iter_0000000/train_state.pt"):
        assert_same(torch.load(ours / path), torch.load(theirs / path))

    have, want = fields_of(ours), fields_of(theirs)
    assert have.get("hybrid_layer_pattern") == PATTERNS[name]
    for key, value in have.pop("vision_config", {}).items():
        assert key in ("dtype", "deepstack_visual_indexes") or want["vision_config"][key] == value
    # Bridge's file has other spellings for these two.
    assert have.pop("transformer.activation_func")["_target_"].endswith(want["transformer.activation_func"])
    assert have.pop("transformer.experimental_attention_variant", None) in (None, "dsa", "gated_delta_net")
    is_free = lambda field: field.split(".")[-1] in FREE or field.endswith("_parallel_size")  # noqa: E731
    assert {
        field: value for field, value in have.items() if not is_free(field) and want[field] != value
    } == {}
    verify(hf, ours, "--trainer", "bridge")


def test_the_pass_finds_a_wrong_numbering_that_a_round_trip_hides(tmp_path):
    text = (ROOT / "mappings" / "blocks" / "hybrid_model.zoo").read_text()
    wrong = tmp_path / "hybrid_model.zoo"
    wrong.write_text(text.replace("place // 2, place % 2", "place // 2, 1 - place % 2"))
    hf = BRIDGE / "qwen3_5" / "hf"
    dist = to_dist(hf, tmp_path / "dist", "--trainer", "bridge", "--mapping", wrong)
    zoo("convert", "dist-to-hf", dist, tmp_path / "back", "--no-sync", "--mapping", wrong)
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))
    assert "decoder.layers.0.self_attention" in str(verify(hf, dist, "--mapping", wrong, passes=False))


def test_reshard_turns_each_kind_of_model_into_the_other(tmp_path):
    hf, hybrid = BRIDGE / "qwen3_5_moe" / "hf", BRIDGE / "qwen3_5_moe" / "megatron"
    zoo("convert", "reshard", hybrid, tmp_path / "gpt", "--origin", hf, "--trainer", "megatron", "--no-sync")
    assert "language_model.decoder.final_layernorm.weight" in read_dist(tmp_path / "gpt")[0]
    verify(tmp_path / "gpt", "--trainer", "bridge", passes=False)
    zoo("convert", "reshard", tmp_path / "gpt", tmp_path / "hybrid", "--trainer", "bridge", "--no-sync")
    assert read_dist(tmp_path / "hybrid")[0].keys() == read_dist(hybrid)[0].keys()
    verify(hf, tmp_path / "hybrid", "--exact")


def test_a_pattern_is_printed_checked_and_settles_the_trainer(tmp_path):
    hf, out = BRIDGE / "qwen3_5_moe" / "hf", tmp_path / "out"
    launch = zoo_json("args", hf, "--trainer", "bridge")
    assert (launch["flags"]["--hybrid-layer-pattern"], launch["flags"]["--num-layers"]) == ("GE*E/*E", 4)
    assert "--hybrid-layer-pattern" not in zoo_json("args", hf, "--trainer", "megatron")["flags"]
    command = ["convert", "hf-to-dist", hf, out, "--dry-run"]
    staged = [*launch["words"], "--hybrid-layer-pattern", "GE|*E/*E"]
    assert "bridge" in str(zoo_json(*command, "--", *staged))
    other = [*launch["words"], "--hybrid-layer-pattern", "*EGE/*E"]
    refused(*command, "--", *other, output=out, saying="calls for GE*E")


def test_a_run_with_another_pattern_is_refused(tmp_path):
    run = shutil.copytree(BRIDGE / "qwen3_5" / "megatron", tmp_path / "run")
    path, out = weights_dir(run) / "run_config.yaml", tmp_path / "out"
    path.write_text(path.read_text().replace("G-*-/*-", "G-M-/*-"))
    command = ["convert", "dist-to-hf", run, out, "--origin", BRIDGE / "qwen3_5" / "hf"]
    refused(*command, output=out, saying=["G-M-", "G-*-"])


def test_what_bridge_cannot_load_is_refused(tmp_path):
    out = tmp_path / "out"
    command = ["convert", "hf-to-dist", BRIDGE / "qwen3_5" / "hf", out, "--trainer", "bridge"]
    refused(*command, "--format", "legacy", output=out, saying="per-rank")
    refused(*command, "--pp", 2, "--decoder-last-pipeline-num-layers", 1, output=out, saying="even")


def test_force_replaces_what_zoo_wrote_for_bridge_and_not_a_run(tmp_path):
    hf = BRIDGE / "qwen3" / "hf"
    dist = to_dist(hf, tmp_path / "dist", "--trainer", "bridge")
    again = zoo("convert", "hf-to-dist", hf, dist, "--trainer", "bridge", "--force")
    assert f"checkpoint.pretrained_checkpoint={dist}" in again.stdout
    to_dist(hf, dist, "--force")
    assert sorted(path.name for path in dist.iterdir()) == ["latest_checkpointed_iteration.txt", "release"]
    run = shutil.copytree(BRIDGE / "qwen3" / "megatron", tmp_path / "run")
    assert "training run" in zoo("convert", "hf-to-dist", hf, run, "--force", status=2).stderr


def test_glm_5s_mtp_layers_are_written_only_when_asked_for(tmp_path):
    hf = FIXTURES / "slime" / "glm_moe_dsa_mtp" / "hf"
    plain = to_dist(hf, tmp_path / "plain", "--trainer", "bridge")
    assert not any(key.startswith("mtp.") for key in read_dist(plain)[0])
    asked = to_dist(hf, tmp_path / "asked", "--trainer", "bridge", "--", "--mtp-num-layers", 1)
    assert fields_of(asked)["hybrid_layer_pattern"].endswith("/DE")
    verify(hf, asked, "--exact")


def test_sparse_attention_for_megatron_has_the_norms_that_bridges_megatron_saved(tmp_path):
    folder = BRIDGE / "glm_moe_dsa"
    ours = to_dist(folder / "hf", tmp_path / "dist", "--trainer", "megatron")
    of_first_attention = lambda root: {key for key in read_dist(root)[0] if "0.self_attention" in key}  # noqa: E731
    assert of_first_attention(ours) == of_first_attention(folder / "megatron")


@pytest.mark.parametrize("trainer, module", [("megatron", "mtp_model_layer"), ("slime", "transformer_layer")])
def test_per_rank_files_name_the_mtp_layer_as_the_trainers_megatron_does(trainer, module, tmp_path):
    dist = to_dist(
        FIXTURES / "slime" / "mimo" / "hf", tmp_path / "dist", "--trainer", trainer, "--format", "legacy"
    )
    names = torch.load(weights_dir(dist) / "mp_rank_00" / "model_optim_rng.pt", weights_only=False)["model"]
    inner = {name.split(".")[3] for name in names if name.startswith("mtp.") and "self_attention" in name}
    assert inner == {module}


def test_without_a_trainer_per_rank_files_keep_the_released_name_and_say_so(tmp_path):
    dist = tmp_path / "dist"
    account = zoo_json("convert", "hf-to-dist", FIXTURES / "native/deepseek_v3/hf", dist, "--format=legacy")
    assert any("--trainer megatron" in note for note in account["notes"])
    names = torch.load(weights_dir(dist) / "mp_rank_00" / "model_optim_rng.pt", weights_only=False)["model"]
    inner = {name.split(".")[3] for name in names if name.startswith("mtp.") and "self_attention" in name}
    assert inner == {"transformer_layer"}


def test_flags_for_megatron_never_have_mtp_layers_with_m_rope():
    hf = BRIDGE / "qwen3_5" / "hf"
    launch = zoo_json("args", hf, "--vision")
    assert (
        launch["flags"]["--position-embedding-type"] == "mrope" and "--mtp-num-layers" not in launch["flags"]
    )
    assert any("MTP" in note for note in launch["notes"])
    checked = zoo_json("args", hf, "--check", "--", *launch["words"], "--mtp-num-layers", 1, status=1)
    assert "mrope" in checked["refusal"]
