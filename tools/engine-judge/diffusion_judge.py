#!/usr/bin/env python3
"""Load a diffusion transformer's folder with SGLang's own loader on a CPU."""

from __future__ import annotations

import offline  # noqa: F401

# isort: split
import sys
from pathlib import Path

# SGLang pins other versions of transformers and compressed-tensors than vLLM, so it has a folder of its own.
sys.path.insert(0, str(Path(sys.prefix, "sglang")))

import argparse
import json
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from sglang.multimodal_gen.configs.pipeline_configs.qwen_image import QwenImagePipelineConfig
from sglang.multimodal_gen.configs.pipeline_configs.qwen_image21 import QwenImage21PipelineConfig
from sglang.multimodal_gen.runtime.distributed import parallel_state
from sglang.multimodal_gen.runtime.layers.quantization.fp8 import Fp8LinearMethod
from sglang.multimodal_gen.runtime.loader.component_loaders.transformer_loader import TransformerLoader
from sglang.multimodal_gen.runtime.server_args import ServerArgs, set_global_server_args

import batch
from decoding import decode

PIPELINES = {
    "QwenImageTransformer2DModel": QwenImagePipelineConfig,
    "QwenImage21Transformer2DModel": QwenImage21PipelineConfig,
}

# This step lays the loaded codes out for a GPU's kernels.
Fp8LinearMethod.process_weights_after_loading = lambda *args: None
# No server starts, so its arguments need not look for free ports.
ServerArgs.settle_port = lambda self, port, *args, **options: port
torch.cuda.get_device_capability = lambda *args: (9, 0)


def load(folder: Path, address: str) -> Any:
    pipeline = PIPELINES[json.loads((folder / "config.json").read_text())["_class_name"]]()
    server = ServerArgs(
        model_path=str(folder), pipeline_config=pipeline, attention_backend="torch_sdpa", log_level="error"
    )
    set_global_server_args(server)
    parallel_state.maybe_init_distributed_environment_and_model_parallel(
        1, 1, distributed_init_method=address
    )
    return TransformerLoader().load_customized(str(folder), server, "transformer")


def values(model: Any) -> dict[str, torch.Tensor]:
    """Every parameter in f32, with each quantized weight decoded."""
    modules, found = dict(model.named_modules()), {}
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        if leaf in ("weight", "bias"):
            found[name] = (decode(modules[path]) if leaf == "weight" else parameter.float()).contiguous()
    return found


@torch.no_grad()
def judge(job: argparse.Namespace, rank: int, address: str) -> batch.Verdict:
    folder = Path(job.folder)
    model = load(folder, address)
    stored = {name: it for file in folder.glob("*.safetensors") for name, it in load_file(file).items()}
    held = dict(model.named_parameters())

    def is_fp8(tensor: torch.Tensor) -> bool:
        return tensor.dtype == torch.float8_e4m3fn

    # SGLang only logs these: it fills a missing scale with ones, and casts a plain weight to FP8.
    faults = {
        "unread": sorted(stored.keys() - held.keys()),
        "unfilled": sorted(held.keys() - stored.keys()),
        "cast": [name for name in stored if name in held and is_fp8(stored[name]) != is_fp8(held[name])],
    }
    if job.save:
        save_file(values(model), job.save)
    return batch.Verdict(faults, {"model": type(model).__name__})


if __name__ == "__main__":
    parser = batch.make_parser(__doc__)
    parser.add_argument("--save", help="a safetensors file for the loaded values")
    sys.exit(batch.main(parser, judge))
