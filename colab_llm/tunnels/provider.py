"""What the supervisor asks of a tunnel provider."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, Protocol

from colab_llm.errors import TunnelError

CONNECT_SECONDS = 30.0  # from the start of a provider's program to its first connection
WATCH_SECONDS = 2.0  # between looks at an open tunnel


class FinalTunnelError(TunnelError):
    """Trying again cannot help: the owner must change something first."""


class RateLimitError(TunnelError):
    """Trying again soon would only prolong it."""


@dataclass(frozen=True)
class Connection:
    """A connected tunnel. Without a `url`, the notes say where the owner finds or sets it."""

    url: str | None
    notes: tuple[str, ...] = ()


class Provider(Protocol):
    name: str

    async def serve(self, local_url: str, report: Callable[[Connection], None]) -> NoReturn:
        """Open one tunnel and keep reporting it. Raises TunnelError when it fails or dies."""
