"""Whatever a grammar lets through is what was asked for. jsonschema and re are the judges."""

import json
import random
import re
import subprocess
from dataclasses import replace
from enum import Enum
from functools import cache
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field, TypeAdapter

from colab_llm.chat import grammar_check
from colab_llm.errors import RequestError
from colab_llm.generation import (
    Chat,
    JsonSchema,
    Message,
    OneOf,
    Reasoning,
    Regex,
    Request,
    Text,
    Tool,
)
from tests.chat.families import (
    TEMPLATES,
    answered,
    calls_of,
    family,
    prompts_of,
    text_of,
    vocabulary,
)

TRIP = {
    "type": "object",
    "properties": {
        "to": {"$ref": "#/$defs/Place"},
        "note": {"type": "string", "maxLength": 6},
        "days": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["to"],
    "$defs": {"Place": {"type": "object", "properties": {"city": {"enum": ["é🦩", 'a"b']}}}},
}
TOOLS = (Tool("book", "", TRIP), Tool("ping", "", {}))
ASK = Chat((Message("user", "Go."),))


@cache
def lexicon(words):
    tokenizer = words.tokenizer
    return LLTokenizer(tokenizer.backend_tokenizer.to_str(), None, tokenizer.eos_token_id)


def matcher(prompts, request):
    return LLMatcher(lexicon(prompts.vocabulary), prompts.encode(request).grammar, log_level=0)


def walks(prompts, request, begun="", count=12):
    """The events of a model that picks any token that it may, after `begun`."""
    for seed in range(count):
        state, pick = matcher(prompts, request), random.Random(seed)
        tokens = prompts.vocabulary.encode(begun)
        assert state.consume_tokens(tokens), state.get_error()
        thinking = {
            prompts.vocabulary.added.get(tag) for tag in ("<think>", "[THINK]", "<|channel>")
        }
        while not state.is_stopped():
            allowed = np.flatnonzero(np.frombuffer(state.compute_logit_bias(), np.uint8)).tolist()
            tokens.append(pick.choice([token for token in allowed if token not in thinking]))
            assert state.consume_token(tokens[-1]) and len(tokens) < 2000, state.get_error()
        yield answered(
            prompts, request, [t for t in tokens if t not in prompts.vocabulary.end_tokens]
        )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_forced_call_is_valid_and_ends(name):
    request = Request(replace(ASK, tools=TOOLS, tool_choice="required"))
    answers = list(walks(family(name), request))
    assert {(text_of(events, Text), events[-1].reason) for events in answers} == {
        ("", "tool_calls")
    }
    calls = [call for events in answers for call in calls_of(events)]
    assert {tool for tool, _ in calls} == {"book", "ping"}
    assert (len(calls) > len(answers)) == (name not in ("llama", "no tools"))
    for tool, arguments in calls:
        jsonschema.validate(arguments, TRIP if tool == "book" else {"const": {}})


def test_the_start_of_a_forced_call_is_never_text():
    request = Request(replace(ASK, tools=TOOLS, tool_choice="required"))
    [finish] = answered(family("llama"), request, '{"name": "pi', finish="length")
    assert finish.reason == "length"


def test_a_named_tool_is_called_once():
    request = Request(replace(ASK, tools=TOOLS, tool_choice=TOOLS[1]))
    assert all(calls_of(events) == [("ping", {})] for events in walks(family("gemma"), request))


def test_json_fits_its_schema_with_no_room_to_pad():
    for events in walks(family("no tools"), Request(ASK, constraint=JsonSchema(TRIP))):
        jsonschema.validate(json.loads(text_of(events, Text)), TRIP)
    padded = {**TRIP, "x-guidance": {"whitespace_flexible": True}}
    state = matcher(family("no tools"), Request(ASK, constraint=JsonSchema(padded)))
    assert not state.consume_tokens(family("no tools").vocabulary.encode('{"to":  '))


@pytest.mark.parametrize("kind", ["integer", ["integer", "null"]])
def test_an_integer_must_end(kind):
    prompts, request = family("no tools"), Request("x", constraint=JsonSchema({"type": kind}))
    for text, allowed in [("1799062968000000005", True), ("-7", True), ("1" * 20, False)]:
        assert matcher(prompts, request).consume_tokens(prompts.vocabulary.encode(text)) == allowed


def test_what_schema_generators_write_for_plain_types_compiles():
    fields = {
        "i64": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "f32": {"type": "number", "minimum": -3.4e38, "exclusiveMaximum": 3.4e38},
        "path": {"allOf": [{"type": "string", "format": "path", "maxLength": 2}]},
        "list": {"type": "array", "uniqueItems": False, "maxItems": 0},
        "record": {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0},
        "format": {"type": "integer", "const": 3},
        "optional": {"anyOf": [{"not": {}}, {"const": None}]},
        "cuid": {"type": "string", "format": "cuid", "pattern": "^c[0-9]$"},
    }
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    request = Request(ASK, constraint=JsonSchema({"type": "object", **schema}))
    for events in walks(family("no tools"), request, count=3):
        jsonschema.validate(json.loads(text_of(events, Text)), schema)


def test_a_union_whose_tags_have_defaults_writes_its_tag():
    class Cat(BaseModel, extra="forbid"):
        kind: Literal["cat"] = "cat"

    class Dog(BaseModel, extra="forbid"):
        kind: Literal["dog"] = "dog"

    pet = TypeAdapter(Annotated[Cat | Dog, Field(discriminator="kind")])
    answers = walks(family("no tools"), Request(ASK, constraint=JsonSchema(pet.json_schema())))
    assert {type(pet.validate_json(text_of(events, Text))) for events in answers} == {Cat, Dog}


def test_null_keywords_are_unset_and_a_url_is_a_uri():
    link = {"type": "string", "format": "url", "enum": None}
    schema = {"type": "object", "properties": {"to": link}, "required": None}
    prompts, request = family("no tools"), Request("x", constraint=JsonSchema(schema))
    for text, allowed in [('{"to": "https://example.com/a"}', True), ('{"to": "a b"}', False)]:
        assert matcher(prompts, request).consume_tokens(prompts.vocabulary.encode(text)) == allowed


def test_keys_that_a_schema_names_in_two_places_are_all_allowed():
    parts = [{"properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]
    schema = {"$defs": {"A": parts[0]}, "allOf": [{"$ref": "#/$defs/A"}, parts[1]]}
    state = matcher(family("no tools"), Request("x", constraint=JsonSchema(schema)))
    assert state.consume_tokens(family("no tools").vocabulary.encode('{"a": 1, "b": 1}'))


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (Regex(r"^ \d{2}/[a-c]\n?x$"), r" [0-9]{2}/[a-c]\n?x"),
        (Regex('a/ | "b"\n[0-1]'), 'a/ | "b"\n[0-1]'),
        (OneOf(("yes", "yes, a.*", '"\\\n🦩', "")), r'yes|yes, a\.\*|"\\\n🦩|'),
    ],
)
def test_a_regex_or_a_choice_holds_on_chats_and_raw_prompts(constraint, pattern):
    for prompt in (ASK, "Go."):
        for events in walks(family("hermes"), Request(prompt, constraint=constraint)):
            assert re.fullmatch(pattern, text_of(events, Text))


@pytest.mark.parametrize("name", ["hermes", "llama"])
@pytest.mark.parametrize("key", ["name", "n"])
def test_with_tools_and_a_schema_either_may_be_the_answer(name, key):
    schema = {"type": "object", "properties": {key: {"const": "Ann"}}, "required": [key]}
    request = Request(replace(ASK, tools=TOOLS[1:]), constraint=JsonSchema(schema))
    answers = list(walks(family(name), request, count=40))
    assert {text_of(e, Text).replace(" ", "") for e in answers} == {"", f'{{"{key}":"Ann"}}'}
    assert all(bool(calls_of(events)) != bool(text_of(events, Text)) for events in answers)


@pytest.mark.parametrize(
    ("name", "thinking"),
    [
        ("hermes", "<think>\nHm.\n</think>\n\n"),
        ("gemma", "<|channel>thought\nHm.\n<channel|>"),
        ("mistral", "[THINK]Hm.[/THINK]"),
    ],
)
def test_a_thinking_model_thinks_first(name, thinking):
    [events] = walks(family(name), Request(ASK, constraint=OneOf(("yes",))), thinking, count=1)
    assert (text_of(events, Reasoning), text_of(events, Text)) == ("Hm.", "yes")


def test_thinking_that_the_template_opens_must_close_and_one_that_it_closes_stays_so():
    prompts = prompts_of(vocabulary("{{ '<think>\n' if enable_thinking else '<think></think>' }}"))
    thinks = Request(replace(ASK, thinking=True), constraint=OneOf(("yes",)))
    [events] = walks(prompts, thinks, "Hm.</think>", count=1)
    assert (text_of(events, Reasoning), text_of(events, Text)) == ("Hm.", "yes")
    assert not matcher(prompts, replace(thinks, prompt=ASK)).consume_tokens(
        prompts.vocabulary.encode("<")
    )


CHAIN = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(6000)} | {"6000": {}}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        (JsonSchema({"type": "secret"}), "not valid"),
        (JsonSchema({"$ref": "urn:example:secret"}), "outside the schema"),
        (JsonSchema({"$ref": "#/$defs/secret"}), "points at nothing"),
        (JsonSchema({"type": "array", "uniqueItems": True, "title": "secret"}), "uniqueItems"),
        (JsonSchema({"type": "string", "format": "secret"}), "format"),
        (JsonSchema({"type": "integer", "minimum": 2, "maximum": 1}), "no answer"),
        (JsonSchema({"const": "secret" * 50_000}), "256 KiB"),
        (JsonSchema({"$ref": "#/$defs/0", "$defs": CHAIN}), "deeply nested"),
        (Regex("(?=secret)"), "regular expression"),
    ],
)
def test_what_cannot_be_compiled_is_refused_without_a_word_of_it(constraint, cause, capfd):
    with pytest.raises(RequestError, match=cause) as refusal:
        family("hermes").encode(Request(ASK, constraint=constraint))
    assert "secret" not in str(refusal.value) + "".join(capfd.readouterr())


