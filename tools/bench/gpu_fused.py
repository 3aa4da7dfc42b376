"""Time kernels/heads.cu beside a copy and PyTorch's eager chain, and print the seconds as JSON.

gpu_fused.py bfloat16|float32 [diffusion]

The heads are those of a language model with 8 KV heads, or of Qwen-Image 2.1, which has 32 and
turns neighbours.
"""

import ctypes
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

KERNELS = Path(__file__).resolve().parents[2] / "kernels"
INTERLEAVED = "diffusion" in sys.argv[2:]
TOKENS, QUERY_HEADS, KEY_HEADS, SIZE, EPSILON = 4096, 32, 32 if INTERLEAVED else 8, 128, 1e-6
# As src/device/cuda/heads.rs launches it.
LANES, BATCH = 16, 4
# Calls take turns among so many buffers that none finds its data in the cache.
SETS = 8


def checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(str(result[0]))
    return result[-1]


def compile_kernel(dtype: torch.dtype) -> Any:
    macros = {
        "KEY_SIZE": SIZE,
        "VALUE_SIZE": SIZE,
        "START": 0,
        "PAIRS": SIZE // 2,
        "INTERLEAVED": int(INTERLEAVED),
    }
    macros |= {"NORMED": 1, "LANES": LANES, "BATCH": BATCH, "BF16": int(dtype == torch.bfloat16)}
    options = ["-arch=sm_{}{}".format(*torch.cuda.get_device_capability()), f"-I{KERNELS}", "-fmad=false"]
    options += ["-std=c++17", "-default-device", *(f"-D{name}={value}" for name, value in macros.items())]
    program = checked(nvrtc.nvrtcCreateProgram((KERNELS / "heads.cu").read_bytes(), b"heads.cu", 0, [], []))
    checked(nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options]))
    image = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
    checked(nvrtc.nvrtcGetCUBIN(program, image))
    return checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(image)), b"pack_heads"))


def launcher(kernel: Any, *arguments: torch.Tensor | int | float) -> Callable[[], object]:
    values = tuple(value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments)
    known = {int: ctypes.c_int, float: ctypes.c_float, torch.Tensor: ctypes.c_void_p}
    types = tuple(known[type(value)] for value in arguments)
    warps = TOKENS * LANES // 32 * (QUERY_HEADS + 2 * KEY_HEADS) // BATCH
    return lambda: checked(
        driver.cuLaunchKernel(kernel, warps // 4, 1, 1, 128, 1, 1, 0, 0, (values, types), 0)
    )


def seconds(call: Callable[[int], object]) -> float:
    """The median time of a call, from GPU events around many."""
    times = []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for index in range(5 * SETS):
            call(index % SETS)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / (5 * SETS))
    return statistics.median(times)


def main() -> None:
    dtype, heads = getattr(torch, sys.argv[1]), QUERY_HEADS + 2 * KEY_HEADS
    torch.set_default_device("cuda")
    inputs = torch.randn(SETS, TOKENS, heads, SIZE, dtype=dtype)
    copies = torch.empty_like(inputs)
    queries = torch.zeros(SETS, TOKENS, QUERY_HEADS, SIZE, dtype=dtype)
    packed = torch.zeros(SETS, TOKENS, KEY_HEADS, 2 * SIZE, dtype=dtype)
    scales = (torch.rand(2, SIZE) + 0.5).to(dtype)
    angles = torch.outer(torch.arange(TOKENS), 1e6 ** -(torch.arange(0, SIZE, 2) / SIZE))
    doubled = angles.repeat_interleave(2, -1) if INTERLEAVED else angles.repeat(1, 2)
    cos, sin = doubled.cos()[:, None].to(dtype), doubled.sin()[:, None].to(dtype)

    def prepare(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        x = scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPSILON)).to(dtype)
        if INTERLEAVED:
            return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def eager(index: int) -> tuple[torch.Tensor, torch.Tensor]:
        query, key, value = inputs[index].split([QUERY_HEADS, KEY_HEADS, KEY_HEADS], 1)
        return prepare(query, scales[0]), torch.cat([prepare(key, scales[1]), value], -1)

    starts, wide_scales = torch.arange(heads, dtype=torch.int32) * SIZE, scales.float()
    table = torch.stack([angles.cos(), angles.sin()], -1)
    shared = (TOKENS, heads * SIZE, starts, starts[-KEY_HEADS:], QUERY_HEADS, KEY_HEADS)
    shared_norms = (wide_scales[0], EPSILON, wide_scales[1], EPSILON, table, TOKENS)
    kernel = compile_kernel(dtype)
    launches = [
        launcher(kernel, inputs[i], *shared, *shared_norms, queries[i], packed[i]) for i in range(SETS)
    ]
    result = {
        "bytes": 2 * inputs[0].nbytes,
        "fused": seconds(lambda index: launches[index]()),
        "eager": seconds(eager),
        "copy": seconds(lambda index: copies[index].copy_(inputs[index])),
        "long_copy": seconds(lambda _: copies.copy_(inputs)) / SETS,
    }
    tolerance = 0.05 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close((queries[0], packed[0]), eager(0), atol=tolerance, rtol=tolerance)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
