"""A tool loop over the makers' own chat templates, as the `trl` package ships them."""

import json
import re
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from colab_llm.generation import (
    Chat,
    Message,
    OneOf,
    Reasoning,
    Request,
    Text,
    Tool,
    ToolCall,
)
from tests.chat.families import answered, calls_of, prompts_of, shown, text_of, vocabulary
from tests.chat.test_grammar import matcher, walks

if not (TRL := find_spec("trl")):
    pytest.skip("needs `pip install --no-deps trl`", allow_module_level=True)

FOLDER = Path(TRL.origin).parent / "chat_templates"
# One of each kind. These show the tools, and write calls.
NATIVE = [
    *("deepseekv4_1_flash", "gemma4", "gemma4_v2", "gemma4_v10", "glm4moe", "glm5", "gptoss"),
    *("inkling", "laguna", "lfm2_2_5_v3", "lfm3", "llama3_1", "minicpm5", "mistral_7b_v0_3"),
    *("mistral_medium_3_5", "mistral_nemo", "muse_glimmer", "nemotron_3_nano", "olmo3_instruct"),
    *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_8", "qwen3_coder"),
]
OTHERS = ["cohere2", "deepseekv3", "gemma3", "lfm2", "llama3", "phi4_mini", "smollm3", "smolvlm"]
_CONTROL = r"<\|[^<>\s]+>|<\w+\|>|</?\uff5c[^<>\s]+\uff5c>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>|</?s>"

PROPERTIES = {
    "text": {"type": "string", "description": "The note"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "pinned": {"type": "boolean"},
    "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
}
SAVE = Tool("save", "Keeps a note.", {"type": "object", "properties": PROPERTIES})
PING = Tool("ping", "", {})
ARGUMENTS = {"text": 'print("hi")\n<b>é', "tags": ["a", "b"], "pinned": True, "days": 3}
CALLS = (ToolCall("call_1", "save", json.dumps(ARGUMENTS)), ToolCall("call_2", "ping", "{}"))
RESULTS = (Message("tool", "Kept.", answers="call_1"), Message("tool", "Pong.", answers="call_2"))
ASK = Chat((Message("user", "Note it."),), tools=(SAVE, PING))
HI = Chat((Message("user", "Hi"),))


@cache
def real(name):
    source = (FOLDER / f"{name}.jinja").read_text("utf-8")
    special = {*re.findall(_CONTROL, source), "<|constrain|>"}
    added = [tag for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>") if tag in source]
    return prompts_of(vocabulary(source, sorted(special), added, bos=True), context=9999)


def following(*messages):
    return Request(replace(ASK, messages=(*ASK.messages, *messages)))


def as_written(name):
    """What the model would write for a call: the template's text between the cue and the result."""
    prompts = real(name)
    first = prompts.encode(Request(ASK))
    whole = shown(prompts, following(Message("assistant", "", CALLS[:1]), RESULTS[0]))
    style = first.styles[0]
    opener = "{" if not style.opener else "to=" if name == "gptoss" else style.opener
    turn = whole.split("Note it.")[1].split("Kept.")[0]
    tokens = prompts.vocabulary.encode(turn[turn.index(style.wrapper[0] or opener) :])
    ends = first.end_tokens | prompts.vocabulary.end_tokens
    text = prompts.vocabulary.tokenizer.decode(
        tokens[: next((at for at, token in enumerate(tokens) if token in ends), None)]
    )
    lead = " to=save<|message|>" if name.startswith("muse") else ""
    return lead + "</think>" * first.opens_thinking + text.split("</assistant>")[0]


@pytest.mark.parametrize("name", NATIVE)
def test_a_call_as_the_template_writes_it_is_read_as_that_call(name):
    events = answered(real(name), Request(ASK), as_written(name))
    assert (calls_of(events), text_of(events, Text)) == ([("save", ARGUMENTS)], "")


@pytest.mark.parametrize("name", NATIVE + OTHERS)
def test_every_step_of_a_tool_loop_keeps_its_syntax_and_all_that_was_said(name):
    prompts = real(name)
    turn = (Message("assistant", "One moment.", CALLS, reasoning="Hm."), *RESULTS)
    steps = [turn, (*turn, Message("user", "Go on.")), (*turn, Message("assistant", "Done."))]
    steps[2] += (Message("user", "Again."), *turn)
    for step in steps:
        chat = replace(ASK, messages=(Message("system", "Be brief."), *ASK.messages, *step))
        text = shown(prompts, Request(chat))
        said = [m.content for m in chat.messages if not m.tool_calls]
        assert all(words in text for words in (*said, "Keeps a note.", "print("))
        assert ("You can call these tools" in text) == (name in OTHERS)


@pytest.mark.parametrize(
    "name",
    [
        "gptoss",
        "glm5",
        "lfm3",
        "minicpm5",
        "muse_glimmer",
        "inkling",
        "lfm2_2_5_v4",
        "olmo3_instruct",
        "deepseekv4_1_flash",
    ],
)
def test_a_forced_call_is_read_back(name):
    request = Request(replace(ASK, tools=(PING,), tool_choice="required"))
    prompts = real(name)
    begun = "</think>" * prompts.encode(request).opens_thinking
    if channels := prompts.encode(request).channels:
        begun = f"{channels.thinking_header}Hm.{channels.next_message}"
    for events in walks(prompts, request, begun, count=2):
        assert (calls_of(events)[-1], text_of(events, Text)) == (("ping", {}), "")


def test_deepseeks_own_calls_are_read_though_its_template_shows_no_tools():
    function = {"name": "save", "arguments": json.dumps(ARGUMENTS)}
    turn = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": function}],
    }
    tokenizer = real("deepseekv3").vocabulary.tokenizer
    text = tokenizer.apply_chat_template([{"role": "user", "content": "x"}, turn], tokenize=False)
    written = "</think>" + text[text.index("<\uff5ctool") :]
    events = answered(real("deepseekv3"), Request(ASK), written)
    assert (calls_of(events), text_of(events, Text)) == ([("save", ARGUMENTS)], "")


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5"])
def test_gemma_4_stays_in_its_turn_after_text_a_call_and_its_result(name):
    text = shown(real(name), following(Message("assistant", "One moment.", CALLS), *RESULTS))
    turn = text.rpartition("<|turn>")[2]
    assert turn.startswith("model\nOne moment.<|tool_call>call:save") and "<turn|>" not in turn


def test_gemma_4_ends_its_turn_before_the_user_follows_a_result():
    request = following(Message("assistant", "", CALLS), *RESULTS, Message("user", "Stop."))
    assert "<tool_response|><turn|>\n<|turn>user\nStop." in shown(real("gemma4"), request)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("prefill", ["<think>\n\n</think>\n\n", "<think>\nFirst,"])
def test_prefilled_thinking_has_the_models_own_tags_once(name, thinking, prefill):
    prompts = real(name)
    messages = (*HI.messages, Message("assistant", prefill))
    request = Request(Chat(messages, thinking, continues=True))
    tokens, words = prompts.encode(request).tokens, prompts.vocabulary
    assert shown(prompts, request).endswith(prefill) and tokens.count(words.added["<think>"]) == 1
    assert tokens.count(words.added["</think>"]) == prefill.count("</think>")
    if "</think>" not in prefill:
        events = answered(prompts, request, "hm.</think>Yes.")
        assert (text_of(events, Reasoning), text_of(events, Text)) == ("hm.", "Yes.")


ANALYSIS = "<|channel|>analysis<|message|>A greeting.<|end|><|start|>assistant"


def test_gpt_oss_thinks_in_one_channel_and_answers_in_another():
    events = answered(real("gptoss"), Request(HI), f"{ANALYSIS}<|channel|>final<|message|>Hello.")
    assert (text_of(events, Reasoning), text_of(events, Text)) == ("A greeting.", "Hello.")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.save <|constrain|>json",
        "<|channel|>commentary to=functions.save",
        "<|channel|>analysis to=functions.save code",
        " to=functions.save<|channel|>commentary json",
    ],
)
def test_gpt_oss_calls_a_tool_by_any_spelling_of_its_header(header):
    preamble = "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
    written = f"{ANALYSIS}{preamble}{header}<|message|>{json.dumps(ARGUMENTS)}"
    events = answered(real("gptoss"), Request(ASK), written)
    assert (text_of(events, Text), calls_of(events)) == ("On it.", [("save", ARGUMENTS)])


