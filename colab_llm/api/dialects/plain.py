"""The plain-text dialect of the Colab GPTQ and ExLlama servers: two routes and two WebSockets."""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace

from fastapi import APIRouter, Response, WebSocket, WebSocketDisconnect
from pydantic import ConfigDict

from colab_llm.api.fields.sampling import MaxTokens, Options
from colab_llm.api.http.bodies import JsonRoute, message_bytes, read_body
from colab_llm.api.http.streaming import JsonReply, Pieces, RawReply, send_frames
from colab_llm.backends.base import Inference, ModelInfo
from colab_llm.generation import Event, Request, Sampling, Text

_DEFAULTS = Sampling(
    temperature=0.3,
    top_p=0.8,
    top_k=30,
    typical=0.5,
    repetition_penalty=1.2,
    repetition_sustain=256,
    repetition_decay=128,
)


class PlainRequest(Options):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"text": "The capital of France is", "max_tokens": 16}]}
    )

    text: str
    """The prompt, as it is."""
    max_tokens: MaxTokens = 256

    def request(self, model: ModelInfo) -> Request:
        # Another engine may lack some of these filters, which is no fault of the request's.
        defaults = replace(_DEFAULTS, **{name: getattr(Sampling(), name) for name in model.lacks})
        return self.request_for(self.text, defaults, self.max_tokens)


def routes(backend: Inference) -> APIRouter:
    router = APIRouter(tags=["Plain text"], route_class=JsonRoute)

    @router.post("/completion", response_model=str)
    async def completion(body: PlainRequest) -> Response:
        """The new text as a JSON string, without leading whitespace. Also `WS /ws/completion`."""
        return JsonReply(await backend.generate(body.request(backend.model)), _whole)

    @router.post(
        "/completion_stream",
        response_class=Response,
        responses={200: {"content": {RawReply.media_type: {}}}},
    )
    async def completion_stream(body: PlainRequest) -> Response:
        """The new text in raw chunks, with no `data:` framing. Also `WS /ws/completion_stream`."""
        return RawReply(await backend.generate(body.request(backend.model)), _pieces)

    @router.websocket("/ws/completion")
    async def ws_completion(websocket: WebSocket) -> None:
        await answer(websocket, _one_piece)

    @router.websocket("/ws/completion_stream")
    async def ws_completion_stream(websocket: WebSocket) -> None:
        await answer(websocket, _pieces)

    async def answer(websocket: WebSocket, render: Pieces) -> None:
        await websocket.accept()
        message = await websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        body = await read_body(PlainRequest, message_bytes(message))
        await send_frames(websocket, await backend.generate(body.request(backend.model)), render)

    return router


async def _pieces(events: AsyncIterator[Event]) -> AsyncGenerator[str]:
    async for event in events:
        if isinstance(event, Text):
            yield event.text


async def _whole(events: AsyncIterator[Event]) -> str:
    return "".join([piece async for piece in _pieces(events)]).lstrip()


async def _one_piece(events: AsyncIterator[Event]) -> AsyncGenerator[str]:
    yield await _whole(events)
