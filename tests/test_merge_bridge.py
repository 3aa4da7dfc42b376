"""Megatron-Bridge's LoRA checkpoints: merged into a base, and exported for PEFT."""

import contextlib
import json
import os
import subprocess
import sys

import peft
import pytest
import torch
from torch.distributed import checkpoint

from adapters import assert_close, load, logits
from mock_hub import REPOSITORY, MockHub
from runs import same_files
from support import (
    JUDGE,
    ROOT,
    assert_same,
    bridge_judge,
    judge_process,
    read_dist,
    read_hf,
    refused,
    tiny,
    zoo,
    zoo_json,
)

LINEARS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "_proj", "router", "output_layer")


def to_dist(base, out, *options):
    zoo("convert", "hf-to-dist", base, out, "--trainer", "megatron", "--no-sync", *options)
    return out


def save(folder, tensors, alpha=6):
    """A checkpoint with the files that Bridge writes."""
    step = folder / "iter_0000010"
    checkpoint.save(tensors, checkpoint_id=step, no_dist=True)
    torch.save({"iteration": 10}, step / "common.pt")
    (step / "metadata.json").write_text(
        json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1})
    )
    (step / "run_config.yaml").write_text(
        f"peft:\n  _target_: megatron.bridge.peft.lora.LoRA\n  alpha: {alpha}\n"
    )
    (folder / "latest_checkpointed_iteration.txt").write_text("10")
    return folder


def factors(weights, expert_rank=4):
    """Random factors for each linear layer among Megatron's tensors, and the sums that they stand for."""
    torch.manual_seed(0)
    adapter, sums = {}, {key: weight.float() for key, weight in weights.items()}
    for key, weight in weights.items():
        if (module := key.removesuffix(".weight")).endswith(LINEARS) and "vision" not in key:
            (*leading, rows, columns), rank = weight.shape, expert_rank if ".experts." in key else 4
            a, b = 0.1 * torch.randn(*leading, rank, columns), 0.1 * torch.randn(*leading, rows, rank)
            b[..., 200:, :] *= module != "output_layer"  # The padding of the vocabulary.
            adapter |= {f"{module}.adapter.linear_in.weight": a, f"{module}.adapter.linear_out.weight": b}
            sums[key] += 6 / rank * b @ a
    return adapter, sums


def check_export(base, adapter, merged, tmp_path, peft_loads=True):
    """The export merges to the same weights, and PEFT computes the same logits with it."""
    zoo("convert", "dist-to-hf", adapter, tmp_path / "peft", "--origin", base)
    zoo("merge", "lora", base, tmp_path / "peft", tmp_path / "again", "--dtype", "f32")
    assert_same(read_hf(tmp_path / "again"), read_hf(merged))
    if peft_loads:
        assert_close(
            logits(peft.PeftModel.from_pretrained(load(base), tmp_path / "peft")), logits(load(merged))
        )


def test_parts_with_another_alpha_do_not_meet(tmp_path):
    base, out = tiny("qwen3"), tmp_path / "out"
    adapter = save(tmp_path / "adapter", factors(read_dist(to_dist(base, tmp_path / "dist"))[0])[0])
    zoo("merge", "lora", base, adapter, out, "--part=0/2")
    config = adapter / "iter_0000010" / "run_config.yaml"
    config.write_text(config.read_text().replace("alpha: 6", "alpha: 9"))
    assert "discarded" in zoo("merge", "lora", base, adapter, out, "--part=1/2").stderr
    assert not out.exists()


def test_the_run_of_an_adapter_is_held_against_the_base(tmp_path):
    base, out = tiny("qwen3"), tmp_path / "out"
    adapter = save(tmp_path / "adapter", factors(read_dist(to_dist(base, tmp_path / "dist"))[0])[0])
    with open(adapter / "iter_0000010" / "run_config.yaml", "a") as file:
        file.write("model:\n  rotary_base: 5000000\n")
    for command in (
        ["merge", "lora", base, adapter, out],
        ["convert", "dist-to-hf", adapter, out, "--origin", base],
    ):
        refused(*command, output=out, saying="(rotary_base) is 5000000 in the checkpoint and 10000")
        assert "5000000" in zoo(*command, "--accept", "rotary_base", "--dry-run").stderr


