"""Sampling's filters over whole rows of logits, with no sort. Each sets the rest to -inf.

A setting is a column [rows, 1]. Tokens that tie with the last one kept are kept too.
"""

import torch
from torch import Tensor

_DIGITS = ((20, 11), (10, 10), (0, 10))  # shift and width, over a float32's bits but its sign
_UNIT = 2.0**44  # of probability. Integers add up alike in any order, and floats on a GPU do not


def top_k(logits: Tensor, count: Tensor) -> Tensor:
    ones = torch.ones_like(logits, dtype=torch.int64)
    return _keep(logits, _within(logits.amax(1, keepdim=True) - logits, ones, count.long()))


def top_p(logits: Tensor, mass: Tensor) -> Tensor:
    return _keep_mass(logits, logits.amax(1, keepdim=True) - logits, logits.softmax(1), mass)


def min_p(logits: Tensor, share: Tensor) -> Tensor:
    return _keep(logits, logits >= logits.amax(1, keepdim=True) + share.log())


def typical(logits: Tensor, mass: Tensor) -> Tensor:
    logprobs = logits.log_softmax(1)
    probabilities = logprobs.exp()
    entropy = -(probabilities * logprobs).nansum(1, keepdim=True)
    return _keep_mass(logits, logprobs + entropy, probabilities, mass.masked_fill(mass == 0, 1))


def _keep(logits: Tensor, kept: Tensor) -> Tensor:
    return logits.where(kept, -torch.inf)


def _keep_mass(logits: Tensor, distances: Tensor, probabilities: Tensor, mass: Tensor) -> Tensor:
    weights = (probabilities * _UNIT).long()
    wanted = (mass * weights.sum(1, keepdim=True)).long().clamp(min=1)
    return _keep(logits, _within(distances, weights, wanted) | (mass >= 1))


def _within(distances: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
    """The entries nearest to 0 whose weights first add up to `wanted`.

    Positive floats are in the order of their bits, so the bound is found a digit at a time.
    """
    bits = distances.abs().view(torch.int32)
    bound = torch.zeros_like(wanted)
    for shift, width in _DIGITS:
        digits = ((bits >> shift) & ((1 << width) - 1)).long()
        totals = weights.new_zeros(len(bits), 1 << width).scatter_add_(1, digits, weights)
        short = totals.cumsum(1) < wanted
        digit = short.sum(1, keepdim=True).clamp(max=(1 << width) - 1)
        wanted = wanted - (totals * short).sum(1, keepdim=True)
        bound |= digit << shift
        if shift:
            weights = weights * (digits == digit)
    return bits <= bound.int()
