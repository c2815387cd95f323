"""transformers' own layers in a batch, with our paged attention, linear layers and norms inside."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from colab_llm.kernels.batch import Batch
from colab_llm.kernels.shapes import NormShape, Shape
from colab_llm.model.base import Cache, Model
from colab_llm.model.layers.attention import Step
from colab_llm.model.tree import logits_of


@dataclass(frozen=True, kw_only=True)
class TransformersModel(Model):
    """A model that transformers' own code runs."""

    backbone: Any  # the tree up to its last norm, or all of it where it cannot be cut there
    norms: Collection[int] = ()  # the sizes that our norm kernel is given
    layers_are_readable: bool = True  # each runs once a token, on a state that the head can read
    sequence_bytes: int = 0

    def logits(self, hidden: Tensor) -> Tensor:
        return logits_of(self.tree, self.backbone, hidden)

    def shapes(self) -> Iterator[Shape]:
        yield from (NormShape(size, torch.float32) for size in self.norms)
        yield from (replace(shape, reuses=None) for shape in self.attention)

    @property
    def state_bytes(self) -> int:
        return self.sequence_bytes

    @property
    def depth(self) -> int:
        return len(self.layers) if self.layers_are_readable else 0


@dataclass(frozen=True, kw_only=True)
class PagedModel(TransformersModel):
    is_hybrid: bool = False  # some layers keep a recurrent state, in transformers' own cache
    waits_for: str | None = None

    @property
    def supports_prefix_cache(self) -> bool:
        return not self.is_hybrid

    @property
    def no_graphs_reason(self) -> str | None:
        return "its recurrent layers keep state" if self.is_hybrid else self.waits_for

    def notes(self) -> Iterator[str]:
        yield "This model's layers differ from the fused one, so they run unfused and slower."
        yield from super().notes()

    def hidden_states(self, batch: Batch, cache: Cache) -> Tensor:
        self.select_adapters(batch.adapters)
        if self.longrope:
            self.longrope.long = batch.long
        for span in batch.spans:
            if self.is_hybrid and not span.position:
                cache.states[span.slot] = DynamicCache(config=self.tree.config)
        attention = zip(self.attention, cache.layers, strict=True)
        inputs = {"input_ids": batch.tokens[None]}
        if batch.images:
            x = self.tree.get_input_embeddings()(batch.tokens)
            x[batch.images.rows] = batch.images.embeddings[:, 0]
            inputs = {"inputs_embeds": x[None]}
        hidden: Tensor = self.backbone(
            **inputs,
            position_ids=batch.positions[None],
            use_cache=False,
            step=Step(batch, attention, cache.states, self.kernels),
        )[0][0]
        return hidden
