"""Beam search, as transformers does it with a length penalty of 1 and no early stopping.

Each beam is a sequence that lives for one token. The prefix cache spares it all but its last block.
"""

import math
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from torch import Tensor

from colab_llm.engine.messages import Job, Output, Score
from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.sampling.logprobs import score
from colab_llm.engine.sampling.penalties import penalize
from colab_llm.engine.scheduler import Scheduler
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.step import Forward, Row
from colab_llm.generation import FinishReason


class Continuation(NamedTuple):
    token: int
    value: float  # its log probability after penalties
    score: Score  # what the request is told


class _Hypothesis(NamedTuple):
    total: float
    steps: tuple[Continuation, ...]

    @property
    def mean(self) -> float:
        return self.total / len(self.steps)


class BeamSearches:
    """The searches under way, whose beams the scheduler takes for ordinary sequences."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = runner, scheduler
        self._searches: dict[int, Search] = {}  # by job
        self._beam_numbers = count(-1, -1)

    def start(self, job: Job) -> None:
        search = self._searches[job.id] = Search(job, self._beam_numbers)
        for beam, _ in search.beams.values():
            self._scheduler.add(beam)

    def cancel(self, job: int) -> None:
        if search := self._searches.pop(job, None):
            for number in search.beams:
                self._scheduler.remove(number)

    def advance(self, forward: Forward) -> list[Output]:
        """Replace each beam that the step has finished by its children."""
        rows = [row for row in forward.rows if row.reaches_end and row.sequence.job.beams > 1]
        if not rows:
            return []
        outputs: list[Output] = []
        for row, options in zip(rows, self._options(forward.hidden, rows), strict=True):
            outputs += self._grow(row.sequence, options)
        return outputs

    def _options(self, hidden: Tensor, rows: list[Row]) -> list[list[Continuation]]:
        """Each beam's best next tokens: none where its numbers have overflowed."""
        beams = [row.sequence for row in rows]
        width = max(self._searches[beam.job.id].width for beam in beams)
        logprobs = self._runner.logits(hidden, [row.last for row in rows]).log_softmax(1)
        penalized = logprobs.clone()
        penalize(penalized, beams)
        values, tokens = penalized.topk(min(width, logprobs.shape[1]))
        tops = score(logprobs, [0] * len(beams), [beam.job.logprobs or 0 for beam in beams])
        columns = tokens.tolist(), values.tolist(), logprobs.gather(1, tokens).tolist()
        return [
            [
                Continuation(token, value, Score(logprob, top.best))
                for token, value, logprob in zip(*row, strict=True)
                if math.isfinite(value)
            ]
            for top, *row in zip(tops, *columns, strict=True)
        ]

    def _grow(self, beam: Sequence, options: list[Continuation]) -> list[Output]:
        if not options:
            return [Output(beam.job.id, None, finish="overflow")]
        search = self._searches[beam.job.id]
        self._scheduler.remove(beam.id)
        for child in search.report(beam, options):
            self._scheduler.add(child, first=True)
        return [] if search.beams else list(search.outputs())


class Search:
    def __init__(self, job: Job, numbers: Iterator[int]) -> None:
        """`numbers` gives ids that no other sequence has."""
        self.job, self._numbers = job, numbers
        self.width = job.beams * max(2, 1 + len(job.end_tokens))  # so that enough do not end
        self.beams: dict[int, tuple[Sequence, _Hypothesis]] = {}  # those yet to report
        self._grown: list[tuple[Sequence, _Hypothesis]] = []
        self._ended: list[_Hypothesis] = []  # best first
        self._open(Sequence(job), _Hypothesis(0, ()))

    def report(self, beam: Sequence, options: list[Continuation]) -> list[Sequence]:
        """Take a beam's `width` best tokens. After a round's last beam, returns the next round."""
        _, path = self.beams.pop(beam.id)
        self._grown += [
            (beam, _Hypothesis(path.total + o.value, (*path.steps, o))) for o in options
        ]
        if self.beams:
            return []
        grown, self._grown = sorted(self._grown, key=lambda each: -each[1].total), []
        most, going_on = self.job.beams, []
        for rank, (parent, path) in enumerate(grown[: self.width]):
            if not self._finish(path.steps):
                going_on.append((parent, path))
            elif rank < most:
                self._ended.append(path)
        self._ended = sorted(self._ended, key=lambda path: -path.mean)[:most]
        if going_on and (len(self._ended) < most or going_on[0][1].mean > self._ended[-1].mean):
            for parent, path in going_on[:most]:
                self._open(parent.followed_by([path.steps[-1].token]), path)
        return [sequence for sequence, _ in self.beams.values()]

    def outputs(self) -> Iterator[Output]:
        """Once no beam is left."""
        for number, (_, steps) in enumerate(self._ended[: self.job.best], self.job.id):
            for step in steps:
                reported = None if self.job.logprobs is None else step.score
                finish = self._finish(steps) if step is steps[-1] else None
                yield Output(number, step.token, reported, finish=finish)

    def _open(self, sequence: Sequence, path: _Hypothesis) -> None:
        sequence.id = next(self._numbers)
        self.beams[sequence.id] = sequence, path

    def _finish(self, steps: tuple[Continuation, ...]) -> FinishReason | None:
        if steps[-1].token in self.job.end_tokens:
            return "stop"
        return "length" if len(steps) == self.job.max_tokens else None
