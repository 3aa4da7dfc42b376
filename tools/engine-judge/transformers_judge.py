#!/usr/bin/env python3
"""Load a quantized folder in transformers, run it, and compare its weights with an unquantized model's."""

from __future__ import annotations

import offline  # noqa: F401

# isort: split
import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import compressed_tensors  # noqa: F401  # Imported once, before the forks.
import torch
import transformers.integrations.finegrained_fp8
from transformers.quantizers.base import SequentialLlama4TextExperts
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import batch
from decoding import differs, over_blocks
from watched_load import is_mtp


def model_class(folder: str) -> Any:
    config = json.loads(Path(folder, "config.json").read_text())
    # Kimi K2.5's release and transformers spell its class differently.
    return getattr(transformers, config["architectures"][0].replace("KimiK25", "Kimi_K25"))


def values_of(model: Any) -> dict[str, torch.Tensor]:
    """The state, with the FP8 weights that transformers keeps for a GPU's kernels decoded."""
    state = model.state_dict()
    for name in [name.removesuffix("_scale_inv") for name in state if name.endswith("_scale_inv")]:
        codes, scale = state[name], state[f"{name}_scale_inv"]
        block = model.config.quantization_config.weight_block_size or codes.shape[-2:]
        scale = scale.reshape(*codes.shape[:-2], *(scale.shape[-2:] or [1, 1]))
        state[name] = codes.float() * over_blocks(scale, codes, block)
    return state | stacked_experts(model)


def stacked_experts(model: Any) -> dict[str, torch.Tensor]:
    """Llama 4's experts as a plain model holds them. Under compressed-tensors, each is a module."""
    state = {}
    for name, experts in model.named_modules():
        if isinstance(experts, SequentialLlama4TextExperts):
            ups = [torch.cat([one.gate_proj.weight, one.up_proj.weight]) for one in experts]
            state[f"{name}.gate_up_proj"] = torch.stack(ups).mT
            state[f"{name}.down_proj"] = torch.stack([one.down_proj.weight for one in experts]).mT
    return state


def faults_of(folder: str, plain: dict[str, torch.Tensor], run: bool) -> dict[str, list[str]]:
    # Qwen2.5-Omni's own method, which adds its voices, cannot return a report.
    load = transformers.PreTrainedModel.from_pretrained.__func__  # type: ignore[attr-defined]
    model, loading = load(model_class(folder), folder, dtype=torch.bfloat16, output_loading_info=True)
    depth = model.config.get_text_config().num_hidden_layers
    if run:
        # compressed-tensors decodes the weights in the first pass.
        getattr(model, "thinker", model)(torch.arange(10, 14)[None])
    held = values_of(model)
    # It decodes experts as it reads them, and then leaves their inputs plain.
    unread = [name for name in loading["unexpected_keys"] if not re.search(r"experts\..*\.input_\w+$", name)]
    return {
        "unfilled": sorted(loading["missing_keys"]),
        "unread": sorted(name for name in unread if not is_mtp(name, depth)),
        "values differ": [name for name in plain if name not in held or differs(held[name], plain[name])],
    }


@torch.no_grad()
def judge(job: argparse.Namespace, rank: int, address: str) -> batch.Verdict:
    plain = model_class(job.reference).from_pretrained(job.reference, dtype=torch.bfloat16).state_dict()
    config = json.loads(Path(job.folder, "config.json").read_text())
    # Without a GPU, it decodes these weights as it reads them, and never looks at the skip list.
    differs_on_gpu = config.get("quantization_config", {}).get("quant_method") == "fp8"
    verdict = batch.Verdict()
    if not (differs_on_gpu and job.gpu):
        verdict.faults = faults_of(job.folder, plain, run=True)
    if differs_on_gpu and verdict.passes():
        with patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
            verdict = batch.Verdict(faults_of(job.folder, plain, run=False), {"as on a GPU": True})
    return verdict


if __name__ == "__main__":
    parser = batch.make_parser(__doc__)
    parser.add_argument("--reference", help="the unquantized model; every job needs it")
    parser.add_argument("--gpu", action="store_true", help="load it only as on a GPU, and not on a CPU too")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.exit(batch.main(parser, judge, model_class))
