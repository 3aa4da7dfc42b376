"""Gemma and Gemma 2 against their files of Megatron-Bridge 0.6, run within the usual judge."""

import subprocess
import sys

import pytest

from support import bridge_judge, judge_process, tiny
from verifying import to_dist, verify

pytestmark = pytest.mark.slow
WHEEL = ["megatron-bridge==0.6.2", "--no-deps", "--only-binary=:all:", "--ignore-requires-python"]


@pytest.fixture(scope="module")
def retired(bridge_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bridge")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder, *WHEEL]
    if subprocess.run(install).returncode:
        pytest.skip("Megatron-Bridge 0.6.2 cannot be installed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZOO_RETIRED_BRIDGE", str(folder))
        with judge_process(bridge_python, "bridge_judge.py", "batch", "-") as process:
            yield process


@pytest.mark.parametrize("family", ["gemma", "gemma2"])
def test_each_direction_equals_bridges(family, retired, tmp_path):
    hf = tiny(family, vocab_size=256)
    dist = to_dist(hf, tmp_path / "dist", "--tp", 2)
    assert "logits agree" in bridge_judge(retired, "check", hf, dist, "--tp", 2)
    bridge_judge(retired, "import", hf, tmp_path / "saved")
    assert verify(hf, tmp_path / "saved")["forward"]
