"""The command lines of slime's guides work with only their start changed."""

import shlex
import subprocess

import pytest

from runs import same_files
from support import ZOO, assert_same, read_hf, refused, tiny, zoo, zoo_json

# Flags of slime's model scripts that say nothing of the weights.
INCIDENTAL = "--moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 0 --moe-permute-fusion --allgather-cp"


def model_args(hf):
    return zoo("args", hf, "--trainer", "slime").stdout.split()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "glm4", "deepseek_v3", "qwen3_5_moe"])
def test_the_quick_start_in_both_directions(family, tmp_path):
    hf, words = tiny(family), [*model_args(tiny(family)), *INCIDENTAL.split()]
    script = f"""
        MODEL_ARGS=({shlex.join(words)})
        {ZOO} convert hf-to-dist ${{MODEL_ARGS[@]}} --hf-checkpoint {hf}/ --save dist/ &&
        {ZOO} convert dist-to-hf --input-dir dist/release/ --output-dir back --origin-hf-dir {hf} -a
    """
    subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True)
    assert_same(read_hf(tmp_path / "back"), read_hf(hf))
    zoo("convert", "hf-to-dist", hf, tmp_path / "expected", "--", *words)
    assert same_files(tmp_path / "dist", tmp_path / "expected")


def test_flags_stand_anywhere_and_the_last_size_counts(tmp_path):
    hf, out = tiny("qwen3"), tmp_path / "out"
    words, tp = model_args(hf), "--tensor-model-parallel-size"
    for line in [
        [*words, tp, 1, tp, 2, "--no-gradient-accumulation-fusion", "--hf-checkpoint", hf, "--save", out],
        [hf, out, *words, "--tp", 2],
        [*words, "--swiglu", hf, out, "--", tp, 2],
        ["--save", out, " ".join(words), f"{tp}=2", "-q", hf],
    ]:
        assert zoo_json("convert", "hf-to-dist", "--dry-run", *line)["layout"]["parallelism"]["tp"] == 2


def test_loose_flags_are_checked(tmp_path):
    hf, out = tiny("qwen3"), tmp_path / "out"
    line = [*model_args(hf), "--rotary-base", 7, "--hf-checkpoint", hf, "--save", out]
    refused("convert", "hf-to-dist", *line, output=out, saying=["--rotary-base", "disagree"])


@pytest.mark.parametrize("typo", ["--dryrun", "--dry", "--forse", "--trainr", "--no_mtp", "--int4", "--fp8"])
def test_a_mistyped_option_is_an_error_among_them(tmp_path, typo):
    hf, out = tiny("qwen3"), tmp_path / "out"
    for words in [model_args(hf), []]:
        line = [*words, typo, "--hf-checkpoint", hf, "--save", out]
        refused("convert", "hf-to-dist", *line, output=out, saying=f"unexpected argument '{typo}'")
