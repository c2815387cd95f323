"""Adapters on the CPU: one launch a layer, in which a token reads only its own adapter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from colab_llm.kernels.cpu import rowwise
from colab_llm.kernels.cpu.jit import Address, kernel, native
from colab_llm.kernels.cpu.linear import as_float_rows, stride
from colab_llm.kernels.cpu.memory import on_huge_pages
from colab_llm.kernels.cpu.program import launching
from colab_llm.kernels.cpu.rowwise import add_row, over_a_row
from colab_llm.kernels.cpu.simd import F16, F32, LANES, Value, read_int32, read_int64, unrolled
from colab_llm.kernels.linear import Linear
from colab_llm.kernels.low_rank import AdaptedLinear, AdapterSelection, Update
from colab_llm.kernels.shapes import Activation

RANKS = 8  # rows of A that go through the inputs together
OUTPUTS = 4 * LANES  # rows of B that go through the ranks together
AHEAD = 2048  # bytes that are prefetched
WORDS = 6  # that describe an update


class StreamedAdaptedLinear(AdaptedLinear):
    """A and B are float16, in the order in which they are read: a step's time goes by its bytes."""

    def __init__(
        self,
        base: Linear,
        activation: Activation | None,
        updates: Sequence[Update],
        selection: AdapterSelection | None,
    ) -> None:
        super().__init__(base, activation, selection)
        self._matrices, words = list[Tensor](), []
        for adapter, start, a, b in updates:
            a = pad(a, (0, -a.shape[1] % LANES, 0, -len(a) % RANKS)).half()
            by_output = pad(b, (0, len(a) - b.shape[1], 0, -len(b) % OUTPUTS)).half()
            self._matrices += [
                on_huge_pages(a.view(len(a) // RANKS, RANKS, -1, LANES).transpose(1, 2)),
                on_huge_pages(by_output.reshape(-1, OUTPUTS, len(a)).mT),
            ]
            addresses = (each.data_ptr() for each in self._matrices[-2:])
            words.append([adapter, start, len(b), len(a), *addresses])
        self._updates = torch.tensor(words)

    def project(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return super().project(as_float_rows(x), residual)

    def _add_updates(self, x: Tensor, y: Tensor, adapters: Tensor | None) -> Tensor:
        count, step = len(self._updates), int(adapters is not None and len(adapters) > 1)
        rows = x, stride(x), x.shape[1], y, stride(y)
        with launching(len(x)) as program:
            program.launch(_add(), *rows, self._updates, count, adapters, step, tasks_a_row=count)
        return y

    def _activate(self, y: Tensor, activation: Activation) -> Tensor:
        gates, factors = y.chunk(2, 1)
        with launching(len(y)) as program:
            return rowwise.gate(program, gates, factors, activation)


def _halves(address: Value, lanes: int | None = LANES) -> Value:
    return address.load(F16, lanes).convert("fpext", F32)


def _prefetch(address: Value, size: int) -> None:
    for line in range(0, size, 64):
        (address + (AHEAD + line)).prefetch()


@over_a_row
def _add_dots(at: Value, lanes: int | None, sums: list[Value], x: Value, a: Value) -> list[Value]:
    values = (x + at).load(F32, lanes)
    values = values if lanes else values * (1 / LANES)  # a single one goes into every lane
    within = at & (4 * LANES - 1)
    a = a + (at - within) * (RANKS // 2) + (within >> 1)
    _prefetch(a, 2 * LANES * RANKS)
    return [s.add_product(_halves(a + 2 * LANES * i, lanes), values) for i, s in enumerate(sums)]


@unrolled
def _add_products(sums: list[Value], low: Value, b: Value) -> list[Value]:
    factor = low.load(F32, None)
    _prefetch(b, 2 * OUTPUTS)
    return [s.add_product(_halves(b + 2 * LANES * i), factor) for i, s in enumerate(sums)]


@unrolled
def _store_totals(sums: list[Value], address: Value) -> None:
    for i, each in enumerate(sums):
        (address + 4 * i).store(each.fold(Value.__add__))


@unrolled
def _store(sums: list[Value], address: Value) -> None:
    for i, each in enumerate(sums):
        (address + 4 * LANES * i).store(each)


_no_dots = unrolled(lambda anything: [anything.zeros()] * RANKS)
_no_products = unrolled(lambda anything: [anything.zeros()] * (OUTPUTS // LANES))


@kernel
def _add() -> Any:
    @native
    def run(
        task: int,
        scratch: Address,
        x: Address,
        x_stride: int,
        inputs: int,
        y: Address,
        y_stride: int,
        updates: Address,
        count: int,
        adapters: Address,
        adapters_step: int,
    ) -> None:
        token, update = task // count, updates + 8 * WORDS * (task % count)
        if adapters and read_int32(adapters, token * adapters_step) != read_int64(update, 0):
            return
        x, y = x + token * x_stride, y + token * y_stride + 4 * read_int64(update, 1)
        outputs, rank = read_int64(update, 2), read_int64(update, 3)
        a, b, low = read_int64(update, 4), read_int64(update, 5), scratch + 4 * OUTPUTS
        row_bytes = 2 * (inputs + -inputs % LANES)
        for first in range(0, rank, RANKS):
            dots = _add_dots(inputs, _no_dots(0), (x, a + first * row_bytes))
            _store_totals(dots, low + 4 * first)
        for first in range(0, outputs, OUTPUTS):
            sums = _no_products(0)
            for index in range(rank):
                sums = _add_products(sums, low + 4 * index, b)
                b += 2 * OUTPUTS
            _store(sums, scratch)
            add_row(min(OUTPUTS, outputs - first), np.float32(1), (scratch, y + 4 * first))

    return run
