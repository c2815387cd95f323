import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from colab_llm.api.http import limits
from colab_llm.errors import ContextLengthError, EngineError
from colab_llm.generation import Message, ScoredToken, Text, Token, Tool, ToolCall, ToolCallDelta
from tests.api.scripted import ANSWER, TWO_CALLS, finish

PATH = "/v1/responses"
READ_EVENT = TypeAdapter(ResponseStreamEvent).validate_json
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "***" /.+/'}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
CALLED = Message(
    "assistant",
    "I will look.",
    (ToolCall("call_a", "weather", '{"city": "Oslo"}'), ToolCall("call_b", "ping", "{}")),
    "Let me see.",
)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, sdk):
    """The response, or the last one that passes through the SDK's stream helper."""

    def streamed(**options):
        with sdk.responses.stream(**options) as stream:
            return list(stream)[-1].response

    create = sdk.responses.create if request.param == "whole" else streamed
    return lambda **options: create(**{"model": "any", "input": "Hi", **options})


@pytest.fixture(scope="module")
def teammate(shared):
    return shared["sdk"].with_options(api_key=shared["server"].team.add("responder").key)


def test_a_response_has_the_text_and_the_usage(ask, backend):
    response = ask(instructions="Be brief", max_output_tokens=9, metadata={"a": "b"})
    assert (response.output_text, response.status, response.model) == (
        ANSWER,
        "completed",
        "acme/tiny",
    )
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (7, 4, 11)
    assert (usage.input_tokens_details.cached_tokens, response.metadata) == (3, {"a": "b"})
    assert backend.request.prompt.messages == (Message("system", "Be brief"), Message("user", "Hi"))
    assert backend.request.max_tokens == 9


def test_thinking_text_and_each_call_are_items(ask, backend):
    backend.script = TWO_CALLS
    response = ask(tools=[WEATHER], reasoning={"effort": "low"})
    thought, _, *calls = response.output
    assert (thought.content[0].text, response.output_text) == ("Let me see.", "I will look.")
    assert tuple(ToolCall(c.call_id, c.name, c.arguments) for c in calls) == CALLED.tool_calls
    assert backend.request.prompt.thinking is True


def test_every_event_fits_the_sdks_schemas_and_comes_in_openais_order(http, backend):
    backend.script = [TWO_CALLS[index] for index in (0, 2, 7, 8)]
    body = {"input": "Hi", "tools": [WEATHER], "tool_choice": WEATHER}
    Response.model_validate(http.post(PATH, json=body).json())
    lines = http.post(PATH, json={**body, "stream": True}).text.splitlines()
    events = [READ_EVENT(line.removeprefix("data: ")) for line in lines[1::3]]
    assert [f"event: {event.type}" for event in events] == lines[::3]
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(kind, *part):
        inner = [f"{kind}.delta", f"{kind}.done"]
        return ["output_item.added", *part[:1], *inner, *part[1:], "output_item.done"]

    part = ("content_part.added", "content_part.done")
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress"),
        *item("reasoning_text", *part),
        *item("output_text", *part),
        *item("function_call_arguments"),
        "completed",
    ]


def test_an_answer_that_is_cut_short_is_incomplete(ask, backend):
    backend.script = [Text(0, "a"), ToolCallDelta(0, 0, "{", "c", "ping"), finish(reason="length")]
    response = ask()
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_the_sdk_parses_structured_output(sdk, backend):
    class Place(BaseModel):
        city: str

    backend.script = [Text(0, '{"city": "Oslo"}'), finish()]
    response = sdk.responses.parse(model="any", input="Hi", text_format=Place)
    assert response.output_parsed == Place(city="Oslo")
    assert backend.request.constraint.schema["required"] == ["city"]


def test_logprobs_come_with_the_text(ask, backend):
    token = Token("a", b"a", -0.5)
    backend.script = [Text(0, "a", (ScoredToken(token, (token,), 0),)), finish()]
    [entry] = ask(include=["message.output_text.logprobs"]).output[0].content[0].logprobs
    assert (entry.token, entry.logprob, backend.request.logprobs) == ("a", -0.5, 0)


