"""Adapters that PEFT itself saves, and the logits that it computes with them unmerged."""

import json
import sys
import warnings

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import JUDGE

sys.path.append(str(JUDGE))
from language_models import load_language_model  # noqa: E402

torch.set_num_threads(1)  # On models this small, more threads only spin.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

TOKENS = torch.tensor(
    [[5, 3, 1, 7, 199, 0, 42, 3, 150, 9, 77, 21], [8, 120, 64, 1, 33, 7, 2, 91, 13, 180, 55, 6]]
)
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def load(folder, dtype=torch.float32):
    model, report = load_language_model(
        folder, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.eval()


@torch.no_grad()
def logits(model, tokens=TOKENS, **inputs):
    return model.eval()(input_ids=tokens, use_cache=False, **inputs).logits


@torch.no_grad()
def train(base, folder, *, resize=None, seed=0, noise=0.1, **options):
    """Save an adapter whose every trainable value has moved, and return PEFT's unmerged model."""
    torch.manual_seed(seed)
    model = load(base)
    if resize:
        model.resize_token_embeddings(resize, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(**dict(r=4, lora_alpha=6, target_modules=["q_proj", "v_proj"]) | options)
        model = peft.get_peft_model(model, config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += noise * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return model.eval()


def edit(adapter, change=None, **config):
    """Change an adapter's tensors, by a function of them, and its config."""
    if change:
        path = adapter / "adapter_model.safetensors"
        save_file({key: tensor.contiguous().clone() for key, tensor in change(load_file(path)).items()}, path)
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return adapter


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance


def assert_one_rounding(rounded, exact):
    """Half a step of bf16, and the error of a sum in f32."""
    assert rounded.dtype == torch.bfloat16
    half_step = 2.0 ** (exact.abs().log2().floor() - 8)
    assert ((rounded.double() - exact).abs() <= half_step + 2e-7 * exact.abs().max()).all()
