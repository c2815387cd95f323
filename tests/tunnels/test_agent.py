import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.clients import wait_for
from tests.tunnels.stand_ins import install_cloudflared, install_ngrok, is_alive, runs

OWNER = """
import asyncio, sys
from colab_llm.settings import Settings
from colab_llm.tunnels.supervisor import plan_tunnel

async def main():
    tunnel = plan_tunnel(Settings(tunnel="cloudflare", cloudflared=sys.argv[1]))
    task = asyncio.create_task(tunnel.run(sys.argv[2]))
    while tunnel.status.stage == "opening":
        await asyncio.sleep(0.01)
    print(tunnel.status.stage, flush=True)
    await task

asyncio.run(main())
"""


def wrap(program):
    """A script that runs the program as its own child, as version managers' shims do."""
    wrapper = program.with_name("wrapper")
    wrapper.write_text(f'#!/bin/sh\n"{program}" "$@"\nexit $?\n')
    wrapper.chmod(0o755)
    return wrapper


@pytest.mark.parametrize("act", ["connect", "hang", "stubborn"])
def test_cancelling_leaves_no_process_and_no_url(start, on_path, act):
    before = set(psutil.Process().children(recursive=True))
    program = install_cloudflared(on_path, acts=[act])
    running = start()
    wait_for(lambda: runs(program))
    running.reaches("opening" if act == "hang" else "open")
    running.stop()
    assert not runs(program)[0].alive
    assert set(psutil.Process().children(recursive=True)) <= before
    assert running.tunnel.status.url is None


def test_cancelling_ends_what_a_wrapper_script_started(start, tmp_path):
    program = install_cloudflared(tmp_path)
    running = start(cloudflared=wrap(program))
    running.reaches("open")
    running.stop()
    wait_for(lambda: not runs(program)[0].alive)


def test_the_tunnel_and_its_config_go_when_the_server_is_killed(tmp_path, site):
    program = install_cloudflared(tmp_path, acts=["stubborn"])
    command = [sys.executable, "-c", OWNER, wrap(program), site.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as owner:
        try:
            assert owner.stdout.readline() == b"open\n"
            family = [child.pid for child in psutil.Process(owner.pid).children(recursive=True)]
        finally:
            owner.kill()
    (run,) = runs(program)
    assert run.pid in family
    wait_for(lambda: not any(map(is_alive, family)))
    assert not Path(run.config_path).exists()


def test_a_notebook_interrupt_cannot_reach_the_children(start, on_path):
    before = set(psutil.Process().children())
    install_cloudflared(on_path)
    start().reaches("open")
    children = set(psutil.Process().children()) - before
    assert children
    assert os.getsid(0) not in {os.getsid(child.pid) for child in children}


def test_children_get_the_environment_without_its_secrets(start, on_path, monkeypatch):
    withheld = {"COLAB_LLM_API_KEY", "HF_TOKEN", "NGROK_AUTHTOKEN", "AWS_SECRET_ACCESS_KEY"}
    withheld |= {"TUNNEL_LOGLEVEL", "TUNNEL_NAME"}
    for name in withheld | {"TUNNEL_REGION"}:
        monkeypatch.setenv(name, "some-value-long-enough")
    program = install_cloudflared(on_path)
    start().reaches("open")
    environment = runs(program)[0].environment
    assert withheld & environment.keys() == set()
    assert environment["TUNNEL_REGION"] == "some-value-long-enough"


def test_a_proxy_is_not_used_for_the_programs_own_api(start, on_path, site, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", site.url)
    install_cloudflared(on_path)
    start().reaches("open")
    assert site.asked == []


@pytest.mark.parametrize(
    ("tunnel", "install"), [("cloudflare", install_cloudflared), ("ngrok", install_ngrok)]
)
def test_floods_and_binary_output_are_read_to_the_end(
    start, on_path, monkeypatch, caplog, tunnel, install
):
    caplog.set_level("INFO")
    monkeypatch.setenv("NGROK_AUTHTOKEN", "not-a-real-token")
    program = install(on_path, acts=["noisy"])
    assert start(tunnel).reaches("open").url == runs(program)[0].public_url
    wait_for(lambda: caplog.text.count("chatter") == 500)


def test_a_file_that_is_no_program_is_reported_once(start, tmp_path):
    page = tmp_path / "cloudflared"
    page.write_text("<html>")
    page.chmod(0o755)
    (note,) = start(cloudflared=page).reaches("failed").notes
    assert f"Cannot run {page}" in note
