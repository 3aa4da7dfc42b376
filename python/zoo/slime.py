"""A stand-in for `convert_to_hf` of slime and miles, for any family that zoo maps for them."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ._errors import Error
from ._layout import Layout
from ._model import Model
from ._options import Json, Trainer
from ._routes import Route, Routes, unwrapped
from ._send import Sender

__all__ = ["convert_to_hf"]

# Where slime's multimodal models keep their tower, under Hugging Face's names.
TOWER, OTHER_TOWER = "model.visual.", "vision_model."
HEAD = "lm_head.weight"


def convert_to_hf(
    args: Any,
    model_name: str,
    name: str,
    param: torch.Tensor,
    quantization_config: Json | None = None,
    transform_ue8m0: bool = True,
    *,
    trainer: Trainer = "slime",
) -> list[tuple[str, torch.Tensor]]:
    """One gathered parameter, by global name, as the tensors to send.

    The model is `args.hf_checkpoint`, and `model_name` is not needed. The list is empty while a tensor
    waits for one that SGLang must get with it. miles gives `trainer="miles"`.
    """
    bare = unwrapped(name)
    if bare.startswith((TOWER, OTHER_TOWER)):
        return [(TOWER + bare.removeprefix(TOWER).removeprefix(OTHER_TOWER), param)]
    converter = converter_of(str(args.hf_checkpoint), trainer)
    return converter.convert(
        bare.removeprefix("language_model."), param, quantization_config, transform_ue8m0
    )


class Converter:
    def __init__(self, checkpoint: str, trainer: Trainer) -> None:
        self._layout = Layout(Model(checkpoint), trainer, vision=False)
        self._config: Json | None = None
        self._packs_scales = False
        self._use(self._layout._routes(split_experts=True))

    def _use(self, routes: Routes) -> None:
        self._routes, self._sender = routes, Sender(routes, self._layout._tied, copies=False)

    def _follow(self, config: Json | None) -> None:
        self._sender.finish()
        block = config and config.get("weight_block_size")
        self._packs_scales = bool(block) and engine_wants_ue8m0(block)
        asked = dict(config, scale_fmt="ue8m0") if config and self._packs_scales else config
        self._use(self._layout._routes(asked, split_experts=True, as_slime=True))
        self._config = config

    def convert(
        self, name: str, param: torch.Tensor, config: Json | None, transform_ue8m0: bool
    ) -> list[tuple[str, torch.Tensor]]:
        if config is not self._config and config != self._config:
            self._follow(config)
        route = self._routes.by_name.get(name)
        if route is None:
            return [(HEAD, self._route_of_head(name).fitted(name, param))]
        # Nothing says when an update ends. A parameter that comes again belongs to the next.
        if self._sender.has_seen(route):
            self._sender.finish()
        pairs = [(name, tensor.contiguous()) for name, tensor in self._sender.send([(name, param)])]
        return packed_for_deepgemm(pairs) if self._packs_scales and transform_ue8m0 else pairs

    def _route_of_head(self, name: str) -> Route:
        if name not in self._layout._tied:
            raise Error(f"the layout has no parameter {name}", "check that --hf-checkpoint is this model")
        return self._routes.by_name[self._layout._tied[name]]


converter_of = functools.cache(Converter)


def engine_wants_ue8m0(block: Any) -> bool:
    """On a Blackwell GPU, SGLang's DeepGEMM takes scales only as packed powers of two."""
    try:
        from sglang.srt.model_loader.utils import should_deepgemm_weight_requant_ue8m0
    except ImportError:
        return False
    return bool(should_deepgemm_weight_requant_ue8m0(weight_block_size=block))


def packed_for_deepgemm(pairs: list[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
    from sglang.srt.layers.quantization.fp8_utils import transform_scale_ue8m0

    tensors = dict(pairs)
    for name, scales in pairs:
        if name.endswith("_scale_inv"):
            tensors[name] = transform_scale_ue8m0(
                scales, mn=tensors[name.removesuffix("_scale_inv")].shape[-2]
            )
    return list(tensors.items())
