#!/usr/bin/env python3
"""Build SGLang's own model on a CPU, as on an H100, and load a Hugging Face folder into it."""

from __future__ import annotations

import offline  # noqa: F401

# isort: split
import sglang_patches

# isort: split
import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from sglang.srt import runtime_context as context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import dp_attention, moe
from sglang.srt.model_loader import loader
from sglang.srt.server_args import ServerArgs

import batch
import remote_config
from decoding import differing
from watched_load import Load, watched_load


def start(job: argparse.Namespace, rank: int, address: str) -> Any:
    server = ServerArgs(
        model_path=job.folder,
        device="cpu",
        skip_tokenizer_init=True,
        tp_size=job.tp,
        attention_backend="triton",
        disable_cuda_graph=True,
        context_length=128,
        mem_fraction_static=0.1,
        disable_radix_cache=True,
        disable_shared_experts_fusion=job.disable_shared_experts_fusion,
    )
    context.publish(server, role="scheduler", ranks=context.SpawnRanks(world_rank=rank, gpu_id=0))
    moe.initialize_moe_config()
    parallel_state.init_distributed_environment(job.tp, rank, address, rank, "gloo")
    parallel_state.initialize_model_parallel()
    dp_attention.initialize_dp_attention(server)
    return server


def repeats_a_scale(name: str, tensors: dict[str, torch.Tensor]) -> bool:
    """SGLang joins two projections, and reads the scalar scale of only one."""
    twin = name.replace(".kv_a_proj_with_mqa.", ".q_a_proj.")
    return twin != name and twin in tensors and tensors[name].ndim == 0 and tensors[name].equal(tensors[twin])


def load(config: Any, shared_experts: Any) -> tuple[Any, Load]:
    files = sorted(Path(config.model_path).glob("*.safetensors"))
    weights = [item for file in files for item in load_file(file).items()]
    with context.get_model().override(shared_experts=shared_experts):
        with loader.set_default_torch_dtype(config.dtype):
            quantization = loader._get_quantization_config(config, LoadConfig())
            model = loader._initialize_model(config, LoadConfig(), quantization)
            if (
                type(model).__name__ == "GlmOcrForConditionalGeneration"
            ):  # It inherits them, and runs neither.
                del model.visual.embeddings, model.visual.post_conv_layernorm
            if type(model).__name__ == "FalconH1ForCausalLM":
                for layer in model.model.layers:
                    del layer.q_norm, layer.k_norm  # Made, and never used.
            loaded = watched_load(model, weights)
    if not any(".experts." in name and name.endswith("bias") for name, _ in weights):
        loaded.allow(unfilled=r"\.w(13|2)_weight_bias$")  # MXFP4's experts always have these, as zeros.
    if type(model).__name__.startswith("MiniMaxM3"):
        loaded.allow(unfilled=r"\.post_layernorm\.")  # SGLang builds this norm, which the release lacks.
        model.vision_tower.vision_model.post_layernorm = None
    if getattr(model, "has_vision", True) is False:  # It builds Llama 4's tower only on request.
        loaded.allow(unread=r"^(vision_model|multi_modal_projector)\.")
    loaded.unread = [name for name in loaded.unread if not repeats_a_scale(name, dict(weights))]
    return model, loaded


@torch.no_grad()
def judge(job: argparse.Namespace, rank: int, address: str) -> batch.Verdict:
    sglang_patches.choose_as_on((10, 0) if job.blackwell else (9, 0))
    server = start(job, rank, address)
    config = ModelConfig.from_server_args(server, is_draft_model=job.draft)
    with sglang_patches.fusing_as_on_a_gpu():
        shared_experts = loader.resolve_model_shared_experts(config, LoadConfig())
    model, loaded = load(config, shared_experts)
    stored = json.loads(Path(job.folder, "config.json").read_text())
    loaded.keep_to(stored.get("text_config", stored).get("num_hidden_layers"), job.draft)
    verdict = batch.Verdict(vars(loaded), {"model": type(model).__name__})
    if job.reference and verdict.passes():
        for module in model.modules():
            # KDA's projections stay apart under compressed-tensors, and so must the plain model's.
            if getattr(module, "do_fuse_qkvbfg", True) is False:
                type(module)._can_fuse_proj = lambda *args: False
        plain_config = ModelConfig.from_server_args(server, job.reference, is_draft_model=job.draft)
        plain, plain_load = load(plain_config, shared_experts)
        verdict.faults["values differ"] = differing(model, plain, skip=plain_load.unfilled)
        verdict.facts["values compared"] = True
    return verdict


if __name__ == "__main__":
    parser = batch.make_parser(__doc__)
    parser.add_argument("--reference", help="an unquantized model whose parameters must come out the same")
    parser.add_argument("--draft", action="store_true", help="load the MTP layers instead")
    parser.add_argument("--tp", type=int, default=1, help="load on so many ranks")
    parser.add_argument("--blackwell", action="store_true", help="choose as on a B200")
    parser.add_argument("--disable-shared-experts-fusion", action="store_true", help="SGLang's own")
    remote_config.register()
    sys.exit(batch.main(parser, judge))
