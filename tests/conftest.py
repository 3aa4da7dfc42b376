import os
import re
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from engines import Judges  # noqa: E402
from support import ROOT, SMOLLM2, download, judge_process  # noqa: E402

# Between them these have each kind of block and of layout. CI runs every test on them.
SAMPLE = """
    deepseek_v3 deepseek_v32 deepseek_v4 ernie4_5 ernie4_5_moe gemma3 gemma4 glm4 glm4_moe glm5_next
    glm_moe_dsa gpt_oss kimi_k2 llama mimo minimax_m2 minimax_m3_vl mistral mixtral nemotron_h phi3 qwen2
    qwen2_5_vl qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen4_exp
""".split()
# And these on every family.
FOR_EVERY_FAMILY = re.compile(r"test_golden\.py|_pass_is_transformers")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as slow the tests whose parameters name a family outside the sample."""
    rest = {path.stem for path in (ROOT / "mappings").glob("*.zoo")} - set(SAMPLE)
    for item in items:
        parameters = re.findall(r"\w+", item.callspec.id) if hasattr(item, "callspec") else []
        if rest.intersection(parameters) and not FOR_EVERY_FAMILY.search(item.nodeid):
            item.add_marker(pytest.mark.slow)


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


@pytest.fixture(scope="module")
def judges():
    venv = ROOT / ".venv-engines"
    if not (venv / "installed.txt").exists():
        pytest.skip("vLLM and SGLang are not installed: run tools/test")
    with Judges(venv / "bin" / "python") as judges:
        yield judges


@pytest.fixture(scope="session")
def slime():
    if not os.environ.get("ZOO_SLIME"):
        pytest.skip("ZOO_SLIME does not name a checkout of slime")
    return Path(os.environ["ZOO_SLIME"])


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        assert not os.environ.get("ZOO_REQUIRE_GPU")
        pytest.skip("there is no GPU")
    return request.param
