"""The disk's bound for a job: read every byte of a folder and write so many, by direct I/O on many threads.

disk_bound.py SOURCE OUT BYTES
"""

import mmap
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TILE, BLOCK, THREADS = 8 << 20, 4096, 32


def main() -> None:
    source, out, written = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    sizes = {path: path.stat().st_size for path in sorted(source.rglob("*")) if path.is_file()}
    share, tiles, own = written / sum(sizes.values()), [], threading.local()
    kept = max(round(TILE * share / BLOCK), 0) * BLOCK
    out.mkdir()
    outputs = []
    for number, (path, size) in enumerate(sizes.items()):
        ends = (
            os.open(path, os.O_RDONLY | os.O_DIRECT),
            os.open(out / str(number), os.O_WRONLY | os.O_CREAT | os.O_DIRECT),
        )
        outputs.append(ends[1])
        if kept and size >= TILE:
            os.posix_fallocate(ends[1], 0, size // TILE * kept)
        tiles += [(*ends, index) for index in range(-(-size // TILE))]

    def move(tile: tuple[int, int, int]) -> None:
        if not hasattr(own, "buffer"):
            own.buffer = memoryview(mmap.mmap(-1, max(TILE, kept), mmap.MAP_PRIVATE))
        read = os.preadv(tile[0], [own.buffer[:TILE]], tile[2] * TILE)
        os.pwrite(tile[1], own.buffer[: read * kept // TILE // BLOCK * BLOCK], tile[2] * kept)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(move, tiles))
        list(pool.map(os.fsync, outputs))


if __name__ == "__main__":
    main()
