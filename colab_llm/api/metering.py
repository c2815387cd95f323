"""The backend as the dialects see it: each call is marked with its key, bounded and counted."""

from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from colab_llm.api.http.records import RECORD, caller
from colab_llm.backends.base import Backend, Embedder, Embeddings
from colab_llm.backends.wrapper import BackendWrapper
from colab_llm.generation import Event, Finish, Request
from colab_llm.team.ledger import Ledger
from colab_llm.team.record import RequestRecord


class MeteredBackend(BackendWrapper):
    """A place in the queue lasts as long as the HTTP request, since events may never be read."""

    def __init__(self, backend: Backend, ledger: Ledger) -> None:
        super().__init__(backend)
        self._ledger = ledger

    async def generate(self, request: Request) -> AsyncGenerator[Event]:
        record = RECORD.get()
        self._ledger.enqueue(record, max(request.n, request.best_of or 0, request.beams))
        record.generates = True
        member = caller()
        # A server in front of this one has the owner's key, and keeps its own callers apart.
        name = f"{member.id}/{request.caller}" if member.is_owner and request.caller else member.id
        events = await self._backend.generate(replace(request, caller=name))
        record.unfinished += request.n
        return self._counted(events, record)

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
        self.name = embedder.name

    async def embed(self, texts: Sequence[str], keep: int | None = None) -> Embeddings:
        record = RECORD.get()
        self._ledger.enqueue(record, 1)
        record.unfinished += 1
        embeddings = await self._embedder.embed(texts, keep)
        record.unfinished -= 1
        record.prompt_tokens += embeddings.tokens
        return embeddings

    async def run(self) -> None:
        await self._embedder.run()
