"""`zoo merge models`: each method against mergekit and PaddleFormers, and a merge as a step of a job."""

import json
import shutil
from functools import partial

import pytest
import torch

from manual import blocks, run
from merging import assert_one_rounding, mergekit, paddleformers, trained
from support import (
    assert_same,
    copy_of,
    download,
    judge,
    read_hf,
    refused,
    tiny,
    write_hf,
    zoo,
    zoo_json,
)
from test_gptq import word_tokenizer

EMBEDDING = "model.embed_tokens.weight"
WEIGHTS = [1.0, 0.5, 2.0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A base and three fine-tunes, in f32. The embedding spans several stretches of a pass."""
    folder, hf = tmp_path_factory.mktemp("models"), tiny("qwen3", vocab_size=12000)
    return [trained(hf, folder / f"model-{seed}", seed) for seed in range(4)]


def merged(folder, *arguments):
    zoo("merge", "models", *arguments, folder / "out", "--force", "--no-sync")
    return {name: tensor.clone() for name, tensor in read_hf(folder / "out").items()}


def options_of(parameters):
    options = []
    for name, value in parameters.items():
        flag = name.replace("_", "-")
        options.append(
            f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag}={value}"
        )
    return options


def both(folder, method, base, others, *options, **parameters):
    """zoo's merge and mergekit's."""
    # In f32, mergekit's own norms are off by up to tens of roundings.
    dtype = "float64" if method in ("slerp", "model_stock") or parameters.get("rescale") else "float32"
    weights = WEIGHTS[: len(others)] if method not in ("slerp", "model_stock", "ram") else []
    listed = [dict(model=model, parameters=dict(weight=w)) for model, w in zip(others, WEIGHTS, strict=False)]
    recipe = dict(merge_method=method, base_model=base, models=listed, parameters=parameters, dtype=dtype)
    options = [
        *options,
        *[f"--base={base}"] * bool(base),
        *[f"--weights={str(weights)[1:-1]}"] * bool(weights),
    ]
    ours = merged(folder, *others, f"--method={method}", *options_of(parameters), *options)
    return ours, mergekit(recipe, folder / "theirs", random_seed=12345)


DETERMINISTIC = [
    ("linear", {}),
    ("linear", dict(normalize=False)),
    ("slerp", dict(t=0.3)),
    ("task_arithmetic", {}),
    ("task_arithmetic", {"lambda": -0.7, "normalize": True}),
    ("ties", {}),
    ("ties", dict(density=0.4)),
    ("ties", dict(density=0.001, normalize=False, rescale=True)),
    ("breadcrumbs", dict(density=0.6)),
    ("breadcrumbs", dict(density=0.9, gamma=0.2)),
    ("breadcrumbs_ties", dict(density=0.5, gamma=0.05)),
    ("model_stock", {}),
    ("model_stock", dict(filter_wise=True)),
    ("ram", {}),
    ("ram", dict(epsilon=0.02)),
    ("dare_ties", {}),
    ("della", {}),
]


@pytest.mark.parametrize("method, parameters", DETERMINISTIC, ids=str)
def test_a_method_is_mergekits(tmp_path, models, method, parameters, monkeypatch):
    # Even in f32, two magnitudes at a threshold can be equal, and mergekit leaves their order open.
    monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))
    base, others = None if method == "linear" else models[0], models[1 : 2 if method == "slerp" else 4]
    ours, theirs = both(tmp_path, method, base, others, **parameters)
    assert_one_rounding(ours, theirs)
    assert not torch.allclose(ours[EMBEDDING], read_hf(models[1])[EMBEDDING], atol=1e-3)


def assert_same_but_for_ties(ours, theirs, base):
    """mergekit's sort chooses among equal magnitudes at will. What is kept must have the same magnitudes."""
    for name, start in read_hf(base).items():
        changes = [(side[name] - start.float()).abs().flatten() for side in (ours, theirs)]
        assert torch.equal(*(it.sort().values for it in changes)), name
        assert len(torch.maximum(*changes)[(ours[name] != theirs[name]).flatten()].unique()) <= 2, name


@pytest.mark.parametrize("method, parameters", [("ties", {}), ("breadcrumbs", dict(gamma=0.1))], ids=str)
def test_exactly_the_density_is_kept_of_bf16_with_its_equal_magnitudes(tmp_path, models, method, parameters):
    base, model = [trained(models[0], tmp_path / str(seed), seed, torch.bfloat16, 0.02) for seed in range(2)]
    ours, theirs = both(tmp_path, method, base, [model], "--dtype=f32", density=0.3, **parameters)
    assert_same_but_for_ties(ours, theirs, base)

    start, end = (read_hf(it)[EMBEDDING].float().flatten() for it in (base, model))
    order, count = (end - start).abs().argsort(stable=True, descending=method == "ties"), len(start)
    first = 0 if method == "ties" else count - int(0.3 * count) - int(0.1 * count)
    kept = (ours[EMBEDDING].flatten() != start).nonzero().flatten()
    assert torch.equal(kept, order[first : first + int(0.3 * count)].sort().values)


def statistics(tensors, base, model):
    """By the rank of a change within its row: the share that stayed, and the mean factor on those."""
    change, result = (it[EMBEDDING] - read_hf(base)[EMBEDDING] for it in (read_hf(model), tensors))
    order = change.abs().argsort(1)[:, 24:]  # The smaller ones include the zeros.
    factors = result.gather(1, order) / change.gather(1, order)
    stayed = (factors != 0).float()
    return torch.stack([stayed.mean(0), factors.nan_to_num().sum(0) / stayed.sum(0)])


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties", "della", "della_linear"])
def test_a_random_method_has_mergekits_statistics(tmp_path, models, method):
    base, model = models[:2]
    ours, theirs = both(tmp_path, method, base, [model], density=0.4)
    # 12,000 rows: a share has a standard error of 0.0045.
    assert (statistics(ours, base, model) - statistics(theirs, base, model)).abs().max() < 0.03
    shutil.rmtree(tmp_path / "theirs")
    changes = [
        it[EMBEDDING] - read_hf(base)[EMBEDDING]
        for it in both(tmp_path, method, base, models[1:], density=0.4)
    ]
    for measure in (torch.std, lambda it: (it == 0).float().mean(), lambda it: (it > 0).float().mean()):
        assert float(measure(changes[0])) == pytest.approx(float(measure(changes[1])), rel=0.015)


@pytest.mark.parametrize("with_base", [False, True])
@pytest.mark.parametrize(
    "options, settings",
    [
        ("linear --weights=1,3", dict(merge_type="linear", weight_list=[1, 3])),
        ("slerp --t=0.3", dict(merge_type="slerp", slerp_alpha=0.3)),
        ("ties --weights=1,3", dict(merge_type="ties", sparsify_type="trim", weight_list=[1, 3])),
        (
            "ties --elect=count --density=0.25 --no-rescale",
            dict(
                merge_type="ties",
                sparsify_type="trim",
                ties_elect_type="count",
                reserve_p=0.25,
                rescale=False,
            ),
        ),
    ],
)
def test_a_method_is_paddleformers(tmp_path, models, options, settings, with_base):
    base = models[0] if with_base else None
    ours = merged(
        tmp_path,
        *models[1:3],
        "--conventions=paddle",
        "--method",
        *options.split(),
        *[f"--base={base}"] * with_base,
    )
    # A rescaled vector is rounded before it is summed.
    is_rescaled = settings["merge_type"] == "ties" and settings.get("rescale", True)
    assert_one_rounding(ours, paddleformers(models[1:3], base, **settings), steps=1 + is_rescaled)


@pytest.mark.parametrize("method, thinning", [("dare_linear", "dare"), ("della_linear", "magprune")])
def test_a_random_method_has_paddleformers_statistics(tmp_path, models, method, thinning):
    import numpy

    numpy.random.seed(0)
    base, model = models[:2]
    ours = merged(tmp_path, model, "--base", base, "--conventions=paddle", "--method", method)
    theirs = paddleformers([model], base, merge_type="linear", sparsify_type=thinning)
    assert (statistics(ours, base, model) - statistics(theirs, base, model)).abs().max() < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    "method, parameters",
    [("linear", {}), ("slerp", dict(t=0.3)), ("task_arithmetic", {"lambda": 0.5}), ("ram", {})]
    + [(method, dict(density=0.5)) for method in ("ties", "breadcrumbs", "dare_ties", "della")],
    ids=str,
)
def test_the_real_pair(tmp_path, smollm2, method, parameters):
    base = download("HuggingFaceTB/SmolLM2-135M")
    inputs = (None, [base, smollm2]) if method == "linear" else (base, [smollm2])
    ours, theirs = both(tmp_path, method, *inputs, "--dtype=f32", **parameters)
    if method in ("dare_ties", "della"):
        changes = [it[EMBEDDING] - read_hf(base)[EMBEDDING] for it in (ours, theirs)]
        for measure in (torch.std, lambda it: (it == 0).float().mean()):
            assert float(measure(changes[0])) == pytest.approx(float(measure(changes[1])), rel=0.003)
    elif "density" in parameters:
        assert_same_but_for_ties(ours, theirs, base)
    else:
        assert_one_rounding(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, settings",
    [
        ("linear --weights=1,3", dict(merge_type="linear", weight_list=[1, 3])),
        ("slerp --t=0.3", dict(merge_type="slerp", slerp_alpha=0.3)),
        ("ties --no-rescale", dict(merge_type="ties", sparsify_type="trim", rescale=False)),
    ],
)
def test_the_real_pair_under_paddles_conventions(tmp_path, smollm2, options, settings):
    pair = [download("HuggingFaceTB/SmolLM2-135M"), smollm2]
    ours = merged(tmp_path, *pair, "--dtype=f32", "--conventions=paddle", "--method", *options.split())
    assert_one_rounding(ours, paddleformers(pair, None, **settings))


