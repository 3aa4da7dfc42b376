"""What OLMo, Granite and Llama 4 compute and Megatron-Core 0.16 does not, added to a model that it has built.

Loading, the linear layers, attention, the experts and their cuts among ranks stay Megatron's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.identity_op import IdentityOp
from transformers import PretrainedConfig

Change = Callable[[torch.Tensor], torch.Tensor]
MakeNorm = Callable[[int], torch.nn.Module]  # Of a width.


def _change_output(module: torch.nn.Module, change: Change) -> None:
    """Megatron's layers return their output, and a bias that is yet to be added."""

    def hook(_module: Any, _inputs: Any, result: Any) -> Any:
        output, bias = result
        return change(output if bias is None else output + bias), None

    module.register_forward_hook(hook)


def _across_heads(norm: torch.nn.Module) -> torch.nn.Module:
    """Has a norm that is whole on every rank take [sequence, batch, this rank's heads, head size]."""
    group = parallel_state.get_tensor_model_parallel_group()

    def gather(_module: Any, inputs: Any) -> torch.Tensor:
        shares = [torch.empty(inputs[0].shape) for _ in range(group.size())]
        torch.distributed.all_gather(shares, inputs[0].contiguous(), group=group)
        return torch.cat(shares, 2).flatten(2)

    norm.register_forward_pre_hook(gather)
    norm.register_forward_hook(lambda _module, _inputs, whole: whole.chunk(group.size(), -1)[group.rank()])
    return norm


def move_norms_after(model: GPTModel, make_norm: MakeNorm) -> None:
    """Under the keys that Megatron-Bridge has for EXAONE 4's norms, and for OLMoE's."""
    config = model.config
    for layer in model.decoder.layers:
        attention = layer.self_attention
        layer.input_layernorm, layer.pre_mlp_layernorm = IdentityOp(), IdentityOp()
        for linear in (attention.linear_proj, layer.mlp.linear_fc2):
            linear.post_layernorm = make_norm(config.hidden_size)
            _change_output(linear, linear.post_layernorm)
        for name, heads in dict(
            q_layernorm=config.num_attention_heads, k_layernorm=config.num_query_groups
        ).items():
            norm = _across_heads(make_norm(heads * config.kv_channels))
            norm.register_forward_hook(lambda _module, _inputs, x: x.unflatten(-1, (-1, config.kv_channels)))
            setattr(attention, name, norm)


def drop_norms_without_rope(model: GPTModel) -> None:
    """Llama 4 normalises queries and keys only in its layers with RoPE. ms-swift makes the same change."""
    for layer in model.decoder.layers:
        if model.config.no_rope_freq[layer.layer_number - 1]:
            layer.self_attention.q_layernorm = layer.self_attention.k_layernorm = IdentityOp()


def add_multipliers(model: GPTModel, hf: PretrainedConfig) -> None:
    if model.pre_process:
        model.embedding.register_forward_hook(lambda _module, _inputs, x: x * hf.embedding_multiplier)
    for layer in model.decoder.layers:
        for block in (layer.self_attention, layer.mlp):
            _change_output(block, lambda x: x * hf.residual_multiplier)
    if model.post_process:
        _change_output(model.output_layer, lambda x: x / hf.logits_scaling)
