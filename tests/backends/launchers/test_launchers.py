"""Which engine is chosen, and how vLLM and replicas are started."""

import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from colab_llm import serve
from colab_llm.backends.resolve import open_backend
from colab_llm.errors import ColabLLMError, ModelError, SettingsError
from colab_llm.generation import Request
from colab_llm.processes import supervision
from colab_llm.settings import Settings
from tests.backends.upstream.stand_in import running, text, until
from tests.clients import assert_gives_expected, wait_for
from tests.tunnels.stand_ins import is_alive

pytestmark = pytest.mark.anyio


def script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    script(tmp_path / "nvidia-smi", "echo 'GPU 0: Tesla T4 (UUID: a)\nGPU 1: Tesla T4 (UUID: b)'")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def vllm(tmp_path, tiny, two_gpus):
    stand_in = Path(__file__).with_name("stand_in_vllm.py")
    script(tmp_path / "vllm", f'exec {sys.executable} {stand_in} "$@"')
    shutil.copytree(tiny, model := tmp_path / "model")
    (model / "chat_template.jinja").write_text("<tool_call> </think> enable_thinking")
    return {"engine": "vllm", "repo_id": model}


async def given_to_vllm(backend, caller=""):
    return json.loads(await text(backend, Request("MARKED", caller=caller)))


async def test_vllm_gets_the_options_a_key_of_its_own_and_a_salt_a_caller(
    vllm, monkeypatch, caplog
):
    caplog.set_level("INFO")
    monkeypatch.setenv("COLAB_LLM_API_KEY", "the-owners-key-of-this-test")
    options = {"ray_address": "head:6379", "engine_args": "--seed 1 --x 'a b'", "max_seq_len": 32}
    async with running(**vllm, **options) as backend:
        ana, bo = [await given_to_vllm(backend, caller) for caller in ("ana", "bo")]
        arguments, environment = ana["arguments"], ana["environment"]
        valued = dict(itertools.pairwise(arguments))
        async with httpx.AsyncClient(trust_env=False) as stranger:
            reply = await stranger.post(f"http://127.0.0.1:{valued['--port']}/invocations")
    assert reply.status_code == 401
    assert valued.items() >= {
        ("serve", str(vllm["repo_id"])),
        ("--host", "127.0.0.1"),
        ("--tensor-parallel-size", "2"),
        ("--distributed-executor-backend", "ray"),
        ("--max-model-len", "32"),
        ("--tool-call-parser", "hermes"),
        ("--reasoning-parser", "qwen3"),
        ("--x", "a b"),
    }
    assert environment["RAY_ADDRESS"] == "head:6379"
    assert "COLAB_LLM_API_KEY" not in environment
    assert environment["VLLM_API_KEY"] not in f"{arguments} {caplog.text}"
    assert "starting with" in caplog.text
    assert "MARKED" not in caplog.text
    assert ana["body"]["max_tokens"] == 32 - 3
    assert ana["body"]["cache_salt"] != bo["body"]["cache_salt"]
    await until(lambda: not is_alive(ana["pid"]))


async def test_a_child_that_keeps_dying_is_restarted_after_ever_longer_pauses(vllm, monkeypatch):
    monkeypatch.setattr(supervision, "FIRST_PAUSE_SECONDS", 0.01)
    async with running(**vllm, pipeline_parallel_size=2) as backend:
        for pause in ("0.01", "0.02", "0.04"):
            given = await given_to_vllm(backend)
            os.kill(given["pid"], signal.SIGKILL)
            await until(lambda: pause in str(backend.status.outage))  # noqa: B023
            assert backend.status.outage.summary.startswith("vLLM was ended by signal 9.")
            await until(lambda: backend.status.stage == "ready")
        assert backend.status.outage is None
    assert "--tensor-parallel-size 1 --pipeline-parallel-size 2" in " ".join(given["arguments"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"upstream": "a:1", "engine": "vllm"}, "--engine .* does not apply to --upstream"),
        ({"upstream": "a:1", "replicas": 2}, "--replicas"),
        ({"ray_address": "a"}, "--ray-address is for --engine vllm"),
        ({"engine": "vllm", "gpu_layers": 0}, "--gpu-layers .* is for a GGUF model"),
        ({"engine": "vllm", "repo_id": "a/b", "vllm": "/absent"}, "not an executable"),
        ({"engine": "vllm", "repo_id": "a/b"}, "uv venv"),
        (
            {"engine": "vllm", "vllm": "/bin/sh", "repo_id": "a/b", "engine_args": "--host=::"},
            "--host",
        ),
        ({"replicas": 2, "device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_options_that_cannot_go_together_are_refused_at_once(options, words, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ColabLLMError, match=words):
        open_backend(Settings.parse(**options), None)


@pytest.mark.parametrize(
    ("file", "options", "kind", "words"),
    [
        ("m.ggmlv3.q4_0.bin", {"model_file": "m.ggmlv3.q4_0.bin"}, ModelError, "GGUF edition"),
        ("m.gguf", {"model_file": "m.gguf", "quantize": "4bit"}, SettingsError, "--quantize"),
        ("m.gguf", {"model_file": "n.gguf"}, ModelError, r"one of: m\.gguf"),
        ("m.safetensors", {"gpu_layers": 3}, SettingsError, "not apply to our own engine"),
        ("m.safetensors", {"replicas": 3}, SettingsError, "there are 2"),
    ],
)
async def test_what_only_the_files_or_the_machine_can_tell_is_refused_at_the_start(
    tmp_path, two_gpus, file, options, kind, words
):
    (tmp_path / file).touch()
    with pytest.raises(kind, match=words):
        await running(repo_id=tmp_path, **options).__aenter__()


async def test_an_old_file_is_known_by_its_first_bytes(tmp_path):
    (file := tmp_path / "weights.bin").write_bytes(b"tjgg\x03\0\0\0")
    with pytest.raises(ModelError, match="GGUF edition"):
        await running(repo_id=file).__aenter__()


@pytest.mark.once
def test_replicas_answer_as_our_engine_does_and_one_may_die(tiny):
    def replicas():
        alive = (each for each in psutil.Process().children() if is_alive(each.pid))
        return [each for each in alive if "serve(" in " ".join(each.cmdline())]

    with serve(tiny, replicas=2, device="cpu", dtype="float32", port=0, quiet=True) as server:
        wait_for(lambda: not any(note.startswith("Replica") for note in server.state.notes))
        first, second = replicas()
        family = [first, second, *first.children(), *second.children()]
        assert first.environ()["COLAB_LLM_API_KEY"] != second.environ()["COLAB_LLM_API_KEY"]
        first.kill()
        for _ in range(2):
            assert_gives_expected(server.url, server.api_key, tiny, tolerance=0.05)
    wait_for(lambda: not any(is_alive(each.pid) for each in family))
