"""Ollama's API, through its own client."""

from dataclasses import replace

import ollama
import pytest

from colab_llm.api.http import streaming
from colab_llm.errors import ContextLengthError, EngineError
from colab_llm.generation import JsonSchema, Message, Sampling, Text
from tests.api.dialects.test_embeddings import Lengths
from tests.api.fields.test_images import PNG
from tests.api.live import BEARER, HELLO, LiveServer
from tests.api.scripted import ANSWER, PIECES, TWO_CALLS, Pause, ScriptedBackend, finish


@pytest.fixture(scope="module")
def client(shared):
    with ollama.Client(shared["server"].url, headers=BEARER, trust_env=False) as client:
        yield client


def weather(city: str):
    """Look up the weather."""


def test_a_chat_is_answered_with_its_counts_and_times(client):
    reply = client.chat("qwen3:8b", HELLO)
    assert (reply.model, reply.message.content, reply.done_reason) == ("qwen3:8b", ANSWER, "stop")
    assert (reply.prompt_eval_count, reply.eval_count) == (7, 4)
    assert reply.total_duration == reply.prompt_eval_duration + reply.eval_duration > 0


def test_a_stream_has_a_line_for_each_piece_and_then_ends(client):
    lines = list(client.generate("any", "Hi", stream=True))
    assert [(line.response, line.done) for line in lines] == [
        *((piece, False) for piece in PIECES),
        ("", True),
    ]


def test_streaming_is_the_default(http):
    reply = http.post("/api/chat", json={"messages": HELLO})
    assert reply.headers["content-type"] == "application/x-ndjson"


def test_a_slow_stream_is_kept_alive_without_upsetting_the_client(client, backend, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    backend.script = [Pause(0.05), Text(0, "Hi"), finish()]
    assert [line.message.content for line in client.chat("any", HELLO, stream=True)] == ["Hi", ""]


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_text_and_whole_calls_come_apart(client, backend, stream):
    backend.script = TWO_CALLS
    reply = client.chat("any", HELLO, tools=[weather], think="high", stream=stream)
    messages = [each.message for each in (reply if stream else [reply])]
    assert "".join(each.thinking or "" for each in messages) == "Let me see."
    assert "".join(each.content for each in messages) == "I will look."
    calls = [call.function for each in messages for call in each.tool_calls or ()]
    assert [(c.name, c.arguments) for c in calls] == [("weather", {"city": "Oslo"}), ("ping", {})]
    chat = backend.request.prompt
    assert (chat.thinking, chat.effort, chat.tools[0].name) == (True, "high", "weather")


def test_a_call_that_was_cut_short_is_not_given(client, backend):
    backend.script = [*TWO_CALLS[4:6], finish(reason="length")]
    reply = client.chat("any", HELLO, tools=[weather])
    assert (reply.message.tool_calls, reply.done_reason) == (None, "length")


def test_results_answer_the_calls_of_their_tools(client, backend):
    backend.script = TWO_CALLS
    asked = client.chat("any", HELLO, tools=[weather]).message
    results = [{"role": "tool", "tool_name": name, "content": "x"} for name in ("ping", "weather")]
    client.chat("any", [*HELLO, asked, *results])
    _, turn, first, second = backend.requests[1].prompt.messages
    assert [first.answers, second.answers] == [call.id for call in reversed(turn.tool_calls)]
    assert turn.reasoning == "Let me see." and first.answers != second.answers


@pytest.mark.parametrize(
    ("options", "changes", "cap"),
    [
        ({"top_k": 3, "seed": 5, "num_predict": 9, "num_ctx": 2}, {"top_k": 3, "seed": 5}, 9),
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1, "repetition_sustain": 64}, None),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0, "num_predict": -2}, {}, None),
    ],
)
def test_options_mean_what_they_do_in_ollama(client, backend, options, changes, cap):
    client.chat("any", HELLO, options=options | {"stop": ["END"]})
    request = backend.request
    assert request.sampling == replace(Sampling(temperature=0.6, top_k=20), **changes)
    assert (request.max_tokens, request.stop) == (cap, ("END",))