def test_gpt_oss_thinks_before_a_constrained_answer():
    prompts, request = real("gptoss"), Request(HI, constraint=OneOf(("yes",)))
    [events] = walks(prompts, request, ANALYSIS, count=1)
    assert (text_of(events, Reasoning), text_of(events, Text)) == ("A greeting.", "yes")
    assert not matcher(prompts, request).consume_tokens(prompts.vocabulary.encode("yes"))


def test_raw_text_in_gpt_oss_format_starts_in_the_final_channel():
    text = shown(real("gptoss"), Request("Hi", prompt_format="chat"))
    assert text.endswith("<|start|>assistant<|channel|>final<|message|>")


@pytest.mark.parametrize(
    ("name", "thinking", "effort", "want"),
    [
        ("gptoss", None, None, "Reasoning: low"),
        ("gptoss", True, None, "Reasoning: medium"),
        ("gptoss", True, "minimal", "Reasoning: low"),
        ("gptoss", True, "high", "Reasoning: high"),
        ("gptoss", True, "max", "Reasoning: high"),
        ("mistral_medium_3_5", True, "low", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", True, None, '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", False, None, '"reasoning_effort": "none"'),
        ("qwen3_8", True, "high", "xhigh"),
    ],
)
def test_a_template_gets_the_nearest_reasoning_effort_that_it_knows(name, thinking, effort, want):
    assert want in shown(real(name), Request(replace(HI, thinking=thinking, effort=effort)))
