"""`serve()` and its handle, and the API over the real engine."""

import asyncio
import json
import shutil
import socket
import sys
import threading

import httpx
import openai
import psutil
import pytest

from colab_llm import serve
from colab_llm.server import Server
from colab_llm.settings import Settings
from tests.clients import assert_gives_expected, wait_for
from tests.faults import engine_process
from tests.tunnels.stand_ins import install_cloudflared, runs


def test_a_handle_works_inside_a_running_loop_and_a_second_server_replaces_it(
    tiny, tmp_path, capsys
):
    async def cell():
        return serve(tiny, port=0, dtype="float32", tunnel="cloudflare", cloudflared=program)

    program = install_cloudflared(tmp_path)
    first = asyncio.run(cell())
    assert first.url == runs(program)[0].public_url and first.api_key not in repr(first)
    assert_gives_expected(first.local_url, first.api_key, tiny, tolerance=0.001)
    psutil.Process(runs(program)[0].pid).kill()
    wait_for(lambda: len(runs(program)) > 1 and first.url == runs(program)[1].public_url)
    # Not readouterr(), which loses what another thread prints while it empties the buffer.
    wait_for(lambda: first.url in sys.stdout.getvalue())

    port, broken = httpx.URL(first.local_url).port, tmp_path / "no-such-program"
    second = serve(tiny, port=port, tunnel="cloudflare", cloudflared=broken)
    assert first.state.status.stage == "stopped" and not runs(program)[1].alive
    assert "no-such-program" in capsys.readouterr().out
    assert second.api_key != first.api_key
    assert httpx.get(f"{second.url}/health").status_code == 200
    threading.Timer(0.1, second.stop).start()
    second.wait()
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{second.url}/health")


@pytest.mark.parametrize("began", [False, True])
def test_an_interrupt_as_the_thread_starts_leaves_the_port_free(tiny, began):
    def interrupted():
        if began:
            threading.Thread.start(server._thread)
        raise KeyboardInterrupt

    server = Server(Settings.parse(repo_id=tiny, port=0))
    server._thread.start = interrupted
    with pytest.raises(KeyboardInterrupt):
        server.start()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", httpx.URL(server.local_url).port))


@pytest.fixture(scope="module")
def server(smol_gptq, tmp_path_factory):
    folder = shutil.copytree(smol_gptq, tmp_path_factory.mktemp("smol") / "smol")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": [2]}))
    with serve(folder, port=0, quiet=True, cache_tokens=4096) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key, max_retries=0)


@pytest.mark.filterwarnings("ignore:deprecated")
class TestOverTheRealEngine:
    def test_an_answer_ends_by_itself_and_a_second_turn_is_cached(self, client):
        asked = [{"role": "user", "content": "What is the capital of France? One word."}]
        first = client.chat.completions.create(model="any", messages=asked, max_tokens=99)
        assert "Paris" in first.choices[0].message.content
        assert first.choices[0].finish_reason == "stop"
        more = client.chat.completions.create(
            model="any", messages=asked, max_tokens=99, extra_body={"ignore_eos": True}
        )
        assert (more.usage.completion_tokens, more.choices[0].finish_reason) == (99, "length")
        assert more.usage.prompt_tokens_details.cached_tokens == 32

    def test_a_cached_prefix_shows_in_the_usage_of_its_own_key_alone(self, server, client):
        def cached(key):
            reply = client.with_options(api_key=key).completions.create(
                model="any", prompt=list(range(100, 133)), max_tokens=1
            )
            return reply.usage.prompt_tokens_details.cached_tokens

        ana, bo = (server.add_teammate(name).key for name in ("ana", "bo"))
        keys = [ana, bo, server.guest_key, server.api_key]
        assert [cached(key) for key in keys * 2] == [0] * 4 + [32] * 4

    def test_defaults_come_from_the_generation_config(self, client):
        def distinct(**more):
            reply = client.completions.create(
                model="any", prompt="The capital of France is", n=16, seed=1, max_tokens=1, **more
            )
            return len({choice.text for choice in reply.choices})

        assert distinct() == 1 < distinct(extra_body={"top_k": 0})

    def test_a_stop_string_and_rare_characters_survive_a_stream(self, client):
        prompt = "a: 🦩 龘 red fox\n" * 5 + "a:"
        stream = client.completions.create(model="any", prompt=prompt, stop="d f", stream=True)
        assert "".join(chunk.choices[0].text for chunk in stream) == " 🦩 龘 re"

    def test_the_plain_route_answers_with_a_json_string(self, server):
        ask = {"text": "The capital of France is", "max_tokens": 1, "temperature": 0}
        reply = httpx.post(
            f"{server.url}/completion", json=ask, auth=("x", server.api_key), timeout=120
        )
        assert reply.json() == "Paris"

    def test_the_engine_falls_idle_when_its_client_leaves(self, client):
        endless = {"max_tokens": 4000, "extra_body": {"ignore_eos": True}, "stream": True}
        with client.completions.create(model="any", prompt=[7] * 64, n=8, **endless) as stream:
            next(stream)
        engine = engine_process()
        assert wait_for(lambda: engine.cpu_percent(0.3) == 0, seconds=30)
