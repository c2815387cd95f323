"""Engine outputs as events, with the outputs written by hand."""

import pytest

from colab_llm.backends.local.output_processor import Choice
from colab_llm.chat.prompts import Prompt
from colab_llm.chat.thinking import THINK
from colab_llm.chat.vocabulary import Vocabulary
from colab_llm.engine.messages import Output, Score
from colab_llm.errors import EngineError, RequestError
from colab_llm.generation import Chat, Finish, Reasoning, Request, Text, Usage


@pytest.fixture(scope="module")
def vocabulary(smol_gptq):
    return Vocabulary.load(smol_gptq, False)


def events(vocabulary, request, answer, finish="length", prompt=(5,), before=()):
    tags = THINK if isinstance(request.prompt, Chat) else None
    choice = Choice(0, request, Prompt(tuple(prompt), tags=tags), vocabulary)
    *tokens, last = vocabulary.tokenizer.encode(answer)
    outputs = [Output(0, token, Score(-1, [])) for token in tokens]
    outputs = [*before, *outputs, Output(0, last, Score(-1, []), finish=finish)]
    return [event for output in outputs if not choice.finished for event in choice.feed(output)]


def text(found, kind=Text):
    return "".join(event.text for event in found if isinstance(event, kind))


def scored(found):
    entries = [entry for event in found if isinstance(event, Text) for entry in event.logprobs]
    return [(entry.token.text, entry.offset) for entry in entries]


def test_thinking_is_kept_apart_and_is_not_cut_by_a_stop_string(vocabulary):
    answer = "<think>\nOne.\nTwo.\n</think>\n\nYes sir\nand more"
    found = events(vocabulary, Request(Chat(()), stop=("\n",)), answer)
    assert (text(found, Reasoning), text(found), found[-1].reason) == (
        "One.\nTwo.",
        "Yes sir",
        "stop",
    )
    assert scored(found) == [("Yes", 0), (" sir", 3)]


def test_a_raw_prompt_gets_the_tags_as_they_are(vocabulary):
    assert text(events(vocabulary, Request("x"), "<think>a</think>b")) == "<think>a</think>b"


def test_logprobs_do_not_leak_a_stop_string(vocabulary):
    found = events(vocabulary, Request("x", stop=(" blue whale",)), "red fox blue whale green")
    assert (text(found), scored(found)) == ("red fox", [("red", 0), (" fox", 3)])
    assert found[-1] == Finish(0, "stop", Usage(1, 4), " blue whale")


def test_a_control_token_stops_an_answer_if_it_is_a_stop_string(vocabulary):
    answer = "a<repo_name>b<file_sep>c"
    found = events(vocabulary, Request("x", stop=("<file_sep>",)), answer)
    assert (text(found), found[-1].reason, found[-1].stop_string) == ("ab", "stop", "<file_sep>")


def test_the_end_token_is_counted_but_not_shown(vocabulary):
    found = events(vocabulary, Request("x"), "Paris<|im_end|>", finish="stop")
    assert (scored(found), found[-1]) == ([("Paris", 0)], Finish(0, "stop", Usage(1, 2)))


def test_an_echoed_prompt_has_its_scores_and_no_stop_applies_to_it(vocabulary):
    prompt = vocabulary.tokenizer.encode("one two three")
    request = Request(tuple(prompt), echo=True, logprobs=0, stop=("two",))
    chunks = [Output(0, None, prompt_scores=[Score(logprob, [])]) for logprob in (-2, -3)]
    found = events(vocabulary, request, " four", prompt=prompt, before=chunks)
    assert text(found) == "one two three four"
    assert scored(found) == [("one", 0), (" two", 3), (" three", 7), (" four", 13)]
    assert [entry.token.logprob for entry in found[0].logprobs] == [None, -2, -3]


def test_an_overflow_is_an_error_with_the_next_step(vocabulary):
    with pytest.raises(EngineError, match="--dtype"):
        events(vocabulary, Request("x"), "a b", finish="overflow")


def test_a_grammar_that_fails_in_the_engine_is_the_requests_fault(vocabulary):
    with pytest.raises(RequestError, match="Simplify"):
        events(vocabulary, Request("x"), "a b", finish="grammar")
