"""Times transformers' float32 forward pass on the CPU, with the model loaded and warm."""

import argparse
import json
import os
import time

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id")
    parser.add_argument("tokens", help="such as 1,2,3")
    parser.add_argument("repeats", type=int)
    args = parser.parse_args()

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    wanted = ["*.json", "*.safetensors", "*.txt"]
    folder = snapshot_download(args.model, allow_patterns=wanted, ignore_patterns=["*/*"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([[int(word) for word in args.tokens.split(",")]])
    seconds, cpu_seconds = [], []
    for _ in range(1 + args.repeats):
        start, cpu_start = time.perf_counter(), time.process_time()
        model(ids, use_cache=False)
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)
    print(json.dumps({"folder": folder, "seconds": seconds[1:], "cpu_seconds": cpu_seconds[1:]}))


if __name__ == "__main__":
    main()
