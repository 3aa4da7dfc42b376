"""One update of an engine's weights: whole parameters in, Hugging Face's tensors out."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping

import torch

from ._errors import Error, some_of
from ._routes import Route, Routes, unwrapped

Pair = tuple[str, torch.Tensor]

# How much of a list is converted at once. More at once saves launches, and takes more memory.
BATCH_TENSORS, BATCH_ELEMENTS = 128, 1 << 28
EMBEDDING = "word_embeddings.weight"


class Sender:
    """Converts parameters as they come, and holds back what is not yet whole or must not travel alone.

    `tied` are the names of output layers that repeat the embedding. Without `copies`, a tensor that the
    checkpoint has under several names is sent under one.
    """

    def __init__(self, routes: Routes, tied: Container[str], copies: bool = True) -> None:
        self._routes, self._tied = routes, tied
        self._copies = routes.copies if copies else {}
        self._seen: set[Route] = set()
        # Tensors that are partly filled, each with the parameters that it lacks.
        self._unfinished: dict[str, tuple[torch.Tensor, set[str]]] = {}
        self._waiting: dict[str, torch.Tensor] = {}

    def send(self, pairs: Iterable[Pair]) -> list[Pair]:
        """What is ready after these parameters. The caller may reuse their memory once it has sent that."""
        routes, seen = self._routes, self._seen
        made: list[Pair] = []
        for name, tensor in pairs:
            route = routes.by_name.get(name) or routes.find(name)
            if route is None or route in seen:
                self._pass_over(name, route)
                continue
            seen.add(route)
            if tensor.requires_grad:
                tensor = tensor.detach()
            if tensor.shape != route.shape:
                tensor = route.fitted(name, tensor)
            if not tensor.is_contiguous():
                tensor = tensor.contiguous()
            if route.pieces:
                made += self._assemble(route, tensor)
            for hf_name, sizes, strides, offset, shape in route.views:
                if sizes == route.shape and shape is None:
                    made.append((hf_name, tensor))
                else:
                    view = tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)
                    made.append((hf_name, view if shape is None else view.reshape(shape)))
        if self._copies:
            made += [(copy, tensor) for name, tensor in made for copy in self._copies.get(name, ())]
        ready = self._in_groups(made) if routes.groups else made
        return routes.encoders.encode(ready) if routes.encoders else ready

    def _pass_over(self, name: str, route: Route | None) -> None:
        if route is None and not (name.endswith("_extra_state") or unwrapped(name) in self._tied):
            raise Error(
                f"the layout has no parameter {name}",
                "number layers and experts as in the whole model, and check trainer=",
            )
        # The last stage has its own copy of the embedding, for MTP.
        if route and not name.endswith(EMBEDDING):
            raise Error(f"{name} was given twice", "number layers and experts as in the whole model")

    def _assemble(self, route: Route, tensor: torch.Tensor) -> list[Pair]:
        for piece in route.pieces:
            if piece.name not in self._unfinished:
                dtype = self._routes.dtypes[piece.name] if piece.minus_one else tensor.dtype
                empty = torch.empty(piece.shape, dtype=dtype, device=tensor.device)
                self._unfinished[piece.name] = empty, set(self._routes.sources[piece.name])
            place, values = piece.of_hf(self._unfinished[piece.name][0]), piece.of_shard(tensor)
            if piece.minus_one:
                values = values.float() + 1
            if not piece.is_repeat:
                place.copy_(values)
            elif not tensor.is_meta and not torch.equal(place, values.to(place.dtype)):
                raise Error(
                    f"{route.name} holds copies of {piece.name}, and they differ",
                    "training has moved them apart, and Hugging Face's model has room for only one",
                )
        finished = []
        for name in dict.fromkeys(piece.name for piece in route.pieces):
            lacking = self._unfinished[name][1]
            lacking.discard(route.name)
            if not lacking:
                finished.append((name, self._unfinished.pop(name)[0]))
        return finished

    def _in_groups(self, made: list[Pair]) -> list[Pair]:
        groups, waiting = self._routes.groups, self._waiting
        ready, arrived = [], []
        for name, tensor in made:
            if name not in groups:
                ready.append((name, tensor))
                continue
            waiting[name] = tensor
            arrived.append(name)
            if all(member in waiting for member in groups[name]):
                # Those of this call come first, as in slime.
                members = dict.fromkeys([it for it in arrived[-len(groups[name]) :] if it in groups[name]])
                members |= dict.fromkeys(sorted(groups[name]))
                ready += [(member, waiting.pop(member)) for member in members]
        # The caller may gather its next parameter into the memory of which these are views.
        waiting |= {name: waiting[name].clone() for name in arrived if name in waiting}
        return ready

    def has_seen(self, route: Route) -> bool:
        return route in self._seen

    def finish(self, whole: bool = False) -> None:
        """Fails if anything is held back, or with `whole` if a parameter did not come. Then starts anew."""
        routes, seen = self._routes, {route.name for route in self._seen}
        held = [*self._unfinished, *self._waiting]
        members = {member for name in held for member in routes.groups.get(name, [name])}
        lacking = {source for member in members for source in routes.sources[member]} - seen
        self._seen, self._unfinished, self._waiting = set(), {}, {}
        if routes.encoders:
            routes.encoders.check_finite(wait=True)
        if held:
            raise Error(
                f"the update is incomplete: {some_of(held)} cannot be sent without {some_of(lacking)}",
                "give those parameters in the same call",
            )
        if whole and (lacking := {route.name for route in routes.all if route.is_needed} - seen):
            raise Error(f"the update is incomplete: it lacks {some_of(lacking)}")


def batches(pairs: Iterable[Pair] | Mapping[str, torch.Tensor]) -> Iterator[list[Pair]]:
    """Several at once only where all exist already: an iterator may reuse its memory from one to the next."""
    most = BATCH_TENSORS if isinstance(pairs, (list, tuple, dict, type({}.items()))) else 1
    batch, elements = [], 0
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        batch.append(pair)
        elements += pair[1].numel() if isinstance(pair[1], torch.Tensor) else 0
        if len(batch) == most or elements >= BATCH_ELEMENTS:
            yield batch
            batch, elements = [], 0
    if batch:
        yield batch
