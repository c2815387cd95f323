"""The embedding model. It runs on the CPU, which leaves the GPU's memory to the cache, and in a
process of its own, which leaves the interpreter's lock to the streams."""

import asyncio
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from colab_llm.backends.base import Embedder, Embeddings
from colab_llm.concurrency import CALLER, FairSemaphore
from colab_llm.errors import CrashError, NotReadyError
from colab_llm.processes.supervision import Outage, supervise
from colab_llm.processes.worker import Worker, running_worker
from colab_llm.settings import ModelSettings

BATCH_SECONDS = 300.0  # a batch that computes for longer has hung
RELOAD_SECONDS = 600.0
_BATCH_TEXTS, _BATCH_CHARACTERS = 64, 4096  # with padding: what another key may wait behind
_NAME = "The embedding model"


class LocalEmbedder:
    def __init__(self, settings: ModelSettings, hub_token: str | None) -> None:
        folder = Path(given := str(settings.embedding_model)).expanduser()
        self.name = folder.resolve().name if folder.is_dir() else given  # teammates see it
        self.outage: Outage | None = None
        self._settings = settings.model_copy(update={"upstream_key": None})
        self._hub_token = hub_token
        self._turns = FairSemaphore(1)
        self._worker: Worker | None = None  # while it serves
        self._reply: asyncio.Future[Any] | None = None  # to the batch under way. None: it died
        self._has_served = False

    async def embed(self, texts: Sequence[str], keep: int | None = None) -> Embeddings:
        """A batch at a time, so that keys take turns. No batch holds two requests' texts."""
        vectors, tokens = [b""] * len(texts), 0
        for places in _batches(texts):
            embedded, count = await self._embed_batch([texts[place] for place in places], keep)
            for place, vector in zip(places, embedded, strict=True):
                vectors[place] = vector
            tokens += count
        return Embeddings(vectors, tokens)

    async def _embed_batch(self, texts: list[str], keep: int | None) -> Embeddings:
        key = CALLER.get()
        await self._turns.acquire(key)
        if not (worker := self._worker):
            self._turns.release(key)
            raise self._not_ready()
        reply = self._reply = asyncio.get_running_loop().create_future()
        # The turn lasts until the worker is free again, even if this request is cancelled.
        reply.add_done_callback(lambda _: self._turns.release(key))
        worker.patience = BATCH_SECONDS
        worker.send((texts, keep))
        if (answer := await asyncio.shield(reply)) is None:
            raise self._not_ready()
        if isinstance(answer, Exception):
            raise answer
        return Embeddings(*answer)

    def _not_ready(self) -> NotReadyError:
        if not self._has_served:
            return NotReadyError(f"{_NAME} is loading. Try again shortly.")
        why = self.outage.summary if self.outage else f"{_NAME} stopped."
        return NotReadyError(f"{why} Send the request again shortly.")

    async def run(self) -> None:
        await supervise(_NAME, self._run_worker, lambda: self._has_served, self._report)

    def _report(self, outage: Outage) -> None:
        self.outage = outage

    async def _run_worker(self) -> None:
        async with running_worker("colab_llm.engine.worker.embedder", self._hub_token) as worker:
            worker.send(self._settings)
            # The first load may be a long download.
            async with asyncio.timeout(RELOAD_SECONDS if self._has_served else None):
                loaded = await anext(worker, False)
            if isinstance(loaded, Exception):
                raise loaded
            if loaded:
                await self._serve(worker)
            summary = f"{_NAME} stopped ({await worker.cause_of_death()})."
            raise CrashError(summary, f"{summary} The details are in {self._settings.log_file}.")

    async def _serve(self, worker: Worker) -> None:
        self._worker, self._has_served, self.outage = worker, True, None
        try:
            async for answer in worker:
                worker.patience = None
                self._answer(answer)
        finally:
            self._worker = None
            self._answer(None)

    def _answer(self, answer: object) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_result(answer)


def _batches(texts: Sequence[str]) -> Iterator[list[int]]:
    """Texts of like length together, for little padding. The longest, which may fail, go first."""
    order, start = sorted(range(len(texts)), key=lambda place: -len(texts[place])), 0
    while start < len(order):
        size = min(_BATCH_TEXTS, 1 + _BATCH_CHARACTERS // (1 + len(texts[order[start]])))
        yield order[start : start + size]
        start += size


def open_embedder(settings: ModelSettings, hub_token: str | None) -> Embedder | None:
    """None without --embedding-model. It does no work until it is run."""
    return LocalEmbedder(settings, hub_token) if settings.embedding_model else None
