"""DoLa decoding (Chuang et al., arXiv 2309.03883): favour what the later layers have added."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.step import Row
from colab_llm.generation import DolaLayers
from colab_llm.kernels.blocks import Chunk
from colab_llm.kernels.transfer import send

PLAUSIBLE = 0.1  # of the likeliest token's probability
MOST_SPAN = 20  # layers that `low` or `high` covers in a deep model


class DoLa:
    """A step with DoLa in it runs without a graph, and keeps the inputs of some layers."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._early: dict[int, Tensor] = {}  # by sequence: [its candidate layers, hidden size]

    def is_needed(self, rows: list[Row]) -> bool:
        return any(map(_is_contrasted, rows))

    def hidden_states(self, chunks: list[Chunk], rows: list[Row]) -> Tensor:
        model, rows = self._runner.model, list(filter(_is_contrasted, rows))
        own = [candidates(row.sequence.job.dola_layers, model.depth, model.tied) for row in rows]
        layers = sorted(set().union(*own))
        hidden, early = layer_inputs(self._runner, chunks, layers, [row.last for row in rows])
        for index, row in enumerate(rows):
            places = send([layers.index(layer) for layer in own[index]], np.int64, early.device)
            self._early[row.sequence.id] = early[places, index]
        return hidden

    @contextmanager
    def contrasting(self, logits: Tensor, rows: list[Row]) -> Iterator[None]:
        """Masks may be applied within. DoLa's rows of `logits` then become its scores."""
        unmasked, place = {}, 0
        for row in rows:
            if row.sequence.id in self._early:
                unmasked[place] = logits[place].clone(), self._early.pop(row.sequence.id)
            place += len(row.drafts) + 1
        yield
        for place, (final, early) in unmasked.items():
            logits[place] = contrast(final, self._runner.logits(early), logits[place])


def _is_contrasted(row: Row) -> bool:
    job = row.sequence.job
    return bool(job.dola_layers) and row.reaches_end and job.max_tokens > 0


def layer_inputs(
    runner: ModelRunner, chunks: list[Chunk], layers: Sequence[int], rows: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The step's hidden states, and the input of each of `layers`: [layers, rows, hidden size].

    `rows` rise. All of a prompt's chunk, for every layer, would take a gigabyte.
    """
    kept: dict[int, list[Tensor]] = {index: [] for index in layers}
    passed = dict.fromkeys(layers, 0)  # some models call a layer once for each sequence

    def keep(index: int, given: Tensor) -> None:
        given = given.flatten(0, -2)
        start, passed[index] = passed[index], passed[index] + len(given)
        own = [row - start for row in rows if start <= row < passed[index]]
        kept[index].append(given[send(own, np.int64, runner.device)])

    with runner.model.watching(layers, keep):
        hidden = runner.hidden_states(chunks, eager=True)
    return hidden, torch.stack([torch.cat(kept[index]) for index in layers])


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
