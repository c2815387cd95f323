"""A limit on connections, and deadlines for clients that send slowly or stop reading.

uvicorn has no such deadlines, and its own limit would let idle strangers shut the team out.
"""

import asyncio
import contextlib
import resource
import time
from collections.abc import Iterable
from typing import Any

import h11
import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from colab_llm.api.http import limits
from colab_llm.api.http.auth import HAS_KEY
from colab_llm.api.http.errors import Failure

CONNECTIONS = 768  # above a full queue
ACCEPTED_AT_ONCE = 4  # the limit is only enforced a few turns of the loop after an accept
_WANTED_FILES = 4096
_SPARE_FILES = 80  # for children's pipes, model files and those just accepted
KEYLESS_BYTES = 64 * 2**20  # over all WebSockets that have yet to show a key
HEADER_SECONDS = 10.0
BODY_SECONDS = 20.0
BODY_BYTES_PER_SECOND = 16_384  # each that many bytes earn a body one more second
READ_SECONDS = 60.0
IDLE_SECONDS = 120  # above cloudflared's 90, so that it never reuses a connection as we close it

_FULL = Failure(503, "The server has too many connections. Try again shortly.")
_SLOW = Failure(408, "The request took too long to arrive. Send it again.")


def room_for_connections() -> int:
    """How many the limit on open files allows, once that is raised as far as is useful."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED_FILES:  # a negative one is no limit
        wanted = _WANTED_FILES if hard < 0 else min(hard, _WANTED_FILES)
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    if soft < 0:
        return CONNECTIONS
    return max(8, soft - psutil.Process().num_fds() - _SPARE_FILES)


class _Watched:
    transport: asyncio.Transport
    scope: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.since = self._last_read = time.monotonic()
        self.received = 0  # bytes, from then on
        self._unsent, self._resumed = 0, False

    @property
    def serves_a_key(self) -> bool:
        return HAS_KEY in (getattr(self, "scope", None) or ())

    def enforce_deadlines(self, now: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not self._unsent or unsent < self._unsent or self._resumed:
            self._last_read = now
        elif now - self._last_read > READ_SECONDS:
            self.transport.abort()
        self._unsent, self._resumed = unsent, False

    def resume_writing(self) -> None:
        self._resumed = True  # the buffer may be as full again by the next look
        super().resume_writing()  # type: ignore[misc]


class WebSocketConnection(_Watched, WebSocketsSansIOProtocol):
    """A browser's key is inside its first message, so that much is read from strangers too."""

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        if not self.serves_a_key and self.received > KEYLESS_BYTES // CONNECTIONS:
            strangers = (each for each in watched(self.connections) if not each.serves_a_key)
            if sum(each.received for each in strangers) > KEYLESS_BYTES:
                return self.transport.abort()
        return super().data_received(data)


class HttpConnection(_Watched, H11Protocol):
    _phase: object = None

    def __init__(self, *arguments: Any, room: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._most = min(CONNECTIONS, room)

    @property
    def serves_a_key(self) -> bool:
        return super().serves_a_key and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.since = time.monotonic()  # a tick since __init__ may have made the others look newer
        if len(self.connections) > self._most:
            self._make_room()

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        super().data_received(data)

    def enforce_deadlines(self, now: float) -> None:
        super().enforce_deadlines(now)
        state = self.conn.their_state
        idle = state is h11.IDLE and self.cycle is not None and not self.conn.trailing_data[0]
        if (phase := (self.cycle, state, idle)) != self._phase:
            self._phase, self.since, self.received = phase, now, 0
        if idle:  # uvicorn's own timer misses a body that ends after its refusal
            if now - self.since > IDLE_SECONDS:
                self.transport.close()
        elif state in (h11.IDLE, h11.SEND_BODY):
            earned = min(self.received, limits.BODY_BYTES) / BODY_BYTES_PER_SECOND
            if now - self.since > (HEADER_SECONDS if state is h11.IDLE else BODY_SECONDS + earned):
                self._refuse(_SLOW)

    def _make_room(self) -> None:
        """The connection that has gone longest without a valid request gives way."""
        live = [each for each in watched(self.connections) if not each.transport.is_closing()]
        if len(live) > self._most:
            oldest = min((each for each in live if not each.serves_a_key), key=lambda c: c.since)
            if oldest is self:
                self._refuse(_FULL)
            else:
                oldest.transport.abort()

    def _refuse(self, failure: Failure) -> None:
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            reply = failure.response()
            headers = [*reply.raw_headers, (b"connection", b"close"), (b"retry-after", b"5")]
            head = h11.Response(status_code=failure.status, headers=headers)
            self.transport.write(self.conn.send(head) + reply.body)
        self.transport.close()


def watched(connections: Iterable[object]) -> list[_Watched]:
    return [each for each in connections if isinstance(each, _Watched)]
