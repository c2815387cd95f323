"""Who gets in. The guard stands before the router, so a new route is closed unless listed."""

import asyncio
import base64
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from starlette import status
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException, WebSocketException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from colab_llm.api.admin import OWNERS_PATHS
from colab_llm.api.http import limits
from colab_llm.api.http.bodies import parse_message
from colab_llm.api.http.records import RECORD
from colab_llm.api.http.wrong_keys import WrongKeyLimit
from colab_llm.api.service import Service
from colab_llm.concurrency import CALLER
from colab_llm.errors import RequestError
from colab_llm.team.members import Member

HAS_KEY = "colab_llm.has_key"  # in the scope of a request that was let in
# Not Basic: a browser would store the key and attach it for any other site.
_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_WRONG = "The API key is missing, wrong or revoked."
_REVOKED = "The API key was revoked, or has expired. Ask the owner for another."


class KeyGuard:
    def __init__(self, app: ASGIApp, service: Service, open_paths: Collection[str]) -> None:
        self._app = app
        self._team, self._ledger = service.team, service.ledger
        self._open_paths = open_paths
        self._wrong_keys = WrongKeyLimit()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") in ("GET", "HEAD") and scope["path"] in self._open_paths:
            return await self._app(scope, receive, send)
        keys = _keys_in_headers(scope)
        if member := self._identify(keys):
            return await self._let_in(member, scope, receive, send)
        if scope["type"] == "websocket":
            return await self._await_key(keys, scope, receive, send)
        self._count_failure(keys)
        raise HTTPException(
            401,
            f"{_WRONG} Send it as 'Authorization: Bearer KEY', "
            "as 'x-api-key: KEY' or as the password of HTTP Basic.",
            _CHALLENGE,
        )

    def _identify(self, keys: tuple[bytes, ...]) -> Member | None:
        return next(filter(None, map(self._team.identify, keys)), None)

    def _count_failure(self, keys: tuple[bytes, ...]) -> None:
        if any(keys):
            self._wrong_keys.count(keys)

    async def _let_in(self, member: Member, scope: Scope, receive: Receive, send: Send) -> None:
        self._ledger.enter(RECORD.get(), member)
        if scope["path"].startswith(OWNERS_PATHS) and not member.is_owner:
            raise HTTPException(403, "This route takes the owner's key alone.")
        scope[HAS_KEY] = True
        CALLER.set(member.id)
        loop = asyncio.get_running_loop()
        revoked: asyncio.Future[None] = loop.create_future()
        with self._team.watching(member, partial(loop.call_soon_threadsafe, revoked.cancel)):
            await self._app(scope, partial(_receive_unless, revoked, scope, receive), send)

    async def _await_key(
        self, tried: tuple[bytes, ...], scope: Scope, receive: Receive, send: Send
    ) -> None:
        """A browser cannot set a WebSocket's headers, so its key comes in the first message."""
        connect = await receive()
        await send({"type": "websocket.accept"})
        first: Message = {}
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.KEY_WAIT_SECONDS):
                first = await receive()
        key = _key_in_message(first)
        if member := self._team.identify(key):
            replay = _Replay([connect, first], receive, send)
            await self._let_in(member, scope, replay.receive, replay.send)
            return
        self._count_failure((*tried, key))
        if first.get("type") != "websocket.disconnect":
            await send(_closing(f"{_WRONG} Send it as a header or api_key."))


async def _receive_unless(revoked: asyncio.Future[None], scope: Scope, receive: Receive) -> Message:
    """Whatever takes time listens for its client's leaving, and so learns of a revocation too.

    It then fails as it would for any error: in its own dialect, and with its work cancelled.
    """
    reading = asyncio.ensure_future(receive())
    try:
        either: list[asyncio.Future[Any]] = [reading, revoked]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        reading.cancel()
    if not revoked.done():
        return reading.result()
    RECORD.get().fault = "revoked"
    if scope["type"] == "websocket":
        raise WebSocketException(status.WS_1008_POLICY_VIOLATION, _REVOKED)
    raise HTTPException(401, _REVOKED, _CHALLENGE)


class _Replay:
    """Shows a route a WebSocket from its start, though the guard has accepted and read it."""

    def __init__(self, read: list[Message], receive: Receive, send: Send) -> None:
        self._read = read
        self._receive = receive
        self._send = send
        self._accepted = False

    async def receive(self) -> Message:
        return self._read.pop(0) if self._read else await self._receive()

    async def send(self, message: Message) -> None:
        if self._accepted:
            await self._send(message)
        elif message["type"] == "websocket.accept":
            self._accepted = True
        elif message["type"] != "websocket.http.response.body":
            # It is too late to refuse the handshake, and a normal close would look like an answer.
            await self._send(_closing("There is no WebSocket at this path."))


def _closing(reason: str) -> Message:
    return {"type": "websocket.close", "code": status.WS_1008_POLICY_VIOLATION, "reason": reason}


def _keys_in_headers(scope: Scope) -> tuple[bytes, ...]:
    """The first header of each kind, so that one request cannot carry a list of guesses."""
    headers = Headers(raw=[(name.lower(), value) for name, value in scope["headers"]])
    scheme, _, credentials = headers.get("authorization", "").encode("latin-1").partition(b" ")
    keys = [headers.get("x-api-key", "").encode("latin-1")]
    if scheme.lower() == b"bearer":
        keys.append(credentials.strip())
    elif scheme.lower() == b"basic":
        with suppress(ValueError):
            keys.append(base64.b64decode(credentials).partition(b":")[2])
    return tuple(filter(None, keys))


def _key_in_message(message: Message) -> bytes:
    try:
        key = parse_message(message).get("api_key")
    except RequestError:
        return b""
    return key.encode() if isinstance(key, str) else b""
