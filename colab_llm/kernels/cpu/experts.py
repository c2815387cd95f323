"""Experts on the CPU: route, sort the rows by expert, the usual matmuls, and combine."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from colab_llm.kernels.cpu.jit import Address, kernel, native
from colab_llm.kernels.cpu.linear import ByExpert, Matrices, project
from colab_llm.kernels.cpu.program import Program, launching
from colab_llm.kernels.cpu.rowwise import add_row, scale_row
from colab_llm.kernels.cpu.simd import (
    read_float,
    read_int32,
    read_int64,
    scalar_exp,
    scalar_sigmoid,
    write_float,
    write_int32,
    write_int64,
)
from colab_llm.kernels.experts import Expert, ExpertLayer, Routing
from colab_llm.kernels.linear import fold_permutation
from colab_llm.kernels.shapes import Activation, ExpertsShape, Shape

ROWS_A_JOB = 48


class PanelExperts(ExpertLayer):
    def __init__(self, experts: Iterable[Expert], activation: Activation, routing: Routing) -> None:
        super().__init__()
        self._activation, self._routing = activation, routing
        self._gate_up: list[Matrices] = []
        self._down = Matrices()
        for expert in experts:
            gate_up, down = fold_permutation(*expert)
            self._gate_up = self._gate_up or [Matrices() for _ in gate_up]
            for part, projection in zip(
                [*self._gate_up, self._down], [*gate_up, down], strict=True
            ):
                part.append(*projection)

    def shapes(self, wide: bool = False) -> Iterator[Shape]:
        count, routing = len(self._down.packed), self._routing
        for expert, down in enumerate(self._down.packed):
            forms = tuple(part.packed[expert].form for part in self._gate_up), down.form
            yield ExpertsShape(*forms, self._activation, count, routing.top_k, routing.sigmoid)

    def mix(
        self, x: Tensor, logits: Tensor, residual: Tensor | None, shared: Tensor | None = None
    ) -> Tensor:
        routing, count, size = self._routing, len(self._down.packed), x.shape[1]
        with launching(len(x)) as program:
            chosen = program.empty(len(x), routing.top_k, torch.int32)
            weights = program.empty(len(x), routing.top_k)
            program.launch(
                _route(),
                *(logits, logits.shape[1], count, routing.top_k, routing.normalize),
                *(routing.sigmoid, routing.bias, routing.scale, chosen, weights),
            )
            first, second, places = self._sort(program, chosen)
            inner = project(program, self._gate_up, self._activation, x, by=first)
            outputs = project(program, [self._down], None, inner, by=second)
            y = program.empty(len(x), size)
            program.launch(
                _combine(),
                *(outputs, places, weights, routing.top_k, size, residual, shared),
                *(logits, logits.shape[1], y),
            )
        return y

    def _sort(self, program: Program, chosen: Tensor) -> tuple[ByExpert, ByExpert, Tensor]:
        """How each of the two matmuls finds its rows, and the row of each (token, choice)."""
        rows, count = chosen.numel(), len(self._down.packed)
        of_x, of_inner = (program.empty(rows, 2, torch.int32) for _ in range(2))
        places = program.empty(rows, 1, torch.int32)
        jobs = program.empty(count + rows // ROWS_A_JOB, 3, torch.int32)
        row_count, job_count = program.counter(), program.counter()
        program.launch(
            _sort_by_expert(),
            *(chosen, program.tokens, chosen.shape[1], count, of_x, of_inner, places),
            *(jobs, row_count, job_count),
            rows_a_task=max(program.rows, 1),
        )
        first, second = (ByExpert(rows, row_count, x, job_count, jobs) for x in (of_x, of_inner))
        return first, second, places


@kernel
def _route() -> Any:
    @native
    def run(
        token: int,
        scratch: Address,
        logits: Address,
        columns: int,
        count: int,
        top_k: int,
        normalize: int,
        sigmoid: int,
        bias: Address,
        scale: Address,
        chosen: Address,
        weights: Address,
    ) -> None:
        logits, scores, ranks = logits + 4 * token * columns, scratch, scratch + 4 * count
        chosen, weights = chosen + 4 * token * top_k, weights + 4 * token * top_k
        peak, whole = read_float(logits, 0), np.float32(0)
        for expert in range(count):
            peak = max(peak, read_float(logits, expert))
        for expert in range(count):
            logit = read_float(logits, expert)
            score = scalar_sigmoid(logit) if sigmoid else scalar_exp(logit - peak)
            write_float(scores, expert, score)
            whole += score
        whole, taken = np.float32(1) if sigmoid else whole, np.float32(1e-20)
        for expert in range(count):
            write_float(
                ranks, expert, read_float(scores, expert) / whole + read_float(bias, expert)
            )
        for choice in range(top_k):
            best, highest = choice, np.float32(-np.inf)  # in range even if the logits are NaN
            for expert in range(count):
                if read_float(ranks, expert) > highest:
                    best, highest = expert, read_float(ranks, expert)
            write_float(ranks, best, np.float32(-np.inf))
            write_int32(chosen, choice, best)
            taken += read_float(scores, best)
        for choice in range(top_k):
            expert = read_int32(chosen, choice)
            share = read_float(scores, expert) / (taken if normalize else whole)
            write_float(weights, choice, share * read_float(scale, expert))

    return run


@kernel
def _sort_by_expert() -> Any:
    @native
    def run(
        _: int,
        starts: Address,
        chosen: Address,
        tokens: Address,
        top_k: int,
        count: int,
        origins_in_x: Address,
        origins_in_inner: Address,
        places: Address,
        jobs: Address,
        row_count: Address,
        job_count: Address,
    ) -> None:
        pairs, row, job = read_int64(tokens, 0) * top_k, 0, 0
        for expert in range(count):
            write_int32(starts, expert, 0)
        for pair in range(pairs):
            expert = read_int32(chosen, pair)
            write_int32(starts, expert, read_int32(starts, expert) + 1)
        for expert in range(count):
            rows = read_int32(starts, expert)
            write_int32(starts, expert, row)
            for first in range(0, rows, ROWS_A_JOB):
                write_int32(jobs, 3 * job, expert)
                write_int32(jobs, 3 * job + 1, row + first)
                write_int32(jobs, 3 * job + 2, min(ROWS_A_JOB, rows - first))
                job += 1
            row += rows
        for pair in range(pairs):
            expert = read_int32(chosen, pair)
            row = read_int32(starts, expert)
            write_int32(starts, expert, row + 1)
            write_int32(places, pair, row)
            write_int32(origins_in_x, 2 * row, pair // top_k)
            write_int32(origins_in_x, 2 * row + 1, expert)
            write_int32(origins_in_inner, 2 * row, row)
            write_int32(origins_in_inner, 2 * row + 1, expert)
        write_int64(row_count, 0, pairs)
        write_int64(job_count, 0, job)

    return run


@kernel
def _combine() -> Any:
    @native
    def run(
        token: int,
        _: Address,
        outputs: Address,
        places: Address,
        weights: Address,
        top_k: int,
        size: int,
        residual: Address,
        shared: Address,
        logits: Address,
        columns: int,
        y: Address,
    ) -> None:
        own = 4 * token * size
        for pair in range(token * top_k, (token + 1) * top_k):
            rows = outputs + 4 * size * read_int32(places, pair), y + own
            if pair % top_k:
                add_row(size, read_float(weights, pair), rows)
            else:
                scale_row(size, read_float(weights, pair), rows)
        if shared:
            gate = scalar_sigmoid(read_float(logits, (token + 1) * columns - 1))
            add_row(size, gate, (shared + own, y + own))
        if residual:
            add_row(size, np.float32(1), (residual + own, y + own))

    return run
