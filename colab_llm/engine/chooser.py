"""From a step's hidden states to tokens and scores, under each job's grammar and DoLa layers."""

import math
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from colab_llm.engine.decoding import dola
from colab_llm.engine.decoding.beams import Option
from colab_llm.engine.messages import Lexicon, Output, Score
from colab_llm.engine.model_runner import Runner
from colab_llm.engine.sampling.grammars import Grammars
from colab_llm.engine.sampling.penalties import penalize
from colab_llm.engine.sampling.sampler import Meanwhile, Sampler, score
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.transfer import send
from colab_llm.kernels.batch import Chunk
from colab_llm.kernels.blocks import FLAT_TOKENS


class Row(NamedTuple):
    """A sequence that is due a token."""

    sequence: Sequence
    at: int  # the row of its last token. Those of its guesses follow
    guesses: list[int]


class Chooser:
    def __init__(self, runner: Runner, sampler: Sampler) -> None:
        self._runner, self._sampler = runner, sampler
        self._early: tuple[list[int], list[int], Tensor]  # layers, rows, this step's inputs there
        self.grammars: Grammars

    def learn(self, lexicon: Lexicon) -> None:
        width = self._runner.decoder.embedding.shape[1]
        self.grammars = Grammars(lexicon, self._runner.device, width)

    def run(self, chunks: list[Chunk], due: dict[Sequence, int]) -> Tensor:
        """The hidden states. It keeps earlier layers' too, at the rows of those `due` a token."""
        layers = sorted({at for s in due if s.job.dola_layers for at in self._candidates(s)})
        if not layers:
            return self._runner.hidden_states(chunks)
        rows = list(due.values())
        hidden, early = self._runner.layer_states(chunks, layers, rows)
        self._early = layers, rows, early
        return hidden

    def choose(
        self, hidden: Tensor, due: list[Row], meanwhile: Meanwhile | None
    ) -> list[list[tuple[int, Score | None]]]:
        """For each sequence its next token, and the one after each guess were that right."""
        if not due:
            return []
        rows, histories = list[int](), list[Sequence]()
        for sequence, at, guesses in due:
            rows += range(at, at + len(guesses) + 1)
            histories.append(sequence)
            histories += (sequence.followed_by(guesses[: n + 1]) for n in range(len(guesses)))
        logits = self._logits(hidden, rows)
        best = [history.job.logprobs for history in histories]
        logprobs = logits.log_softmax(1) if any(count is not None for count in best) else None
        self._reshape(logits, due)
        tokens = self._sampler.sample(logits, histories, meanwhile)
        scores: list[Score | None] = [None] * len(tokens)
        if logprobs is not None:
            known = score(logprobs, [max(token, 0) for token in tokens], [n or 0 for n in best])
            scores = [None if n is None else each for n, each in zip(best, known, strict=True)]
        chosen = zip(tokens, scores, strict=True)
        return [list(islice(chosen, len(row.guesses) + 1)) for row in due]

    def options(self, hidden: Tensor, beams: list[Row], width: int) -> list[list[Option]]:
        """Each beam's best next tokens: none where its numbers have overflowed."""
        logprobs = self._logits(hidden, [row.at for row in beams]).log_softmax(1)
        penalized = logprobs.clone()
        penalize(penalized, [row.sequence for row in beams])
        values, tokens = penalized.topk(min(width, logprobs.shape[1]))
        tops = score(logprobs, [0] * len(beams), [row.sequence.job.logprobs or 0 for row in beams])
        columns = tokens.tolist(), values.tolist(), logprobs.gather(1, tokens).tolist()
        return [
            [
                Option(token, value, Score(logprob, top.best))
                for token, value, logprob in zip(*row, strict=True)
                if math.isfinite(value)
            ]
            for top, *row in zip(tops, *columns, strict=True)
        ]

    def score_prompt(self, sequence: Sequence, hidden: Tensor) -> Output:
        """A few rows at a time: a long prompt's logits would not fit at once."""
        job, scores = sequence.job, []
        hidden = hidden[sequence.scored - sequence.computed :][: sequence.unscored]
        for start in range(0, len(hidden), FLAT_TOKENS):
            logprobs = self._runner.logits(hidden[start:][:FLAT_TOKENS]).log_softmax(1)
            targets = list(job.prompt[sequence.scored + 1 : sequence.scored + 1 + len(logprobs)])
            scores += score(logprobs, targets, [job.logprobs or 0] * len(targets))
            sequence.scored += len(targets)
        if not all(math.isfinite(each.logprob) for each in scores):
            return Output(job.id, None, finish="overflow")
        return Output(job.id, None, prompt_scores=scores)

    def _logits(self, hidden: Tensor, rows: list[int]) -> Tensor:
        if len(rows) < len(hidden):
            hidden = hidden[send(rows, np.int64, hidden.device)]
        return self._runner.logits(hidden)

    def _reshape(self, logits: Tensor, due: list[Row]) -> None:
        """In place. On a GPU the masks are worked out while the step is still running."""
        masks: list[bytes | None] = []
        contrasted = []
        for sequence, at, guesses in due:
            if sequence.job.dola_layers:
                contrasted.append((len(masks), logits[len(masks)].clone(), sequence, at))
            if sequence.matcher:
                masks += self.grammars.masks(sequence.matcher, sequence, guesses)
            else:
                masks += [None] * (len(guesses) + 1)
        if any(masks):
            self.grammars.restrict(logits, masks)
        for row, final, sequence, at in contrasted:
            layers, rows, states = self._early
            own = states[
                [layers.index(layer) for layer in self._candidates(sequence)], rows.index(at)
            ]
            logits[row] = dola.contrast(final, self._runner.logits(own), logits[row])

    def _candidates(self, sequence: Sequence) -> tuple[int, ...]:
        return dola.candidates(sequence.job.dola_layers, self._runner.depth, self._runner.tied)
