"""The engine's core: take jobs, and run steps of schedule, forward, sample and update."""

from itertools import accumulate

from colab_llm.engine.decoding.beams import BeamSearches
from colab_llm.engine.decoding.dola import DoLa
from colab_llm.engine.images import ImageEncoder
from colab_llm.engine.messages import Cancel, GrammarVocabulary, Job, Output, Score, ToEngine
from colab_llm.engine.model_runner import ModelRunner
from colab_llm.engine.overlap import OverlapScheduler
from colab_llm.engine.sampling.grammars import Grammars
from colab_llm.engine.sampling.logprobs import score_prompt
from colab_llm.engine.sampling.pipeline import Sampled, SamplingPipeline
from colab_llm.engine.sampling.sampler import OVERFLOW, Sampler
from colab_llm.engine.scheduler import Scheduled, Scheduler
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.speculation.speculator import ModelProposer, Speculator
from colab_llm.engine.step import Forward, Row


class Engine:
    def __init__(
        self,
        runner: ModelRunner,
        sampler: Sampler,
        scheduler: Scheduler,
        speculate: bool = True,
        proposer: ModelProposer | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        self.runner, self.scheduler, self.images = runner, scheduler, images
        self._grammars = Grammars(runner.device)
        self._beams, self._dola = BeamSearches(runner, scheduler), DoLa(runner)
        self._sampling = SamplingPipeline(runner, sampler, self._grammars, self._dola)
        self._speculator = None
        if speculate and scheduler.blocks.supports_prefix_cache:
            self._speculator = Speculator(scheduler, proposer)
        self._overlap = OverlapScheduler(runner, scheduler, self._speculator)

    @property
    def idle(self) -> bool:
        is_encoding = self.images and self.images.busy
        return self.scheduler.idle and not (self._grammars.compiling or is_encoding)

    def receive(self, message: ToEngine) -> None:
        match message:
            case GrammarVocabulary():
                self._grammars.use(message)
            case Cancel():
                self._remove(message.id)
            case [Job(images=[_, *_]), *_] if self.images:
                self.images.submit(message)
            case [Job(grammar=str()), *_]:
                self._grammars.compile_for(message)
            case list():
                for job in message:
                    if job.beams > 1:
                        self._beams.start(job)
                    else:
                        self.scheduler.add(Sequence(job))

    def step(self) -> list[Output]:
        outputs = self._admit_encoded() + self._admit_compiled()
        if not self.scheduler.idle:
            forward = self._overlap.take() or self._forward(*self._schedule())
            sampled = self._sampling.sample(forward)
            self._overlap.launch_next(forward, sampled)
            outputs += self._update(forward, sampled)
        for output in outputs:
            if output.finish:
                self._remove(output.id)
        return outputs

    def _schedule(self) -> tuple[list[Scheduled], dict[Sequence, list[int]]]:
        """The step's work, and the draft tokens that it verifies."""
        batch = self.scheduler.schedule()
        return batch, self._speculator.propose(batch) if self._speculator else {}

    def _forward(self, batch: list[Scheduled], drafts: dict[Sequence, list[int]]) -> Forward:
        chunks = [
            self.scheduler.launch(each, each.computed, each.computed + length, drafts.get(each, []))
            for each, length in batch
        ]
        self.runner.copy_states(self.scheduler.blocks.slots.take_copies())
        firsts = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        rows = [
            Row.of(scheduled, first, drafts.get(scheduled.sequence, []))
            for scheduled, first in zip(batch, firsts, strict=False)
        ]
        if self._dola.is_needed(rows):
            return Forward(rows, self._dola.hidden_states(chunks, rows))
        return Forward(rows, self.runner.hidden_states(chunks))

    def _update(self, forward: Forward, sampled: Sampled) -> list[Output]:
        outputs = []
        for row in forward.rows:
            sequence = row.sequence
            if sequence.unscored:
                hidden = forward.hidden[row.first : row.last + 1]
                outputs.append(score_prompt(self.runner, sequence, hidden))
            self.scheduler.advance(Scheduled(sequence, row.length))
            if row.reaches_end and not sequence.job.max_tokens:
                outputs.append(Output(sequence.id, None, finish="length"))
        for row, tokens in sampled.read():
            outputs += self._accept(row, tokens)
        if self._speculator:
            self._speculator.observe(forward)
        return outputs + self._beams.advance(forward)

    def _accept(self, row: Row, tokens: list[tuple[int, Score | None]]) -> list[Output]:
        """Keep the tokens up to the first that differs from its draft: what plain steps give."""
        outputs: list[Output] = []
        for (token, score), draft in zip(tokens, [*row.drafts, None], strict=True):
            outputs += _append(row.sequence, token, score)
            if token != draft or outputs[-1].finish:
                break
            self.scheduler.advance(Scheduled(row.sequence, 1))
        return outputs

    def _admit_encoded(self) -> list[Output]:
        """Jobs whose images are encoded go on as any other, and those whose images failed end."""
        failed = []
        for jobs, is_sound in self.images.advance() if self.images else ():
            if is_sound:
                self.receive(jobs)
            else:
                failed += [Output(job.id, None, finish="image") for job in jobs]
        return failed

    def _admit_compiled(self) -> list[Output]:
        """Jobs whose grammar is ready join the queue, and those whose grammar failed end."""
        failed = []
        for job, matcher in self._grammars.compiled(wait=self.scheduler.idle):
            if matcher:
                self.scheduler.add(Sequence(job, matcher))
            else:
                failed.append(Output(job.id, None, finish="grammar"))
        return failed

    def _remove(self, job: int) -> None:
        if self.images:
            self.images.cancel(job)
        self._grammars.cancel(job)
        self._beams.cancel(job)
        self.scheduler.remove(job)


def _append(sequence: Sequence, token: int, score: Score | None) -> list[Output]:
    job, matcher, cached = sequence.job, sequence.matcher, sequence.cached_tokens or 0
    if matcher and (matcher.is_error() or (token != OVERFLOW and not matcher.consume_token(token))):
        return [Output(job.id, None, finish="grammar")]
    if token == OVERFLOW:
        return [Output(job.id, None, finish="overflow")]
    sequence.tokens.append(token)
    if token in job.end_tokens:
        return [Output(job.id, token, score, finish="stop", cached_tokens=cached)]
    output = Output(job.id, token, score, cached_tokens=cached)
    if matcher and matcher.is_stopped():  # only an end token could follow, so no step is spent
        return [output, Output(job.id, None, finish="stop", cached_tokens=cached)]
    return [output._replace(finish="length") if sequence.generated == job.max_tokens else output]
