"""Requests as jobs for one engine process, and that engine's outputs as events."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import replace

from colab_llm.backends import backlog
from colab_llm.backends.best_of import best_of
from colab_llm.backends.local.output_processor import Choice
from colab_llm.chat.prompts import Prompt, Prompts
from colab_llm.concurrency import on_thread
from colab_llm.engine.messages import Cancel, GrammarVocabulary, Job, Output, Ready, ToEngine
from colab_llm.errors import ColabLLMError, EngineError, RequestError, SettingsError
from colab_llm.generation import DolaLayers, Event, Request
from colab_llm.memory import Memory
from colab_llm.settings import ModelSettings

_STOPPED = "The engine stopped before this answer was complete. Send the request again."


class EngineClient:
    def __init__(
        self,
        send: Callable[[ToEngine], None],
        prompts: Prompts,
        end_tokens: frozenset[int],
        ready: Ready,
        settings: ModelSettings,
        adapters: Mapping[str, Prompts] | None = None,
    ) -> None:
        """Raises SettingsError if the model lacks the layers of --dola-layers."""
        self._adapters = adapters or {}  # by the exact name that a request has, in their order
        self._send, self._prompts, self._depth = send, prompts, ready.depth
        self._end_tokens = end_tokens | prompts.vocabulary.end_tokens
        self._dola_layers = settings.dola_layers
        if fault := self._dola_fault(self._dola_layers):
            raise SettingsError(f"--dola-layers: {fault}")
        self._ids = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[Output | ColabLLMError]] = {}
        self._alive, self._sent_vocabulary = True, False
        self.memory: Memory | None = None

    async def prepare(self, request: Request) -> AsyncGenerator[Event]:
        if request.beams > 1:
            _check_search(request)
        elif request.best_of:
            return await best_of(self.prepare, request)
        if fault := self._dola_fault(request.dola_layers or ()):
            raise RequestError(f"dola_layers: {fault}", "dola_layers")
        prompt = await on_thread(self._prompts_for(request).encode, request)
        if prompt.grammar and request.beams > 1:
            raise _not_with_beams("structured output or a forced tool call")
        if prompt.grammar and not self._sent_vocabulary:
            vocabulary = await on_thread(self._vocabulary)
            if not self._sent_vocabulary:  # by another request, meanwhile
                self._send(vocabulary)
                self._sent_vocabulary = True
        return self._events(request, prompt)

    def deliver(self, message: list[Output]) -> None:
        for output in message:
            if not (inbox := self._inboxes.get(output.id)):
                continue
            logprobs = len(output.score.best) if output.score else None
            if inbox.qsize() * backlog.entries_per_token(logprobs) < backlog.HELD_ENTRIES:
                inbox.put_nowait(output)
            else:  # its client reads more slowly than the engine writes
                self._close(output.id, cancel=True)
                inbox.put_nowait(backlog.too_much_held())

    def abort(self) -> None:
        self._alive = False
        for inbox in self._inboxes.values():
            inbox.put_nowait(EngineError(_STOPPED))

    async def _events(self, request: Request, prompt: Prompt) -> AsyncGenerator[Event]:
        if not self._alive:
            raise EngineError(_STOPPED)
        inbox: asyncio.Queue[Output | ColabLLMError] = asyncio.Queue()
        choices: dict[int, Choice] = {}  # those still open, by job
        try:
            jobs, vocabulary = self._jobs(request, prompt), self._prompts_for(request).vocabulary
            for job in jobs:
                choices[job.id] = Choice(job.choice, request, prompt, vocabulary)
                self._inboxes[job.id] = inbox
            self._send(jobs if jobs[0].beams == 1 else jobs[:1])  # one search gives all the choices
            while choices:
                output = await inbox.get()
                if isinstance(output, ColabLLMError):
                    raise output
                if choice := choices.get(output.id):
                    events = list(choice.feed(output))
                    if choice.finished:
                        del choices[output.id]
                        self._close(output.id, cancel=not output.finish)
                    for event in events:
                        yield event
                if output.prompt_scores:  # thousands of them may be waiting, and each takes time
                    await asyncio.sleep(0)
        finally:
            for open_job in choices:
                self._close(open_job, cancel=True)

    def _prompts_for(self, request: Request) -> Prompts:
        return self._adapters.get(request.model or "", self._prompts)

    def _close(self, job: int, cancel: bool) -> None:
        if self._inboxes.pop(job, None) and cancel:
            self._send(Cancel(job))

    def _jobs(self, request: Request, prompt: Prompt) -> list[Job]:
        sampling, room = request.sampling, self._prompts.context - len(prompt.tokens)
        if sampling.seed is None:
            sampling = replace(sampling, seed=secrets.randbits(64))
        beams = request.beams if request.max_tokens != 0 else 1
        dola_layers = self._dola_layers if request.dola_layers is None else request.dola_layers
        ends = self._end_tokens | self._prompts_for(request).vocabulary.end_tokens
        numbers = {name: number for number, name in enumerate(self._adapters, 1)}
        first = Job(
            id=0,
            prompt=prompt.tokens,
            sampling=sampling,
            choice=0,
            max_tokens=room if request.max_tokens is None else min(room, request.max_tokens),
            end_tokens=frozenset() if sampling.ignore_eos else ends | prompt.end_tokens,
            logprobs=request.logprobs,
            score_prompt=request.echo and request.logprobs is not None,
            caller=request.caller,
            grammar=prompt.grammar,
            dola_layers=dola_layers if beams == 1 else (),
            beams=beams,
            best=request.n,
            images=prompt.images,
            adapter=numbers.get(request.model or "", 0),
        )
        return [replace(first, id=next(self._ids), choice=index) for index in range(request.n)]

    def _vocabulary(self) -> GrammarVocabulary:
        tokenizer = self._prompts.vocabulary.tokenizer
        size = max(len(tokenizer), self._prompts.model_tokens)
        ends = tuple(sorted(token for token in self._end_tokens if 0 <= token < size))
        return GrammarVocabulary(tokenizer.backend_tokenizer.to_str(), size, ends)

    def _dola_fault(self, layers: DolaLayers) -> str | None:
        if layers and not self._depth:
            return "This model's layers cannot be read one by one. Leave it out."
        if isinstance(layers, tuple) and not all(0 <= layer < self._depth for layer in layers):
            return f"This model's layers run from 0 to {self._depth - 1}. Pick from those."
        return None


def _check_search(request: Request) -> None:
    if request.n > request.beams:
        raise RequestError("A search gives at most num_beams choices. Raise it, or lower n.", "n")
    for what, given in {
        "best_of": (request.best_of or 0) > request.n,
        "dola_layers": request.dola_layers,
        "the logprobs of an echoed prompt": request.echo and request.logprobs is not None,
    }.items():
        if given:
            raise _not_with_beams(what)


def _not_with_beams(what: str) -> RequestError:
    return RequestError(f"num_beams cannot be used with {what}. Leave one out.", "num_beams")
