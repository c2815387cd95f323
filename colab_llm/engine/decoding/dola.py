"""DoLa decoding (Chuang et al., arXiv 2309.03883): favour what the later layers have added."""

import math

import torch
from torch import Tensor

from colab_llm.generation import DolaLayers

PLAUSIBLE = 0.1  # of the likeliest token's probability
MOST_SPAN = 20  # layers that `low` or `high` covers in a deep model


def candidates(layers: DolaLayers, depth: int, tied: bool) -> tuple[int, ...]:
    """Every second layer of one half. Through a tied head, layer 0 would just echo its token."""
    if layers == "low":
        first = min(2, depth - 1) if tied else 0
        return tuple(range(first, min(depth // 2, MOST_SPAN), 2)) or (first,)
    if layers == "high":
        return tuple(range(max(depth // 2, depth - MOST_SPAN), depth, 2))
    return layers


def contrast(final: Tensor, early: Tensor, allowed: Tensor) -> Tensor:
    """Scores [vocabulary] from the last layer's logits and the candidates' [layers, vocabulary].

    `allowed` is `final` under any grammar's mask, so that some plausible token is always left.
    """
    # Peaked layers all lie within float32's rounding of the greatest divergence, ln 2.
    final, early = final.double().log_softmax(0), early.double().log_softmax(1)
    middle = torch.logaddexp(final, early) - math.log(2)
    divergence = (final.exp() * (final - middle) + early.exp() * (early - middle)).sum(1)
    scores = (final - early.index_select(0, divergence.argmax()[None])[0]).float()
    return scores.masked_fill(allowed < allowed.max() + math.log(PLAUSIBLE), -torch.inf)
