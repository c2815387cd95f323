"""Changes to logits that depend on a sequence's history or on its request."""

from functools import partial

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from colab_llm.engine.sequence import Sequence
from colab_llm.kernels.transfer import send

_Entries = tuple[npt.NDArray[np.int64], npt.NDArray[np.float64]]  # places in the logits, values
_SUPPRESSED = -1e9  # finite, so that a grammar which allows no other token still has one


def penalize(logits: Tensor, sequences: list[Sequence]) -> None:
    """Apply all rows' penalties and biases in place, with one scatter for each kind."""
    factors: list[_Entries] = []
    shifts: list[_Entries] = []
    for row, sequence in enumerate(sequences):
        sampling, start = sequence.job.sampling, row * logits.shape[1]
        if sampling.repetition_penalty != 1:
            tokens, factor = _repetition(sequence)
            factors.append((start + tokens, factor))
        if sampling.presence_penalty or sampling.frequency_penalty:
            output = np.array(sequence.tokens[len(sequence.job.prompt) :], np.int64)
            tokens, counts = np.unique(output, return_counts=True)
            cost = sampling.presence_penalty + sampling.frequency_penalty * counts.astype(float)
            shifts.append((start + tokens, -cost))
        if bias := sampling.logit_bias:
            shifts.append((start + np.array(list(bias)), np.array(list(bias.values()), float)))
        banned = sampling.suppress_tokens
        if not sequence.generated:
            banned += sampling.begin_suppress_tokens
        if banned:
            tokens = np.array([token for token in banned if 0 <= token < logits.shape[1]], np.int64)
            shifts.append((start + tokens, np.full(len(tokens), _SUPPRESSED)))
    flat, join = logits.view(-1), partial(_join, device=logits.device)
    if factors:
        places, factor_of = join(factors)
        seen = flat[places]
        flat[places] = torch.where(seen > 0, seen / factor_of, seen * factor_of)
    if shifts:
        flat.index_add_(0, *join(shifts))


def _repetition(sequence: Sequence) -> _Entries:
    """Each recent token once, with the penalty for its latest use, as ExLlama defines it."""
    sampling = sequence.job.sampling
    sustain, decay = sampling.repetition_sustain, sampling.repetition_decay
    if sustain < 0:
        sustain = len(sequence.tokens)
    recent = sequence.tokens[max(0, len(sequence.tokens) - sustain - decay) :]
    tokens, age = np.unique(np.array(recent, np.int64)[::-1], return_index=True)
    strength = np.minimum(1, 1 - (age - sustain) / max(decay, 1))
    return tokens, 1 + (sampling.repetition_penalty - 1) * strength


def _join(entries: list[_Entries], device: torch.device) -> tuple[Tensor, Tensor]:
    places, values = map(np.concatenate, zip(*entries, strict=True))
    return send(places, np.int64, device), send(values, np.float32, device)
