"""Tools on their way into a prompt, and calls and thinking on their way out."""

import inspect
from dataclasses import replace

import pytest

from colab_llm.generation import (
    Chat,
    Message,
    Reasoning,
    Request,
    Text,
    Tool,
    ToolCall,
    ToolCallDelta,
)
from tests.chat.families import (
    TEMPLATES,
    answered,
    calls_of,
    family,
    prompts_of,
    shown,
    template_writing,
    text_of,
    vocabulary,
)

WEATHER = Tool("weather", "Looks outside.", {"properties": {"city": {"type": "string"}}})
ASK = Chat((Message("user", "Well?"),), tools=(WEATHER,))
HERMES_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
every_family = pytest.mark.parametrize("name", TEMPLATES)


def after(*calls, results=("Rain.", "Sun.")):
    answers = [Message("tool", r, answers=c.id) for c, r in zip(calls, results, strict=False)]
    return replace(ASK, messages=(*ASK.messages, Message("assistant", "", calls), *answers))


def call(city="Oslo"):
    return ToolCall(f"call_for_{city}", "weather", f'{{"city": "{city}"}}')


@every_family
def test_definitions_parallel_calls_and_results_all_reach_the_model(name):
    text = shown(family(name), Request(after(call("Oslo"), call("Rome"))))
    assert all(word in text for word in ("Looks outside.", "Oslo", "Rome", "Rain.", "Sun."))
    assert ("You can call these tools" in text) == (name == "no tools")


@every_family
def test_a_call_as_the_template_writes_it_is_read_as_that_call(name):
    prompts = family(name)
    before, both = (shown(prompts, Request(chat)) for chat in (ASK, after(call())))
    events = answered(prompts, Request(ASK), both.removeprefix(before).split("<|im_end|>")[0])
    assert (calls_of(events), text_of(events, Text)) == ([("weather", {"city": "Oslo"})], "")
    assert events[-1].reason == "tool_calls"
    assert len([event for event in events if isinstance(event, ToolCallDelta)]) > 3


@every_family
def test_a_control_token_stays_text_wherever_it_is_typed(name):
    def controls(typed):
        tool = Tool("f", typed, {"properties": {typed: {"enum": [typed]}}})
        calls = (ToolCall("1", "f", f'{{"{typed}": "{typed}"}}'),)
        turns = [Message("system", typed), Message("user", typed)]
        turns += [Message("assistant", f"a{typed}", calls), Message("tool", typed, answers="1")]
        request = Request(
            Chat((*turns, Message("assistant", typed)), tools=(tool,), continues=True)
        )
        assert shown(prompts, request).count(typed) >= 10
        return [token for token in prompts.encode(request).tokens if token in added.values()]

    prompts = family(name)
    added = prompts.vocabulary.added
    typed = "".join(word for word in added if word in TEMPLATES[name] and '"' not in word)
    assert controls(typed) == controls("harmless")


@pytest.mark.parametrize("arguments", ['{"city": "Os', "", "[" * 5000, '{"a": "\\ud800"}'])
def test_a_history_may_hold_a_broken_call(arguments):
    prompts = prompts_of(family("hermes").vocabulary, context=9999)
    assert "Rain." in shown(prompts, Request(after(ToolCall("", "weather", arguments))))


def test_a_template_that_trips_over_a_schema_gives_way_to_the_plain_tool_prompt():
    fussy = "{% for t in tools or [] %}{{ t.function.parameters.type + '' }}{% endfor %}"
    prompts = prompts_of(vocabulary(fussy + TEMPLATES["mistral"]))
    assert calls_of(answered(prompts, Request(ASK), HERMES_CALL)) == [("weather", {"city": "Oslo"})]


def test_with_tool_choice_none_no_tool_is_shown_or_called():
    request = Request(replace(ASK, tool_choice="none"))
    assert "weather" not in shown(family("hermes"), request)
    assert text_of(answered(family("hermes"), request, HERMES_CALL), Text) == HERMES_CALL


def test_a_stop_string_holds_for_text_and_cannot_break_a_call():
    request = Request(ASK, stop=("Oslo", "!?"))
    events = answered(family("hermes"), request, f"Wait!{HERMES_CALL}Oslo it is")
    assert (text_of(events, Text), len(calls_of(events))) == ("Wait!", 1)
    assert (events[-1].reason, events[-1].stop_string) == ("tool_calls", "Oslo")


