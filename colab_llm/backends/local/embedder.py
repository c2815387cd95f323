"""The embedding model and the reranker. They run on the CPU, which leaves the GPU's memory to the
cache, and in a process of their own, which leaves the interpreter's lock to the streams."""

import asyncio
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from colab_llm.backends.base import Embedder, Embeddings, Scores
from colab_llm.concurrency import CALLER, FairSemaphore
from colab_llm.errors import CrashError, NotReadyError
from colab_llm.processes.supervision import Outage, supervise
from colab_llm.processes.worker import Worker, running_worker
from colab_llm.settings import ModelSettings

BATCH_SECONDS = 300.0  # a batch that computes for longer has hung
RELOAD_SECONDS = 600.0
_BATCH_TEXTS, _BATCH_CHARACTERS = 64, 4096  # with padding: what another key may wait behind


class LocalEmbedder:
    def __init__(self, settings: ModelSettings, hub_token: str | None) -> None:
        self.name, self.reranker = _shown(settings.embedding_model), _shown(settings.rerank_model)
        self._title = "The embedding model" if self.name else "The reranker"
        self.outage: Outage | None = None
        self._settings = settings.model_copy(update={"upstream_key": None})
        self._hub_token = hub_token
        self._turns = FairSemaphore(1)
        self._worker: Worker | None = None  # while it serves
        self._reply: asyncio.Future[Any] | None = None  # to the batch under way. None: it died
        self._has_served = False

    async def embed(self, texts: Sequence[str], keep: int | None = None) -> Embeddings:
        return Embeddings(*await self._in_batches("embed", texts, 0, keep))

    async def score(self, query: str, documents: Sequence[str], keep: int | None = None) -> Scores:
        return Scores(*await self._in_batches("score", documents, len(query), query, keep))

    async def _in_batches(
        self, method: str, texts: Sequence[str], added_characters: int, *options: object
    ) -> tuple[list[Any], int]:
        """A result for each text, and the tokens. Keys take turns, a batch at a time."""
        results: list[Any] = [None] * len(texts)
        tokens = 0
        for places in _batches([len(text) + added_characters for text in texts]):
            done, count = await self._run_job(method, [texts[place] for place in places], *options)
            for place, result in zip(places, done, strict=True):
                results[place] = result
            tokens += count
        return results, tokens

    async def _run_job(self, *job: object) -> Any:
        key = CALLER.get()
        await self._turns.acquire(key)
        if not (worker := self._worker):
            self._turns.release(key)
            raise self._not_ready()
        reply = self._reply = asyncio.get_running_loop().create_future()
        # The turn lasts until the worker is free again, even if this request is cancelled.
        reply.add_done_callback(lambda _: self._turns.release(key))
        worker.patience = BATCH_SECONDS
        worker.send(job)
        if (answer := await asyncio.shield(reply)) is None:
            raise self._not_ready()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _not_ready(self) -> NotReadyError:
        if not self._has_served:
            return NotReadyError(f"{self._title} is loading. Try again shortly.")
        why = self.outage.summary if self.outage else f"{self._title} stopped."
        return NotReadyError(f"{why} Send the request again shortly.")

    async def run(self) -> None:
        await supervise(self._title, self._run_worker, lambda: self._has_served, self._report)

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
            summary = f"{self._title} stopped ({await worker.cause_of_death()})."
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


def _shown(given: str | None) -> str | None:
    """A model's name for teammates, who must not see the owner's paths."""
    return (
        folder.resolve().name if given and (folder := Path(given).expanduser()).is_dir() else given
    )


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Texts of like length together, for little padding. The longest, which may fail, go first."""
    order, start = sorted(range(len(lengths)), key=lambda place: -lengths[place]), 0
    while start < len(order):
        size = min(_BATCH_TEXTS, 1 + _BATCH_CHARACTERS // (1 + lengths[order[start]]))
        yield order[start : start + size]
        start += size


def open_embedder(settings: ModelSettings, hub_token: str | None) -> Embedder | None:
    """None without --embedding-model or --rerank-model. It does no work until it is run."""
    is_wanted = settings.embedding_model or settings.rerank_model
    return LocalEmbedder(settings, hub_token) if is_wanted else None
