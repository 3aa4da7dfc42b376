"""Paddle checkpoints, against those that Paddle saved and, in the slow tests, PaddleFormers' own models.

The slow tests need ZOO_PADDLE_PYTHON: a Python that has tools/paddle-judge/requirements.txt installed.
"""

import os
import pickle
import shlex
import subprocess
import types

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from support import FIXTURES, ROOT, assert_same, copy_of, judge, read_hf, refused, tiny, write_hf, zoo

PADDLE = FIXTURES / "paddle"
ERNIE = PADDLE / "ernie4_5"
FUSED = "model.layers.0.mlp.up_gate_proj.weight"
FAMILIES = ["llama", "ernie4_5", "phi3", "qwen2", "qwen3", "qwen3_moe", "glm4_moe", "ernie4_5_moe"]

# The three fixtures without a config: ERNIE's layout, and two more tensors.
MAPPING = """zoo 1
family sample for paddle
include paddle
block paddle_mtp {
  param extra.f32 <=> extra.f32 [4, 6 @tp]
  param extra.f16 <=> extra.f16 [3]
}
"""
CONFIG = """{"model_type": "sample", "num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 4,
  "num_key_value_heads": 2, "intermediate_size": 24, "vocab_size": 32}"""


class Record(types.SimpleNamespace):
    __hash__ = object.__hash__


class WithoutPaddle(pickle.Unpickler):
    def find_class(self, module, name):
        return Record if module.startswith("paddle") else super().find_class(module, name)


def unpickled(path):
    with path.open("rb") as file:
        return WithoutPaddle(file).load()


def shards(folder):
    """Each stored shard's description, NumPy dtype and bytes, by key and offset."""
    metadata = unpickled(folder / "0.metadata")
    files = {name: unpickled(folder / name) for name in set(metadata.storage_metadata.values())}
    found = {}
    for index, name in metadata.storage_metadata.items():
        array, listed = files[name][index.tensor_key], metadata.state_dict_metadata[index.tensor_key]
        described = next(shard for shard in listed if shard.global_offset == index.global_offset)
        found[index.tensor_key, index.global_offset] = (
            vars(index),
            vars(described),
            array.dtype,
            array.shape,
            array.tobytes(),
        )
    return found


@pytest.fixture
def sample(tmp_path):
    """The Hugging Face side of those fixtures, and the option that maps it."""
    (tmp_path / "sample.zoo").write_text(MAPPING)
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/config.json").write_text(CONFIG)
    return tmp_path / "hf", f"--mapping={tmp_path / 'sample.zoo'}"


def test_what_paddleformers_saved_gives_its_model(tmp_path):
    blank = {name: torch.zeros_like(t) for name, t in read_hf(ERNIE / "hf").items()}
    origin = write_hf(copy_of(ERNIE / "hf", tmp_path / "origin"), blank)
    zoo("convert", "paddle-to-hf", ERNIE / "paddle", tmp_path / "hf", "--origin", origin)
    assert_same(read_hf(tmp_path / "hf"), read_hf(ERNIE / "hf"))


def test_the_model_gives_what_paddleformers_saved(tmp_path):
    zoo("convert", "hf-to-paddle", ERNIE / "hf", tmp_path / "out", "--dtype=f32")
    assert shards(tmp_path / "out") == shards(ERNIE / "paddle")


@pytest.mark.parametrize("folder", ["tp1", "tp1_safetensors", "tp2"])
def test_each_form_is_read(tmp_path, sample, folder):
    hf, mapping = sample
    zoo("convert", "paddle-to-hf", PADDLE / folder, tmp_path / "out", "--origin", hf, mapping)
    assert_same(read_hf(tmp_path / "out"), load_file(PADDLE / "expected_hf.safetensors"))


@pytest.mark.parametrize("tp", [1, 2])
def test_shards_equal_those_of_paddles_ranks(tmp_path, sample, tp):
    hf, mapping = sample
    write_hf(hf, load_file(PADDLE / "expected_hf.safetensors"))
    zoo("convert", "hf-to-paddle", hf, tmp_path / "out", f"--tp={tp}", mapping)
    assert shards(tmp_path / "out") == shards(PADDLE / f"tp{tp}")


