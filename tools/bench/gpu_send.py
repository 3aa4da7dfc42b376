"""Times one update of a model's weights on the GPU, by slime and by zoo: gpu_send.py MODEL SLIME."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import slime_source
import zoo
import zoo.slime

REPEATS = 7
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
CONFIGS: dict[str, Any] = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
        "ignore": [r"re:.*(embed_tokens|lm_head|mlp\.gate\b)"],
    },
}


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main(folder: Path, checkout: Path) -> None:
    layout = zoo.Layout(folder, "slime")
    args, theirs = slime_source.arguments(folder, layout.model.config), slime_source.converter(checkout)
    parameters = [
        (f"module.module.{name}", torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.02)
        for name, shape in sorted(layout.parameters().items())
    ]

    def one_by_one(function: Callable[..., Any], config: Any) -> None:
        for name, tensor in parameters:
            function(args, layout.model.config["model_type"], name, tensor, config)

    def all_at_once(config: Any) -> None:
        for _ in layout.to_hf(parameters, config):
            pass

    schemes = {}
    for scheme, config in CONFIGS.items():
        ways = {
            "slime": partial(one_by_one, theirs.convert_to_hf, config),
            "to_hf": partial(all_at_once, config),
            "adapter": partial(one_by_one, zoo.slime.convert_to_hf, config),
        }
        rounds = [{way: seconds(work) for way, work in ways.items()} for _ in range(1 + REPEATS)][1:]
        # What must be read and written: the weights that are quantized, and their codes and scales.
        sent = dict(layout.to_hf(parameters, config))
        plain = {name: it for name, it in layout.to_hf(parameters)}
        kept = {name for name in plain if name in sent and sent[name].dtype == torch.bfloat16}
        moved = sum(it.nbytes for side in (plain, sent) for name, it in side.items() if name not in kept)
        schemes[scheme] = {"bytes": moved} | {way: [times[way] for times in rounds] for way in ways}
    source, target = torch.empty(2, 1 << 31, dtype=torch.uint8, device="cuda")
    copy = min(seconds(lambda: target.copy_(source)) for _ in range(REPEATS))
    print(json.dumps({"schemes": schemes, "copy_rate": 2 * source.nbytes / copy}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
