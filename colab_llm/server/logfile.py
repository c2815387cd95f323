"""The log file. Nothing that is logged holds a key, a token or a prompt."""

import contextlib
import logging
import logging.handlers
import os
from collections.abc import Iterator
from functools import partial
from io import TextIOWrapper
from pathlib import Path

from colab_llm.errors import SettingsError

FILE_BYTES = 5_000_000
_LOGGERS = ("colab_llm", "uvicorn.error")


class _LogFile(logging.handlers.RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        """Private after each rotation too."""
        private = partial(os.open, mode=0o600)
        return open(self.baseFilename, "a", encoding="utf-8", errors="replace", opener=private)

    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk, the default would print a traceback into a cell for each request."""


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = _LogFile(path, "a", FILE_BYTES, 2)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}. Set --log-file.") from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    ours = logging.getLogger("colab_llm")
    ours.setLevel(logging.INFO)
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    for logger in loggers:
        logger.addHandler(handler)
        logger.propagate = False  # Colab's root logger prints into whichever cell is running
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
            logger.propagate = not logger.handlers
        if not ours.handlers:  # another server may still be running
            ours.setLevel(logging.NOTSET)
        with contextlib.suppress(OSError):
            handler.close()
