"""Keeps a tunnel open: picks the provider, falls back, restarts, and tells how things stand."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from colab_llm.errors import ProgramError, TunnelError
from colab_llm.hosting import Secrets, hosted_notebook
from colab_llm.processes.supervision import Backoff
from colab_llm.settings import ServerSettings
from colab_llm.tunnels.cloudflare import Cloudflare
from colab_llm.tunnels.ngrok import Ngrok
from colab_llm.tunnels.provider import Connection, FinalTunnelError, Provider, RateLimitError

log = logging.getLogger(__name__)

OPENING_SECONDS = 60.0  # the longest that the stage stays `opening`
FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 300.0
RATE_LIMIT_SECONDS = 60.0  # a provider that says 429 is left alone for this long
STEADY_SECONDS = 60.0  # a tunnel that lasted this long starts the backoff afresh


@dataclass(frozen=True)
class TunnelStatus:
    stage: Literal["opening", "open", "failed"]
    provider: str
    url: str | None = None  # only while open; even then a named tunnel may not tell its hostname
    notes: tuple[str, ...] = ()  # for the owner


class Supervisor:
    def __init__(self, providers: Sequence[Provider]) -> None:
        """`providers` are in order of preference."""
        self._providers = list(providers)
        self._preferred = providers[0].name
        self._failures: dict[str, str] = {}  # by provider: why it last failed to open
        self._resting: dict[str, float] = {}  # by provider: until when it is not asked
        self._status = TunnelStatus("opening", self._preferred)
        self._overdue: asyncio.TimerHandle | None = None

    @property
    def status(self) -> TunnelStatus:
        return self._status

    async def run(self, local_url: str) -> None:
        """Keep a tunnel to `local_url` until cancelled, or until no retry can help."""
        backoff = Backoff(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, STEADY_SECONDS)
        self._publish(self._status)
        try:
            while True:
                lasted = await self._try_each(local_url)
                if not self._providers:
                    return
                await asyncio.sleep(backoff.pause_after(lasted))
        except asyncio.CancelledError:
            self._publish(TunnelStatus("failed", self._status.provider, notes=("It was stopped.",)))
            raise

    async def _try_each(self, local_url: str) -> float:
        """Serve from the first provider that opens. Returns the seconds that it stayed open."""
        for provider in list(self._providers):
            if time.monotonic() < self._resting.get(provider.name, 0):
                continue
            if self._status.stage == "opening" and self._status.provider != provider.name:
                self._publish(TunnelStatus("opening", provider.name, notes=self._reasons()))
            if (lasted := await self._try(provider, local_url)) is not None:
                return lasted
        retrying = ("Trying again in the background.",) if self._providers else ()
        self._publish(replace(self._status, stage="failed", notes=self._reasons() + retrying))
        return 0

    async def _try(self, provider: Provider, local_url: str) -> float | None:
        """Returns the seconds that the tunnel stayed open, or None if it never opened."""
        opened_at: float | None = None

        def report(link: Connection) -> None:
            nonlocal opened_at
            opened_at = opened_at or time.monotonic()
            self._failures.pop(provider.name, None)
            notes = link.notes
            if why := self._failures.get(self._preferred):
                notes = (f"Using {provider.name} because {self._preferred} failed: {why}", *notes)
            self._publish(TunnelStatus("open", provider.name, link.url, notes))

        try:
            await provider.serve(local_url, report)
        except TunnelError as error:
            failure = error
        except ProgramError as error:
            failure = (FinalTunnelError if error.final else TunnelError)(str(error))
        except Exception as error:
            # The local server must outlive any fault of ours here.
            log.exception("The %s tunnel broke", provider.name)
            failure = TunnelError(f"Unexpected {type(error).__name__}. The log file has details.")
        log.warning("%s: %s", provider.name, failure)
        if opened_at is not None:
            note = f"The tunnel closed and is being restarted: {failure}"
            self._publish(TunnelStatus("opening", provider.name, notes=(note,)))
            return time.monotonic() - opened_at
        self._failures[provider.name] = str(failure)
        if isinstance(failure, RateLimitError):
            self._resting[provider.name] = time.monotonic() + RATE_LIMIT_SECONDS
        if isinstance(failure, FinalTunnelError):
            self._providers.remove(provider)
        return None

    def _reasons(self) -> tuple[str, ...]:
        return tuple(self._failures.values())

    def _publish(self, status: TunnelStatus) -> None:
        if status != self._status:
            about = status.url or " ".join(status.notes)
            log.info("The %s tunnel: %s. %s", status.provider, status.stage, about)
        self._status = status
        if status.stage == "opening" and not self._overdue:
            self._overdue = asyncio.get_running_loop().call_later(OPENING_SECONDS, self._give_way)
        elif status.stage != "opening" and self._overdue:
            self._overdue.cancel()
            self._overdue = None

    def _give_way(self) -> None:
        """Let those who wait on `opening` go on, while the attempt goes on too."""
        note = "The tunnel is slow to open. Still trying in the background; see the log file."
        self._publish(replace(self._status, stage="failed", notes=(*self._status.notes, note)))


def plan_tunnel(settings: ServerSettings, secrets: Secrets | None = None) -> Supervisor | None:
    """The supervisor for these settings, if they want a tunnel.

    It reads notebook secrets, so call it on the thread that runs the cell.
    """
    secrets = secrets or Secrets()
    if settings.tunnel == "none" or (settings.tunnel == "auto" and not hosted_notebook()):
        return None
    if settings.tunnel == "ngrok":
        return Supervisor([Ngrok(secrets.get("NGROK_AUTHTOKEN"))])
    providers: list[Provider] = [Cloudflare(settings.cloudflared, secrets.get("TUNNEL_TOKEN"))]
    if settings.tunnel == "auto" and (token := secrets.get("NGROK_AUTHTOKEN")):
        providers.append(Ngrok(token))
    return Supervisor(providers)
