"""The checkpoints of verl, DeepSpeed, NeMo Automodel and Megatron-FSDP."""

import argparse
import importlib.util
import json
import pickle
import re
import shutil
import types

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed import checkpoint as dcp

from support import (
    FIXTURES,
    assert_same,
    bridge_judge,
    copy_of,
    judge_process,
    read_dist,
    read_hf,
    refused,
    run_judge_script,
    weights_dir,
    zoo,
    zoo_json,
)
from test_bridge_judge import in_bf16, model

TRAINERS = FIXTURES / "trainers"
HF = TRAINERS / "verl/hf"
INNERMOST = {
    "verl": "global_step_1/actor",
    "zero2": "global_step1",
    "zero3": "global_step1",
    "automodel": "epoch_0_step_5/model",
}
FORMATS = {"verl": "verl", "zero2": "deepspeed", "zero3": "deepspeed", "automodel": "dcp_safetensors"}
OPTIMIZER = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def export(source, out, *options):
    zoo("convert", "dist-to-hf", source, out, *options)
    return read_hf(out)


def not_exported(source, tmp_path, *options, saying):
    out = tmp_path / "out"
    return refused("convert", "dist-to-hf", source, out, *options, output=out, saying=saying)


def weights_of(name, tmp_path):
    """The innermost folder of a copy of a fixture."""
    return copy_of(TRAINERS / name / "checkpoint", tmp_path / "run") / INNERMOST[name]


def save_ranks(kind, hf, out, *options):
    done = run_judge_script("save_ranks", kind, hf, out, *options)
    assert done.returncode == 0, done.stdout
    return out


@pytest.mark.parametrize("name", INNERMOST)
def test_the_root_the_step_and_the_innermost_folder_export_exactly(tmp_path, name):
    hf, levels = TRAINERS / name / "hf", INNERMOST[name].split("/")
    for depth in range(len(levels) + 1):
        source = TRAINERS.joinpath(name, "checkpoint", *levels[:depth])
        assert_same(export(source, tmp_path / f"out{depth}", "--origin", hf), read_hf(hf))


@pytest.mark.parametrize("name", INNERMOST)
def test_other_commands_read_them(tmp_path, name):
    hf, source = TRAINERS / name / "hf", TRAINERS / name / "checkpoint"
    assert zoo_json("inspect", source, "--origin", hf)["format"] == FORMATS[name]
    zoo("verify", source, hf)
    zoo("verify", source, "--origin", hf)
    zoo("convert", "reshard", source, tmp_path / "theirs", "--origin", hf, "--dtype=bf16")
    zoo("convert", "hf-to-dist", hf, tmp_path / "ours")
    assert_same(read_dist(tmp_path / "theirs")[0], read_dist(tmp_path / "ours")[0])


@pytest.mark.parametrize("name", ["verl", "automodel"])
def test_the_config_beside_the_weights_is_the_origin(tmp_path, name):
    exported = export(TRAINERS / name / "checkpoint", tmp_path / "out", "--dtype=bf16")
    assert_same(exported, read_hf(TRAINERS / name / "hf"))


def test_a_step_of_transformers_trainer_is_the_origin_of_its_zero_files(tmp_path):
    step = copy_of(TRAINERS / "zero3/checkpoint", tmp_path / "run/checkpoint-1")
    shutil.copy(TRAINERS / "zero3/hf/config.json", step)
    done = zoo("convert", "dist-to-hf", tmp_path / "run", tmp_path / "out")
    assert "stay in float32" in done.stdout
    assert_same(read_hf(tmp_path / "out"), {k: t.float() for k, t in read_hf(TRAINERS / "zero3/hf").items()})


def test_the_current_folder_finds_the_origin_above_it(tmp_path):
    step = copy_of(TRAINERS / "zero3/checkpoint", tmp_path / "checkpoint-1")
    shutil.copy(TRAINERS / "zero3/hf/config.json", step)
    zoo("convert", "dist-to-hf", ".", tmp_path / "out", "--dtype=bf16", cwd=step / "global_step1")
    assert_same(read_hf(tmp_path / "out"), read_hf(TRAINERS / "zero3/hf"))