def test_flattened_shards_are_read(tmp_path):
    """Sharded training cuts a tensor's elements into ranges, each of which is one rank's."""
    folder = copy_of(ERNIE / "paddle", tmp_path / "paddle")
    metadata, arrays = unpickled(folder / "0.metadata"), unpickled(folder / "0_0.distcp")
    index = next(index for index in metadata.storage_metadata if index.tensor_key == FUSED)
    del metadata.storage_metadata[index]
    whole, flat = metadata.state_dict_metadata[FUSED].pop(), arrays.pop(FUSED).ravel()
    for rank, (start, end) in enumerate([(0, 101), (101, flat.size)]):
        part = {"is_flattened": True, "flattened_range": (start, end)}
        metadata.state_dict_metadata[FUSED].append(Record(**vars(whole) | part))
        metadata.storage_metadata[Record(**vars(index) | part)] = f"{rank}_0.distcp"
        held = {FUSED: flat[start:end]} | (arrays if rank == 0 else {})
        (folder / f"{rank}_0.distcp").write_bytes(pickle.dumps(held, 4 + rank))
    (folder / "0.metadata").write_bytes(pickle.dumps(Metadata(**vars(metadata))))
    zoo("convert", "paddle-to-hf", folder, tmp_path / "hf", "--origin", ERNIE / "hf")
    assert_same(read_hf(tmp_path / "hf"), read_hf(ERNIE / "hf"))


class Metadata(Record):
    pass


def test_paddle_to_megatron_is_one_pass(tmp_path):
    zoo("convert", "reshard", ERNIE / "paddle", tmp_path / "dist", "--origin", ERNIE / "hf", "--tp=2")
    judge(ERNIE / "hf", tmp_path / "dist", "--portable")


def test_other_commands_take_it_as_a_source(tmp_path):
    hf, paddle = ERNIE / "hf", tmp_path / "paddle"
    zoo("convert", "hf-to-paddle", hf, paddle, "--tp=2")
    assert "paddle" in zoo("inspect", paddle).stdout.lower()
    zoo("verify", hf, paddle)
    (tmp_path / "digest").write_text(zoo("digest", hf).stdout)
    zoo("digest", paddle, "--check", tmp_path / "digest")
    for name, source in {"a": hf, "b": paddle}.items():
        zoo("quantize", source, tmp_path / name, "--fp8", "--strategy=channel")
    assert_same(read_hf(tmp_path / "a"), read_hf(tmp_path / "b"))


@pytest.mark.parametrize("family", FAMILIES)
def test_two_ranks_come_back(tmp_path, family):
    zoo("convert", "hf-to-paddle", tiny(family), tmp_path / "paddle", "--tp=2")
    zoo("convert", "paddle-to-hf", tmp_path / "paddle", tmp_path / "hf")
    assert_same(read_hf(tmp_path / "hf"), read_hf(tiny(family)))


def rename(folder):
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes().replace(b"up_gate_proj", b"up_gate_next"))


@pytest.mark.parametrize(
    "damage, saying",
    [
        (lambda folder: (folder / "0_0.distcp").unlink(), ["0_0.distcp", "missing"]),
        (lambda folder: (folder / "0.metadata").unlink(), ["0.metadata", "missing"]),
        (lambda folder: os.truncate(folder / "0_0.distcp", 99_999), ["0_0.distcp", "truncated"]),
        (rename, ["no rule", "up_gate_next"]),
    ],
)
def test_damage_and_unknown_layouts_are_refused(tmp_path, damage, saying):
    folder, out = copy_of(ERNIE / "paddle", tmp_path / "paddle"), tmp_path / "out"
    damage(folder)
    refused("convert", "paddle-to-hf", folder, out, "--origin", ERNIE / "hf", output=out, saying=saying)


def test_what_paddleformers_cannot_load_is_not_written(tmp_path):
    out = tmp_path / "out"
    refused("convert", "hf-to-paddle", ERNIE / "hf", out, "--tp=3", output=out, saying="KV heads")
    refused("convert", "hf-to-paddle", tiny("mistral"), out, output=out, saying="no layout for paddle")


