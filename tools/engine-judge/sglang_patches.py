"""Imports SGLang without a GPU, and has it choose as on an H100. Every patch of SGLang is here."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

# SGLang pins other versions of transformers and compressed-tensors than vLLM, so it has a folder of its own.
sys.path.insert(0, str(Path(sys.prefix, "sglang")))

import sglang.srt.models
import torch

# Importing the models that zoo has no mapping for would take most of the time.
WANTED = re.compile(
    r"transformers|llama|mistral|mixtral|ernie4|gemma3_(causal|mm)|gpt_oss|mimo(_mtp)?|minimax_m2|deepseek_(v2|nextn)"
    r"|glm4(_moe(_lite)?(_nextn)?)?|qwen2(_moe|_5_vl)?|qwen3(_moe|_next|_5|_5_text|_vl|_vl_moe)?(_mtp)?"
    r"|m?llama4|muse_glimmer|step3p[57](_mtp)?"
    r"|nemotron_h(_mtp)?"
    r"|arcee|exaone4|exaone_moe(_mtp)?|granite(moe)?|olmo2"
    r"|gemma2?|gemma4_(causal|mm|unified)|mimo_v2(_nextn)?"
    r"|qwen4_exp(_mtp)?|minimax_m3(_vl)?"
    r"|glm4v|glm_ocr(_nextn)?|llava|ministral3|pixtral|qwen2_(audio|vl)|qwen3_(asr|omni_moe)"
    r"|deepseek_v4(_nextn)?|falcon_h1|glm5_next(_nextn)?"
    r"|glm4v_moe|hunyuan_v3(_nextn)?|kimi_k25|olmoe"
)
MODELS = [module.name for module in pkgutil.iter_modules(sglang.srt.models.__path__)]
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(name for name in MODELS if not WANTED.fullmatch(name))
os.environ["SGLANG_OPT_FP8_WO_A_GEMM"] = "0"  # As it sets that on an H100.
os.environ["SGLANG_OPT_USE_TILELANG_MHC_PRE"] = "0"  # DeepSeek-V4's loader would run this kernel to warm it.

from sglang.srt.distributed.device_communicators import pynccl
from sglang.srt.layers import quantization
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.rotary_embedding import factory as rotaries
from sglang.srt.models import deepseek_v2, glm4_moe, glm4_moe_lite, glm4v_moe, qwen2_moe, registry  # noqa: F401
from sglang.srt.models import transformers as generic


def submit_now(pool: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(function(*args, **kwargs))
    return future


def choose_as_on(capability: tuple[int, int]) -> None:
    torch.cuda.get_device_capability = lambda *args: capability


quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config  # Otherwise only where it has a kernel.
ThreadPoolExecutor.submit = submit_now  # type: ignore[method-assign,assignment]  # A load is watched in one thread.
pynccl.PyNcclCommunicator = lambda *args, **kwargs: None  # Ranks that only load exchange nothing.
generic.get_device = lambda: "cpu"  # Where its class for any other family puts the remaining parameters.
# That for a CPU takes only YaRN, which some of DeepSeek-V4's layers do not have.
yarn_on_a_cpu = rotaries.get_rope_cpu
rotaries.get_rope_cpu = lambda *args: yarn_on_a_cpu(*args) if args[5] else rotaries.get_rope(*args[:-1])
# On a GPU, the indexer may join two of its matrices.
dsa_indexer.Indexer._can_use_dsa_indexer_fusion = patch.object(dsa_indexer, "_is_cuda", True)(
    dsa_indexer.Indexer._can_use_dsa_indexer_fusion
)


@contextmanager
def fusing_as_on_a_gpu() -> Iterator[None]:
    """There, SGLang may make the shared expert one more routed one."""
    with ExitStack() as patches:
        for module in [deepseek_v2, glm4_moe, glm4_moe_lite, glm4v_moe, qwen2_moe]:
            patches.enter_context(patch.object(module, "_is_cuda", True))
        yield
