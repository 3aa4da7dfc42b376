"""Real Megatron ranks load through the module, and their parameters go back into vLLM's loader."""

import pytest
from safetensors.torch import load_file, save_file

from engine_models import engine_model
from manual import blocks
from support import ZOO, copy_of, read_hf, run_judge_script, tiny, write_hf, zoo
from test_legacy import blank_origin

*_, GATHER, SOURCE = blocks("docs/weight-sync.md", "python")
NO_MTP = dict(num_nextn_predict_layers=0)


def live(hf, source, *options, passes=True):
    done = run_judge_script("live_judge", hf, source, *options)
    assert done.returncode == (0 if passes else 1) and ("PASS" if passes else "FAIL") in done.stdout, (
        done.stdout
    )
    return done.stdout


def served(judges, hf, folder):
    """vLLM's verdict on the gathered parameters. The folder that it and zoo are given has only zeros."""
    blank = folder / "blank"
    if not blank.exists():
        blank_origin(hf, blank)
    (folder / "source.py").write_text(
        "import zoo\nfrom safetensors.torch import load_file\n"
        f"layout = zoo.Layout('{blank}', 'megatron', vision=False, no_mtp=True)\n"
        f"gather = load_file('{folder}/gather.safetensors').get\n{SOURCE}"
    )
    return judges.verdict("vllm", blank, "--source", folder / "source.py", "--zoo", ZOO, "--reference", hf)


def there_and_back(judges, folder, family, config, sizes):
    hf = engine_model(family, folder / "hf", **config)
    (folder / "gather.py").write_text(GATHER)
    live(hf, hf, "--tp=2", "--pp=2", *sizes, "--gather", folder / "gather.py")
    verdict = served(judges, hf, folder)
    assert verdict.startswith("PASS") and "log-probabilities agree" in verdict, verdict
    return hf


def test_an_moe_model_and_a_wrong_gather(judges, tmp_path):
    hf = there_and_back(judges, tmp_path, "qwen3_moe", {}, ["--ep=2"])
    whole = {name: tensor.clone() for name, tensor in load_file(tmp_path / "gather.safetensors").items()}
    qkv = "decoder.layers.1.self_attention.linear_qkv.weight"
    save_file(whole | {qkv: whole[qkv].roll(len(whole[qkv]) // 2, 0)}, tmp_path / "gather.safetensors")
    assert "log-probabilities differ" in served(judges, hf, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, config, sizes",
    [
        ("qwen3", {}, []),
        ("llama", dict(tie_word_embeddings=True), []),
        ("qwen3_moe", {}, ["--ep=2", "--etp=2"]),
        ("deepseek_v3", NO_MTP, ["--ep=2"]),
        ("qwen3_next", {}, ["--ep=2"]),
    ],
)
def test_ranks_load_and_send(judges, tmp_path, family, config, sizes):
    there_and_back(judges, tmp_path, family, config, sizes)


def test_uneven_stages_load_from_a_trainers_checkpoint(tmp_path):
    zoo("convert", "hf-to-dist", tiny("qwen3"), tmp_path / "dist", "--tp=2")
    live(tiny("qwen3"), tmp_path / "dist", "--pp=2", "--first=1")


@pytest.mark.parametrize(
    "built, loaded, saying",
    [
        (("qwen3", {}), ("qwen3", dict(num_hidden_layers=2)), "would leave unfilled decoder.layers.2"),
        (("qwen3", dict(num_hidden_layers=2)), ("qwen3", {}), "no place for"),
        (("qwen3", {}), ("qwen3", dict(attention_bias=False, intermediate_size=40)), "has the shape"),
        (("llama", dict(tie_word_embeddings=True)), ("llama", {}), "ties its output layer"),
    ],
)
def test_another_model_is_refused_and_changes_nothing(built, loaded, saying):
    printed = live(*(tiny(family, **config) for family, config in (built, loaded)), passes=False)
    assert saying in printed and "the model is untouched" in printed, printed


def test_the_judge_sees_swapped_rows(tmp_path):
    tensors, (gate, up) = (
        read_hf(tiny("qwen3")),
        (f"model.layers.0.mlp.{it}_proj.weight" for it in ("gate", "up")),
    )
    swapped = write_hf(
        copy_of(tiny("qwen3"), tmp_path / "hf"), tensors | {gate: tensors[up], up: tensors[gate]}
    )
    assert "relative_error" in live(tiny("qwen3"), swapped, passes=False)
