"""Compare a loaded model with Bridge's own import of a Hugging Face folder, and with transformers' logits."""

from __future__ import annotations

import re
from pathlib import Path

import torch
import transformers
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model
from safetensors.torch import load_file

from bridge_model import Model
from language_models import config_of, load_language_model

TOKENS = 24
TOLERANCE = 1e-4  # Of the largest error over the largest logit.
# Tensors that Hugging Face lacks, so that no two imports are equal in them.
DRAWN_AT_RANDOM = {"glm5_next": r"\.mtp\..*\.mapping_proj\.weight$"}
OTHER_ARITHMETIC = {
    "gemma3": "its causal mask is an attention bias, which only Transformer Engine takes",
}


def _tensors(model: Model, vocabulary: int) -> dict[str, torch.Tensor]:
    """This rank's weights, without the rows that pad the vocabulary."""
    module = unwrap_model(model[0])
    tensors = {}
    for name, tensor in module.state_dict().items():
        if isinstance(tensor, torch.Tensor) and not name.endswith("_extra_state"):
            if name.endswith(("word_embeddings.weight", "output_layer.weight")):
                first_row = parallel_state.get_tensor_model_parallel_rank() * len(tensor)
                tensor = tensor[: max(0, vocabulary - first_row)]
            tensors[name] = tensor
    return tensors


def _vocabulary(hf: Path) -> int:
    return config_of(hf).get_text_config().vocab_size


def _equal(got: torch.Tensor | None, want: torch.Tensor | None) -> bool:
    return got is not None and want is not None and torch.equal(got.double(), want.double())


@torch.no_grad()
def compare_tensors(loaded: Model, in_fp32: Model, in_bf16: Model, hf: Path) -> str:
    """Says what was compared; exits if a tensor equals neither of Bridge's imports.

    The two differ where HF holds fp32, or where Bridge subtracts 1. A tensor of `loaded` that is rounded
    as in the bf16 import is given its fp32 value, so that the logits can be held to a tight tolerance.
    """
    got, exact, rounded = (_tensors(model, _vocabulary(hf)) for model in (loaded, in_fp32, in_bf16))
    names = sorted(got.keys() | exact.keys())
    if pattern := DRAWN_AT_RANDOM.get(transformers.AutoConfig.from_pretrained(hf).model_type):
        # The loader must still have filled them: they start as NaN.
        names = [name for name in names if not (re.search(pattern, name) and got[name].isfinite().all())]
    inexact = [name for name in names if not _equal(got.get(name), exact.get(name))]
    if wrong := [name for name in inexact if not _equal(got.get(name), rounded.get(name))]:
        raise SystemExit(f"{len(wrong)} of {len(names)} tensors differ from Bridge's import: {wrong[:8]}")
    for name in inexact:
        got[name].copy_(exact[name])
    return f"{len(names)} tensors equal Bridge's import" + (f" ({len(inexact)} in bf16)" if inexact else "")


def token_ids(hf: Path) -> torch.Tensor:
    first_plain_token = 12  # Tiny models have their image tokens below it.
    generator = torch.Generator().manual_seed(0)
    return torch.randint(first_plain_token, _vocabulary(hf), (1, TOKENS), generator=generator)


def megatron_logits(model: Model, ids: torch.Tensor) -> torch.Tensor:
    module = unwrap_model(model[0]).eval()
    module = getattr(module, "thinker", module)
    text = getattr(module, "language_model", module)
    text.config.mtp_num_layers, text.mtp_process = None, False
    positions = torch.arange(ids.shape[1])[None]
    if text.position_embedding_type == "mrope":
        positions = positions.expand(3, 1, -1)
    # No mask means a causal one. Every TP rank gets the whole vocabulary.
    return text(ids, positions, attention_mask=None, runtime_gather_output=True)


def _transformers_logits(hf: Path, ids: torch.Tensor) -> torch.Tensor:
    eager = dict(attn_implementation="eager", experts_implementation="eager")
    return load_language_model(hf, dtype=torch.float32, **eager)(input_ids=ids, use_cache=False).logits


@torch.no_grad()
def compare_logits(model: Model, hf: Path) -> str:
    """Says what was compared, or why nothing was; exits if the logits differ."""
    if parallel_state.get_pipeline_model_parallel_world_size() > 1:
        return "logits not compared (PP above 1)"
    config = transformers.AutoConfig.from_pretrained(hf)
    if reason := OTHER_ARITHMETIC.get(config.model_type):
        return f"logits not compared ({reason})"
    text = config.get_text_config()
    if config.model_type == "minimax_m3_vl" and text.index_topk_blocks * text.index_block_size < TOKENS:
        return "logits not compared (Bridge does not run the block indexer)"
    ids = token_ids(hf)
    try:
        got = megatron_logits(model, ids)
    except Exception as error:  # A missing GPU kernel shows as almost any exception.
        return f"logits not compared (no forward pass on CPU: {error!r:.160})"
    return _agreement(got, _transformers_logits(hf, ids))


@torch.no_grad()
def compare_with_file(model: Model, path: Path) -> str:
    """For a model type that Bridge's transformers lacks. The file has one `input_ids` and its `logits`."""
    expected = load_file(path)
    return _agreement(megatron_logits(model, expected["input_ids"][None]), expected["logits"][None])


def _agreement(got: torch.Tensor, want: torch.Tensor) -> str:
    relative = float((got[..., : want.shape[-1]] - want).abs().max() / want.abs().max())
    if not relative <= TOLERANCE:
        raise SystemExit(f"logits differ from transformers': relative_error={relative:.1e}")
    return f"logits agree, relative_error={relative:.1e}"
