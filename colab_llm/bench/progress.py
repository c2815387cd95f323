"""A line that says what the benchmark is doing, and for how long it has."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from colab_llm.notebook.clicks import in_a_kernel


@contextlib.contextmanager
def showing(task: str) -> Iterator[None]:
    """The line is wiped at the end. A file or a pipe gets none."""
    if not (sys.stdout.isatty() or in_a_kernel()):
        yield
        return
    began, ended = time.monotonic(), threading.Event()

    def draw() -> None:
        print(f"\r{task}… {time.monotonic() - began:.0f} s", end="", flush=True)

    def count() -> None:
        while not ended.wait(1):
            draw()

    draw()
    (counter := threading.Thread(target=count, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        counter.join()
        print("\r" + " " * (len(task) + 10) + "\r", end="", flush=True)
