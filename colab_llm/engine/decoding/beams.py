"""Beam search, as transformers does it with a length penalty of 1 and no early stopping.

Each beam is a sequence that lives for one token. The prefix cache spares it all but its last page.
"""

from collections.abc import Iterator
from typing import NamedTuple

from colab_llm.engine.messages import Job, Output, Score
from colab_llm.engine.sequence import Sequence
from colab_llm.generation import FinishReason


class Option(NamedTuple):
    token: int
    value: float  # its log probability after penalties
    score: Score  # what the request is told


class _Path(NamedTuple):
    total: float
    steps: tuple[Option, ...]

    @property
    def mean(self) -> float:
        return self.total / len(self.steps)


class Search:
    def __init__(self, job: Job, numbers: Iterator[int]) -> None:
        """`numbers` gives ids that no other sequence has."""
        self.job, self._numbers = job, numbers
        self.width = job.beams * max(2, 1 + len(job.end_tokens))  # so that enough do not end
        self.beams: dict[int, tuple[Sequence, _Path]] = {}  # those yet to report
        self._grown: list[tuple[Sequence, _Path]] = []
        self._ended: list[_Path] = []  # best first
        self._open(Sequence(job), _Path(0, ()))

    def report(self, beam: Sequence, options: list[Option]) -> list[Sequence]:
        """Take a beam's `width` best tokens. After a round's last beam, returns the next round."""
        _, path = self.beams.pop(beam.id)
        self._grown += [(beam, _Path(path.total + o.value, (*path.steps, o))) for o in options]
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
                score = None if self.job.logprobs is None else step.score
                finish = self._finish(steps) if step is steps[-1] else None
                yield Output(number, step.token, score, finish=finish)

    def _open(self, sequence: Sequence, path: _Path) -> None:
        sequence.id = next(self._numbers)
        self.beams[sequence.id] = sequence, path

    def _finish(self, steps: tuple[Option, ...]) -> FinishReason | None:
        if steps[-1].token in self.job.end_tokens:
            return "stop"
        return "length" if len(steps) == self.job.max_tokens else None
