"""How a body is read, and the limits of docs/api.md."""

import json

import pytest
from websockets.exceptions import ConnectionClosedError

from tests.api.live import CALLS, HELLO

MB = 2**20
TOOLS = [{"function": {"name": f"tool{number}"}} for number in range(513)]


@pytest.mark.parametrize(
    "content_type", [None, "text/plain", "application/x-www-form-urlencoded", "multipart/form-data"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_under_any_content_type_and_with_a_bom(http, backend, content_type, encoding):
    headers = {"Content-Type": content_type} if content_type else {}
    http.post("/v1/completions", content='{"prompt": "é🦩"}'.encode(encoding), headers=headers)
    assert backend.request.prompt == "é🦩"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": ',
        b'{"prompt": "\xff"}',
        b'{"prompt": "\xed\xa0\x80"}',
        rb'{"prompt": "\ud800"}',
        rb'{"prompt": "Hi", "stop": ["\udc00x"]}',
        b'{"prompt": "Hi", "temperature": NaN}',
        b'{"prompt": "Hi", "temperature": -Infinity}',
        b'{"prompt": "Hi", "temperature": 1e999}',
        b'{"prompt": "Hi", "guided_json": {"maximum": 1e999}}',
        pytest.param(b'{"prompt": "Hi", "top_p": ' + b"9" * 400 + b"}", id="long number"),
        pytest.param(b'{"prompt": "Hi", "seed": ' + b"9" * 9000 + b"}", id="longer number"),
        pytest.param(b'{"prompt": "Hi", "x": ' + b"[" * 300 + b"]" * 300 + b"}", id="deep"),
    ],
)
def test_a_body_that_is_not_a_sound_json_object_gets_400(http, backend, body):
    response = http.post("/v1/completions", content=body)
    assert (response.status_code, backend.requests) == (400, [])
    assert response.json()["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("call", "name", "last_good", "first_bad"),
    [
        ("chat", "temperature", 0, -0.1),
        ("chat", "temperature", 100, 101),
        ("chat", "temperature", "0.5", "NaN"),
        ("chat", "top_p", 1, 1.01),
        ("chat", "top_k", -1, -2),
        ("chat", "top_k", 2**31 - 1, 2**31),
        ("chat", "min_p", 0, -0.1),
        ("chat", "typical_p", 1, 2),
        ("chat", "repetition_penalty", 0.01, 0),
        ("chat", "token_repetition_penalty_sustain", -1, -2),
        ("chat", "token_repetition_penalty_decay", 0, -1),
        ("chat", "presence_penalty", -2, -2.1),
        ("chat", "frequency_penalty", 2, 2.1),
        ("chat", "seed", 2**63 - 1, 2**63),
        ("chat", "n", 1, 0),
        ("chat", "n", 128, 129),
        ("chat", "max_tokens", 1, 0),
        ("chat", "top_logprobs", 20, 21),
        ("chat", "reasoning_effort", "high", "lots"),
        ("chat", "stop", ["x"] * 64, ["x"] * 65),
        pytest.param("chat", "stop", "x" * 1024, "x" * 1025, id="long stop"),
        ("chat", "logit_bias", {"0": 100}, {"0": 101}),
        ("chat", "logit_bias", {"0": 1}, {"-1": 1}),
        ("chat", "logit_bias", {"0": 1}, {"0": "nan"}),
        ("chat", "logit_bias", dict.fromkeys(range(1024), 1), dict.fromkeys(range(1025), 1)),
        ("chat", "messages", HELLO, []),
        ("chat", "messages", HELLO * 10_000, HELLO * 10_001),
        ("chat", "tools", TOOLS[:512], TOOLS),
        ("chat", "guided_json", {"title": "x" * 262_000}, {"title": "x" * 2**18}),
        pytest.param("chat", "guided_regex", "x" * 262_000, "x" * 2**18, id="long regex"),
        ("chat", "guided_choice", ["x"], []),
        ("chat", "best_of", 128, 129),
        ("chat", "num_beams", 16, 17),
        ("chat", "dola_layers", [0], [-1]),
        ("chat", "dola_layers", "low", "middle"),
        ("text", "logprobs", 20, 21),
        ("text", "max_tokens", 0, -2),
        ("text", "prompt", [0], []),
        ("text", "prompt", [0], [-1]),
        ("text", "prompt", [1], [True]),
        ("text", "prompt", [[1]], [[]]),
        ("text", "prompt", [1, 2], [1, "a"]),
        ("text", "prompt", ["a"] * 1024, ["a"] * 1025),
        ("plain", "max_tokens", 0, -2),
        ("plain", "text", "5", 5),
    ],
)
def test_a_value_past_its_limit_is_refused_by_name(http, call, name, last_good, first_bad):
    path, body = CALLS[call]
    assert http.post(path, json={**body, name: last_good}).status_code == 200
    response = http.post(path, json={**body, name: first_bad})
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    ("message", "param"),
    [
        ("Hi", "messages[1]"),
        ({"content": "Hi"}, "messages[1].role"),
        ({"role": "user"}, "messages[1].content"),
        ({"role": "user", "content": 5}, "messages[1].content"),
        ({"role": "user", "content": [{"type": "text"}]}, "messages[1].content"),
    ],
)
def test_a_fault_in_a_message_is_named_by_its_place(http, message, param):
    error = http.post("/v1/chat/completions", json={"messages": [*HELLO, message]}).json()["error"]
    assert error["param"] == param and error["message"].startswith(f"{param}: ")


@pytest.mark.parametrize(("value", "limit"), [(0, 300_000), ("", 300_000), ([], 50_000)])
def test_a_body_may_hold_only_so_many_values(http, value, limit):
    def status(count):
        return http.post("/completion", json={"text": "Hi", "x": [value] * count}).status_code

    assert (status(limit - 10), status(limit + 1)) == (200, 400)


@pytest.mark.parametrize("text", ["[{,:", '",[', '\\",[', "\\,["])
def test_punctuation_within_strings_counts_as_no_value(http, backend, text):
    http.post("/completion", json={"x": "\\", "text": text * 310_000})
    assert backend.request.prompt == text * 310_000


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(8 * MB, 200), (8 * MB + 1, 413)])
def test_a_body_may_be_8_mb_and_no_more(http, chunked, size, status):
    body = b'{"text": "Hi"}'.ljust(size)
    response = http.post("/completion", content=iter([body[:MB], body[MB:]]) if chunked else body)
    assert response.status_code == status
    assert status == 200 or response.json()["error"]["code"] == "request_too_large"


def test_a_declared_size_is_refused_before_the_body_is_sent(server):
    with server.start_post("/completion", None, length=8 * MB + 1) as client:
        assert client.recv(12) == b"HTTP/1.1 413"


def test_a_websocket_message_may_be_8_mb_and_no_more(server):
    assert server.converse("/ws/completion", json.dumps({"text": ""}).ljust(8 * MB))[1].code == 1000
    with server.websocket("/ws/completion") as websocket:
        # Only the frame's header: with more in flight, a reset could overtake the close frame.
        websocket.socket.sendall(b"\x81\xff" + (8 * MB + 1).to_bytes(8) + b"mask")
        with pytest.raises(ConnectionClosedError) as closed:
            websocket.recv(timeout=60)
    assert closed.value.rcvd.code == 1009
