"""A provider's agent as a child process: given one secret, heard without it, and asked by HTTP."""

import asyncio
import contextlib
import logging
import os
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx

from colab_llm.processes import child
from colab_llm.processes.environment import inherited

log = logging.getLogger(__name__)
T = TypeVar("T")

_POLL_SECONDS = 0.1
# Two of cloudflared's own settings. A name turns a quick tunnel into another kind, and a log level
# either hides the line that we wait for or logs clients' keys.
_WITHHELD = re.compile(r"TUNNEL_(NAME|.*LOGLEVEL)", re.IGNORECASE)


@dataclass(frozen=True)
class Agent(child.Child):
    """A running program and its local HTTP API."""

    _transport: httpx.AsyncHTTPTransport

    @property
    def fate(self) -> str:
        """Why `until` gave up, to follow the program's name in a sentence."""
        return self.end or "could not connect in time"

    async def until(self, probe: Callable[[], Awaitable[T]], seconds: float) -> T | None:
        """The first true answer of `probe`, or None if the program or the time ends first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (answer := await probe()):
                    if not await self.outlives(_POLL_SECONDS):
                        return None
                return answer
        return None

    async def ask(self, url: str, post: object = None, seconds: float = 5) -> httpx.Response:
        """Call the program's API. No answer comes back as an empty 503."""
        # A bare transport heeds no proxy variable, and does not log each poll as a client would.
        request = httpx.Request("GET" if post is None else "POST", url, json=post)
        try:
            async with asyncio.timeout(seconds):
                response = await self._transport.handle_async_request(request)
                async with contextlib.aclosing(response):
                    await response.aread()
        except (httpx.HTTPError, TimeoutError):
            return httpx.Response(503)
        return response


@contextlib.asynccontextmanager
async def running(
    command: Callable[[str], Sequence[str]],
    *,
    config: str,
    hear: Callable[[str], None],
    token: str | None,
    variables: Mapping[str, str] | None = None,
) -> AsyncIterator[Agent]:
    """Run `command(path of a private file that holds config)` for the length of the block.

    Each line of output goes to the log and to `hear`, with `token` taken out.
    """
    harmless = inherited(any_secrets=False).items()
    environment = {name: value for name, value in harmless if not _WITHHELD.fullmatch(name)}
    async with contextlib.AsyncExitStack() as stack:
        # The first transport imports httpcore, which is too slow for the loop. It only ever
        # speaks plain HTTP to loopback, so it need not load certificates.
        transport = await asyncio.to_thread(httpx.AsyncHTTPTransport, verify=False)
        await stack.enter_async_context(transport)

        descriptor, config_path = tempfile.mkstemp(prefix="colab_llm-", suffix=".yml")
        stack.callback(Path(config_path).unlink, missing_ok=True)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(config)

        arguments = command(config_path)

        def heard(line: str) -> None:
            line = child.redact(line, token)
            log.info("%s: %s", Path(arguments[0]).name, line)
            hear(line)

        environment |= variables or {}
        async with child.running(arguments, environment, heard, [config_path]) as started:
            yield Agent(started.process, started.heard, transport)
