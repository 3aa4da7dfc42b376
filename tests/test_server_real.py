"""`zoo verify --server` with SmolLM2, against llama.cpp's server and against transformers behind a mock.

`-m slow -s` prints the figures of docs/server.md.
"""

import pytest
import tokenizers
import torch

from adapters import load
from llama_cpp import llama_server, write_gguf
from mock_engines import Sglang, serving
from support import SMOLLM2, download, zoo, zoo_json
from verifying import edited


@pytest.fixture(scope="module")
def base():
    return download(SMOLLM2.removesuffix("-Instruct"))


def scrambled(model, to, part="layers.15."):
    """A copy in which the matrices of one layer, or of a part of it, have their rows in a random order."""

    def shuffle(tensors):
        random = torch.Generator().manual_seed(0)
        chosen = {name: it for name, it in tensors.items() if part in name and it.ndim == 2}
        return {name: it[torch.randperm(len(it), generator=random)] for name, it in chosen.items()}

    return edited(model, to, shuffle)


def check(title, model, url, *options, passes):
    report = zoo_json("verify", model, "--server", url, "--device=cpu", *options, status=None)
    found = report["server"]
    figures = ", ".join(f"{name} {found[name]:.4f}" for name in ("error", "noise", "tolerance", "kl"))
    print(f"\n{title} {' '.join(options)}: {report['verdict']}, {found['tokens']} tokens, {figures}")
    assert passes in (None, report["verdict"] == "PASS"), report
    return found


def test_llama_cpp(smollm2, base, tmp_path):
    gguf = write_gguf(smollm2, tmp_path / "model.gguf")
    with llama_server(gguf) as url:
        assert check("F32", smollm2, url, passes=True)["engine"] == "llamacpp"
        check("F32, against the base model", base, url, passes=False)
        check("F32, against a scrambled layer", scrambled(smollm2, tmp_path / "hf"), url, passes=False)
    gguf.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, options, passes",
    [("F16", [], True), ("BF16", [], True), ("Q8_0", [], None), ("Q4_0", [], False)]
    + [("F16", ["--cache-type-k", "q8_0"], None), ("F16", ["--rope-freq-base", "10000"], False)],
)
def test_llama_cpp_at_other_precisions_and_settings(kind, options, passes, smollm2, tmp_path):
    with llama_server(write_gguf(smollm2, tmp_path / "model.gguf", kind), *options) as url:
        check(" ".join([kind, *options]), smollm2, url, passes=passes)


@pytest.mark.slow
def test_llama_cpp_on_other_input(smollm2, tmp_path):
    """It leaves tokens that end within a character out of its reply, and this text leads to many."""
    with llama_server(write_gguf(smollm2, tmp_path / "model.gguf")) as url:
        for option in ["--text=Good 😀 bad 😢 cat 🐱 dog 🐶 sun", "--seed=1", "--seq-len=300"]:
            found = check("F32", smollm2, url, option, passes=True)
            assert found["error"] < found["noise"]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["layers.0.", "layers.15.", "layers.15.self_attn.q_proj"])
def test_llama_cpp_serving_a_scrambled_model(part, smollm2, tmp_path):
    with llama_server(write_gguf(scrambled(smollm2, tmp_path / "hf", part), tmp_path / "model.gguf")) as url:
        check(f"F32, with {part} scrambled in the server", smollm2, url, passes=False)


@pytest.mark.slow
def test_llama_cpp_serving_int4(smollm2, tmp_path):
    zoo("quantize", smollm2, tmp_path / "int4", "--int4")
    zoo("dequantize", tmp_path / "int4", tmp_path / "values")
    with llama_server(write_gguf(tmp_path / "values", tmp_path / "model.gguf")) as url:
        check("INT4's values in F32", tmp_path / "int4", url, passes=True)
        check("INT4's values in F32, against the plain model", smollm2, url, passes=False)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["", "--fp8 --strategy=channel", "--int8"])
def test_transformers_in_bf16(scheme, smollm2, base, tmp_path):
    """It rounds every result to bf16 as GPU engines do, and compressed-tensors quantizes the activations."""
    model = smollm2
    if scheme:
        model, other = tmp_path / "model", tmp_path / "base"
        zoo("quantize", smollm2, model, *scheme.split())
        zoo("quantize", base, other, *scheme.split())
        base = other
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    with serving(Sglang(load(model, torch.bfloat16), tokenizer)) as url:
        check(f"bf16 {scheme}", model, url, "--server-timeout=600", passes=True)
        check(f"bf16 {scheme}, against the base model", base, url, "--server-timeout=600", passes=None)
