"""Sends an answer that takes time: keeps the line open, and stops work when the client leaves.

sse-starlette is not used. It patches uvicorn and keeps one shutdown flag for the whole process,
where a notebook starts and stops many servers, and it covers only one of these kinds of reply.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from colab_llm.api.http.errors import explain
from colab_llm.backends.backlog import Backlog
from colab_llm.concurrency import together
from colab_llm.generation import Event

# Cloudflare gives up after 125 s of silence.
KEEP_ALIVE_SECONDS = 15.0
HOLD_STATUS_SECONDS = 50.0  # until the 200 is sent, a failure can still have its own status
_BURST = 4  # pieces. asyncio complains from the fifth write to a lost connection

_Step = TypeVar("_Step")
Json = dict[str, Any]
Events = AsyncGenerator[Event]
Pieces = Callable[[AsyncIterator[Event]], AsyncGenerator[str]]


def dumps(value: object) -> str:
    # ASCII, since some clients split a stream into lines at U+2028 and U+0085 too.
    return to_json(value, ensure_ascii=True).decode()


async def dumps_in_turns(value: object) -> str:
    """An object's lists an item at a time, so that a batch's answer stalls no other stream."""
    if isinstance(value, dict):
        members = [f"{dumps(name)}:{await dumps_in_turns(each)}" for name, each in value.items()]
        return "{" + ",".join(members) + "}"
    if not isinstance(value, list) or len(value) < 2:
        return dumps(value)
    items = []
    for item in value:
        items.append(dumps(item))
        await asyncio.sleep(0)
    return "[" + ",".join(items) + "]"


class _Reply(Response):
    """Owns `events`, and closes it however the reply ends."""

    filler = ""  # what can be sent at any time without changing the answer

    def __init__(self, events: AsyncGenerator[Any], hold_status: float) -> None:
        self.status_code = 200
        self.background = None
        # A proxy that compresses or buffers would hold back tokens and filler.
        self.init_headers({"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"})
        self._events = events
        self._hold_status = hold_status
        self._started = self._ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            jobs = self._write(), self._keep_alive(), _hang_up(receive)
            await together(*jobs, until=asyncio.FIRST_COMPLETED)
        except Exception as error:
            if not self._started:
                raise
            await self._fail(explain(error).body(scope))

    async def _write(self) -> None:
        raise NotImplementedError

    async def _fail(self, error: Json) -> None:
        """After a 200. A body that is left open is cut by the server, which any client notices."""

    async def _keep_alive(self) -> None:
        await asyncio.sleep(self._hold_status)
        await self._put("")
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await self._put(self.filler)

    async def _put(self, text: str, last: bool = False) -> None:
        if self._ended:  # filler can fall due between the last piece and its own cancellation
            return
        self._ended = last
        body = text.encode()
        if not self._started:
            self._started = True
            if last:
                self.headers["Content-Length"] = str(len(body))
            start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
            await self._send(start)
        if body or last:
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})


class JsonReply(_Reply):
    media_type = "application/json"
    filler = " "

    def __init__(
        self,
        events: AsyncGenerator[_Step],
        render: Callable[[AsyncIterator[_Step]], Awaitable[object]],
    ) -> None:
        super().__init__(events, HOLD_STATUS_SECONDS)
        self._render = render

    async def _write(self) -> None:
        async with aclosing(self._events), aclosing(_held(self._events)) as events:
            answer = await self._render(events)
        await self._put(await dumps_in_turns(answer), last=True)

    async def _fail(self, error: Json) -> None:
        # Still cut: OpenAI's SDK takes any whole JSON under a 200 for an answer.
        await self._put(dumps(error))


async def _held(steps: AsyncIterator[_Step]) -> AsyncGenerator[_Step]:
    """All of them stay in memory until the answer is whole."""
    backlog = Backlog()
    async for step in steps:
        if isinstance(step, Event):
            backlog.add(step)
        yield step


class RawReply(_Reply):
    """Text with no framing, so there is no room for filler or for an error."""

    media_type = "text/event-stream"

    def __init__(self, events: Events, render: Pieces) -> None:
        super().__init__(events, HOLD_STATUS_SECONDS)
        self._render = render

    async def _write(self) -> None:
        await _relay(self._events, self._render, self._put)
        await self._put("", last=True)


class SseReply(RawReply):
    """Server-sent events. `render` yields whole events, as `sse` makes them."""

    filler = ": keep-alive\n\n"

    def __init__(self, events: Events, render: Pieces, render_error: Callable[[Json], str]) -> None:
        super().__init__(events, render)
        self._hold_status = 0
        self._render_error = render_error

    async def _fail(self, error: Json) -> None:
        await self._put(self._render_error(error), last=True)


class JsonLinesReply(SseReply):
    """A JSON object on each line. Clients can parse a space before one, but no empty line."""

    media_type = "application/x-ndjson"
    filler = " "

    def __init__(self, events: Events, render: Pieces) -> None:
        super().__init__(events, render, json_line)


def json_line(data: Json) -> str:
    return f"{dumps(data)}\n"


def sse(data: Json) -> str:
    return f"data: {dumps(data)}\n\n"


def named_sse(data: Json) -> str:
    return f"event: {data['type']}\n{sse(data)}"


async def send_frames(websocket: WebSocket, events: Events, render: Pieces) -> None:
    """A text frame a piece, then a normal close. The server's pings keep the line open."""

    async def write() -> None:
        await _relay(events, render, websocket.send_text)
        await websocket.close()

    await together(write(), _hang_up(websocket.receive), until=asyncio.FIRST_COMPLETED)


async def _relay(events: Events, render: Pieces, put: Callable[[str], Awaitable[None]]) -> None:
    """A backlog must let the loop run, to serve others and to notice that the client has gone."""
    sent = 0
    async with aclosing(events), aclosing(render(events)) as pieces:
        async for piece in pieces:
            await put(piece)
            if (sent := sent + 1) % _BURST == 0:
                await asyncio.sleep(0)


async def _hang_up(receive: Receive) -> None:
    while not (await receive())["type"].endswith(".disconnect"):
        pass