def test_an_adapter_on_the_hub_is_exported_as_a_local_one(tmp_path):
    base = tiny("qwen3")
    adapter = save(tmp_path / "adapter", factors(read_dist(to_dist(base, tmp_path / "dist"))[0])[0])
    zoo("convert", "dist-to-hf", adapter, tmp_path / "local", "--origin", base)
    with contextlib.closing(MockHub(adapter)) as hub:
        env = dict(
            HF_ENDPOINT=hub.url,
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_OFFLINE="0",
            NO_PROXY="127.0.0.1",
        )
        done = zoo(
            "convert", "dist-to-hf", REPOSITORY, tmp_path / "hub", "--origin", base, env=env, status=None
        )
    if "without Hub support" in done.stderr:
        pytest.skip("zoo was built without the feature `hub`")
    assert done.returncode == 0, done.stderr
    assert same_files(tmp_path / "local", tmp_path / "hub")


@pytest.mark.parametrize(
    ("family", "expert_rank"),
    [
        ("qwen3", 4),
        ("phi3", 4),
        ("qwen3_moe", 2),
        ("deepseek_v3", 4),
        ("gpt_oss", 4),
        ("qwen3_5_moe", 4),
        ("mimo", 4),
        ("nemotron_h", 4),
    ],
)
def test_merge_adds_each_product_to_megatrons_tensor(family, expert_rank, tmp_path):
    base, merged = tiny(family), tmp_path / "merged"
    tensors, sums = factors(read_dist(to_dist(base, tmp_path / "dist"))[0], expert_rank)
    adapter = save(tmp_path / "adapter", tensors)
    zoo("merge", "lora", base, adapter, merged, "--dtype", "f32")
    actual = read_dist(to_dist(merged, tmp_path / "result"))[0]
    assert actual.keys() == sums.keys()
    for key, expected in sums.items():
        assert_close(actual[key], expected, 1e-6)
    # PEFT refuses an adapter on Mamba's out_proj.
    check_export(base, adapter, merged, tmp_path, peft_loads=family not in ("mimo", "nemotron_h"))


def test_the_rows_of_mambas_in_proj_lie_rank_by_rank(tmp_path):
    base, merged, name = tiny("nemotron_h"), tmp_path / "merged", "backbone.layers.0.mixer.in_proj.weight"
    torch.manual_seed(0)
    a, b = 0.1 * torch.randn(4, 48), 0.1 * torch.randn(224, 4)
    module = "decoder.layers.0.mixer.in_proj.adapter"
    by_rank = torch.cat([part.chunk(2)[rank] for rank in (0, 1) for part in b.split([64, 64, 40, 40, 16])])
    factors = {f"{module}.linear_in.weight": a, f"{module}.linear_out.weight": by_rank}
    adapter = save(tmp_path / "adapter", factors)
    with open(adapter / "iter_0000010" / "run_config.yaml", "a") as file:
        file.write("model:\n  tensor_model_parallel_size: 2\n")
    zoo("merge", "lora", base, adapter, merged, "--dtype", "f32")
    assert_close(read_hf(merged)[name], read_hf(base)[name].float() + 6 / 4 * b @ a, 1e-6)


@pytest.mark.parametrize(("family", "on_routers"), [("deepseek_v3", True), ("glm4_moe", False)])
def test_the_router_biases_that_bridge_0_8_saves_go_with_the_adapter(family, on_routers, tmp_path):
    base, merged = tiny(family), tmp_path / "merged"
    weights = read_dist(to_dist(base, tmp_path / "dist"))[0]
    pairs, sums = factors({key: it for key, it in weights.items() if on_routers or "router" not in key})
    biases = {key: bias.float() for key, bias in weights.items() if key.endswith("router.expert_bias")}
    unchanged = save(tmp_path / "unchanged", pairs | biases)
    zoo("convert", "dist-to-hf", unchanged, tmp_path / "plain", "--origin", base)
    assert all(".lora_" in key for key in read_hf(tmp_path / "plain"))

    moved = {key: torch.randn_like(bias) for key, bias in biases.items()}
    adapter = save(tmp_path / "adapter", pairs | moved)
    assert zoo_json("merge", "lora", base, adapter, merged, "--dtype", "f32")["warnings"] == []
    actual = read_dist(to_dist(merged, tmp_path / "result"))[0]
    torch.testing.assert_close(actual, weights | sums | moved, atol=1e-5, rtol=0, check_dtype=False)
    check_export(base, adapter, merged, tmp_path)
    export = zoo_json("convert", "dist-to-hf", adapter, tmp_path / "dry", "--origin", base, "--dry-run")
    assert any("router biases" in warning for warning in export["warnings"])


