import anthropic
import pytest
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from anthropic.types import Message as Reply
from pydantic import TypeAdapter

from colab_llm.backends.base import Status
from colab_llm.chat.calls.parser import MALFORMED
from colab_llm.errors import ContextLengthError, EngineError
from colab_llm.generation import (
    Finish,
    JsonSchema,
    Message,
    Text,
    Tool,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from tests.api.live import HELLO, KEY
from tests.api.scripted import ANSWER, TWO_CALLS, finish

PATH = "/v1/messages"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Look up.", "input_schema": SCHEMA}
CACHED = {"cache_control": {"type": "ephemeral"}}


def text(words):
    return {"type": "text", "text": words, **CACHED}


@pytest.fixture(scope="module")
def claude(shared):
    with anthropic.Anthropic(base_url=shared["server"].url, api_key=KEY, max_retries=0) as sdk:
        yield sdk


@pytest.fixture(params=["whole", "streamed"])
def ask(request, claude):
    """The reply, or what the SDK's own helper puts together from the stream."""

    def streamed(**options):
        with claude.messages.stream(**options) as stream:
            return stream.get_final_message()

    create = claude.messages.create if request.param == "whole" else streamed
    return lambda **options: create(model="any", messages=HELLO, max_tokens=9, **options)


def test_a_reply_has_the_text_and_counts_cached_tokens_apart(ask, backend):
    reply = ask()
    assert [(block.type, block.text) for block in reply.content] == [("text", ANSWER)]
    assert (reply.model, reply.stop_reason, backend.request.max_tokens) == (
        "acme/tiny",
        "end_turn",
        9,
    )
    usage = reply.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (4, 3, 4)


def test_thinking_text_and_each_call_are_blocks(ask, backend):
    backend.script = TWO_CALLS
    reply = ask()
    thought, said, *calls = reply.content
    assert (thought.thinking, said.text, reply.stop_reason) == (
        "Let me see.",
        "I will look.",
        "tool_use",
    )
    assert [(call.id, call.name, call.input) for call in calls] == [
        ("call_a", "weather", {"city": "Oslo"}),
        ("call_b", "ping", {}),
    ]


def test_the_reply_and_every_event_fit_the_sdks_schemas(http, backend):
    backend.script = TWO_CALLS
    Reply.model_validate(http.post(PATH, json={"messages": HELLO}).json())
    lines = http.post(PATH, json={"messages": HELLO, "stream": True}).text.splitlines()
    read = TypeAdapter(RawMessageStreamEvent).validate_json
    kinds = [read(line.removeprefix("data: ")).type for line in lines[1::3]]
    assert [f"event: {kind}" for kind in kinds] == lines[::3]
    assert (kinds[0], *kinds[-2:]) == ("message_start", "message_delta", "message_stop")
    assert kinds.count("content_block_start") == kinds.count("content_block_stop") == 4


def test_a_call_that_is_cut_short_keeps_its_whole_fields(ask, backend):
    backend.script = [ToolCallDelta(0, 0, '{"a": 1, "b": "x', "c", "ping"), finish(reason="length")]
    reply = ask()
    assert (reply.content[0].input, reply.stop_reason) == ({"a": 1}, "max_tokens")


@pytest.mark.parametrize("arguments", [r'{"a": "\ud83d"}', '{"a": 1e999}', '{"a":' + "[" * 300])
def test_a_call_that_no_client_could_send_back_has_no_input(http, backend, arguments):
    backend.script = [ToolCallDelta(0, 0, arguments, "c", "ping"), finish(reason="tool_calls")]
    reply = http.post("/v1/messages", json={"messages": HELLO}).json()
    assert reply["content"][0]["input"] == {}


def test_a_malformed_call_passes_neither_for_its_first_fields_nor_for_an_empty_one(http, backend):
    arguments = f'{{"a": "print("{MALFORMED}hi")"}}'
    backend.script = [ToolCallDelta(0, 0, arguments, "c", "ping"), finish(reason="tool_calls")]
    reply = http.post("/v1/messages", json={"messages": HELLO}).json()
    assert reply["content"][0]["input"] == {"INVALID_JSON": arguments}


def test_a_stop_sequence_is_named(ask, backend):
    backend.script = [Finish(0, "stop", Usage(1, 1), "END")]
    reply = ask(stop_sequences=["END"])
    assert (reply.stop_reason, reply.stop_sequence, reply.content) == ("stop_sequence", "END", [])
    assert backend.request.stop == ("END",)


def test_a_coding_agents_conversation_reaches_the_backend_and_the_count_alike(claude, backend):
    used = {"type": "tool_use", "id": "t", "name": "weather", "input": {"city": "Å"}}
    failed = {"type": "tool_result", "tool_use_id": "t", "content": [text("No")], "is_error": True}
    thought = {"type": "thinking", "thinking": "Hm", "signature": ""}
    options = {
        "model": "any",
        "system": [text("x-anthropic-billing-header: cch=1f;"), text("Be brief"), text("Be kind")],
        "messages": [
            {"role": "user", "content": [text("One"), text("Two")]},
            {"role": "assistant", "content": [thought, text("Wait"), used]},
            {"role": "user", "content": [failed, text("Again")]},
        ],
        "tools": [{**WEATHER, **CACHED}],
        "thinking": {"type": "adaptive"},
    }
    claude.beta.messages.create(**options, max_tokens=9, metadata={"user_id": "u"})
    chat = backend.request.prompt
    assert chat.messages == (
        Message("system", "Be brief\nBe kind"),
        Message("user", "One\nTwo"),
        Message("assistant", "Wait", (ToolCall("t", "weather", '{"city": "Å"}'),), "Hm"),
        Message("tool", "Error: No", answers="t"),
        Message("user", "Again"),
    )
    assert (chat.tools, chat.thinking) == ((Tool("weather", "Look up.", SCHEMA),), True)
    assert (claude.messages.count_tokens(**options).input_tokens, backend.tokenized) == (5, [chat])


@pytest.mark.parametrize(
    ("fields", "name", "expected"),
    [
        ({}, "continues", False),
        ({"messages": [*HELLO, {"role": "assistant", "content": "{"}]}, "continues", True),
        ({}, "thinking", None),
        ({"thinking": {"type": "disabled"}}, "thinking", False),
        ({"tool_choice": {"type": "any"}}, "tool_choice", "required"),
        ({"tool_choice": {"type": "none"}}, "tool_choice", "none"),
        (
            {"tool_choice": {"type": "tool", "name": "weather"}},
            "tool_choice",
            Tool("weather", "Look up.", SCHEMA),
        ),
        ({"tool_choice": {"disable_parallel_tool_use": True}}, "parallel_calls", False),
    ],
)
def test_options_reach_the_chat(http, backend, fields, name, expected):
    http.post(PATH, json={"messages": HELLO, "tools": [WEATHER], **fields})
    assert getattr(backend.request.prompt, name) == expected


def test_a_deferred_tool_is_offered_once_a_result_refers_to_it(http, backend):
    tools = [{"name": name, "defer_loading": name != "search"} for name in ("search", "a", "b")]
    found = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "b"}]}
    http.post(PATH, json={"messages": [{"role": "user", "content": [found]}], "tools": tools})
    chat = backend.request.prompt
    assert [tool.name for tool in chat.tools] == ["search", "b"]
    assert chat.messages == (Message("tool", "The tool b can now be called."),)


