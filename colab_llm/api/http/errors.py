"""What a client is told when a request fails. Neither replies nor logs repeat what it sent."""

import logging
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette import status
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketDisconnect

from colab_llm.errors import (
    BusyError,
    ColabLLMError,
    ContextLengthError,
    NotReadyError,
    RequestError,
)

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5
_SHAPE = "colab_llm.error_shape"  # in a request's scope
TOO_LONG = "context_length_exceeded"
_CODES = {401: "invalid_api_key", 403: "permission_denied", 413: "request_too_large"}
_ROUTER_MESSAGES = {
    "Not Found": "There is no such route. OpenAI clients need a base URL that ends in /v1, and "
    "Anthropic and Ollama clients one that does not; /docs lists the routes.",
    "Method Not Allowed": "This route takes another method. /docs lists the routes.",
}
_CLOSE_CODES = {
    400: status.WS_1007_INVALID_FRAME_PAYLOAD_DATA,
    401: status.WS_1008_POLICY_VIOLATION,
    403: status.WS_1008_POLICY_VIOLATION,
    429: status.WS_1013_TRY_AGAIN_LATER,
    503: status.WS_1013_TRY_AGAIN_LATER,
}
_CLOSE_REASON_BYTES = 123  # all that a close frame holds


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: ErrorDetail


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def body(self, scope: Scope | None = None) -> dict[str, Any]:
        """In the shape of the request's dialect."""
        shape: ErrorShape = (scope or {}).get(_SHAPE, default_shape)
        return shape(self)

    def response(self, scope: Scope | None = None) -> Response:
        return JSONResponse(self.body(scope), self.status, self.headers)

    def close_frame(self) -> Message:
        """A WebSocket's only way to say it: a text frame would be taken for the model's words."""
        return {
            "type": "websocket.close",
            "code": _CLOSE_CODES.get(self.status, status.WS_1011_INTERNAL_ERROR),
            "reason": self.message.encode()[:_CLOSE_REASON_BYTES].decode(errors="ignore"),
        }


ErrorShape = Callable[[Failure], dict[str, Any]]


def default_shape(failure: Failure) -> dict[str, Any]:
    """OpenAI's, which also serves the routes whose dialect has none of its own."""
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    detail = ErrorDetail(message=failure.message, type=kind, param=failure.param, code=failure.code)
    return ErrorReply(error=detail).model_dump()


def explain(error: Exception) -> Failure:
    """The client's view of `error`. One that nobody expected is logged."""
    match error:
        case ContextLengthError():
            return Failure(400, str(error), error.param, TOO_LONG)
        case RequestError():
            return Failure(400, str(error), error.param)
        case NotReadyError():
            retry = {"Retry-After": str(_RETRY_SECONDS)}
            return Failure(503, str(error), code="model_not_ready", headers=retry)
        case BusyError():
            retry = {"Retry-After": str(error.seconds)}
            return Failure(429, str(error), code="rate_limit_exceeded", headers=retry)
        case ColabLLMError():
            return Failure(500, str(error))
        case RequestValidationError():
            return explain(invalid_request(error.errors()[0]))
        case HTTPException(status_code=code, detail=detail):
            message = _ROUTER_MESSAGES.get(detail, detail)
            name = "unknown_url" if detail == "Not Found" else _CODES.get(code)
            return Failure(code, message, code=name, headers=error.headers or {})
    # The frames without the message, which may quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return Failure(500, "The server failed on this request. Its log file says where.")


def invalid_request(fault: Mapping[str, Any]) -> RequestError:
    """One of pydantic's faults, without the input that it carries."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
    param = "".join(steps).removeprefix(".body").removeprefix(".")
    reason = fault["msg"].removeprefix("Value error, ")
    return RequestError(f"{param or 'The request'}: {reason}.", param or None)


async def respond_to(connection: HTTPConnection, error: Exception) -> Response:
    """Replaces FastAPI's handlers, which have another shape and echo the input."""
    return explain(error).response(connection.scope)


class ReportFailures:
    """Answers for any error. Starlette's last resort would skip CORS, and log the message."""

    def __init__(self, app: ASGIApp, shapes: Mapping[str, ErrorShape]) -> None:
        """`shapes` are by how a dialect's paths start: a key is refused before any routing."""
        self._app, self._shapes = app, shapes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for paths, shape in self._shapes.items():
            if scope["path"].startswith(paths):
                scope[_SHAPE] = shape
        try:
            await self._app(scope, receive, send)
        except (ClientDisconnect, WebSocketDisconnect):
            pass
        except Exception as error:
            failure = explain(error)
            if scope["type"] == "http":
                await failure.response(scope)(scope, receive, send)
            else:
                with suppress(OSError, RuntimeError):  # it has closed already
                    await send(failure.close_frame())
