"""Kernel launches, gathered into a program for the thread pool.

An operation called by itself is a program of its own, which runs at once. Under `Traced`, all the
layers of a model become one program, which then serves every step with no Python between kernels.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from colab_llm.kernels.backend import Layers
from colab_llm.kernels.batch import FIELDS, Batch
from colab_llm.kernels.cpu.jit import Argument, Kernel
from colab_llm.kernels.cpu.pool import LAUNCH_WORDS, aligned_bytes, thread_pool

_tracing = threading.local()
_BATCH_FIELDS = [field.name for field in fields(Batch)][:FIELDS]


class Program:
    def __init__(self, rows: int) -> None:
        """It can run for any number of tokens up to `rows`."""
        self.rows = rows
        self._tokens = np.array([rows], np.int64)
        self.tokens: int = self._tokens.ctypes.data  # the address of their number in this run
        self._launches: list[list[int]] = []
        self._table: npt.NDArray[np.int64] | None = None
        self._held: list[object] = []  # what the launches point to

    def empty(self, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self._held.append(tensor := torch.empty(rows, columns, dtype=dtype))
        return tensor

    def zeros(self, count: int) -> Tensor:
        self._held.append(tensor := torch.zeros(count))
        return tensor

    def counter(self) -> int:
        """The address of an int64 that one launch writes, and later ones take their tasks from."""
        self._held.append(cell := np.zeros(1, np.int64))
        return int(cell.ctypes.data)

    def launch(
        self,
        kernel: Kernel,
        *arguments: Argument,
        tasks_a_row: int = 1,
        rows_a_task: int = 1,
        count: int | None = None,
    ) -> None:
        """The rows are the tokens, or as many as the address `count` holds by then."""
        words = [kernel.address, count or self.tokens, rows_a_task, tasks_a_row]
        words += kernel.encode(arguments)
        self._launches.append(words + [0] * (LAUNCH_WORDS - len(words)))

    def run(self, tokens: int) -> None:
        if self._table is None:
            self._table = np.array(self._launches, np.int64)
            self._address = self._table.ctypes.data
        self._tokens[0] = tokens
        thread_pool().run(self._address, len(self._launches))


class _TracedProgram(Program):
    """A buffer is used again once the traced code has let go of it, so that few stay in cache."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self._free: dict[int, list[npt.NDArray[np.uint8]]] = defaultdict(list)

    def empty(self, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        free = self._free[size := rows * columns * dtype.itemsize]
        memory = free.pop() if free else aligned_bytes(size)
        weakref.finalize(lent := memory[:], free.append, memory)
        return torch.from_numpy(lent).view(dtype).view(rows, columns)


@contextmanager
def launching(tokens: int) -> Iterator[Program]:
    """The program that an operation adds its launches to."""
    if traced := getattr(_tracing, "program", None):
        yield traced
    else:
        yield (program := Program(tokens))
        program.run(tokens)


class Traced:
    """Calls `layers` only to record them: at first, and when a step outgrows the buffers."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._program = Program(0)
        self._inputs: list[npt.NDArray[np.generic]] = []
        self._blocks: npt.NDArray[np.int32] = np.zeros(0, np.int32)
        self._output = torch.empty(0)

    def __call__(self, batch: Batch, inputs: list[Tensor]) -> Tensor:
        tokens, given = len(batch.tokens), [*(getattr(batch, x) for x in _BATCH_FIELDS), *inputs]
        if tokens > self._program.rows or len(batch.blocks) > len(self._blocks):
            self._record(given, max(len(self._blocks), 4 * len(batch.blocks), 1 << 14))
        for buffer, tensor in zip(self._inputs, given, strict=True):
            buffer[:tokens] = tensor.numpy()
        self._blocks[: len(batch.blocks)] = batch.blocks.numpy()
        self._program.run(tokens)
        return self._output[:tokens]

    def _record(self, given: list[Tensor], blocks: int) -> None:
        rows = max(self._program.rows, -(-len(given[0]) // 320) * 320)
        buffers = [each.new_zeros(rows, *each.shape[1:]) for each in given]
        self._inputs, self._blocks = [each.numpy() for each in buffers], np.zeros(blocks, np.int32)
        columns = dict(zip(_BATCH_FIELDS, buffers, strict=False))
        batch = Batch(**columns, blocks=torch.from_numpy(self._blocks), spans=())  # type: ignore[arg-type]
        _tracing.program = program = _TracedProgram(rows)
        try:
            self._output = self._layers(batch, buffers[FIELDS:])
        finally:
            _tracing.program = None
        self._program = program
