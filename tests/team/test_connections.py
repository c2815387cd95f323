"""Clients that are too many, too slow, or no longer read."""

import itertools
import socket
import subprocess
import sys
from contextlib import ExitStack

import h11
import httpx
import pytest

from colab_llm.api.http import connections
from colab_llm.generation import Text
from tests.api.live import CALLS, KEY, WEBSOCKETS
from tests.api.scripted import Pause
from tests.clients import wait_for


def connect(server, sent=b""):
    client = socket.create_connection(server.address, timeout=60)
    client.sendall(sent)
    return client


def test_a_request_that_does_not_arrive_gets_408_and_a_slow_answer_does_not(
    server, backend, monkeypatch
):
    backend.script = [Pause()]
    health = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
    with (
        server.start_post(*CALLS["chat"]),
        connect(server, health) as kept_alive,
        connect(server) as silent,
        connect(server, b"GET /health HTTP/1.1\r\nHo") as half_a_head,
        server.start_post("/completion", None, length=99) as no_body,
        server.start_post("/completion", None, length=99, key="") as refused,
    ):
        assert backend.comes_to_run(1)
        monkeypatch.setattr(connections, "HEADER_SECONDS", 0.4)
        monkeypatch.setattr(connections, "BODY_SECONDS", 0.4)
        for client in (silent, half_a_head, no_body):
            assert client.makefile("rb").read().startswith(b"HTTP/1.1 408")
        assert refused.makefile("rb").read().count(b"HTTP/1.1 ") == 1
        kept_alive.sendall(health + b"GET /health HT")
        replies = kept_alive.makefile("rb").read()
        assert (replies.count(b"HTTP/1.1 200"), replies.count(b"HTTP/1.1 408")) == (2, 1)
        assert backend.comes_to_run(1)


def test_a_body_that_keeps_coming_earns_time(server, monkeypatch):
    start, end = b" " * 2**22, b'{"text": "Hi"}'
    with server.start_post("/completion", None, length=len(start + end)) as client:
        [watched] = wait_for(lambda: list(server.uvicorn.server_state.connections))
        wait_for(lambda: h11.SEND_BODY in (watched._phase or ()))
        client.sendall(start)
        wait_for(lambda: watched.received == len(start))
        monkeypatch.setattr(connections, "BODY_SECONDS", 0)
        with server.start_post("/completion", None, length=99) as stalled:
            assert stalled.recv(12) == b"HTTP/1.1 408"
        client.sendall(end)
        assert client.recv(12) == b"HTTP/1.1 200"


def test_clients_that_stop_reading_are_dropped_and_their_work_is_cancelled(
    server, backend, monkeypatch
):
    backend.script = itertools.repeat(Text(0, "x" * 2**16))
    with (
        server.start_post(*CALLS["chat-stream"]),
        server.websocket(WEBSOCKETS[1], close_timeout=0) as websocket,
    ):
        websocket.send('{"text": "Hi"}')
        assert backend.comes_to_run(2)
        monkeypatch.setattr(connections, "READ_SECONDS", 0.1)
        wait_for(lambda: not (backend.running or server.uvicorn.server_state.connections))


def test_at_the_limit_strangers_give_way_and_teammates_do_not(server, backend, monkeypatch):
    monkeypatch.setattr(connections, "CONNECTIONS", 3)
    backend.script = [Pause()]
    with ExitStack() as held:
        keyless = held.enter_context(server.websocket(WEBSOCKETS[0], headers={}))
        idle = [held.enter_context(connect(server)) for _ in range(2)]
        for count in (1, 2, 3):
            held.enter_context(server.start_post(*CALLS["chat"]))
            assert backend.comes_to_run(count)
        assert [client.recv(1) for client in idle] == [b"", b""]
        wait_for(lambda: keyless.close_code == 1006)
        with connect(server) as late:
            assert late.recv(12) == b"HTTP/1.1 503"
        assert backend.comes_to_run(3)


def test_websockets_without_a_key_share_one_budget_of_bytes(server, monkeypatch):
    monkeypatch.setattr(connections, "KEYLESS_BYTES", 2**18)
    long = {"text": "x" * 2**19, "api_key": KEY}
    assert server.converse(WEBSOCKETS[0], long, headers={}) == ([], None)
    assert server.converse(WEBSOCKETS[0], long)[1].code == 1000
    assert server.converse(WEBSOCKETS[0], long | {"text": "Hi"}, headers={})[1].code == 1000


_WITH_FEW_FILES = """
import resource, sys
from tests.api.live import LiveServer
from tests.api.scripted import Pause, ScriptedBackend

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
backend = ScriptedBackend()
backend.script = [Pause()]
with LiveServer(backend) as server:
    print(server.address[1], server.team.guest.key, flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("has_key", [False, True])
def test_300_connections_under_a_limit_of_256_files_leave_room_and_no_traceback(
    pytestconfig, has_key
):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", _WITH_FEW_FILES]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, text=True, **pipes) as process:
        port, guest = process.stdout.readline().split()
        head = f"POST /completion HTTP/1.1\r\nHost: x\r\nx-api-key: {guest}\r\nContent-Length: 13"
        with ExitStack() as held:
            for _ in range(300):
                client = held.enter_context(socket.create_connection(("127.0.0.1", int(port))))
                client.sendall(f'{head}\r\n\r\n{{"text":"Hi"}}'.encode() if has_key else b"")
            reply = httpx.get(f"http://127.0.0.1:{port}/me", auth=("", KEY), timeout=60)
        assert reply.status_code == 200
        assert process.communicate()[1] == ""
