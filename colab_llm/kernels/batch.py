"""One step's tokens as a flat list, and where their keys and values live.

A layer's cache is [blocks, 2 (keys, values), KV heads, BLOCK_SIZE, head size].
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from colab_llm.kernels.blocks import NULL_BLOCK, Chunk, blocks_for

FIELDS = 4  # that `pack` writes for each token


class Span(NamedTuple):
    row: int
    length: int
    position: int
    slot: int = 0


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # int32 [T]
    positions: Tensor  # int32 [T]
    tables: Tensor  # int32 [T]: where each token's sequence starts in `blocks`
    long: Tensor  # int32 [T]: `Chunk.long`
    blocks: Tensor  # int32: the sequences' blocks, end to end
    spans: Sequence[Span]  # the chunks, as the host knows them
    memo: dict[Hashable, Any] = field(default_factory=dict)  # indices that all layers share

    @classmethod
    def view(cls, packed: Tensor, rows: int, spans: Sequence[Span] = ()) -> "Batch":
        """A batch over the result of `pack`. A CUDA graph rereads the same memory each replay."""
        tokens, positions, tables, long = packed[: FIELDS * rows].view(FIELDS, rows)
        return cls(tokens, positions, tables, long, packed[FIELDS * rows :], spans)


def pack(chunks: Sequence[Chunk], rows: int) -> tuple[npt.NDArray[np.int32], list[Span]]:
    """All of a step's input as one array, so that one copy takes it to the GPU.

    Rows past the last chunk are padding, which reads and writes the null block alone.
    """
    counts = [blocks_for(chunk.position + len(chunk.tokens)) for chunk in chunks]
    packed = np.zeros(FIELDS * rows + 1 + sum(counts), np.int32)
    tokens, positions, tables, long = packed[: FIELDS * rows].reshape(FIELDS, rows)
    blocks = packed[FIELDS * rows :]
    blocks[0] = NULL_BLOCK
    spans, row, table = [], 0, 1
    for chunk, count in zip(chunks, counts, strict=True):
        length = len(chunk.tokens)
        tokens[row : row + length] = chunk.tokens
        positions[row : row + length] = np.arange(chunk.position, chunk.position + length)
        tables[row : row + length] = table
        long[row : row + length] = chunk.long
        blocks[table : table + count] = chunk.blocks[:count]
        spans.append(Span(row, length, chunk.position, chunk.slot))
        row, table = row + length, table + count
    return packed, spans
