"""Kernel launches, gathered into a program for the thread pool.

An operation called by itself is a program of its own, which runs at once. Under `Traced`, all the
layers of a model become one program, which then serves every step with no Python between kernels.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from colab_llm.kernels.backend import Layers
from colab_llm.kernels.batch import FIELDS, Batch
from colab_llm.kernels.cpu.jit import Argument, Kernel
from colab_llm.kernels.cpu.memory import aligned_bytes
from colab_llm.kernels.cpu.pool import LAUNCH_WORDS, thread_pool

TRACED_ROWS = 320  # a chunk of prefill beside a full batch. A larger step is recorded again
_tracing = threading.local()


class Program:
    def __init__(self, rows: int) -> None:
        """It can run for any number of tokens up to `rows`."""
        self.rows = rows
        self._tokens = np.array([rows], np.int64)
        self.tokens: int = self._tokens.ctypes.data  # the address of their number in this run
        self._launches: list[list[int]] = []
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

    @cached_property
    def table(self) -> npt.NDArray[np.int64]:
        return np.array(self._launches, np.int64)

    @cached_property
    def _address(self) -> int:
        return int(self.table.ctypes.data)

    def run(self, tokens: int) -> None:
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


def is_tracing() -> bool:
    return getattr(_tracing, "program", None) is not None


@contextmanager
def launching(tokens: int) -> Iterator[Program]:
    """The program that an operation adds its launches to."""
    if is_tracing():
        yield _tracing.program
    else:
        yield (program := Program(tokens))
        program.run(tokens)


class Traced:
    """Calls `layers` only to record them: at first, and when a step outgrows the buffers."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._program = Program(0)
        self._inputs: list[npt.NDArray[np.generic]] = []
        self._columns: npt.NDArray[np.int32] = np.zeros((FIELDS, 0), np.int32)
        self._blocks: npt.NDArray[np.int32] = np.zeros(0, np.int32)
        self._output = torch.empty(0)

    def __call__(self, batch: Batch, inputs: list[Tensor]) -> Tensor:
        tokens, packed = inputs[0].shape[0], batch.packed.numpy()
        columns, blocks = packed[: FIELDS * tokens], packed[FIELDS * tokens :]
        if tokens > self._program.rows or len(blocks) > len(self._blocks):
            self._record(inputs, max(len(self._blocks), 4 * len(blocks), 1 << 14))
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer[:tokens] = tensor.numpy()
        self._columns[:, :tokens], self._blocks[: len(blocks)] = columns.reshape(FIELDS, -1), blocks
        self._program.run(tokens)
        return self._output[:tokens]

    def _record(self, inputs: list[Tensor], blocks: int) -> None:
        rows = max(self._program.rows, -(-len(inputs[0]) // TRACED_ROWS) * TRACED_ROWS)
        buffers = [each.new_zeros(rows, *each.shape[1:]) for each in inputs]
        packed = np.zeros(FIELDS * rows + blocks, np.int32)
        self._inputs = [each.numpy() for each in buffers]
        self._columns = packed[: FIELDS * rows].reshape(FIELDS, rows)
        self._blocks = packed[FIELDS * rows :]
        _tracing.program = program = _TracedProgram(rows)
        try:
            self._output = self._layers(Batch.view(torch.from_numpy(packed), rows), buffers)
        finally:
            _tracing.program = None
        self._program = program


class Recorded:
    """One operation, recorded once and then run on other tensors of the same widths."""

    def __init__(
        self, rows: int, tensors: list[Tensor], record: Callable[[Program], object]
    ) -> None:
        """`record` must hand each of `tensors` to the kernels whole, if at all."""
        self._program = program = Program(rows)
        record(program)
        words = program.table.reshape(-1)
        self._words, self._places = words, [np.flatnonzero(words == x.data_ptr()) for x in tensors]

    def run(self, tokens: int, *addresses: int) -> None:
        for places, address in zip(self._places, addresses, strict=True):
            self._words[places] = address
        self._program.run(tokens)
