"""A model spread over Megatron's ranks."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._errors import Error
from ._model import Model
from ._moves import Piece
from ._options import SHARDING_FIELDS, Json, Keywords, Method, Path, Sharding, Trainer, as_json, given

if TYPE_CHECKING:
    from typing import Unpack

    import torch

    from ._routes import Routes

# A rank's tensors are read this many elements at a time, so that the threads share small ones too.
BATCH_ELEMENTS = 32 << 20


class Layout:
    """How a trainer holds a model in memory at some parallel sizes. Making one reads no weights.

    `etp` is the experts' TP, by default TP, and `vpp` the virtual stages of each rank. `trainer` is needed
    for a family whose parameters differ between the trainers. `left_out` names the model's tensors that
    the trainer has no place for.

    A parameter has two names. In a rank's memory, layers and experts are numbered from 0. Its global name
    numbers them as the whole model does.
    """

    def __init__(
        self,
        model: Model | Path,
        trainer: Trainer | None = None,
        tp: int | None = None,
        pp: int | None = None,
        ep: int | None = None,
        etp: int | None = None,
        vpp: int | None = None,
        **options: Unpack[Sharding],
    ) -> None:
        keywords = Keywords(options)
        sharding = given(trainer=trainer, tp=tp, pp=pp, ep=ep, etp=etp) | keywords.fields(**SHARDING_FIELDS)
        keywords.end()
        self.model = model if isinstance(model, Model) else Model(model)
        self.vpp = 1 if vpp is None else vpp
        self._native = _native.Layout(self.model._native, as_json(sharding), self.vpp)
        described = json.loads(self._native.describe())
        self.trainer: Trainer = described["trainer"]
        self.tp, self.pp, self.ep, self.etp = (
            int(described["sizes"][it]) for it in ("tp", "pp", "ep", "etp")
        )
        self.left_out: list[str] = described["left_out"]
        self.notes: list[str] = described["notes"]
        self._layer_lists: list[str] = described["layer_lists"]
        # Each output layer that repeats an embedding, with that.
        self._tied: dict[str, str] = described["tied"]
        self._known_routes: dict[tuple[str | None, bool], Routes] = {}

    def rank(self, tp: int = 0, pp: int = 0, ep: int = 0, etp: int | None = None, vpp: int = 0) -> Rank:
        """One rank, or one of its virtual stages. `etp` follows from `tp` unless it is given."""
        etp = tp % self.etp if etp is None else etp
        return Rank(self, {"tp": tp, "pp": pp, "ep": ep, "etp": etp, "virtual_stage": vpp})

    def to_hf(
        self,
        pairs: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
        quantization_config: Any = None,
        *,
        split_experts: bool = False,
        method: Method | None = None,
        whole: bool = False,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Turns gathered parameters, by global name, into Hugging Face's tensors on the same device.

        A tensor is a view of its parameter where it can be. What an engine must get together comes out
        together. At the end this fails if anything is still held back, or with `whole` if any parameter did
        not come. With a `quantization_config`, the weights come out as `zoo quantize` writes them, and
        `method` overrules its choice of grid. `split_experts` sends stacked experts one by one.
        """
        from ._send import Sender, batches

        sender = Sender(self._routes(quantization_config, split_experts, method), self._tied)

        def converted() -> Iterator[tuple[str, torch.Tensor]]:
            for batch in batches(pairs):
                yield from sender.send(batch)
            sender.finish(whole)

        return converted()

    def parameters(self) -> dict[str, tuple[int, ...]]:
        """The global name and the whole shape, without padding, of each parameter that `to_hf` needs."""
        return {route.name: tuple(route.shape) for route in self._routes().all if route.is_needed}

    def join(self, name: str, shards: Sequence[torch.Tensor]) -> torch.Tensor:
        """A whole parameter from the shards of its TP ranks, or of its expert TP ranks, in their order.

        Each shard of `linear_fc1` has gate rows and then up rows, so joining is more than `torch.cat`.
        """
        import torch

        from ._routes import unwrapped

        route = self._routes().find(self._tied.get(unwrapped(name), name))
        if route is None:
            raise Error(f"the layout has no parameter {name}")
        if len(shards) == 1 or shards[0].shape == route.shape:
            return shards[0]
        if route.cut is None or route.is_padded:
            # Without Transformer Engine, Megatron cuts a few modules by rows that it otherwise keeps whole.
            return torch.cat(list(shards), route.cut["axis"] if route.cut else 0)
        axis, parts = route.cut["axis"], route.cut["parts"]
        lengths = [length // len(shards) if is_cut else length for length, is_cut in parts]
        if any(shard.ndim <= axis or shard.shape[axis] != sum(lengths) for shard in shards):
            raise Error(f"{len(shards)} shards of the shape {list(shards[0].shape)} do not make up {name}")
        by_part = zip(zip(*(shard.split(lengths, axis) for shard in shards)), parts)
        return torch.cat(
            [it for of_ranks, (_, cut) in by_part for it in of_ranks[: None if cut else 1]], axis
        )

    def _routes(
        self,
        config: Any = None,
        split_experts: bool = False,
        method: str | None = None,
        as_slime: bool = False,
    ) -> Routes:
        from ._encoders import Encoders
        from ._routes import Routes

        # transformers has classes for the block.
        block = config.to_dict() if hasattr(config, "to_dict") else config
        options = json.dumps({"config": block, "method": method, "as_slime": as_slime}) if block else None
        if (options, split_experts) not in self._known_routes:
            encoders = Encoders(self.model._native, options) if options else None
            self._known_routes[options, split_experts] = Routes(self._native, encoders, split_experts)
        return self._known_routes[options, split_experts]

    def __repr__(self) -> str:
        return f"<zoo.Layout for {self.trainer}: tp={self.tp}, pp={self.pp}, ep={self.ep}, etp={self.etp}>"


class Rank:
    """What one rank holds. `Layout.rank` makes one."""

    def __init__(self, layout: Layout, position: Json) -> None:
        self._layout, self._position = layout, as_json(position)
        self._tensors = layout._native.rank(self._position)

    def global_names(self) -> dict[str, str]:
        """The global name of each tensor, by its name in memory."""
        return {names[0]: name for names, name, _ in self._tensors}

    def load(
        self, device: torch.device | str = "cpu", threads: int | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The rank's state dict, without `_extra_state`. Only its own bytes are read."""
        import torch

        from ._memory import dtype_of, fill

        batch, elements = [], 0
        for index, (names, _, lazy) in enumerate(self._tensors, 1):
            batch.append((names[0], lazy, torch.empty(lazy.shape, dtype=dtype_of(lazy), device=device)))
            elements += math.prod(lazy.shape)
            if elements >= BATCH_ELEMENTS or index == len(self._tensors):
                fill([(lazy, tensor) for _, lazy, tensor in batch], threads)
                yield from ((name, tensor) for name, _, tensor in batch)
                batch, elements = [], 0

    def pieces(self, split_experts: bool = False) -> dict[str, list[Piece]]:
        """Where each tensor's elements lie in Hugging Face's tensors, by its name in memory.

        Padding has no piece. Ranks that hold the same elements, such as a norm's, each list them.
        """
        moves = json.loads(self._layout._native.pieces(self._position, split_experts))
        return {name: [Piece(move) for move in of_tensor] for name, of_tensor in moves.items()}
