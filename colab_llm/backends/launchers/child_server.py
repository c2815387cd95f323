"""One engine as a child: on loopback, behind a key of its own, and restarted when it dies."""

import asyncio
import logging
import os
import re
import secrets
import shlex
import socket
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from colab_llm.backends.base import Status
from colab_llm.backends.upstream.fleet import Fleet
from colab_llm.backends.upstream.link import connect
from colab_llm.backends.upstream.peer import Peer
from colab_llm.concurrency import together
from colab_llm.errors import EngineError, SettingsError
from colab_llm.processes.child import redact, running
from colab_llm.settings import Settings

log = logging.getLogger(__name__)

MOST_DEATHS, WITHIN_SECONDS = 5, 600
_WITHHELD = re.compile(r"COLAB_LLM_.*|NGROK_AUTHTOKEN|TUNNEL_TOKEN|HF_TOKEN", re.IGNORECASE)
_COMPLAINT = re.compile(r"error|failed|exception|unrecognized|invalid", re.IGNORECASE)
_SUMMARY = re.compile(r"root cause|exiting due|failed to load model|error in setup", re.IGNORECASE)


@dataclass(frozen=True)
class ServerCommand:
    name: str
    command: Callable[[int], Sequence[str]]  # for a port
    key_variable: str
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    hear: Callable[[str], None] = lambda line: None  # what it prints may quote a prompt


def inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}


def further_arguments(settings: Settings, reserved: Collection[str]) -> list[str]:
    try:
        arguments = shlex.split(settings.engine_args or "")
    except ValueError:
        raise SettingsError("--engine-args has a quote that is not closed. Close it.") from None
    for name in (argument.partition("=")[0].replace("_", "-") for argument in arguments):
        if name in ("--host", "--port", "--api-key", "--api-key-file", *reserved):
            raise SettingsError(
                f"--engine-args has {name}, which is set by this server or by an option of its "
                "own. Take it out."
            )
    return arguments


async def keep_running(engine: ServerCommand, fleet: Fleet, settings: Settings) -> NoReturn:
    """Raises EngineError if it fails to start, or keeps dying."""
    deaths: deque[float] = deque(maxlen=MOST_DEATHS)
    while True:
        life = _Life(engine)
        end = await life.live(fleet)
        log.warning("%s %s.", engine.name, end)
        if not life.served and not deaths:
            last_words = f": {life.complaint[:400].rstrip('.')}" if life.complaint else ""
            raise EngineError(
                f"{engine.name} {end} before it was ready{last_words}. "
                f"Its output is in {settings.log_file}."
            )
        deaths.append(time.monotonic())
        if len(deaths) == MOST_DEATHS and deaths[-1] - deaths[0] < WITHIN_SECONDS:
            raise EngineError(
                f"{engine.name} died {MOST_DEATHS} times in ten minutes; at last it {end}. "
                "If memory is short, try a smaller model or a lower --max-seq-len."
            )


class _Life:
    def __init__(self, engine: ServerCommand) -> None:
        self.served = False
        self.complaint = ""
        self._engine = engine
        self._key = "sk-" + secrets.token_hex(24)

    async def live(self, fleet: Fleet) -> str:
        """Says how it ended."""
        engine = self._engine
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        environment = {**inherited(), **engine.variables, engine.key_variable: self._key}
        fleet.facts.status = Status("loading")
        async with (
            running(engine.command(port), environment, self._hear) as child,
            connect(f"http://127.0.0.1:{port}/v1", self._key) as link,
        ):

            async def death() -> None:
                while child.end is None:  # its own children may hold its output open
                    await child.outlives(1)

            attending = fleet.attend(engine.name, link, self._met)
            await together(attending, death(), until=asyncio.FIRST_COMPLETED)
            await child.outlives(0.2)
            return child.end or "stopped answering"

    def _met(self, peer: Peer) -> None:
        self.served = peer.keeps_callers_apart = True  # each launcher sees to that

    def _hear(self, line: str) -> None:
        """Only until it is ready: from then on it has prompts to quote."""
        self._engine.hear(line)
        if not self.served:
            line = redact(redact(line, self._key), self._engine.variables.get("HF_TOKEN"))
            log.info("%s: %s", self._engine.name, line)
            if _COMPLAINT.search(line) and not (self.complaint and _SUMMARY.search(line)):
                self.complaint = line
