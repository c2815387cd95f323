from dataclasses import replace

import pytest

from colab_llm.backends.base import Status
from colab_llm.errors import EngineError, RequestError
from colab_llm.generation import Request, Sampling, Text
from tests.api import scripted
from tests.api.live import WEBSOCKETS
from tests.api.scripted import ANSWER, PIECES, finish


def test_completion_is_a_json_string_without_leading_whitespace(http):
    assert http.post("/completion", json={"text": "Hi"}).json() == "Hello, wörld 🦩"


def test_completion_stream_is_the_bare_text_typed_as_an_event_stream(http):
    response = http.post("/completion_stream", json={"text": "Hi"})
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert response.text == ANSWER


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/ws/completion", ["Hello, wörld 🦩"]), ("/ws/completion_stream", list(PIECES))],
)
@pytest.mark.parametrize("message", ['{"text": "Hi"}', b'{"text": "Hi"}'])
def test_a_websocket_sends_its_frames_then_closes_normally(server, path, expected, message):
    frames, close = server.converse(path, message)
    assert (frames, close.code) == (expected, 1000)


def test_an_empty_answer_is_still_an_answer(http, server, backend):
    backend.script = [finish()]
    assert http.post("/completion", json={"text": "Hi"}).json() == ""
    assert http.post("/completion_stream", json={"text": "Hi"}).raise_for_status().text == ""
    assert server.converse("/ws/completion", {"text": "Hi"})[0] == [""]


def test_all_four_routes_have_the_old_servers_defaults(http, server, backend):
    for path in ("/completion", "/completion_stream"):
        http.post(path, json={"text": " Hi", "stop": None})
        server.converse(f"/ws{path}", {"text": " Hi"})
    sampling = Sampling(
        temperature=0.3,
        top_p=0.8,
        top_k=30,
        typical=0.5,
        repetition_penalty=1.2,
        repetition_sustain=256,
        repetition_decay=128,
    )
    assert backend.requests == [Request(" Hi", sampling, 256, caller="owner")] * 4


@pytest.mark.parametrize(
    ("message", "reason"),
    [("Hi", "not valid JSON"), ({}, "text: Field required"), ({"text": "", "top_p": 2}, "top_p")],
)
def test_a_bad_message_closes_with_1007_and_the_reason(server, message, reason):
    frames, close = server.converse("/ws/completion", message)
    assert (frames, close.code) == ([], 1007)
    assert reason in close.reason


def test_a_long_reason_is_cut_to_fit_a_close_frame(server, backend):
    backend.refusals["Hi"] = RequestError("é" * 200)
    assert server.converse("/ws/completion", {"text": "Hi"})[1].reason == "é" * 61


def test_a_websocket_closes_with_1013_while_the_model_loads(server, backend):
    backend.status = Status("loading")
    _, close = server.converse("/ws/completion", {"text": "Hi"})
    assert (close.code, close.reason) == (1013, "The model is loading. Try again shortly.")


@pytest.mark.parametrize(("path", "expected"), [*zip(WEBSOCKETS, [[], ["Half"]], strict=True)])
def test_a_websocket_that_fails_midway_closes_with_1011(server, backend, path, expected):
    backend.script = [Text(0, "Half"), EngineError("The engine died.")]
    frames, close = server.converse(path, {"text": "Hi"})
    assert (frames, close.code, close.reason) == (expected, 1011, "The engine died.")


def test_a_default_that_the_engine_lacks_is_left_off(http, backend, monkeypatch):
    monkeypatch.setattr(backend, "info", replace(scripted.MODEL, lacks=frozenset({"typical"})))
    assert http.get("/me").json()["lacks"] == ["typical"]
    http.post("/completion", json={"text": "Hi"})
    assert (backend.request.sampling.typical, backend.request.sampling.top_k) == (1, 30)
