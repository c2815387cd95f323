"""The CPU's linear layer, and the launches that it shares with the experts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from colab_llm.kernels.cpu import matmul, rowwise
from colab_llm.kernels.cpu.memory import on_huge_pages
from colab_llm.kernels.cpu.panels import PANEL, Panels, pack_panels
from colab_llm.kernels.cpu.program import Program, Recorded, is_tracing, launching
from colab_llm.kernels.linear import Linear, Weight
from colab_llm.kernels.shapes import Activation, LinearShape
from colab_llm.kernels.trellis import BLOCK

CACHED_BYTES = 1 << 18  # of activations, which stay in a core's cache while the weights stream past
MAX_ROWS_A_TASK = 120  # whole tiles of any size


class ByExpert(NamedTuple):
    """Rows that are sorted by expert. The counts are addresses: a launch before writes them."""

    rows: int  # at most
    row_count: int
    origins: Tensor
    job_count: int
    jobs: Tensor


class Matrices:
    """One matrix, or that of each expert."""

    def __init__(self) -> None:
        self.packed: list[Panels] = []
        self._biases: list[Tensor] = []
        self._words: list[list[int]] = []
        self._row_bytes = 0  # of prepared activations

    def append(self, weight: Weight, bias: Tensor | None) -> None:
        panels = pack_panels(weight)
        stretches = [each._replace(data=on_huge_pages(each.data)) for each in panels.stretches]
        groups = None if panels.groups is None else on_huge_pages(panels.groups)
        panels = replace(panels, stretches=stretches, groups=groups)
        if bias is not None:
            bias = pad(bias.float(), (0, panels.count * PANEL - len(bias)))
            self._biases.append(bias)
        self.packed.append(panels)
        self._words.append(_describe(panels, bias))
        step_bytes = (matmul.FLOAT_STEP, matmul.BYTE_STEP)[panels.stretches[0].decoder.takes_bytes]
        row_bytes = panels.steps * step_bytes
        # An odd number of cache lines, or a tile's rows would all fall into one set of the cache.
        self._row_bytes = max(self._row_bytes, (row_bytes // 64 + 1 | 1) * 64)
        self._descriptions: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.packed[0].form.n

    @property
    def rows_a_task(self) -> int:
        return min(max(CACHED_BYTES // self._row_bytes // 24, 1) * 24, MAX_ROWS_A_TASK)

    def multiply(
        self,
        program: Program,
        x: Tensor,
        y: Tensor,
        residual: Tensor | None = None,
        by: ByExpert | None = None,
    ) -> None:
        if self._descriptions is None:
            width = max(map(len, self._words))
            self._descriptions = torch.tensor([x + [0] * (width - len(x)) for x in self._words])
        descriptions = self._descriptions, stride(self._descriptions)
        prepared = program.empty(len(y), self._row_bytes, torch.uint8)
        program.launch(
            matmul.prepare(),
            *(
                x,
                stride(x),
                x.shape[1],
                by and by.origins,
                *descriptions,
                prepared,
                self._row_bytes,
            ),
            count=by and by.row_count,
        )
        panels = BLOCK // PANEL if any(each.rotation for each in self.packed) else 1
        tasks = -(-self.outputs // (panels * PANEL))
        program.launch(
            matmul.multiply(),
            *(prepared, self._row_bytes, program.tokens, self.rows_a_task, by and by.jobs),
            *(*descriptions, tasks, panels, self.outputs, residual, stride(residual), y, stride(y)),
            tasks_a_row=tasks,
            rows_a_task=1 if by else self.rows_a_task,
            count=by and by.job_count,
        )


def stride(rows: Tensor | None) -> int:
    """In bytes."""
    return 0 if rows is None else rows.stride(0) * rows.itemsize


def as_float_rows(x: Tensor) -> Tensor:
    """As the kernels read them: float32 and each in one piece, though the rows may lie apart."""
    return x if x.stride(1) == 1 and x.dtype == torch.float32 else x.float().contiguous()


def _describe(panels: Panels, bias: Tensor | None) -> list[int]:
    pointed = panels.sources, *(panels.rotation or (None, None)), bias
    addresses = (0 if each is None else each.data_ptr() for each in pointed)
    takes_bytes = panels.stretches[0].decoder.takes_bytes
    words = [panels.steps, int(takes_bytes), *addresses, len(panels.stretches)]
    groups = panels.groups
    for decoder, data, first, steps, zero in panels.stretches:
        kernel = matmul.multiply_stretch(decoder)
        group = panels.group_steps, 0 if groups is None else groups.shape[2]
        weights = data, stride(data), groups, stride(groups), first, steps
        words += [
            kernel.address,
            *kernel.encode([*weights, *group, zero, panels.table, panels.unit]),
        ]
    return words


def project(
    program: Program,
    parts: Sequence[Matrices],
    activation: Activation | None,
    x: Tensor,
    residual: Tensor | None = None,
    by: ByExpert | None = None,
) -> Tensor:
    sizes = [part.outputs for part in parts]
    y = program.empty(by.rows if by else program.rows, sum(sizes))
    added = [None] * len(parts) if residual is None or activation else residual.split(sizes, 1)
    for part, columns, own in zip(parts, y.split(sizes, 1), added, strict=True):
        part.multiply(program, x, columns, own, by)
    if not activation:
        return y
    gate, factor = y.chunk(2, 1)
    return rowwise.gate(program, gate, factor, activation, residual, by and by.row_count)


class PanelLinear(Linear):
    def __init__(
        self, weights: Sequence[Weight], bias: Tensor | None, activation: Activation | None
    ) -> None:
        super().__init__(bias, activation)
        sizes = [weight.shape[0] for weight in weights]
        biases = [None] * len(weights) if bias is None else bias.split(sizes)
        self.parts, self._recorded_rows = [Matrices() for _ in weights], 0
        for part, weight, own in zip(self.parts, weights, biases, strict=True):
            part.append(weight, own)

    def shapes(self, residual: bool = False, wide: bool = False) -> Iterator[LinearShape]:
        for part in self.parts:
            yield LinearShape((part.packed[0].form,))

    def project(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = as_float_rows(x)
        if len(self.parts) == 1 and not (self.activation or residual is not None or is_tracing()):
            return self._project_alone(x.contiguous())
        with launching(len(x)) as program:
            return project(program, self.parts, self.activation, x, residual)

    def _project_alone(self, x: Tensor) -> Tensor:
        """As the LM head is called at every step: its launches are worked out once."""
        tokens, [part] = x.shape[0], self.parts
        y = torch.empty(tokens, part.outputs)
        if tokens > self._recorded_rows:
            self._recorded = Recorded(tokens, [x, y], lambda program: part.multiply(program, x, y))
            self._recorded_rows = tokens
        if tokens:
            self._recorded.run(tokens, x.data_ptr(), y.data_ptr())
        return y
