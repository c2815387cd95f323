"""Tool calls come out the same, as valid JSON, however the text is cut up."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from colab_llm.chat.calls import styles
from colab_llm.chat.calls.parser import MALFORMED, CallParser
from colab_llm.generation import Tool

KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
TOOLS = [Tool("f", "", {}), Tool("get-time. now", "", {})]


def parse(style, text, sizes=(1,), tools=TOOLS, parallel=True, cut=False):
    parser, parts, turn = CallParser(styles.trained_styles(style, ()), tools, parallel), [], 0
    while text:
        size = sizes[turn % len(sizes)]
        parts += parser.feed(text[:size])
        text, turn = text[size:], turn + 1
    words, calls = "", []
    for part in parts + parser.feed("", last=True, cut=cut):
        if isinstance(part, str):
            words += part
        elif part.name is not None:
            calls.append((part.name, part.arguments))
        else:
            calls[-1] = (calls[-1][0], calls[-1][1] + part.arguments)
    return words, calls


def loaded(calls):
    return [(name, json.loads(arguments, parse_constant=pytest.fail)) for name, arguments in calls]


def is_refused(arguments):
    """Even by the parser of partial JSON that Anthropic's SDK uses."""
    try:
        from_json(arguments, allow_partial=True)
    except ValueError:
        return True
    return False


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def xml(name, arguments):
    values = {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def tagged(arguments, form):
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    return "".join(form.format(*each) for each in texts.items())


def python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def whole(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments}, ensure_ascii=False)


WRITERS = {
    styles.HERMES: lambda calls: "\n".join(
        f"<tool_call>\n{whole(*c)}\n</tool_call>" for c in calls
    ),
    styles.QWEN_XML: lambda calls: "\n".join(xml(*call) for call in calls),
    styles.LLAMA: lambda calls: "; ".join(whole(*call, "parameters") for call in calls),
    styles.MISTRAL_LIST: lambda calls: f"[TOOL_CALLS] [{', '.join(whole(*c) for c in calls)}]",
    styles.MISTRAL: lambda calls: "".join(
        f"[TOOL_CALLS]{n}[ARGS]{json.dumps(a)}" for n, a in calls
    ),
    styles.GEMMA: lambda calls: "".join(
        f"<|tool_call>call:{n}{gemma(a)}<tool_call|>" for n, a in calls
    ),
}
WRITERS |= {
    styles.GLM: lambda calls: "".join(
        f"<tool_call>{n}{tagged(a, '<arg_key>{}</arg_key><arg_value>{}</arg_value>')}</tool_call>"
        for n, a in calls
    ),
    styles.LFM: lambda calls: (
        f"<|tool_call_start|>[{', '.join(python(*call) for call in calls)}]<|tool_call_end|>"
    ),
    styles.DEEPSEEK_3: lambda calls: "\n".join(
        f"{styles.DEEPSEEK_3.opener}{styles.DEEPSEEK_3.head.replace('NAME', n)}{json.dumps(a)}"
        f"\n```{styles.DEEPSEEK_3.closer}"
        for n, a in calls
    ),
}
every_style = pytest.mark.parametrize("style", WRITERS, ids=lambda s: s.opener + s.head[:6])
sizes = st.lists(st.integers(1, 12), min_size=1, max_size=4)
keys = st.text("ab_", min_size=1, max_size=3)
strings = st.lists(st.sampled_from([*"\"'\\\n{}],)<é🦩 1", "</tool_call>", "true"])).map("".join)
numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | numbers | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)


@every_style
@settings(max_examples=60)
@given(st.dictionaries(keys, values, max_size=3), st.integers(1, 2), st.booleans(), sizes)
def test_a_familys_calls_are_read_back(style, arguments, count, speaks, sizes):
    types = {key: {"type": KINDS.get(type(v), ["object", "null"])} for key, v in arguments.items()}
    tools = [Tool(tool.name, "", {"properties": types}) for tool in TOOLS]
    calls = [(tool.name, arguments) for tool in tools[:count]]
    words = "One <moment>." if speaks and style.opener else ""
    text, found = parse(style, f"{words}\n\n{WRITERS[style](calls)}\n", sizes, tools)
    assert (text, loaded(found)) == (words, calls)