def test_a_turn_is_carried_on_by_id_by_items_or_by_references_alike(sdk, ask, backend):
    backend.script = TWO_CALLS
    first = ask(instructions="Not carried on")
    hello = {"role": "user", "content": "Hi"}
    result = {"type": "function_call_output", "call_id": "call_a", "output": "Rain"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    ask(previous_response_id=first.id, input=[result])
    ask(input=[hello, *first.output, result])
    ask(input=[hello, *references, result])
    expected = (Message("user", "Hi"), CALLED, Message("tool", "Rain", answers="call_a"))
    assert [request.prompt.messages for request in backend.requests[1:]] == [expected] * 3
    count = sdk.responses.input_tokens.count(previous_response_id=first.id, input=[result])
    assert count.input_tokens == 3


def test_a_namespaces_tool_is_called_and_read_back_under_its_namespace(ask, backend):
    backend.script = [ToolCallDelta(0, 0, "{}", "c", "sky__weather"), finish(reason="tool_calls")]
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}]
    [call] = ask(tools=tools).output
    assert (call.namespace, call.name) == ("sky", "weather")
    assert backend.request.prompt.tools == (Tool("sky__weather", "", SCHEMA),)
    ask(input=[call])
    assert backend.requests[1].prompt.messages[0].tool_calls[0].name == "sky__weather"


