"""The trainers' side of the export benchmarks: their own exporters, unchanged, from a folder of packages.

pip install --no-deps --target PEERS -r tools/bench/trainer-peers.txt
trainer_peer.py PEERS verl|deepspeed ARGUMENTS...
"""

import argparse
import os
import runpy
import sys
import types
from pathlib import Path

EXPORTERS = {"verl": "verl.model_merger", "deepspeed": "deepspeed.utils.zero_to_fp32"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("trainer", choices=EXPORTERS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    sys.path.insert(0, str(args.peers))
    os.environ |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    if args.trainer == "verl":
        # `verl/__init__.py` imports Ray, which the merger does not use. Skipping it saves verl some time.
        sys.modules["verl"] = types.ModuleType("verl")
        sys.modules["verl"].__path__ = [str(args.peers / "verl")]
    sys.argv[1:] = args.arguments
    runpy.run_module(EXPORTERS[args.trainer], run_name="__main__")


if __name__ == "__main__":
    main()