SCRAPS = [*'{}[]":,\\\n x1<', "\\u00", '<|"|>', '"name"', '"f"', '"arguments"', "</tool_call>"]
SCRAPS += ["<parameter=a>", "</parameter>", "</function>", "<tool_call|>", "[ARGS]", "NaN"]
SCRAPS += ["```", "</arg_value>", "<arg_key>", ")", "'", "<|tool_call_end|>"]


@every_style
@settings(max_examples=150)
@given(st.integers(0, 60), st.lists(st.sampled_from(SCRAPS), max_size=14), st.booleans(), sizes)
def test_a_call_that_goes_astray_is_text_a_json_object_or_marked(style, good, scraps, again, sizes):
    call = WRITERS[style]([("f", {"a": ["b"]})])
    answer = call[:good] + "".join(scraps) + call * again
    text, calls = parse(style, answer, sizes)
    assert (text, calls) == parse(style, answer, [len(answer)])
    sound = [call for call in calls if MALFORMED not in call[1]]
    assert all(is_refused(arguments) for _, arguments in calls if MALFORMED in arguments)
    assert all(isinstance(arguments, dict) for _, arguments in loaded(sound))
    assert calls or text == answer


@every_style
def test_arguments_stream_and_a_call_cut_short_is_not_made_to_look_whole(style):
    answer = WRITERS[style]([("f", {"a": "one two"})]).partition(" two")[0]
    tools = [Tool("f", "", {"properties": {"a": {"type": "string"}}})]
    assert parse(style, answer, tools=tools, cut=True) == ("", [("f", '{"a": "one')])


@every_style
def test_without_parallel_calls_the_first_ends_the_answer(style):
    answer = WRITERS[style]([("f", {}), ("f", {"a": 1})])
    assert parse(style, answer, parallel=False) == ("", [("f", "{}")])


