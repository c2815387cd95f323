"""One step: launch it, choose tokens, and say what came of it."""

from concurrent.futures import Future, wait
from functools import partial
from itertools import count

from llguidance import LLMatcher
from torch import Tensor

from colab_llm.engine.chooser import Chooser, Row
from colab_llm.engine.decoding.beams import Option, Search
from colab_llm.engine.launcher import Launch, Launcher
from colab_llm.engine.messages import Cancel, Job, Lexicon, Output, Score, ToEngine
from colab_llm.engine.model_runner import Runner
from colab_llm.engine.sampling.sampler import OVERFLOW, Sampler
from colab_llm.engine.scheduler import Scheduler, Work
from colab_llm.engine.sequence import Sequence
from colab_llm.engine.speculation.draft_model import Draft
from colab_llm.engine.speculation.speculator import Guesser


class Engine:
    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        scheduler: Scheduler,
        speculate: bool = True,
        draft: Runner | None = None,
    ) -> None:
        self.runner, self.scheduler = runner, scheduler
        self._chooser = Chooser(runner, sampler)
        self._guesser = None
        if speculate and scheduler.rewinds:
            self._guesser = Guesser(scheduler, Draft(draft, sampler) if draft else None)
        self._launcher = Launcher(runner, scheduler, self._chooser, self._guesser)
        self._compiling: dict[int, tuple[Job, Future[LLMatcher]]] = {}
        self._searches: dict[int, Search] = {}
        self._beam_numbers = count(-1, -1)

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and not self._compiling

    def receive(self, message: ToEngine) -> None:
        match message:
            case Lexicon():
                self._chooser.learn(message)
            case Cancel():
                self._remove(message.id)
            case Job(grammar=str(grammar)):
                self._compiling[message.id] = message, self._chooser.grammars.compile(grammar)
            case Job(beams=1):
                self.scheduler.add(Sequence(message))
            case Job():
                search = self._searches[message.id] = Search(message, self._beam_numbers)
                for beam, _ in search.beams.values():
                    self.scheduler.add(beam)

    def step(self) -> list[Output]:
        outputs = self._admit_compiled()
        if not self.scheduler.idle:
            outputs += self._finish(self._launcher.next())
        for output in outputs:
            if output.finish:
                self._remove(output.id)
        return outputs

    def _remove(self, job: int) -> None:
        if job in self._compiling:
            self._compiling.pop(job)[1].cancel()
        for number in self._searches.pop(job).beams if job in self._searches else [job]:
            self.scheduler.remove(number)

    def _admit_compiled(self) -> list[Output]:
        if self._compiling and self.scheduler.idle:
            wait([next(iter(self._compiling.values()))[1]], timeout=0.005)
        failed = []
        for job, matcher in [each for each in self._compiling.values() if each[1].done()]:
            del self._compiling[job.id]
            if matcher.exception() or matcher.result().is_error():
                failed.append(Output(job.id, None, finish="grammar"))
            else:
                self.scheduler.add(Sequence(job, matcher.result()))
        return failed

    def _finish(self, launch: Launch) -> list[Output]:
        rows, guesses, hidden = launch
        starts = {work.sequence: work.sequence.computed for work in rows}
        may = self._launcher.may_run_ahead(launch)
        meanwhile = partial(self._launcher.run_ahead, launch) if may else None
        outputs, due, beams = [], [], []
        for work, first in rows.items():
            sequence, last = work.sequence, first + work.length - 1
            if sequence.unscored:
                outputs.append(self._chooser.score_prompt(sequence, hidden[first : last + 1]))
            self.scheduler.advance(work)
            if sequence.pending:
                continue
            if not sequence.job.max_tokens:
                outputs.append(Output(sequence.id, None, finish="length"))
            elif sequence.job.beams > 1:
                beams.append(Row(sequence, last, []))
            else:
                due.append(Row(sequence, last, guesses.get(sequence, [])))
        for row, chosen in zip(due, self._chooser.choose(hidden, due, meanwhile), strict=True):
            outputs += self._extend(row, chosen)
        if self._guesser:
            self._guesser.review(starts)
        return outputs + (self._search(hidden, beams) if beams else [])

    def _extend(self, row: Row, chosen: list[tuple[int, Score | None]]) -> list[Output]:
        """Keep each token that was drawn after right guesses alone: just what plain steps give."""
        sequence, outputs = row.sequence, list[Output]()
        for (token, score), guess in zip(chosen, [*row.guesses, None], strict=True):
            outputs += _append(sequence, token, score)
            if token != guess or outputs[-1].finish:
                break
            self.scheduler.advance(Work(sequence, 1))
        return outputs

    def _search(self, hidden: Tensor, beams: list[Row]) -> list[Output]:
        outputs: list[Output] = []
        width = max(self._searches[row.sequence.job.id].width for row in beams)
        for row, options in zip(beams, self._chooser.options(hidden, beams, width), strict=True):
            outputs += self._grow(row.sequence, options)
        return outputs

    def _grow(self, beam: Sequence, options: list[Option]) -> list[Output]:
        if not options:
            return [Output(beam.job.id, None, finish="overflow")]
        search = self._searches[beam.job.id]
        self.scheduler.remove(beam.id)
        for child in search.report(beam, options):
            self.scheduler.add(child, first=True)
        return [] if search.beams else list(search.outputs())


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
