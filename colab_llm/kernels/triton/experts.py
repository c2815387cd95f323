"""Experts routed on the GPU: route, the usual matmuls with weights found by expert, and combine."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from colab_llm.kernels.experts import Expert, ExpertLayer, Routing
from colab_llm.kernels.linear import Projection, Weight, fold_permutation, join_biases, stack
from colab_llm.kernels.reference.backend import EXACT
from colab_llm.kernels.shapes import Activation, ExpertsShape, LinearShape, Shape
from colab_llm.kernels.triton.linear import TiledLinear, can_join
from colab_llm.kernels.triton.routing import Routes, combine, route
from colab_llm.kernels.triton.tiles import Tiles, suits_tiles

ALIGNMENT = 32  # words: a line of the GPU's cache


class TiledExperts(ExpertLayer):
    """Four launches if the experts are all of one form. Each further form adds its own matmul."""

    def __init__(self, experts: Iterable[Expert], activation: Activation, routing: Routing) -> None:
        super().__init__()
        self._activation, self._routing = activation, routing
        count, device = len(routing.bias), routing.bias.device
        first, second = _Stacker(count, device), _Stacker(count, device)
        for expert in experts:
            gate_up, down = fold_permutation(*expert)
            first.append(_tiled(gate_up, activation))
            second.append(_tiled([down], None))
        self._gate_up, self._down = first.finish(), second.finish()
        self._counts = torch.zeros(1 + count, dtype=torch.int32, device=device)

    def shapes(self, wide: bool = False) -> Iterator[Shape]:
        routing = self._routing
        for gate_up, down in product(self._gate_up, self._down):
            yield ExpertsShape(
                gate_up.shape.forms,
                down.shape.forms[0],
                self._activation,
                len(routing.bias),
                routing.top_k,
                routing.sigmoid,
                wide,
                gate_up.shape.permuted,
            )

    def mix(
        self, x: Tensor, logits: Tensor, residual: Tensor | None, shared: Tensor | None = None
    ) -> Tensor:
        return self._mix(x, logits, residual, shared, x.dtype)

    def mix_wide(
        self, x: Tensor, logits: Tensor, residual: Tensor | None, shared: Tensor | None = None
    ) -> Tensor:
        return self._mix(x, logits, residual, shared, torch.float32)

    def _mix(
        self,
        x: Tensor,
        logits: Tensor,
        residual: Tensor | None,
        shared: Tensor | None,
        inner_dtype: torch.dtype,
    ) -> Tensor:
        routes = route(logits, self._routing, self._counts)
        try:
            inner = _project(self._gate_up, x, routes, inner_dtype)
            outputs = _project(self._down, inner, routes, torch.float32)
            return combine(outputs, routes, logits, residual, shared)
        except torch.OutOfMemoryError:
            self._counts.zero_()  # in place of `combine`, for the next step
            raise


def suits_experts(parts: Sequence[Projection], gated: bool) -> bool:
    weights = [part.weight for part in parts]
    return all(map(suits_tiles, weights)) and can_join(weights, gated)


def _project(
    stacks: Sequence[TiledLinear], x: Tensor, routes: Routes, dtype: torch.dtype
) -> Tensor:
    """A row for each pair. Each stack writes those of its own experts."""
    y = x.new_empty(routes.chosen.numel(), stacks[0].outputs, dtype=dtype)
    for each in stacks:
        each.write(x, y, None, routes)
    return y


def _tiled(parts: Sequence[Projection], activation: Activation | None) -> TiledLinear:
    """Always with a bias, which costs less than a second build of the matmul."""
    weights, bias = [part.weight for part in parts], join_biases(parts, torch.float16)
    if not suits_experts(parts, activation is not None):  # one stray expert among tiled ones
        weights = [*map(_expanded, weights)]
    layer = TiledLinear(stack(weights), bias, activation, fused=True)
    if bias is None:
        rows = sum(weight.shape[0] for weight in weights)
        layer.bias = layer.parts[0].words.new_zeros(rows, dtype=torch.float16)
    return layer


def _expanded(weight: Weight) -> Weight:
    if isinstance(weight, Tensor):
        return weight.half()
    device = next(each for each in vars(weight).values() if isinstance(each, Tensor)).device
    identity = torch.eye(weight.shape[1], device=device)
    return EXACT.linear([Projection(weight)]).project(identity).T.half()


class _Stacker:
    """Moves one matrix of each expert into a single buffer, as soon as it is packed."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._count, self._words, self._used = count, torch.empty(0, device=device).int(), 0
        self._layers: list[TiledLinear] = []  # their tiles are emptied
        self._starts: list[list[list[int]]] = []  # by expert and part, as `Tiles.directory` has it

    def append(self, layer: TiledLinear) -> None:
        pieces = [(part.words, part.groups, part.table) for part in layer.parts]
        size = sum(_room(each) for part in pieces for each in part)
        if self._used + size > len(self._words):  # the rest are likely to be of this size too
            self._resize(self._used + size * (self._count - len(self._layers)))
        self._starts.append([[*map(self._store, part)] for part in pieces])
        layer.parts = [_pointing_at(self._words.new_empty(0), part) for part in layer.parts]
        self._layers.append(layer)

    def finish(self) -> list[TiledLinear]:
        """A stack for each form that the experts have."""
        if self._used < len(self._words):
            self._resize(self._used)
        alike = defaultdict[tuple[LinearShape, int], list[int]](list)
        for expert, layer in enumerate(self._layers):
            alike[layer.shape, layer.copies].append(expert)
        return [self._stack(experts) for experts in alike.values()]

    def _stack(self, experts: list[int]) -> TiledLinear:
        layers = [self._layers[expert] for expert in experts]
        whole = copy.copy(layers[0])
        whole.parts, whole.shrink = [], max(layer.shrink for layer in layers)
        for at, part in enumerate(layers[0].parts):
            entries = [[-1, 0, 0, 0]] * self._count
            for place, expert in enumerate(experts):
                entries[expert] = [place, *self._starts[expert][at]]
            directory = torch.tensor(entries, device=self._words.device)
            whole.parts.append(replace(_pointing_at(self._words, part), directory=directory))
        for name in ("bias", "permutations", "input_scales", "output_scale"):
            if getattr(whole, name) is not None:
                setattr(whole, name, torch.stack([getattr(layer, name) for layer in layers]))
        return whole

    def _store(self, piece: Tensor | None) -> int:
        """Where it starts, in its own elements."""
        if piece is None:
            return 0
        start, words = self._used, piece.flatten().view(torch.int32)
        self._words[start : start + len(words)] = words
        self._used += _room(piece)
        return start * 4 // piece.itemsize

    def _resize(self, size: int) -> None:
        old, self._words = self._words, self._words.new_empty(size)
        self._words[: self._used] = old[: self._used]


def _room(piece: Tensor | None) -> int:
    return 0 if piece is None else -(-piece.nbytes // (4 * ALIGNMENT)) * ALIGNMENT


def _pointing_at(words: Tensor, tiles: Tiles) -> Tiles:
    groups = None if tiles.groups is None else words.view(torch.int16)
    return replace(tiles, words=words, groups=groups, table=None if tiles.table is None else words)
