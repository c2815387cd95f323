"""A loaded model: tokens and a cache in, hidden states and logits out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from colab_llm.kernels.backend import Kernels
from colab_llm.kernels.batch import Batch, Chunk, Span
from colab_llm.kernels.blocks import PAGE
from colab_llm.kernels.checks import AttentionShape
from colab_llm.kernels.kv_cache import row_length
from colab_llm.model.layers.attention import Step
from colab_llm.model.layers.longrope import LongRope
from colab_llm.model.layers.recurrent import cache_argument
from colab_llm.model.tree import Halves, layers_of

# What a model can be given on top of its cache, fastest first. With "all" it has none that works.
Takes = Literal["chunks", "tokens", "all"]


@dataclass(frozen=True)
class Cache:
    pages: list[Tensor]  # for each call of attention. Layers that share keys share a tensor
    states: dict[int, Any] = field(default_factory=dict)  # what pages do not hold, by slot
    _held: dict[int, set[int]] = field(default_factory=dict)  # each slot's pages

    def drop_stale(self, chunks: Sequence[Chunk]) -> None:
        """A sequence whose page another has taken is over. So the pages bound the states too."""
        for chunk in chunks:
            self._held[chunk.slot] = set(chunk.pages)
        stepping = {chunk.slot for chunk in chunks}
        taken = set().union(*(self._held[slot] for slot in stepping))
        for slot in self._held.keys() - stepping:
            if not self._held[slot].isdisjoint(taken):
                del self._held[slot], self.states[slot]


@dataclass(frozen=True, kw_only=True)
class Decoder:
    halves: Halves
    kernels: Kernels
    vocabulary: int
    tied: bool  # the head is the embedding
    longrope: LongRope | None
    attention: Sequence[AttentionShape] = ()  # the calls that go through pages, in order
    norms: Collection[int] = ()  # the sizes that our norm kernel is given
    cache_dtype: torch.dtype
    rewinds: bool = True  # the pages hold all of a sequence's state
    state_bytes: int = 0  # that a sequence has beside its pages, however short it is
    layers_show: bool = True  # each layer runs once a token, on a state that the head can read
    fused: bool = False  # the layers are ours, not transformers' own
    waits: str | None = None  # what in a step waits for the GPU, which rules out graphs

    @property
    def body(self) -> Any:
        return self.halves.body

    @cached_property
    def layers(self) -> nn.ModuleList:
        return layers_of(self.halves.tree)[1]

    @property
    def depth(self) -> int:
        """How many layers take a hidden state that the head can read: all, or none."""
        return len(self.layers) if self.layers_show else 0

    @property
    def embedding(self) -> Any:
        """A tensor, unless the table is packed."""
        return self.halves.tree.get_input_embeddings().weight

    @cached_property
    def device(self) -> torch.device:
        device: torch.device = self.embedding.device
        return device

    @property
    def page_bytes(self) -> int:
        return sum(layer.nbytes for layer in set(self.new_cache(1).pages))

    def new_cache(self, pages: int) -> Cache:
        """Uninitialised, so that on a CPU a page takes no memory until it is used."""
        layers: list[Tensor] = []
        for each in self.attention:
            shape = (pages, 2, each.kv_heads, PAGE, row_length(each.size, self.cache_dtype))
            if each.reuses is None:
                layers.append(torch.empty(shape, dtype=self.cache_dtype, device=self.device))
            else:
                layers.append(layers[each.reuses])
        return Cache(layers)

    def hidden_states(self, batch: Batch, cache: Cache) -> Tensor:
        """[T, hidden size], after the last norm."""
        if self.longrope:
            self.longrope.long = batch.long
        for span in batch.spans:
            if not (self.rewinds or span.position):
                cache.states[span.slot] = DynamicCache(config=self.halves.tree.config)
        attention = zip(self.attention, cache.pages, strict=True)
        hidden: Tensor = self.body(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            use_cache=False,
            step=Step(batch, attention, cache.states, self.kernels),
        )[0][0]
        return hidden


@dataclass
class _Past:
    tokens: Tensor  # int64 [position]
    cache: Any = None  # as the model returned it


@dataclass(frozen=True, kw_only=True)
class PlainDecoder(Decoder):
    """transformers' own attention and cache, a sequence at a time. Its pages only count tokens."""

    takes: Takes
    counts: bool  # it is given positions: some models need them, and some number their own way
    token_bytes: int = 1

    @property
    def page_bytes(self) -> int:
        return PAGE * self.token_bytes * 3 // 2  # growing a cache copies it, and scores need room

    def hidden_states(self, batch: Batch, cache: Cache) -> Tensor:
        return torch.cat([self._advance(span, batch, cache.states) for span in batch.spans])

    def _advance(self, span: Span, batch: Batch, states: dict[int, Any]) -> Tensor:
        tokens = batch.tokens[span.row : span.row + span.length].long()
        if self.longrope:
            self.longrope.long = batch.long[span.row, None]
        if not span.position:
            states[span.slot] = _Past(tokens[:0])
        past = states[span.slot]
        if self.takes == "all":
            past.tokens = torch.cat([past.tokens, tokens])
            hidden: Tensor = self.body(input_ids=past.tokens[None], use_cache=False)[0][0]
            return hidden[span.position :]
        pieces = tokens.split(1) if span.position and self.takes == "tokens" else [tokens]
        return torch.cat([self._continue(past, piece) for piece in pieces])

    def _continue(self, past: _Past, tokens: Tensor) -> Tensor:
        start, past.tokens = len(past.tokens), torch.cat([past.tokens, tokens])
        name = str(cache_argument(self.body))
        inputs = {"input_ids": tokens[None], "use_cache": True, name: past.cache}
        if self.counts:
            inputs["position_ids"] = torch.arange(start, len(past.tokens), device=self.device)[None]
        output = self.body(**inputs)
        past.cache = getattr(output, name)
        hidden: Tensor = output[0][0]
        return hidden
