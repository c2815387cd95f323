"""A model whose decoder layers are our fused one."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from colab_llm.kernels.batch import Batch
from colab_llm.kernels.shapes import NormShape, Shape
from colab_llm.model.base import Cache, Model
from colab_llm.model.layers.attention import Step
from colab_llm.model.tree import logits_of


@dataclass(frozen=True, kw_only=True)
class FusedModel(Model):
    def hidden_states(self, batch: Batch, cache: Cache) -> Tensor:
        if self.longrope:
            self.longrope.long = batch.long
        attention = zip(self.attention, cache.layers, strict=True)
        hidden: Tensor = self.tree.model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            use_cache=False,
            step=Step(batch, attention, cache.states, self.kernels),
        )[0][0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return logits_of(self.tree, self.tree.model, hidden)

    def shapes(self) -> Iterator[Shape]:
        yield NormShape(self.tree.config.hidden_size, self.kernels.dtype)
        yield from self.attention