FC2 = "decoder.layers.mlp.linear_fc2.adapter"
BAD = {
    "no partner": (lambda tensors: tensors.pop(f"{FC2}.linear_in.weight"), "partner"),
    "unknown key": (
        lambda tensors: tensors.update({"x.adapter.linear_in.weight": torch.ones(2, 2)}),
        "x.adapter",
    ),
    "other depth": (
        lambda tensors: tensors.update({f"{FC2}.linear_in.weight": torch.ones(5, 4, 80)}),
        "4 layers",
    ),
    "other width": (
        lambda tensors: tensors.update({f"{FC2}.linear_out.weight": torch.ones(4, 40, 4)}),
        "48 rows",
    ),
}


@pytest.mark.parametrize("case", [*BAD, "no alpha"])
def test_bad_checkpoint_is_refused(case, tmp_path):
    base, out = tiny("qwen3"), tmp_path / "out"
    tensors = factors(read_dist(to_dist(base, tmp_path / "dist"))[0])[0]
    change, saying = BAD.get(case, (len, "peft.alpha"))
    change(tensors)
    adapter = save(tmp_path / "adapter", tensors, alpha=6 if case in BAD else "null")
    refused("merge", "lora", base, adapter, out, output=out, saying=saying)


GATED_DELTA = ["linear_qkv", "in_proj", "out_proj", "linear_fc1", "linear_fc2"]


@pytest.mark.slow
@pytest.mark.skipif(
    "MEGATRON_BRIDGE" not in os.environ, reason="MEGATRON_BRIDGE must name Bridge's src folder"
)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", dict(tp=2)),
        ("qwen3", dict(kind="CanonicalLoRA", tp=2)),
        ("phi3", dict(kind="CanonicalLoRA")),
        ("qwen3", dict(kind="DoRA")),
        ("qwen3_moe", dict(ep=2, normalize_moe_lora=True)),
        ("qwen3_5", dict(tp=2, target_modules=GATED_DELTA)),
        ("qwen3_next", dict(target_modules=GATED_DELTA)),
        ("deepseek_v3", dict(target_modules=["linear_q*_proj", "linear_kv*_proj", "linear_fc1", "router"])),
    ],
)
def test_logits_are_those_of_bridges_own_code(family, options, tmp_path):
    base, adapter, merged = tiny(family), tmp_path / "adapter", tmp_path / "merged"
    inputs = os.environ["MEGATRON_BRIDGE"], base, to_dist(base, tmp_path / "dist", "--no-mtp", "--text-only")
    command = [sys.executable, ROOT / "tests/bridge_adapter.py", *inputs, adapter]
    environment = os.environ | {"PYTHONPATH": str(JUDGE)}
    subprocess.run([*command, json.dumps(options | dict(dim=4, alpha=6))], check=True, env=environment)
    tokens, expected = torch.load(adapter / "logits.pt")
    zoo("merge", "lora", base, adapter, merged, "--dtype", "f32")
    assert (logits(load(base), tokens) - expected).abs().max() > 0.1
    # Bridge's own rounding takes most of the tolerance in linear attention, so add none here.
    assert_close(logits(load(merged).double(), tokens), expected)
    check_export(base, adapter, merged, tmp_path)


@pytest.fixture(scope="module")
def bridges_lora(bridge_python):
    with judge_process(bridge_python, "lora_judge.py") as process:
        yield process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config", "tp", "targets"),
    [
        ("qwen3", {}, 2, ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]),
        ("qwen3_5", {}, 2, GATED_DELTA),
        ("glm_moe_dsa", dict(indexer_rope_interleave=True), 1, ["linear_q_up_proj", "linear_proj"]),
    ],
)
def test_logits_are_those_of_bridge_0_8(bridges_lora, family, config, tp, targets, tmp_path):
    """The last two are `HybridModel`s, whose `run_config.yaml` has the TP in another place."""
    base, adapter, merged = tiny(family, **config), tmp_path / "adapter", tmp_path / "merged"
    bridge_judge(bridges_lora, base, adapter, "--tp", tp, "--targets", *targets)
    tokens, expected = torch.load(adapter / "logits.pt")
    zoo("merge", "lora", base, adapter, merged, "--dtype", "f32")
    before = logits(load(base), tokens)
    expected = expected[..., : before.shape[-1]]  # TP pads the vocabulary.
    assert (before - expected).abs().max() > 0.1
    assert_close(logits(load(merged).double(), tokens), expected)
    check_export(base, adapter, merged, tmp_path)
