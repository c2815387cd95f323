"""Small steps replayed from CUDA graphs, which spares the host some 300 launches each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from colab_llm.kernels.batch import FIELDS, Batch
from colab_llm.kernels.blocks import FLAT_TOKENS, pages_for
from colab_llm.model.decoder import Cache, Decoder

SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, FLAT_TOKENS)


class Recorder:
    """All that touches CUDA. Its graphs share memory, so a result lasts until the next replay."""

    def __init__(self) -> None:
        self._pool: Any = torch.cuda.graph_pool_handle()

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        step()  # kernels compile and libraries start up here, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class Graphs:
    def __init__(self, decoder: Decoder, cache: Cache, context: int) -> None:
        room = 1 + FLAT_TOKENS * (FIELDS + pages_for(context))
        self._input = torch.zeros(room, dtype=torch.int32, device=decoder.device)  # all padding
        recorder = Recorder()

        def record(rows: int) -> Callable[[], Tensor]:
            return recorder.record(
                lambda: decoder.hidden_states(Batch.view(self._input, rows), cache)
            )

        # The largest first, so that the others fit in the memory that it took.
        self._replays = {rows: record(rows) for rows in reversed(SIZES)}

    def replay(self, packed: Tensor, rows: int) -> Tensor:
        self._input[: len(packed)] = packed
        return self._replays[rows]()


def rows_for(tokens: int) -> int:
    """Of the smallest graph that holds them."""
    return next(size for size in SIZES if size >= tokens)
