#!/usr/bin/env python3
"""Fill Megatron-Core's ranks from a Hugging Face folder with `zoo.load_megatron`, and compare the logits.

Exit status: 0 if they are transformers', 1 if not or if the load is refused.
"""

from __future__ import annotations

import cpu_ranks  # isort: skip  (must come before megatron)

import argparse
import logging
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from megatron.core import parallel_state, tensor_parallel
from safetensors.torch import save_file

import zoo
from megatron_config import Layout
from megatron_judge import forward, reference_logits, text_config, token_ids
from megatron_ranks import build_chunks, transformer_engine_name

TOLERANCE = 1e-4


def gather(args: argparse.Namespace, model: Any) -> None:
    sizes = {size: getattr(args, size) for size in ("tp", "pp", "ep", "etp")}
    layout = zoo.Layout(args.source, "megatron", **sizes, vision=False, no_mtp=True)
    state = {transformer_engine_name(model, name): tensor for name, tensor in model.state_dict().items()}
    names: dict[str, Any] = {"layout": layout, "state": state}
    exec(args.gather.read_text(), names)
    whole = {name: names["gather"](name).clone() for name in layout.parameters()}
    if dist.get_rank() == 0:
        save_file(whole, args.gather.with_suffix(".safetensors"))


@torch.no_grad()
def on_each_rank(args: argparse.Namespace, hf: Any, result: Path) -> None:
    experts = dict(expert_model_parallel_size=args.ep, expert_tensor_parallel_size=args.etp)
    parallel_state.initialize_model_parallel(args.tp, args.pp, **experts)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    (model,) = build_chunks(args, hf, Layout(args.tp, args.pp, args.ep, args.etp, per_layer_keys=True))
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    try:
        zoo.load_megatron(model.eval(), args.source, trainer="megatron")
    except zoo.Error as error:
        is_untouched = all(parameter.isnan().all() for parameter in model.parameters())
        sys.exit(f"{error}\nthe model is {'untouched' if is_untouched else 'changed'}")
    if args.gather:
        gather(args, model)
    logits = forward(model, token_ids(hf.vocab_size))
    if dist.get_rank() == dist.get_world_size() - 1:
        torch.save(logits[0, ..., : hf.vocab_size].clone(), result)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hf_dir", type=Path, help="the model that Megatron builds, and transformers runs")
    parser.add_argument("source", type=Path, help="what zoo loads")
    for name in ("--tp", "--pp", "--ep", "--etp"):
        parser.add_argument(name, type=int, default=1)
    parser.add_argument("--first", type=int, help="layers in the first stage")
    parser.add_argument(
        "--gather",
        type=Path,
        help="a script that makes `gather` of `layout` and `state`; the whole parameters are saved beside it",
    )
    parser.set_defaults(virtual=None, last=None)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    hf, _ = text_config(args.hf_dir)
    with tempfile.TemporaryDirectory() as scratch:
        result, world = Path(scratch, "logits.pt"), args.pp * math.lcm(args.tp, args.etp * args.ep)
        if not cpu_ranks.run_ranks(world, lambda: on_each_rank(args, hf, result)):
            print("FAIL: Megatron did not load and run the model")
            return 1
        actual, expected = torch.load(result), reference_logits(args.hf_dir, hf)
    relative = float((actual - expected).abs().max() / expected.abs().max())
    print(f"{'PASS' if relative <= TOLERANCE else 'FAIL'}: relative_error={relative:.3e}")
    return 0 if relative <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