def test_compiling_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(grammar_check, "MAX_CPU_SECONDS", 0.001)
    tool = Tool("f", "", {"properties": {f"p{number}": {} for number in range(10_000)}})
    roomy = prompts_of(family("hermes").vocabulary, context=10**6)
    with pytest.raises(RequestError, match="takes more than") as refusal:
        roomy.encode(Request(replace(ASK, tools=(tool,), tool_choice=tool)))
    assert refusal.value.param == "tools"


class Colour(Enum):
    RED = "red"


class Order(BaseModel):
    tags: set[Literal["a"]] = Field(max_length=1)
    counts: dict[Colour, bool]


def forced(*tools):
    return Request(replace(ASK, tools=tools, tool_choice="required", parallel_calls=False))


def test_a_set_and_a_dict_by_an_enum_are_enforced_as_far_as_can_be():
    answers = walks(family("hermes"), forced(Tool("order", "", Order.model_json_schema())))
    orders = [Order.model_validate(calls_of(events)[0][1]) for events in answers]
    assert any(order.counts for order in orders) and any(order.tags for order in orders)


UNENFORCEABLE = [
    {"type": "array", "uniqueItems": True},
    {"type": "string", "pattern": "(?=secret)"},
    {"type": "string", "format": "secret"},
    {"$ref": "#/$defs/secret"},
    {"type": "secret"},
]


