"""Requests with a clear meaning, as real clients spell them."""

import base64

import pytest

from colab_llm.generation import Tool
from tests.api.live import HELLO

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
BODIES = {
    CHAT: {"messages": HELLO},
    MESSAGES: {"messages": HELLO},
    RESPONSES: {"input": "Hi"},
    "/v1/completions": {"prompt": "Hi"},
    "/completion": {"text": "Hi"},
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
FUNCTION = {"name": "save", "parameters": SCHEMA}
SAVE = Tool("save", "", SCHEMA)
NOTE = "[{} omitted: this model reads only text]".format
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBO"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBO"}}
INPUT_IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,iVBO"}
ENCODED = base64.b64encode("\ufeffmilk, œufs".encode()).decode()
TEXT = {"type": "text", "text": "milk, œufs"}
OUTPUT = {"type": "function_call_output", "call_id": "a"}


@pytest.fixture
def sent(http, backend):
    def send(path, **fields):
        reply = http.post(path, json=BODIES[path] | fields)
        assert reply.status_code == 200, reply.text
        return backend.request

    return send


def user(*parts):
    return {"role": "user", "content": list(parts)}


def result(*parts):
    return {"type": "tool_result", "tool_use_id": "a", "content": list(parts)}


def contents(sent, path, messages):
    request = sent(path, **{"input" if path == RESPONSES else "messages": messages})
    return [message.content for message in request.prompt.messages]


@pytest.mark.parametrize("path", BODIES)
def test_max_tokens_of_minus_one_is_no_cap(sent, path):
    assert sent(path, max_tokens=-1, max_output_tokens=-1).max_tokens is None


@pytest.mark.parametrize(("bias", "read"), [([], {}), ([[5, 2], [6, False]], {5: 2, 6: -100})])
def test_logit_bias_as_a_list(sent, bias, read):
    assert sent(CHAT, logit_bias=bias).sampling.logit_bias == read


def test_logprobs_as_a_count_in_a_chat(sent):
    assert sent(CHAT, logprobs=5).logprobs == 5


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("tool", [FUNCTION, {"function": FUNCTION}])
@pytest.mark.parametrize(
    ("choice", "read"),
    [
        ("any", "required"),
        ({"type": "any"}, "required"),
        ("AUTO", "auto"),
        ({"type": "function", "name": "save"}, SAVE),
        ({"type": "function", "function": {"name": "save"}}, SAVE),
    ],
)
def test_tools_and_their_choice_in_another_apis_spelling(sent, path, tool, choice, read):
    chat = sent(path, tools=[{"type": "function", **tool}] * 2, tool_choice=choice).prompt
    assert (chat.tools, chat.tool_choice) == ((SAVE,), read)


def test_anthropics_tool_choice_as_a_bare_word(sent):
    assert sent(MESSAGES, tools=[FUNCTION], tool_choice="any").prompt.tool_choice == "required"


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_tool_carries_strict(sent, path):
    assert sent(path, tools=[FUNCTION | {"strict": True}]).prompt.tools[0].strict


@pytest.mark.parametrize(
    ("content", "text"),
    [(None, ""), ([], ""), ({"t": 3}, '{"t": 3}'), ([1, 2], "[1, 2]"), (7, "7"), (False, "false")],
)
def test_a_tools_result_may_be_any_json(sent, content, text):
    assert contents(sent, CHAT, [*HELLO, {"role": "tool", "content": content}]) == ["Hi", text]


def test_a_replayed_call_may_have_its_arguments_as_an_object(sent):
    call = {"id": "a", "function": {"name": "save", "arguments": {"a": "é"}}}
    chat = sent(CHAT, messages=[*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]).prompt
    assert chat.messages[1].tool_calls[0].arguments == '{"a": "é"}'


@pytest.mark.parametrize(
    ("path", "messages", "texts"),
    [
        (MESSAGES, [user(result("Read:", IMAGE))], [f"Read:\n{NOTE('image')}"]),
        (MESSAGES, [user(result({"type": "text", "text": "Read."}), PDF)], ["Read.", NOTE("file")]),
        (MESSAGES, [user(IMAGE), *HELLO], [NOTE("image"), "Hi"]),
        (CHAT, [{"role": "tool", "content": [IMAGE_URL]}], [NOTE("image")]),
        (CHAT, [user({"type": "input_audio"}), *HELLO], [NOTE("audio"), "Hi"]),
        (RESPONSES, [OUTPUT | {"output": [INPUT_IMAGE]}], [NOTE("image")]),
        (RESPONSES, [OUTPUT | {"output": "See:"}, user(INPUT_IMAGE)], ["See:", NOTE("image")]),
    ],
)
def test_media_from_a_tool_or_an_earlier_turn_becomes_a_note(sent, path, messages, texts):
    assert contents(sent, path, messages) == texts


@pytest.mark.parametrize(("path", "part"), [(MESSAGES, PDF), (CHAT, IMAGE_URL)])
def test_media_in_the_question_itself_is_refused_by_its_place(http, backend, path, part):
    reply = http.post(path, json={"messages": [*HELLO, user("What is this?", part)]})
    assert reply.status_code == 400 and "messages[1].content" in reply.text
    assert backend.requests == []


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (MESSAGES, {"source": {"type": "text", "data": "milk, œufs"}}),
        (MESSAGES, {"source": {"type": "base64", "media_type": "text/csv", "data": ENCODED}}),
        (MESSAGES, {"source": {"type": "content", "content": [TEXT]}}),
        (MESSAGES, {"type": "search_result", "source": "a", "content": [TEXT]}),
        (CHAT, {"type": "file", "file": {"filename": "list.txt", "file_data": ENCODED}}),
        (RESPONSES, {"type": "input_file", "file_data": f"data:text/plain;base64,{ENCODED}"}),
    ],
)
def test_a_plain_text_document_is_read(sent, path, part):
    part = {"type": "document", "title": "list.txt", "filename": "list.txt"} | part
    assert contents(sent, path, [user(part)]) == ["list.txt:\nmilk, œufs"]
