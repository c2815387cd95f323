"""Another server as our child: on loopback, behind a key of its own, and restarted when it dies."""

import asyncio
import logging
import re
import secrets
import shlex
import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from colab_llm.backends.base import Status
from colab_llm.backends.upstream.client import connect
from colab_llm.backends.upstream.fleet import Fleet
from colab_llm.backends.upstream.peer import Peer
from colab_llm.concurrency import together
from colab_llm.errors import CrashError, SettingsError
from colab_llm.processes.child import redact, running
from colab_llm.processes.environment import inherited
from colab_llm.processes.supervision import Outage, supervise
from colab_llm.settings import ModelSettings

log = logging.getLogger(__name__)

_COMPLAINT = re.compile(r"error|failed|exception|unrecognized|invalid", re.IGNORECASE)
_SUMMARY = re.compile(r"root cause|exiting due|failed to load model|error in setup", re.IGNORECASE)


@dataclass(frozen=True)
class ServerCommand:
    name: str
    command: Callable[[int], Sequence[str]]  # for a port
    key_variable: str
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    hear: Callable[[str], None] = lambda line: None  # what it prints may quote a prompt


def further_arguments(settings: ModelSettings, reserved: Collection[str]) -> list[str]:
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


async def keep_running(server: ServerCommand, fleet: Fleet, settings: ModelSettings) -> NoReturn:
    """Raises EngineError if it fails before any server of the fleet has answered."""

    async def run() -> None:
        life = _Life(server)
        end = await life.live(fleet)
        if life.served:
            summary = f"{server.name} {end}."
            advice = "If memory is short, try a smaller model or a lower --max-seq-len."
            raise CrashError(summary, f"{summary} {advice}")
        summary = f"{server.name} {end} before it was ready"
        last_words = f": {life.complaint[:400].rstrip('.')}" if life.complaint else ""
        raise CrashError(
            f"{summary}.", f"{summary}{last_words}. Its output is in {settings.log_file}."
        )

    def report(outage: Outage) -> None:
        fleet.facts.status = Status("restarting", outage=outage)

    await supervise(server.name, run, lambda: fleet.has_served, report)


class _Life:
    def __init__(self, server: ServerCommand) -> None:
        self.served = False
        self.complaint = ""
        self._server = server
        self._key = "sk-" + secrets.token_hex(24)

    async def live(self, fleet: Fleet) -> str:
        """Says how it ended."""
        server = self._server
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        environment = {**inherited(), **server.variables, server.key_variable: self._key}
        fleet.facts.status = Status("loading", outage=fleet.facts.status.outage)
        async with (
            running(server.command(port), environment, self._hear) as child,
            connect(f"http://127.0.0.1:{port}/v1", self._key) as link,
        ):

            async def death() -> None:
                while child.end is None:  # its own children may hold its output open
                    await child.outlives(1)

            attending = fleet.attend(server.name, link, self._met)
            await together(attending, death(), until=asyncio.FIRST_COMPLETED)
            await child.outlives(0.2)
            return child.end or "stopped answering"

    def _met(self, peer: Peer) -> None:
        self.served = peer.keeps_callers_apart = True  # each launcher sees to that

    def _hear(self, line: str) -> None:
        """Only until it is ready: from then on it has prompts to quote."""
        self._server.hear(line)
        if not self.served:
            line = redact(redact(line, self._key), self._server.variables.get("HF_TOKEN"))
            log.info("%s: %s", self._server.name, line)
            if _COMPLAINT.search(line) and not (self.complaint and _SUMMARY.search(line)):
                self.complaint = line