@pytest.mark.parametrize("key", ["input", "text"])
def test_a_custom_tool_is_a_function_of_one_text(ask, backend, key):
    arguments = json.dumps({key: '***"é"\n'})
    backend.script = [ToolCallDelta(0, 0, arguments, "c", "patch"), finish(reason="tool_calls")]
    [call] = ask(tools=[PATCH], tool_choice={"type": "custom", "name": "patch"}).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", '***"é"\n')
    tool = backend.request.prompt.tool_choice
    assert tool.parameters["required"] == ["input"] and GRAMMAR["definition"] in tool.description
    ask(input=[call, {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"}])
    called, result = backend.requests[1].prompt.messages
    assert json.loads(called.tool_calls[0].arguments) == {"input": call.input}
    assert result == Message("tool", "Done", answers="c")


def test_a_custom_call_that_is_cut_short_has_nothing_to_run(ask, backend):
    backend.script = [
        ToolCallDelta(0, 0, '{"a": "rm", "input": "', "c", "patch"),
        finish(reason="length"),
    ]
    assert ask(tools=[PATCH]).output[0].input == ""


def test_custom_calls_and_searches_stream_in_their_own_events(http, backend):
    calls = [
        ToolCallDelta(0, 0, '{"input": "x"}', "a", "patch"),
        ToolCallDelta(0, 1, "{}", "b", "tool_search"),
    ]
    backend.script = [*calls, finish(reason="tool_calls")]
    body = {"input": "Hi", "tools": [PATCH, SEARCH], "stream": True}
    lines = http.post(PATH, json=body).text.splitlines()
    events = [READ_EVENT(line.removeprefix("data: ")) for line in lines[1::3]]
    assert [event.type.removeprefix("response.") for event in events[2:-1]] == [
        *("output_item.added", "custom_tool_call_input.delta", "custom_tool_call_input.done"),
        *("output_item.done", "output_item.added", "output_item.done"),
    ]


def test_tools_that_items_bring_are_offered_once_and_in_later_turns(ask, backend):
    backend.script = [ToolCallDelta(0, 0, '{"city": "x"}', "c", "tool_search"), finish()]
    more = {"type": "additional_tools", "role": "developer", "tools": [PATCH]}
    first = ask(tools=[SEARCH], input=[more, {"role": "user", "content": "Hi"}])
    [call] = first.output
    assert (call.type, call.execution, call.arguments) == (
        "tool_search_call",
        "client",
        {"city": "x"},
    )
    found = {"type": "tool_search_output", "call_id": "c", "tools": [WEATHER]}
    ask(tools=[SEARCH, WEATHER], previous_response_id=first.id, input=[found])
    chat = backend.requests[1].prompt
    assert [tool.name for tool in chat.tools] == ["tool_search", "patch", "weather"]
    assert [message.role for message in chat.messages] == ["user", "assistant", "tool"]
    assert chat.messages[1].tool_calls == (ToolCall("c", "tool_search", '{"city": "x"}'),)


def test_a_web_search_that_may_not_use_the_web_is_not_offered(ask, backend):
    ask(tools=[WEATHER, {"type": "web_search", "external_web_access": False}])
    assert backend.request.prompt.tools == (Tool("weather", "", SCHEMA),)


def test_a_response_is_there_until_it_is_deleted_and_only_if_it_is_stored(sdk):
    kept, unkept = (sdk.responses.create(input="Hi", store=store) for store in (True, False))
    assert sdk.responses.retrieve(kept.id) == kept
    sdk.responses.delete(kept.id)
    for gone in (kept, unkept):
        with pytest.raises(openai.NotFoundError):
            sdk.responses.retrieve(gone.id)


def test_another_key_can_neither_read_nor_continue_nor_delete_a_response(sdk, teammate):
    theirs = teammate.responses.create(input="Hi")
    for attempt in (
        lambda: sdk.responses.retrieve(theirs.id),
        lambda: sdk.responses.delete(theirs.id),
        lambda: sdk.responses.create(input="Hi", previous_response_id=theirs.id),
        lambda: sdk.responses.create(input=[{"id": theirs.output[0].id}]),
    ):
        with pytest.raises(openai.APIStatusError, match="no such response"):
            attempt()
    assert teammate.responses.retrieve(theirs.id) == theirs


def test_a_key_that_fills_the_memory_loses_its_own_oldest_responses(sdk, teammate, monkeypatch):
    monkeypatch.setattr(limits, "STORED_BYTES", 350_000)
    theirs = teammate.responses.create(input="Hi")
    oldest, *newer = (sdk.responses.create(input="x" * 100_000).id for _ in range(4))
    with pytest.raises(openai.NotFoundError):
        sdk.responses.retrieve(oldest)
    assert [sdk.responses.retrieve(each).id for each in newer] == newer
    assert teammate.responses.retrieve(theirs.id) == theirs


def test_truncation_drops_old_turns_but_no_instructions(sdk, backend, monkeypatch):
    generate = backend.generate

    async def take_three(request):
        if len(request.prompt.messages) > 3:
            raise ContextLengthError("Too long.")
        return await generate(request)

    monkeypatch.setattr(backend, "generate", take_three)
    turns = [{"role": role, "content": n} for n in "123" for role in ("user", "assistant")]
    turns = [{"role": "developer", "content": "Rule"}, *turns[:-1]]
    with pytest.raises(openai.BadRequestError, match="Too long"):
        sdk.responses.create(input=turns)
    sdk.responses.create(input=turns, truncation="auto")
    assert backend.request.prompt.messages == (Message("system", "Rule"), Message("user", "3"))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
        ({"input": [{"type": "computer_call"}]}, "input[0]"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools[1]"),
        ({"tools": [{"type": "tool_search"}]}, "tools[0]"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(sdk, fields, param):
    with pytest.raises(openai.BadRequestError, match="does not support") as refusal:
        sdk.responses.create(input="Hi", extra_body=fields)
    assert refusal.value.param == param


def test_a_failure_midway_is_an_error_and_no_answer(ask, http, backend):
    backend.script = [Text(0, "Half"), EngineError("The engine died.")]
    with pytest.raises(openai.APIError, match="The engine died"):
        ask()
    last = http.post(PATH, json={"input": "Hi", "stream": True}).text.split("data: ")[-1]
    assert READ_EVENT(last).response.status == "failed"
