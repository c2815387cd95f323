"""transformers' own attention and cache, a sequence at a time. Blocks then only count tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from colab_llm.kernels.batch import Batch, Span
from colab_llm.kernels.blocks import BLOCK_SIZE
from colab_llm.model.base import Cache
from colab_llm.model.layers.recurrent import cache_argument
from colab_llm.model.paged import TransformersModel

# What a model can be given on top of its cache, fastest first. With "all" it has none that works.
Takes = Literal["chunks", "tokens", "all"]
PREFILL_CHUNK = 256  # transformers' own attention holds the scores of all these tokens


@dataclass
class _Past:
    tokens: Tensor  # int64 [position]
    cache: Any = None  # as the model returned it


@dataclass(frozen=True, kw_only=True)
class SequentialModel(TransformersModel):
    reason: str  # why it cannot be paged
    takes: Takes
    takes_positions: bool  # some models need them, and some number their own way
    token_bytes: int = 1

    @property
    def supports_prefix_cache(self) -> bool:
        return False

    @property
    def no_graphs_reason(self) -> str:
        return self.reason

    @property
    def block_bytes(self) -> int:
        """Growing a cache copies it, and scores need room."""
        return BLOCK_SIZE * self.token_bytes * 3 // 2

    def prefill_chunk(self, wanted: int) -> int:
        return min(wanted, PREFILL_CHUNK)

    def notes(self) -> Iterator[str]:
        yield f"This model runs a sequence at a time, which is slower: {self.reason}."
        if self.takes == "all":
            yield "Its cache did not work, so each token computes the whole text again."
        yield from super().notes()

    def hidden_states(self, batch: Batch, cache: Cache) -> Tensor:
        return torch.cat([self._advance(span, batch, cache.states) for span in batch.spans])

    def _advance(self, span: Span, batch: Batch, states: dict[int, Any]) -> Tensor:
        tokens = batch.tokens[span.row : span.row + span.length].long()
        self.select_adapters(batch.adapters[span.row, None])
        if self.longrope:
            self.longrope.long = batch.long[span.row, None]
        if not span.position:
            states[span.slot] = _Past(tokens[:0])
        past = states[span.slot]
        if self.takes == "all":
            past.tokens = torch.cat([past.tokens, tokens])
            hidden: Tensor = self.backbone(input_ids=past.tokens[None], use_cache=False)[0][0]
            return hidden[span.position :]
        pieces = tokens.split(1) if span.position and self.takes == "tokens" else [tokens]
        return torch.cat([self._continue(past, piece) for piece in pieces])

    def _continue(self, past: _Past, tokens: Tensor) -> Tensor:
        start, past.tokens = len(past.tokens), torch.cat([past.tokens, tokens])
        name = str(cache_argument(self.backbone))
        inputs = {"input_ids": tokens[None], "use_cache": True, name: past.cache}
        if self.takes_positions:
            inputs["position_ids"] = torch.arange(start, len(past.tokens), device=self.device)[None]
        output = self.backbone(**inputs)
        past.cache = getattr(output, name)
        hidden: Tensor = output[0][0]
        return hidden
