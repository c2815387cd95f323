"""--expires: a tunnel that closes by itself."""

import asyncio
import logging
import time
from datetime import timedelta

from colab_llm.tunnels.supervisor import Supervisor, TunnelStatus

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1


class TimedTunnel:
    """The time counts from the first opening, and restarts of the tunnel do not add to it."""

    def __init__(self, tunnel: Supervisor, lifetime: timedelta | None) -> None:
        self._tunnel, self._lifetime = tunnel, lifetime
        self.expires_at: float | None = None
        self.expired = False

    @property
    def status(self) -> TunnelStatus | None:
        return None if self.expired else self._tunnel.status

    async def run(self, local_url: str) -> None:
        if not self._lifetime:
            await self._tunnel.run(local_url)
            return
        async with asyncio.TaskGroup() as tasks:
            keeping = tasks.create_task(self._tunnel.run(local_url))
            # By the clock on the wall: a timer would stand still while a laptop sleeps.
            while not (keeping.done() or self.expired):
                if self.expires_at:
                    self.expired = time.time() >= self.expires_at
                elif self._tunnel.status.stage == "open":
                    self.expires_at = time.time() + self._lifetime.total_seconds()
                if self.expired:
                    log.info("The public URL has expired.")
                    keeping.cancel()
                await asyncio.sleep(_POLL_SECONDS)
