"""The calls that write. An output appears only once it is whole, and a cancelled call resumes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from . import _native
from ._errors import Error
from ._options import (
    SHARDING_FIELDS,
    Device,
    Json,
    Keywords,
    Method,
    Path,
    Result,
    Sharding,
    Trainer,
    Writing,
    as_json,
    given,
    listed,
)

if TYPE_CHECKING:
    from typing import Unpack

NumberFormat = Literal["int4", "fp8", "nvfp4", "mxfp4", "mxfp8", "int8"]


class Converting(Writing, Sharding, total=False):
    per_rank: bool
    layer_keys: Literal["stacked", "per-layer"]
    fleet: bool
    optimizer: bool
    master_weights: bool
    adapter_only: bool


class Quantizing(Writing, total=False):
    like: Path
    method: Method
    group_size: int | Literal["row"]
    asymmetric: bool
    strategy: Literal["block", "channel", "tensor"]
    block_size: tuple[int, int]
    ue8m0: bool
    container: Literal["fp8", "compressed-tensors"]
    experts_only: bool
    ignore: str | Sequence[str]
    keep_first: int
    keep_last: int
    calibration: Path
    samples: int
    seq_len: int
    kv_cache: bool
    no_input_scales: bool
    requantize: bool
    device: Device


class Account(Result):
    """What a call wrote, or in a dry run would write."""

    committed: bool
    bytes: int
    left_out: list[str]
    warnings: list[str]
    notes: list[str]

    def __repr__(self) -> str:
        return f"<zoo.Account of {self.destination}: {self.bytes} bytes, committed={self.committed}>"


def convert(
    source: Path,
    destination: Path,
    to: Literal["hf", "megatron", "paddle"] | None = None,
    *,
    trainer: Trainer | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    etp: int | None = None,
    **options: Unpack[Converting],
) -> Account:
    """Writes a checkpoint of any format in another, in plain floats.

    `to` is "megatron" if a trainer or a parallel size is given, and otherwise "hf".
    """
    keywords = Keywords(options)
    sharding = given(trainer=trainer, tp=tp, pp=pp, ep=ep, etp=etp)
    sharding |= keywords.fields("per_rank", "layer_keys", **SHARDING_FIELDS)
    to = to or ("megatron" if sharding else "hf")
    kind: Any = "hugging_face"
    if to == "megatron":
        kind, sharding = {"megatron": sharding}, {}
    elif to == "paddle":
        kind = {"paddle": {"tp": sharding.pop("tp", 1), "fleet": keywords.take("fleet", False)}}
    elif to != "hf":
        raise Error(f"there is no format {to!r}", "use hf, megatron or paddle")
    if sharding:
        raise Error(f"{next(iter(sharding))} is for a Megatron checkpoint", "give to='megatron'")
    job = job_of(source, destination, keywords)
    for keyword, step in [("optimizer", "keep_optimizer"), ("master_weights", "master_weights")]:
        job["steps"][:0] = [step] if keywords.take(keyword) else []
    job["target"] |= dict(keywords.fields("adapter_only"), format=kind, keep_quantization=False)
    return run(job, keywords)


def quantize(
    source: Path, destination: Path, format: NumberFormat | None = None, **options: Unpack[Quantizing]
) -> Account:
    """Writes a quantized Hugging Face folder: in `format`, or `like` a quantized release."""
    keywords = Keywords(options)
    steps = quantizing(format, keywords)
    if not steps:
        raise Error("no format was chosen", "give one, such as 'int4' or 'fp8', or give like=")
    return run(job_of(source, destination, keywords, *steps), keywords)


def merge(
    base: Path, adapter: Path | Sequence[Path], destination: Path, **options: Unpack[Writing]
) -> Account:
    """Adds one LoRA adapter or several to a model's weights. A quantized model stays quantized."""
    keywords = Keywords({**options, "lora": listed(adapter) + listed(options.get("lora"))})
    return run(job_of(base, destination, keywords), keywords)


def make_delta(
    old: Path,
    new: Path,
    destination: Path,
    *,
    format: Literal["slime", "vllm"],
    version: int,
    quantize: NumberFormat | None = None,
    **options: Unpack[Quantizing],
) -> Account:
    """Adds what changed from `old` to `new` to the folder that an engine watches."""
    keywords = Keywords(options)
    job = job_of(new, destination, keywords, *quantizing(quantize, keywords))
    delta = {"old": old, "job": job, "format": format, "version": version}
    return Account(json.loads(_native.make_delta(as_json(delta), keywords.end())))


def apply_delta(
    base: Path, deltas: Path | Sequence[Path], destination: Path, **options: Unpack[Writing]
) -> Account:
    """Writes the model that `base` becomes under some deltas. If a check fails, nothing is written."""
    keywords = Keywords(options)
    return run(job_of(base, destination, keywords, {"patch": listed(deltas)}), keywords)


def job_of(source: Path, destination: Path, keywords: Keywords, *last: Json) -> Json:
    steps: list[Any] = ["add_missing"] if keywords.take("add_missing") else []
    others = given(graft_mtp=keywords.take("mtp"), adapt=keywords.adapters() or None, cast=keywords.cast())
    steps += [{step: value} for step, value in others.items()] + list(last)
    target = dict(
        keywords.fields("max_shard_size", "force", "sync"), folder=destination, part=keywords.part()
    )
    return {"version": 1, "source": keywords.source(source), "steps": steps, "target": target}


def run(job: Json, keywords: Keywords) -> Account:
    dry_run = keywords.take("dry_run", False)
    return Account(json.loads(_native.run_job(as_json(job), dry_run, keywords.end())))


def quantizing(format: str | None, keywords: Keywords) -> list[Json]:
    """The step, if one is asked for. A keyword of another format is left, and so refused."""
    number_format: Any = format
    if format == "int4":
        int4, group = keywords.fields("method", "asymmetric"), keywords.take("group_size")
        if int4.get("asymmetric"):
            int4.setdefault("method", "minmax")
        if group is not None:
            int4["group"] = "whole_row" if group == "row" else {"columns": group}
        number_format = {"int4": int4}
    elif format == "fp8":
        fp8, block = keywords.fields("ue8m0", "container"), keywords.take("block_size")
        if strategy := keywords.take("strategy", block and "block"):
            block = block or ((128, 128) if strategy == "block" else None)
            fp8["strategy"] = given(strategy=strategy, block_size=block)
        number_format = {"fp8": fp8}
    elif format == "nvfp4":
        number_format = {"nvfp4": {"method": keywords.take("method", "minmax")}}
    elif format is None:
        if not (release := keywords.take("like")):
            return []
        number_format = {"like": {"release": release, "method": keywords.take("method")}}
    step = keywords.fields(
        "experts_only", "keep_first", "keep_last", "kv_cache", "no_input_scales", "requantize", "device"
    )
    if file := keywords.take("calibration"):
        step["calibration"] = {"file": file, "samples": 128, "seq_len": 512}
        step["calibration"] |= keywords.fields("samples", "seq_len")
    return [{"quantize": dict(step, format=number_format, ignore=listed(keywords.take("ignore")))}]
