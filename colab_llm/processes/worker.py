"""The server's end of one engine process."""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Self

import psutil

from colab_llm.engine.messages import LENGTH, FromEngine, Heartbeat, frame

log = logging.getLogger(__name__)
KILLED = "killed, most likely for want of RAM"
LOOK_SECONDS, STILL_SECONDS = 1.0, 15.0
_NOT_FOR_THE_ENGINE = (
    "COLAB_LLM_API_KEY",
    "COLAB_LLM_UPSTREAM_KEY",
    "NGROK_AUTHTOKEN",
    "TUNNEL_TOKEN",
)


class EngineProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._heard = 0  # messages
        self._patience: float | None = None  # known from the first heartbeat
        self._hung = False

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    def __aiter__(self) -> Self:
        """Its messages, until it ends. Not a generator, which each reader would have to close."""
        return self

    async def __anext__(self) -> FromEngine:
        try:
            [size] = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            message: FromEngine = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise StopAsyncIteration from None
        self._heard += 1
        if isinstance(message, Heartbeat):
            self._patience = message.patience
        return message

    async def watch(self) -> None:
        """Kill the engine if it falls silent while serving: soon, if it does not even compute.

        It counts its own looks and not the clock, so a pause of the whole machine is no hang.
        """
        with contextlib.suppress(psutil.Error):
            process, silent, still, last = psutil.Process(self._process.pid), 0.0, 0.0, (0, 0.0)
            while self._patience is None or (silent < self._patience and still < STILL_SECONDS):
                await asyncio.sleep(LOOK_SECONDS)
                now = self._heard, sum(process.cpu_times()[:2])
                silent = silent + LOOK_SECONDS if now[0] == last[0] else 0
                still, last = still + LOOK_SECONDS if now == last else 0, now
            self._hung = True
            process.kill()

    async def cause_of_death(self) -> str:
        code = await self._process.wait()
        if self._hung:
            return "it hung"
        if code == -signal.SIGKILL:
            return KILLED
        return str(signal.strsignal(-code)).lower() if code < 0 else f"exit code {code}"


@contextlib.asynccontextmanager
async def engine_process(
    hub_token: str | None, worker: str = "colab_llm.engine.worker.main"
) -> AsyncIterator[EngineProcess]:
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    with contextlib.closing(writer):
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "colab_llm.engine", str(theirs.fileno()), worker),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=_environment(hub_token),
                start_new_session=True,  # a notebook's interrupt reaches its whole process group
            )
        relay = asyncio.create_task(_log_output(process))
        engine = EngineProcess(process, reader, writer)
        watch = asyncio.create_task(engine.watch())
        try:
            yield engine
        finally:
            watch.cancel()
            writer.transport.abort()  # the engine takes this as the order to end
            await asyncio.wait([relay], timeout=2)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # and any compiler that it started
            await process.wait()


async def _log_output(process: asyncio.subprocess.Process) -> None:
    while process.stdout and (output := await process.stdout.read(1 << 16)):
        log.info("engine: %s", output.decode(errors="replace").rstrip())


def _environment(hub_token: str | None) -> dict[str, str]:
    environment = {
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",  # repacking would fragment the GPU
        **{name: v for name, v in os.environ.items() if name.upper() not in _NOT_FOR_THE_ENGINE},
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    # The package may be here by the working folder alone, which -P keeps off the engine's path.
    home = Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):
        paths = filter(None, [str(home), os.environ.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    return environment | ({"HF_TOKEN": hub_token} if hub_token else {})
