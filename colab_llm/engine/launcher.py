"""Launches steps: as scheduled, or a step ahead, so that a GPU never waits for the host.

While every sequence is just decoding, the next step is known but for its tokens. It is launched
with those still on the device, and runs while the host reads, sends and checks them. Only the
model runs ahead: each draw is made with its whole history, as ever.
"""

from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from colab_llm.engine.chooser import Chooser
from colab_llm.engine.model_runner import Runner
from colab_llm.engine.scheduler import Scheduler, Work
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.speculation.speculator import Guesser


class Launch(NamedTuple):
    rows: dict[Work, int]  # where each one's tokens start in `hidden`
    guesses: dict[Sequence, list[int]]
    hidden: Tensor


class Launcher:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, chooser: Chooser, guesser: Guesser | None
    ) -> None:
        self._runner, self._scheduler = runner, scheduler
        self._chooser, self._guesser = chooser, guesser
        self._ahead: Launch | None = None

    def next(self) -> Launch:
        if ahead := self._take_ahead():
            if self._guesser:
                self._guesser.consider(list(ahead.rows))
            return ahead
        batch = self._scheduler.schedule()
        guesses = self._guesser.propose(batch) if self._guesser else {}
        chunks = [s.chunk(s.computed, s.computed + n, guesses.get(s, ())) for s, n in batch]
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        due = {s: end - 1 for (s, n), end in zip(batch, ends, strict=True) if n == s.pending}
        hidden = self._chooser.run(chunks, due)
        return Launch(dict(zip(batch, [0, *ends], strict=False)), guesses, hidden)

    def may_run_ahead(self, launch: Launch) -> bool:
        """Call it before the step is recorded. It takes the pages that the next one needs."""
        sequences = [work.sequence for work in launch.rows]
        return (
            self._runner.runs_ahead
            and len(sequences) == self._scheduler.load  # no prompt waits
            and (not self._guesser or self._guesser.calm)
            and all(map(_is_plain, sequences))
            and any(s.generated + 1 < s.job.max_tokens for s in sequences)
            and all(self._scheduler.reserve(s, 1) == 1 for s in sequences)
        )

    def run_ahead(self, launch: Launch, drawn: Tensor) -> None:
        rows = {work: row for row, work in enumerate(launch.rows)}
        chunks = [s.chunk(s.computed, s.computed, [0]) for s, _ in rows]
        self._ahead = Launch(rows, {}, self._runner.hidden_states(chunks, drawn=drawn))

    def _take_ahead(self) -> Launch | None:
        """Less the sequences that have ended since. What it wrote for those is never read."""
        ahead, self._ahead = self._ahead, None
        if not ahead:
            return None
        running = self._scheduler.running
        rows = {w: at for w, at in ahead.rows.items() if running.get(w.sequence.id) is w.sequence}
        if not rows or any(work.sequence.redrawn for work in rows):
            return None
        return ahead._replace(rows=rows)


def _is_plain(sequence: Sequence) -> bool:
    """Scores are read after the draw, and would wait for the next step."""
    job = sequence.job
    return sequence.decodes and job.logprobs is None and not (job.dola_layers or sequence.redrawn)
