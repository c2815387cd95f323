"""Hands out the upstreams' slots: in fair turns between callers, and on the right server.

An upstream serves in order of arrival and cannot be interrupted, so requests wait here instead.
"""

import asyncio
import contextlib
import time
from collections import Counter, OrderedDict, deque
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, field

from colab_llm.backends.upstream import wire
from colab_llm.backends.upstream.conversations import is_follow_up, prefixes
from colab_llm.backends.upstream.peer import Peer
from colab_llm.errors import NotReadyError
from colab_llm.generation import Request

PREFILL_CHARACTERS = 8192  # of one caller's prompts in prefill at an upstream: about a chunk
FEW = 8  # requests, of a caller who may take the last slot
SPARE_SECONDS = 0.1  # within which a few requests may turn out to be the start of many
DOUBT_SECONDS = 5.0  # for which a server that failed a request is the last choice
_HOMES = 4096


@dataclass(eq=False)
class SlotRequest:
    caller: str
    prefixes: list[int]
    is_follow_up: bool
    in_prefill: int  # characters, until the answer begins
    tried: Collection[Peer]
    since: float = field(default_factory=time.monotonic)
    granted: asyncio.Future[Peer] = field(default_factory=asyncio.Future)


class SlotScheduler:
    def __init__(self) -> None:
        self._running: dict[
            Peer, list[SlotRequest]
        ] = {}  # by live server, the longest unchosen first
        self._waiting: dict[str, deque[SlotRequest]] = {}  # by caller, the longest unserved first
        self._homes: OrderedDict[int, Peer] = OrderedDict()  # by prefix
        self._failed_at: dict[Peer, float] = {}

    @property
    def peers(self) -> list[Peer]:
        """The live ones, best first."""
        return sorted(self._running, key=lambda peer: (self._doubted(peer), self._load(peer)))

    def add(self, peer: Peer) -> None:
        self._running[peer] = []
        self._dispatch()

    def remove(self, peer: Peer) -> None:
        """Its answers under way go on, if they can."""
        del self._running[peer]
        self._failed_at.pop(peer, None)
        self._dispatch()

    def doubt(self, peer: Peer) -> None:
        if peer in self._running:
            self._failed_at[peer] = time.monotonic()

    @contextlib.asynccontextmanager
    async def turn(self, request: Request, tried: Collection[Peer]) -> AsyncIterator[SlotRequest]:
        """Wait for a slot, on a server not yet `tried` if there is one. Raises NotReadyError."""
        size = wire.size(request.prompt)
        turn = SlotRequest(request.caller, prefixes(request), is_follow_up(request), size, tried)
        self._waiting.setdefault(turn.caller, deque()).append(turn)
        self._dispatch()
        again = asyncio.get_running_loop().call_later(SPARE_SECONDS * 1.1, self._dispatch)
        try:
            await asyncio.shield(turn.granted)
            again.cancel()
            yield turn
        finally:
            again.cancel()
            if not turn.granted.done():
                self._leave_queue(turn)
            elif not turn.granted.exception() and turn.granted.result() in self._running:
                self._running[turn.granted.result()].remove(turn)
            self._dispatch()

    def begun(self, turn: SlotRequest) -> None:
        turn.in_prefill = 0
        self._dispatch()

    def _dispatch(self) -> None:
        while self._waiting and not self._running:
            turn = next(iter(self._waiting.values()))[0]
            self._leave_queue(turn)
            turn.granted.set_exception(no_upstream())
        while self._waiting and self._grant_one():
            pass

    def _grant_one(self) -> bool:
        held = Counter(turn.caller for turns in self._running.values() for turn in turns)
        free = sum(peer.slots for peer in self._running) - held.total()
        if not free:
            return False
        for caller in sorted(self._waiting, key=lambda caller: held[caller]):
            queue = self._waiting[caller]
            turn = queue[0]
            if free == 1 and held[caller]:  # the last slot is for whoever comes next
                is_few = held[caller] + len(queue) <= FEW
                if not is_few or time.monotonic() - turn.since < SPARE_SECONDS:
                    continue
            if peer := self._peer_for(turn):
                self._leave_queue(turn)
                if caller in self._waiting:
                    self._waiting[caller] = self._waiting.pop(caller)
                self._running[peer] = [*self._running.pop(peer), turn]
                self._remember(turn, peer)
                turn.granted.set_result(peer)
                return True
        return False

    def _peer_for(self, turn: SlotRequest) -> Peer | None:
        home = next((self._homes[p] for p in reversed(turn.prefixes) if p in self._homes), None)

        def has_room(peer: Peer) -> bool:
            in_prefill = sum(
                each.in_prefill for each in self._running[peer] if each.caller == turn.caller
            )
            is_prefilling = in_prefill and in_prefill + turn.in_prefill > PREFILL_CHARACTERS
            return len(self._running[peer]) < peer.slots and not is_prefilling

        def rank(peer: Peer) -> tuple[bool, bool, float, bool]:
            away = peer is not home
            return self._doubted(peer), away and turn.is_follow_up, self._load(peer), away

        fresh = [peer for peer in self._running if peer not in turn.tried] or self._running
        return min(filter(has_room, fresh), key=rank, default=None)

    def _remember(self, turn: SlotRequest, peer: Peer) -> None:
        for prefix in (*turn.prefixes[:1], *turn.prefixes[-2:]):
            self._homes[prefix] = peer
            self._homes.move_to_end(prefix)
        while len(self._homes) > _HOMES:
            self._homes.popitem(last=False)

    def _leave_queue(self, turn: SlotRequest) -> None:
        self._waiting[turn.caller].remove(turn)
        if not self._waiting[turn.caller]:
            del self._waiting[turn.caller]

    def _load(self, peer: Peer) -> float:
        return len(self._running[peer]) / peer.slots

    def _doubted(self, peer: Peer) -> bool:
        return time.monotonic() - self._failed_at.get(peer, -DOUBT_SECONDS) < DOUBT_SECONDS


def no_upstream() -> NotReadyError:
    return NotReadyError(
        "The model is not ready: no engine is answering. GET /health shows the progress."
    )
