"""What trainers add within Megatron's attention and MLP for some families."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

NORMS_WITHIN = ("glm4v_text", "glm_ocr_text")


def _layers(model: GPTModel) -> list[TransformerLayer]:
    return [module for module in model.modules() if isinstance(module, TransformerLayer)]


def _end_in(block: torch.nn.Module, name: str, norm: Any) -> None:
    def sharded_state_dict(prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        state = norm.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {}, sharded_offsets)

    norm.sharded_state_dict = sharded_state_dict  # Megatron's MLP asks each of its modules for it.
    block.add_module(name, norm)
    block.register_forward_hook(lambda _block, _inputs, output: (norm(output[0]), output[1]))


def end_blocks_in_norms(model: GPTModel, make_norm: Callable[[], torch.nn.Module]) -> None:
    """Under the names that ms-swift's mcore-bridge gives them."""
    for layer in _layers(model):
        _end_in(layer.self_attention, "post_self_attn_layernorm", make_norm())
        _end_in(layer.mlp, "post_mlp_layernorm", make_norm())


def scale_queries(model: GPTModel, rope: dict[str, Any]) -> None:
    """By their position, before the core attention, which is where Megatron-Bridge does it."""

    def scale(_module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        steps = torch.arange(len(inputs[0])) // rope["original_max_position_embeddings"]
        factors = 1 + rope["llama_4_scaling_beta"] * steps.log1p()
        return (inputs[0] * factors[:, None, None, None], *inputs[1:])

    for layer in _layers(model):
        layer.self_attention.core_attention.register_forward_pre_hook(scale)
