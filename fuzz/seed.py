#!/usr/bin/env python3
"""Write the fuzzers' first inputs, with PyTorch and from the repository: seed.py [CORPUS]."""

import argparse
import io
import json
import pickle
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import zstandard

ROOT = Path(__file__).resolve().parent.parent
PADDLE = ROOT / "tests" / "fixtures" / "paddle"
RELEASED = ROOT / "tests" / "fixtures" / "released" / "stored"


def saved(value: Any, **options: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def packed(files: dict[str, bytes]) -> bytes:
    return b"".join(f"\n--file {name}\n".encode() + content for name, content in files.items())


def files_in(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def distributed(state: dict[str, Any]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        dcp.save(state, checkpoint_id=folder, no_dist=True)
        return files_in(Path(folder))


def as_family(mapping: bytes) -> bytes:
    """A file of shared blocks is expanded only as part of a family."""
    return mapping if b"\nfamily " in mapping else mapping.replace(b"zoo 1\n", b"zoo 1\nfamily x for slime\n")


def deltas() -> list[dict[str, bytes]]:
    patches = json.dumps([{"name": "a.weight", "shape": [4, 6], "group": 0, "count": 2}])
    lists = {"0.indices": torch.tensor([1, 7], dtype=torch.int32), "0.values": torch.ones(2).bfloat16()}
    patch = safetensors.torch.save(lists, {"format": "sparse_disk/1", "patches": patches})
    found, file = [{"patch-000000000001.safetensors": patch}], "model-00000-of-00001.safetensors"
    stated = {"version": "1", "base_version": "0", "compression_format": "zstd", "checksum_format": "adler32"}
    for encoding, change in [("xor", bytes(48)), ("overwrite", b"\1\0\0\0\5\0\0\0\0")]:
        frame = torch.tensor(list(zstandard.compress(change)), dtype=torch.uint8)
        index = {"metadata": stated | {"delta_encoding": encoding}, "weight_map": {"a.weight": file}}
        files = {file: safetensors.torch.save({"a.weight": frame}, {"a.weight": "00300001"})}
        files["model.safetensors.index.json"] = json.dumps(index).encode()
        found.append({f"weight_v000001/{name}": content for name, content in files.items()})
    return found


def seeds() -> dict[str, list[bytes]]:
    torch.serialization.set_crc32_options(False)  # A CRC would turn every mutation away.
    matrix = torch.arange(24.0).reshape(4, 6)
    plain = {
        "a.weight": matrix.bfloat16(),
        "b.bias": torch.ones(3).to(torch.float8_e4m3fn),
        "c": torch.tensor(1),
    }
    views = {"a.weight": matrix.t(), "b.weight": matrix[1:, ::2], "c": torch.nn.Parameter(matrix)}
    args = argparse.Namespace(tensor_model_parallel_size=2, pipeline_model_parallel_size=1, dtype=torch.half)
    common = {"args": args, "iteration": 1}
    values = [common, {1, 2}, frozenset("a"), (2**70, -1.5, b"x", bytearray(2)), matrix.numpy()]
    model = distributed({"model": views, "step": 3})
    backend = {"metadata.json": b'{"sharded_backend": "torch_dist"}'}
    rank = saved(common | {"model": views | {"a._extra_state": None}})
    checkpoints = [
        model,
        distributed(plain) | backend | {"common.pt": saved(common)},
        distributed(plain | {"common_state/shard_0_1": [common], "a._extra_state/shard_0_1": None}) | backend,
        {f"mp_rank_0{tp}/model_optim_rng.pt": rank for tp in range(2)},
        files_in(PADDLE / "tp2"),
    ]
    mappings = [path.read_bytes() for path in sorted((ROOT / "mappings").rglob("*.zoo"))]
    lora = {"lora_unet_a_to_q.lora_down.weight": torch.ones(2, 6), "a.to_q.lora_B.weight": torch.ones(4, 2)}
    headers = [{"format": "pt"}, {"lora_adapter_metadata": '{"transformer.r": 2}'}]
    return {
        "pickle": [pickle.dumps(values, protocol) for protocol in range(2, 6)] + [model[".metadata"]],
        "zip": [saved(plain), saved(views), saved(views, _use_new_zipfile_serialization=False)],
        "safetensors": [*map(safetensors.torch.save, [plain, lora], headers), safetensors.torch.save({})],
        "mapping": [as_family(text) for text in mappings],
        "checkpoint": [packed(files) for files in checkpoints],
        "recipe": re.findall(rb"```yaml\n(.*?)```", (ROOT / "docs" / "merge-models.md").read_bytes(), re.S),
        "digests": [path.read_bytes() for path in sorted(RELEASED.glob("*.digest"))],
        "delta": [packed(files) for files in deltas()],
    }


if __name__ == "__main__":
    corpus = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "fuzz" / "corpus"
    for target, inputs in seeds().items():
        (corpus / target).mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(inputs):
            (corpus / target / f"seed-{number}").write_bytes(content)
