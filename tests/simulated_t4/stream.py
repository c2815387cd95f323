"""The device's one stream: what makes the host wait for it, and copies that are still under way."""

import sys
from collections import Counter
from pathlib import Path

from tests.simulated_t4.memory import spoil


class Stream:
    """Work is done at once, but an asynchronous copy to the host shows only after a wait for it."""

    def __init__(self):
        self.capturing = None  # the graph
        self.waits = Counter()  # by cause and by the line that waited
        self._copies = []

    def wait(self, cause):
        self.forbid_in_capture(cause)
        self.waits[cause, _caller()] += 1
        self.record_event().synchronize()

    def forbid_in_capture(self, what):
        if self.capturing:
            raise RuntimeError(
                f"CUDA error: operation not permitted when stream is capturing ({what})"
            )

    def copy_later(self, host, values):
        self.forbid_in_capture("a copy to the host")
        self._copies.append(_Copy(host, values))

    def record_event(self):
        self._copies = [copy for copy in self._copies if not copy.done]
        return Event(self, list(self._copies))

    def synchronize(self):
        self.wait("synchronize")


class Event:
    def __init__(self, stream, copies):
        self._stream, self._copies = stream, copies

    def synchronize(self):
        self._stream.forbid_in_capture("a wait for an event")
        for copy in self._copies:
            copy.finish()


class _Copy:
    def __init__(self, host, values):
        self.done, self._host, self._values = False, host, values
        spoil(host)

    def finish(self):
        if not self.done:
            self.done = True
            self._host.copy_(self._values)


def _caller():
    """The nearest line outside the simulator and torch."""
    frame = sys._getframe()
    while {"simulated_t4", "torch"} & set(Path(frame.f_code.co_filename).parts[-4:-1]):
        if "test_" in frame.f_code.co_filename.rpartition("/")[2]:
            break
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