@pytest.mark.parametrize("method", ["ties", "della", "model_stock"])
def test_the_bytes_depend_on_the_seed_and_on_nothing_else(tmp_path, models, method):
    inputs = [
        *models[1:],
        f"--base={models[0]}",
        f"--method={method}",
        *["--density=0.5"] * (method != "model_stock"),
    ]
    expected = merged(tmp_path, *inputs)
    assert_same(merged(tmp_path, *inputs, "--threads=7", "--max-memory=100KB"), expected)
    for part in (2, 0, 1):
        zoo(
            "merge",
            "models",
            *inputs,
            tmp_path / "parts",
            f"--part={part}/3",
            "--no-sync",
            env={"ZOO_SIMD": "off"},
        )
    assert_same(read_hf(tmp_path / "parts"), expected)

    zoo("convert", "hf-to-dist", models[1], tmp_path / "dist", "--tp=2")
    zoo("merge", "models", tmp_path / "dist", *inputs[1:], tmp_path / "sharded", "--tp=2")
    zoo("convert", "dist-to-hf", tmp_path / "sharded", tmp_path / "back")
    assert_same(read_hf(tmp_path / "back"), expected)
    other = merged(tmp_path, *inputs, "--seed=1")
    assert torch.equal(other[EMBEDDING], expected[EMBEDDING]) == (method != "della")


