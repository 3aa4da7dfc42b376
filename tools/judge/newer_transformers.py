"""Calls functions in a Python with a newer transformers, for the model types that the usual one lacks.

That Python is `.venv-engines`'s, or else the command in ZOO_NEWER_PYTHON, such as
`env PYTHONPATH=/folder/of/an/unpacked/wheel python3`. One process answers all calls, since imports are slow.
"""

import atexit
import functools
import importlib
import json
import os
import pickle
import shlex
import subprocess
import sys
import traceback
import unittest
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parent.parent
MODEL_TYPES = {"qwen4", "qwen4_moe"}


def is_needed_for(folder: Path) -> bool:
    return json.loads((folder / "config.json").read_text())["model_type"].removesuffix("_text") in MODEL_TYPES


@functools.cache
def _process() -> "subprocess.Popen[bytes]":
    venv = TOOLS.parent / ".venv-engines"
    python = shlex.split(os.environ.get("ZOO_NEWER_PYTHON", ""))
    if not python and not (venv / "installed.txt").exists():
        raise unittest.SkipTest("there is no newer transformers: run tools/test, or set ZOO_NEWER_PYTHON")
    command = [*(python or [str(venv / "bin" / "python")]), __file__]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    # Forks of this process may hold the pipe open, so closing it would not end the other.
    atexit.register(process.kill)
    return process


def call(function: str, *args: Any) -> Any:
    """What `module.function` of tools/ or tools/judge returns there. Arguments and result are pickled."""
    process = _process()
    assert process.stdin and process.stdout
    pickle.dump((function, args), process.stdin)
    process.stdin.flush()
    failure, result = pickle.load(process.stdout)
    if failure:
        raise RuntimeError(f"{function} failed in the newer transformers:\n{failure}")
    return result


def logits(folder: Path, tokens: list[int], others: dict[str, Any] | None = None) -> Any:
    """In fp32, of one sequence. `others` are a processor's further tensors."""
    import torch
    import transformers

    multimodal = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    auto: Any = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), **others or {}, use_cache=False).logits[0]


def filled_config(config: dict[str, Any]) -> dict[str, Any]:
    """With transformers' defaults."""
    import transformers

    return transformers.AutoConfig.for_model(**config).to_dict()


def serve() -> None:
    # Whatever the functions print must not mix with the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.path.append(str(TOOLS))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, args = pickle.load(sys.stdin.buffer)
        module, function = name.rsplit(".", 1)
        try:
            answer = pickle.dumps((None, getattr(importlib.import_module(module), function)(*args)))
        except (Exception, SystemExit):
            answer = pickle.dumps((traceback.format_exc(), None))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    serve()
