"""The engine's end of the socket to the server."""

import contextlib
import os
import pickle
import queue
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from colab_llm.engine.messages import LENGTH, ToEngine, frame


class Link:
    """Reads on its own thread, so that the process ends with the server whatever it is doing."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._sending = threading.Lock()  # download progress comes from other threads
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def say(self, message: object) -> None:
        with self._sending:
            self._socket.sendall(frame(message))

    def next(self) -> Any:
        return self._inbox.get()

    def arrived(self, wait: float = 0) -> Iterator[ToEngine]:
        """The messages that are here, after up to `wait` seconds for the first."""
        with contextlib.suppress(queue.Empty):
            yield self._inbox.get(timeout=wait)
            while True:
                yield self._inbox.get_nowait()

    def _read(self) -> None:
        with contextlib.suppress(OSError, pickle.UnpicklingError, EOFError):
            stream = self._socket.makefile("rb")
            while len(header := stream.read(LENGTH.size)) == LENGTH.size:
                self._inbox.put(pickle.loads(stream.read(*LENGTH.unpack(header))))
        # An interrupt lets a download remove its partial file; a hung kernel ignores one.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        time.sleep(1)
        os._exit(0)
