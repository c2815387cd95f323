import pytest

from colab_llm.generation import Sampling, ScoredToken, Text, Token
from tests.api.live import HELLO
from tests.api.scripted import Pause, finish

# Every field that HELM's client sends.
SENT = {
    "prompt": "A cat",
    "temperature": 1e-7,
    "num_return_sequences": 1,
    "max_new_tokens": 0,
    "top_p": 1,
    "echo_prompt": True,
    "top_k_per_token": 2,
    "stop_sequences": ["\n"],
}


def test_a_scored_prompt_has_its_tokens_their_sum_and_the_time(http, backend):
    cat, dog = Token(" cat", b" cat", -3.0), Token(" dog", b" dog", -1.0)
    scores = (ScoredToken(Token("A", b"A", None), (), 0), ScoredToken(cat, (dog, cat), 1))
    backend.script = [Pause(0.02), Text(0, "A cat", scores), finish(reason="length")]
    reply = http.post("/process", json=SENT).json()
    assert reply.pop("request_time") >= 0.02
    assert reply == {
        "text": "A cat",
        "logprob": -3,
        "tokens": [
            {"text": "A", "logprob": 0, "top_logprob": {}},
            {"text": " cat", "logprob": -3, "top_logprob": {" dog": -1, " cat": -3}},
        ],
    }


def test_its_fields_reach_the_backend_with_none_of_the_models_defaults(http, backend):
    http.post("/process", json=SENT)
    asked = backend.request
    assert (asked.max_tokens, asked.echo, asked.logprobs, asked.stop) == (0, True, 2, ("\n",))
    assert asked.sampling == Sampling(temperature=0)


def test_the_reply_is_the_first_of_several_sequences(http, backend):
    backend.script = [Text(1, "b"), Text(0, "a"), finish(0), finish(1)]
    reply = http.post("/process", json={**SENT, "num_return_sequences": 2}).json()
    assert (reply["text"], [each["text"] for each in reply["sequences"]]) == ("a", ["a", "b"])


@pytest.mark.parametrize(("truncation", "expected"), [(False, "abc"), (True, "ab")])
def test_text_is_tokenized_cut_if_asked_and_decoded(http, truncation, expected):
    body = {"text": "abc", "truncation": truncation, "max_length": 2}
    tokenized = http.post("/tokenize", json=body).json()
    decoded = http.post("/decode", json={"tokens": tokenized["tokens"]}).json()
    assert decoded["text"] == expected
    assert tokenized["request_time"] > 0 < decoded["request_time"]


def test_a_chat_is_tokenized_too(http):
    assert http.post("/tokenize", json={"messages": HELLO * 2}).json()["tokens"] == [0, 1]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"text": "a", "messages": HELLO}),
        ("/tokenize", {"text": "a" * 1_000_001}),
        ("/decode", {"tokens": [-1]}),
        ("/decode", {"tokens": [256]}),
    ],
)
def test_bad_input_gets_400(http, path, body):
    assert http.post(path, json=body).status_code == 400
