"""`zoo merge recipe` gives what mergekit gives for the same file."""

import json

import pytest
import yaml

from merging import assert_one_rounding, mergekit, plain, trained
from support import assert_same, read_hf, refused, tiny, zoo

SLERP = """
slices:
  - sources:
      - {model: A, layer_range: [0, 4]}
      - {model: B, layer_range: [0, 4]}
merge_method: slerp
base_model: B
parameters:
  t:
    - {filter: self_attn, value: [0, 0.5, 0.3, 0.7, 1]}
    - {filter: mlp, value: [1, 0.2]}
    - value: 0.4
dtype: float32
"""
TIES = """
models:
  - model: A
    parameters: {density: [1, 0.7, 0.1], weight: 1.0}
  - model: B
    parameters:
      density: 0.5
      weight: [{filter: layers.2.mlp, value: 0}, {filter: "*", value: [0.2, 0.9]}]
  - model: BASE
    parameters:
merge_method: ties
base_model: BASE
parameters: {normalize: 1.0, int8_mask: true, lambda: 9e-1}
"""
STACKED = """
slices:
  - sources: [{model: A, layer_range: [0, 3]}]
  - sources:
      - model: B
        layer_range: [1, 4]
        parameters: {scale: [{filter: o_proj, value: 0.5}, {value: 1}]}
merge_method: passthrough
"""
SHIFTED = """
slices:
  - sources:
      - {model: A, layer_range: [0, 2], parameters: {weight: [0.1, 0.8]}}
      - {model: B, layer_range: [2, 4]}
  - sources: [{model: BASE, layer_range: [1, 2]}, {model: A, layer_range: [3, 4]}]
    parameters: {weight: [{filter: layers.3, value: 3}, {value: [0.5, 2]}], normalize: false}
merge_method: linear
parameters: {weight: 1}
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(["BASE", "A", "B"]):
        trained(tiny("llama"), folder / name, seed)
    return folder


@pytest.fixture(autouse=True)
def beside_the_models(models, monkeypatch):
    monkeypatch.chdir(models)


def merged(folder, text):
    (folder / "recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    done = zoo("merge", "recipe", folder / "recipe.yaml", folder / "out", "--force", "--no-sync")
    return {name: tensor.clone() for name, tensor in read_hf(folder / "out").items()}, done.stderr


@pytest.mark.parametrize("text", [SLERP, TIES, STACKED, SHIFTED], ids=["slerp", "ties", "stacked", "shifted"])
def test_a_recipe_is_mergekits(tmp_path, text):
    ours, said = merged(tmp_path, text)
    # In f32, mergekit's own norms are not within a rounding.
    recipe = yaml.safe_load(text) | (dict(dtype="float64") if text == SLERP else {})
    assert_one_rounding(ours, mergekit(recipe, tmp_path / "theirs"))
    configs = [json.loads((tmp_path / it / "config.json").read_text()) for it in ("out", "theirs")]
    assert configs[0]["num_hidden_layers"] == configs[1]["num_hidden_layers"]
    assert "warning" not in said
    zoo("verify", tmp_path / "out")


def test_the_dtype_is_that_of_the_result_and_the_sums_stay_in_f32(tmp_path):
    exact, _ = merged(tmp_path, TIES)
    for keys in ("dtype: bfloat16", "dtype: float32\nout_dtype: bfloat16"):
        assert_same(merged(tmp_path, TIES + keys)[0], {name: it.bfloat16() for name, it in exact.items()})


def test_a_file_as_people_save_it(tmp_path):
    expected, _ = merged(tmp_path, TIES)
    forms = [
        TIES.replace("\n", "\r\n").encode("utf-8-sig"),
        TIES.encode("utf-16"),
        f"---\n# Résumé\nname: mine\ntokenizer_source: base\n{TIES}\n...\n",
        json.dumps(plain(yaml.safe_load(TIES))),
    ]
    for form in forms:
        assert_same(merged(tmp_path, form)[0], expected)


def test_what_has_no_effect_is_named(tmp_path):
    _, said = merged(
        tmp_path, SLERP.replace("filter: mlp", "filter: mpl").replace("  t:", "  density: 0.5\n  t:")
    )
    assert "slerp does not read density" in said and "the filter mpl" in said


@pytest.mark.parametrize(
    "text, saying",
    [
        (TIES.replace("method: ties", "method: karcher"), "karcher"),
        (TIES + "tokenizer_source: union", "tokenizer_source"),
        (TIES + "tokenizer: {source: union}", "implement tokenizer"),
        (TIES + "chat_template: chatml", "chat_template"),
        (TIES + "dtype: int8", "int8"),
        (TIES + "colour: red", "colour"),
        (TIES + "merge_method: linear", "merge_method"),
        (TIES.replace("model: A", "model: A+adapter"), "LoRA"),
        (TIES.replace("lambda", "select_topk"), "select_topk"),
        (TIES.replace("weight: 1.0", "weight: heavy"), "heavy"),
        (TIES.replace("weight: 1.0", "weight: .nan"), "weight"),
        (TIES.replace(", weight: 1.0", ""), "gives A no weight"),
        (TIES.replace("base_model: BASE", ""), "needs a base"),
        (SLERP.replace("    - value: 0.4\n", ""), "no t for"),
        (SLERP.replace("B, layer_range: [0, 4]", "B, layer_range: [0, 3]"), "different numbers of layers"),
        (STACKED.replace("[1, 4]", "[1, 9]"), "no layer 8"),
        (STACKED.replace("[1, 4]", "[4, 1]"), "layer_range"),
        (STACKED.replace("[1, 4]", "[0, 99999999999]"), "limit"),
        ("modules: {}\nmerge_method: linear", "modules"),
        ("merge_method: linear", "models or slices"),
        ("", "expected a recipe"),
        ("models: [", "recipe.yaml"),
    ],
    ids=lambda value: value[-20:].replace("\n", " "),
)
def test_what_zoo_does_not_implement_is_refused_by_name(tmp_path, text, saying):
    (tmp_path / "recipe.yaml").write_text(text)
    refused(
        "merge", "recipe", tmp_path / "recipe.yaml", tmp_path / "out", output=tmp_path / "out", saying=saying
    )
