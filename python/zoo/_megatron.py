"""Fills a live Megatron model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._errors import Error, some_of
from ._layout import Layout
from ._model import Model
from ._native import Lazy
from ._options import Path, Trainer

if TYPE_CHECKING:
    import torch

VOCABULARIES = ("embedding.word_embeddings.weight", "output_layer.weight")
OTHER_MODEL = "check that the run's flags are this model's, with `zoo args MODEL --check`, and check trainer="


def load_megatron(
    model: torch.nn.Module | Sequence[torch.nn.Module],
    source: Model | Path,
    trainer: Trainer | None = None,
    threads: int | None = None,
) -> None:
    """Fills this rank's parameters, on the CPU or a GPU, from a checkpoint of any format.

    `model` is a Megatron model, wrapped or not, or the list of its virtual stages. Every rank calls this,
    and none communicates. If a parameter would stay unfilled or has another shape, nothing is changed.
    Call it before the optimizer copies the parameters, or call `optimizer.reload_model_params()` after.
    """
    import torch

    from ._memory import fill

    stages = [unwrapped(stage) for stage in (model if isinstance(model, (list, tuple)) else [model])]
    if any(getattr(getattr(it, "config", None), "moe_mlp_glu_interleave_size", None) for it in stages):
        raise Error("zoo does not fill experts whose gate and up rows are interleaved", "load a checkpoint")
    source = source if isinstance(source, Model) else Model(source)
    # Only the names show whether the model has its towers.
    failures = []
    for vision in (None, True, False):
        try:
            pairs = pairs_of(stages, source, trainer, vision)
            break
        except Error as failure:
            failures.append(failure)
    else:
        raise failures[0]
    for name, lazy, tensor in pairs:
        # Megatron keeps a router's bias in fp32, but its wrapper for bf16 narrows every buffer.
        if name.endswith("expert_bias") and lazy.dtype == "float32":
            tensor.data = tensor.data.to(torch.float32)
    fill([(lazy, tensor.data) for _, lazy, tensor in pairs], threads)


def unwrapped(stage: Any) -> Any:
    while hasattr(stage, "module"):
        stage = stage.module
    return stage


def pairs_of(
    stages: list[Any], source: Model, trainer: Trainer | None, vision: bool | None
) -> list[tuple[str, Lazy, torch.Tensor]]:
    """The global name, the values and the tensor of all that is to be filled."""
    from megatron.core import parallel_state as state

    parameters = [pair for stage in stages for pair in stage.named_parameters()]
    rows = [len(tensor) for end in VOCABULARIES for name, tensor in parameters if name.endswith(end)]
    # One stage has every layer under its global number, which serves any pipeline.
    layout = Layout(
        source,
        trainer,
        tp=state.get_tensor_model_parallel_world_size(),
        ep=state.get_expert_model_parallel_world_size(),
        etp=state.get_expert_tensor_parallel_world_size(),
        vision=vision,
        make_vocab_size_divisible_by=rows[0] if rows else 1,
    )
    tp, etp = state.get_tensor_model_parallel_rank(), state.get_expert_tensor_parallel_rank()
    held = layout.rank(tp=tp, ep=state.get_expert_model_parallel_rank(), etp=etp)._tensors
    known = {name: (names[0], lazy) for names, _, lazy in held for name in names}
    known |= {names[0]: (names[0], lazy) for names, _, lazy in held}
    known |= {head: known[embedding] for head, embedding in layout._tied.items()}

    pairs, unfilled, layers = [], [], set[str]()
    stored_layers = {layer_of(names[0], layout._layer_lists) for names, _, _ in held} - {""}
    for stage in stages:
        check_tying(stage, layout, known)
        numbers = layer_numbers(stage, layout._layer_lists)
        layers.update(numbers.values(), beyond_the_last(stage, numbers, stored_layers))
        buffers = dict(stage.named_buffers())
        for own_name, tensor in [*stage.named_parameters(), *buffers.items()]:
            layer = layer_of(own_name, layout._layer_lists)
            name = numbers[layer] + own_name.removeprefix(layer) if layer in numbers else own_name
            if name in known:
                usual, lazy = known[name]
                pairs.append((usual, fitted(own_name, lazy, tensor, tp, layout.tp), tensor))
            elif own_name not in buffers:
                unfilled.append(own_name)
    if unfilled:
        raise Error(f"the checkpoint would leave unfilled {some_of(unfilled)}", OTHER_MODEL)
    unused = {names[0] for names, _, _ in held if layer_of(names[0], layout._layer_lists) in layers}
    if unused := unused - {name for name, _, _ in pairs}:
        raise Error(f"the model has no place for the checkpoint's {some_of(unused)}", OTHER_MODEL)
    return pairs


def layer_of(name: str, lists: list[str]) -> str:
    """`decoder.layers.3.` for a name in that layer, and else nothing."""
    found = re.match(r"(.*?\.)\d+\.", name)
    return found[0] if found and found[1] in lists else ""


def layer_numbers(stage: Any, lists: list[str]) -> dict[str, str]:
    """The global prefix of each layer of a stage, by its own."""
    return {
        f"{name}.": f"{name.rpartition('.')[0]}.{module.layer_number - 1}."
        for name, module in stage.named_modules()
        if layer_of(f"{name}.", lists) == f"{name}." and hasattr(module, "layer_number")
    }


def beyond_the_last(stage: Any, numbers: dict[str, str], layers: set[str]) -> set[str]:
    """Those of `layers` that no stage has, since the model is not so deep."""
    depths = {own.rsplit(".", 2)[0]: stage.get_submodule(own[:-1]).config.num_layers for own in numbers}
    places = {layer: layer.rsplit(".", 2) for layer in layers}
    return {layer for layer, (of, number, _) in places.items() if of in depths and int(number) >= depths[of]}


def check_tying(stage: Any, layout: Layout, known: dict[str, tuple[str, Lazy]]) -> None:
    """A model that ties them would pass over the checkpoint's own output layer."""
    for name, module in stage.named_modules():
        embedding, head = (f"{name}.{end}".lstrip(".") for end in VOCABULARIES)
        if (
            getattr(module, "share_embeddings_and_output_weights", False)
            and {embedding, head} <= known.keys()
        ):
            if head not in layout._tied and known[head][1].shape == known[embedding][1].shape:
                raise Error("the model ties its output layer, and the checkpoint has its own", OTHER_MODEL)


def fitted(name: str, lazy: Lazy, tensor: torch.Tensor, tp: int, ways: int) -> Lazy:
    shape, whole = list(tensor.shape), lazy.shape
    # Megatron keeps latent attention's down projections whole only with Transformer Engine.
    if name.endswith("_down_proj.weight") and ways > 1 and [shape[0] * ways, *shape[1:]] == whole:
        return lazy.crop([(tp * shape[0], (tp + 1) * shape[0]), (0, shape[1])])
    if tensor.is_meta:
        raise Error(f"{name} has no memory", "move the model off the meta device, with to_empty")
    if shape != whole:
        raise Error(f"{name} has the shape {shape}, and the checkpoint's share of it is {whole}", OTHER_MODEL)
    return lazy
