"""Lets widgets answer while a cell runs.

A kernel reads its shell channel only between cells, and a click arrives there. So the cell that
waits reads the channel itself: it handles the widgets' messages, and queues any other for later.
"""

import functools
import math
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

_POLL_MS = 100
_FOR_WIDGETS = ("comm_open", "comm_msg", "comm_close")


class Cells:
    """Whether a running cell keeps the clicks waiting."""

    def __init__(self) -> None:
        self.answers_clicks = False
        self._is_watching = False
        self._began: float | None = None
        self._ended = -math.inf

    def watch(self) -> None:
        if in_a_kernel() and not self._is_watching:
            self._is_watching, self._began = True, time.monotonic()
            _shell().events.register("pre_run_cell", self._begin)
            _shell().events.register("post_run_cell", self._end)

    @property
    def one_holds_clicks(self) -> bool:
        began = self._began
        return began is not None and time.monotonic() - began > 1 and not self.answers_clicks

    @property
    def one_just_ended(self) -> bool:
        """So a click that comes now may have waited for it."""
        return time.monotonic() - self._ended < 0.5

    def _begin(self, _: object) -> None:
        self._began = time.monotonic()

    def _end(self, _: object) -> None:
        self._began, self._ended = None, time.monotonic()


CELLS = Cells()


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def in_a_kernel() -> bool:
    """A script or IPython's terminal may have imported ipykernel too, and cannot show a widget."""
    return hasattr(_shell(), "kernel")


def wait_until(is_over: Callable[[], bool]) -> None:
    """In a cell, the widgets answer meanwhile."""
    if in_a_kernel() and threading.current_thread() is threading.main_thread():
        _answer_clicks_until(is_over)
    while not is_over():
        time.sleep(_POLL_MS / 1000)


def _answer_clicks_until(is_over: Callable[[], bool]) -> None:
    kernel = _shell().kernel
    if thread := getattr(kernel, "shell_channel_thread", None):  # ipykernel 7
        socket = thread.manager.get_shell_channel_to_subshell_pair(None).to_socket
        queue = functools.partial(kernel.io_loop.add_callback, kernel.shell_main, None)
    else:
        socket = kernel.shell_stream.socket
        queue = functools.partial(kernel.schedule_dispatch, kernel.dispatch_shell)

    def read_all(wait_ms: int) -> None:
        while socket.poll(wait_ms):
            frames = socket.recv_multipart(copy=False)
            if not _handle(kernel, frames):
                queue(frames)
            wait_ms = 0

    CELLS.answers_clicks = True
    try:
        while not is_over():
            read_all(_POLL_MS)
    finally:
        CELLS.answers_clicks = False
        read_all(0)  # the kernel is not woken for a message that a poll has already seen


def _handle(kernel: Any, frames: list[Any]) -> bool:
    session = kernel.session
    identities, parts = session.feed_identities(frames, copy=False)
    # Only the header: a message that was deserialized once is refused as a replay the second time.
    kind = session.unpack(parts[1].bytes)["msg_type"]
    if kind not in _FOR_WIDGETS:
        return False

    def report(state: str, parent: object) -> None:
        session.send(kernel.iopub_socket, "status", {"execution_state": state}, parent=parent)

    message = session.deserialize(parts, copy=False)
    report("busy", message)
    getattr(kernel.comm_manager, kind)(None, identities, message)
    report("idle", message)  # a widget sends nothing more until it has seen this
    report("busy", kernel.get_parent("shell"))
    return True
