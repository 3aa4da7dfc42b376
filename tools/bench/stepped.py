"""Copies a bf16 model with a share of its values changed: stepped.py OLD NEW SHARE [SEED]."""

import shutil
import sys
from pathlib import Path

import numpy as np

CHUNK = 1 << 24


def main(old: str, new: str, share: str, seed: str = "0") -> None:
    shutil.copytree(old, new)
    random = np.random.default_rng(int(seed))
    # Most changes are of the last bit, and each further bit is half as likely.
    bits = (1 << random.geometric(0.5, 2 * CHUNK).clip(max=7)) - 1
    flips = (bits * (random.random(2 * CHUNK) < float(share))).astype(np.uint16)
    for path in sorted(Path(new).glob("*.safetensors")):
        header = int(np.fromfile(path, "<u8", count=1)[0])
        values = np.memmap(path, "<u2", offset=8 + header)
        for start in range(0, len(values), CHUNK):
            part = values[start : start + CHUNK]
            part ^= flips[random.integers(CHUNK) :][: len(part)]


if __name__ == "__main__":
    main(*sys.argv[1:])
