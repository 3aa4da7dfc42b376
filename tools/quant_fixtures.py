"""Adds to tests/fixtures/quant the folders that need other quantizers, and what their makers decode.

It needs llmcompressor, nvidia-modelopt and auto-round, which the tests do not install.
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as modelopt
import torch
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

QUANT = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "quant"
TOKENS = torch.randint(0, 128, (4, 32), generator=torch.Generator().manual_seed(1))
GROUP = 32
# The default observer remembers only the last batch.
CACHE = dict(type="float", num_bits=8, strategy="tensor", dynamic=False, observer="static_minmax")

Parts = dict[str, torch.Tensor]


def base() -> Any:
    return AutoModelForCausalLM.from_pretrained(QUANT / "base", dtype=torch.bfloat16)


def by_llm_compressor(out: Path, compressed: bool, **recipe: Any) -> None:
    model = base()
    rows: Any = [dict(input_ids=row, attention_mask=torch.ones_like(row)) for row in TOKENS]
    data = torch.utils.data.DataLoader(rows)
    oneshot(model=model, processor=object(), dataset=data, recipe=QuantizationModifier(**recipe))
    model.save_pretrained(out, save_compressed=compressed)


def by_modelopt(out: Path) -> None:
    model = modelopt.quantize(base(), modelopt.FP8_DEFAULT_CFG, lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=out)


def reordered(out: Path) -> None:
    """auto-round cannot reorder, so this only shuffles which group each column of its file is in."""
    tensors, config = (
        load_file(QUANT / "gptq/model.safetensors"),
        json.loads((QUANT / "gptq/config.json").read_text()),
    )
    generator = torch.Generator().manual_seed(0)
    for name, codes in list(tensors.items()):
        if name.endswith(".qweight"):
            order = torch.randperm(len(codes) * 8, generator=generator)
            tensors[name.replace("qweight", "g_idx")] = (order // GROUP).int()
    config["quantization_config"]["desc_act"] = True
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    (out / "config.json").write_text(json.dumps(config, indent=2))


def decode_nvfp4(parts: Parts) -> torch.Tensor:
    rows, size = parts["weight"].shape
    codes = NVFP4QTensor(torch.Size([rows, 2 * size]), torch.float32, parts["weight"])
    scales = dict(scale=parts["weight_scale"], double_scale=parts["weight_scale_2"])
    return codes.dequantize(block_sizes={-1: 16}, **scales)


def decode_fp8(parts: Parts) -> torch.Tensor:
    return FP8QTensor(parts["weight"].shape, torch.float32, parts["weight"]).dequantize(
        scale=parts["weight_scale"]
    )


def decode_awq(parts: Parts) -> torch.Tensor:
    return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, GROUP).T


def decode_gptq(parts: Parts) -> torch.Tensor:
    """32 outputs at a time: with a g_idx, auto-round's layer fails on more outputs than inputs."""
    inputs, slabs = len(parts["qweight"]) * 8, []
    layer = QuantLinear(4, GROUP, inputs, 32, bias=False, g_idx="g_idx" in parts).float()
    stored = [parts["qweight"].split(32, 1), parts["qzeros"].split(4, 1), parts["scales"].split(32, 1)]
    for codes, zeros, scales in zip(*stored, strict=True):
        layer.load_state_dict(parts | dict(qweight=codes, qzeros=zeros, scales=scales))
        slabs.append(layer(torch.eye(inputs)).T)
    return torch.cat(slabs)


MAKERS: dict[str, Callable[[Path], None]] = {
    "ct-fp8-static": lambda out: by_llm_compressor(
        out, True, targets="Linear", scheme="FP8", ignore=["lm_head"], kv_cache_scheme=CACHE
    ),
    "ct-uncompressed": lambda out: by_llm_compressor(
        out, False, targets="Linear", scheme="NVFP4A16", ignore=["lm_head"]
    ),
    "ct-cache-only": lambda out: by_llm_compressor(out, True, kv_cache_scheme=CACHE),
    "modelopt-fp8": by_modelopt,
    "gptq-reordered": reordered,
}
DECODERS = {
    "modelopt-nvfp4": decode_nvfp4,
    "modelopt-fp8": decode_fp8,
    "awq": decode_awq,
    "gptq": decode_gptq,
    "gptq-reordered": decode_gptq,
}


def digests(folder: Path, decode: Callable[[Parts], torch.Tensor]) -> dict[str, str]:
    """SHA-256 of each weight's values in float32. Adding zero takes the sign from -0."""
    modules: dict[str, Parts] = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, leaf = name.rsplit(".", 1)
        if module.endswith("_proj"):
            modules.setdefault(module, {})[leaf] = tensor
    values = {
        f"{module}.weight": decode(parts).contiguous() + 0.0 for module, parts in sorted(modules.items())
    }
    return {name: hashlib.sha256(weight.numpy().tobytes()).hexdigest() for name, weight in values.items()}


def main() -> None:
    for name, make in MAKERS.items():
        (QUANT / name).mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as out:
            make(Path(out))
            for file in ["config.json", "hf_quant_config.json", "model.safetensors"]:
                if Path(out, file).exists():
                    shutil.copyfile(Path(out, file), QUANT / name / file)
    decoded = {name: digests(QUANT / name, decode) for name, decode in DECODERS.items()}
    (QUANT / "decoded.json").write_text(json.dumps(decoded, indent=1) + "\n")


if __name__ == "__main__":
    main()
