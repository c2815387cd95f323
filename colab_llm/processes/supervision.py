"""Starts again what has crashed, after a pause that grows while it keeps crashing."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

from colab_llm.errors import ColabLLMError, CrashError

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 60.0
STEADY_SECONDS = 600.0


@dataclass(frozen=True)
class Outage:
    """Why something that has served is not serving now."""

    summary: str  # for anyone: it names no path and quotes no program
    details: str  # for the owner


class Backoff:
    """Pauses that double. They start afresh after a run that lasted `steady` seconds."""

    def __init__(self, first: float, longest: float, steady: float) -> None:
        self._first, self._longest, self._steady = first, longest, steady
        self._next = first

    def pause_after(self, lasted: float) -> float:
        pause = self._first if lasted >= self._steady else self._next
        self._next = min(2 * pause, self._longest)
        return pause


async def supervise(
    name: str,
    run: Callable[[], Awaitable[object]],
    has_served: Callable[[], bool],
    report: Callable[[Outage], None],
) -> NoReturn:
    """Call `run` again whenever it fails. Until `has_served()`, a failure is raised instead."""
    backoff = Backoff(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, STEADY_SECONDS)
    while True:
        began = time.monotonic()
        try:
            await run()
            raise CrashError(f"{name} ended by itself.")
        except Exception as error:
            if not has_served():
                raise
            expected = isinstance(error, ColabLLMError)
            summary = error.summary if isinstance(error, CrashError) else f"{name} failed to load."
            details = str(error) if expected else f"{summary} The log file has the details."
            log.warning("%s", details, exc_info=not expected)
        pause = backoff.pause_after(time.monotonic() - began)
        retry = f"It is started again after {pause:g} s."
        report(Outage(f"{summary} {retry}", f"{details} {retry}"))
        await asyncio.sleep(pause)
