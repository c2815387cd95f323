"""Every route under every kind of key, revocation under way, and wrong keys in bulk."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.routing import iter_route_contexts
from websockets.exceptions import ConnectionClosed

from colab_llm.api.http import wrong_keys
from colab_llm.generation import Text
from tests.api.live import WEBSOCKETS
from tests.api.scripted import Pause
from tests.clients import wait_for

# Written out here, so that opening a route or giving it to teammates takes a change to this test.
OPEN = re.compile(r"(GET|HEAD) /(|health|docs|openapi\.json|web/[\w-]+\.(js|css|svg))")
OWNERS = re.compile(r"\w+ /(admin/.*|metrics)")
ASK = {"text": "Hi"}


def body_for(path, text="Hi"):
    said = [{"role": "user", "content": text}]
    body = {"messages": said, "max_tokens": 9, "input": text}
    return body if "/responses" in path else body | {"prompt": text, "text": text}


def every_route(server):
    for context in iter_route_contexts(server.uvicorn.config.app.routes):
        route = context.original_route
        for method in getattr(route, "methods", None) or ["WS"]:
            yield method, re.sub(r"\{.*?\}", "x", context.path or route.path)


def outcomes(server, client, method, path):
    """A status, or the close codes with the key in a header and in the first message."""
    if method != "WS":
        return {client.request(method, path).status_code}
    key = client.headers.get("authorization", "").removeprefix("Bearer ")
    in_header = server.converse(path, ASK, {"x-api-key": key})
    in_message = server.converse(path, ASK | {"api_key": key}, {})
    return {in_header[1].code, in_message[1].code}


def test_every_route_and_websocket_under_every_kind_of_key(server, backend, ana):
    revoked = server.team.add("bo").key
    server.team.revoke("bo")
    routes = list(every_route(server))
    assert {("WS", "/ws/completion"), ("POST", "/v1/completions"), ("GET", "/")} < set(routes)
    for key in (None, "sk-wrong", revoked):
        with server.client(key) as client:
            for method, path in routes:
                expected = 200 if OPEN.fullmatch(f"{method} {path}") else 401
                got = outcomes(server, client, method, path)
                assert got == {1008 if method == "WS" else expected}, (key, method, path)
    assert not backend.requests
    for key in (ana, server.team.guest.key):
        with server.client(key) as client:
            for method, path in routes:
                refusals = outcomes(server, client, method, path) & {401, 403, 1008}
                assert refusals == ({403} if OWNERS.fullmatch(f"{method} {path}") else set()), path
            for path in ("/admin", "/admin/new", "/%61dmin/keys", "/admin/keys/", "//metrics/"):
                assert client.get(server.url + path).status_code == 403


def test_stray_slashes_reach_the_route_with_no_redirect(server, owner, ana):
    assert owner.post(f"{server.url}//v1/completions/", json={"prompt": "Hi"}).status_code == 200
    assert owner.delete("/admin/keys/ana/").json() == {"revoked": True}


def test_a_request_carries_its_key_whatever_it_claims(server, backend, owner, ana):
    ask = {"prompt": "Hi", "cache_salt": "bo:1"}
    server.team.revoke("ana")
    again = server.team.add("ana")
    with server.client(ana) as first, server.client(again.key) as second:
        assert first.post("/v1/completions", json=ask).status_code == 401
        second.post("/v1/completions", json=ask)
    owner.post("/v1/completions", json=ask)
    owner.post("/v1/completions", json={"prompt": "Hi"})
    assert [request.caller for request in backend.requests] == [again.id, "owner/bo:1", "owner"]


def test_a_revocation_ends_all_that_the_key_has_open_and_nothing_else(server, backend, owner, ana):
    backend.script = [Text(0, "So far"), Pause()]
    streams = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
    wholes = [*streams, "/completion", "/v1/embeddings"]

    def post(path, **more):
        return client.post(path, json=body_for(path) | more)

    with (
        server.client(ana) as client,
        ThreadPoolExecutor(16) as pool,
        server.start_post("/completion", ASK),
        server.start_post("/completion", None, length=99, key=ana) as uploading,
        server.websocket(WEBSOCKETS[0], {"x-api-key": ana}) as idle,
    ):
        streamed = [pool.submit(post, path, stream=True) for path in streams]
        whole = [pool.submit(post, path) for path in wholes]
        raw = pool.submit(post, "/completion_stream")
        ask = ASK | {"api_key": ana}
        sockets = [pool.submit(server.converse, path, ask, {}) for path in WEBSOCKETS]
        assert backend.comes_to_run(len([*streamed, *whole, raw, *sockets]) + 1)
        wait_for(lambda: server.ledger.activity(None).waiting == 0)

        assert owner.delete("/admin/keys/ana").status_code == 200
        for reply in streamed:
            last = json.loads(reply.result().text.strip().rpartition("data: ")[2])
            assert "error" in str(last) and "was revoked" in str(last)
        assert [reply.result().status_code for reply in whole] == [401] * len(whole)
        with pytest.raises(httpx.RemoteProtocolError):  # raw text has no room for an error
            raw.result()
        with pytest.raises(ConnectionClosed) as closed:
            idle.recv(60)
        for close in (closed.value.rcvd, *(each.result()[1] for each in sockets)):
            assert close.code == 1008 and "was revoked" in close.reason
        assert uploading.recv(12) == b"HTTP/1.1 401"
        assert backend.comes_to_run(1)


def test_guesses_are_limited_whatever_address_they_claim_and_good_keys_go_on(server, owner, ana):
    def guess(number):
        claimed = {"X-Forwarded-For": f"192.0.2.{number}", "CF-Connecting-IP": f"192.0.2.{number}"}
        return client.get("/me", headers=claimed | {"x-api-key": f"guess-{number}"})

    with server.client(None) as client:
        assert [guess(number).status_code for number in range(22)] == [401] * 20 + [429] * 2
        assert 0 < int(guess(99).headers["Retry-After"]) <= 60
        assert server.converse(WEBSOCKETS[0], {"api_key": "another"}, {})[1].code == 1013
        assert client.get("/me", headers={"x-api-key": ana}).status_code == 200
        assert owner.get("/me").status_code == client.get("/health").status_code == 200


def test_a_stale_key_uses_up_only_its_own_tries_and_the_limit_lifts(monkeypatch):
    tries = wrong_keys.WrongKeyLimit()
    for _ in range(60):
        tries.count((b"stale",))
    with pytest.raises(wrong_keys.BusyError):
        tries.count((b"stale",))
    tries.count((b"mistyped",))
    later = wrong_keys.time.monotonic() + 60
    monkeypatch.setattr(wrong_keys, "time", type("Clock", (), {"monotonic": lambda: later}))
    tries.count((b"stale",))


def test_one_request_cannot_carry_a_list_of_guesses(server, ana):
    with server.client(None) as client:
        headers = [("x-api-key", "wrong"), ("x-api-key", ana)]
        assert client.get("/me", headers=headers).status_code == 401