@pytest.mark.parametrize(
    ("style", "answer", "want"),
    [
        (styles.HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', {"a": 1}),
        (styles.HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        (styles.HERMES, "<tool_call>{'name': 'f', 'arguments': {'a': None,}}", {"a": None}),
        (styles.HERMES, '<tool_call>{"name": "f", "arguments": {"a": [1</tool_call>', {"a": [1]}),
        (styles.HERMES, '<tool_call>{"name": "f", "arguments": {"a": "\n\\d"}}', {"a": "\n\\d"}),
        (styles.HERMES, '<tool_call>{"name": "f"}</tool_call>', {}),
        (styles.LLAMA, '{"type": "function", "name": "f", "parameters": {"a": 1}}', {"a": 1}),
        (styles.MISTRAL, '[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"a": 1}', {"a": 1}),
        (styles.QWEN_XML, "<function=f>\n<parameter=a>\n7\n</function>\n</tool_call>", {"a": 7}),
    ],
)
def test_the_usual_slips_are_mended(style, answer, want):
    text, calls = parse(style, answer)
    assert (text, loaded(calls)) == ("", [("f", want)])


@pytest.mark.parametrize(
    "answer", ['{"name": "Ann", "parameters": {}}', '{"a": 1}', '{"name": "f"}']
)
def test_json_that_calls_no_tool_stays_text(answer):
    assert parse(styles.LLAMA, answer) == (answer, [])


@pytest.mark.parametrize(
    ("schema", "written", "want"),
    [
        ({"type": "string"}, "007", "007"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/Digit"}, "1", "1"),
        ({"type": "array"}, "['x', True]", ["x", True]),
    ],
)
def test_the_schema_types_a_value_that_has_no_quotes(schema, written, want):
    tool = Tool("f", "", {"properties": {"a": schema}, "$defs": {"Digit": {"enum": ["1", "2"]}}})
    _, calls = parse(styles.QWEN_XML, xml("f", {"a": written}), tools=[tool])
    assert loaded(calls) == [("f", {"a": want})]


CODE = st.lists(st.sampled_from([*'"""",:{}()[] \nab', "print"]), max_size=10).map("".join)


@pytest.mark.parametrize("style", [styles.HERMES, styles.LLAMA, styles.MISTRAL, styles.LFM])
@settings(max_examples=150)
@given(CODE, sizes)
def test_a_value_with_unescaped_quotes_is_whole_or_the_call_is_refused(style, code, sizes):
    code = f'say("x{code}") twice'
    answer = WRITERS[style]([("f", {"a": "HERE"})]).replace("'HERE'", '"HERE"')
    [(_, arguments)] = parse(style, answer.replace("HERE", code), sizes)[1]
    assert is_refused(arguments) or json.loads(arguments) == {"a": code}


@pytest.mark.parametrize(
    "arguments",
    [
        '{"a": "split(",") it"}',
        '{"a": "5", tall"}',
        '{"a": "x"}} y"}',
        '{"a": 1,000}',
        '{"a": 2 + 3}',
        '{"a": }',
        '{"a": [1,,2]}',
        '{"a": 1 "b": 2}',
        '{"a": 1}, "b": 2',
        r'{"a": "C:\dir\new"}',
        r"""{"a": "print('it\'s')"}""",
        '{"a": "never closed}',
        '"Oslo"',
        '["Oslo"]',
        r'"{\"a\": 1} {\"a\": 2}"',
    ],
)
def test_arguments_in_doubt_never_make_a_valid_call(arguments):
    answer = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
    text, calls = parse(styles.HERMES, answer)
    assert all(is_refused(found) for _, found in calls) and (calls or text == answer)


def test_an_argument_beside_the_name_is_not_dropped():
    answer = '<tool_call>{"name": "f", "id": 5}</tool_call>'
    assert parse(styles.HERMES, answer) == (answer, [])


def test_a_good_call_after_a_malformed_one_is_read():
    answer = WRITERS[styles.HERMES]([("f", {"a": "x"}), ("f", {"a": 1})]).replace("x", '"x')
    (_, first), second = parse(styles.HERMES, answer)[1]
    assert is_refused(first) and second == ("f", '{"a": 1}')


@pytest.mark.parametrize("style", [styles.QWEN_XML, styles.GLM])
@pytest.mark.parametrize(
    "value",
    ["a</parameter>b", "a\n</parameter>\nb", "a\n</function>\nb", "</arg_value> b", "[1] b"],
)
@pytest.mark.parametrize("schema", [{}, {"type": "string"}, {"type": "array"}])
def test_a_value_that_holds_closing_tags_or_starts_like_json_is_whole(style, value, schema):
    tools = [Tool("f", "", {"properties": {"a": schema}})]
    _, calls = parse(style, WRITERS[style]([("f", {"a": value})]), tools=tools)
    assert loaded(calls) == [("f", {"a": value})]


def test_a_value_that_quotes_another_parameter_is_not_split():
    [(_, arguments)] = parse(styles.QWEN_XML, xml("f", {"a": "Write:\n<parameter=b>\n1"}))[1]
    assert is_refused(arguments)


FENCED = f"```json\n{whole('f', {'a': '```'})}\n```"


@every_style
@pytest.mark.parametrize("size", [1, 999])
def test_an_offered_tools_call_in_a_fence_that_ends_the_answer_is_a_call(style, size):
    text, calls = parse(style, f"Saving it.\n{FENCED}\n{FENCED}\n", [size])
    assert (text, loaded(calls)) == ("Saving it.", [("f", {"a": "```"})] * 2)


@pytest.mark.parametrize(
    "answer",
    [
        f"{FENCED}\nThat is how a call looks.",
        FENCED.replace('"f"', '"other"'),
        FENCED.replace('"```"', '"say "hi""'),
        '```json\n{"name": "f", "age": 3}\n```',
        "```python\nprint(1)\n```",
    ],
)
def test_any_other_fence_is_text(answer):
    assert parse(styles.HERMES, answer) == (answer, [])
