import json
import math
from dataclasses import replace

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from colab_llm.generation import (
    Chat,
    JsonSchema,
    Message,
    OneOf,
    Reasoning,
    Regex,
    ScoredToken,
    Text,
    Token,
    Tool,
    ToolCall,
)
from tests.api.live import HELLO
from tests.api.scripted import ANSWER, PIECES, TWO_CALLS, finish

PATH = "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "ping"}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": SCHEMA, "strict": True},
}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, sdk):
    """The reply, or what the SDK's own helper puts together from the stream."""

    def streamed(**options):
        with sdk.chat.completions.stream(**options, stream_options={"include_usage": True}) as it:
            return it.get_final_completion()

    create = sdk.chat.completions.create if request.param == "whole" else streamed
    return lambda **options: create(model="gpt-4o", messages=HELLO, **options)


def test_a_reply_has_the_text_the_usage_and_the_loaded_models_name(ask):
    reply = ask()
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", ANSWER)
    assert (choice.finish_reason, choice.logprobs, reply.model) == ("stop", None, "acme/tiny")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (7, 4, 11)
    assert usage.prompt_tokens_details.cached_tokens == 3


def test_a_reply_fits_the_sdks_schema_and_needs_no_model_name(http, backend):
    backend.script = [Text(0, "a"), finish(reason="length")]
    response = http.post(PATH, json={"messages": HELLO})
    assert ChatCompletion.model_validate(response.json()).choices[0].finish_reason == "length"
    assert int(response.headers["content-length"]) == len(response.content)


