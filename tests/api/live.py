"""The real server on a loopback socket, run as the product runs it, and raw ways to call it."""

import asyncio
import json
import socket
import tempfile
import threading
from pathlib import Path
from unittest import mock

import httpx
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from colab_llm.api.app import create_http_server
from colab_llm.api.service import Service
from colab_llm.backends import manager
from colab_llm.settings import ModelSettings
from colab_llm.team.ledger import Ledger
from colab_llm.team.roster import Team

KEY = "sk-right:key-of-the-owner"
BEARER = {"Authorization": f"Bearer {KEY}"}
HELLO = [{"role": "user", "content": "Hi"}]
# Every way to ask for an answer over HTTP.
CALLS = {
    "chat": ("/v1/chat/completions", {"messages": HELLO}),
    "chat-stream": ("/v1/chat/completions", {"messages": HELLO, "stream": True}),
    "text": ("/v1/completions", {"prompt": "Hi"}),
    "text-stream": ("/v1/completions", {"prompt": "Hi", "stream": True}),
    "plain": ("/completion", {"text": "Hi"}),
    "plain-stream": ("/completion_stream", {"text": "Hi"}),
}
WEBSOCKETS = ["/ws/completion", "/ws/completion_stream"]


class LiveServer:
    def __init__(self, backend, embedder=None):
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}"
        self._state = tempfile.TemporaryDirectory()
        self.team, self.ledger = Team(KEY, (), Path(self._state.name)), Ledger()
        with mock.patch.object(manager, "open_backend", return_value=backend):
            served = manager.ModelManager(ModelSettings(), None, self.ledger.is_generating)
        service = Service(served, embedder, self.team, self.ledger, lambda: self.url)
        self.uvicorn = create_http_server(service)
        serving = self.uvicorn.serve([listener])
        self.thread = threading.Thread(target=asyncio.run, args=[serving], daemon=True)
        self.thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.uvicorn.should_exit = True
        self.thread.join(60)
        self._state.cleanup()

    def client(self, key=KEY):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # Without `verify`, each client would take 30 ms to load certificates that it never needs.
        return httpx.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )

    def websocket(self, path, headers=BEARER, **options):
        url = self.url.replace("http", "ws") + path
        return connect(url, additional_headers=headers, proxy=None, **options)

    def converse(self, path, message, headers=BEARER):
        """The frames that answer `message`, and the close frame."""
        with self.websocket(path, headers) as websocket:
            try:
                frames = []
                if message is not None:
                    websocket.send(json.dumps(message) if isinstance(message, dict) else message)
                while True:
                    frames.append(websocket.recv(timeout=60))
            except ConnectionClosed as closed:
                return frames, closed.rcvd

    def start_post(self, path, body, length=None, key=KEY):
        """A socket that has sent a request, or with `length` only promised one, and read none."""
        data = json.dumps(body).encode() if body else b""
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nx-api-key: {key}\r\n"
        client = socket.create_connection(self.address, timeout=60)
        client.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
        return client
