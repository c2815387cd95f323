"""Small steps replayed from CUDA graphs, which spares the host some 300 launches each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from colab_llm.kernels.batch import FIELDS, Batch
from colab_llm.kernels.blocks import MAX_GRAPH_TOKENS, blocks_for
from colab_llm.model.base import Cache, Model

SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, MAX_GRAPH_TOKENS)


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


class CudaGraphs:
    def __init__(self, model: Model, cache: Cache, context: int) -> None:
        room = 1 + MAX_GRAPH_TOKENS * (FIELDS + 2 * blocks_for(context))
        self._input = torch.zeros(room, dtype=torch.int32, device=model.device)  # all padding
        recorder = Recorder()

        def record(rows: int) -> Callable[[], Tensor]:
            return recorder.record(
                lambda: model.hidden_states(Batch.view(self._input, rows), cache)
            )

        # The largest first, so that the others fit in the memory that it took.
        self._replays = {rows: record(rows) for rows in reversed(SIZES)}

    def replay(self, packed: Tensor, rows: int) -> Tensor:
        self._input[: len(packed)] = packed
        return self._replays[rows]()


def padded_size(tokens: int) -> int:
    """Of the smallest graph that holds them."""
    return next(size for size in SIZES if size >= tokens)
