"""Runs a step's chunks through the model, by graph replay where it can."""

import numpy as np
from torch import Tensor

from colab_llm.engine.cuda_graphs import CudaGraphs, padded_size
from colab_llm.kernels.batch import Batch, pack
from colab_llm.kernels.blocks import MAX_GRAPH_TOKENS, CacheSize, Chunk
from colab_llm.kernels.image_rows import with_images
from colab_llm.kernels.transfer import send
from colab_llm.model.base import Model


class ModelRunner:
    """Without a prefix cache, a chunk starts at 0 or where its slot's last one ended."""

    def __init__(self, model: Model, size: CacheSize) -> None:
        self.model, self.cache = model, model.new_cache(size)
        self.device, self.block_bytes = model.device, model.block_bytes
        self.overlaps = False  # without graphs the host is the slower one, and nothing is gained
        self._graphs: CudaGraphs | None = None
        self._traced = model.traced(self.cache)

    def capture_graphs(self, context: int) -> None:
        self._graphs, self.overlaps = CudaGraphs(self.model, self.cache, context), True

    def hidden_states(
        self, chunks: list[Chunk], eager: bool = False, sampled: Tensor | None = None
    ) -> Tensor:
        """[T, hidden size] after the last norm, valid until the next call.

        `sampled` is on the device, and takes the place of the chunks' tokens.
        """
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        has_images = any(chunk.images for chunk in chunks)
        graphs = None if eager or has_images or tokens > MAX_GRAPH_TOKENS else self._graphs
        rows = padded_size(tokens) if graphs else tokens
        on_host, spans = pack(chunks, rows)
        packed = send(on_host, np.int32, self.device)
        if sampled is not None:
            Batch.view(packed, rows).tokens[:tokens] = sampled
        if graphs:
            return graphs.replay(packed, rows)[:tokens]
        if not self.model.supports_prefix_cache:
            self.cache.drop_stale(chunks)
        batch = Batch.view(packed, rows, spans)
        if has_images:
            return self.model.hidden_states(with_images(batch, chunks), self.cache)
        return self.model.hidden_states(batch, self.cache) if eager else self._traced(batch)

    def copy_states(self, copies: list[tuple[int, int]]) -> None:
        """From slot to slot, in order."""
        for source, target in copies:
            assert self.cache.recurrent is not None
            self.cache.recurrent[target] = self.cache.recurrent[source]

    def logits(self, hidden: Tensor, rows: list[int] | None = None) -> Tensor:
        """float32 [T, vocabulary], or those of some `rows`, which rise."""
        if rows is not None and len(rows) < hidden.shape[0]:
            hidden = hidden[send(rows, np.int64, hidden.device)]
        logits, vocabulary = self.model.logits(hidden), self.model.vocabulary
        return logits if logits.shape[1] == vocabulary else logits[:, :vocabulary].contiguous()