def test_a_stream_is_the_role_then_a_chunk_a_piece_then_the_finish_and_done(http):
    response = http.post(PATH, json={"messages": HELLO, "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    chunks = [ChatCompletionChunk.model_validate_json(e.removeprefix("data: ")) for e in events]
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert [choice.delta.content for choice in choices] == ["", *PIECES, None]
    assert [choice.finish_reason for choice in choices] == [None] * 5 + ["stop"]
    assert (done, rest, len({chunk.id for chunk in chunks})) == ("data: [DONE]", "", 1)


def test_text_with_unicode_line_breaks_stays_on_one_line_of_the_stream(http, backend):
    backend.script = [Text(0, text := "a\u2028b\x85c\n\ndata: d"), finish()]
    with http.stream("POST", PATH, json={"messages": HELLO, "stream": True}) as response:
        lines = [line for line in response.iter_lines() if line]
    assert json.loads(lines[1][6:])["choices"][0]["delta"]["content"] == text


def test_choices_that_arrive_out_of_order_stay_apart_and_the_prompt_counts_once(ask, backend):
    backend.script = [Text(1, "b"), Text(0, "a"), Text(1, "B"), finish(1), Text(0, "A"), finish(0)]
    reply = ask(n=2)
    assert [(c.index, c.message.content) for c in reply.choices] == [(0, "aA"), (1, "bB")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 8)


def test_thinking_comes_as_reasoning_content(ask, backend):
    backend.script = [Reasoning(0, "Let me"), Reasoning(0, " see."), Text(0, "4"), finish()]
    message = ask().choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "4")


def test_logprobs_keep_the_bytes_of_a_split_character_and_never_hold_infinity(ask, backend):
    lead, tail = Token(r"bytes:\xc3", b"\xc3", -0.5), Token(r"bytes:\xa9", b"\xa9", -0.25)
    never = Token("x", b"x", -math.inf)
    backend.script = [
        Text(0, "", (ScoredToken(lead, (lead, never), 0),)),
        Text(0, "é", (ScoredToken(tail, (tail, never), 0),)),
        finish(),
    ]
    entries = ask(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "é"
    assert [entry.logprob for entry in entries] == [-0.5, -0.25]
    assert [(t.token, t.logprob) for t in entries[0].top_logprobs] == [
        (r"bytes:\xc3", -0.5),
        ("x", -9999),
    ]


@pytest.mark.parametrize(
    ("fields", "name", "expected"),
    [
        ({}, "max_tokens", None),
        ({"max_tokens": 5}, "max_tokens", 5),
        ({"max_tokens": 5, "max_completion_tokens": 9}, "max_tokens", 9),
        ({"max_tokens": 5, "max_completion_tokens": None}, "max_tokens", 5),
        ({"max_new_tokens": 7}, "max_tokens", 7),
        ({"num_beams": 4}, "beams", 4),
        ({"best_of": 3, "n": 2}, "best_of", 3),
        ({"best_of": 1, "n": 2}, "best_of", None),
        ({"best_of": 2, "n": 3}, "best_of", 2),  # for the backend to refuse
        ({"logprobs": False}, "logprobs", None),
        ({"logprobs": True}, "logprobs", 0),
        ({"top_logprobs": 3}, "logprobs", 3),
    ],
)
def test_the_length_search_and_logprobs_reach_the_backend(http, backend, fields, name, expected):
    http.post(PATH, json={"messages": HELLO, **fields})
    assert getattr(backend.request, name) == expected


@pytest.mark.parametrize(
    ("fields", "thinking"),
    [
        ({}, None),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "None "}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"}, False),
        ({"chat_template_kwargs": {}, "reasoning_effort": "high"}, True),
    ],
)
def test_thinking_is_switched_either_way(http, backend, fields, thinking):
    http.post(PATH, json={"messages": HELLO, **fields})
    assert backend.request.prompt.thinking is thinking


def test_developer_messages_parts_and_empty_turns_become_plain_messages(sdk, backend):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "user", "content": parts},
    ]
    sdk.chat.completions.create(model="", messages=messages)
    assert backend.request.prompt == Chat(
        (Message("system", "Be brief"), Message("assistant", ""), Message("user", "One\nTwo"))
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"functions": [TOOL["function"]], "tools": [TOOL]}, "functions"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"echo": True}, "echo"),
        ({"suffix": "}"}, "suffix"),
        ({"prompt_format": "alpaca"}, "prompt_format"),
        ({"best_of": 2, "tools": [WEATHER]}, "best_of"),
        ({"guided_grammar": "root ::= x"}, "guided_grammar"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"tools": [{"type": "custom", "custom": {"name": "patch"}}]}, "tools[0]"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(sdk, backend, fields, param):
    with pytest.raises(openai.BadRequestError, match="does not support") as refusal:
        sdk.chat.completions.create(model="", messages=HELLO, extra_body=fields)
    assert (refusal.value.param, backend.requests) == (param, [])


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [], "tool_choice": "auto"},
        {"response_format": {"type": "text"}, "modalities": ["text"]},
        {"best_of": 1, "num_beams": 1, "suffix": "", "echo": False},
        {"store": False, "metadata": {"team": "a"}, "user": "u1", "chat_id": 4},
        dict.fromkeys(["n", "stream", "stream_options", "stop", "tools", "logprobs", "seed"]),
    ],
)
def test_fields_that_ask_for_nothing_change_nothing(http, backend, fields):
    http.post(PATH, json={"messages": HELLO})
    http.post(PATH, json={"messages": HELLO, **fields})
    bare, dressed = backend.requests
    assert dressed == bare


