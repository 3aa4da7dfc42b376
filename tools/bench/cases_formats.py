"""Per-rank files against a copy, large metadata, and how soon input past a limit is refused."""

import os
import struct
import sys
from pathlib import Path

from cases_convert import both_ways
from harness import Bench, Command

# Pickled by PyTorch's own classes. The data files are holes, since opening reads none of them.
MANY_CHUNKS = """
import os, pickle, sys, torch
from torch.distributed.checkpoint import metadata as m
from torch.distributed.checkpoint.filesystem import _StorageInfo

os.mkdir(folder := sys.argv[1])
entries, places, size = {}, {}, (1, 2048, 7168)
for layer in range(176):
    key = f"decoder.layers.{layer}.mlp.experts.experts.linear_fc1.weight"
    starts = [torch.Size((expert, half * 2048, 0)) for expert in range(256) for half in range(2)]
    chunks = [m.ChunkStorageMetadata(start, torch.Size(size)) for start in starts]
    whole = torch.Size((256, 4096, 7168))
    entries[key] = m.TensorStorageMetadata(m.TensorProperties(torch.bfloat16), whole, chunks)
    for n, start in enumerate(starts):
        places[m.MetadataIndex(key, start, n)] = _StorageInfo(f"__{layer}_0.distcp", n << 25, 1 << 25)
    with open(f"{folder}/__{layer}_0.distcp", "wb") as file:
        file.truncate(512 << 25)
with open(f"{folder}/.metadata", "wb") as file:
    pickle.dump(m.Metadata(entries, None, places), file)
with open(f"{folder}/metadata.json", "w") as file:
    file.write('{"sharded_backend": "torch_dist"}')
"""

PICKLES = {
    "depth": (b"", b"("),
    "stack": (b"", b"]"),
    "objects": (b"N", b"\x85"),
    "memo": (b"N", b"\x94"),
    "values": (b"]", b"(" + b"N" * 1000 + b"e"),
}


def stopped(bench: Bench, source: Path, saying: str) -> Command:
    """A command that succeeds if a conversion is refused with these words."""
    return [
        "sh",
        "-c",
        '"$0" convert reshard "$1" "$2" 2>&1 | grep -q "$3"',
        bench.zoo,
        source,
        bench.out,
        saying,
    ]


def case_legacy(bench: Bench) -> None:
    options = ("--format=legacy", "--tp=4", "--pp=2")
    both_ways(bench, "dense, per-rank, TP 4, PP 2", bench.model("dense"), bench.by_cores(1.0, 0.5), *options)


def case_metadata(bench: Bench) -> None:
    folder = bench.derived([sys.executable, "-c", MANY_CHUNKS, bench.out])
    # The missing origin is noticed once the checkpoint has been opened and checked.
    bench.alone("open 90,112 chunks", stopped(bench, folder, "carries no config.json"), 256)


def case_limits(bench: Bench) -> None:
    def refuse(
        name: str, file: str, start: bytes, unit: bytes = b"", end: bytes = b"", size: int = 0
    ) -> None:
        def write(folder: Path) -> None:
            folder.mkdir()
            (folder / "config.json").write_text('{"model_type": "llama"}')
            with (folder / file).open("wb") as out:
                out.writelines([start, *[unit * (100_000 // max(len(unit), 1))] * 500, end])
            if size:
                os.truncate(folder / file, size)

        bench.alone(f"past the limit: {name}", stopped(bench, bench.derived(write), "limit"), 256)

    for name, (start, unit) in PICKLES.items():
        refuse(f"pickle {name}", ".metadata", b"\x80\x04" + start, unit)
    refuse("pickle size", ".metadata", b"\x80\x04", size=2 << 30)
    refuse("safetensors header", "model.safetensors", struct.pack("<Q", 1 << 30), size=2 << 30)
    end64 = struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, 45, 45, 0, 0, 10**6, 10**6, 0, 0)
    end = struct.pack("<4sIQI", b"PK\x06\x07", 0, 4, 1) + b"PK\x05\x06" + bytes(18)
    refuse("zip entries", "pytorch_model.bin", b"PK\x03\x04" + end64, end=end)