def saves(folder, hf, sizes):
    """A run's root, and its saves as Hugging Face folders."""
    steps = [trained(hf, folder / f"hf-{step}", step, None) for step in range(1, len(sizes) + 1)]
    (folder / "run").mkdir()
    for number, (step, options) in enumerate(zip(steps, sizes, strict=True), 1):
        zoo("convert", "hf-to-dist", step, folder / "dist", "--trainer=slime", *options.split())
        (folder / "dist/release").rename(folder / f"run/iter_{number * 5:07}")
        shutil.rmtree(folder / "dist")
    (folder / "run/latest_checkpointed_iteration.txt").write_text(str(5 * len(sizes)))
    return folder / "run", steps


def mean_of(models, weights, dtype=None):
    tensors = [read_hf(model) for model in models]
    total = {
        name: sum(w * it[name].float() for w, it in zip(weights, tensors, strict=True)) for name in tensors[0]
    }
    return {name: (it / sum(weights)).to(dtype or tensors[0][name].dtype) for name, it in total.items()}


def test_a_runs_saves_are_averaged_and_quantized_in_one_pass(tmp_path):
    hf = tiny("qwen3_moe", hidden_size=64, moe_intermediate_size=32)
    run, steps = saves(tmp_path, hf, ["--tp=1", "--tp=2", "--pp=2 --ep=2", "--tp=2 --ep=2 --format=legacy"])
    (run / "iter_0000025").mkdir()  # The trainer has begun this one.
    assert_same(merged(tmp_path, run, "--last=3"), mean_of(steps[1:], [1, 1, 1]))
    for scheme in (["--int4", "--group-size=32", "--quant-method=minmax"], ["--fp8", "--strategy=tensor"]):
        zoo("merge", "models", *steps[1:], tmp_path / "mean", "--force")
        zoo(
            "quantize",
            tmp_path / "mean",
            tmp_path / "apart",
            "--force",
            *[it.replace("quant-", "") for it in scheme],
        )
        assert_same(merged(tmp_path, run, "--last=3", *scheme), read_hf(tmp_path / "apart"))
    assert_same(merged(tmp_path, run, "--last=3", "--ema=0.5"), mean_of(steps[1:], [0.25, 0.5, 1]))
    refused(
        "merge", "models", run, tmp_path / "no", "--last=5", output=tmp_path / "no", saying="4 finished saves"
    )

    zoo("merge", "models", run, tmp_path / "next", "--last=3", "--trainer=megatron", "--ep=2")
    judge(tmp_path / "mean", tmp_path / "next", "--ep", 2)