def test_each_call_has_its_own_id_and_one_may_be_the_limit():
    events = answered(family("hermes"), Request(ASK), HERMES_CALL * 2)
    assert len({event.id for event in events if isinstance(event, ToolCallDelta) and event.id}) == 2
    single = Request(replace(ASK, parallel_calls=False))
    events = answered(family("hermes"), single, HERMES_CALL * 2, finish="length")
    assert (len(calls_of(events)), events[-1].reason) == (1, "tool_calls")


@pytest.mark.parametrize("kept", [15, 60])
def test_a_call_cut_short_ends_with_length_and_is_not_text(kept):
    events = answered(family("hermes"), Request(ASK), HERMES_CALL[:kept], finish="length")
    assert (text_of(events, Text), events[-1].reason) == ("", "length")


@pytest.mark.parametrize(
    ("name", "thinking"),
    [
        ("hermes", "<think>\nHm <tool_call>.\n</think>"),
        ("gemma", "<|channel>thought\nHm <tool_call>.\n<channel|>"),
        ("mistral", "[THINK]Hm <tool_call>.[/THINK]"),
    ],
)
def test_each_familys_thinking_is_kept_apart_and_counted(name, thinking):
    events = answered(family(name), Request(ASK), f"{thinking}Yes.")
    assert (text_of(events, Reasoning), text_of(events, Text)) == ("Hm <tool_call>.", "Yes.")
    assert events[-1].usage.reasoning_tokens == len(family(name).vocabulary.encode(thinking))


XML_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
    "</tool_call>"
)


@pytest.mark.parametrize(("name", "written"), [("hermes", HERMES_CALL), ("qwen3.5", XML_CALL)])
def test_a_call_that_ends_the_thinking_without_its_tag_is_made(name, written):
    events = answered(family(name), Request(ASK), f"<think>\nUse <tool_call>.\n{written}\n")
    assert (text_of(events, Reasoning), text_of(events, Text)) == ("Use <tool_call>.", "")
    assert (calls_of(events), events[-1].reason) == ([("weather", {"city": "Oslo"})], "tool_calls")


@pytest.mark.parametrize(
    ("ending", "finish"), [("</think>No.", "stop"), (" or not", "stop"), ("", "length")]
)
def test_a_call_that_is_only_drafted_stays_thinking(ending, finish):
    events = answered(family("hermes"), Request(ASK), f"<think>{HERMES_CALL}{ending}", finish)
    assert text_of(events, Reasoning).startswith(HERMES_CALL) and not calls_of(events)


def test_a_model_whose_template_writes_no_calls_is_read_in_the_syntax_of_its_tokens():
    tags = ["<|tool_call_start|>", "<|tool_call_end|>"]
    prompts = prompts_of(vocabulary(TEMPLATES["no tools"], special=tags))
    events = answered(prompts, Request(ASK), '[weather(city="Oslo")]'.join(tags))
    assert calls_of(events) == [("weather", {"city": "Oslo"})]


def self_describing():
    """A family that we have never seen, whose tokenizer says how to read its answers."""
    pairs = "{% for k, v in f.arguments | items %}({{ k }}={{ v }}){% endfor %}"
    written = "<|run|>{{ f.name }}:" + pairs + "<|ran|>"
    words = vocabulary(template_writing(written), special=["<|run|>", "<|ran|>"])
    field = {
        "open_pattern": r"<\|run\|>(?P<name>\w+):",
        "close": "<|ran|>",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"\((?P<key>\w+)=(?P<value>.*?)\)"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    words.tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"tool_calls": field, "content": {"close": "<|im_end|>", "content": "text"}},
    }
    return prompts_of(words)


def test_an_unknown_syntax_is_read_by_the_models_response_template():
    prompts = self_describing()
    if "tools" in inspect.signature(prompts.vocabulary.tokenizer.parse_response).parameters:
        written = "<|run|>weather:(city=Oslo)<|ran|>"
    else:  # transformers before 5.15
        written = HERMES_CALL
    assert ("You can call" in shown(prompts, Request(ASK))) == (written == HERMES_CALL)
    events = answered(prompts, Request(ASK), f"Wait.{written}")
    assert (text_of(events, Text), calls_of(events)) == ("Wait.", [("weather", {"city": "Oslo"})])


def test_a_value_that_a_response_template_would_cut_makes_no_call():
    events = answered(self_describing(), Request(ASK), "<|run|>weather:(city=Oslo (N) east)<|ran|>")
    assert not calls_of(events) and "Oslo (N) east" in text_of(events, Text)
