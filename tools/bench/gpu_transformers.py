"""Run a model with transformers on the GPU, and print as JSON its times and how far zoo's logits lie.

gpu_transformers.py MODEL TOKENS [F32_LOGITS BF16_LOGITS]

Without zoo's logits it ends as soon as it has its own.
"""

import json
import statistics
import sys
import time

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


@torch.inference_mode()
def main() -> None:
    folder, tokens, *files = sys.argv[1:]
    options = dict(dtype=torch.bfloat16, device_map="cuda", output_loading_info=True)
    model, faults = AutoModelForCausalLM.from_pretrained(folder, **options)
    if any(faults.values()):
        sys.exit(f"the tensors are not those of the model: {faults}")
    # transformers loads DeepSeek-V4's norms in f32, and then cannot multiply their results by bf16 weights.
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.data = weight.data.bfloat16()
    ids = torch.tensor([list(map(int, tokens.split(",")))], device="cuda")

    def run() -> tuple[torch.Tensor, float]:
        start = time.perf_counter()
        logits = model(ids, use_cache=False).logits[0]
        torch.cuda.synchronize()
        return logits, time.perf_counter() - start

    own, _ = run()
    if not files:
        return
    result = {"pass": statistics.median(run()[1] for _ in range(10))}

    # Loaded anew, since a cast would keep what bf16 made of buffers such as Gemma's embedding scale.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cuda")
    exact, _ = run()
    ours = [load_file(file, device="cuda")["logits"] for file in files]
    for name, logits in zip(["zoo_f32", "zoo_bf16", "own_bf16"], [*ours, own], strict=True):
        by_token = (logits - exact).abs().amax(-1) / exact.abs().max()
        result |= {f"{name}_worst": by_token.max().item(), f"{name}_median": by_token.median().item()}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
