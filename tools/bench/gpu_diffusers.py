"""One step of Qwen-Image 2.1 with diffusers on the GPU.

gpu_diffusers.py inputs FILE                 writes the inputs: 256 tokens of text and 4,096 of an image
gpu_diffusers.py run MODEL FILE F32 BF16     prints as JSON its times, and how far zoo's two results lie
"""

import json
import statistics
import sys
import time
from typing import Any

import torch
from safetensors.torch import load_file, save_file

TEXT, SIDE, CHANNELS, CONTEXT = 256, 64, 64, 4096


def write_inputs(file: str) -> None:
    torch.manual_seed(0)
    inputs = dict(
        hidden_states=torch.randn(1, SIDE * SIDE, CHANNELS).bfloat16(),
        encoder_hidden_states=torch.randn(1, TEXT, CONTEXT).bfloat16(),
        timestep=torch.tensor([0.625]),
        img_shapes=torch.tensor([[[1, SIDE, SIDE]]]),
        img_mask=torch.tensor([[False] * TEXT + [True] * (SIDE * SIDE // 4)]),
    )
    save_file(inputs, file)


@torch.inference_mode()
def run(folder: str, file: str, *results: str) -> None:
    import diffusers

    kind: Any = diffusers.QwenImage21Transformer2DModel
    inputs: dict[str, Any] = load_file(file, device="cuda")
    inputs["img_shapes"] = inputs["img_shapes"].tolist()

    def step(model: Any) -> tuple[torch.Tensor, float]:
        floats = {name: inputs[name].to(model.dtype) for name in ("hidden_states", "encoder_hidden_states")}
        start = time.perf_counter()
        sample = model(**inputs | floats).sample
        torch.cuda.synchronize()
        return sample, time.perf_counter() - start

    model = kind.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
    own, _ = step(model)
    result = {"pass": statistics.median(step(model)[1] for _ in range(10))}
    # Loaded anew, since a cast would keep what bf16 made of buffers.
    exact, _ = step(kind.from_pretrained(folder, dtype=torch.float32, device_map="cuda"))
    ours = [load_file(path, device="cuda")["sample"] for path in results]
    for name, sample in zip(["zoo_f32", "zoo_bf16", "own_bf16"], [*ours, own], strict=True):
        result[name] = ((sample - exact).abs().max() / exact.abs().max()).item()
    print(json.dumps(result))


if __name__ == "__main__":
    if sys.argv[1] == "inputs":
        write_inputs(*sys.argv[2:])
    else:
        run(*sys.argv[2:])
