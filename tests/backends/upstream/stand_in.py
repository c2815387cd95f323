"""An OpenAI-compatible server on loopback whose answers are scripted, and a backend before it."""

import asyncio
import contextlib
import json

from colab_llm.backends.manager import ModelManager
from colab_llm.generation import Chat, Message, Text
from colab_llm.settings import Settings

KEY = "the-upstreams-key"
HOLD = "wait until released"
CUT = "drop the connection"
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


GREETING = [delta(content="Hi"), delta(content=" you"), delta("stop"), USAGE]
LONG = [delta(content="Hi"), HOLD, delta("stop")]


def said(*contents, **options):
    roles = ("user", "assistant")
    return Chat(tuple(Message(roles[i % 2], text) for i, text in enumerate(contents)), **options)


class StandIn:
    """`script` is a list of chunks, raw bytes, HOLDs and CUTs; or a status and an error's text."""

    def __init__(self, owner="acme", models=("tiny",)):
        self.owner, self.models, self.script = owner, models, GREETING
        self.bodies, self.heads = [], []
        self.open = {}  # by the writer of each answer under way, its body
        self.released = asyncio.Event()
        self.is_hung = self.is_loading = False
        self.unknown_field = None  # a request that has it is refused
        self.port = 0

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port, limit=2**20)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def die(self):
        self._server.close()
        for writer in self.open:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
            head = {name.lower(): value for name, value in (line.split(": ") for line in lines)}
            body = json.loads(await reader.readexactly(int(head.get("content-length", 0))) or "{}")
            self.heads.append(head)
            path = first.split()[1]
            if self.is_hung:
                await reader.read()
            elif self.is_loading:
                _reply(writer, 503, {})
            elif head.get("authorization") != f"Bearer {KEY}":
                _reply(writer, 401, {"error": f"not {head.get('authorization')}"})
            elif path == "/v1/models":
                listed = [{"id": name, "owned_by": self.owner} for name in self.models]
                _reply(writer, 200, {"data": listed})
            elif self.unknown_field in body:
                _reply(writer, 422, {"detail": [{"loc": ["body", self.unknown_field]}]})
            elif path.startswith("/v1/") and path.endswith("completions"):
                self.bodies.append(body)
                self.open[writer] = body
                try:
                    await self._answer(reader, writer)
                finally:
                    del self.open[writer]
            else:
                _reply(writer, 404, {})

    async def _answer(self, reader, writer):
        if isinstance(self.script, tuple):
            return _reply(writer, self.script[0], {"error": {"message": self.script[1]}})
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        for step in self.script:
            if step == HOLD:
                waits = [asyncio.ensure_future(w) for w in (self.released.wait(), reader.read())]
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                for wait in waits:
                    wait.cancel()
            elif step == CUT:
                return None
            elif isinstance(step, bytes):
                writer.write(step)
            else:
                data = json.dumps(step, ensure_ascii=False)
                writer.write(f": a comment\r\n\r\ndata: {data}\r\n\r\n".encode())
        return writer.write(b"data: [DONE]\r\n\r\n")


def _reply(writer, status, content):
    writer.write(f"HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n{json.dumps(content)}".encode())


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@contextlib.asynccontextmanager
async def running(**options):
    """A backend that is ready. Raises what its start raises."""
    backend = ModelManager(Settings.parse(**options).of_the_model, None, lambda: False)
    task = asyncio.create_task(backend.run())
    try:
        await until(lambda: task.done() or backend.status.stage == "ready")
        if task.done():
            task.result()
        yield backend
    finally:
        task.cancel()
        await asyncio.wait([task])


@contextlib.asynccontextmanager
async def before(*stand_ins, **options):
    for each in stand_ins:
        await each.start()
    urls = ",".join(each.url for each in stand_ins)
    try:
        async with running(**{"upstream": urls, "upstream_key": KEY} | options) as backend:
            await until(lambda: len(backend.status.notes) >= len(stand_ins))
            yield backend
    finally:
        for each in stand_ins:
            each.die()


async def events(backend, request):
    return [event async for event in await backend.generate(request)]


async def text(backend, request):
    return "".join(each.text for each in await events(backend, request) if isinstance(each, Text))
