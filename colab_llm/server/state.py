"""All that the owner is shown of a server."""

from collections.abc import Callable
from dataclasses import dataclass, field

from colab_llm.backends.base import ModelInfo, Status
from colab_llm.team.members import Invite, link_to
from colab_llm.tunnels.supervisor import TunnelStatus


@dataclass(frozen=True)
class State:
    local_url: str
    api_key: str = field(repr=False)  # the owner's
    key_is_new: bool  # a key that the owner gave is never shown
    status: Status = field(default_factory=Status)
    model: ModelInfo | None = None  # set while the stage is `ready`
    tunnel: TunnelStatus | None = None  # None where no tunnel was asked for, or it has expired
    error: str | None = None  # why the stage is `failed`
    guest_key: str = field(default="", repr=False)
    invites: tuple[Invite, ...] = ()
    expires_at: float | None = None  # in seconds since the epoch, once the tunnel has opened
    switching_to: str | None = None
    switch_failure: str | None = None  # it is among the notes too
    server_notes: tuple[str, ...] = ()

    @property
    def url(self) -> str:
        return (self.tunnel and self.tunnel.url) or self.local_url

    @property
    def link(self) -> str:
        return link_to(self.url, self.guest_key)

    @property
    def shown_key(self) -> str | None:
        return self.api_key if self.key_is_new else None

    @property
    def notes(self) -> tuple[str, ...]:
        return self.status.notes + (self.tunnel.notes if self.tunnel else ()) + self.server_notes

    @property
    def waiting_for(self) -> tuple[str, float | None] | None:
        """The stage and its progress, for a progress bar."""
        if self.settled or self.status.stage in ("failed", "stopped"):
            return None
        return (
            ("opening the tunnel", 1) if self.model else (self.status.stage, self.status.progress)
        )

    @property
    def settled(self) -> bool:
        """The model answers, and the tunnel is open or has given up."""
        return self.model is not None and not (self.tunnel and self.tunnel.stage == "opening")


View = Callable[[State], None]  # called on the server's thread with each new state
