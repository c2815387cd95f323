"""Health, models, docs, CORS and the server's life."""

import itertools
import socket
import subprocess
import sys

import pytest

from colab_llm.backends.base import Status
from colab_llm.generation import Text
from tests.api.live import CALLS, KEY, LiveServer
from tests.api.scripted import ANSWER, ScriptedBackend

ORIGIN = {"Origin": "https://app.example"}


@pytest.mark.parametrize(
    ("stage", "status"), [("downloading", 503), ("failed", 503), ("stopped", 503), ("ready", 200)]
)
def test_health_gives_anyone_the_stage_progress_and_path_and_no_more(
    stranger, backend, stage, status
):
    backend.status = Status(stage, 0.25, "eager", notes=("For the owner",))
    response = stranger.get("/health")
    assert response.json() == {"stage": stage, "progress": 0.25, "path": "eager"}
    assert response.status_code == stranger.head("/health").status_code == status


def test_the_loaded_model_is_listed_and_answers_to_any_name(sdk):
    [model] = sdk.models.list()
    assert (model.id, model.object, model.created) == ("acme/tiny", "model", 1_700_000_000)
    assert model.max_model_len == 2048
    assert sdk.models.retrieve("acme/tiny") == sdk.models.retrieve("gpt-4o") == model


def test_there_is_no_model_to_list_while_it_loads(http, backend):
    backend.status = Status("loading")
    assert http.get("/v1/models").status_code == 503


def test_the_docs_are_open_and_kept_from_the_chat_pages_storage(stranger):
    response = stranger.get("/docs")
    policy = response.headers["Content-Security-Policy"].split()
    assert "/openapi.json" in response.text
    assert policy[0] == "sandbox" and "allow-same-origin" not in policy


def test_the_docs_ask_for_a_bearer_key_wherever_one_is_needed(stranger):
    spec = stranger.get("/openapi.json").json()
    assert spec["components"]["securitySchemes"] == {"key": {"type": "http", "scheme": "bearer"}}
    keyless = [
        path
        for path, methods in spec["paths"].items()
        if any(route.get("security") != [{"key": []}] for route in methods.values())
    ]
    assert keyless == ["/health"]


@pytest.mark.parametrize("path", sorted({path for path, _ in CALLS.values()}))
def test_the_example_in_the_docs_works(http, path):
    spec = http.get("/openapi.json").json()
    schema = spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    [example] = spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["examples"]
    assert http.post(path, json=example).status_code == 200


def test_a_preflight_needs_no_key_and_allows_any_header(stranger):
    wanted = "authorization,ngrok-skip-browser-warning,x-stainless-os"
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": wanted}
    response = stranger.options("/v1/chat/completions", headers=ORIGIN | asking)
    assert (response.status_code, response.headers["access-control-allow-headers"]) == (200, wanted)


def test_any_origin_may_read_answers_and_errors(stranger, backend):
    def post(path, key=KEY, **body):
        return stranger.post(path, headers=ORIGIN | {"x-api-key": key}, **body)

    backend.refusals["bug"] = ZeroDivisionError()
    responses = {
        200: post("/completion_stream", json={"text": "Hi"}),
        400: post("/completion", json={}),
        401: post("/completion", key="wrong"),
        404: post("/unknown"),
        413: post("/completion", content=bytes(9 * 2**20)),
        500: post("/completion", json={"text": "bug"}),
    }
    for status, response in responses.items():
        assert response.status_code == status
        assert response.headers["access-control-allow-origin"] == "*"


def test_small_writes_are_not_held_back_by_nagles_algorithm(server, backend):
    with server.start_post(*CALLS["chat"]) as client:
        client.recv(1)
        [accepted] = [
            connection.transport.get_extra_info("socket")
            for connection in list(server.uvicorn.server_state.connections)
            if connection.client == client.getsockname()
        ]
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_server_stops_with_stalled_clients_and_leaves_its_neighbours_alone(http, caplog):
    flood = ScriptedBackend()
    flood.script = itertools.repeat(Text(0, "x" * 2**16))
    with (
        LiveServer(flood) as first,
        first.start_post(*CALLS["chat-stream"]),
        first.start_post("/completion", None, length=100),
        first.websocket("/ws/completion", headers={}),
    ):
        assert flood.comes_to_run(1)
        first.stop()
        assert not (first.thread.is_alive() or flood.running)
        assert all(record.levelname == "INFO" for record in caplog.records)
        assert not first.uvicorn.server_state.connections
    with LiveServer(ScriptedBackend()) as second:
        for url in (second.url, ""):
            assert http.post(f"{url}/completion_stream", json={"text": "Hi"}).text == ANSWER


def test_making_a_server_loads_no_model_library_and_adds_no_log_handler(pytestconfig):
    check = (
        "import logging, sys; from colab_llm import server, settings;"
        "from colab_llm.server import lifecycle, terminal;"
        "lifecycle.create_http_server(server.Server(settings.Settings())._service);"
        "print({'torch', 'transformers', 'huggingface_hub'} & set(sys.modules));"
        "print(logging.getLogger('uvicorn').hasHandlers())"
    )
    printed = subprocess.check_output([sys.executable, "-c", check], cwd=pytestconfig.rootpath)
    assert printed.split() == [b"set()", b"False"]
