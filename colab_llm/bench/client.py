"""Streams from an OpenAI-compatible server. While the clock runs it only reads and notes times."""

import contextlib
import http.client
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import urlsplit

from colab_llm.errors import ColabLLMError

SILENCE_SECONDS = 600  # a full queue on a CPU is that slow
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


class ReplyError(ColabLLMError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Endpoint:
    url: str  # ends in /v1, or whatever this server has in its place
    key: str | None = field(repr=False)
    model: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)  # added to every request

    def with_a_model(self) -> Self:
        """The first that the server lists, unless one is named."""
        if self.model:
            return self
        listing = b"".join(data for _, data in self.record("/models").pieces)
        try:
            return replace(self, model=str(json.loads(listing)["data"][0]["id"]))
        except (LookupError, TypeError, ValueError):
            raise ReplyError(
                f"{self.url}/models lists no model. Check --url, or add --model."
            ) from None

    def chat(self, messages: Sequence[Mapping[str, str]], tokens: int) -> "Recording":
        body = {"model": self.model, "messages": messages, "max_tokens": tokens, "stream": True}
        usage = {"stream_options": {"include_usage": True}}
        return self.record("/chat/completions", {**body, **usage, **self.fields})

    def record(self, path: str, body: Mapping[str, Any] | None = None) -> "Recording":
        url, content = urlsplit(self.url), None if body is None else json.dumps(body).encode()
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json", "User-Agent": "colab-llm-bench"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        start, pieces = time.perf_counter(), []
        try:
            with contextlib.closing(kind(url.netloc, timeout=SILENCE_SECONDS)) as connection:
                connection.request("POST" if content else "GET", url.path + path, content, headers)
                response = connection.getresponse()
                if response.status != 200:
                    raise self._refusal(response.status, response.read(4096))
                while data := response.read1(1 << 16):
                    pieces.append((time.perf_counter(), data))
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise ReplyError(f"{self.url} gave no whole answer ({cause}). Is it running?") from None
        return Recording(start, pieces)

    def _refusal(self, status: int, body: bytes) -> ReplyError:
        if status in (401, 403):  # such an answer may quote the key
            return ReplyError(
                f"HTTP {status}. Put the server's key in COLAB_LLM_BENCH_KEY.", status
            )
        text = body.decode(errors="replace")
        with contextlib.suppress(LookupError, TypeError, ValueError):
            text = str(json.loads(text)["error"]["message"])
        text = text.replace(self.key, "...") if self.key else text
        return ReplyError(f"HTTP {status}: {printable(text)[:200]}", status)


@dataclass(frozen=True)
class Measurement:
    start: float
    arrivals: list[float]  # of each piece of text
    tokens: int
    prompt_tokens: int | None  # None if the server reports no usage: `tokens` then counts pieces
    text: str

    @property
    def wait(self) -> float:
        return self.arrivals[0] - self.start


@dataclass(frozen=True)
class Recording:
    start: float
    pieces: list[tuple[float, bytes]]

    def events(self) -> Iterator[tuple[float, Any]]:
        """The data of each server-sent event, and when its last byte came."""
        rest = b""
        for at, data in self.pieces:
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    yield at, json.loads(line[5:])

    def answer(self) -> Measurement:
        arrivals, texts, finished = [], [], False
        usage: dict[str, int] = {}
        try:
            for at, event in self.events():
                if event.get("error"):
                    raise ReplyError("The server sent an error in the middle of an answer.")
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    if text := next(filter(None, map(delta.get, _TEXT_FIELDS)), None):
                        arrivals.append(at)
                        texts.append(str(text))
                    finished |= bool(choice.get("finish_reason"))
            tokens = usage.get("completion_tokens", len(arrivals))
        except (AttributeError, TypeError, ValueError):
            raise ReplyError("The answer is not a stream of chat completion chunks.") from None
        if not finished:
            raise ReplyError("The answer ended with no finish_reason: it was cut, or not streamed.")
        arrivals = arrivals or [self.pieces[-1][0]]  # its only token ended it
        return Measurement(self.start, arrivals, tokens, usage.get("prompt_tokens"), "".join(texts))


def printable(text: str) -> str:
    """A server's words, as one line with nothing in it for a terminal to obey."""
    return "".join(filter(str.isprintable, " ".join(text.split())))
