#!/usr/bin/env python3
"""Load a Hugging Face folder in vLLM on a CPU, and compare its log-probabilities with `zoo forward`'s."""

from __future__ import annotations

import offline  # noqa: F401

# isort: split
import argparse
import re
import runpy
import subprocess
import sys
import tempfile
from typing import Any

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

import batch
import remote_config
from vllm_kernels import choose_no_kernels, use_reference_kernels
from watched_load import Load, watched_load

TOKENS = [(37 * i * i + 11 * i) % 180 + 10 for i in range(24)]
TOLERANCE = 2e-3
# Most of these models' code calls kernels, so they are only loaded.
NOT_RUN = ("DeepseekV4", "MiniMaxM3", "Qwen4")


def configure(folder: str, tp: int = 1, draft: bool = False) -> Any:
    arguments = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        speculative_config=dict(method="mtp", num_speculative_tokens=1) if draft else None,
        tensor_parallel_size=tp,
        distributed_executor_backend="mp",
        use_tqdm_on_load=False,
        compilation_config=dict(custom_ops=["none"]),
    )
    config = arguments.create_engine_config()
    if config.engram_config:  # An n-gram table would lie in memory that is pinned for a GPU.
        config.engram_config.cpu_offload = False
    return config


def rename_scales_as_on_a_gpu(mapper: Any) -> None:
    """Only DeepSeek-V4's class for a CPU renames compressed-tensors' scales, which it then does not find."""
    mapper.orig_to_new_suffix.pop(".input_scale", None)
    for pattern in [pattern for pattern in mapper.orig_to_new_regex if "weight_scale" in pattern.pattern]:
        del mapper.orig_to_new_regex[pattern]


def sent_by(source: Any) -> list[tuple[str, torch.Tensor]]:
    """The tensors of a `WeightSource`, which must be those that it declares."""
    pairs = list(source.iter_full())
    declared = [(meta.name, meta.dtype, meta.shape) for meta in source.metadata]
    assert declared == [(name, tensor.dtype, tensor.shape) for name, tensor in pairs], "metadata differs"
    return pairs


def apply_patches(config: Any, model: Any, folder: str, version: int) -> None:
    from vllm.config.weight_transfer import WeightTransferConfig
    from vllm.distributed.weight_transfer.sparse_disk_engine import SparseDiskWeightTransferEngine as Engine
    from vllm.model_executor.model_loader.reload.direct import record_checkpoint_layout

    record_checkpoint_layout(model)
    engine = Engine(WeightTransferConfig(backend="sparse_disk"), config, torch.device("cpu"), model)
    engine.init_transfer_engine(Engine.init_info_cls(folder))
    # The update is not finished, since that would rearrange the weights for kernels.
    engine.start_weight_update()
    engine.receive_weights(Engine.update_info_cls(version))


def load(config: Any, model_config: Any, source: str | None = None) -> tuple[Any, Load]:
    # The stored type has been accepted, so compute exactly from here. This draft would check it again.
    if not model_config.architectures[0].startswith(("NemotronHMTPModel", "Step3p5MTP", *NOT_RUN)):
        model_config.dtype = torch.float32
    with set_default_torch_dtype(model_config.dtype):
        model = initialize_model(config, model_config=model_config).eval()
    if type(model).__name__ == "DeepseekV4ForCausalLM":
        rename_scales_as_on_a_gpu(model.hf_to_vllm_mapper)
    weights = get_model_loader(config.load_config).get_all_weights(model_config, model)
    loaded = watched_load(model, sent_by(runpy.run_path(source)["source"]) if source else weights)
    if any(getattr(getattr(module, "quant_method", None), "use_a16", False) for module in model.modules()):
        loaded.allow(unfilled=r"\.w(13|2)_input_global_scale$")  # Made, but not used for plain inputs.
    for name, module in model.named_modules():
        if getattr(
            module, "is_kv_shared_layer", False
        ):  # Releases have these weights, and nothing uses them.
            loaded.allow(unread=re.escape(name.partition(".layers")[2]) + r"\.[kv]_(proj|norm)\.")
    return model, loaded


def vllm_logits(model: Any, config: Any) -> torch.Tensor:
    use_reference_kernels(model, config)
    positions = torch.arange(len(TOKENS))
    if config.model_config.uses_mrope:
        positions = positions.expand(3, -1)
    with set_forward_context(None, config, num_tokens=len(TOKENS)):
        return model.compute_logits(model(input_ids=torch.tensor(TOKENS), positions=positions))


def zoo_logits(zoo: str, folder: str) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as scratch:
        out, tokens = f"{scratch}/logits.safetensors", ",".join(map(str, TOKENS))
        command = [zoo, "forward", folder, "--quiet", "--tokens", tokens, "-o", out]
        subprocess.run(command, check=True, capture_output=True)
        return load_file(out)["logits"].reshape(len(TOKENS), -1)


@torch.no_grad()
def judge(job: argparse.Namespace, rank: int, address: str) -> batch.Verdict:
    config = configure(job.folder, job.tp, job.draft)
    with set_current_vllm_config(config):
        parallel_state.init_distributed_environment(job.tp, rank, address, rank, "gloo")
        parallel_state.initialize_model_parallel(job.tp, 1)
        model_config = config.model_config
        if job.draft:
            initialize_model(config)  # It tells the quantization, which the two share, what is fused.
            model_config = config.speculative_config.draft_model_config
        model, loaded = load(config, model_config, job.source)
        if job.patches:
            apply_patches(config, model, job.patches, job.version)
        depth = config.model_config.hf_text_config.num_hidden_layers
        loaded.keep_to(depth, job.draft)
        verdict = batch.Verdict(vars(loaded), {"model": type(model).__name__})
        runs = job.tp == 1 and not job.draft and not type(model).__name__.startswith(NOT_RUN)
        if job.zoo and verdict.passes() and runs:
            expected = zoo_logits(job.zoo, job.reference or job.folder).log_softmax(-1)
            error = (vllm_logits(model, config).log_softmax(-1) - expected).abs().max().item()
            if error <= TOLERANCE:
                verdict.facts["log-probabilities agree"] = error
            else:
                verdict.faults["log-probabilities differ"] = [f"by {error:.3g}"]
    return verdict


def import_model(folder: str) -> None:
    get_model_architecture(configure(folder).model_config)


if __name__ == "__main__":
    parser = batch.make_parser(__doc__)
    parser.add_argument("--zoo", help="the binary; without it, the folder is only loaded")
    parser.add_argument("--reference", help="the model that zoo runs [default: the folder itself]")
    parser.add_argument("--source", help="take the weights from `source`, a WeightSource in this script")
    parser.add_argument("--patches", help="after loading, have sparse_disk apply the patches in this folder")
    parser.add_argument("--version", type=int, default=1, help="the last of those")
    parser.add_argument("--draft", action="store_true", help="load the MTP layers instead, and run nothing")
    parser.add_argument("--tp", type=int, default=1, help="load on so many ranks, and run nothing")
    choose_no_kernels()
    remote_config.register()
    sys.exit(batch.main(parser, judge, import_model))
