import logging

import openai
import pytest

from colab_llm.backends.base import Status
from colab_llm.errors import ContextLengthError, EngineError, RequestError
from colab_llm.generation import Text
from tests.api.live import CALLS, HELLO, KEY

SECRET = "planted-secret"


@pytest.mark.parametrize("call", CALLS)
def test_until_the_model_is_ready_a_request_gets_503_and_when_to_retry(http, backend, call):
    backend.status = Status("downloading", 0.5)
    path, body = CALLS[call]
    response = http.post(path, json=body)
    assert (response.status_code, response.headers["retry-after"]) == (503, "5")
    assert "downloading" in response.json()["error"]["message"]


@pytest.mark.parametrize("call", ["text", "text-stream", "plain", "plain-stream"])
@pytest.mark.parametrize(
    ("kind", "code"), [(RequestError, None), (ContextLengthError, "context_length_exceeded")]
)
def test_the_backends_refusal_is_a_400_even_for_a_stream(http, backend, call, kind, code):
    backend.refusals["Hi"] = kind("No.", "prompt")
    path, body = CALLS[call]
    response = http.post(path, json=body)
    error = {"message": "No.", "type": "invalid_request_error", "param": "prompt", "code": code}
    assert (response.status_code, response.json()) == (400, {"error": error})


def test_an_engine_failure_is_a_500_with_its_message(sdk, backend):
    backend.script = [Text(0, "Half"), EngineError("The engine died.")]
    with pytest.raises(openai.InternalServerError, match="The engine died") as failure:
        sdk.chat.completions.create(model="", messages=HELLO)
    assert failure.value.type == "server_error"


def test_an_unknown_route_or_method_points_to_the_docs(http):
    unknown, wrong_method = http.post("/chat"), http.get("/v1/completions")
    assert (unknown.status_code, wrong_method.status_code) == (404, 405)
    assert wrong_method.headers["allow"] == "POST"
    assert all("/docs" in each.json()["error"]["message"] for each in (unknown, wrong_method))


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": SECRET},
        {"logit_bias": {SECRET: 1}},
        {"stop": [{SECRET: SECRET}]},
        {"messages": SECRET},
        {"messages": [{"role": SECRET, "content": SECRET}]},
        {"messages": [{"role": "user", "content": [{"type": SECRET}]}]},
        {"response_format": {"type": SECRET}},
        {"tool_choice": SECRET},
    ],
)
def test_a_refusal_repeats_nothing_that_was_sent(http, fields):
    response = http.post("/v1/chat/completions", json={"messages": HELLO, **fields})
    assert response.status_code == 400 and SECRET not in response.text


def test_a_bug_is_logged_by_its_place_and_no_prompt_or_key_is(http, server, backend, caplog):
    caplog.set_level(logging.DEBUG)
    backend.script = lambda request: [Text(0, SECRET), KeyError(request.prompt)]
    response = http.post("/v1/completions", json={"prompt": SECRET})
    stream = http.post("/v1/completions", json={"prompt": SECRET, "stream": True})
    _, close = server.converse("/ws/completion", {"text": SECRET, "api_key": KEY})
    assert (response.status_code, close.code) == (500, 1011)
    ours = [r for r in caplog.records if r.thread == server.thread.ident]
    logged = "\n".join(map(caplog.handler.format, ours))
    assert logged.count("failed with KeyError") == 3 and "scripted.py" in logged
    for told in (logged, response.text, stream.text.split("\n\n")[1], close.reason):
        assert SECRET not in told and KEY not in told
