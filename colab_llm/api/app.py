"""Puts the routes behind their guards, and the whole inside a uvicorn server."""

import asyncio
import errno
import logging
import socket
import time
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware import Middleware
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from colab_llm.api import admin, page, status
from colab_llm.api.dialects import helm, plain, rerank
from colab_llm.api.dialects.anthropic import errors as anthropic_errors
from colab_llm.api.dialects.anthropic import routes as anthropic
from colab_llm.api.dialects.ollama import embeddings as ollama_embeddings
from colab_llm.api.dialects.ollama import errors as ollama_errors
from colab_llm.api.dialects.ollama import models as ollama_models
from colab_llm.api.dialects.ollama import routes as ollama
from colab_llm.api.dialects.openai import chat, completions, embeddings, models
from colab_llm.api.dialects.responses import routes as responses
from colab_llm.api.http import connections, limits, streaming
from colab_llm.api.http.auth import KeyGuard
from colab_llm.api.http.errors import ErrorReply, ReportFailures, respond_to
from colab_llm.api.http.records import RecordRequests
from colab_llm.api.metering import MeteredBackend, MeteredEmbedder
from colab_llm.api.service import Service

log = logging.getLogger(__name__)

_DIALECTS = (models, chat, completions, responses, anthropic, ollama, helm, plain)
_ERROR_SHAPES = {
    anthropic_errors.PATHS: anthropic_errors.error_body,
    ollama_errors.PATHS: ollama_errors.error_body,
}
_OPEN_PATHS = frozenset({"/docs", "/openapi.json", "/health", *page.OPEN_PATHS})
_CHAT_PATHS = (
    *("/v1/chat/", "/chat/", "/v1/responses", "/v1/messages"),
    *("/api/chat", "/api/generate", "/tokenize"),
)
_APART = "sandbox allow-scripts allow-forms allow-downloads"  # in an origin of its own
_GRACE_SECONDS = 0.5
_BACKLOG = 2048  # connections that wait to be accepted


def create_app(service: Service) -> FastAPI:
    def takes_images(path: str) -> bool:
        is_chat = path.startswith(_CHAT_PATHS)
        return is_chat and service.models.status.stage == "ready" and service.models.model.sees

    app = _App(
        title="colab_llm",
        description="Press **Authorize** and paste the key to try a route.",
        version="1",
        docs_url=None,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        exception_handlers={HTTPException: respond_to, RequestValidationError: respond_to},
        middleware=[  # outermost first, so that every refusal carries the CORS headers
            Middleware(
                CORSMiddleware,
                allow_origins=["*"],
                allow_methods=["*"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["Retry-After"],
            ),
            Middleware(RecordRequests, ledger=service.ledger),
            Middleware(ReportFailures, shapes=_ERROR_SHAPES),
            Middleware(KeyGuard, service=service, open_paths=_OPEN_PATHS),
            Middleware(limits.BodyLimit, ledger=service.ledger, takes_images=takes_images),
        ],
    )

    @app.api_route("/docs", methods=["GET", "HEAD"], include_in_schema=False)
    async def docs() -> Response:
        """Its script comes from a CDN, and must not reach the key and chats that the page keeps."""
        response = get_swagger_ui_html(openapi_url="/openapi.json", title=app.title)
        response.headers["Content-Security-Policy"] = _APART
        return response

    backend = MeteredBackend(service.models, service.ledger)
    embedder = service.embedder and MeteredEmbedder(service.embedder, service.ledger)
    errors = {"model": ErrorReply, "description": "An error"}
    routers = [
        *(dialect.routes(backend) for dialect in _DIALECTS),
        *(dialect.routes(embedder) for dialect in (embeddings, ollama_embeddings, rerank)),
        ollama_models.routes(backend, embedder),
        status.me_routes(service),
        admin.routes(service),
    ]
    for router in routers:
        app.include_router(router, responses={"default": errors})
    app.include_router(status.health_routes(service))
    app.include_router(page.routes())
    return app


def create_http_server(service: Service) -> uvicorn.Server:
    """A server to run with `await server.serve([socket])` and to end with `should_exit = True`."""
    room = connections.room_for_connections()
    service.ledger.most_open = room // 3  # so that no key can take all the connections
    config = uvicorn.Config(
        create_app(service),
        http=partial(connections.HttpConnection, room=room),  # type: ignore[arg-type]
        backlog=connections.ACCEPTED_AT_ONCE,
        ws=connections.WebSocketConnection,
        proxy_headers=False,  # anyone can write them
        lifespan="off",
        log_config=None,
        access_log=False,
        log_level="warning",  # below this, uvicorn logs a WebSocket's headers and frames
        server_header=False,
        timeout_keep_alive=connections.IDLE_SECONDS,
        timeout_graceful_shutdown=1,
        ws_max_size=limits.BODY_BYTES,
        ws_per_message_deflate=False,  # a frame is one token
        ws_ping_interval=streaming.KEEP_ALIVE_SECONDS,
        ws_ping_timeout=None,  # a blocking client answers pings only while it reads
    )
    return _Server(config)


class _App(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Stray slashes do not count. The router's redirect would send a tunnel's client, with
        its key and its prompt, to plain HTTP."""
        scope["path"] = "/" + "/".join(filter(None, scope["path"].split("/")))
        await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        """With the key, for the Authorize button: FastAPI cannot see what KeyGuard asks for."""
        spec = super().openapi()
        spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path in spec["paths"].keys() - _OPEN_PATHS:
            for operation in spec["paths"][path].values():
                operation["security"] = [{"key": []}]
        return spec


class _Server(uvicorn.Server):
    _quiet_until = 0.0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # asyncio leaves Nagle's algorithm on for a socket made with protocol 0, the default,
        # which can hold a token back for 40 ms. Connections inherit the listener's setting.
        for listener in sockets or []:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)
        await super().startup(sockets)
        # asyncio has one number for this queue and for how many it accepts at once.
        for listener in sockets or []:
            listener.listen(_BACKLOG)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """asyncio would print a traceback for each connection that it has no file for."""
        if getattr(context.get("exception"), "errno", None) not in (errno.EMFILE, errno.ENFILE):
            loop.default_exception_handler(context)
        elif time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + 60
            log.warning("Connections are waiting, as no more files can be open. Raise ulimit -n.")

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # a tick is 0.1 s
            now = time.monotonic()
            for connection in connections.watched(self.server_state.connections):
                connection.enforce_deadlines(now)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn's own timeout cancels handlers, but leaves a stalled client's socket open.
        timer = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop_connections)
        try:
            await super().shutdown(sockets)
        finally:
            timer.cancel()

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
