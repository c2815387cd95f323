"""Keep-alives, failures after the 200, and clients that leave."""

import asyncio
import itertools
import json
import logging
import socket
import threading

import httpx
import openai
import pytest

from colab_llm.api.http import streaming
from colab_llm.errors import EngineError
from colab_llm.generation import Text
from tests.api.live import BEARER, CALLS, HELLO, KEY, WEBSOCKETS
from tests.api.scripted import Pause, finish

DIES = [Text(0, "Half"), EngineError("The engine died.")]


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.005)
    monkeypatch.setattr(streaming, "HOLD_STATUS_SECONDS", 0.005)


@pytest.fixture
def complaints(server, caplog):
    """Of this server alone: other tests' servers and this test's clients share the process."""
    return lambda: [
        record
        for record in caplog.records
        if record.levelno >= logging.WARNING and record.thread == server.thread.ident
    ]


def until(event, *then):
    while not event.is_set():
        yield Pause(0.002)
    yield from then


def read_slow_reply(http, backend, call, filler, *script):
    """The body of a reply whose script plays only once `filler` has come twice."""
    path, body = CALLS[call]
    heard, text = threading.Event(), ""
    backend.script = until(heard, *script)
    with http.stream("POST", path, json=body) as response:
        assert response.status_code == 200
        for piece in response.iter_text():
            text += piece
            if text.startswith(filler * 2):
                heard.set()
    return text


def test_a_queued_stream_gets_comments(http, backend, hurried):
    text = read_slow_reply(http, backend, "chat-stream", ": keep-alive\n\n", finish())
    assert text.endswith("data: [DONE]\n\n")


def test_a_slow_reply_gets_spaces_ahead_of_its_json(http, backend, hurried):
    text = read_slow_reply(http, backend, "text", " ", Text(0, "Late"), finish())
    assert json.loads(text)["choices"][0]["text"] == "Late"


def test_the_sdk_reads_past_comments_and_spaces(sdk, backend, hurried):
    backend.script = [Text(0, "a"), Pause(0.03), Text(0, "b"), finish()]
    reply = sdk.chat.completions.create(model="", messages=HELLO)
    chunks = sdk.chat.completions.create(model="", messages=HELLO, stream=True)
    assert reply.choices[0].message.content == "ab"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "ab"


@pytest.mark.parametrize("call", ["chat", "chat-stream"])
def test_filler_that_falls_due_as_a_reply_ends_is_not_sent(http, monkeypatch, complaints, call):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0)
    monkeypatch.setattr(streaming, "HOLD_STATUS_SECONDS", 0)
    path, body = CALLS[call]
    assert http.post(path, json=body).is_success and http.get("/health").is_success
    assert not complaints()


def test_a_slow_raw_stream_gets_its_headers_and_no_filler(http, backend, hurried):
    answered = threading.Event()
    backend.script = until(answered, Text(0, "a"), Pause(0.03), Text(0, "b"), finish())
    with http.stream("POST", "/completion_stream", json={"text": "Hi"}) as response:
        answered.set()
        assert response.read() == b"ab"


@pytest.mark.parametrize("call", ["chat-stream", "text-stream", "plain-stream"])
def test_a_piece_is_sent_before_the_next_is_made(http, backend, call):
    backend.script = [Text(0, "First"), Pause()]
    path, body = CALLS[call]
    with http.stream("POST", path, json=body) as response:
        assert any("First" in piece for piece in response.iter_text())


def test_a_stream_that_fails_ends_in_an_error_with_no_finish_and_no_done(sdk, http, backend):
    backend.script = DIES
    with pytest.raises(openai.APIError, match="The engine died"):
        list(sdk.chat.completions.create(model="", messages=HELLO, stream=True))
    events = http.post("/v1/completions", json={"prompt": "Hi", "stream": True}).text.split("\n\n")
    piece, error = (json.loads(event.removeprefix("data: ")) for event in events[:-1])
    assert (piece["choices"][0]["finish_reason"], error["error"]["type"]) == (None, "server_error")


def test_a_raw_stream_that_fails_is_cut(http, backend):
    backend.script = DIES
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete chunked read"):
        http.post("/completion_stream", json={"text": "Hi"})


def test_a_raw_stream_that_fails_before_any_text_gets_a_500(http, backend):
    backend.script = DIES[1:]
    assert http.post("/completion_stream", json={"text": "Hi"}).status_code == 500


def test_a_slow_reply_that_fails_after_its_200_says_why_and_is_cut(sdk, server, backend, hurried):
    backend.script = [Pause(0.01), Pause(0.01), *DIES]  # the 200 is due before the second's end
    with pytest.raises(openai.APIConnectionError):
        sdk.chat.completions.create(model="", messages=HELLO)
    with server.start_post(*CALLS["chat"]) as client, client.makefile("rb") as reply:
        assert b"The engine died." in reply.read()


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("step", [Pause(), Text(0, "x")], ids=["queued", "running"])
def test_a_client_that_leaves_ends_its_work(server, backend, complaints, call, step):
    backend.script = itertools.repeat(step)
    with server.start_post(*CALLS[call]):
        assert backend.comes_to_run(1)
    assert backend.comes_to_run(0)
    assert not complaints()


@pytest.mark.parametrize("path", WEBSOCKETS)
@pytest.mark.parametrize("step", [Pause(), Text(0, "x")], ids=["queued", "running"])
@pytest.mark.parametrize("headers", [BEARER, {}], ids=["header", "message"])
@pytest.mark.parametrize("politely", [True, False], ids=["closed", "dropped"])
def test_a_websocket_that_leaves_ends_its_work(
    server, backend, complaints, path, step, headers, politely
):
    backend.script = itertools.repeat(step)
    with server.websocket(path, headers, max_queue=None) as websocket:
        websocket.send(json.dumps({"text": "Hi", "api_key": KEY}))
        assert backend.comes_to_run(1)
        if not politely:
            websocket.socket.shutdown(socket.SHUT_RDWR)
    assert backend.comes_to_run(0)
    assert not complaints()


def test_a_client_that_leaves_before_it_has_asked_is_no_error(server, http, backend, complaints):
    server.start_post("/completion", {"text": "Hi"}, length=100).close()
    for headers in (BEARER, {}):
        with server.websocket("/ws/completion", headers):
            pass
    assert http.get("/health").is_success
    assert (complaints(), backend.requests) == ([], [])


def test_a_backlog_is_not_written_out_to_a_client_that_has_gone():
    sent = []

    async def backlog(*_):
        for _ in range(1000):
            yield "piece"

    async def receive():
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    asyncio.run(streaming.RawReply(backlog(), backlog)({}, receive, send))
    assert 0 < len(sent) < 50
