"""Each file beside a model's weights travels with them, or is named as left behind."""

import json
import shutil
import struct

import numpy as np
import pytest
from safetensors.numpy import save_file

from runs import SMALL, files_of, lora_for, put, synthetic
from support import FIXTURES, copy_of, refused, zoo, zoo_json

RUN = FIXTURES / "megatron" / "qwen3-tp2-pp2"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return synthetic(tmp_path_factory.mktemp("side") / "hf", "dense", "--layers=1", **SMALL)


@pytest.fixture(scope="module")
def fp8(plain):
    zoo("quantize", plain, plain.with_name("fp8"), "--fp8", "--no-sync")
    return plain.with_name("fp8")


@pytest.fixture
def source(plain, tmp_path):
    return copy_of(plain, tmp_path / "source")


def write(way, source, out):
    """Make a Hugging Face folder of `source` in one of the ways that there are, and return all notes."""
    between = out.with_name("between")
    to_dist, to_hf = ["convert", "hf-to-dist", source, between], ["convert", "dist-to-hf", between, out]
    steps = {
        "torch_dist": [to_dist, to_hf],
        "legacy": [[*to_dist, "--format=legacy", "--tp=2"], to_hf],
        "paddle": [["convert", "hf-to-paddle", source, between], ["convert", "paddle-to-hf", between, out]],
        "quantize": [["quantize", source, out, "--int4", "--requantize"]],
        "dequantize": [["dequantize", source, out]],
        "merge": [["merge", "lora", source, lora_for(source, out.with_name("lora")), out]],
    }
    return " ".join(note for step in steps[way] for note in zoo_json(*step, "--no-sync")["notes"])


@pytest.mark.parametrize("way", ["torch_dist", "legacy", "paddle", "quantize", "dequantize", "merge"])
def test_other_weights_are_carried_and_what_stays_is_named(fp8, tmp_path, way):
    source, out = copy_of(fp8, tmp_path / "source"), tmp_path / "out"
    put(source, "modules.json", "2_Dense/config.json", "colbert_linear.pt", "3_Dense/pytorch_model.bin")
    for name in ["2_Dense/model.safetensors", "model.value_head.safetensors"]:
        save_file({"linear.weight": np.ones((2, 2), "f4")}, source / name)
    travelling = files_of(source)
    left = [".env", "hf_token.txt", "deploy.pem", "config.json.bak", "tokenizer.json~", "a.safetensors.part"]
    left += [
        "latest_checkpointed_iteration.txt",
        "optimizer.pt",
        "model.Q4.gguf",
        "original/consolidated.00.pth",
    ]
    put(source, *left, "wandb/run-1/files/wandb-metadata.json", ".ssh/config")
    shutil.copy(source / "model.safetensors", source / "before_tuning.safetensors")
    for link in ["wandb/latest-run", "best.pt"]:
        (source / link).symlink_to("nowhere")

    notes = write(way, source, out)
    assert files_of(out) == travelling
    for name in set(travelling) - {"config.json", "model.safetensors"}:
        assert (out / name).read_bytes() == (source / name).read_bytes()
    for name in [
        *left,
        "wandb/",
        ".ssh/",
        "best.pt",
        "before_tuning.safetensors",
        "2_Dense/model.safetensors",
    ]:
        assert name in notes


@pytest.mark.parametrize("command", [["convert", "hf-to-dist"], ["quantize", "--fp8"]])
def test_a_shard_that_the_index_forgot_is_refused(source, tmp_path, command):
    name = "model-00002-of-00002.safetensors"
    save_file({"mtp.fc.weight": np.ones((2, 2), "f4")}, source / name)
    refused(*command, source, tmp_path / "out", output=tmp_path / "out", saying=[name, "no index lists"])


