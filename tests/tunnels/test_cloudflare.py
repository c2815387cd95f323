import os
import signal
import threading
from http.client import HTTPConnection

import pytest
from websockets.sync.client import connect
from websockets.sync.server import serve

from colab_llm.tunnels import cloudflare
from tests.tunnels.stand_ins import install_cloudflared, runs

TOKEN = "eyJhIjoibm90LWEtcmVhbC10b2tlbiJ9"


@pytest.fixture
def named(monkeypatch):
    monkeypatch.setenv("TUNNEL_TOKEN", TOKEN)
    monkeypatch.setattr(cloudflare, "ROUTES_SECONDS", 0.2)


def test_a_quick_tunnel_opens_on_its_own_config_and_warns_of_slow_dns(start, on_path, site):
    program = install_cloudflared(on_path)
    status = start().reaches("open")
    (run,) = runs(program)
    assert (status.provider, status.url) == ("cloudflare", run.public_url)
    assert "resolve" in status.notes[0]
    assert " ".join(run.arguments) == (
        f"tunnel --config {run.config_path} --no-autoupdate --protocol http2 "
        f"--metrics 127.0.0.1:0 --grace-period 1s --url {site.url}"
    )
    assert run.config.strip() == "{}"


def test_a_stream_comes_through_piece_by_piece(start, on_path, site):
    first_was_read = threading.Event()

    def stream(page):
        page.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nfirst\n")
        page.wfile.write(b"second\n" if first_was_read.wait(120) else b"buffered\n")

    site.pages["/stream"] = stream
    program = install_cloudflared(on_path)
    start().reaches("open")
    client = HTTPConnection(runs(program)[0].address.removeprefix("http://"))
    client.request("GET", "/stream")
    with client.getresponse() as response:
        assert response.readline() == b"first\n"
        first_was_read.set()
        assert response.read() == b"second\n"


def test_a_websocket_comes_through(start, on_path):
    program = install_cloudflared(on_path)
    with serve(lambda peer: peer.send(peer.recv().upper()), "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        start(to=f"http://127.0.0.1:{server.socket.getsockname()[1]}").reaches("open")
        with connect(runs(program)[0].address.replace("http", "ws"), proxy=None) as client:
            client.send("hello")
            assert client.recv() == "HELLO"


@pytest.mark.parametrize(
    ("act", "words"),
    [
        ("rate_limited", ["rate-limiting", "NGROK_AUTHTOKEN"]),
        ("status:429", ["rate-limiting", "NGROK_AUTHTOKEN"]),
        ("status:503", ["answered with HTTP 503"]),
        ("offline", ["exited with code 1", "no such host", "--tunnel ngrok"]),
    ],
)
def test_a_quick_tunnel_that_cannot_start_says_why_and_what_to_do(start, on_path, act, words):
    install_cloudflared(on_path, acts=[act])
    status = start().reaches("failed")
    assert status.url is None
    assert [word for word in words if word not in status.notes[0]] == []


def test_a_name_is_not_shown_until_it_is_connected(start, on_path, monkeypatch):
    monkeypatch.setattr(cloudflare, "CONNECT_SECONDS", 0.4)
    install_cloudflared(on_path, acts=["hang"])
    status = start().reaches("failed")
    assert status.url is None
    assert "could not connect in time" in status.notes[0]


def test_a_connection_lost_for_long_is_replaced(start, on_path, monkeypatch):
    monkeypatch.setattr(cloudflare, "WATCH_SECONDS", 0.02)
    monkeypatch.setattr(cloudflare, "RECONNECT_SECONDS", 0.3)
    program = install_cloudflared(on_path)
    running = start()
    old = running.reaches("open")
    os.kill(runs(program)[0].pid, signal.SIGUSR1)
    new = running.reaches("open", lambda status: status.url != old.url)
    assert new.url == runs(program)[-1].public_url
    assert not runs(program)[0].alive


def test_a_connection_lost_for_a_moment_keeps_its_url(start, on_path, monkeypatch):
    monkeypatch.setattr(cloudflare, "WATCH_SECONDS", 0.02)
    program = install_cloudflared(on_path)
    running = start()
    before = running.reaches("open")
    for _ in ("lost", "mended"):
        os.kill(runs(program)[0].pid, signal.SIGUSR1)
        running.thread.join(0.2)
    assert running.tunnel.status == before
    assert [run.alive for run in runs(program)] == [True]


def test_a_named_tunnel_shows_the_hostname_that_leads_to_this_server(start, on_path, site, named):
    routes = {
        "wiki.example.com": "http://localhost:1",
        "*.example.com": site.url,
        "llm.example.com": f"http://localhost:{site.server_port}",
    }
    program = install_cloudflared(on_path, routes=routes)
    status = start().reaches("open", lambda status: status.url)
    assert (status.url, status.notes) == ("https://llm.example.com", ())
    (run,) = runs(program)
    assert run.arguments[-1] == "run"
    assert run.environment["TUNNEL_TOKEN"] == TOKEN
    assert TOKEN not in " ".join(run.arguments)


def test_a_hostname_that_leads_elsewhere_is_explained_and_not_offered(start, on_path, site, named):
    install_cloudflared(on_path, routes={"llm.example.com": "http://localhost:1"})
    status = start().reaches("open")
    assert status.url is None
    assert "llm.example.com goes to http://localhost:1" in status.notes[0]
    assert site.url in status.notes[0]


def test_a_named_tunnel_that_tells_no_routes_points_to_the_dashboard(start, on_path, named):
    install_cloudflared(on_path)
    status = start().reaches("open")
    assert status.url is None
    assert "dashboard" in status.notes[0]


def test_a_malformed_token_is_not_tried_twice(start, on_path, named):
    program = install_cloudflared(on_path, acts=["bad_token"])
    running = start()
    assert running.ends_by_itself()
    (note,) = running.reaches("failed").notes
    assert "TUNNEL_TOKEN is not valid" in note
    assert len(runs(program)) == 1


def test_a_token_that_cloudflare_refuses_is_named(start, on_path, named, monkeypatch):
    monkeypatch.setattr(cloudflare, "CONNECT_SECONDS", 0.5)
    install_cloudflared(on_path, acts=["unauthorized"])
    status = start().reaches("failed", lambda status: "refused TUNNEL_TOKEN" in status.notes[0])
    assert TOKEN not in repr(status)
