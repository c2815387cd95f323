"""HTTP to one upstream. It is aiohttp's, which reads a stream with far less CPU than httpx."""

import asyncio
import contextlib
import ipaddress
import re
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import httpx
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from colab_llm.backends.upstream.payloads import Payloads
from colab_llm.backends.upstream.refusals import (
    Json,
    UpstreamError,
    as_told,
    in_our_words,
    refuses_stream_options,
)
from colab_llm.errors import ColabLLMError, SettingsError
from colab_llm.settings import api_base_url

Reply = TypeVar("Reply", bound=BaseModel)

ASK_SECONDS = 60.0
_SILENT_SECONDS = 600  # a long prompt on a CPU is silent for minutes
_END_SECONDS = 0.05  # for the body to end after [DONE], so that its connection can be used again


def base_url(given: str) -> str:
    try:
        url = api_base_url(given)
    except ValueError as error:
        raise SettingsError(
            f"--upstream takes URLs, with commas, and one is bad: {error}. "
            "Their key goes in COLAB_LLM_UPSTREAM_KEY."
        ) from None
    has_version = re.search(r"/v\d", urlsplit(url).path)
    return url if has_version else f"{url}/v1"


class UpstreamClient:
    def __init__(self, base: str, key: str | None, session: aiohttp.ClientSession) -> None:
        self.base, self.root = base, base.removesuffix("/v1")
        self.is_discreet = False  # its refusals are known to hold no prompt and no key
        self._session = session
        # Not the session's own headers, which aiohttp would show to a proxy too.
        self._headers = {"Accept-Encoding": "identity", "Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {key}"} if key else {}
        self._open: set[aiohttp.ClientResponse] = set()
        self._takes_stream_options = True

    async def ask(self, url: str, reply: type[Reply], body: Json | None = None) -> Reply:
        status, content = await self.call(url, body)
        if status >= 300:
            raise self._failure(status, content, body or {})
        try:
            return reply.model_validate_json(content)
        except ValidationError:
            raise UpstreamError("gave a reply of an unknown form") from None

    async def call(self, url: str, body: Json | None = None) -> tuple[int, bytes]:
        async with self._send(url, body, ASK_SECONDS) as response:
            return response.status, await response.read()

    async def stream(self, url: str, body: Json) -> AsyncGenerator[Any]:
        """Each server-sent event's JSON. Closing it hangs up, which cancels the work upstream."""
        async with self._start_stream(url, body) as response:
            payloads, piece = Payloads(), b"first"
            while piece:
                for data in payloads.feed(piece := await response.content.readany()):
                    if data == b"[DONE]":
                        await _await_end(response)
                        return
                    yield self._chunk(data, body)

    def hang_up(self) -> None:
        """Calls that are still open fail. Closing the session alone would leave them waiting."""
        for response in self._open:
            response.close()

    @contextlib.asynccontextmanager
    async def _start_stream(self, url: str, body: Json) -> AsyncIterator[aiohttp.ClientResponse]:
        while True:
            if not self._takes_stream_options:
                body = {name: value for name, value in body.items() if name != "stream_options"}
            async with self._send(url, body) as response:
                if response.status < 300:
                    yield response
                    return
                status, reply = response.status, await response.read()
            if not ("stream_options" in body and refuses_stream_options(status, reply)):
                raise self._failure(status, reply, body)
            self._takes_stream_options = False

    def _chunk(self, data: bytes, body: Json) -> Any:
        try:
            chunk = from_json(data)
        except ValueError:
            chunk = None
        if not isinstance(chunk, dict):
            raise UpstreamError("sent a piece that is not JSON")
        if error := chunk.get("error"):
            details = error if isinstance(error, dict) else {}
            code, bad = details.get("code"), details.get("type") == "invalid_request_error"
            raise self._failure(code if isinstance(code, int) else 400 if bad else 500, data, body)
        return chunk

    def _failure(self, status: int, reply: bytes, body: Json) -> ColabLLMError:
        return (self.is_discreet and as_told(status, reply)) or in_our_words(status, reply, body)

    @contextlib.asynccontextmanager
    async def _send(
        self, url: str, body: Json | None, seconds: float | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session.closed:
            raise UpstreamError("has gone")
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                url,
                data=None if body is None else to_json(body),
                headers=self._headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(seconds, sock_connect=5, sock_read=_SILENT_SECONDS),
            ) as response:
                self._open.add(response)
                try:
                    yield response
                finally:
                    self._open.remove(response)
        except TimeoutError:
            raise UpstreamError("did not answer in time") from None
        except aiohttp.ClientSSLError:
            raise UpstreamError("has no valid certificate, or does not speak HTTPS") from None
        except aiohttp.ClientConnectorError:
            raise UpstreamError("could not be reached") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError):
            raise UpstreamError("hung up before the answer was complete") from None


@contextlib.asynccontextmanager
async def connect(base: str, key: str | None) -> AsyncIterator[UpstreamClient]:
    """At the end of the block, calls that are still open fail."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        cookie_jar=aiohttp.DummyCookieJar(),
        proxy=_proxy_for(httpx.URL(base)),
    ) as session:
        link = UpstreamClient(base, key, session)
        try:
            yield link
        finally:
            link.hang_up()


async def _await_end(response: aiohttp.ClientResponse) -> None:
    with contextlib.suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_END_SECONDS):
            await response.content.wait_eof()


def _proxy_for(url: httpx.URL) -> str | None:
    """Not aiohttp's `trust_env`, which would also send what it finds in ~/.netrc."""
    if _is_loopback(url.host) or urllib.request.proxy_bypass(url.host):
        return None
    return urllib.request.getproxies().get(url.scheme)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
