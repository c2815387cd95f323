"""How many threads a CPU engine should use, as other programs take and leave the cores.

A kernel ends when its slowest thread does. One that shares its core with a notebook's cell loses it
for milliseconds at a time, so fewer threads are then far faster.
"""

import os
import time

import psutil

WINDOW_SECONDS = 0.1
TAKEN = 0.4  # of a core: where other programs use more than this, we leave it to them


class ThreadGovernor:
    def __init__(self, most: int) -> None:
        self._most = self._threads = most
        self._cores = sorted(getattr(os, "sched_getaffinity", lambda _: range(most))(0))
        self._ours = [psutil.Process(), psutil.Process(os.getppid())]  # with the server
        self._since, self._used_by_others = time.monotonic(), self._seconds_used_by_others()

    def threads(self) -> int:
        now = time.monotonic()
        if self._most > 1 and now - self._since >= WINDOW_SECONDS:
            used = self._seconds_used_by_others()
            taken = (used - self._used_by_others) / (now - self._since)
            self._since, self._used_by_others = now, used
            self._threads = threads_for(self._most, len(self._cores), taken)
        return self._threads

    def _seconds_used_by_others(self) -> float:
        each = psutil.cpu_times(percpu=True)
        busy = sum(each[core].user + each[core].nice + each[core].system for core in self._cores)
        return float(busy - sum(sum(process.cpu_times()[:2]) for process in self._ours))


def threads_for(most: int, cores: int, taken: float) -> int:
    """`taken` is how many of the `cores` other programs keep busy, on average."""
    return max(1, min(most, int(cores - taken + TAKEN)))