def test_a_trainers_export_gets_the_origins_other_weights_and_no_secret(tmp_path):
    origin = copy_of(RUN / "hf", tmp_path / "origin")
    put(origin, "2_Dense/pytorch_model.bin", ".env")
    notes = zoo_json("convert", "dist-to-hf", RUN / "megatron", tmp_path / "out", "--origin", origin)["notes"]
    assert (tmp_path / "out/2_Dense/pytorch_model.bin").exists() and not (tmp_path / "out/.env").exists()
    assert ".env" in " ".join(notes)


def test_an_ordinary_folder_gets_no_note_on_files(source, tmp_path):
    put(source, "tokenizer.json", "README.md", ".gitattributes", ".git/HEAD", ".cache/huggingface/a.lock")
    notes = write("torch_dist", source, tmp_path / "out")
    assert "left behind" not in notes and "carried" not in notes


@pytest.mark.parametrize("name", ["tokenizer.json", "2_Dense/model.safetensors"])
def test_a_broken_link_to_what_a_loader_needs_is_refused(source, tmp_path, name):
    (source / "2_Dense").mkdir()
    (source / name).symlink_to("nowhere")
    refused(
        "quantize", source, tmp_path / "out", "--fp8", output=tmp_path / "out", saying=[name, "is missing"]
    )


def test_an_adapter_in_the_models_folder_travels_unless_it_is_merged(source, tmp_path):
    lora_for(source, source)
    assert "--lora" in write("torch_dist", source, tmp_path / "out")
    assert {"adapter_config.json", "adapter_model.safetensors"} < set(files_of(tmp_path / "out"))
    zoo("merge", "lora", source, source, tmp_path / "merged")
    assert files_of(tmp_path / "merged") == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("way", ["torch_dist", "quantize", "dequantize", "merge"])
def test_only_an_output_that_keeps_the_quantization_keeps_its_files(fp8, tmp_path, way):
    source, out = copy_of(fp8, tmp_path / "source"), tmp_path / "out"
    declaring = ["hf_quant_config.json", "quantize_config.json", "quant_config.json", "recipe.yaml"]
    put(source, *declaring, text=json.dumps({"quantization": {"quant_algo": "FP8"}}))
    notes = write(way, source, out)
    for name in declaring:
        assert ((out / name).exists(), name in notes) == (way == "merge", way != "merge")


def test_a_recipe_for_something_else_travels(source, tmp_path):
    put(source, "recipe.yaml", text="learning_rate: 1e-5")
    write("quantize", source, tmp_path / "out")
    assert (tmp_path / "out/recipe.yaml").exists()


def test_reshard_says_what_it_leaves_of_a_run(tmp_path):
    done = zoo("convert", "reshard", RUN / "megatron", tmp_path / "out", "--origin", RUN / "hf", "--dry-run")
    assert "optimizer" in done.stdout and "iteration (10)" in done.stdout
    assert "optimizer" not in zoo("convert", "reshard", RUN / "hf", tmp_path / "out", "--dry-run").stdout


@pytest.mark.parametrize(("dtype", "length"), [("C64", 1), ("F4", 16), ("F8_E4M3FNUZ", 8), ("F5", 8)])
def test_a_dtype_that_zoo_lacks_is_no_damage(plain, source, tmp_path, dtype, length):
    from safetensors import SafetensorError, deserialize

    for path in source.glob("*.safetensors*"):
        path.unlink()
    header = json.dumps({"x": {"dtype": dtype, "shape": [length], "data_offsets": [0, 8]}}).encode()
    content = struct.pack("<Q", len(header)) + header + bytes(8)
    (source / "model.safetensors").write_bytes(content)
    try:
        status = 2 if deserialize(content) else None
    except SafetensorError:
        status = 1
    assert (status == 1) == (dtype == "F5")
    (tmp_path / "list").write_text(zoo("digest", plain).stdout)
    for command in [
        ["verify", source],
        ["verify", plain, source],
        ["digest", source, "--check", tmp_path / "list"],
    ]:
        done = zoo(*command, status=status)
        assert dtype in done.stdout + done.stderr
