"""The embedding model. It runs on the CPU, which leaves the GPU's memory to the cache, and in a
process of its own, which leaves the interpreter's lock to the streams."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from colab_llm.backends.base import Embedder, Embeddings
from colab_llm.errors import EngineError, NotReadyError
from colab_llm.processes.worker import EngineProcess, engine_process
from colab_llm.settings import SECRETS, Settings

log = logging.getLogger(__name__)
_BATCH_TEXTS, _BATCH_CHARACTERS = 64, 4096  # with padding: what another request may wait behind
_STOPPED = "The embedding model stopped before it answered. Send the request again."


class _Batch(NamedTuple):
    texts: list[str]
    keep: int | None
    answer: "asyncio.Future[Any]"


class ProcessEmbedder:
    def __init__(self, settings: Settings, hub_token: str | None) -> None:
        folder = Path(given := str(settings.embedding_model)).expanduser()
        self.name = folder.resolve().name if folder.is_dir() else given  # teammates see it
        self._settings = settings.model_copy(update=dict.fromkeys(SECRETS))
        self._hub_token = hub_token
        self._waiting: asyncio.Queue[_Batch] = asyncio.Queue()
        self._loaded = False

    async def embed(self, texts: Sequence[str], keep: int | None = None) -> Embeddings:
        """A batch at a time, so that requests take turns. No batch holds two requests' texts."""
        if not self._loaded:
            raise NotReadyError("The embedding model is loading. Try again shortly.")
        vectors, tokens = [b""] * len(texts), 0
        for places in _batches(texts):
            answer = asyncio.get_running_loop().create_future()
            self._waiting.put_nowait(_Batch([texts[place] for place in places], keep, answer))
            if isinstance(reply := await answer, Exception):
                raise reply
            for place, vector in zip(places, reply[0], strict=True):
                vectors[place] = vector
            tokens += reply[1]
        return Embeddings(vectors, tokens)

    async def run(self) -> None:
        while True:
            async with engine_process(
                self._hub_token, "colab_llm.engine.worker.embedder"
            ) as process:
                await self._serve(process)
                log.warning("The embedding model stopped: %s", await process.cause_of_death())

    async def _serve(self, process: EngineProcess) -> None:
        """Until the process ends. Batches that wait then are the next process's."""
        replies: AsyncIterator[Any] = process
        process.send(self._settings)
        if (loading := await anext(replies, None)) is not True:
            details = f"The details are in {self._settings.log_file}."
            raise loading or EngineError(f"The embedding model failed to load. {details}")
        self._loaded = True
        reply: Any = loading
        while reply:
            texts, keep, answer = await self._waiting.get()
            if not answer.cancelled():
                process.send((texts, keep))
                reply = await anext(replies, None)
            if not answer.cancelled():
                answer.set_result(reply or EngineError(_STOPPED))


def _batches(texts: Sequence[str]) -> Iterator[list[int]]:
    """Texts of like length together, for little padding. The longest, which may fail, go first."""
    order, start = sorted(range(len(texts)), key=lambda place: -len(texts[place])), 0
    while start < len(order):
        size = min(_BATCH_TEXTS, 1 + _BATCH_CHARACTERS // (1 + len(texts[order[start]])))
        yield order[start : start + size]
        start += size


def open_embedder(settings: Settings, hub_token: str | None) -> Embedder | None:
    """None without --embedding-model. It does no work until it is run."""
    return ProcessEmbedder(settings, hub_token) if settings.embedding_model else None
