"""One step's tokens as a flat list, and where their keys, values and recurrent state live."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from colab_llm.kernels.blocks import NULL_BLOCK, Chunk, blocks_for

FIELDS = 11  # that `pack` writes for each token: those of `Batch`, in its order


class Span(NamedTuple):
    """A chunk's rows in the batch, as the host knows them."""

    row: int
    length: int
    position: int
    slot: int = 0
    lag: int = 0
    drafts: int = 0


class ImageRows(NamedTuple):
    rows: Tensor  # int64 [N]: those of the batch that hold an image's placeholder
    embeddings: Tensor  # float32 [N, 1 + layers that are added to, hidden size]
    rope_positions: Tensor  # [T, 3]: every token's time, row and column


@dataclass(frozen=True)
class Batch:
    """Each of the first FIELDS is int32 [T], and is 0 in rows that only pad a graph."""

    tokens: Tensor
    positions: Tensor
    remaining: Tensor  # tokens from this one to the end of its chunk, itself included
    leads: Tensor  # 1 + `Chunk.lag` for a chunk's first token, and 0 for its others
    tables: Tensor  # where the token's block table starts in `blocks`
    window_tables: Tensor  # the same for layers with a sliding window
    slots: Tensor
    drafts: Tensor
    long: Tensor
    rope_shifts: Tensor
    adapters: Tensor
    blocks: Tensor  # int32: the block tables, end to end
    packed: Tensor  # what all of those are views of
    spans: Sequence[Span]
    memo: dict[Hashable, Any] = field(default_factory=dict)  # indices that all layers share
    images: ImageRows | None = None
    # int32 [T]: how many later tokens of its chunk each one sees. None if no token sees any.
    ahead: Tensor | None = None
    window_ahead: Tensor | None = None  # the same for layers with a sliding window

    @classmethod
    def view(cls, packed: Tensor, rows: int, spans: Sequence[Span] = ()) -> "Batch":
        """A batch over the result of `pack`. A graph rereads the same memory at each replay."""
        columns: Any = packed[: FIELDS * rows].view(FIELDS, rows).unbind()
        return cls(*columns, blocks=packed[FIELDS * rows :], packed=packed, spans=spans)  # type: ignore[misc]

    @cached_property
    def windowed(self) -> "Batch":
        """As the layers with a sliding window see it."""
        return replace(self, tables=self.window_tables, ahead=self.window_ahead, memo={})


def pack(chunks: Sequence[Chunk], rows: int) -> tuple[npt.NDArray[np.int32], list[Span]]:
    """All of a step's input as one array, so that one copy takes it to the GPU.

    Rows past the last chunk are padding, which reads and writes the null block alone.
    """
    spans, entries, tables = list[Span](), list[tuple[int, ...]](), [[NULL_BLOCK]]
    row, table_end = 0, 1
    for chunk in chunks:
        length = len(chunk.tokens)
        count, table = blocks_for(chunk.position + length), table_end
        for blocks in filter(len, (chunk.blocks, chunk.window_blocks)):
            tables.append(blocks[:count])  # type: ignore[arg-type]
            table_end += count
        common = (
            table,
            table_end - count,
            chunk.slot,
            chunk.drafts,
            chunk.long,
            chunk.rope_shift,
            chunk.adapter,
        )
        entries += [
            (token, chunk.position + at, length - at, 0 if at else 1 + chunk.lag, *common)
            for at, token in enumerate(chunk.tokens)
        ]
        spans.append(Span(row, length, chunk.position, chunk.slot, chunk.lag, chunk.drafts))
        row += length
    entries += [(0,) * FIELDS] * (rows - row)
    columns = np.array(entries, np.int32).T.ravel()
    return np.concatenate([columns, *tables], dtype=np.int32), spans
