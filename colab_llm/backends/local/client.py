"""Requests as jobs for one engine process, and that engine's outputs as events."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from colab_llm.backends.best_of import best_of
from colab_llm.backends.local.output_processor import Choice
from colab_llm.chat.prompts import Prompt, Prompts
from colab_llm.engine.messages import (
    Cancel,
    GrammarVocabulary,
    Heartbeat,
    Job,
    Output,
    Ready,
    ToEngine,
)
from colab_llm.errors import EngineError, RequestError, SettingsError
from colab_llm.generation import DolaLayers, Event, Request
from colab_llm.memory import Memory
from colab_llm.settings import Settings

_STOPPED = "The engine stopped before this answer was complete. Send the request again."


class EngineClient:
    def __init__(
        self,
        send: Callable[[ToEngine], None],
        prompts: Prompts,
        end_tokens: frozenset[int],
        ready: Ready,
        settings: Settings,
    ) -> None:
        """Raises SettingsError if the model lacks the layers of --dola-layers."""
        self._send, self._prompts, self._depth = send, prompts, ready.depth
        self._end_tokens = end_tokens | prompts.vocabulary.end_tokens
        self._dola_layers = settings.dola_layers
        if fault := self._dola_fault(self._dola_layers):
            raise SettingsError(f"--dola-layers: {fault}")
        self._ids = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[Output | None]] = {}  # None: the engine has gone
        self._alive, self._sent_vocabulary = True, False
        self.memory: Memory | None = None

    async def prepare(self, request: Request) -> AsyncGenerator[Event]:
        if request.beams > 1:
            _check_search(request)
        elif request.best_of:
            return await best_of(self.prepare, request)
        if fault := self._dola_fault(request.dola_layers or ()):
            raise RequestError(f"dola_layers: {fault}", "dola_layers")
        prompt = await asyncio.to_thread(self._prompts.encode, request)
        if prompt.grammar and request.beams > 1:
            raise _not_with_beams("structured output or a forced tool call")
        if prompt.grammar and not self._sent_vocabulary:
            vocabulary = await asyncio.to_thread(self._vocabulary)
            if not self._sent_vocabulary:  # by another request, meanwhile
                self._send(vocabulary)
                self._sent_vocabulary = True
        return self._events(request, prompt)

    def deliver(self, message: list[Output] | Heartbeat) -> None:
        if isinstance(message, Heartbeat):
            self.memory = message.memory
            return
        for output in message:
            if inbox := self._inboxes.get(output.id):
                inbox.put_nowait(output)

    def abort(self) -> None:
        self._alive = False
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)

    async def _events(self, request: Request, prompt: Prompt) -> AsyncGenerator[Event]:
        if not self._alive:
            raise EngineError(_STOPPED)
        inbox: asyncio.Queue[Output | None] = asyncio.Queue()
        choices: dict[int, Choice] = {}  # those still open, by job
        try:
            for job in self._jobs(request, prompt):
                choices[job.id] = Choice(job.choice, request, prompt, self._prompts.vocabulary)
                self._inboxes[job.id] = inbox
                if job.beams == 1 or job.choice == 0:  # one search gives all the choices
                    self._send([job])
            while choices:
                output = await inbox.get()
                if output is None:
                    raise EngineError(_STOPPED)
                if choice := choices.get(output.id):
                    events = list(choice.feed(output))
                    if choice.finished:
                        del choices[output.id]
                        self._close(output.id, cancel=not output.finish)
                    for event in events:
                        yield event
        finally:
            for open_job in choices:
                self._close(open_job, cancel=True)

    def _close(self, job: int, cancel: bool) -> None:
        del self._inboxes[job]
        if cancel:
            self._send(Cancel(job))

    def _jobs(self, request: Request, prompt: Prompt) -> list[Job]:
        sampling, room = request.sampling, self._prompts.context - len(prompt.tokens)
        if sampling.seed is None:
            sampling = replace(sampling, seed=secrets.randbits(64))
        beams = request.beams if request.max_tokens != 0 else 1
        dola_layers = self._dola_layers if request.dola_layers is None else request.dola_layers
        first = Job(
            id=0,
            prompt=prompt.tokens,
            sampling=sampling,
            choice=0,
            max_tokens=room if request.max_tokens is None else min(room, request.max_tokens),
            end_tokens=frozenset() if sampling.ignore_eos else self._end_tokens | prompt.end_tokens,
            logprobs=request.logprobs,
            score_prompt=request.echo and request.logprobs is not None,
            caller=request.caller,
            grammar=prompt.grammar,
            dola_layers=dola_layers if beams == 1 else (),
            beams=beams,
            best=request.n,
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
