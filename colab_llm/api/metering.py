"""The backend as the dialects see it: each call is marked with its key, bounded and counted."""

from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import TypeVar

from colab_llm.api.http import limits
from colab_llm.api.http.records import RECORD, caller
from colab_llm.backends import backlog
from colab_llm.backends.base import Embedder, Embeddings, Inference, ModelInfo, Scores
from colab_llm.concurrency import CALLER
from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Event, Finish, Request
from colab_llm.team.ledger import Ledger
from colab_llm.team.record import RequestRecord

_ECHOED = "echoed tokens and logprobs"
_Result = TypeVar("_Result", Embeddings, Scores)


class MeteredBackend:
    """A place in the queue lasts as long as the HTTP request, since events may never be read."""

    def __init__(self, backend: Inference, ledger: Ledger) -> None:
        self._backend, self._ledger = backend, ledger

    @property
    def model(self) -> ModelInfo:
        return self._backend.model

    async def tokenize(self, prompt: Chat | str) -> tuple[int, ...]:
        return await self._backend.tokenize(prompt)

    async def decode(self, tokens: Sequence[int]) -> str:
        return await self._backend.decode(tokens)

    async def generate(self, request: Request) -> AsyncGenerator[Event]:
        record, member = RECORD.get(), caller()
        choices = max(request.n, request.best_of or 0, request.beams)
        self._ledger.enqueue(record, choices)
        record.generates = True
        # A server in front of this one has the owner's key, and keeps its own callers apart.
        name = f"{member.id}/{request.caller}" if member.is_owner and request.caller else member.id
        CALLER.set(name)
        events = await self._backend.generate(replace(request, caller=name))
        if request.echo:
            tokens = choices * await self._length(request.prompt)
            self._reserve_echo(record, tokens * backlog.entries_per_token(request.logprobs))
        record.unfinished += request.n
        return self._counted(events, record)

    async def _length(self, prompt: Chat | str | tuple[int, ...]) -> int:
        if not isinstance(prompt, str):
            return len(prompt) if isinstance(prompt, tuple) else 0
        try:
            tokens = len(await self._backend.tokenize(prompt[-limits.TOKENIZED_CHARACTERS :]))
        except RequestError:  # another server, which has no route for it
            tokens = len(prompt) // 3
        return min(tokens, self.model.context)

    def _reserve_echo(self, record: RequestRecord, entries: int) -> None:
        """An echo costs the engine little time, so nothing else would slow its growth."""
        if record.reserved[_ECHOED] + entries > backlog.HELD_ENTRIES:
            raise RequestError(
                f"echo: The prompts' tokens and logprobs, times n, come to over "
                f"{backlog.HELD_ENTRIES:,}. Lower n or logprobs, or send smaller batches.",
                "echo",
            )
        self._ledger.reserve(record, _ECHOED, entries, backlog.HELD_ENTRIES)

    async def _counted(
        self, events: AsyncGenerator[Event], record: RequestRecord
    ) -> AsyncGenerator[Event]:
        pieces = Counter[int]()  # by choice. They stand for tokens until its Finish has the count
        prompt_is_counted = False
        try:
            async with aclosing(events):
                async for event in events:
                    if record.first_token is None:
                        record.first_token = record.seconds
                    if isinstance(event, Finish):
                        tokens = event.usage.completion_tokens - pieces.pop(event.choice, 0)
                        record.unfinished -= 1
                        if not prompt_is_counted:
                            prompt_is_counted = True
                            record.prompt_tokens += event.usage.prompt_tokens
                            record.cached_tokens += event.usage.cached_tokens
                    else:
                        tokens = 1
                        pieces[event.choice] += 1
                    record.completion_tokens += tokens
                    self._ledger.add_tokens(max(tokens, 0))
                    yield event
        except Exception:
            record.fault = "failed"
            raise


class MeteredEmbedder:
    def __init__(self, embedder: Embedder, ledger: Ledger) -> None:
        self._embedder, self._ledger = embedder, ledger
        self.name, self.reranker = embedder.name, embedder.reranker

    async def embed(self, texts: Sequence[str], keep: int | None = None) -> Embeddings:
        return await self._counted(lambda: self._embedder.embed(texts, keep))

    async def score(self, query: str, documents: Sequence[str], keep: int | None = None) -> Scores:
        return await self._counted(lambda: self._embedder.score(query, documents, keep))

    async def _counted(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        record = RECORD.get()
        self._ledger.enqueue(record, 1)
        record.unfinished += 1
        result = await work()
        record.unfinished -= 1
        record.prompt_tokens += result.tokens
        return result