def test_bridge_names_its_origin(tmp_path):
    run = copy_of(FIXTURES / "bridge/qwen3", tmp_path / "run")
    assert_same(export(run / "megatron", tmp_path / "found"), read_hf(run / "hf"))
    assert "names and shapes as in the config" in zoo("verify", run / "megatron").stdout
    shutil.rmtree(run / "hf")
    not_exported(run / "megatron", tmp_path, saying=["run_config.yaml", "hf does not exist", "--origin"])
    assert "not proved: names and shapes" in zoo("verify", run / "megatron").stdout


def verls_megatron_step(root, below):
    """The folder of `dist_ckpt` and `huggingface`: `actor/model`, or in older versions `actor`."""
    (folder := root / "global_step_3/actor" / below).mkdir(parents=True)
    (root / "latest_checkpointed_iteration.txt").write_text("3")
    return folder


@pytest.mark.parametrize("below", ["model", ""])
def test_verls_megatron_weights_take_the_config_beside_them(tmp_path, below):
    saved, folder = FIXTURES / "bridge/qwen3_5", verls_megatron_step(tmp_path / "run", below)
    without_settings = shutil.ignore_patterns("run_config.yaml", "train_state.pt")
    shutil.copytree(weights_dir(saved / "megatron"), folder / "dist_ckpt", ignore=without_settings)
    shutil.copytree(saved / "hf", folder / "huggingface")
    for depth, source in enumerate([tmp_path / "run", folder, folder / "dist_ckpt"]):
        assert_same(export(source, tmp_path / f"out{depth}"), read_hf(saved / "hf"))


