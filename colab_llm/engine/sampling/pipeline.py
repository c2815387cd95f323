"""From a step's hidden states to tokens: LM head, grammar masks, DoLa, then the sampler."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor

from colab_llm.engine.decoding.dola import DoLa
from colab_llm.engine.messages import Score
from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.sampling.grammars import Grammars
from colab_llm.engine.sampling.logprobs import score
from colab_llm.engine.sampling.sampler import Draw, Sampler
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.step import Forward, Row


@dataclass(frozen=True)
class Sampled:
    """A step's tokens, which a GPU may still be computing."""

    rows: list[Row] = field(default_factory=list)
    draw: Draw | None = None
    logprobs: Tensor | None = None  # before penalties and masks, if some job asks for them

    def tokens_on_device(self) -> Tensor:
        assert self.draw
        return self.draw.tokens.clamp(min=0)

    def read(self) -> Iterator[tuple[Row, list[tuple[int, Score | None]]]]:
        """For each sequence its next token, and the one after each draft token."""
        tokens = self.draw.read() if self.draw else []
        scored = zip(tokens, self._scores(tokens), strict=True)
        for row in self.rows:
            yield row, list(islice(scored, len(row.drafts) + 1))

    def _scores(self, tokens: list[int]) -> list[Score | None]:
        if self.logprobs is None:
            return [None] * len(tokens)
        wanted = [row.sequence.job.logprobs for row in self.rows for _ in (0, *row.drafts)]
        scores = score(self.logprobs, [max(token, 0) for token in tokens], [n or 0 for n in wanted])
        return [None if n is None else each for n, each in zip(wanted, scores, strict=True)]


class SamplingPipeline:
    def __init__(
        self, runner: ModelRunner, sampler: Sampler, grammars: Grammars, dola: DoLa
    ) -> None:
        self._runner, self._sampler, self._grammars, self._dola = runner, sampler, grammars, dola

    def sample(self, forward: Forward) -> Sampled:
        rows = [row for row in forward.rows if _is_sampled(row)]
        if not rows:
            return Sampled()
        places, histories = list[int](), list[Sequence]()
        for row in rows:
            places += range(row.last, row.last + len(row.drafts) + 1)
            histories.append(row.sequence)
            for count in range(1, len(row.drafts) + 1):
                histories.append(row.sequence.followed_by(row.drafts[:count]))
        logits = self._runner.logits(forward.hidden, places)
        wants_logprobs = any(row.sequence.job.logprobs is not None for row in rows)
        logprobs = logits.log_softmax(1) if wants_logprobs else None
        with self._dola.contrasting(logits, rows):
            self._grammars.restrict(logits, rows)
        return Sampled(rows, self._sampler.sample(logits, histories), logprobs)


def _is_sampled(row: Row) -> bool:
    job = row.sequence.job
    return row.reaches_end and job.max_tokens > 0 and job.beams == 1