def test_wider_saves_are_rounded_once_and_need_no_origin_beside_a_model(tmp_path):
    hf = tiny("qwen3")
    run, steps = saves(tmp_path, trained(hf, tmp_path / "wide", 0), ["--tp=1", "--tp=2"])
    for origin in run.glob("*/origin"):
        shutil.rmtree(origin)
    assert_same(merged(tmp_path, run, "--last=2", "--origin", hf), mean_of(steps, [1, 1], torch.bfloat16))
    assert_same(merged(tmp_path, run, hf), mean_of([steps[1], hf], [1, 1], torch.bfloat16))


@pytest.mark.parametrize("method", ["linear", "ties"])
def test_quantized_and_stacked_experts_merge_as_their_values(tmp_path, method):
    stacked = tiny("qwen3_5_moe", hidden_size=64, moe_intermediate_size=32)
    other = trained(stacked, tmp_path / "other", 1, None)
    zoo("quantize", other, tmp_path / "int4", "--int4", "--experts-only", "--group-size=32")
    zoo("dequantize", tmp_path / "int4", tmp_path / "values")
    options = [f"--base={stacked}", "--method=ties", "--density=0.5"] if method == "ties" else [stacked]
    expected = merged(tmp_path, *options, tmp_path / "values")
    assert_same(merged(tmp_path, *options, tmp_path / "int4"), expected)
    assert expected.keys() == read_hf(stacked).keys()

    account = zoo_json("merge", "models", tmp_path / "int4", stacked, tmp_path / "plain")
    assert "merged as its values" in str(account["notes"])
    assert "quantization_config" not in json.loads((tmp_path / "plain/config.json").read_text())
    zoo("verify", tmp_path / "plain")


def test_a_tied_head_stays_tied_and_an_unknown_family_merges(tmp_path):
    base = tiny("llama", tie_word_embeddings=True)
    other = trained(base, tmp_path / "other", 1, None)
    stored = write_hf(
        copy_of(base, tmp_path / "stored"), read_hf(base) | {"lm_head.weight": read_hf(base)[EMBEDDING]}
    )
    result = merged(tmp_path, other, "--base", stored, "--method=dare_linear", "--density=0.5")
    assert torch.equal(result["lm_head.weight"], result[EMBEDDING])
    odd = [
        copy_of(model, tmp_path / f"odd-{index}", model_type="okapi")
        for index, model in enumerate([base, other])
    ]
    assert_same(merged(tmp_path, *odd), mean_of([base, other], [1, 1]))


