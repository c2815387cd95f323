import base64

import pytest

from colab_llm.api.http import limits
from tests.api.live import KEY, WEBSOCKETS


def basic(credentials):
    return {"Authorization": "Basic " + base64.b64encode(credentials.encode()).decode()}


RIGHT = [
    {"Authorization": f"Bearer {KEY}"},
    {"Authorization": f"bEARER  {KEY}"},
    {"X-API-Key": KEY},
    basic(f"x:{KEY}"),
    basic(f":{KEY}"),
    {"Authorization": "Bearer placeholder", "x-api-key": KEY},
]
WRONG = [
    {},
    {"Authorization": f"Bearer {KEY[:-1]}"},
    {"Authorization": f"Bearer {KEY}x"},
    {"Authorization": f"Bearer {KEY.upper()}"},
    {"Authorization": "Bearer"},
    {"Authorization": KEY},
    {"Authorization": "Basic not-base64"},
    {"x-api-key": ""},
    basic(f"{KEY}:"),
    {"X-Forwarded-For": "127.0.0.1"},
]


@pytest.mark.parametrize("headers", RIGHT)
def test_the_key_is_taken_as_bearer_x_api_key_or_basic_password(stranger, server, headers):
    assert stranger.get("/v1/models", headers=headers).status_code == 200
    assert server.converse("/ws/completion", {"text": "Hi"}, headers)[1].code == 1000


@pytest.mark.parametrize("headers", WRONG)
def test_anything_else_gets_401_or_a_close_with_1008(stranger, server, backend, headers):
    response = stranger.post("/completion", json={"text": "Hi"}, headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
    frames, close = server.converse("/ws/completion", {"text": "Hi"}, headers)
    assert (frames, close.code, backend.requests) == ([], 1008, [])


def test_a_key_that_is_not_text_gets_401(stranger):
    assert stranger.get("/v1/models", headers={"x-api-key": b"\xff\xfe"}).status_code == 401


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/unknown"),
        ("GET", "/docs/x"),
        ("GET", "/health/%2e%2e/v1/models"),
        ("GET", "/v1/models?api_key=" + KEY),
        ("POST", "/health"),
        ("OPTIONS", "/v1/models"),
    ],
)
def test_whatever_is_not_listed_as_open_is_closed(stranger, method, path):
    assert stranger.request(method, path).status_code == 401


def test_the_refusal_comes_before_the_body_is_sent(server):
    with server.start_post("/v1/completions", None, length=10**9, key="wrong") as client:
        assert client.recv(12) == b"HTTP/1.1 401"


@pytest.mark.parametrize("path", WEBSOCKETS)
def test_a_browser_gives_the_key_in_the_first_message(server, path):
    frames, close = server.converse(path, {"text": "Hi", "api_key": KEY}, headers={})
    assert ("".join(frames).strip(), close.code) == ("Hello, wörld 🦩", 1000)


@pytest.mark.parametrize(
    "message", [{"text": "Hi", "api_key": "wrong"}, {"api_key": [KEY]}, KEY, "[]", b"\xff", ""]
)
def test_a_first_message_without_the_key_closes_with_1008(server, message):
    frames, close = server.converse("/ws/completion", message, headers={})
    assert (frames, close.code) == ([], 1008)


def test_a_silent_websocket_without_a_key_is_not_kept(server, monkeypatch):
    monkeypatch.setattr(limits, "KEY_WAIT_SECONDS", 0.02)
    assert server.converse("/ws/completion", None, headers={})[1].code == 1008


@pytest.mark.parametrize("path", ["/ws/unknown", "/health"])
def test_a_websocket_to_no_route_does_not_close_normally(server, path):
    _, close = server.converse(path, {"text": "Hi", "api_key": KEY}, headers={})
    assert (close.code, close.reason) == (1008, "There is no WebSocket at this path.")
