"""A worker, the engine or the embedder: a child of our own that we talk to over a socket pair."""

import asyncio
import contextlib
import logging
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator
from typing import Any, Self

import psutil

from colab_llm.engine.messages import LENGTH, frame
from colab_llm.processes.child import Child, running
from colab_llm.processes.environment import for_our_python, inherited

log = logging.getLogger(__name__)
KILLED = "killed, most likely for want of RAM"
LOOK_SECONDS, STILL_SECONDS = 1.0, 15.0
_EXIT_SECONDS = 2.0


class Worker:
    def __init__(
        self, child: Child, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.patience: float | None = None  # seconds of silence that are a hang; None: no limit
        self._child, self._reader, self._writer = child, reader, writer
        self._heard = 0  # messages
        self._hung = False

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    def __aiter__(self) -> Self:
        """Its messages, until it ends. Not a generator, which each reader would have to close."""
        return self

    async def __anext__(self) -> Any:
        try:
            [size] = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            message = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise StopAsyncIteration from None
        self._heard += 1
        return message

    async def kill_if_hung(self) -> None:
        """After `patience` seconds of silence, or sooner if it does not even compute.

        It counts its own looks and not the clock, so a pause of the whole machine is no hang.
        """
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._child.process.pid)
            silent = still = 0.0
            heard, computed = self._heard, 0.0
            while self.patience is None or (silent < self.patience and still < STILL_SECONDS):
                await asyncio.sleep(LOOK_SECONDS)
                cpu_seconds = sum(process.cpu_times()[:2])
                is_silent = self.patience is not None and self._heard == heard
                silent = silent + LOOK_SECONDS if is_silent else 0
                still = still + LOOK_SECONDS if is_silent and cpu_seconds == computed else 0
                heard, computed = self._heard, cpu_seconds
            self._hung = True
            process.kill()

    async def cause_of_death(self) -> str:
        while (code := self._child.exit_code) is None:  # a compiler may hold its output open
            await self._child.outlives(0.1)
        if self._hung:
            return "it hung"
        if code == -signal.SIGKILL:
            return KILLED
        return str(signal.strsignal(-code)).lower() if code < 0 else f"exit code {code}"


@contextlib.asynccontextmanager
async def running_worker(module: str, hub_token: str | None) -> AsyncIterator[Worker]:
    """Run the `work` function of `module` in a new process, for the length of the block."""
    environment = {
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",  # repacking would fragment the GPU
        **inherited(),
        **for_our_python(hub_token),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-P", "-m", "colab_llm.engine", str(theirs.fileno()), module]
    reader, writer = await asyncio.open_connection(sock=ours)
    with contextlib.closing(writer), theirs:
        async with running(command, environment, _log, lifeline=theirs) as child:
            worker = Worker(child, reader, writer)
            watching = asyncio.create_task(worker.kill_if_hung())
            try:
                yield worker
            finally:
                watching.cancel()
                writer.transport.abort()  # the worker takes this as the order to end
                await child.outlives(_EXIT_SECONDS)


def _log(line: str) -> None:
    log.info("engine: %s", line)
