import asyncio
import os
import signal
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from colab_llm.errors import TunnelError
from colab_llm.settings import Settings
from colab_llm.tunnels import supervisor
from colab_llm.tunnels.provider import Connection, FinalTunnelError
from colab_llm.tunnels.supervisor import Supervisor, plan_tunnel
from tests.clients import wait_for
from tests.tunnels.stand_ins import install_cloudflared, install_ngrok, runs


@pytest.fixture
def colab_with_ngrok_token(monkeypatch):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    monkeypatch.setenv("NGROK_AUTHTOKEN", "not-a-real-token")


class Scripted:
    """A provider that ends each attempt with the next error. A Connection opens, then dies."""

    name = "scripted"

    def __init__(self, *steps):
        self.steps = iter(steps)

    async def serve(self, local_url, report):
        step = next(self.steps, FinalTunnelError("The end."))
        if isinstance(step, Connection):
            report(step)
            raise TunnelError("It died.")
        raise step


def pauses_of(provider, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_PAUSE_SECONDS", 1)
    # The module's own name: `asyncio.sleep` itself is also the clock of servers on other threads.
    sleep = AsyncMock()
    monkeypatch.setattr(supervisor, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    asyncio.run(Supervisor([provider]).run("unused"))
    return [call.args[0] for call in sleep.await_args_list]


@pytest.mark.parametrize(
    ("tunnel", "variable", "provider"),
    [
        ("auto", "NGROK_AUTHTOKEN", None),
        ("auto", "COLAB_RELEASE_TAG", "cloudflare"),
        ("auto", "KAGGLE_KERNEL_RUN_TYPE", "cloudflare"),
        ("none", "COLAB_RELEASE_TAG", None),
        ("cloudflare", "NGROK_AUTHTOKEN", "cloudflare"),
        ("ngrok", "COLAB_RELEASE_TAG", "ngrok"),
    ],
)
def test_the_plan_follows_the_option_and_the_host(monkeypatch, site, tunnel, variable, provider):
    monkeypatch.setenv(variable, "set")
    plan = plan_tunnel(Settings(tunnel=tunnel))
    assert (plan and plan.status.provider) == provider
    assert plan is None or plan.status.stage == "opening"
    assert site.asked == []


@pytest.mark.parametrize(
    ("tunnel", "install"), [("cloudflare", install_cloudflared), ("ngrok", install_ngrok)]
)
def test_a_tunnel_that_dies_comes_back_with_its_new_url(
    start, on_path, colab_with_ngrok_token, tunnel, install
):
    program = install(on_path)
    running = start(tunnel)
    running.reaches("open")
    os.kill(runs(program)[0].pid, signal.SIGKILL)
    between = running.reaches("opening")
    assert between.url is None
    assert "signal 9" in between.notes[0]
    assert running.reaches("open").url == runs(program)[1].public_url


def test_a_failed_tunnel_opens_once_the_trouble_has_passed(start, on_path):
    install_cloudflared(on_path, acts=["rate_limited", "offline", "connect"])
    running = start()
    running.reaches("failed")
    assert "rate-limiting" not in repr(running.reaches("open"))


def test_a_provider_that_says_429_is_left_alone_while_another_is_retried(
    start, on_path, colab_with_ngrok_token, monkeypatch
):
    monkeypatch.setattr(supervisor, "RATE_LIMIT_SECONDS", 3600)
    monkeypatch.setattr("colab_llm.tunnels.ngrok.CONNECT_SECONDS", 5)
    cloudflared = install_cloudflared(on_path, acts=["status:429"])
    install_ngrok(on_path, acts=["offline", "connect"])
    assert start("auto").reaches("open").provider == "ngrok"
    assert len(runs(cloudflared)) == 1


def test_auto_turns_to_ngrok_and_says_why(start, on_path, colab_with_ngrok_token):
    install_cloudflared(on_path, acts=["rate_limited"])
    program = install_ngrok(on_path)
    running = start("auto")
    while running.tunnel.status.stage == "opening":
        running.thread.join(0.001)
    status = running.tunnel.status
    assert (status.stage, status.provider) == ("open", "ngrok")
    assert status.url == runs(program)[0].public_url
    assert "Using ngrok" in status.notes[0]
    assert "rate-limiting" in status.notes[0]


def test_when_both_fail_both_reasons_are_given(start, on_path, colab_with_ngrok_token):
    install_cloudflared(on_path, acts=["rate_limited"])
    install_ngrok(on_path, acts=["session:107"])
    notes = start("auto").reaches("failed").notes
    assert "rate-limiting" in notes[0]
    assert "ERR_NGROK_107" in notes[1]


def test_asking_for_cloudflare_never_starts_ngrok(start, on_path, colab_with_ngrok_token):
    install_cloudflared(on_path, acts=["rate_limited"])
    program = install_ngrok(on_path)
    start("cloudflare").reaches("failed")
    assert runs(program) == []


def test_a_slow_start_stops_holding_up_the_server_and_may_still_open(start, on_path, monkeypatch):
    monkeypatch.setattr(supervisor, "OPENING_SECONDS", 0.5)
    program = install_cloudflared(on_path, acts=["hang", "connect"])
    running = start()
    assert "Still trying" in running.reaches("failed").notes[-1]
    os.kill(wait_for(lambda: runs(program))[0].pid, signal.SIGKILL)
    assert running.reaches("open").url == runs(program)[1].public_url


def test_pauses_double_up_to_five_minutes_for_failures_and_quick_deaths_alike(monkeypatch):
    provider = Scripted(*[TunnelError("No."), Connection("https://a.invalid")] * 6)
    assert pauses_of(provider, monkeypatch) == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300, 300]


def test_a_tunnel_that_held_steady_starts_the_pauses_afresh(monkeypatch):
    monkeypatch.setattr(supervisor, "STEADY_SECONDS", 1e-9)
    provider = Scripted(TunnelError("No."), TunnelError("No."), Connection("https://a.invalid"))
    assert pauses_of(provider, monkeypatch) == [1, 2, 1]


def test_a_bug_in_a_provider_is_logged_and_retried_and_never_raised(monkeypatch, caplog):
    assert pauses_of(Scripted(ZeroDivisionError()), monkeypatch) == [1]
    assert "ZeroDivisionError" in caplog.text
