"""Coroutines side by side, and shared resources that API keys take turns at."""

import asyncio
import contextlib
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

CALLER = ContextVar("caller", default="")  # the key on whose behalf the current task works
THREADS = 6


async def together(
    *jobs: Coroutine[Any, Any, object], until: str = asyncio.FIRST_EXCEPTION
) -> None:
    """Those still running at the end are cancelled, and have cleaned up before this returns.

    A TaskGroup would wrap the one error that matters in a group.
    """
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended:
        task.result()


async def on_daemon_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """For a call that may hang on the network, which must not hold up the program's exit."""
    outcome = Future[T]()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function(*arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(outcome)


class FairSemaphore:
    """A semaphore whose places go round-robin across keys, and in order within a key."""

    def __init__(self, places: int, per_key: int = 1) -> None:
        self._places, self._per_key = places, per_key
        self._held = Counter[str]()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # the next key first

    @contextlib.asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[None]:
        await self.acquire(key)
        try:
            yield
        finally:
            self.release(key)

    async def acquire(self, key: str) -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(key, deque()).append(granted)
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():  # the place came at the same moment
                self.release(key)
            raise

    def release(self, key: str) -> None:
        self._held -= Counter([key])
        if key in self._waiting:  # behind those that came while it held the place
            self._waiting[key] = self._waiting.pop(key)
        self._grant()

    def _grant(self) -> None:
        while self._held.total() < self._places:
            key = next((key for key in self._waiting if self._held[key] < self._per_key), None)
            if key is None:
                return
            queue = self._waiting.pop(key)
            granted = queue.popleft()
            if queue:
                self._waiting[key] = queue
            if not granted.cancelled():
                self._held[key] += 1
                granted.set_result(None)


# Apart from asyncio's own threads, which a download may hold for minutes.
_POOL = ThreadPoolExecutor(4 * THREADS, "colab_llm request")
_THREAD_TURNS = WeakKeyDictionary[asyncio.AbstractEventLoop, FairSemaphore]()  # for each server


async def on_thread(function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """A request's slow work, such as tokenizing. Each key has one thread at a time."""
    loop, key = asyncio.get_running_loop(), CALLER.get()
    turns = _THREAD_TURNS.setdefault(loop, FairSemaphore(THREADS))
    await turns.acquire(key)
    work = loop.run_in_executor(_POOL, copy_context().run, lambda: function(*arguments))
    # A thread cannot be cancelled, so the turn lasts until it ends, whoever still waits for it.
    work.add_done_callback(lambda _: turns.release(key))
    return await asyncio.shield(work)
