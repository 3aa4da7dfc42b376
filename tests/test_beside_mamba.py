"""Layers with Mamba-2 beside attention, and muP's factors, as Falcon-H1 has them."""

import json

import pytest

from support import MAPPINGS, copy_of, refused, tiny, zoo_json
from test_forward import TOLERANCE, error, forward, reference  # noqa: F401
from verifying import to_dist, verify

# ruff: noqa: F811

FAMILY = "falcon_h1"
# As in the smallest releases.
NO_NORM = dict(mamba_rms_norm=False, tie_word_embeddings=True)
OTHER_SIZES = dict(mamba_d_ssm=None, mamba_n_heads=12, mamba_n_groups=2, mamba_d_conv=3, ssm_multipliers=None)
BIASES = dict(attention_bias=True, mlp_bias=True, mamba_proj_bias=True, projectors_bias=True)


@pytest.mark.parametrize(
    "options",
    [
        NO_NORM | OTHER_SIZES,
        pytest.param(NO_NORM | dict(mamba_norm_before_gate=True), marks=pytest.mark.slow),
    ],
)
def test_other_sizes_and_switches(options, forward, tmp_path):
    hf = tiny(FAMILY, **options)
    ranks = to_dist(hf, tmp_path / "ranks", "--format", "legacy", "--tp", 2, "--pp", 2)
    for model in (hf, ranks, to_dist(hf, tmp_path / "dist", "--trainer", "bridge")):
        assert error(forward(model)["logits"], reference(hf)) <= TOLERANCE
    assert verify(hf, ranks)["forward"]


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (dict(mamba_norm_before_gate=True), "mamba_norm_before_gate"),
        pytest.param(BIASES, "biases", marks=pytest.mark.slow),
        pytest.param(dict(mamba_conv_bias=False), "bias in its convolution", marks=pytest.mark.slow),
    ],
)
def test_what_megatron_cannot_hold_is_computed_and_not_converted(options, saying, forward, tmp_path):
    hf, out = tiny(FAMILY, **options), tmp_path / "out"
    assert error(forward(hf)["logits"], reference(hf)) <= TOLERANCE
    refused("convert", "hf-to-dist", hf, out, output=out, saying=saying)


def test_the_time_step_may_have_a_floor_and_no_ceiling(forward, tmp_path):
    hf, out = copy_of(tiny(FAMILY), tmp_path / "floor", time_step_limit=[0.7, float("inf")]), tmp_path / "out"
    assert error(reference(hf), reference(tiny(FAMILY))) > 100 * TOLERANCE
    assert error(forward(hf)["logits"], reference(hf)) <= TOLERANCE
    assert "time_step_limit" in json.dumps(verify(hf, to_dist(hf, tmp_path / "dist")))
    capped = copy_of(hf, tmp_path / "ceiling", time_step_limit=[0.0, 0.5])
    refused("forward", capped, "--tokens", 1, "--out", out, output=out, saying="time_step_limit")


@pytest.mark.parametrize(
    ("ceiling", "is_noted"), [(0.5, True), (float("inf"), False), ({"__float__": "Infinity"}, False)]
)
def test_a_conversion_says_that_megatron_has_no_ceiling(ceiling, is_noted, tmp_path):
    hf = copy_of(tiny(FAMILY), tmp_path / "hf", time_step_limit=[0.0, ceiling])
    report = zoo_json("convert", "hf-to-dist", hf, tmp_path / "dist", "--dry-run")
    assert ("time_step_limit" in json.dumps(report)) == is_noted


def test_a_run_with_another_factor_is_another_model(tmp_path):
    dist, out = to_dist(tiny(FAMILY), tmp_path / "dist", "--trainer", "bridge"), tmp_path / "out"
    other = copy_of(tiny(FAMILY), tmp_path / "other", mlp_multipliers=[0.75, 1.5])
    refused("convert", "dist-to-hf", dist, out, "--origin", other, output=out, saying="mlp_multipliers")


def test_the_pass_finds_z_and_x_exchanged(tmp_path):
    wrong = tmp_path / "mamba.zoo"
    wrong.write_text(MAPPINGS["mamba"].read_text().replace("z:Mh*Md + x:Mh*Md", "x:Mh*Md + z:Mh*Md"))
    dist = to_dist(tiny(FAMILY), tmp_path / "dist", "--mapping", wrong)
    verify(tiny(FAMILY), dist, "--mapping", wrong, passes=False)
