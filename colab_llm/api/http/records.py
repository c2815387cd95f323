"""Opens an account of each request, and closes it however the request ends."""

from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from colab_llm.team.ledger import Ledger
from colab_llm.team.members import Member
from colab_llm.team.record import RequestRecord

RECORD: ContextVar[RequestRecord] = ContextVar("record")
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "WS")


def caller() -> Member:
    """Whose request is being served. Only behind the key guard."""
    member = RECORD.get().member
    assert member
    return member


class RecordRequests:
    def __init__(self, app: ASGIApp, ledger: Ledger) -> None:
        self._app, self._ledger = app, ledger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope.get("method", "WS")
        record = RequestRecord(method=method if method in _METHODS else "OTHER")
        RECORD.set(record)

        async def noting(message: Message) -> None:
            if not record.status:
                closes = message["type"] == "websocket.close"
                record.status = message.get("code", 1000) if closes else message.get("status", 0)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            if route := scope.get("route"):
                record.route = route.path
            self._ledger.leave(record)
