"""Every test here gets an empty PATH and cache, and a mock in place of the makers' servers."""

import asyncio
import contextlib
import os
import socket
import tempfile
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from colab_llm.settings import Settings
from colab_llm.tunnels import agent, programs, supervisor
from tests.clients import wait_for


class Site(ThreadingHTTPServer):
    """Serves `pages`: by path, bytes, a status, a path to redirect to, or a handler."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Page)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages = {}
        self.asked = []


class _Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        page = self.server.pages.get(self.path, 404)
        if callable(page):
            page(self)
            return
        body = page if isinstance(page, bytes) else b""
        self.send_response({bytes: 200, str: 302}.get(type(page), page))
        if isinstance(page, str):
            self.send_header("Location", page)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Running:
    """A supervisor on a thread and loop of its own, as the server runs it."""

    def __init__(self, tunnel, local_url):
        self.tunnel = tunnel
        self.error = None
        self._unseen = deque([tunnel.status])
        publish, started = tunnel._publish, threading.Event()
        tunnel._publish = lambda status: (publish(status), self._unseen.append(status))

        async def main():
            self.loop, self.task = asyncio.get_running_loop(), asyncio.current_task()
            started.set()
            try:
                await tunnel.run(local_url)
            except asyncio.CancelledError:
                pass
            except BaseException as error:
                self.error = error

        self.thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
        self.thread.start()
        started.wait()

    def reaches(self, stage, where=lambda status: True):
        """The first such status since the last one that was reached, however briefly it held."""
        while True:
            status = wait_for(lambda: self._unseen).popleft()
            if status.stage == stage and where(status):
                return status

    def ends_by_itself(self):
        self.thread.join(120)
        return not self.thread.is_alive()

    def stop(self):
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.task.cancel)
        assert self.ends_by_itself()
        assert self.error is None


@pytest.fixture
def site():
    with Site() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def on_path(tmp_path):
    return tmp_path / "bin"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache" / "colab_llm"


@pytest.fixture(autouse=True)
def sealed_machine(monkeypatch, tmp_path, site, on_path, cache):
    for name in list(os.environ):
        ours = name.startswith(("COLAB_", "KAGGLE_", "TUNNEL_", "NGROK_"))
        if ours or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(on_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache.parent))
    monkeypatch.setenv("PYNGROK_NGROK_PATH", str(tmp_path / "pyngrok" / "ngrok"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(programs, "RELEASE_API", f"{site.url}/api")
    monkeypatch.setattr(programs, "LATEST_FILES", f"{site.url}/latest")
    monkeypatch.setattr(programs, "get_ngrok_cdn_url", lambda _: f"{site.url}/ngrok-v3.tgz")
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(supervisor, "RATE_LIMIT_SECONDS", 0.05)
    monkeypatch.setattr(agent, "_POLL_SECONDS", 0.01)
    # Should a real address slip past the patches, it meets a proxy that takes no connection.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


@pytest.fixture
def start(sealed_machine, site):
    """Starts the tunnel that these options ask for. It leads to `site` unless told otherwise."""
    with contextlib.ExitStack() as stack:

        def start(tunnel="cloudflare", to=site.url, **options):
            running = Running(supervisor.plan_tunnel(Settings(tunnel=tunnel, **options)), to)
            stack.callback(running.stop)
            return running

        yield start