@pytest.mark.parametrize("below, optimizer", [("model", "../optimizer/dist_ckpt"), ("", "dist_ckpt")])
def test_verls_megatron_backend_may_save_the_weights_only_for_transformers(tmp_path, below, optimizer):
    folder = verls_megatron_step(tmp_path / "run", below)
    shutil.copytree(HF, folder / "huggingface")
    state = {"optimizer.state.exp_avg.embedding.word_embeddings.weight": torch.ones(2)}
    dcp.save(state, checkpoint_id=folder / optimizer, no_dist=True)
    (folder / optimizer / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    zoo("verify", tmp_path / "run", HF, "--exact", "--weights-only")
    not_exported(tmp_path / "run", tmp_path, saying=f"{folder / 'huggingface'} is a Hugging Face checkpoint")


def test_verls_optimizer_apart_from_the_weights_is_named(tmp_path):
    saved, folder = FIXTURES / "optimizer", verls_megatron_step(tmp_path / "run", "model")
    shutil.copytree(weights_dir(FIXTURES / "bridge/qwen3/megatron"), folder / "dist_ckpt")
    shutil.copytree(weights_dir(saved / "dp_reshardable"), folder.parent / "optimizer/dist_ckpt")
    options = ["--origin", FIXTURES / "bridge/qwen3/hf", "--master-weights"]
    not_exported(tmp_path / "run", tmp_path, *options, saying="apart from the weights")


@pytest.mark.parametrize(
    "name, file, rank",
    [
        ("verl", "model_world_size_2_rank_0.pt", 0),
        ("verl", "model_world_size_2_rank_1.pt", 1),
        ("zero2", OPTIMIZER.format(0), 0),
        ("zero2", OPTIMIZER.format(1), 1),
        ("zero3", OPTIMIZER.format(1), 1),
        ("zero3", "zero_pp_rank_0_mp_rank_00_model_states.pt", 0),
        ("zero3", "zero_pp_rank_1_mp_rank_00_model_states.pt", 1),
        ("automodel", "shard-00001-model-00001-of-00001.safetensors", 0),
        ("automodel", "shard-00002-model-00001-of-00001.safetensors", 1),
    ],
)
def test_a_missing_rank_is_named(tmp_path, name, file, rank):
    (weights_of(name, tmp_path) / file).unlink()
    origin = ["--origin", TRAINERS / name / "hf"]
    not_exported(tmp_path / "run", tmp_path, *origin, saying=[file, f"rank {rank}", "missing"])
    zoo("verify", tmp_path / "run", *origin, status=1)


def test_the_origin_shows_a_missing_rank_of_an_unmapped_family(tmp_path):
    (weights_of("automodel", tmp_path) / "shard-00002-model-00001-of-00001.safetensors").unlink()
    origin = copy_of(TRAINERS / "automodel/hf", tmp_path / "origin", model_type="unmapped")
    not_exported(tmp_path / "run", tmp_path, "--origin", origin, saying="shard-00002")


def test_a_rank_that_is_a_copy_of_another_is_refused(tmp_path):
    folder = weights_of("verl", tmp_path)
    shutil.copy(folder / "model_world_size_2_rank_0.pt", folder / "model_world_size_2_rank_1.pt")
    not_exported(folder, tmp_path, saying="different saves")


class DeepSpeedsClasses(pickle.Unpickler):
    """Reads them as plain values, since DeepSpeed need not be installed."""

    def find_class(self, module, name):
        if module.startswith("deepspeed."):
            return int if name.endswith("Enum") else argparse.Namespace
        return super().find_class(module, name)


@pytest.mark.parametrize(
    "name, inner", [("zero2", "base_optimizer_state"), ("zero3", "optimizer_state_dict")]
)
def test_a_rank_of_another_step_is_refused(tmp_path, name, inner):
    path = weights_of(name, tmp_path) / OPTIMIZER.format(1)
    module = types.SimpleNamespace(__name__="pickle", Unpickler=DeepSpeedsClasses)
    saved = torch.load(path, weights_only=False, pickle_module=module)
    for state in saved["optimizer_state_dict"][inner]["state"].values():
        state["step"] = state["step"] + 1
    torch.save(saved, path)
    not_exported(path.parent, tmp_path, "--origin", TRAINERS / name / "hf", saying="not of one step")


@pytest.mark.parametrize(
    "name, file", [("verl", "model_world_size_2_rank_1.pt"), ("zero3", OPTIMIZER.format(1))]
)
def test_a_flipped_bit_is_found(tmp_path, name, file):
    path, hf = weights_of(name, tmp_path) / file, TRAINERS / name / "hf"
    data = bytearray(path.read_bytes())
    data[data.index(read_hf(hf)["model.embed_tokens.weight"][-1].float().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    not_exported(path.parent, tmp_path, "--origin", hf, saying=["CRC", file])


def test_zero_2_without_its_optimizer_gives_the_modules_weights(tmp_path):
    folder, hf = weights_of("zero2", tmp_path), TRAINERS / "zero2/hf"
    for rank in range(2):
        (folder / OPTIMIZER.format(rank)).unlink()
    assert_same(export(folder, tmp_path / "out", "--origin", hf), read_hf(hf))


@pytest.mark.parametrize(
    "file, saying",
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_0_expert_0_mp_rank_00_model_states.pt", "expert parallelism"),
    ],
)
def test_deepspeeds_other_layouts_are_named(tmp_path, file, saying):
    (weights_of("zero2", tmp_path) / file).touch()
    not_exported(tmp_path / "run", tmp_path, saying=[saying, "does not read"])


@pytest.mark.parametrize("file, saying", [("model.gguf", "GGUF"), ("_CHECKPOINT_METADATA", "Orbax")])
def test_a_format_that_is_not_read_is_named(tmp_path, file, saying):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / file).touch()
    for source in [tmp_path / "run", tmp_path / "run" / file]:
        not_exported(source, tmp_path, saying=[saying, "does not read"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "kind, ranks",
    [
        ("fsdp1", 3),
        ("safetensors", 3),
        slow("fsdp2", 7),
        slow("hsdp", 6),
        slow("fsdp1-without-mesh", 3),
        slow("fsdp1", 1),
    ],
)
def test_the_shares_of_pytorchs_fsdp_are_joined(tmp_path, kind, ranks):
    source = save_ranks(kind, HF, tmp_path / "run", f"--ranks={ranks}")
    assert_same(export(source, tmp_path / "out", "--origin", HF), read_hf(HF))


needs_deepspeed = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed"
)


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize("kind, ranks", [("zero1", 3), ("zero2", 5), ("zero3", 3)])
def test_the_master_weights_are_those_of_zero_to_fp32(tmp_path, kind, ranks):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    options = [f"--ranks={ranks}", "--rate=0.01", "--sub-group=1000", "--freeze=o_proj"]
    source = save_ranks(kind, HF, tmp_path / "run", *options)
    # Under stage 1, DeepSpeed's own script leaves out what is frozen.
    before = {name: tensor.float() for name, tensor in read_hf(HF).items()}
    theirs = {k: t.float() for k, t in get_fp32_state_dict_from_zero_checkpoint(source).items()}
    assert not torch.equal(theirs["lm_head.weight"], theirs["lm_head.weight"].bfloat16().float())
    assert all("o_proj" in name for name in before.keys() - theirs.keys())
    assert_same(export(source, tmp_path / "out", "--origin", HF, "--dtype=f32"), before | theirs)


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    """A PEFT adapter, PEFT's own merge of it, and three FSDP ranks with it. The last has no row of an `A`."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    folder = tmp_path_factory.mktemp("lora")
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(HF, dtype=torch.float32), config)
    model.save_pretrained(folder / "adapter")
    save_ranks("fsdp2", HF, folder / "run", "--ranks=3", "--adapter", folder / "adapter")
    (folder / "run/lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 6, "task_type": "CAUSAL_LM"}')
    return folder, model.merge_and_unload().state_dict()


def test_lora_is_merged(tmp_path, lora):
    folder, merged = lora
    options = ["--origin", HF, "--dtype=f32"]
    torch.testing.assert_close(export(folder / "run", tmp_path / "out", *options), dict(merged))
    zoo("verify", folder / "run", tmp_path / "out")
    zoo("merge", "lora", HF, folder / "run", tmp_path / "into", "--dtype=f32")
    torch.testing.assert_close(read_hf(tmp_path / "into"), dict(merged))


def test_lora_is_exported_for_peft(tmp_path, lora):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    folder, merged = lora
    exported = export(folder / "run", tmp_path / "out", "--adapter-only")
    assert_same(exported, load_file(folder / "adapter/adapter_model.safetensors"))
    base = AutoModelForCausalLM.from_pretrained(HF, dtype=torch.float32)
    assert_same(PeftModel.from_pretrained(base, tmp_path / "out").merge_and_unload().state_dict(), merged)
    refusing = tmp_path / "refusing"
    refusing.mkdir()
    not_exported(TRAINERS / "verl/checkpoint", refusing, "--adapter-only", saying="no LoRA adapter")


@pytest.mark.slow
@needs_deepspeed
@pytest.mark.parametrize("kind", ["zero1", "zero2", "zero3"])
def test_lora_under_zero_is_merged_and_exported(tmp_path, lora, kind):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    # The run is in bf16, which rounds the factors.
    adapter = copy_of(lora[0] / "adapter", tmp_path / "adapter")
    weights = adapter / "adapter_model.safetensors"
    factors = {name: tensor.bfloat16().float() for name, tensor in load_file(weights).items()}
    save_file(factors, weights)
    run = save_ranks(kind, HF, tmp_path / "run", "--ranks=3", "--adapter", adapter)
    shutil.copy(adapter / "adapter_config.json", run)
    base = AutoModelForCausalLM.from_pretrained(HF, dtype=torch.float32)
    merged = PeftModel.from_pretrained(base, adapter).merge_and_unload().state_dict()
    torch.testing.assert_close(export(run, tmp_path / "out", "--origin", HF, "--dtype=f32"), dict(merged))
    assert_same(export(run, tmp_path / "peft", "--adapter-only"), factors)


def test_a_save_of_the_adapter_alone_becomes_a_peft_folder(tmp_path, lora):
    factors = load_file(lora[0] / "adapter/adapter_model.safetensors")
    run = tmp_path / "run"
    run.mkdir()
    in_memory = {name.replace(".weight", ".default.weight"): tensor for name, tensor in factors.items()}
    torch.save(in_memory, run / "model_world_size_1_rank_0.pt")
    not_exported(run, tmp_path, "--origin", HF, saying=["alpha", "lora_train_meta.json"])
    shutil.copy(lora[0] / "run/lora_train_meta.json", run)
    assert_same(export(run, tmp_path / "out"), factors)
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["lora_alpha"] == 6


def save_as_megatron_fsdp(hf, tmp_path, parts=("_w", "_v"), tp=1):
    """Megatron's names in memory, with gate and up apart as `handle_swiglu_in_state_dict` leaves them."""
    zoo("convert", "hf-to-dist", hf, tmp_path / "ranks", "--format=legacy", "--trainer=megatron")
    saved = torch.load(tmp_path / "ranks/release/mp_rank_00/model_optim_rng.pt", weights_only=False)
    model = {}
    for key, tensor in saved["model"].items():
        if parts and re.search(r"linear_fc1\.weight\d*$", key):
            model |= {f"module.{key}{end}": half for end, half in zip(parts, tensor.chunk(2), strict=True)}
        elif "_extra_state" not in key:
            model[f"module.{key}"] = tensor
    args = argparse.Namespace(**vars(saved["args"]) | {"tensor_model_parallel_size": tp})
    state = {"args": args, "iteration": 7, "model": model}
    dcp.save(state, checkpoint_id=tmp_path / "run/iter_0000007", no_dist=True)
    return tmp_path / "run"


@pytest.mark.parametrize("fixture", ["qwen3-tp2-pp2", "qwen3-moe-tp2-ep2"])
def test_fsdp_dtensor_is_read_and_run_as_megatrons(tmp_path, fixture):
    hf = FIXTURES / "megatron" / fixture / "hf"
    run = save_as_megatron_fsdp(hf, tmp_path, tp=2)
    assert_same(export(run, tmp_path / "out", "--origin", hf), read_hf(hf))
    described = zoo_json("inspect", run, "--origin", hf)
    assert (described["format"], described["iteration"]) == ("fsdp_dtensor", 7)
    zoo("verify", run, hf)
    zoo("verify", save_as_megatron_fsdp(hf, tmp_path / "swapped", parts=("_v", "_w")), hf, status=1)


def test_fsdp_dtensor_with_rows_in_an_unknown_order_is_refused(tmp_path):
    run = save_as_megatron_fsdp(HF, tmp_path, parts=(), tp=2)
    not_exported(run, tmp_path, "--origin", HF, saying=["linear_fc1", "tensor parallelism"])


def test_a_hybrid_model_that_megatron_fsdp_saved_exports_exactly(tmp_path):
    run, hf = FIXTURES / "bridge/qwen3_5/fsdp_dtensor", FIXTURES / "bridge/qwen3_5/hf"
    assert_same(export(run, tmp_path / "out"), read_hf(hf))
    assert zoo_json("verify", run, hf, "--exact")["forward"]


@pytest.fixture(scope="module")
def megatron_fsdp(bridge_python):
    with judge_process(bridge_python, "fsdp_judge.py") as process:
        yield process


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, sizes",
    [
        ("qwen3", "--dp 2 --tp 2"),
        ("deepseek_v3", "--dp 3"),
        ("qwen3_next", "--tp 2"),
        ("qwen3_5_moe", "--tp 2 --ep 2"),
        ("gemma3", "--dp 2"),
    ],
)
def test_what_megatron_fsdp_saves_exports_exactly(megatron_fsdp, tmp_path, family, sizes):
    hf = in_bf16(model(family, tmp_path / "hf"))
    bridge_judge(megatron_fsdp, hf, tmp_path / "run", *sizes.split())
    assert_same(export(tmp_path / "run", tmp_path / "out"), read_hf(hf))
