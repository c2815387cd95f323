"""Overlap scheduling: launch the next step early, so that a GPU never waits for the host.

While every sequence is decoding, the next step is known but for its tokens. It is launched with
those still on the device, and runs while the host reads, sends and checks them. Only the forward
pass is early: each token is still sampled with its whole history.
"""

from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.sampling.pipeline import Sampled
from colab_llm.engine.scheduler import Scheduler
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.speculation.speculator import Speculator
from colab_llm.engine.step import Forward, Row


class OverlapScheduler:
    def __init__(
        self, runner: ModelRunner, scheduler: Scheduler, speculator: Speculator | None
    ) -> None:
        self._runner, self._scheduler, self._speculator = runner, scheduler, speculator
        self._launched: Forward | None = None

    def launch_next(self, current: Forward, sampled: Sampled) -> None:
        """Call it before `current` is recorded. It does nothing unless the next step is certain."""
        sequences = [row.sequence for row in current.rows]
        if not (self._is_next_step_known(sequences) and self._reserve(sequences)):
            return
        if self._speculator and self._speculator.has_model:
            current.hidden = current.hidden.clone()  # which its proposer has yet to read
        rows = [Row(each, len(each.tokens), at, 1, True, []) for at, each in enumerate(sequences)]
        # A token counts as a draft until it has been read, so a step can be thrown away.
        chunks = [self._scheduler.launch(r.sequence, r.position, r.position, [0]) for r in rows]
        self._runner.copy_states(self._scheduler.blocks.slots.take_copies())
        hidden = self._runner.hidden_states(chunks, sampled=sampled.tokens_on_device())
        self._launched = Forward(rows, hidden)

    def take(self) -> Forward | None:
        """The launched step, without the sequences that have ended since."""
        launched, self._launched = self._launched, None
        if not launched:
            return None
        running = self._scheduler.running
        rows = [row for row in launched.rows if running.get(row.sequence.id) is row.sequence]
        if not rows or any(row.sequence.resampled for row in rows):
            return None
        if self._speculator:
            self._speculator.plan([row.sequence for row in rows])
        return Forward(rows, launched.hidden)

    def _is_next_step_known(self, sequences: list[Sequence]) -> bool:
        nothing_waits = len(sequences) == self._scheduler.load
        return (
            self._runner.overlaps
            and nothing_waits
            and (not self._speculator or self._speculator.is_dormant)
            and all(map(_is_plain_decode, sequences))
            and any(each.generated + 1 < each.job.max_tokens for each in sequences)
        )

    def _reserve(self, sequences: list[Sequence]) -> bool:
        return all(self._scheduler.reserve(sequence, 1) == 1 for sequence in sequences)


def _is_plain_decode(sequence: Sequence) -> bool:
    """Log probabilities are read after sampling, and would wait for the next step."""
    job = sequence.job
    is_special = job.logprobs is not None or job.dola_layers or sequence.resampled
    return sequence.is_decoding and not is_special