class PaddleJudge:
    """One process for all jobs, started again after one fails."""

    process = None

    def __call__(self, *job):
        python = os.environ.get("ZOO_PADDLE_PYTHON") or ROOT / ".venv-paddle" / "bin" / "python"
        if not os.path.exists(python):
            pytest.skip("Paddle is not installed: run tools/test -m slow")
        if not self.process or self.process.poll() is not None:
            command = [python, ROOT / "tools/paddle-judge/paddle_judge.py", "-"]
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            self.process = subprocess.Popen(command, text=True, **pipes)
        print(shlex.join(map(str, job)), file=self.process.stdin, flush=True)
        log = ""
        for line in self.process.stdout:
            if line == "PASS\n":
                return
            log += line
        pytest.fail(f"exit {self.process.wait()}: {log[-3000:]}")


paddle_judge = PaddleJudge()


def logit_error(hf, paddle, scratch):
    from transformers import AutoModelForCausalLM

    paddle_judge("logits", hf, paddle, scratch / "logits.npz")
    theirs = np.load(scratch / "logits.npz")
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(hf, dtype=torch.float32, attn_implementation="eager")
        expected = model(torch.from_numpy(theirs["input_ids"])).logits.numpy()
    error = np.abs(theirs["logits"] - expected).max() / np.abs(expected).max()
    print(f"relative error {error:.1e}")
    return error


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES[:-1])  # ERNIE's experts need a GPU kernel.
def test_paddleformers_computes_the_logits_of_transformers(tmp_path, family):
    zoo("convert", "hf-to-paddle", tiny(family), tmp_path / "paddle", "--tp=2")
    assert logit_error(tiny(family), tmp_path / "paddle", tmp_path) < 1e-4


@pytest.mark.slow
def test_the_order_of_one_rank_fails_at_two(tmp_path):
    wrong = tmp_path / "wrong.zoo"
    wrong.write_text(
        "zoo 1\nfamily ernie4_5 for paddle\ninclude ernie4_5\nblock paddle_feed_forward(l) {\n"
        "  linear gate: gate_proj.weight [F, H], up: up_proj.weight [F, H]\n"
        "    <=> up_gate_proj.weight [H, (gate:F + up:F) @tp]\n"
        '  use paddle_rows("down_proj", F, false)\n}\n'
    )
    zoo("convert", "hf-to-paddle", ERNIE / "hf", tmp_path / "paddle", "--tp=2", "--mapping", wrong)
    assert logit_error(ERNIE / "hf", tmp_path / "paddle", tmp_path) > 1e-2


def ernie_with_mtp(to):
    """transformers makes no MTP layer, so this one has the first layer's shapes and new values."""
    weights, first = read_hf(tiny("ernie4_5_moe")), "model.layers.0."
    shapes = {
        name.replace(first, "model.mtp_block.0."): t.shape for name, t in weights.items() if first in name
    }
    shapes |= {f"model.mtp_{name}_norm.0.weight": (48,) for name in ("emb", "hidden")}
    shapes["model.mtp_linear_proj.0.weight"] = (48, 96)
    random = torch.Generator().manual_seed(0)
    weights |= {name: torch.randn(shape, generator=random).bfloat16() for name, shape in shapes.items()}
    return write_hf(copy_of(tiny("ernie4_5_moe"), to, num_nextn_predict_layers=1), weights)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_direction_against_what_paddleformers_saves(tmp_path, family):
    hf = ernie_with_mtp(tmp_path / "source") if family == "ernie4_5_moe" else tiny(family)
    paddle_judge("save", hf, tmp_path / "theirs")
    zoo("convert", "hf-to-paddle", hf, tmp_path / "ours", "--dtype=f32")
    assert shards(tmp_path / "ours") == shards(tmp_path / "theirs")
    zoo("convert", "paddle-to-hf", tmp_path / "theirs", tmp_path / "hf", "--origin", hf)
    assert_same(read_hf(tmp_path / "hf"), read_hf(hf))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_moe", "glm4_moe"])
def test_fleet_names_are_those_of_paddleformers_statements(tmp_path, family):
    hf = tiny(family, num_nextn_predict_layers=1) if family == "glm4_moe" else tiny(family)
    zoo("convert", "hf-to-paddle", hf, tmp_path / "paddle", "--fleet", "--tp=2")
    paddle_judge("fleet", hf, tmp_path / "paddle")
    zoo("convert", "paddle-to-hf", tmp_path / "paddle", tmp_path / "hf")
    assert_same(read_hf(tmp_path / "hf"), read_hf(hf))
