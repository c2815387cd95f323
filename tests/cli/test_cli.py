"""The main job from the command line."""

import os
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from colab_llm.bench.options import BenchOptions
from colab_llm.cli.main import help_text, main
from colab_llm.settings import SECRETS, Settings, flag
from tests.clients import assert_answers_eight_streams, assert_gives_expected, wait_for
from tests.command import MODULE, Command
from tests.hub.stand_in_hub import Hub
from tests.tunnels.stand_ins import install_cloudflared, runs


@pytest.mark.parametrize(
    ("model", "ending"), [("smol", signal.SIGINT), ("smol_gptq", signal.SIGTERM)]
)
def test_eight_clients_stream_through_the_tunnel(request, tmp_path, model, ending):
    program = install_cloudflared(tmp_path)
    options = ("--tunnel", "cloudflare", "--cloudflared", program)
    with Command(tmp_path, "--repo-id", request.getfixturevalue(model), *options) as command:
        ready, [tunnel] = command.shown("Ready"), runs(program)
        assert ready.endswith(f"{tunnel.public_url}/v1")
        assert httpx.get(f"{tunnel.address}/v1/models").status_code == 401
        assert_answers_eight_streams(tunnel.address, command.shown("API key"))
        assert command.end(ending) == 0
    assert "Traceback" not in command.output


@pytest.fixture
def hub(tiny, tmp_path):
    """Its weights are large enough for the client to report on, and stall near their end."""
    hub = Hub(tiny)
    weights, padding = hub.files["model.safetensors"], 12_000_000
    header = int.from_bytes(weights[:8], "little")
    hub.files["model.safetensors"] = b"".join(
        [
            (header + padding).to_bytes(8, "little"),
            weights[8:][:header],
            b" " * padding,
            weights[8 + header :],
        ]
    )
    hub.may_finish.clear()
    hub.environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}
    yield hub
    hub.go_away()


def health_while_downloading(url):
    def past_the_small_files():
        reply = httpx.get(f"{url}/health", timeout=120)
        return (reply.json()["progress"] or 0) > 0.5 and reply

    return wait_for(past_the_small_files)


def test_port_and_tunnel_are_open_while_the_model_downloads(hub, tiny, tmp_path):
    hub.token, program, log = "hf_SECRET", install_cloudflared(tmp_path), tmp_path / "log"
    secrets = {"HF_TOKEN": hub.token, "COLAB_LLM_API_KEY": "sk-SECRET-and-long"}
    options = ("--tunnel", "cloudflare", "--cloudflared", program, "--log-file", log)
    with Command(
        tmp_path, *options, COLAB_LLM_REPO_ID="team/model", **secrets, **hub.environment
    ) as command:
        command.shown("Public URL")
        url = runs(program)[0].address
        health = health_while_downloading(url)
        assert (health.status_code, health.json()["stage"]) == (503, "downloading")
        assert health.json()["progress"] < 1
        assert httpx.get(f"{url}/v1/models", auth=("x", "sk-SECRET-and-long")).status_code == 503
        hub.may_finish.set()
        command.shown("Ready")
        assert httpx.get(f"{url}/health").status_code == 200
        assert_gives_expected(url, "sk-SECRET-and-long", tiny, tolerance=0.15)
        listed = [part for child in command.process.children(True) for part in child.cmdline()]
        command.end(signal.SIGKILL)
    assert "SECRET" not in f"{command.output}{log.read_text()}{listed}"
    assert "old green" not in log.read_text()


def test_ctrl_c_during_a_download_leaves_no_child_and_keeps_what_has_come(hub, tmp_path):
    with Command(tmp_path, "--repo-id", "team/model", **hub.environment) as command:
        health_while_downloading(command.shown("Local URL"))
        wait_for(lambda: any(part.stat().st_size for part in tmp_path.rglob("*.incomplete")))
        assert command.end(signal.SIGINT) == 0
    [part] = tmp_path.rglob("*.incomplete")
    assert hub.files["model.safetensors"].startswith(part.read_bytes())


def failure(*arguments):
    done = subprocess.run([*MODULE, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode and done.stderr.count("\n") == 1, done.stderr
    return done


def test_a_missing_model_is_one_line_and_a_failing_exit(tmp_path):
    assert "has no config.json" in failure("--repo-id", tmp_path, "--port", "0").stderr


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("--tunel none", "Did you mean --tunnel?"),
        ("--model a/b", "Did you mean --repo-id?"),
        ("bnech", "Did you mean bench?"),
        ("Plan", "Did you mean plan?"),
        ("plan SECRET", "A model goes after --repo-id"),
        ("--teammates ana bo", "a list takes commas"),
        ("--version", "The doctor command"),
        ("--gpu T4", "belongs to the plan command"),
        ("plan --gpu", "--gpu needs a value"),
        ("plan --gpu T5", "--gpu takes one of T4, L4"),
        ("bench --user 8", "Did you mean --users?"),
        ("bench --users 0", "Bad value for --users"),
        ("bench --key SECRET", "Keys go in the environment"),
        ("--hf-token SECRET", "and so do tokens"),
        ("bench --url http://me:SECRET@127.0.0.1:1", "leave out any key"),
        ("bench --url 127.0.0.1:1 --kernels torch", "--kernels cannot apply"),
        ("bench --output /no/such/folder/x", "its folder is missing"),
        ("notebook --port 1", "one file name, and no options"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(arguments, hint, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["colab-llm", *arguments.split()])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit, match="2"):
        main()
    out, error = capsys.readouterr()
    assert hint in error and "SECRET" not in error and not out


def test_the_help_has_every_option_once_in_100_columns():
    lines = [line for name in ("serve", "bench") for line in help_text(name).splitlines()]
    listed = [line.split()[0] for line in lines if line.startswith("  --")]
    names = {*Settings.model_fields, *BenchOptions.model_fields} - set(SECRETS)
    assert sorted(listed) == sorted(map(flag, names))
    assert max(map(len, lines)) <= 100


def test_help_into_a_closed_pipe_prints_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*MODULE, "--help"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == b""


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is taken" in failure("--port", str(port)).stderr


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *MODULE[1:], "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--repo-id" in done.stdout
    assert "fire" in imported and not imported & {"torch", "transformers", "fastapi", "triton"}