def test_parallel_calls_come_whole_after_the_thinking_and_the_text(ask, backend):
    backend.script = TWO_CALLS
    [choice] = ask(tools=[WEATHER]).choices
    calls = [(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls]
    assert calls == [("call_a", "weather", '{"city": "Oslo"}'), ("call_b", "ping", "{}")]
    assert (choice.message.content, choice.finish_reason) == ("I will look.", "tool_calls")


def test_a_reply_of_calls_alone_has_null_content_and_fits_the_sdks_schema(http, backend):
    backend.script = TWO_CALLS[-2:]
    reply = ChatCompletion.model_validate(http.post(PATH, json={"messages": HELLO}).json())
    assert reply.choices[0].message.content is None


def test_older_functions_get_a_function_call(ask, backend):
    backend.script = [*TWO_CALLS[-5:-2], TWO_CALLS[-1]]
    [choice] = ask(functions=[WEATHER["function"]], function_call={"name": "weather"}).choices
    call, chat = choice.message.function_call, backend.request.prompt
    assert (call.name, call.arguments) == ("weather", '{"city": "Oslo"}')
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (chat.tool_choice, chat.parallel_calls) == (
        Tool("weather", "", SCHEMA, strict=True),
        False,
    )


@pytest.mark.parametrize(
    ("choice", "expected", "offered"),
    [
        (None, "auto", 2),
        ("none", "none", 2),
        ("required", "required", 2),
        (WEATHER, Tool("weather", "", SCHEMA, strict=True), 2),
        ({"allowed_tools": {"mode": "required", "tools": [WEATHER]}}, "required", 1),
    ],
)
def test_the_choice_of_tool_reaches_the_backend(http, backend, choice, expected, offered):
    http.post(PATH, json={"messages": HELLO, "tools": [WEATHER, TOOL], "tool_choice": choice})
    chat = backend.request.prompt
    assert (chat.tool_choice, len(chat.tools), chat.parallel_calls) == (expected, offered, True)


def test_earlier_calls_and_results_are_paired_in_either_form(http, backend):
    call = {"name": "ping", "arguments": ""}
    messages = [
        {"role": "assistant", "tool_calls": [{"id": "c", "function": call}], "reasoning": "Hm"},
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "pong"}]},
        {"role": "assistant", "function_call": call},
        {"role": "function", "name": "ping", "content": None},
    ]
    http.post(PATH, json={"messages": messages})
    newer, result, older, older_result = backend.request.prompt.messages
    assert newer == Message("assistant", "", (ToolCall("c", "ping", "{}"),), "Hm")
    assert result == Message("tool", "pong", answers="c")
    assert (older_result.role, older_result.answers) == ("tool", older.tool_calls[0].id)


@pytest.mark.parametrize(
    ("fields", "constraint"),
    [
        ({"response_format": {"type": "json_object"}}, JsonSchema({"type": "object"})),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, JsonSchema(SCHEMA)),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            JsonSchema(SCHEMA),
        ),
        ({"guided_json": json.dumps(SCHEMA)}, JsonSchema(SCHEMA)),
        ({"guided_regex": "a+"}, Regex("a+")),
        ({"guided_choice": ["a", "b"]}, OneOf(("a", "b"))),
        ({"structured_outputs": {"json": {}}}, JsonSchema({})),
        ({"structured_outputs": {"regex": "a+"}, "guided_regex": "a+"}, Regex("a+")),
        ({"structured_outputs": {"choice": ["a"]}}, OneOf(("a",))),
    ],
)
def test_a_constraint_is_read_by_openais_and_vllms_names(http, backend, fields, constraint):
    http.post(PATH, json={"messages": HELLO, **fields})
    http.post("/v1/completions", json={"prompt": "Hi", **fields})
    assert [request.constraint for request in backend.requests] == [constraint] * 2


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": WEATHER}, "tool_choice"),
        ({"tools": [TOOL, {"function": {**TOOL["function"], "description": "Another"}}]}, "tools"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "response_format"),
        ({"guided_json": "{"}, "guided_json"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "chat_template_kwargs"),
    ],
)
def test_fields_that_make_no_sense_are_refused_by_name(http, fields, param):
    response = http.post(PATH, json={"messages": HELLO, **fields})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_started_answer_and_the_templates_options_reach_the_backend(http, backend):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    options = {"continue_final_message": True, "chat_template_kwargs": {"date": "May"}}
    http.post(PATH, json={"messages": messages, **options})
    chat = backend.request.prompt
    assert (chat.continues, chat.template_options) == (True, {"date": "May"})


def test_the_route_is_there_without_v1_under_any_content_type(http):
    body, form = json.dumps({"messages": HELLO}), {"Content-Type": "text/plain"}
    reply = http.post("/chat/completions", content=body, headers=form).json()
    assert reply["choices"][0]["message"]["content"] == ANSWER


def test_a_choice_names_the_stop_string_that_ended_it(http, backend):
    backend.script = [replace(finish(), stop_string="END")]
    assert http.post(PATH, json={"messages": HELLO}).json()["choices"][0]["stop_reason"] == "END"
