"""A loaded model: tokens and a cache in, hidden states and logits out.

There are three ways to run one, fastest first: `fused.py`, `paged.py` and `sequential.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from colab_llm.kernels.backend import KernelBackend
from colab_llm.kernels.batch import Batch
from colab_llm.kernels.blocks import CacheSize, Chunk
from colab_llm.kernels.low_rank import AdapterSelection
from colab_llm.kernels.reference.linear import slow_note
from colab_llm.kernels.shapes import AttentionShape, RecurrentShape, Shape
from colab_llm.model.layers.longrope import LongRope
from colab_llm.model.tree import layers_of, watch_inputs


@dataclass(frozen=True)
class Cache:
    layers: list[Tensor]  # for each call of attention. Layers that share keys share a tensor
    recurrent: Tensor | None = None  # float32 [slots, recurrent layers, state values]
    states: dict[int, Any] = field(default_factory=dict)  # what blocks do not hold, by slot
    _held: dict[int, set[int]] = field(default_factory=dict)  # each slot's blocks

    @cached_property
    def recurrent_layers(self) -> Sequence[Tensor]:
        return () if self.recurrent is None else self.recurrent.unbind(1)

    def drop_stale(self, chunks: Sequence[Chunk]) -> None:
        """A sequence whose block another has taken is over. So the blocks bound the states too."""
        for chunk in chunks:
            self._held[chunk.slot] = set(chunk.blocks)
        stepping = {chunk.slot for chunk in chunks}
        taken = set().union(*(self._held[slot] for slot in stepping))
        for slot in self._held.keys() - stepping:
            if not self._held[slot].isdisjoint(taken):
                del self._held[slot], self.states[slot]


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    tree: Any  # transformers' modules, with ours swapped in
    kernels: KernelBackend
    vocabulary: int
    tied: bool  # the LM head is the embedding
    longrope: LongRope | None
    attention: Sequence[AttentionShape] = ()  # the calls that go through blocks, in order
    recurrent: Sequence[RecurrentShape] = ()  # the layers that keep their state in our slots
    selection: AdapterSelection | None = None  # where adapters are served beside the base

    @abstractmethod
    def hidden_states(self, batch: Batch, cache: Cache) -> Tensor:
        """[T, hidden size], after the last norm."""

    def select_adapters(self, adapters: Tensor) -> None:
        """For the tokens that its layers are given next."""
        if self.selection:
            self.selection.use(adapters)

    def traced(self, cache: Cache) -> Callable[[Batch], Tensor]:
        """`hidden_states` on one cache, perhaps faster. It calls no hooks of the layers."""
        return partial(self.hidden_states, cache=cache)

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [T, vocabulary], perhaps with padding columns."""

    @abstractmethod
    def shapes(self) -> Iterator[Shape]:
        """What it asks of the kernels, beyond the linear layers that were tested as it loaded."""

    @property
    def supports_prefix_cache(self) -> bool:
        """Whether a sequence can go on from an earlier position, as speculation needs too."""
        return True

    @property
    def no_graphs_reason(self) -> str | None:
        """What in a step waits for the GPU, which rules out CUDA graphs."""
        return None

    @property
    def state_bytes(self) -> int:
        """What a sequence holds beside its blocks, however short it is."""
        return 4 * sum(shape.state_values for shape in self.recurrent)

    @property
    def depth(self) -> int:
        """How many layers take a hidden state that the LM head can read: all, or none."""
        return len(self.layers)

    def prefill_chunk(self, wanted: int) -> int:
        return wanted

    def notes(self) -> Iterator[str]:
        """For the owner: what makes this model slower than it might be."""
        if note := slow_note(self.tree):
            yield note

    @cached_property
    def layers(self) -> nn.ModuleList:
        return layers_of(self.tree)[1]

    @property
    def embedding(self) -> Any:
        """A tensor, unless the table is packed."""
        return self.tree.get_input_embeddings().weight

    @cached_property
    def device(self) -> torch.device:
        device: torch.device = self.embedding.device
        return device

    @property
    def window(self) -> int | None:
        """The widest of its sliding windows."""
        return max(filter(None, (shape.window for shape in self.attention)), default=None)

    @property
    def block_bytes(self) -> int:
        """Of a block in every layer."""
        return sum(layer.nbytes for layer in set(self.new_cache(CacheSize(1, slots=0)).layers))

    @property
    def window_block_bytes(self) -> int:
        """The share of `block_bytes` that is in layers with a sliding window."""
        return sum(layer.nbytes for layer in set(self.new_cache(CacheSize(0, 1, 0)).layers))

    def new_cache(self, size: CacheSize) -> Cache:
        layers: list[Tensor] = []
        for shape in self.attention:
            blocks = size.window_blocks if shape.window and size.window_blocks else size.blocks
            if shape.reuses is None:
                layers.append(self.kernels.new_cache(shape, blocks, self.device))
            else:
                layers.append(layers[shape.reuses])
        if not self.recurrent:
            return Cache(layers)
        values = self.recurrent[0].state_values
        return Cache(
            layers, torch.empty(size.slots, len(self.recurrent), values, device=self.device)
        )

    def watching(
        self, layers: Iterable[int], see: Callable[[int, Tensor], None]
    ) -> AbstractContextManager[None]:
        """Within it, `see` is shown the input of some layers."""
        return watch_inputs(self.layers, layers, see)
