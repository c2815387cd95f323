"""A mixture of experts as one layer: what it computes, and from what."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from colab_llm.kernels.linear import Projection
from colab_llm.kernels.shapes import Shape


class Expert(NamedTuple):
    """An MLP. Its first matrix may be stored in parts, and has the gate's rows first."""

    gate_up: Sequence[Projection]
    down: Projection


@dataclass(frozen=True)
class Routing:
    """The `top_k` experts by score plus `bias` are mixed by their scores times `scale`."""

    top_k: int
    normalize: bool  # the chosen scores are first divided by their sum
    sigmoid: bool  # of each logit gives its score. Else it is their softmax
    bias: Tensor  # float32 [experts]
    scale: Tensor  # float32 [experts]


class ExpertLayer(nn.Module):
    waits_for_device = False  # to learn which experts were chosen, which rules out graphs

    def mix(
        self, x: Tensor, logits: Tensor, residual: Tensor | None, shared: Tensor | None = None
    ) -> Tensor:
        """float32 [T, hidden size]: the chosen experts' mixed outputs, plus `residual`.

        `logits` is the router's [T, experts]. With the output of a `shared` expert it has one more
        column, whose sigmoid weighs that.
        """
        raise NotImplementedError

    def mix_wide(
        self, x: Tensor, logits: Tensor, residual: Tensor | None, shared: Tensor | None = None
    ) -> Tensor:
        """The same, where the experts' inner values might overflow float16."""
        return self.mix(x.float(), logits, residual, shared)

    def shapes(self, wide: bool = False) -> Iterator[Shape]:
        """What it asks of kernels that have a self-test."""
        raise NotImplementedError
