import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support import ROOT, SMOLLM2, download, judge_process  # noqa: E402


@pytest.fixture(scope="session")
def published_configs():
    """Real models' configs and indexes. They are other people's files, so they lie outside the repository."""
    folder = ROOT.parent / "shared" / "fixtures" / "configs"
    if not folder.is_dir():
        pytest.skip(f"the published configs are not in {folder}")
    return folder


@pytest.fixture(scope="session")
def smollm2():
    """SmolLM2-135M-Instruct in the Hugging Face cache."""
    return download(SMOLLM2)


@pytest.fixture(scope="session")
def bridge_python():
    """The Python that has Megatron-Bridge and its Megatron-Core: ZOO_BRIDGE_PYTHON, or that of tools/test."""
    if python := os.environ.get("ZOO_BRIDGE_PYTHON"):
        return Path(python)
    venv = ROOT / ".venv-bridge"
    if not (venv / "installed.txt").exists():
        pytest.skip("Megatron-Bridge is not installed: tools/test needs Python 3.12 on PATH or in pyenv")
    return venv / "bin" / "python"


@pytest.fixture(scope="module")
def bridge(bridge_python):
    with judge_process(bridge_python, "bridge_judge.py", "batch", "-") as process:
        yield process
