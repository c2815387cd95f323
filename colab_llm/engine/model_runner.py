"""Runs a step's chunks through the model, by graph replay where it can."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from colab_llm.engine.graphs import Graphs, rows_for
from colab_llm.engine.transfer import send
from colab_llm.kernels.batch import Batch, Chunk, pack
from colab_llm.kernels.blocks import FLAT_TOKENS
from colab_llm.model.decoder import Decoder
from colab_llm.model.tree import watch_inputs


class Runner:
    """Unless its decoder rewinds, a chunk starts at 0 or where its slot's last one ended."""

    def __init__(self, decoder: Decoder, pages: int) -> None:
        self.decoder, self.cache = decoder, decoder.new_cache(pages)
        self.device, self.page_bytes = decoder.device, decoder.page_bytes
        self.depth, self.tied = decoder.depth, decoder.tied  # for DoLa
        self.runs_ahead = False  # without graphs the host is the slower one, and nothing is gained
        self._graphs: Graphs | None = None

    def record_graphs(self, context: int) -> None:
        self._graphs, self.runs_ahead = Graphs(self.decoder, self.cache, context), True

    def hidden_states(
        self, chunks: list[Chunk], eager: bool = False, drawn: Tensor | None = None
    ) -> Tensor:
        """[T, hidden size] after the last norm, valid until the next call.

        `drawn` is on the device, and takes the place of the chunks' tokens.
        """
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        graphs = None if eager or tokens > FLAT_TOKENS else self._graphs
        rows = rows_for(tokens) if graphs else tokens
        on_host, spans = pack(chunks, rows)
        packed = send(on_host, np.int32, self.device)
        if drawn is not None:
            Batch.view(packed, rows).tokens[:tokens] = drawn
        if graphs:
            return graphs.replay(packed, rows)[:tokens]
        if not self.decoder.rewinds:
            self.cache.drop_stale(chunks)
        return self.decoder.hidden_states(Batch.view(packed, rows, spans), self.cache)

    def layer_states(
        self, chunks: list[Chunk], layers: Sequence[int], rows: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """`hidden_states`, and the input of each of `layers`: [layers, rows, hidden size].

        `rows` rise. All of a prompt's chunk, for every layer, would take a gigabyte.
        """
        kept: dict[int, list[Tensor]] = {index: [] for index in layers}
        passed = dict.fromkeys(layers, 0)  # some decoders call a layer once for each sequence

        def keep(index: int, given: Tensor) -> None:
            start, passed[index] = passed[index], passed[index] + given.shape[1]
            own = [row - start for row in rows if start <= row < passed[index]]
            kept[index].append(given[0, send(own, np.int64, self.device)])

        with watch_inputs(self.decoder.layers, layers, keep):
            hidden = self.hidden_states(chunks, eager=True)
        return hidden, torch.stack([torch.cat(kept[index]) for index in layers])

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [T, vocabulary]."""
        return self.decoder.halves.logits(hidden)[:, : self.decoder.vocabulary].contiguous()
