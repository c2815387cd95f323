"""How much one request may ask for. Each limit is well above real use; docs/api.md lists them."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from colab_llm.api.http.records import RECORD
from colab_llm.team.ledger import Ledger

BODY_BYTES = 8 * 2**20  # a WebSocket message too
BODY_BYTES_WITH_IMAGES = 48 * 2**20  # on the chat routes, for a model that sees
BODY_BYTES_PER_KEY = 64 * 2**20  # over its open requests
KEY_WAIT_SECONDS = 5.0  # for the first message of a WebSocket that has no key in its headers
# The parser holds the interpreter's lock, so these two bound how long a body stalls all others.
JSON_VALUES = 300_000
JSON_CONTAINERS = 50_000  # objects and lists
MESSAGES = 10_000
TOOLS = 512
SCHEMA_CHARACTERS = 2**18  # a regex, all the choices and a template's options too
CHOICES_PER_PROMPT = 128
CHOICES = 1024  # over all the prompts of a batch
BEAMS = 16
DOLA_LAYERS = 256
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
TOP_LOGPROBS = 20
BIASED_TOKENS = 1024
TOKENIZED_CHARACTERS = 1_000_000  # where no context bounds the text
EMBEDDED_TEXTS = 2048  # documents to rerank too
QUERY_CHARACTERS = 2**14
STORED_BYTES = 64 * 2**20  # of responses, over all keys
INT32 = 2**31 - 1
INT64 = 2**63 - 1


class BodyLimit:
    """Bounds a body, and a key's bodies together. Starlette's own limit answers in plain text."""

    def __init__(self, app: ASGIApp, ledger: Ledger, takes_images: Callable[[str], bool]) -> None:
        self._app, self._ledger, self._takes_images = app, ledger, takes_images

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        most = BODY_BYTES_WITH_IMAGES if self._takes_images(scope["path"]) else BODY_BYTES
        if scope["type"] == "http":
            _check(int(Headers(scope=scope).get("content-length", 0)), most)
        record, size = RECORD.get(), 0

        async def counting() -> Message:
            nonlocal size
            message = await receive()
            more = len(message.get("body") or message.get("bytes") or message.get("text") or "")
            size += more
            _check(size, most)
            if more and record.member:
                self._ledger.reserve(record, "bytes", more, BODY_BYTES_PER_KEY)
            return message

        return await self._app(scope, counting, send)


def _check(size: int, most: int) -> None:
    if size > most:
        raise HTTPException(413, f"The body is over {most >> 20} MB. Send less at a time.")
