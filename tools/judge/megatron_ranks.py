#!/usr/bin/env python3
"""Have Megatron-Core load a torch_dist checkpoint and save it as `--ckpt-format torch` does.

Megatron decides which rank holds which layers, experts and rows. This script only names the files,
and gives the tensors the names that they have with Transformer Engine and grouped GEMM.
"""

from __future__ import annotations

import cpu_ranks  # isort: skip  (must come before megatron)

import argparse
import dataclasses
import logging
import math
import re
import sys
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch.distributed.checkpoint import FileSystemReader

from megatron_checkpoint import TRACKER, sharded_state, weights_dir
from megatron_config import Layout, model_options, transformer_config
from megatron_judge import choose_layout, text_config
from megatron_model import build_model, use_transformer_engine_keys


def build_chunks(args: argparse.Namespace, hf: Any, layout: Layout) -> list[GPTModel]:
    """This rank's model chunks: one for each virtual stage."""
    if not (args.virtual or args.first or args.last):
        return [build_model(hf, layout)]
    config = dataclasses.replace(
        transformer_config(hf, dataclasses.replace(layout, pp=1)),
        pipeline_model_parallel_size=layout.pp,
        pipeline_dtype=torch.float32,
        virtual_pipeline_model_parallel_size=args.virtual,
        num_layers_in_first_pipeline_stage=args.first,
        num_layers_in_last_pipeline_stage=args.last,
    )
    chunks = []
    for stage in range(args.virtual) if args.virtual else [None]:
        chunk = GPTModel(
            config,
            gpt_layer_specs.get_gpt_decoder_block_spec(
                config, False, normalization="RMSNorm", vp_stage=stage
            ),
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            vp_stage=stage,
            **model_options(hf, layout),
        )
        use_transformer_engine_keys(chunk)
        chunks.append(chunk)
    return chunks


def transformer_engine_name(model: GPTModel, name: str) -> str:
    for path, layer in model.named_modules():
        if isinstance(layer, TransformerLayer):
            for norm, fused in layer.submodules_config.sharded_state_dict_keys_map.items():
                name = name.replace(f"{path}.{norm}", f"{path}.{fused}")
    name = re.sub(r"local_experts\.(\d+)\.(linear_fc\d\.(weight|bias))", r"\2\1", name)
    return re.sub(r"local_experts\.\d+\.", "", name)


def rank_folder(layout: Layout) -> str:
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}" * (layout.pp > 1)
    return name + f"_{parallel_state.get_expert_model_parallel_rank():03d}" * (layout.ep > 1)


def save_rank(args: argparse.Namespace, hf: Any, layout: Layout, source: Path) -> None:
    parallel_state.initialize_model_parallel(
        layout.tp,
        layout.pp,
        args.virtual,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    chunks = build_chunks(args, hf, layout)
    models = {f"model{index}" if args.virtual else "model": chunk for index, chunk in enumerate(chunks)}
    wanted = {key: sharded_state(model, layout)["model"] for key, model in models.items()}
    saved = dist_checkpointing.load(wanted, str(source))
    for key, model in models.items():
        model.load_state_dict(saved[key], strict=False)
        saved[key] = {
            name if args.local_names else transformer_engine_name(model, name): value
            for name, value in model.state_dict_for_save_checkpoint().items()
        }
    vars(saved["args"]).update(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
    )
    folder = args.out / "release" / rank_folder(layout)
    folder.mkdir(parents=True)
    torch.save(saved, folder / "model_optim_rng.pt")
    (args.out / TRACKER).write_text("release")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("hf_dir", "dist_dir", "out"):
        parser.add_argument(name, type=Path)
    for name in ("--tp", "--pp", "--ep"):
        parser.add_argument(name, type=int, default=1)
    parser.add_argument("--etp", type=int, help="expert tensor parallel size (default: TP)")
    parser.add_argument("--virtual", type=int, help="virtual stages of each pipeline stage")
    parser.add_argument("--first", type=int, help="layers in the first stage")
    parser.add_argument("--last", type=int, help="layers in the last stage")
    parser.add_argument("--local-names", action="store_true", help="the names without Transformer Engine")
    parser.set_defaults(layer_keys=None)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    source, (hf, multimodal) = weights_dir(args.dist_dir), text_config(args.hf_dir)
    layout = choose_layout(args, hf, multimodal, FileSystemReader(source).read_metadata())
    world = layout.pp * math.lcm(layout.tp, layout.etp * layout.ep)
    return 0 if cpu_ranks.run_ranks(world, lambda: save_rank(args, hf, layout, source)) else 1


if __name__ == "__main__":
    sys.exit(main())