@pytest.mark.parametrize(
    ("wanted", "schema"), [("json", {"type": "object"}), ({"type": "array"}, {"type": "array"})]
)
def test_a_format_constrains_the_answer(client, backend, wanted, schema):
    client.generate("any", "Hi", format=wanted)
    assert backend.request.constraint == JsonSchema(schema)


def test_a_prompt_is_a_chat_unless_it_is_raw_or_has_a_suffix(client, backend):
    client.generate("any", "Hi", system="Be brief.")
    client.generate("any", "Hi", raw=True)
    client.generate("any", "def f(", suffix="):")
    chat, raw, gap = backend.requests
    assert chat.prompt.messages == (Message("system", "Be brief."), Message("user", "Hi"))
    assert (raw.prompt, raw.prompt_format, gap.prompt, gap.suffix) == ("Hi", "none", "def f(", "):")


def test_images_go_before_the_text(client, backend):
    backend.info = replace(backend.info, sees=True)
    client.chat("any", [HELLO[0] | {"images": [PNG]}])
    client.generate("any", "Hi", images=[PNG])
    parts = [request.prompt.messages[0].parts for request in backend.requests]
    assert [(image.data, text) for image, text in parts] == [(PNG, "Hi")] * 2


def test_a_request_with_no_prompt_only_asks_for_the_model(client, backend):
    assert client.chat("any").done_reason == client.generate("any").done_reason == "load"
    assert backend.requests == []


def test_a_chat_that_is_too_long_loses_its_oldest_turns(client, backend, monkeypatch):
    async def generate(request, inner=backend.generate):
        if len(request.prompt.messages) > 2:
            raise ContextLengthError("Too long.")
        return await inner(request)

    monkeypatch.setattr(backend, "generate", generate)
    turns = [("system", "S"), ("user", "A"), ("assistant", "B"), ("user", "C")]
    client.chat("any", [{"role": role, "content": text} for role, text in turns])
    assert [message.text for message in backend.request.prompt.messages] == ["S", "C"]


def test_the_model_is_listed_and_described(client, backend, http):
    backend.info = replace(backend.info, sees=True)
    assert [each.model for each in client.list().models] == ["acme/tiny"]
    assert client.ps().models[0].context_length == 2048
    shown = client.show("acme/tiny")
    assert shown.capabilities == ["completion", "tools", "vision"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 2048
    assert http.get("/api/version").json()["version"].count(".") == 2


def test_vectors_have_length_one_except_on_the_older_route():
    with LiveServer(ScriptedBackend(), Lengths()) as server:
        client = ollama.Client(server.url, headers=BEARER, trust_env=False)
        assert client.embed("any", "abc").embeddings == [pytest.approx([3 / 13, 4 / 13, 12 / 13])]
        assert client.embed("any", ["abc"], dimensions=2).embeddings == [pytest.approx([0.6, 0.8])]
        assert client.embeddings("any", "abc").embedding == [3, 4, 12]
        assert client.show("acme/embedder").capabilities == ["embedding"]


@pytest.mark.parametrize("fields", [{"template": "{{ .Prompt }}"}, {"context": [1]}])
def test_what_cannot_be_honoured_is_refused_by_name(client, fields):
    with pytest.raises(ollama.ResponseError, match=f"^{next(iter(fields))}: "):
        client.generate("any", "Hi", **fields)


def test_a_failure_in_a_stream_is_raised_by_the_client(client, backend):
    backend.script = [Text(0, "Hi"), EngineError("It broke.")]
    with pytest.raises(ollama.ResponseError, match="It broke"):
        list(client.chat("any", HELLO, stream=True))


@pytest.mark.parametrize("path", ["/api/tags", "/api/version", "/api/ps", "/api/chat"])
def test_the_key_is_needed(stranger, path):
    reply = stranger.get(path)
    assert reply.status_code == 401 and "API key" in reply.json()["error"]