def test_models_that_differ_are_refused_with_the_difference(tmp_path):
    def is_refused(*inputs, saying):
        refused("merge", "models", *inputs, tmp_path / "no", output=tmp_path / "no", saying=saying)

    hf = copy_of(tiny("qwen3"), tmp_path / "hf")
    word_tokenizer().save(str(hf / "tokenizer.json"))
    other = copy_of(hf, tmp_path / "eps", rms_norm_eps=0.5)
    is_refused(hf, other, saying=["rms_norm_eps", "0.5 in B"])
    assert_same(merged(tmp_path, hf, other, "--allow=rms_norm_eps"), read_hf(hf))
    is_refused(hf, tiny("llama"), saying="model_type")
    is_refused(hf, tiny("qwen3", intermediate_size=40), saying=["down_proj", "[48, 40]"])

    other = copy_of(hf, tmp_path / "tokens")
    (other / "tokenizer.json").write_text((hf / "tokenizer.json").read_text().replace('"w17"', '"x17"'))
    is_refused(hf, other, saying=["tokenizers", "17"])
    other = copy_of(hf, tmp_path / "chat")
    (other / "chat_template.jinja").write_text("{{ messages }}")
    assert "chat template" in zoo("merge", "models", hf, other, tmp_path / "with-chat").stderr

    mtp = tiny("deepseek_v3", num_nextn_predict_layers=1)
    zoo("merge", "mtp", "--strip", mtp, tmp_path / "stripped")
    is_refused(mtp, tmp_path / "stripped", saying="model.layers.4.")

    tensors = read_hf(hashed := tiny("deepseek_v4"))
    table = next(name for name in tensors if "tid2eid" in name)
    other = write_hf(copy_of(hashed, tmp_path / "table"), tensors | {table: tensors[table].roll(1, 0)})
    is_refused(hashed, other, saying=table)
    assert torch.equal(
        merged(tmp_path, hashed, trained(hashed, tmp_path / "same", 1, None))[table], tensors[table]
    )


def test_a_nan_is_refused_and_an_open_bound_is_kept(tmp_path):
    def with_value(name, value):
        tensors = read_hf(tiny("qwen3"))
        tensors["model.norm.weight"][3] = value
        return write_hf(copy_of(tiny("qwen3"), tmp_path / name), tensors)

    ties = ["--method=ties", "--density=0.5", "--base"]
    said = zoo(
        "merge", "models", with_value("nan", torch.nan), *ties, tiny("qwen3"), tmp_path / "no", status=2
    )
    assert "model.norm.weight" in said.stderr and not (tmp_path / "no").exists()
    first, second = with_value("a", -torch.inf), with_value("b", -torch.inf)
    assert_same(merged(tmp_path, first, *ties, second), read_hf(first))


@pytest.mark.parametrize(
    "options, saying",
    [
        ("A", "one model"),
        ("A B --weights=1,2,3", "3 weights for 2 models"),
        ("A B --weights=1,-1", "add up to 0"),
        ("A B --weights=1,nan", "expected a number"),
        ("A B --density=0.5", "linear has no use for --density"),
        ("A B --base A", "linear takes no base"),
        ("A B --method=ties", "needs a base"),
        ("A B --method=ties --base A --density=1.5", "from 0 to 1"),
        ("A B --method=della --base A --density=0.9", "smaller epsilon"),
        ("A B --method=model_stock --base A", "at least two"),
        ("A B B --method=slerp", "two models"),
        ("A B --method=slerp --weights=1,2", "--t"),
        ("A B --method=ram --base A --conventions=paddle", "PaddleFormers has no ram"),
        ("A B --text-only", "--megatron"),
        ("A B --tp=2 --fp8", "Hugging Face folder"),
        ("A --last=2", "0 finished saves"),
        ("A B --ema=2", "--ema"),
    ],
)
def test_wrong_options_are_refused(tmp_path, models, options, saying):
    words = [dict(A=models[0], B=models[1]).get(word, word) for word in options.split()]
    refused("merge", "models", *words, tmp_path / "out", output=tmp_path / "out", saying=saying)


def test_no_input_is_replaced(tmp_path, models):
    second = copy_of(models[1], tmp_path / "second")
    zoo("merge", "models", models[0], second, second, "--force", status=2)
    assert_same(read_hf(second), read_hf(models[1]))


def test_the_manual(tmp_path):
    base = copy_of(
        tiny("qwen3", hidden_size=128, intermediate_size=128, head_dim=32, num_attention_heads=4),
        tmp_path / "base",
    )
    saves(tmp_path, base, ["--tp=1"] * 3)
    for seed, name in enumerate(["math", "code"], 1):
        trained(base, tmp_path / name, seed, None)
    (tmp_path / "recipe.yaml").write_text(blocks("docs/merge-models.md", "yaml")[0])
    assert "moved" in run("".join(blocks("docs/merge-models.md") + blocks("docs/diff.md")), tmp_path)
