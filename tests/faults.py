"""Faults, each injected into a server while clients keep it busy."""

import contextlib
import json
import os
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
import pytest
from safetensors.torch import load_file, save

from colab_llm import serve
from colab_llm.api.http import connections
from colab_llm.backends.local import backend
from colab_llm.errors import ModelError
from colab_llm.processes import supervision, worker
from colab_llm.tunnels import supervisor
from tests.clients import wait_for
from tests.conftest import CHECKPOINTS
from tests.hub.stand_in_hub import Claimed, in_place_of_the_hub
from tests.traffic import Traffic
from tests.tunnels.stand_ins import install_cloudflared, runs

SOUND = {"right", "cancelled"}
TOLD = {"error event", 500, 503}
MODEL, WEIGHTS = CHECKPOINTS / "gptq-4bit-g128-sym", "model.safetensors"


def engine_process():
    [engine] = [p for p in psutil.Process().children() if "colab_llm.engine" in p.cmdline()]
    return engine


@contextlib.contextmanager
def target(folder, kinds):
    """A server with a small cache, behind a stand-in tunnel. Its deadlines are shortened."""
    paths = [str(Path(__file__).with_name("short_of_memory")), os.environ.get("PYTHONPATH")]
    program = install_cloudflared(folder, acts=["connect", "rate_limited", "connect"])
    options = {"dtype": "float32", "cache_tokens": 512, "teammates": "ana,bo"}
    options |= {"tunnel": "cloudflare", "cloudflared": program, "log_file": folder / "log"}
    with (
        in_place_of_the_hub(folder / "hub", MODEL) as hub,
        patch.dict(os.environ, HF_ENDPOINT=hub.url, HF_HUB_CACHE=str(folder / "hub")),
        patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, paths))),
        patch.object(worker, "STILL_SECONDS", 3),
        patch.object(connections, "READ_SECONDS", 1),
        patch.multiple(supervisor, FIRST_PAUSE_SECONDS=0.05, RATE_LIMIT_SECONDS=0.05),
        patch.object(supervision, "FIRST_PAUSE_SECONDS", 0.01),
        serve(MODEL, port=0, quiet=True, **options) as server,
    ):
        yield Faults(server, program, hub, kinds)


class Faults:
    """Each fault returns once the server has recovered from it."""

    def __init__(self, server, tunnel, hub, kinds):
        self.server, self._tunnel, self._hub = server, tunnel, hub
        self.traffic = Traffic(server.local_url, [each.key for each in server.invites()], kinds)

    def under_load(self, fault, clients, answers):
        """How requests ended, from `answers` right ones before `fault` to as many after it."""
        traffic = self.traffic
        seen = traffic.outcomes = Counter()

        def await_answers():
            wanted = seen["right"] + answers
            wait_for(lambda: seen["right"] >= wanted or load.done())

        with ThreadPoolExecutor(1) as thread:
            traffic.stopping = False
            load = thread.submit(traffic.run, clients, requests=10**9)
            try:
                await_answers()
                fault()
                await_answers()
            finally:
                traffic.stopping = True
        load.result()
        wait_for(lambda: (now := self.server.activity().memory) and not now.held_pages)
        return seen

    def engine_is_killed(self):
        self._end_engine(signal.SIGKILL)

    def engine_hangs(self):
        self._end_engine(signal.SIGSTOP)

    def engine_runs_out_of_memory(self):
        self._end_engine(signal.SIGUSR1)

    def tunnel_dies(self):
        """Its first return is rate limited. A stream through it must not look complete."""
        old = runs(self._tunnel)[-1]
        headers = {"x-api-key": self.server.api_key}
        url, body = f"{old.address}/v1/completions", _endless(n=8)
        with httpx.stream("POST", url, json=body, headers=headers, timeout=60) as reply:
            pieces = reply.iter_raw()
            next(pieces)
            os.kill(old.pid, signal.SIGKILL)
            with contextlib.suppress(httpx.TransportError):
                raise AssertionError(f"a cut stream ended well, in {len(list(pieces))} pieces")
        wait_for(lambda: old.public_url != runs(self._tunnel)[-1].public_url == self.server.url)
        assert httpx.get(f"{runs(self._tunnel)[-1].address}/health").is_success

    def client_stops_reading(self):
        body = json.dumps(_endless(n=16, logprobs=20))
        head = f"x-api-key: {self.server.guest_key}\r\nHost: a\r\nContent-Length: {len(body)}"
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 512)  # for small buffers
            client.connect(("127.0.0.1", httpx.URL(self.server.local_url).port))
            before = self._guests_cancelled()
            client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            wait_for(lambda: self._guests_cancelled() > before)

    def hub_refuses(self):
        """The Hub's faults meet a model switch: at a first start there is no load yet."""
        with patch.object(self._hub, "status", 429), pytest.raises(ModelError, match="429"):
            self.server.switch_model("team/model", self._new_branch())

    def download_is_cut(self):
        """The new model has the same weights, so the same answers are right."""
        self._hub.cut_once_at = 200_000
        self.server.switch_model("team/model", self._new_branch())
        assert self._hub.cut_once_at is None and self._hub.downloads[-1][0] == WEIGHTS

    def disk_is_too_small(self):
        branch = self._new_branch()
        files = self._hub.other_branches[branch]
        files[WEIGHTS] = Claimed(files[WEIGHTS], 10**15)
        with pytest.raises(ModelError, match="disk"):
            self.server.switch_model("team/model", branch)

    def _new_branch(self):
        """With weights that are not in the cache: their metadata differs."""
        name = f"v{len(self._hub.other_branches)}"
        weights = save(load_file(MODEL / WEIGHTS), {"branch": name})
        self._hub.other_branches[name] = self._hub.files | {WEIGHTS: weights}
        return name

    def _guests_cancelled(self):
        return self.server.settings.log_file.read_text().count('"guest" status=200 ending=cancel')

    def _end_engine(self, number):
        seen = self.traffic.outcomes
        with patch.object(backend, "CRASH_MEMORY", 0):  # or the next fault would be a crash loop
            (old := engine_process()).send_signal(number)
            wait_for(lambda: seen[503])
            wait_for(lambda: self.server.state.status.stage == "ready" and not old.is_running())


def _endless(**more):
    return {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": 400, **more}