def test_an_output_format_is_a_constraint(ask, backend):
    ask(output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert backend.request.constraint == JsonSchema(SCHEMA)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "images"),
        ({"messages": [{"role": "user", "content": []}]}, "empty"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "built-in tools"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ask, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words):
        ask(extra_body=fields)


def test_errors_have_anthropics_shape(http, backend):
    def kind(path=PATH, body=None, **headers):
        response = http.post(path, json=body or {"messages": HELLO}, headers=headers)
        return response.status_code, ErrorResponse.model_validate(response.json()).error.type

    assert kind(Authorization="Bearer wrong") == (401, "authentication_error")
    assert kind(body={"messages": 1}) == (400, "invalid_request_error")
    assert kind(f"{PATH}/batches") == (404, "not_found_error")
    backend.status = Status("loading")
    assert kind(f"{PATH}/count_tokens") == (503, "overloaded_error")


def test_a_failure_midway_is_an_error_and_no_answer(ask, backend):
    backend.script = [Text(0, "Half"), EngineError("The engine died.")]
    with pytest.raises(anthropic.APIStatusError) as failure:
        ask()
    assert failure.value.body["error"] == {"type": "api_error", "message": "The engine died."}


def test_a_long_prompt_is_refused_in_the_words_that_agents_look_for(ask, backend):
    backend.script = [ContextLengthError("Shorten it.")]
    with pytest.raises(anthropic.APIStatusError, match="prompt is too long: Shorten it"):
        ask()
