"""The upstreams as they come and go: one that fails is dropped, and taken back once it answers."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from colab_llm.backends.base import Status
from colab_llm.backends.upstream.client import UpstreamClient
from colab_llm.backends.upstream.identify import identify, models
from colab_llm.backends.upstream.peer import Peer
from colab_llm.backends.upstream.refusals import UpstreamError
from colab_llm.backends.upstream.slots import SlotScheduler
from colab_llm.chat.formats import PromptFormat
from colab_llm.generation import Sampling
from colab_llm.processes.supervision import Outage
from colab_llm.settings import ModelSettings

log = logging.getLogger(__name__)

WATCH_SECONDS = 2.0  # between looks at a live server
RETRY_SECONDS = 0.5  # between looks at one that is away
HUNG_SECONDS = 30.0  # of no answer, after which its open streams are given up


@dataclass
class Facts:
    """What whoever brings the servers knows, beyond what they tell."""

    status: Status = field(default_factory=Status)  # until one answers
    name: str | None = None
    device: str | None = None
    context: int | None = None
    sampling: Sampling | None = None
    has_template: bool = True
    chat_format: PromptFormat | None = None
    notes: dict[str, str] = field(default_factory=dict)  # by subject


class Fleet:
    def __init__(self, settings: ModelSettings) -> None:
        self.turns = SlotScheduler()
        self.has_served = False
        self.facts = Facts(context=settings.max_seq_len)
        self.troubles: dict[str, UpstreamError] = {}  # by name, of those that are away
        self._settings = settings
        self._alarms: dict[Peer, asyncio.Event] = {}

    def report(self, peer: Peer) -> None:
        """It failed a request: look at it now."""
        self.turns.doubt(peer)
        if alarm := self._alarms.get(peer):
            alarm.set()

    async def attend(self, name: str, link: UpstreamClient, met: Callable[[Peer], None]) -> None:
        """Use the server whenever it answers. Returns if it has done so, and has long ceased to."""
        left, wanted = None, self._settings.repo_id if self._settings.upstream else None
        while left is None or time.monotonic() - left < HUNG_SECONDS:
            try:
                peer = await identify(link, wanted)
                met(peer)
                if slots := self._settings.upstream_slots:
                    peer.slots = min(slots, peer.slots) if peer.tells_slots else slots
                log.info("%s answers: %s with %d slots.", name, peer.kind, peer.slots)
                self.troubles.pop(name, None)
                try:
                    await self._use(peer)
                finally:
                    left = time.monotonic()
            except UpstreamError as error:
                if name not in self.troubles or self.troubles[name].what != error.what:
                    log.info("%s %s. It is not used until it answers.", name, error.what)
                self.troubles[name] = error
                if error.status == 503:  # alive, and loading
                    left = None
                    await self._read_progress(link)
                await asyncio.sleep(RETRY_SECONDS)

    async def _use(self, peer: Peer) -> None:
        """Until it serves another model. Raises UpstreamError when it fails to answer."""
        alarm = self._alarms[peer] = asyncio.Event()
        self.turns.add(peer)
        self.has_served = True
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(alarm.wait(), WATCH_SECONDS)
                alarm.clear()
                if peer.model not in [each.id for each in await models(peer.link)]:
                    return
        finally:
            del self._alarms[peer]
            self.turns.remove(peer)

    async def _read_progress(self, link: UpstreamClient) -> None:
        """Another colab_llm tells how far its start has come."""
        with contextlib.suppress(UpstreamError, ValidationError):
            _, health = await link.call(f"{link.root}/health")
            told = TypeAdapter(Status).validate_json(health)
            if told.stage == "restarting":
                why = "An engine behind this server failed, and is being started again."
                self.facts.status = Status(told.stage, outage=Outage(why, why))
            elif told.stage in ("downloading", "loading", "warming up"):
                outage = self.facts.status.outage
                self.facts.status = Status(told.stage, told.progress, outage=outage)