def tool_with(part, strict):
    properties = {"n": {"const": 1}, "odd": {"type": "array", "items": part}}
    return Tool("batch", "", {"properties": properties, "required": ["n"]}, strict)


@pytest.mark.parametrize("part", UNENFORCEABLE)
def test_a_tool_that_is_not_strict_loses_only_the_part_that_cannot_be_enforced(part):
    prompts, request = family("mistral"), forced(*TOOLS, tool_with(part, strict=False))
    for arguments, allowed in [('{"n": 1, "odd": []}', True), ('{"n": 2}', False)]:
        tokens = prompts.vocabulary.encode(f"[TOOL_CALLS]batch[ARGS]{arguments}")
        assert matcher(prompts, request).consume_tokens(tokens) == allowed


@pytest.mark.parametrize("part", UNENFORCEABLE)
def test_a_strict_tool_is_refused_by_name_and_place(part):
    with pytest.raises(RequestError, match="tool batch, at #/properties/odd/items,") as refusal:
        family("hermes").encode(forced(*TOOLS, tool_with(part, strict=True)))
    assert refusal.value.param == "tools" and "secret" not in str(refusal.value)


def test_many_schemas_are_checked_by_one_process(monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(a) or start(*a, **k))
    for number in range(20):
        family("hermes").encode(Request(ASK, constraint=JsonSchema({"const": f"new {number}"})))
    assert len(started) <= 1
