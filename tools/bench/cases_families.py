"""Families with blocks of their own: conversion, the pass on a GPU, and plans at full size."""

import json
import os
from pathlib import Path

from cases_convert import both_ways, convert
from cases_gpu import beside_transformers, on_gpu
from harness import Bench, timed
from slices import SLICES


def case_convert(bench: Bench) -> None:
    for name, config in SLICES.items():
        model = bench.model_of(config(bench.size == "large"))
        both_ways(bench, name, model, bench.by_cores(1.0, 0.5), "--trainer=bridge")
        bench.end_case()


@on_gpu
def case_forward(bench: Bench) -> None:
    for name, config in SLICES.items():
        beside_transformers(bench, name, bench.model_of(config(bench.size == "large")))
        bench.end_case()


def case_plans(bench: Bench) -> None:
    """Every config.json in the folder ZOO_CONFIGS whose family zoo has, in bf16, as files of holes."""
    if not (folder := os.environ.get("ZOO_CONFIGS")):
        print("families.plans skipped: ZOO_CONFIGS names no folder of configs", flush=True)
        return
    trainers = {
        it["model_type"]: it["trainers"] for it in json.loads(timed([bench.zoo, "models", "--json"]).stdout)
    }
    for path in sorted(Path(folder).glob("*.json")):
        config = json.loads(path.read_text())
        for part in (config, config.get("text_config", {})):
            part.pop("quantization_config", None)
        if (model_type := config.get("model_type")) not in trainers:
            print(f"{path.stem} skipped: zoo has no family for the model_type {model_type}", flush=True)
            continue
        options = "--dry-run", f"--trainer={trainers[model_type][0]}"
        bench.alone(path.stem[:44], convert(bench, "hf-to-dist", bench.model_of(config, True), *options), 512)
