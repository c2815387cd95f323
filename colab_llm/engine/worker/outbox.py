"""Sends the outputs of fast steps together, since each message wakes the server and a client."""

import time
from collections.abc import Callable

from colab_llm.engine.messages import Output

INTERVAL_SECONDS = 0.01  # less than a screen's frame


class Outbox:
    def __init__(
        self, send: Callable[[list[Output]], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._send, self._clock = send, clock
        self._held: list[Output] = []
        self._due = 0.0

    def add(self, outputs: list[Output]) -> None:
        """Of one step. An answer's end is never held."""
        self._held += outputs
        if self._clock() >= self._due or any(output.finish for output in outputs):
            self.flush()

    def flush(self) -> None:
        if self._held:
            self._send(self._held)
            self._held, self._due = [], self._clock() + INTERVAL_SECONDS
