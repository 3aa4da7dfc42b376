"""The fields of --json are released, so each command must print exactly those that docs/json.md lists."""

import re

from adapters import load, train
from mock_engines import Vllm, serving
from support import FIXTURES, ROOT, copy_of, read_hf, tiny, write_hf, zoo, zoo_json

MOE = FIXTURES / "quant" / "hf"
SAVED = FIXTURES / "megatron" / "deepseek-v3-mtp-pp2-ep2"
BLOCKS = ["--fp8", "--strategy=block"]


def documented(heading):
    """The paths in the first column of the table under a heading, and all that lead to them."""
    page = (ROOT / "docs" / "json.md").read_text()
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", page, re.MULTILINE | re.DOTALL)[1]
    paths = set()
    for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE):
        parent, _, names = cell.replace("`", "").rpartition(": ")
        for name in names.split(", "):
            steps = tuple(f"{parent}.{name}".strip(".").split("."))
            paths |= {steps[:length] for length in range(1, len(steps) + 1)}
    return paths


def printed(value, known, at=()):
    """The paths in a value, as deep as the manual goes."""
    if isinstance(value, list):
        return {path for item in value for path in printed(item, known, at)}
    if not isinstance(value, dict) or not any(path[:-1] == at for path in known):
        return set()
    paths = set()
    for key, inner in value.items():
        path = (*at, "*" if (*at, "*") in known else key)
        paths |= {path} | printed(inner, known, path)
    return paths


def assert_documented(heading, *results):
    known = documented(heading)
    assert printed(list(results), known) == known
    for result in results:
        assert set(result) == {path[0] for path in known}


def changed(model, to, **config):
    """A copy in which the last norm is off by 1."""
    tensors = read_hf(model)
    tensors["model.norm.weight"] += 1
    return write_hf(copy_of(model, to, **config), tensors)


def test_commands_that_write(tmp_path):
    def write(*command, options=()):
        return zoo_json(*command, tmp_path / "out", "--force", *options)

    base, adapter, text = tiny("llama", hidden_size=96), tmp_path / "adapter", tmp_path / "text.jsonl"
    train(base, adapter)
    text.write_text(f'{{"input_ids": {list(range(64))}}}\n')
    zoo("quantize", base, tmp_path / "fp8", "--fp8")
    assert_documented(
        "convert, quantize, dequantize, merge, delta",
        write("convert", "hf-to-dist", MOE, options=["--trainer=slime"]),
        write("convert", "hf-to-paddle", MOE, options=["--dry-run"]),
        write("convert", "dist-to-hf", SAVED / "megatron", options=["--origin", SAVED / "hf", *BLOCKS]),
        write("quantize", MOE, options=["--int4", "--method=gptq", "--calibration", text, "--device=cpu"]),
        write("dequantize", tmp_path / "fp8"),
        write("merge", "lora", tmp_path / "fp8", adapter),
        write("merge", "mtp", "--strip", SAVED / "hf", options=["--part=0/2"]),
    )


def test_verify(tmp_path):
    zoo("merge", "mtp", "--strip", SAVED / "hf", tmp_path / "stripped")
    other = changed(MOE, tmp_path / "other", rms_norm_eps=0.5)
    (other / "generation_config.json").write_text('{"eos_token_id": 77}')
    failed = zoo_json("verify", MOE, other, status=1)
    assert_documented(
        "verify",
        failed,
        zoo_json("verify", SAVED / "hf", tmp_path / "stripped"),
        zoo_json("verify", MOE, "--trainer=slime", "--part=0/2", status=1),
    )
    assert_documented("A finding", *failed["weights"]["differing"])


def test_verify_a_server():
    with serving(Vllm(load(tiny("llama")))) as url:
        assert_documented("A server", zoo_json("verify", tiny("llama"), "--server", url)["server"])


def test_forward(tmp_path):
    assert_documented("forward", zoo_json("forward", MOE, "--tokens=1,2", "--out", tmp_path / "out"))


def test_digest(tmp_path):
    assert_documented("digest", zoo_json("digest", MOE, "--logits"), zoo_json("digest", MOE, "--part=0/2"))
    (tmp_path / "list").write_text(zoo("digest", MOE, "--logits").stdout)
    other, damaged = changed(MOE, tmp_path / "other"), copy_of(MOE, tmp_path / "damaged")
    next(damaged.glob("*.safetensors")).write_bytes(b"cut short")
    checks = [zoo_json("digest", it, "--check", tmp_path / "list", status=1) for it in (other, damaged)]
    assert_documented("digest --check", *checks)


def test_inspect():
    trained = zoo_json("inspect", FIXTURES / "optimizer" / "dp_reshardable")
    assert_documented(
        "inspect", zoo_json("inspect", SAVED / "megatron"), zoo_json("inspect", MOE, "--tensors"), trained
    )


def test_args():
    assert_documented("args", zoo_json("args", SAVED / "hf"))
    flags = ["--num-layers", 99, "--account-for-loss-in-pipeline-split"]
    assert_documented("args --check", zoo_json("args", SAVED / "hf", "--check", "--", *flags, status=1))


def test_suggestions(tmp_path):
    tensors = read_hf(MOE)
    tensors |= {
        "other": tensors.pop("model.norm.weight"),
        "model.layers.0.input_layernorm.weight": tensors["lm_head.weight"],
    }
    model = write_hf(copy_of(MOE, tmp_path / "hf", model_type="okapi"), tensors)
    assert_documented("mapping suggest", zoo_json("mapping", "suggest", model))


def test_mappings():
    assert_documented("models", *zoo_json("models"))
    check = ["mapping", "check", ROOT / "mappings" / "qwen3_moe.zoo"]
    assert_documented("mapping check", zoo_json(*check), zoo_json(*check, "--config", MOE))
