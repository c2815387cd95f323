"""A toy model that repeats itself is led out of its JSON value, and nothing else is."""

import json

import pytest
import torch
from llguidance import LLMatcher, LLTokenizer

from colab_llm.engine.messages import Lexicon
from colab_llm.engine.sampling.grammars import Grammars
from colab_llm.engine.sequence import Sequence
from colab_llm.generation import Sampling
from tests.engine.guessing import lexicon
from tests.local_engine import job, run, start, tokens

ITEM = {"properties": {"a": {}, "b": {}}, "required": ["a", "b"]}


def lark(schema):
    return f"start: value\nvalue: %json {json.dumps(schema)}"


@pytest.fixture(scope="module")
def led(tiny):
    """What is written by a model that wants `wanted`, up to and with the first token forced."""
    source = (tiny / "tokenizer.json").read_text()
    words = LLTokenizer(source, None, 2)

    def write(grammar, wanted, width=576, prompt="x"):
        grammars = Grammars(Lexicon(source, words.vocab_size, (2,)), torch.device("cpu"), width)
        matcher = LLMatcher(words, grammar)
        sequence = Sequence(job(0, words.tokenize_str(prompt), grammar=grammar))
        written = ""
        while written != wanted and wanted.startswith(written):
            allowed = int.from_bytes(grammars.masks(matcher, sequence, [])[0], "little")
            token = words.tokenize_str(wanted[len(written) :])[0]
            token = token if allowed >> token & 1 else allowed.bit_length() - 1
            assert matcher.consume_token(token)
            sequence.tokens.append(token)
            written += words.decode_str([token])
        return written

    return write


@pytest.mark.parametrize(
    ("schema", "wanted", "values"),
    [
        ({}, "[" + '"a, b", ' * 40, {'"a, b"'}),
        ({}, "[" + "12," * 90, {"12"}),
        ({"items": ITEM}, "[" + '{"a": "x", "b": [1]}, ' * 20, {'{"a": "x", "b": [1]}'}),
        ({}, '"' + r"a, \"b\" " * 40, {json.dumps(c) for c in 'a, "b'}),
        ({}, "{" + '"key": null, ' * 30, {'"key"'}),
    ],
    ids=["strings", "numbers", "objects", "in a string", "keys"],
)
def test_the_value_that_repeats_ends_whole(led, schema, wanted, values):
    assert {json.dumps(each) for each in json.loads(led(lark(schema), wanted))} == values


@pytest.mark.parametrize(
    ("grammar", "wanted", "more"),
    [
        (lark({}), "[" + "0," * 200, {"width": 1024}),
        (lark({}), "[" + "0," * 200, {"prompt": "Copy " + "0," * 200}),
        (lark({"minItems": 201}), "[" + "0," * 200, {}),
        (lark({}), json.dumps(list(range(200))), {}),
        (lark({}), json.dumps(["word " * 15 + "and its end"] * 2), {}),
        ("start: /[^x]*/", "a" * 200, {}),
        ('start: /[^x]*/ "x" value\nvalue: %json {}', "Hm. " * 60, {}),
    ],
    ids=["larger model", "quoted", "needed", "counting", "twice", "regex", "thinking"],
)
def test_other_repeats_go_on(led, grammar, wanted, more):
    assert led(grammar, wanted, **more) == wanted


def test_the_engine_takes_a_narrow_model_for_a_toy(tiny):
    engine, ready = start(tiny)
    engine.receive(lexicon(tiny, ready))
    words = LLTokenizer((tiny / "tokenizer.json").read_text(), None, 2)
    stuck = Sampling(0, logit_bias={words.tokenize_str("a")[0]: 90})
    [outputs] = run(engine, job(0, [5], 110, stuck, grammar=lark({"type": "string"})))
    assert set(json.loads(words.decode_str(tokens(outputs)))) == {"a"}
    assert outputs[-1].finish == "stop"
